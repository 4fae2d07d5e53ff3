//! Takes a checkpoint of the live state. If the store is full, old checkpoints make room.

use belay_base::error::Result;
use belay_catalog::checkpoints::{Cause, Checkpoint};
use belay_history::draft::{Draft, Recheck};
use belay_history::sandbox::{Sandbox, check_label};
use belay_history::thinning::room::making_room;
use belay_undo::recovery::lock_settled;

/// Saves the live state as a new checkpoint.
pub fn checkpoint(sandbox: &Sandbox, label: Option<&str>) -> Result<Checkpoint> {
    let label = label.map(check_label).transpose()?.flatten();
    let recheck = if label.is_some() { Recheck::Everything } else { Recheck::Nothing };
    save(sandbox, &Draft { label, recheck, ..Draft::new(Cause::Manual, &sandbox.engine.host.actor) })
}

/// Like an automatic checkpoint: returns head if nothing has changed, and does not start a stopped machine.
pub fn save_changes(sandbox: &Sandbox) -> Result<Checkpoint> {
    save_as_it_is(sandbox, &Draft::new(Cause::Command, &sandbox.engine.host.actor))
}

/// Takes the checkpoint that `draft` describes. A stopped sandbox is started first.
pub fn save(sandbox: &Sandbox, draft: &Draft) -> Result<Checkpoint> {
    sandbox.checkpoint_at(making_room(sandbox, draft, || lock_settled(sandbox)?.backend().capture(draft))?)
}

/// Like [`save`], but does not start a stopped sandbox.
pub fn save_as_it_is(sandbox: &Sandbox, draft: &Draft) -> Result<Checkpoint> {
    if sandbox.mirror.is_some() {
        return sandbox.checkpoint_at(sandbox.head_number()?);
    }
    let capture = || lock_settled(sandbox)?.backend().capture_as_it_is(draft, &[]);
    sandbox.checkpoint_at(making_room(sandbox, draft, capture)?)
}
