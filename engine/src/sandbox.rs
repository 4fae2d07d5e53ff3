//! Finds, describes and removes sandboxes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::names::{CheckpointId, SandboxName};
use belay_base::path::TreePath;
use belay_base::progress::Reporter;
use belay_store::lock::{Access, Lock};
use belay_store::{Json, Rewrite, Time, at, private_directory};
use belay_tracing::TraceSummary;
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension};
use serde::{Deserialize, Serialize};

use crate::engine::Engine;
use crate::folder::FolderSpec;
use crate::machine::{
    Hardware, MachineSpec, MachineState, Mount, Publish, Rule, {self},
};
use crate::timeline::Retention;
use crate::watch::Watched;

/// A sandbox's id in the catalog. Unlike a name, an id is never reused.
pub(crate) type SandboxId = i64;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Spec {
    Folder(FolderSpec),
    Machine(Box<MachineSpec>),
}

impl Spec {
    pub(crate) fn set_folder(&mut self, slot: usize, folder: FolderSpec) {
        match self {
            Self::Folder(own) if slot == 0 => *own = folder,
            Self::Folder(own) => own.repository.iter_mut().for_each(|own| own.root = folder.root.clone()),
            Self::Machine(machine) => machine.mounts[slot].folder = folder,
        }
    }
}

/// A handle to a folder or a machine, with its history.
#[derive(Clone)]
pub struct Sandbox {
    pub(crate) engine: Engine,
    pub(crate) id: SandboxId,
    pub(crate) name: SandboxName,
    pub(crate) spec: Arc<Spec>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum SandboxKind {
    Machine,
    Folder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SandboxState {
    Running,
    Stopped,
    /// A machine that ended without being saved. The next command that uses it resumes it from head.
    Crashed,
    /// A folder whose directory is at its recorded path.
    Ready,
    /// A folder that was deleted, moved or unmounted.
    Missing,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct SandboxInfo {
    pub name: SandboxName,
    pub kind: SandboxKind,
    pub state: SandboxState,
    pub driver: Option<&'static str>,
    pub head: CheckpointId,
    pub checkpoints: u64,
    pub last_saved_at: Timestamp,
    /// A folder's root.
    pub path: Option<String>,
    #[serde(flatten)]
    pub hardware: Option<Hardware>,
    /// Whether a machine's processor is emulated.
    pub emulated: Option<bool>,
    pub image: Option<String>,
    pub mounts: Vec<Mount>,
    /// What a machine may and may not reach.
    pub network: Vec<Rule>,
    pub published: Vec<Publish>,
    pub watched: Watched,
    /// Why the watcher is slow or is not watching.
    pub watch_problem: Option<String>,
    pub retention: Retention,
}

impl Engine {
    /// All sandboxes, sorted by name.
    pub fn sandboxes(&self) -> Result<Vec<Sandbox>> {
        self.select_sandboxes("ORDER BY name", [])
    }

    pub fn sandbox(&self, name: &str) -> Result<Sandbox> {
        if let Some(sandbox) = self.select_sandboxes("WHERE name = ?", [name])?.pop() {
            return Ok(sandbox);
        }
        let names: Vec<String> = self.sandboxes()?.iter().map(|sandbox| sandbox.name.to_string()).collect();
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        let hint = match similar::get_close_matches(name, &names, 1, 0.6).first() {
            Some(close) => format!("did you mean {close}? `belay sandbox ls` lists them all"),
            None if names.is_empty() => {
                "create one with `belay sandbox create NAME`, or try `belay demo`".to_owned()
            }
            None => "`belay sandbox ls` lists those there are".to_owned(),
        };
        Err(Error::new(ErrorKind::UnknownSandbox, format!("there is no sandbox named {name:?}"))
            .with_hint(hint))
    }

    /// Finds another sandbox that shares a directory with `sandbox`, and has a more recent step that is not read-only.
    pub fn busier_than(&self, sandbox: &Sandbox) -> Result<Option<Sandbox>> {
        let last = |sandbox: &Sandbox| {
            Ok::<_, Error>(
                sandbox
                    .timeline()?
                    .commands
                    .iter()
                    .rfind(|command| !command.is_read_only())
                    .map(|command| command.started_at),
            )
        };
        let roots = sandbox.host_paths();
        for other in self.sandboxes()?.into_iter().filter(|other| !other.is(sandbox)) {
            if other.host_paths().iter().any(|root| roots.contains(root)) && last(&other)? > last(sandbox)? {
                return Ok(Some(other));
            }
        }
        Ok(None)
    }

    /// An unused name for a sandbox of `directory`: the directory's name, then `ending`, then a number if needed.
    pub fn name_for(&self, directory: &Path, ending: &str) -> Result<SandboxName> {
        let (taken, own) = (self.sandboxes()?, format!("{}{ending}", SandboxName::suggest(directory)));
        let mut names = std::iter::once(own.clone()).chain((2..).map(|number| format!("{own}-{number}")));
        names
            .find(|name| taken.iter().all(|sandbox| sandbox.name.as_str() != name))
            .unwrap_or_default()
            .parse()
    }

    pub(crate) fn sandbox_by_id(&self, id: SandboxId) -> Result<Sandbox> {
        self.select_sandboxes("WHERE id = ?", [id])?.pop().ok_or_else(removed)
    }

    fn select_sandboxes(&self, clause: &str, parameters: impl rusqlite::Params) -> Result<Vec<Sandbox>> {
        let rows: Vec<(SandboxId, String, Json<Spec>)> = self.store.read(|db| {
            let mut query = db.prepare_cached(&format!("SELECT id, name, spec FROM sandboxes {clause}"))?;
            Ok(query.query_map(parameters, |row| row.try_into())?.collect::<Result<_, _>>()?)
        })?;
        let sandbox = |(id, name, Json(spec)): (_, String, _)| {
            Ok(Sandbox { engine: self.clone(), id, name: name.parse()?, spec: Arc::new(spec) })
        };
        rows.into_iter().map(sandbox).collect()
    }
}

pub(crate) fn check_name_is_free(db: &Connection, name: &SandboxName) -> Result<()> {
    if db.prepare_cached("SELECT 1 FROM sandboxes WHERE name = ?")?.exists([name.as_str()])? {
        let hint = format!("choose another name, or remove that one with `belay sandbox rm {name}`");
        return Err(Error::new(ErrorKind::NameTaken, format!("there is already a sandbox named {name}"))
            .with_hint(hint));
    }
    Ok(())
}

pub(crate) fn insert_sandbox(db: &Connection, name: &SandboxName, spec: &Spec) -> Result<SandboxId> {
    check_name_is_free(db, name)?;
    db.execute("INSERT INTO sandboxes (name, spec) VALUES (?, ?)", (name.as_str(), Json(spec)))?;
    let id = db.last_insert_rowid();
    crate::log::begin(db, id).map(|()| id)
}

pub(crate) fn removed() -> Error {
    Error::new(ErrorKind::UnknownSandbox, "the sandbox was removed meanwhile")
        .with_hint("`belay sandbox ls` lists those there are")
}

impl Sandbox {
    pub fn name(&self) -> &SandboxName {
        &self.name
    }

    pub fn kind(&self) -> SandboxKind {
        match *self.spec {
            Spec::Folder(_) => SandboxKind::Folder,
            Spec::Machine(_) => SandboxKind::Machine,
        }
    }

    /// A folder sandbox's root on the host.
    pub fn folder(&self) -> Option<&Path> {
        match &*self.spec {
            Spec::Folder(folder) => Some(folder.root.path()),
            Spec::Machine(_) => None,
        }
    }

    /// The path at which this sandbox's programs see the host's `directory`. `None` if it is outside the sandbox.
    pub fn place_of(&self, directory: &Path) -> Option<PathBuf> {
        self.spec.folders().iter().find_map(|folder| {
            let below = directory.strip_prefix(folder.spec.root.path()).ok()?;
            let root = self.folder().unwrap_or(belay_base::path::host_path(folder.place.as_bytes()));
            Some(root.join(below).components().collect())
        })
    }

    /// The host directories that this sandbox saves.
    pub(crate) fn host_paths(&self) -> Vec<PathBuf> {
        self.spec.folders().iter().map(|folder| folder.spec.root.path().to_owned()).collect()
    }

    /// Reloads the sandbox from the catalog. Its folders and rules may have changed since this handle was made.
    pub(crate) fn current(&self) -> Result<Self> {
        self.engine.sandbox_by_id(self.id)
    }

    pub(crate) fn machine_spec(&self) -> Result<&MachineSpec> {
        match &*self.spec {
            Spec::Machine(spec) => Ok(spec),
            Spec::Folder(_) => {
                Err(Error::usage(format!("{} is a folder", self.name)).with_hint("this is for machines"))
            }
        }
    }

    /// Whether `other` is the same sandbox. Having the same name is not enough.
    pub fn is(&self, other: &Self) -> bool {
        self.id == other.id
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

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn info(&self) -> Result<SandboxInfo> {
        let (checkpoints, Time(last_saved_at)) = self.engine.store.read(|db| {
            let sql = "SELECT (SELECT count(*) FROM checkpoints WHERE sandbox = ?1), created_at
                       FROM checkpoints WHERE sandbox = ?1 ORDER BY number DESC LIMIT 1";
            db.prepare_cached(sql)?.query_row([self.id], |row| row.try_into()).optional()?.ok_or_else(removed)
        })?;
        let (head, current) = (self.head_number()?, self.current()?);
        let machine = current.machine_spec().ok();
        let (state, saved) = match &*self.spec {
            Spec::Folder(folder) => (folder.state(&self.name), None),
            Spec::Machine(_) => (machine::state(self)?, Some(self.machine_state(head)?)),
        };
        let (watched, watch_problem) = self.watch_state(state)?;
        Ok(SandboxInfo {
            watched,
            watch_problem,
            retention: self.retention()?,
            name: self.name.clone(),
            kind: self.kind(),
            state,
            driver: saved.as_ref().map(MachineState::driver),
            head: self.name.checkpoint(head),
            checkpoints,
            last_saved_at,
            path: self.folder().map(|root| root.display().to_string()),
            hardware: machine.map(|spec| spec.hardware),
            emulated: saved.as_ref().map(MachineState::is_emulated),
            image: machine.map(|spec| spec.image.name.clone()),
            mounts: machine.iter().flat_map(|spec| &spec.mounts).map(|mount| mount.describe()).collect(),
            network: machine.map(|spec| spec.policy_in_force().rules().to_vec()).unwrap_or_default(),
            published: machine.map(|spec| spec.published.clone()).unwrap_or_default(),
        })
    }

    /// Resolves a path that the user typed against the sandbox's root. A folder also accepts an absolute host path.
    pub fn path(&self, text: &Path) -> Result<TreePath> {
        let (root, relative) = match self.folder() {
            Some(root) if text.is_absolute() => (TreePath::default(), text.strip_prefix(root).ok()),
            Some(_) => (TreePath::default(), Some(text)),
            None => (TreePath::machine_root(), Some(text)),
        };
        relative.and_then(|relative| root.resolve(belay_base::path::path_bytes(relative))).ok_or_else(|| {
            Error::new(ErrorKind::UnknownPath, format!("{} is outside {}", text.display(), self.name))
                .with_hint("paths are absolute in a machine, and relative to the root in a folder")
        })
    }

    /// Like [`path`](Self::path), but also accepts an absolute path outside a folder, which a step may have changed.
    pub fn path_or_outside(&self, text: &Path) -> Result<TreePath> {
        let outside = || {
            TreePath::machine_root()
                .resolve(belay_base::path::path_bytes(text))
                .filter(|_| text.is_absolute())
        };
        self.path(text).or_else(|error| outside().ok_or(error))
    }

    /// This sandbox's traces, oldest first.
    pub fn traces(&self) -> Result<Vec<TraceSummary>> {
        self.engine.traces_of(self.name.as_str())
    }

    /// Completes a rewind that was killed, or resumes a machine that crashed, and tells the user.
    pub fn recover(&self) -> Result<()> {
        self.complete_rewind()?;
        if self.folder().is_none() { machine::recover(self) } else { Ok(()) }
    }

    /// Deletes the sandbox and its history, and frees data that no other sandbox uses. A host folder is not touched.
    pub fn remove(&self) -> Result<()> {
        // Do this first: once the sandbox is gone, its folder could be mistaken for the remains of an unfinished fork.
        self.engine.clear_abandoned_claims()?;
        self.unregister(self.lock()?)?;
        if let Err(error) = self.engine.collect_garbage(Rewrite::WhereWorthwhile) {
            self.engine
                .reporter
                .notice(&format!("{} is removed, but its space was not freed: {error}", self.name));
        }
        Ok(())
    }

    pub(crate) fn unregister(&self, _lock: Lock) -> Result<()> {
        if self.kind() == SandboxKind::Machine {
            machine::kill(self)?;
        }
        self.engine.store.write(|db| Ok(db.execute("DELETE FROM sandboxes WHERE id = ?", [self.id])?))?;
        self.engine.with_spans(|spans| spans.forget(self.name.as_str()))?;
        self.private_copies()
            .iter()
            .try_for_each(|copies| belay_tree::handles::remove_tree(copies).map_err(at(copies)))?;
        match std::fs::remove_dir_all(self.directory()) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(at(&self.directory())(error)),
            _ => Ok(()),
        }
    }

    /// The directory in the store for this sandbox's caches, locks and sockets.
    pub(crate) fn directory(&self) -> PathBuf {
        self.engine.store.directory().join("sandboxes").join(self.id.to_string())
    }

    /// Takes the sandbox's lock, which must be held to move head, or to start or stop the machine.
    pub(crate) fn lock(&self) -> Result<Lock> {
        self.head_number()?;
        private_directory(&self.directory())?;
        Lock::take(&self.directory().join("lock"), Access::Exclusive, &*self.engine.reporter)
    }

    pub(crate) fn change_spec(
        &self,
        change: impl FnOnce(&Connection, &mut Spec) -> Result<()>,
    ) -> Result<()> {
        self.engine.store.write(|db| {
            let found = db.query_row("SELECT spec FROM sandboxes WHERE id = ?", [self.id], |row| row.get(0));
            let Json(mut spec) = found.optional()?.ok_or_else(removed)?;
            change(db, &mut spec)?;
            Ok(db.execute("UPDATE sandboxes SET spec = ? WHERE id = ?", (Json(spec), self.id)).map(drop)?)
        })
    }

    /// Reads one column of this sandbox's row in the catalog.
    pub(crate) fn column<T: rusqlite::types::FromSql>(&self, name: &'static str) -> Result<T> {
        self.engine.store.read(|db| {
            let mut query = db.prepare_cached(&format!("SELECT {name} FROM sandboxes WHERE id = ?"))?;
            query.query_row([self.id], |row| row.get(0)).optional()?.ok_or_else(removed)
        })
    }
}
