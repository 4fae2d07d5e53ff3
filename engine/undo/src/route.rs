//! The path through the tree from one checkpoint to another, and the commands along that path.

use std::collections::HashMap;

use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;
use belay_catalog::checkpoints::Checkpoint;
use belay_catalog::steps::Step;
use belay_history::sandbox::Sandbox;

/// The two branches below the common ancestor `fork`: the one that is left, and the one that is entered.
/// Each maps a checkpoint to its parent.
pub struct Route {
    pub left: HashMap<CheckpointNumber, CheckpointNumber>,
    entered: HashMap<CheckpointNumber, CheckpointNumber>,
    fork: CheckpointNumber,
    /// The commands that may be on either branch, oldest first.
    pub commands: Vec<Step>,
}

pub(crate) fn route_between(
    sandbox: &Sandbox,
    mut from: CheckpointNumber,
    mut to: CheckpointNumber,
) -> Result<Route> {
    let (mut left, mut entered) = (HashMap::new(), HashMap::new());
    // A parent's number is lower than its child's, so the higher of the two is never the common ancestor.
    while from != to {
        let (number, branch) = if from > to { (&mut from, &mut left) } else { (&mut to, &mut entered) };
        let parent =
            sandbox.checkpoint_at(*number)?.parent.map_or(CheckpointNumber::FIRST, |parent| parent.number());
        branch.insert(std::mem::replace(number, parent), parent);
    }
    let commands = sandbox.read(|rows| rows.steps_since(from))?;
    Ok(Route { left, entered, fork: from, commands })
}

/// The steps that a rewind from `from` to `to` takes back or brings back.
pub(crate) fn steps_between(
    sandbox: &Sandbox,
    from: CheckpointNumber,
    to: CheckpointNumber,
) -> Result<Vec<Step>> {
    route_between(sandbox, from, to).map(|route| route.those(|step| route.undoes(step) || route.redoes(step)))
}

impl Route {
    fn leaves(&self, step: &Step) -> bool {
        ends_in(&self.left, step)
    }

    /// Whether following the route takes `command` back. A command with no checkpoint after it counts as part of
    /// whatever followed the checkpoint that it started from.
    pub fn undoes(&self, step: &Step) -> bool {
        self.leaves(step) || (step.after.is_none() && step.before == self.fork && self.entered.is_empty())
    }

    pub(crate) fn redoes(&self, step: &Step) -> bool {
        ends_in(&self.entered, step)
    }

    /// The commands since `target` that cannot be undone. Times are compared too, because in a folder a command that
    /// changed no file may still have acted outside the folder.
    pub(crate) fn irreversible_since(&self, target: &Checkpoint) -> Vec<Step> {
        self.those(|own| {
            own.irreversible
                && !own.footprint.is_query
                && (own.started_at > target.created_at || self.leaves(own))
        })
    }

    pub fn those(&self, keep: impl Fn(&Step) -> bool) -> Vec<Step> {
        self.commands.iter().filter(|step| keep(step)).cloned().collect()
    }
}

fn ends_in(branch: &HashMap<CheckpointNumber, CheckpointNumber>, step: &Step) -> bool {
    match step.after {
        Some(after) => after != step.before && branch.contains_key(&after),
        None => branch.contains_key(&step.before),
    }
}
