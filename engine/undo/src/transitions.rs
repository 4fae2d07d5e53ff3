//! Works out what a rewind does to each of a sandbox's host directories.

use std::sync::Arc;

use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;
use belay_history::restore::transition::Transition;
use belay_history::sandbox::Sandbox;
use belay_tree::view::FolderView;

use crate::shared_repository::rewind_target;

/// The transitions from the live directories, given by index, to checkpoint `number`. `is_saved` says that the live
/// directories have just been saved as head.
pub(crate) fn of_rewind(
    sandbox: &Sandbox,
    lives: &[Arc<FolderView>],
    number: CheckpointNumber,
    is_saved: bool,
) -> Result<Vec<Transition>> {
    let (state, mut all) = (sandbox.state(number)?, Vec::new());
    let directories = sandbox.current()?.directories().into_iter().take(state.snapshots().len());
    for (folder, live) in directories.zip(lives) {
        let exact = Arc::new(folder.view(&sandbox.engine.store, &state)?);
        let exact = exact.over_same_files_as(live)?;
        let merged = if folder.is_layer() {
            None
        } else {
            rewind_target(sandbox, &folder, [live, &exact], number, is_saved)?
        };
        let (is_built_in_memory, target) = (merged.is_some(), merged.map_or(exact, Arc::new));
        let is_merge = is_built_in_memory && folder.is_repository();
        all.push(Transition {
            folder,
            live: Arc::clone(live),
            target,
            is_merge,
            is_built_in_memory,
            databases: Vec::new(),
        });
    }
    Ok(all)
}

/// The transitions from checkpoint `guard`, which has just been saved, to checkpoint `number`.
pub fn from_guard(
    sandbox: &Sandbox,
    guard: CheckpointNumber,
    number: CheckpointNumber,
) -> Result<Vec<Transition>> {
    let state = sandbox.state(guard)?;
    let directories = sandbox.current()?.directories().into_iter().take(state.snapshots().len());
    let lives = directories.map(|folder| folder.view(&sandbox.engine.store, &state).map(Arc::new));
    of_rewind(sandbox, &lives.collect::<Result<Vec<_>>>()?, number, true)
}
