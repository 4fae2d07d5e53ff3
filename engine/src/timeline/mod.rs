//! The tree of [`Checkpoint`]s, the [`Command`]s between them, and the moves from one to another.

mod checkpoints;
mod commands;
mod footprint;
mod moves;
mod observe;
mod preview;
mod prune;
mod recovery;
mod reference;
mod retention;
mod room;
mod route;
mod traces;

use belay_base::error::Result;
pub use checkpoints::{Cause, Checkpoint};
pub(crate) use checkpoints::{Draft, NewCheckpoint, State, insert_checkpoint, insert_target};
pub use commands::{Command, StepState};
pub(crate) use footprint::Footprint;
pub(crate) use moves::{HeadMove, MoveKind, Outcome, Partial, record_move};
pub use moves::{Moved, Rewind, RewindOptions};
pub(crate) use observe::{Ending, Start};
pub use preview::Preview;
pub use prune::Pruning;
pub(crate) use recovery::Journal;
pub use reference::{Moment, parse_time};
pub use retention::Retention;

use crate::agents::Run;
use crate::sandbox::Sandbox;

/// A sandbox's whole history, each part oldest first.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Timeline {
    pub checkpoints: Vec<Checkpoint>,
    pub commands: Vec<Command>,
    pub rewinds: Vec<Rewind>,
    pub runs: Vec<Run>,
}

impl Timeline {
    pub(crate) fn checkpoint(&self, number: u64) -> Option<&Checkpoint> {
        let index = self.checkpoints.binary_search_by_key(&number, |checkpoint| checkpoint.id.number());
        Some(&self.checkpoints[index.ok()?])
    }

    /// Checkpoint `number`, then its parent, and so on.
    pub(crate) fn ancestry(&self, number: u64) -> impl Iterator<Item = u64> {
        std::iter::successors(Some(number), |&number| {
            Some(self.checkpoint(number)?.parent.as_ref()?.number())
        })
    }

    /// The commands whose changes first appear in one of these checkpoints.
    /// Skips a command that only launched an agent or a shell.
    pub(crate) fn commands_into(&self, numbers: &[u64]) -> Vec<&Command> {
        let is_into = |command: &&Command| {
            numbers.iter().filter_map(|&number| self.checkpoint(number)).any(|checkpoint| {
                let number = checkpoint.id.number();
                match command.after {
                    Some(after) => {
                        command.before < number
                            && number <= after
                            && self.ancestry(after).any(|own| own == number)
                    }
                    None => {
                        checkpoint.parent.as_ref().is_some_and(|parent| parent.number() == command.before)
                    }
                }
            })
        };
        let has_parts = |whole: &Command| {
            self.commands.iter().any(|part| part.session.is_some() && part.is_part_of(whole))
        };
        self.commands.iter().filter(is_into).filter(|command| !has_parts(command)).collect()
    }
}

impl Sandbox {
    pub fn timeline(&self) -> Result<Timeline> {
        self.engine.store.read(|db| self.select_timeline(db))
    }

    pub(crate) fn select_timeline(&self, db: &rusqlite::Connection) -> Result<Timeline> {
        Ok(Timeline {
            checkpoints: self.select_checkpoints(db, "ORDER BY number", &[])?,
            commands: self.select_commands(db, 0)?,
            rewinds: self.select_rewinds(db)?,
            runs: self.select_runs(db)?,
        })
    }
}
