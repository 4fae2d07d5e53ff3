//! The path through the tree from one checkpoint to another, and the commands along that path.

use std::collections::HashMap;

use belay_base::error::Result;

use super::{Checkpoint, Command};
use crate::sandbox::Sandbox;

/// The two branches below the common ancestor `fork`: the one that is left, and the one that is entered.
/// Each maps a checkpoint to its parent.
pub(crate) struct Route {
    pub(super) left: HashMap<u64, u64>,
    entered: HashMap<u64, u64>,
    fork: u64,
    /// The commands that may be on either branch, oldest first.
    pub(super) commands: Vec<Command>,
}

impl Sandbox {
    pub(crate) fn route(&self, mut from: u64, mut to: u64) -> Result<Route> {
        let (mut left, mut entered) = (HashMap::new(), HashMap::new());
        // A parent's number is lower than its child's, so the higher of the two is never the common ancestor.
        while from != to {
            let (number, branch) = if from > to { (&mut from, &mut left) } else { (&mut to, &mut entered) };
            let parent = self.checkpoint_at(*number)?.parent.map_or(0, |parent| parent.number());
            branch.insert(std::mem::replace(number, parent), parent);
        }
        let commands = self.engine.store.read(|db| self.select_commands(db, from))?;
        Ok(Route { left, entered, fork: from, commands })
    }

    /// The steps that a rewind from `from` to `to` takes back or brings back.
    pub(crate) fn steps_between(&self, from: u64, to: u64) -> Result<Vec<Command>> {
        self.route(from, to).map(|route| route.those(|step| route.undoes(step) || route.redoes(step)))
    }
}

impl Route {
    fn leaves(&self, command: &Command) -> bool {
        ends_in(&self.left, command)
    }

    /// Whether following the route takes `command` back. A command with no checkpoint after it counts as part of
    /// whatever followed the checkpoint that it started from.
    pub(crate) fn undoes(&self, command: &Command) -> bool {
        self.leaves(command)
            || (command.after.is_none() && command.before == self.fork && self.entered.is_empty())
    }

    pub(crate) fn redoes(&self, command: &Command) -> bool {
        ends_in(&self.entered, command)
    }

    /// The commands since `target` that cannot be undone. Times are compared too, because in a folder a command that
    /// changed no file may still have acted outside the folder.
    pub(crate) fn irreversible_since(&self, target: &Checkpoint) -> Vec<Command> {
        self.those(|own| {
            own.irreversible
                && !own.footprint.is_query
                && (own.started_at > target.created_at || self.leaves(own))
        })
    }

    pub(crate) fn those(&self, keep: impl Fn(&Command) -> bool) -> Vec<Command> {
        self.commands.iter().filter(|command| keep(command)).cloned().collect()
    }
}

fn ends_in(branch: &HashMap<u64, u64>, command: &Command) -> bool {
    match command.after {
        Some(after) => after != command.before && branch.contains_key(&after),
        None => branch.contains_key(&command.before),
    }
}
