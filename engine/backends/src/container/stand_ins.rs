//! The agents' login and settings files as a container sees them: with placeholders in place of their credentials.

use belay_base::error::{Context, Result};
use belay_base::path::resolved;
use std::path::{Path, PathBuf};

use belay_base::path::host_path;
use belay_net::secrets::stored::Document;

use super::spec::ContainerSpec;

impl ContainerSpec {
    /// The login files that the container must not see as they are.
    pub(super) fn withheld_logins(&self) -> impl Iterator<Item = &Path> {
        self.host.agents.iter().flat_map(|files| {
            let paths = files.logins.iter().map(|path| host_path(path));
            paths.filter(|path| !self.access.secrets.shows_real(&files.agent, path))
        })
    }

    /// Each file with the text to show in its place. It is made from the host's file as it is now.
    pub(super) fn stand_ins(&self) -> Vec<(PathBuf, String)> {
        let (secrets, mut all) = (&self.access.secrets, Vec::new());
        for files in &self.host.agents {
            let logins = files.logins.iter().filter(|_| self.host.admitted.contains(&files.agent));
            for (path, is_login) in
                logins.map(|path| (path, true)).chain(files.preferences.iter().map(|path| (path, false)))
            {
                let path = host_path(path);
                // Claude Code's largest file is in the layer from its first start on, and need not be read again.
                let is_left =
                    secrets.shows_real(&files.agent, path) || (is_login && self.in_layer(path).is_file());
                let Some(document) = (!is_left).then(|| Document::read(path)).flatten() else { continue };
                let text = secrets.stand_in(path, &document);
                all.extend((is_login || text != document.text).then(|| (path.to_owned(), text)));
            }
        }
        all
    }

    /// Removes the container's own version of the host's login file at `path`, so that the host's shows again.
    pub fn drop_own_copy(&self, path: &Path) -> Result<()> {
        let own = self.in_layer(path);
        // A link in the layer could lead anywhere on the host.
        match own.is_file() && resolved(&own) == self.in_layer_at(&resolved(self.layer.root.path()), path) {
            true => std::fs::remove_file(own).doing("replace the container's login"),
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
