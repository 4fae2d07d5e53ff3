//! A sandbox's directories on the host: a folder's root, or a machine's mounts. All are [`tracked`] in the same way.
//!
//! [`mod@save`] scans the directories into a checkpoint. The [`cache`] lets a scan skip reading most files, and in a
//! [`watched`] directory the scan also skips most of the walk. [`mod@rewind`] builds a [`transition`] from the live
//! snapshot to the target snapshot, and writes the files.

mod cache;
mod duplicate;
mod forget;
mod host_edits;
mod in_use;
mod live_databases;
pub(crate) mod outside;
mod repository;
mod rewind;
mod save;
mod tracked;
mod transition;
mod watched;

use std::path::Path;

use belay_base::error::{Error, Result};
use belay_base::names::SandboxName;
use belay_base::path::{TreePath, path_bytes, resolved};
use belay_directory::root::Root;
use belay_directory::{rules, scanner};
pub(crate) use cache::{mend_caches, remove_caches};
pub(crate) use duplicate::duplicate;
pub use forget::Forgotten;
pub(crate) use host_edits::{Written, host_edits};
pub(crate) use in_use::has_only_grown;
pub(crate) use outside::Outside;
use repository::RepositorySpec;
pub(crate) use rewind::{put_back, rewind};
pub(crate) use save::{checkpoint, save};
use serde::{Deserialize, Serialize};
pub(crate) use tracked::{Scans, Tracked, differs_from_head, name_largest};
pub(crate) use transition::{Transition, Writing, check_replaceable};
pub(crate) use watched::{Recheck, set_watch_bases, watch_bases};

use crate::engine::Engine;
use crate::sandbox::{Sandbox, SandboxState, Spec};

/// Which paths of a folder are saved. Patterns are in the syntax of `.gitignore`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FolderOptions {
    /// Patterns for the paths to leave out.
    pub exclude: Vec<String>,
    /// Patterns for cache directories to save, although caches are normally left out.
    pub include: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FolderSpec {
    pub(crate) root: Root,
    pub(crate) options: FolderOptions,
    /// For a mount: the paths of belay's own store and settings, if they are inside the mount.
    pub(crate) hidden: Vec<TreePath>,
    /// The git directory of a folder sandbox, if that directory is outside the folder.
    pub(crate) repository: Option<Box<RepositorySpec>>,
}

impl FolderSpec {
    pub(crate) fn new(engine: &Engine, path: &Path, options: &FolderOptions) -> Result<Self> {
        let spec =
            Self { root: Root::new(path)?, options: options.clone(), hidden: Vec::new(), repository: None };
        if spec.root.path().starts_with(engine.store.directory()) {
            return Err(Error::usage(format!("{} is inside belay's store", spec.root.path().display()))
                .with_hint("track another folder, or move the store with BELAY_HOME"));
        }
        spec.filters().map(|_| spec)
    }

    /// Hides belay's store and settings, both at their real paths and at the paths that reach them through symbolic
    /// links.
    pub(crate) fn hiding_our_own(self, engine: &Engine) -> Self {
        let own = engine.host.settings.iter().chain([&engine.host.store]);
        let spellings = own.flat_map(|path| {
            path.ancestors().map(move |top| resolved(top).join(path.strip_prefix(top).unwrap_or(path)))
        });
        let inside = |path: std::path::PathBuf| {
            TreePath::default().resolve(path_bytes(path.strip_prefix(self.root.path()).ok()?))
        };
        let mut hidden: Vec<TreePath> = spellings.filter_map(inside).collect();
        hidden.sort();
        hidden.dedup();
        Self { hidden, ..self }
    }

    /// Clears the hidden paths and the repository of an imported spec, and checks its patterns.
    /// The spec gets its root later.
    pub(crate) fn confine(&mut self) -> Result<()> {
        (self.hidden, self.repository) = (Vec::new(), None);
        self.filters().map(drop)
    }

    pub(crate) fn with_root(&self, path: &Path) -> Result<Self> {
        Ok(Self { root: Root::new(path)?, ..self.clone() })
    }

    pub(crate) fn state(&self, name: &SandboxName) -> SandboxState {
        if self.require_root(name).is_ok() { SandboxState::Ready } else { SandboxState::Missing }
    }

    pub(crate) fn require_root(&self, name: &SandboxName) -> Result<std::os::fd::OwnedFd> {
        self.root.open(name)?.ok_or_else(|| self.root.deleted(name))
    }

    fn filters(&self) -> Result<scanner::Filters> {
        let FolderOptions { exclude, include } = &self.options;
        let (exclude, include) = (rules::Patterns::new(exclude)?, rules::Patterns::new(include)?);
        Ok(scanner::Filters { exclude, include, hidden: self.hidden.clone(), skips_credentials: false })
    }
}

fn overtaken(path: &TreePath) -> Error {
    Error::new(
        belay_base::error::ErrorKind::Overtaken,
        format!("{path} keeps being written to just as it is to go back"),
    )
    .with_hint("stop what writes to it, and try again")
}

impl Sandbox {
    /// Records `path` as the new location of a folder's root, or of a machine's missing mount. No file is touched.
    pub fn relocate(&self, path: &Path) -> Result<Self> {
        let mut folders = self.current()?.spec.folders();
        if folders.len() > 1 {
            folders.retain(|folder| folder.spec.state(&self.name) == SandboxState::Missing);
        }
        let Some(Tracked { slot, spec: old, .. }) = folders.first() else {
            return Err(Error::usage(format!("{} has no mount that is missing", self.name))
                .with_hint(format!("`belay sandbox show {}` lists its mounts", self.name)));
        };
        let new = FolderSpec::new(&self.engine, path, &old.options)?;
        let mut new = FolderSpec { repository: old.repository.clone(), ..new };
        if self.folder().is_none() {
            new = new.hiding_our_own(&self.engine);
            // The machine's supervisor still serves the old path. The next command that needs the machine restarts it.
            self.stop()?;
        }
        let _lock = self.lock()?;
        self.set_folder(*slot, new)?;
        self.current()
    }

    fn set_folder(&self, slot: usize, folder: FolderSpec) -> Result<()> {
        self.change_spec(|_, spec| {
            spec.set_folder(slot, folder);
            match spec {
                Spec::Machine(machine) => crate::machine::MountSpec::check(&machine.mounts),
                Spec::Folder(_) => Ok(()),
            }
        })
    }

    /// Reads the folder's spec from the catalog again, since the folder may have moved after this handle was made.
    pub(crate) fn folder_spec(&self) -> Result<FolderSpec> {
        match &*self.current()?.spec {
            Spec::Folder(spec) => Ok(spec.clone()),
            Spec::Machine(_) => {
                Err(Error::usage(format!("{} is a machine", self.name))
                    .with_hint("this is for folder sandboxes"))
            }
        }
    }
}
