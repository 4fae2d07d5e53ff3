//! What a checkpoint holds. Each backend has its own type for that, behind [`SavedState`].

use std::any::Any;
use std::sync::Arc;

use belay_base::error::{Error, Result};
use belay_store::{Hash, Live, Store};

pub type State = Arc<dyn SavedState>;

/// The root hashes of everything that a checkpoint holds.
pub trait SavedState: Any + Send + Sync {
    /// The text that the catalog keeps, and that the backend reads back.
    fn to_json(&self) -> String;

    /// The snapshot of each host directory, in the order of the sandbox's directories.
    fn snapshots(&self) -> Vec<Hash>;

    fn with_snapshots(&self, snapshots: &[Hash]) -> State;

    /// Marks everything that the state refers to as in use.
    fn mark(&self, store: &Store, live: &mut Live) -> Result<()>;

    /// The saved memory of the sandbox's processes. `None` if the checkpoint has none.
    fn memory(&self) -> Option<&dyn SavedMemory>;

    /// The part of the state that an archive holds.
    fn for_archive(&self, with_memory: bool) -> State;
}

/// The part of a state from which processes resume.
pub trait SavedMemory {
    fn mark_memory(&self, store: &Store, live: &mut Live) -> Result<()>;

    /// The same state after its memory was lost to damage.
    fn without_memory(&self) -> State;
}

impl dyn SavedState {
    pub fn snapshot(&self, index: usize) -> Result<Hash> {
        self.snapshots().get(index).copied().ok_or_else(|| Error::damaged("a checkpoint lacks a mount"))
    }
}
