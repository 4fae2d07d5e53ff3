//! Folder sandboxes: one host directory, whose programs run on the host.

use std::path::Path;
use std::sync::Arc;

use belay_base::error::{Error, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::names::SandboxName;
use belay_base::path::{TreePath, path_bytes};
use belay_catalog::checkpoints::Cause;
use belay_catalog::moves::{HeadMove, Outcome};
use belay_catalog::sandboxes;
use belay_history::access::Access;
use belay_history::capture;
use belay_history::capture::save_directories;
use belay_history::draft::Draft;
use belay_history::restore::put_back::put_back;
use belay_history::sandbox::{
    Backend, Capabilities, Contents, Engine, Locked, LockedBackend, ReadFolders, Sandbox, SandboxKind,
    SandboxState, Supervisor, SystemPaths,
};
use belay_history::state::State;
use belay_history::tracked::{FolderOptions, FolderSpec, Purpose, Tracked};
use belay_store::{Hash, Live, Store};
use belay_tree::changes::{Changes, walk_changes};
use belay_tree::files::Files;
use belay_tree::view::{FolderView, same_subtree};
use belay_undo::transitions;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::folder::state::FolderState;

pub mod keeper;
mod runner;
mod state;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Folder(pub FolderSpec);

/// Starts to track `path`, and saves it as checkpoint 0.
pub fn create_folder(
    engine: &Engine,
    name: &SandboxName,
    path: &Path,
    options: &FolderOptions,
) -> Result<Sandbox> {
    engine.store.read(|db| sandboxes::check_name_is_free(db, name))?;
    let spec = FolderSpec::new(&engine.host, path, options)?;
    let folder = Folder(FolderSpec { repository: spec.new_repository(), ..spec });
    capture::register(engine, name, &folder, &(Arc::new(FolderState::Folder(Hash::ZERO)) as State), None)
}

impl Backend for Folder {
    fn kind(&self) -> SandboxKind {
        SandboxKind::Folder
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    fn to_json(&self) -> String {
        json!({"folder": self}).to_string()
    }

    fn directories(&self) -> Vec<Tracked> {
        let (spec, place) = (self.0.clone(), TreePath::default());
        let root =
            Tracked { index: 0, spec, place, is_read_only: false, purpose: Purpose::Root, enclosure: None };
        let track = |(spec, place)| Tracked {
            index: 1,
            spec,
            place,
            is_read_only: false,
            purpose: Purpose::Repository,
            enclosure: None,
        };
        let repository = repository_of(&self.0).map(track);
        std::iter::once(root).chain(repository).collect()
    }

    fn root(&self) -> Option<&FolderSpec> {
        Some(&self.0)
    }

    fn with_directory(&self, index: usize, directory: FolderSpec) -> Result<Arc<dyn Backend>> {
        let mut spec = self.0.clone();
        match &mut spec.repository {
            Some(repository) if index > 0 => repository.root = directory.root,
            _ => spec = directory,
        }
        Ok(Arc::new(Self(spec)))
    }

    fn private_copies(&self) -> Option<&str> {
        None
    }

    fn access(&self) -> Option<&Access> {
        None
    }

    fn with_access(&self, _: Access) -> Arc<dyn Backend> {
        Arc::new(self.clone())
    }

    fn read_state(&self, json: &str) -> Result<State> {
        Ok(Arc::new(serde_json::from_str::<FolderState>(json).map_err(Error::damaged)?))
    }

    /// A folder's settings refer to no stored data.
    fn mark(&self, _: &Store, _: &mut Live) -> Result<()> {
        Ok(())
    }

    fn status(&self, sandbox: &Sandbox) -> Result<SandboxState> {
        Ok(if self.0.require_root(&sandbox.name).is_ok() {
            SandboxState::Ready
        } else {
            SandboxState::Missing
        })
    }

    fn contents(&self, _: &Sandbox, _: Option<&State>, folders: ReadFolders) -> Result<Contents> {
        let (root, tree) = folders()?.swap_remove(0);
        Ok(Contents { files: Files { tree, root }, processes: None })
    }

    fn changes(&self, sandbox: &Sandbox, old: &Files, new: &Files) -> Result<Changes> {
        walk_changes(old, new, &same_subtree, &*sandbox.engine.reporter)
    }

    /// A folder's own programs run on the host too, so no edit is known to be only the host's.
    fn unsaved_host_edits(&self, _: &Sandbox, _: &[Arc<FolderView>]) -> Result<Vec<TreePath>> {
        Ok(Vec::new())
    }

    fn locked<'a>(&self, sandbox: &'a Locked) -> Box<dyn LockedBackend + 'a> {
        Box::new(LockedFolder(sandbox))
    }
}

struct LockedFolder<'a>(&'a Sandbox);

impl LockedBackend for LockedFolder<'_> {
    fn capture(&self, draft: &Draft) -> Result<CheckpointNumber> {
        // If a step deleted the root, the deletion is a change to save. For a manual checkpoint, a missing root is more
        // likely a mistake.
        if draft.cause == Cause::Manual {
            self.0.check_root()?;
        }
        self.capture_as_it_is(draft, &[])
    }

    fn capture_as_it_is(&self, draft: &Draft, discard: &[TreePath]) -> Result<CheckpointNumber> {
        save_directories(self.0, draft, discard)
    }

    fn rewind(&self, wanted: &HeadMove) -> Result<Outcome> {
        rewind_directories(self.0, wanted)
    }

    fn restore_system_files(&self, _: &State, _: CheckpointNumber, _: SystemPaths) -> Result<()> {
        Err(Error::usage(format!("{} saves no files outside its folder", self.0.name)))
    }

    fn supervisor(&self) -> Option<&dyn Supervisor> {
        None
    }
}

/// A linked worktree's git directory as a directory to save, with its absolute path.
pub(crate) fn repository_of(worktree: &FolderSpec) -> Option<(FolderSpec, TreePath)> {
    let root = worktree.repository.as_ref()?.root.clone();
    let place = TreePath::machine_root().resolve(path_bytes(root.path())).unwrap_or_default();
    Some((
        FolderSpec { root, options: FolderOptions::default(), hidden: Vec::new(), repository: None },
        place,
    ))
}

/// Rewinds a sandbox that consists only of host directories.
pub(crate) fn rewind_directories(sandbox: &Sandbox, wanted: &HeadMove) -> Result<Outcome> {
    let guard =
        save_directories(sandbox, &Draft::new(Cause::Rewind, &wanted.actor), &wanted.options.discard)?;
    let outcome =
        put_back(sandbox, wanted, guard, transitions::from_guard(sandbox, guard, wanted.target)?, || Ok(()))?;
    sandbox.write(|rows| rows.record_move(wanted, outcome.saved)).map(|()| outcome)
}
