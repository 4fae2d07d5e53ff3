//! A [`Sandbox`] is a handle to one sandbox in an [`Engine`]'s store. Its [`Backend`] hides what kind of sandbox it is.
//!
//! These three types refer to each other, which is why they share a module.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belay_base::error::{Error, Result};
use belay_base::ids::SandboxId;
use belay_base::names::SandboxName;
use belay_base::progress::Reporter;
use belay_catalog::Rows;
use belay_catalog::kinship::Mirror;
use belay_store::lock::{self, Lock};
use belay_store::private_directory;
use belay_tree::git::WorktreeName;

use crate::access::Access;
use crate::tracked::{FolderSpec, Tracked};

mod backend;
mod engine;
mod paths;
mod records;

pub use backend::{
    Backend, Capabilities, Container, Contents, LockedBackend, ReadFolders, SandboxKind, SandboxState,
    Supervisor, SystemPaths,
};
pub use engine::{AgentFiles, AgentRules, Engine, Wiring};
pub use records::check_label;

/// The directory in the store for the copies of host directories that are removed with their sandbox.
pub const PRIVATE_COPIES: &str = "mounts";

/// A handle to a sandbox, with its history.
#[derive(Clone)]
pub struct Sandbox {
    pub engine: Engine,
    pub id: SandboxId,
    pub name: SandboxName,
    pub backend: Arc<dyn Backend>,
    /// Set if another store owns the sandbox. It then has no live state, and reads as its head.
    pub mirror: Option<Arc<Mirror>>,
}

/// A sandbox whose lock this process holds. The lock is needed to move head, and to start or stop the sandbox.
pub struct Locked {
    sandbox: Sandbox,
    _locks: Vec<Lock>,
}

impl Locked {
    pub fn backend(&self) -> Box<dyn LockedBackend + '_> {
        self.sandbox.backend.locked(self)
    }

    /// Calls `work` with the sandbox's supervisor. Does nothing for a sandbox that has none.
    pub fn with_supervisor(&self, work: impl FnOnce(&dyn Supervisor) -> Result<()>) -> Result<()> {
        self.backend().supervisor().map_or(Ok(()), work)
    }
}

impl Deref for Locked {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Sandbox {
    pub fn name(&self) -> &SandboxName {
        &self.name
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Whether `other` is the same sandbox. Having the same name is not enough.
    pub fn is(&self, other: &Self) -> bool {
        self.id == other.id
    }

    /// Reloads the sandbox from the catalog. Its folders and rules may have changed since this handle was made.
    pub fn current(&self) -> Result<Self> {
        self.engine.sandbox_by_id(self.id)
    }

    #[must_use]
    pub fn with_reporter(&self, reporter: Arc<dyn Reporter>) -> Self {
        Self { engine: self.engine.with_reporter(reporter), ..self.clone() }
    }

    /// Returns a handle to the same sandbox whose actions are recorded as done by `actor`.
    #[must_use]
    pub fn acting_as(&self, actor: &str) -> Self {
        Self { engine: self.engine.with_host(|host| actor.clone_into(&mut host.actor)), ..self.clone() }
    }

    pub fn kind(&self) -> SandboxKind {
        self.backend.kind()
    }

    pub fn capabilities(&self) -> Capabilities {
        self.backend.capabilities()
    }

    /// The host directory that is the root of the sandbox's files, if the root is on the host.
    pub fn host_root(&self) -> Option<&Path> {
        self.backend.root().map(|spec| spec.root.path())
    }

    /// What `~` stands for in a program that runs in the sandbox. In a machine, that depends on the program's user.
    pub fn home(&self) -> Option<&Path> {
        match self.backend.container() {
            Some(container) => Some(belay_base::path::host_path(container.home().as_bytes())),
            None => self.engine.host.home.as_deref().filter(|_| !self.capabilities().isolates_programs),
        }
    }

    /// The host directory of a folder or a container that has the user's work.
    pub fn project(&self) -> Option<&FolderSpec> {
        self.backend.root().or(self.backend.container().map(Container::project))
    }

    /// Fails if the sandbox's root is a host directory that is gone.
    pub fn check_root(&self) -> Result<()> {
        self.current()?.backend.root().map_or(Ok(()), |spec| spec.require_root(&self.name).map(drop))
    }

    pub fn directories(&self) -> Vec<Tracked> {
        self.backend.directories()
    }

    pub fn folders(&self) -> Vec<Tracked> {
        self.backend.folders()
    }

    /// The root's name as a worktree of its repository.
    pub fn own_worktree(&self) -> WorktreeName {
        self.project()?.repository.as_ref()?.worktree.clone()
    }

    /// The directory in the store that has this sandbox's copies of host directories. It is deleted with the sandbox.
    pub fn private_copies(&self) -> Option<PathBuf> {
        Some(self.engine.store.directory().join(PRIVATE_COPIES).join(self.backend.private_copies()?))
    }

    /// The directory in the store for this sandbox's caches, locks and sockets.
    pub fn directory(&self) -> PathBuf {
        self.engine.store.directory().join("sandboxes").join(self.id.to_string())
    }

    /// Fails for a mirror, which only a pull may change.
    pub fn check_owned(&self) -> Result<()> {
        let Some(mirror) = &self.mirror else { return Ok(()) };
        let name = &self.name;
        Err(Error::usage(format!(
            "{name} is a mirror of a sandbox at {}, and only its owner can change it",
            mirror.remote
        ))
        .with_hint(format!("`belay fork {name} NEW` makes a copy that is yours")))
    }

    pub fn lock(&self) -> Result<Locked> {
        self.lock_with(Vec::new())
    }

    /// Takes this sandbox's lock, and the locks of `others`.
    pub fn lock_with(&self, others: Vec<Self>) -> Result<Locked> {
        self.check_owned().and_then(|()| self.take_locks(others))
    }

    /// Like [`lock`](Self::lock), for work that a mirror allows too: a pull, a repair or a removal.
    pub fn lock_even_mirror(&self) -> Result<Locked> {
        self.take_locks(Vec::new())
    }

    fn take_locks(&self, mut others: Vec<Self>) -> Result<Locked> {
        others.push(self.clone());
        // Every process locks in the same order, so that two of them cannot deadlock.
        others.sort_by_key(|sandbox| sandbox.id);
        let lock = |sandbox: &Self| {
            // This fails if the sandbox has been removed, so its directory is not created again.
            sandbox.head_number()?;
            private_directory(&sandbox.directory())?;
            Lock::take(&sandbox.directory().join("lock"), lock::Access::Exclusive, &*self.engine.reporter)
        };
        Ok(Locked { sandbox: self.clone(), _locks: others.iter().map(lock).collect::<Result<_>>()? })
    }

    /// Changes the sandbox's settings. `change` gets the current ones, which may be newer than this handle's.
    pub fn change_backend(
        &self,
        change: impl FnOnce(Rows, &dyn Backend) -> Result<Arc<dyn Backend>>,
    ) -> Result<()> {
        self.write(|rows| {
            rows.set_spec(&change(rows, &*(self.engine.wiring.load_backend)(&rows.spec()?)?)?.to_json())
        })
    }

    /// Fails for a sandbox whose programs run on the host.
    pub fn access(&self) -> Result<&Access> {
        self.backend.access().ok_or_else(|| {
            Error::usage(format!("{} is a {}", self.name, self.kind()))
                .with_hint("this is for machines and containers")
        })
    }

    /// Changes the network settings in the catalog. `change` gets the current ones, and may write other rows too.
    pub fn change_access(&self, change: impl FnOnce(Rows, &mut Access) -> Result<()>) -> Result<()> {
        let known = self.access()?;
        self.change_backend(|rows, current| {
            let mut access = current.access().unwrap_or(known).clone();
            change(rows, &mut access).map(|()| current.with_access(access))
        })
    }

    pub fn set_directory(&self, index: usize, directory: FolderSpec) -> Result<()> {
        self.change_backend(|_, backend| backend.with_directory(index, directory))
    }
}
