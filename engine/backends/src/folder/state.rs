//! What a folder's checkpoint holds.

use std::sync::Arc;

use belay_base::error::Result;
use belay_history::state::{SavedMemory, SavedState, State};
use belay_store::{Hash, Live, Store};
use belay_tree::snapshot::Snapshot;
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum FolderState {
    Folder(Hash),
    /// A folder whose git directory lies elsewhere.
    Worktree {
        files: Hash,
        repository: Hash,
    },
}

impl SavedState for FolderState {
    fn to_json(&self) -> String {
        json!(self).to_string()
    }

    fn snapshots(&self) -> Vec<Hash> {
        match *self {
            Self::Folder(snapshot) => vec![snapshot],
            Self::Worktree { files, repository } => vec![files, repository],
        }
    }

    fn with_snapshots(&self, snapshots: &[Hash]) -> State {
        Arc::new(match *snapshots {
            [files, repository] => Self::Worktree { files, repository },
            _ => Self::Folder(snapshots[0]),
        })
    }

    fn mark(&self, store: &Store, live: &mut Live) -> Result<()> {
        self.snapshots().into_iter().try_for_each(|snapshot| Snapshot::mark(snapshot, store, live))
    }

    fn memory(&self) -> Option<&dyn SavedMemory> {
        None
    }

    /// Leaves out a worktree's repository: other worktrees share it, and an import has no place for it.
    fn for_archive(&self, _: bool) -> State {
        self.with_snapshots(&self.snapshots()[..1])
    }
}
