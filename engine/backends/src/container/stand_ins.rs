//! The agents' login and settings files as a container sees them: with placeholders in place of their credentials.

use std::path::{Path, PathBuf};

use belay_base::error::{Context, Result};
use belay_base::path::{host_path, resolved};
use belay_net::secrets::stored::Document;

use super::spec::ContainerSpec;

pub(super) struct StandIn {
    pub path: PathBuf,
    /// `None` for a file that is missing, or whose credentials belay cannot find. It is hidden.
    pub text: Option<String>,
}

impl ContainerSpec {
    /// The login files that the container must not see as they are.
    pub(super) fn withheld_logins(&self) -> impl Iterator<Item = &Path> {
        self.host.agents.iter().flat_map(|files| {
            let paths = files.logins.iter().map(|path| host_path(path));
            paths.filter(|path| !self.access.secrets.shows_real(&files.agent, path))
        })
    }

    /// What to show for each file, made from the host's file as it is now. Even one without credentials has a stand-in,
    /// since the host may add some at any time.
    pub(super) fn stand_ins(&self) -> Vec<StandIn> {
        let (secrets, mut all) = (&self.access.secrets, Vec::new());
        for files in &self.host.agents {
            let logins = files.logins.iter().filter(|_| self.host.admitted.contains(&files.agent));
            // Claude Code's largest file is in the layer from its first start on, and need not be read again.
            let logins = logins.filter(|path| !self.in_layer(host_path(path)).is_file());
            for path in logins.chain(&files.preferences).map(|path| host_path(path)) {
                if secrets.shows_real(&files.agent, path) || !path.parent().is_some_and(Path::is_dir) {
                    continue;
                }
                let document = Document::read(path);
                let text = document.as_ref().map(|own| secrets.stand_in(path, own));
                let has_changed =
                    text.as_ref() != document.as_ref().map(|own| &own.text) || document.is_none();
                if has_changed && path.is_symlink() {
                    all.push(StandIn { path: resolved(path), text: text.clone() });
                }
                all.push(StandIn { path: path.to_owned(), text });
            }
        }
        all
    }

    /// The files with credentials that settings link to, as in a repository of dotfiles.
    pub(super) fn linked_settings(&self) -> impl Iterator<Item = PathBuf> {
        let all = self.host.agents.iter().flat_map(|files| &files.preferences).map(|path| host_path(path));
        let is_harmless =
            |path: &&Path| Document::read(path).is_some_and(|own| own.stand_in(|_| None) == own.text);
        all.filter(move |path| path.is_symlink() && !is_harmless(path)).map(resolved)
    }

    /// Removes the container's own version of the host's file at `path`, so that the host's shows again.
    pub fn drop_own_copy(&self, path: &Path) -> Result<()> {
        let own = self.in_layer(path);
        // A link in the layer could lead anywhere on the host.
        match own.is_file() && resolved(&own) == self.in_layer_at(&resolved(self.layer.root.path()), path) {
            true => std::fs::remove_file(own).doing("replace the container's sign-in"),
            false => Ok(()),
        }
    }

    fn in_layer(&self, path: &Path) -> PathBuf {
        self.in_layer_at(self.layer.root.path(), path)
    }

    fn in_layer_at(&self, layer: &Path, path: &Path) -> PathBuf {
        layer.components().chain(self.inside(path).components().skip(1)).collect()
    }
}
