//! Saves the result of a plan as a checkpoint, so that the live files can be changed to match it.

use std::time::Instant;

use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;
use belay_catalog::checkpoints::Cause;
use belay_catalog::evidence::Outside;
use belay_history::capture::insert_target;
use belay_history::draft::Draft;
use belay_history::sandbox::Sandbox;
use belay_store::{Hash, Writer};

use crate::change::Area;
use crate::files::FilePlan;

/// Saves the planned host directories as a new child of checkpoint `parent`, which supplies the rest of the state.
/// Head does not move.
///
/// Returns the new checkpoint's number, and the live and planned versions of the paths outside the folder.
pub(crate) fn save_target(
    sandbox: &Sandbox,
    plan: &FilePlan,
    parent: CheckpointNumber,
    cause: Cause,
    actor: &str,
) -> Result<(CheckpointNumber, Option<Outside>)> {
    let (started, writer) =
        (Instant::now(), Writer::for_guard(&sandbox.engine.store, &*sandbox.engine.reporter)?);
    let (snapshots, outside) = plan.save(&writer)?;
    let mut state = sandbox.state(parent)?.with_snapshots(&snapshots);
    if let Some(container) = sandbox.backend.container() {
        state = container.with_residents(sandbox, &state, &plan.processes.gone, &writer)?;
    }
    insert_target(sandbox, writer, (&Draft::new(cause, actor), parent), state, started)
        .map(|number| (number, outside))
}

impl FilePlan {
    /// Stores the planned snapshots and returns their hashes by index.
    /// Also returns the live and planned versions of the paths outside the folder.
    pub fn save(&self, writer: &Writer) -> Result<(Vec<Hash>, Option<Outside>)> {
        let (mut snapshots, mut outside) = (Vec::new(), None);
        for (area, [live, target]) in &self.areas {
            let after = match &live.layer {
                Some(layer) => target
                    .with_snapshot(layer.lowered(target)?.joined(target, &*target.unsaved)?)
                    .save(writer)?,
                None => target.save(writer)?,
            };
            match area {
                Area::Saved(_) => snapshots.push(after),
                Area::Outside => {
                    let paths = self.outside_paths.clone();
                    outside = Some(Outside {
                        paths,
                        before: live.save(writer)?,
                        after: Some(after),
                        is_everything: true,
                        is_apply: false,
                    });
                }
            }
        }
        Ok((snapshots, outside))
    }
}
