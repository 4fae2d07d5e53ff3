//! The evidence that is kept with each step. An undo uses it to tell the step's changes from other changes.

use belay_base::error::{ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_store::{Hash, Live, Store};
use belay_tree::git::WorktreeName;
use belay_tree::snapshot::Snapshot;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::kinship::Identity;

/// The limits on what one step saves outside the folder, over all its paths.
pub const MAX_OUTSIDE_BYTES: u64 = 64 << 20;

pub const MAX_OUTSIDE_PATHS: u64 = 10_000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Footprint {
    /// The sandbox paths that the step's command line says it changes. Each includes everything below it.
    pub names: Vec<TreePath>,
    /// This field and the next three mean the same as in [`Targets`](belay_base::risk::Targets).
    pub is_complete: bool,
    pub is_query: bool,
    pub inserts_nothing: bool,
    pub starts_background: bool,
    /// Whether the step kept running after its caller had moved on.
    pub is_background: bool,
    /// Whether the step ran on the host, in a folder that a machine has mounted.
    pub is_beside_machine: bool,
    /// The worktrees that the step ran in. Empty if that is not known.
    pub worktrees: Vec<Worktree>,
    /// The files that processes older than the step had open for writing when the step ended.
    pub logs: Vec<TreePath>,
    /// The paths outside the folder that the step names and that could not be saved.
    pub unsaved_outside: Vec<(TreePath, NotSaved)>,
    /// For a step that continues in the background: the checkpoint at which its agent stopped or its caller moved on.
    pub unattended_from: Option<CheckpointNumber>,
    /// When the checkpoint after the step was complete.
    pub saved_at: Option<Timestamp>,
    /// For a step that applied a fork.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub applied: Option<Box<AppliedFork>>,
}

/// How much of a fork a step has applied.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AppliedFork {
    pub fork: Identity,
    /// The fork's checkpoint.
    pub at: CheckpointNumber,
    /// The paths that were chosen. Empty for all.
    pub only: Vec<TreePath>,
    /// The paths that were kept as they were.
    pub except: Vec<TreePath>,
}

impl Footprint {
    /// Frees the spare room in the lists, which would add up over the steps of a long timeline.
    pub(crate) fn compacted(mut self) -> Self {
        self.names.shrink_to_fit();
        self.worktrees.shrink_to_fit();
        self
    }

    /// Whether the step ran in the worktree that has this root. `None` matches any worktree.
    pub fn ran_in(&self, worktree: Option<&TreePath>) -> bool {
        let mut roots = self.worktrees.iter().filter_map(|own| own.root.as_ref()).peekable();
        worktree.is_none_or(|here| {
            if roots.peek().is_none() { here.is_root() } else { roots.any(|root| root == here) }
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Worktree {
    /// The sandbox path of the worktree's root. `None` if the worktree is outside the sandbox.
    pub root: Option<TreePath>,
    pub name: WorktreeName,
}

/// Two versions of some paths outside the folder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outside {
    /// The paths, relative to `/`, without the leading slash.
    pub paths: Vec<TreePath>,
    pub before: Hash,
    /// The snapshot after the step. `None` until the step has ended.
    pub after: Option<Hash>,
    /// Whether these paths are all that the step can have changed outside the folder.
    pub is_everything: bool,
    /// Whether the step is an apply to the real home, which only an undo of that step takes back.
    #[serde(default)]
    pub is_apply: bool,
}

impl Outside {
    /// Marks both snapshots as in use. Damage to them must not stop garbage collection, so it is ignored here. An undo
    /// that needs a damaged snapshot is refused.
    pub fn mark(&self, store: &Store, live: &mut Live) -> Result<()> {
        self.after.into_iter().chain([self.before]).try_for_each(|hash| {
            match Snapshot::mark(hash, store, live) {
                Err(error) if error.kind() == ErrorKind::Damaged => Ok(()),
                marked => marked,
            }
        })
    }
}

/// Why a path that a step names is not saved.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum NotSaved {
    Credential,
    TooLarge,
}

impl std::fmt::Display for NotSaved {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Credential => formatter.write_str("it may hold credentials"),
            Self::TooLarge => {
                write!(
                    formatter,
                    "a step saves at most {} MiB and {MAX_OUTSIDE_PATHS} paths there",
                    MAX_OUTSIDE_BYTES >> 20
                )
            }
        }
    }
}
