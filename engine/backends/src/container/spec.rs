//! A container's settings, as the catalog keeps them.

use std::any::Any;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belay_base::error::{Error, Result};
use belay_base::path::{TreePath, host_path, path_bytes};
use belay_history::access::Access;
use belay_history::sandbox::{AgentFiles, Engine, Sandbox};
use belay_history::tracked::FolderSpec;
use bstr::BString;
use serde::{Deserialize, Serialize};

use super::hidden;

/// The layer's name in the container's directory in the store.
pub const LAYER: &str = ".layer";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ContainerSpec {
    pub layer: FolderSpec,
    /// The home directory's path inside. It differs from the real one only in a container from another user's archive.
    pub home: TreePath,
    /// The live directories that are saved: the project, then the writable shares.
    pub folders: Vec<LiveFolder>,
    pub host: HostTies,
    pub access: Access,
    /// The name of the directory in the store that holds the layer and, for a fork, the copies of the folders.
    pub copies: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LiveFolder {
    pub folder: FolderSpec,
    /// The path inside. A fork's copy is mounted where the original is.
    pub place: TreePath,
}

/// A path of the host that a container sees live, at the same path.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Share {
    #[serde(serialize_with = "belay_base::path::as_lossy_text")]
    pub path: PathBuf,
    pub read_only: bool,
}

impl Share {
    /// Parses `PATH`, optionally followed by `:ro` or `:rw`.
    pub fn parse(text: &OsStr) -> Self {
        let bytes = text.as_encoded_bytes();
        let writable = bytes.strip_suffix(b":rw").unwrap_or(bytes);
        let (path, read_only) = bytes.strip_suffix(b":ro").map_or((writable, false), |path| (path, true));
        Self { path: host_path(path).to_owned(), read_only }
    }
}

/// What a container sees of the host. An import keeps none of this.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HostTies {
    pub real_home: BString,
    /// The shares that programs cannot change: those that are read-only, and sockets.
    pub read_only: Vec<BString>,
    /// The paths to hide besides the usual ones in the home.
    pub hidden: Vec<BString>,
    pub has_gpu: bool,
    pub agents: Vec<AgentFiles>,
    /// The agents that have been launched here, and so see their logins, with placeholders.
    pub admitted: Vec<String>,
    /// Files to lay over the host's `/etc` or the home, each with its path and its text.
    pub system_files: Vec<(String, String)>,
}

impl HostTies {
    /// The [`system_files`](Self::system_files) that are below `directory`.
    pub(super) fn files_below<'a>(
        &'a self,
        directory: &'a Path,
    ) -> impl Iterator<Item = (&'a Path, &'a str)> {
        self.system_files
            .iter()
            .map(|(path, text)| (Path::new(path), &**text))
            .filter(move |(path, _)| path.starts_with(directory))
    }

    /// The ties that every container of this user has.
    pub fn usual(engine: &Engine) -> Result<Self> {
        let home = engine
            .host
            .home
            .as_ref()
            .and_then(|home| home.canonicalize().ok())
            .filter(|home| home.is_dir() && home.parent().is_some());
        let home = home.ok_or_else(|| {
            Error::usage("a container needs a home directory")
                .with_hint("set HOME to a directory other than /")
        })?;
        let own = engine.host.settings.iter().chain([&engine.host.store]).cloned();
        Ok(Self {
            hidden: own.chain(hidden::named_by_variables()).map(|path| path_bytes(&path).into()).collect(),
            agents: (engine.wiring.agents.files_in_home)(&home),
            real_home: path_bytes(&home).into(),
            ..Self::default()
        })
    }
}

impl ContainerSpec {
    /// The settings of `sandbox`. Fails if it is not a container.
    pub fn of(sandbox: &Sandbox) -> Result<&Self> {
        let other_kind = || {
            Error::usage(format!("{} is a {}", sandbox.name, sandbox.kind()))
                .with_hint("this is for containers")
        };
        (&*sandbox.backend as &dyn Any).downcast_ref().ok_or_else(other_kind)
    }

    /// Lets an agent see its logins from now on, and adds the files with its hooks.
    pub fn admit(
        sandbox: &Sandbox,
        agent: Option<&AgentFiles>,
        system_files: &[(String, String)],
    ) -> Result<()> {
        let known = Self::of(sandbox)?;
        sandbox.change_backend(|_, current| {
            let mut spec = (current as &dyn Any).downcast_ref().unwrap_or(known).clone();
            let ties = &mut spec.host;
            if let Some(files) = agent {
                ties.agents.extend((!ties.agents.contains(files)).then(|| files.clone()));
                ties.admitted.extend((!ties.admitted.contains(&files.agent)).then(|| files.agent.clone()));
            }
            ties.system_files.retain(|(old, _)| system_files.iter().all(|(new, _)| new != old));
            ties.system_files.extend_from_slice(system_files);
            Ok(Arc::new(spec))
        })
    }

    pub(crate) fn shares(&self) -> Vec<Share> {
        let writable = self.folders.iter().skip(1).map(|own| (own.folder.root.path(), false));
        let all = writable.chain(self.host.read_only.iter().map(|path| (host_path(path), true)));
        all.map(|(path, read_only)| Share { path: path.to_owned(), read_only }).collect()
    }

    /// A file or directory beside the layer, which is removed with the container.
    pub(super) fn own_file(&self, name: &str) -> PathBuf {
        self.layer.root.path().with_file_name(name)
    }

    pub(super) fn home_path(&self) -> &Path {
        host_path(self.home.as_bytes())
    }

    /// Where a path of the host is inside.
    pub(super) fn inside(&self, path: &Path) -> PathBuf {
        path.strip_prefix(host_path(&self.host.real_home)).map_or_else(
            |_| path.to_owned(),
            |below| self.home_path().components().chain(below.components()).collect(),
        )
    }

    /// Fails unless the folders can be mounted together.
    pub(super) fn check_folders(&self) -> Result<()> {
        for (index, LiveFolder { place, .. }) in self.folders.iter().enumerate() {
            let refuse =
                |why: String, hint: &str| Err(Error::usage(format!("{place} {why}")).with_hint(hint));
            let overlaps =
                |other: &&LiveFolder| place.starts_with(&other.place) || other.place.starts_with(place);
            let path = host_path(place.as_bytes());
            if self.home.starts_with(place) {
                return refuse(
                    "is or holds the home directory, which a container never changes".to_owned(),
                    "choose a project's own directory",
                );
            } else if let Some(other) = self.folders[..index].iter().find(overlaps) {
                return refuse(
                    format!("overlaps {}", other.place),
                    "no writable share may lie inside another, or inside the project",
                );
            } else if ["/proc", "/sys", "/run/belay"].iter().any(|own| path.starts_with(own))
                || ["/dev", "/run", "/tmp", "/var/tmp"].iter().any(|own| Path::new(own).starts_with(path))
            {
                return refuse(
                    "is a directory that a container has its own of".to_owned(),
                    "choose another directory",
                );
            }
        }
        Ok(())
    }

    /// Replaces an imported container's ties to its host with this host's, and validates the rest.
    pub(crate) fn confine(&mut self, engine: &Engine) -> Result<()> {
        (self.host, self.access, self.copies) = (HostTies::usual(engine)?, Access::default(), None);
        self.folders
            .iter_mut()
            .map(|own| &mut own.folder)
            .chain([&mut self.layer])
            .try_for_each(FolderSpec::confine)?;
        let mut places = self.folders.iter().map(|own| &own.place).chain([&self.home]);
        if self.folders.is_empty()
            || !places.all(|place| !place.is_root() && place.is_clean_below(&TreePath::machine_root()))
        {
            return Err(Error::archive("its container cannot exist"));
        }
        self.check_folders()
    }
}
