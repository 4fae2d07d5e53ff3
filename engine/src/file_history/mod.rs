//! Queries across all of a sandbox's checkpoints: the versions of a path, who wrote its lines, deleted paths, and search.

use belay_base::ids::CheckpointNumber;
use belay_catalog::checkpoints::{Cause, Checkpoint};
use belay_catalog::steps::Step;
mod blame;
mod deleted;
mod search;
mod versions;

use std::collections::HashMap;

use belay_base::error::{Error, Result};
use belay_catalog::timeline::Timeline;
use belay_history::sandbox::Sandbox;
use belay_history::state::State;
use belay_history::view::View;
use belay_store::lock::Lock;
pub use blame::{Author, Blame, blame};
pub use deleted::{Deleted, deleted};
pub use search::{Hit, Query, Scope, search};
pub use versions::{Version, versions};

/// A sandbox's history, read at one moment. It stays readable even if checkpoints are thinned meanwhile.
struct Past<'a> {
    sandbox: &'a Sandbox,
    timeline: Timeline,
    states: HashMap<CheckpointNumber, State>,
    _lease: Lock,
}

impl<'a> Past<'a> {
    fn of(sandbox: &'a Sandbox) -> Result<Self> {
        let lease = sandbox.engine.store.lease(&*sandbox.engine.reporter)?;
        let (timeline, states) = sandbox.read(|rows| Ok((rows.timeline()?, sandbox.states_in(rows)?)))?;
        Ok(Self { sandbox, timeline, states: states.into_iter().collect(), _lease: lease })
    }

    fn view(&self, number: CheckpointNumber) -> Result<View> {
        let state =
            self.states.get(&number).ok_or_else(|| Error::damaged("a checkpoint lacks its parent"))?;
        self.sandbox.view_of(number, state)
    }
}

/// Who made a change that `checkpoint` is the first to hold. `None` if thinning has merged the change with others.
fn actor_of(maker: Option<&Step>, checkpoint: &Checkpoint) -> Option<String> {
    match (maker, checkpoint.cause) {
        (Some(step), _) => Some(step.actor.clone()),
        _ if checkpoint.joined > 0 => None,
        (_, Cause::Undo | Cause::Restore | Cause::Create) => Some(checkpoint.actor.clone()),
        _ => Some("human".to_owned()),
    }
}
