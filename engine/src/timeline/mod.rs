//! The tree of [`Checkpoint`]s, the [`Command`]s between them, and the moves from one to another.

mod checkpoints;
mod commands;
mod moves;
mod preview;
mod prune;
mod recovery;
mod reference;
mod restore;
mod retention;
mod route;
mod undo;

pub(crate) use checkpoints::{Capture, Draft, State, insert_checkpoint, insert_target};
pub use checkpoints::{Cause, Checkpoint};
pub use commands::Command;
pub(crate) use moves::{Move, Outcome, Way, record_move};
pub use moves::{Moved, Rewind, RewindOptions};
pub use preview::Preview;
pub use prune::Pruning;
pub(crate) use recovery::Journal;
pub use reference::Moment;
pub use retention::Retention;
pub use undo::Undo;

use crate::agents::Run;
use crate::error::Result;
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
