//! What cannot go back in a container because it was applied to the real home, which shows through the layer.

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_history::view::Moment;
use belay_tree::view::layer::is_transparent;

use crate::history::{History, StepStatuses};
use crate::request::Kept;

/// Call this after a rewind or an undo, with the history from before it.
pub(crate) fn kept_by_applies(before: &History) -> Result<Vec<Kept>> {
    let (sandbox, mut kept) = (before.sandbox, Vec::new());
    if !before.steps().iter().any(|step| step.outside.as_ref().is_some_and(|own| own.is_apply)) {
        return Ok(kept);
    }
    let timeline = sandbox.timeline()?;
    let standing = StepStatuses::new(&timeline);
    let [old, new] = [before.standing.head, standing.head].map(|head| sandbox.view(Moment::Checkpoint(head)));
    let (old, new) = (old?, new?);
    let Some((old_layer, new_layer)) = old.folder(0).layer.as_ref().zip(new.folder(0).layer.as_ref()) else {
        return Ok(kept);
    };
    for step in timeline.steps.iter().filter(|step| !standing.is_undone(step)) {
        for path in step.outside.iter().filter(|own| own.is_apply).flat_map(|own| &own.paths) {
            let covered = old.folder(0).entry_below(&old_layer.raw.root, path)?.is_some();
            let covers = new.folder(0).entry_below(&new_layer.raw.root, path)?.is_some_and(|own| {
                !is_transparent(&own) || new.folder(0).entries(&own.body).is_ok_and(|all| !all.is_empty())
            });
            if covered && !covers {
                let reason = format!("the real home has it too, until you undo step {}", step.step);
                kept.push(Kept::new(TreePath::machine_root().below(path), reason));
            }
        }
    }
    Ok(kept)
}
