//! What a container's checkpoint holds.

use std::any::Any;
use std::sync::Arc;

use belay_base::error::{Error, Result};
use belay_history::state::{SavedMemory, SavedState, State};
use belay_store::{Hash, Live, Store};
use belay_tree::snapshot::Snapshot;
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct ContainerState {
    /// The layer, the live folders, and the project's repository if that lies elsewhere.
    snapshots: Vec<Hash>,
    /// How many of the snapshots are not that repository.
    folders: usize,
    /// A stored list of [`Resident`](belay_wire::container::Resident). `None` if no process was running.
    pub(super) residents: Option<Hash>,
}

/// A state as the catalog keeps it, under the name of its kind.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Tagged {
    Container(ContainerState),
}

impl ContainerState {
    pub(super) fn empty(folders: usize) -> State {
        Arc::new(Self { folders, ..Self::default() })
    }

    pub(super) fn parse(json: &str) -> Result<State> {
        let Tagged::Container(state) = serde_json::from_str(json).map_err(Error::damaged)?;
        Ok(Arc::new(state))
    }

    pub(super) fn of(state: &State) -> Result<&Self> {
        (&**state as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| Error::damaged("a container has another kind's checkpoint"))
    }
}

impl SavedState for ContainerState {
    fn to_json(&self) -> String {
        json!({"container": self}).to_string()
    }

    fn snapshots(&self) -> Vec<Hash> {
        self.snapshots.clone()
    }

    fn with_snapshots(&self, snapshots: &[Hash]) -> State {
        Arc::new(Self { snapshots: snapshots.to_vec(), ..self.clone() })
    }

    fn mark(&self, store: &Store, live: &mut Live) -> Result<()> {
        self.residents.into_iter().for_each(|list| live.keep(list));
        self.snapshots.iter().try_for_each(|&snapshot| Snapshot::mark(snapshot, store, live))
    }

    fn memory(&self) -> Option<&dyn SavedMemory> {
        None
    }

    /// Leaves out a worktree's repository: other worktrees share it, and an import has no place for it.
    fn for_archive(&self, _: bool) -> State {
        self.with_snapshots(&self.snapshots[..self.folders.min(self.snapshots.len())])
    }
}
