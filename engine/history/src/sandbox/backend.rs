//! The traits that each kind of sandbox implements. Other code asks a backend for its [`Capabilities`], never for its kind.

use std::any::Any;
use std::sync::Arc;

use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_base::risk::Reach;
use belay_catalog::moves::{HeadMove, Outcome};
use belay_store::{Live, Store, Writer};
use belay_tree::changes::Changes;
use belay_tree::files::Files;
use belay_tree::view::FolderView;
use belay_wire::container::Resident;
use serde::Serialize;

use crate::access::Access;
use crate::draft::Draft;
use crate::sandbox::{Locked, Sandbox};
use crate::state::State;
use crate::tracked::{Enclosure, FolderSpec, Tracked};

/// The name of a sandbox's kind. It is only for showing to the user, and for choosing what to create.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum SandboxKind {
    Machine,
    Container,
    Folder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum SandboxState {
    Running,
    Stopped,
    /// A machine or container whose supervisor died. The next command that uses it starts it again.
    Crashed,
    /// A folder whose directory is at its recorded path.
    Ready,
    /// A folder that was deleted, moved or unmounted.
    Missing,
    /// A copy of a sandbox that another store owns.
    Mirror,
}

/// What a kind of sandbox can do beyond saving host directories.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    /// Its programs run inside it, apart from the host, and see its files at paths of its own.
    pub isolates_programs: bool,
    /// It has files outside its host directories, such as a machine's disk.
    pub saves_system_files: bool,
    /// A checkpoint holds its running processes, so by default it goes back as a whole.
    pub saves_processes: bool,
    /// A checkpoint has the list of its processes.
    pub lists_processes: bool,
    /// It is kept running by a [`Supervisor`], which also watches it.
    pub has_supervisor: bool,
    /// It can tell the host's edits in its directories from those of its own programs.
    pub tells_host_edits: bool,
}

impl Capabilities {
    /// The widest reach that a step may have and still be undone.
    pub(crate) fn saved_reach(self) -> Reach {
        if self.isolates_programs { Reach::System } else { Reach::Files }
    }
}

/// A sandbox's files and processes at one moment.
pub struct Contents {
    pub files: Files,
    /// `None` if the processes are not known.
    pub processes: Option<Vec<belay_wire::Process>>,
}

/// Reads the sandbox's host directories, and returns each with its path in the sandbox.
pub type ReadFolders<'a> = &'a dyn Fn() -> Result<Vec<(TreePath, Arc<FolderView>)>>;

/// One sandbox's settings, and all that can be done with them without the sandbox's lock.
pub trait Backend: Any + Send + Sync {
    fn kind(&self) -> SandboxKind;

    fn capabilities(&self) -> Capabilities;

    /// The spec that the catalog keeps.
    fn to_json(&self) -> String;

    /// The host directories that the sandbox saves. Each checkpoint has one snapshot for each, in this order.
    fn directories(&self) -> Vec<Tracked>;

    /// The host directory that is the root of the sandbox's files, if the root is on the host.
    fn root(&self) -> Option<&FolderSpec>;

    /// The same backend with the directory at `index` replaced. Fails if the directories do not fit together.
    fn with_directory(&self, index: usize, directory: FolderSpec) -> Result<Arc<dyn Backend>>;

    /// The name of the directory in the store that holds copies of the host directories, if belay made such copies.
    fn private_copies(&self) -> Option<&str>;

    /// `None` for a sandbox whose programs run on the host.
    fn access(&self) -> Option<&Access>;

    fn with_access(&self, access: Access) -> Arc<dyn Backend>;

    /// Parses the result of [`SavedState::to_json`](crate::state::SavedState::to_json).
    fn read_state(&self, json: &str) -> Result<State>;

    /// Marks the stored data that the settings refer to as in use.
    fn mark(&self, store: &Store, live: &mut Live) -> Result<()>;

    fn status(&self, sandbox: &Sandbox) -> Result<SandboxState>;

    /// The contents of the checkpoint that holds `state`, or with `None` the live contents.
    fn contents(&self, sandbox: &Sandbox, state: Option<&State>, folders: ReadFolders) -> Result<Contents>;

    /// Compares two results of [`contents`](Self::contents).
    fn changes(&self, sandbox: &Sandbox, old: &Files, new: &Files) -> Result<Changes>;

    /// The paths that only the host has changed since head. `live` has the live state of each host directory.
    fn unsaved_host_edits(&self, sandbox: &Sandbox, live: &[Arc<FolderView>]) -> Result<Vec<TreePath>>;

    /// `None` for the other kinds.
    fn container(&self) -> Option<&dyn Container> {
        None
    }

    fn locked<'a>(&self, sandbox: &'a Locked) -> Box<dyn LockedBackend + 'a>;
}

impl dyn Backend {
    /// The host directories that hold the sandbox's files: all but a git directory that lies outside the root.
    pub fn folders(&self) -> Vec<Tracked> {
        self.directories().into_iter().filter(|directory| !directory.is_repository()).collect()
    }
}

/// A sandbox whose programs keep running through a rewind, while belay replaces their files and ends some of them.
pub trait Container: Enclosure {
    /// The project directory.
    fn project(&self) -> &FolderSpec;

    /// The processes in the checkpoint that holds `state`, or with `None` those that are running.
    fn residents(&self, sandbox: &Sandbox, state: Option<&State>) -> Result<Vec<Resident>>;

    /// `state` with the processes that are running, except those whose ids in the container are in `except`.
    fn with_residents(
        &self,
        sandbox: &Sandbox,
        state: &State,
        except: &[u32],
        writer: &Writer,
    ) -> Result<State>;

    /// Makes the programs see the layer as it is, after belay has changed it at `paths`, which are relative to it.
    fn show_layer(&self, sandbox: &Sandbox, paths: &[TreePath]) -> Result<()>;
}

/// What can be done with a sandbox only while its lock is held.
pub trait LockedBackend {
    /// Takes a checkpoint, and returns its number. A stopped sandbox is started first.
    fn capture(&self, draft: &Draft) -> Result<CheckpointNumber>;

    /// Like [`capture`](Self::capture), but starts nothing. The paths in `discard` may be left out.
    fn capture_as_it_is(&self, draft: &Draft, discard: &[TreePath]) -> Result<CheckpointNumber>;

    /// Saves the live state, returns the whole sandbox to a checkpoint, and records the move.
    fn rewind(&self, wanted: &HeadMove) -> Result<Outcome>;

    /// Restores `paths`, which are outside the host directories, from `source`, which may be a fork's. Checkpoint `live`
    /// holds the live state.
    fn restore_system_files(&self, source: &State, live: CheckpointNumber, paths: SystemPaths) -> Result<()>;

    /// `None` unless the backend has [`Capabilities::has_supervisor`].
    fn supervisor(&self) -> Option<&dyn Supervisor>;
}

/// The process that keeps a sandbox running.
pub trait Supervisor {
    /// Starts the sandbox from head, unless it is running.
    fn start(&self) -> Result<()>;

    /// Saves the sandbox, and ends its processes.
    fn stop(&self) -> Result<()>;

    /// Waits until the supervisor has finished starting, exiting or serving an earlier request.
    fn settle(&self) -> Result<()>;

    /// If the sandbox is running, takes a checkpoint that relies on no earlier one.
    fn save_anew(&self) -> Result<()>;

    /// Ends the sandbox's processes without saving them.
    fn kill(&self) -> Result<()>;
}

/// Paths on a machine's disk, each with all that is below it.
#[derive(Clone, Copy)]
pub struct SystemPaths<'a> {
    pub all: &'a [TreePath],
    /// The directories among them of which only the owner and the mode are meant.
    pub shallow: &'a [TreePath],
}

impl SystemPaths<'_> {
    pub fn has(self, path: &TreePath) -> bool {
        self.all.iter().any(|own| path == own || (path.starts_with(own) && !self.shallow.contains(own)))
    }
}
