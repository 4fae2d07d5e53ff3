//! A machine as a [`Backend`].

use std::any::Any;
use std::sync::Arc;

use belay_base::error::{Error, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_catalog::moves::{HeadMove, Outcome};
use belay_history::access::Access;
use belay_history::capture::save_directories;
use belay_history::draft::Draft;
use belay_history::sandbox::{
    Backend, Capabilities, Contents, Locked, LockedBackend, ReadFolders, Sandbox, SandboxKind, SandboxState,
    Supervisor, SystemPaths,
};
use belay_history::state::{SavedState, State};
use belay_history::tracked::{FolderSpec, Purpose, Tracked};
use belay_image::ext4::{Ext4, Touched};
use belay_store::{Live, Store};
use belay_tree::changes::{Changes, walk_changes};
use belay_tree::files::{Files, Node};
use belay_tree::view::{FolderView, same_subtree};
use serde::Deserialize;
use serde_json::json;

use super::mount::MachineTree;
use super::requests;
use crate::machine::mount::MountSpec;
use crate::machine::replace;
use crate::machine::spec::MachineSpec;
use crate::machine::state::MachineState;
use crate::supervised::control;
use crate::supervised::control::Control;

/// A state as the catalog keeps it, under the name of its kind.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Tagged {
    Machine(MachineState),
}

impl Backend for MachineSpec {
    fn kind(&self) -> SandboxKind {
        SandboxKind::Machine
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            isolates_programs: true,
            saves_system_files: true,
            saves_processes: true,
            lists_processes: true,
            has_supervisor: true,
            tells_host_edits: true,
        }
    }

    fn to_json(&self) -> String {
        json!({"machine": self}).to_string()
    }

    fn directories(&self) -> Vec<Tracked> {
        let track = |(index, MountSpec { folder, guest, is_read_only })| Tracked {
            index,
            spec: folder,
            place: guest,
            is_read_only,
            purpose: Purpose::Mount,
            enclosure: None,
        };
        self.mounts.iter().cloned().enumerate().map(track).collect()
    }

    fn root(&self) -> Option<&FolderSpec> {
        None
    }

    fn with_directory(&self, index: usize, directory: FolderSpec) -> Result<Arc<dyn Backend>> {
        let mut spec = self.clone();
        spec.mounts[index].folder = directory;
        MountSpec::check(&spec.mounts)?;
        Ok(Arc::new(spec))
    }

    fn private_copies(&self) -> Option<&str> {
        self.copies.as_deref()
    }

    fn access(&self) -> Option<&Access> {
        Some(&self.access)
    }

    fn with_access(&self, access: Access) -> Arc<dyn Backend> {
        Arc::new(Self { access, ..self.clone() })
    }

    fn read_state(&self, json: &str) -> Result<State> {
        let Tagged::Machine(state) = serde_json::from_str(json).map_err(Error::damaged)?;
        Ok(Arc::new(state))
    }

    fn mark(&self, store: &Store, live: &mut Live) -> Result<()> {
        self.image.kernel.mark(store, live)?;
        self.image.state.mark(store, live)
    }

    fn status(&self, sandbox: &Sandbox) -> Result<SandboxState> {
        control::state(sandbox)
    }

    fn contents(&self, sandbox: &Sandbox, state: Option<&State>, folders: ReadFolders) -> Result<Contents> {
        let store = &sandbox.engine.store;
        let (disk, processes) = match state.map(MachineState::of).transpose()? {
            Some(saved) => (saved.disk, saved.processes(store)?),
            None => requests::look(sandbox)?,
        };
        let tree = MachineTree { mounts: folders()?, base: Arc::new(Ext4::open(store, disk)?) };
        Ok(Contents { files: Files { tree: Arc::new(tree), root: TreePath::machine_root() }, processes })
    }

    fn changes(&self, sandbox: &Sandbox, old: &Files, new: &Files) -> Result<Changes> {
        let [before, after] =
            [old, new].map(|files| (&*files.tree as &dyn Any).downcast_ref::<MachineTree>());
        let index = sandbox.directory().join("disk-index.db");
        let touched =
            before.zip(after).map(|(before, after)| Touched::between(&before.base, &after.base, &index));
        let is_same = |a: &Node, b: &Node| {
            touched.as_ref().is_some_and(|touched| touched.is_same(a, b)) || same_subtree(a, b)
        };
        walk_changes(old, new, &is_same, &*sandbox.engine.reporter)
    }

    fn unsaved_host_edits(&self, sandbox: &Sandbox, live: &[Arc<FolderView>]) -> Result<Vec<TreePath>> {
        requests::unsaved_host_edits(sandbox, live)
    }

    fn locked<'a>(&self, sandbox: &'a Locked) -> Box<dyn LockedBackend + 'a> {
        Box::new(LockedMachine(sandbox, Control(sandbox)))
    }
}

struct LockedMachine<'a>(&'a Sandbox, Control<'a>);

impl LockedBackend for LockedMachine<'_> {
    fn capture(&self, draft: &Draft) -> Result<CheckpointNumber> {
        self.1.start().and_then(|()| requests::checkpoint_running(self.0, draft))
    }

    fn capture_as_it_is(&self, draft: &Draft, discard: &[TreePath]) -> Result<CheckpointNumber> {
        match control::settled_state(self.0)? {
            SandboxState::Running => requests::checkpoint_running(self.0, draft),
            _ => save_directories(self.0, draft, discard),
        }
    }

    fn rewind(&self, wanted: &HeadMove) -> Result<Outcome> {
        requests::rewind(self.0, wanted)
    }

    fn restore_system_files(&self, source: &State, live: CheckpointNumber, paths: SystemPaths) -> Result<()> {
        replace::replace(self.0, source, live, paths)
    }

    fn supervisor(&self) -> Option<&dyn Supervisor> {
        Some(&self.1)
    }
}
