//! The requests that a front end can make, and the conflicts, kept paths and details that it gets back.

use belay_base::error::{Error, ErrorKind, Remedy};
use belay_base::ids::{CheckpointNumber, RunNumber, SandboxId, StepNumber};
use belay_base::names::{CheckpointId, SandboxName};
use belay_base::path::TreePath;
use belay_base::words::first_few;
use belay_catalog::contacts::Contact;
use belay_catalog::kinship::Identity;
use belay_catalog::moves::{Choice, RewindOptions};
use belay_catalog::steps::Step;
use belay_tree::files::LeftOut;
use belay_tree::left_out::LeftOutReason;
use serde::Serialize;

use crate::lines::LineEdit;

const LISTED: usize = 5;

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub goal: Goal,
    pub options: RewindOptions,
    pub choice: Choice,
}

impl Request {
    pub fn new(goal: Goal) -> Self {
        Self { goal, options: RewindOptions::default(), choice: Choice::default() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Goal {
    /// Return to this checkpoint.
    Rewind(CheckpointNumber),
    /// Take back the last step that changed something. With the root of a worktree, the last one that ran there.
    UndoLast(Option<TreePath>),
    /// Take back these steps.
    Undo(Vec<StepNumber>),
    /// Take back the run that has this number, and record that decision.
    Reject(RunNumber),
    /// Restore these paths from checkpoint `from`.
    Restore { paths: Vec<TreePath>, from: CheckpointNumber },
    /// Take back some lines of one file.
    Lines(Box<LineEdit>),
    /// Reverse the last rewind, undo, reject or restore.
    Redo,
    /// Merge in what this fork has changed, as a new step.
    Merge(Box<Fork>),
}

/// A fork of the sandbox, at one of its checkpoints.
#[derive(Clone, Debug, PartialEq)]
pub struct Fork {
    pub id: SandboxId,
    pub identity: Identity,
    pub name: SandboxName,
    pub at: CheckpointNumber,
}

/// A change that cannot be taken back without losing a later one.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Conflict {
    #[serde(flatten, serialize_with = "TreePath::as_path_field")]
    pub path: TreePath,
    pub reason: String,
    /// The later steps that changed the path. Empty if it was changed outside any step.
    pub steps: Vec<StepNumber>,
}

impl std::fmt::Display for Conflict {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { path, reason, steps } = self;
        match steps.len() {
            0 => write!(formatter, "{path}: {reason}"),
            1 => write!(formatter, "{path}: {reason} (step {})", steps[0]),
            _ => write!(formatter, "{path}: {reason} (steps {})", first_few(steps, LISTED)),
        }
    }
}

pub fn refuse(conflicts: &[Conflict]) -> Error {
    let listed = Vec::from_iter(conflicts.iter().take(LISTED).map(ToString::to_string)).join("; ");
    let more =
        conflicts.len().checked_sub(LISTED).filter(|more| *more > 0).map(|more| format!("; and {more} more"));
    let first = &conflicts[0].path;
    let remedy = match first.as_bytes() {
        b"/" => Remedy::FilesOnlyOrOverwrite,
        _ => Remedy::KeepOrOverwrite(first.clone()),
    };
    Error::new(
        ErrorKind::Conflict,
        format!("nothing was changed, since later work is in the way: {listed}{}", more.unwrap_or_default()),
    )
    .with_remedy(remedy)
}

/// A change that is not taken back.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Kept {
    #[serde(flatten, serialize_with = "TreePath::as_path_field")]
    pub path: TreePath,
    pub reason: String,
    /// Whether the user asked to keep the change. If so, the result still counts as complete.
    pub asked: bool,
}

impl Kept {
    pub fn new(path: TreePath, reason: impl std::fmt::Display) -> Self {
        Self { path, reason: reason.to_string(), asked: false }
    }

    pub fn unsaved(path: TreePath, reason: LeftOutReason) -> Self {
        Self::new(path, format_args!("not saved: {reason}"))
    }

    /// Converts a path that a rewind left alone. `None` if the rewind was never meant to restore that path.
    pub(crate) fn of_rewind(left: &LeftOut) -> Option<Self> {
        let is_missed = matches!(
            left.reason,
            LeftOutReason::Open
                | LeftOutReason::Failed
                | LeftOutReason::GitWorktrees
                | LeftOutReason::SameName
        );
        is_missed.then(|| Self::new(left.path.clone(), left.reason))
    }
}

impl std::fmt::Display for Kept {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} ({})", self.path, self.reason)
    }
}

/// What happens to a path besides being put back, such as a merge, or changes to database rows or git refs.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct UnitChange {
    #[serde(flatten, serialize_with = "TreePath::as_path_field")]
    pub path: TreePath,
    pub text: String,
}

/// The result of a rewind, undo, restore or redo.
#[derive(Clone, Debug, Serialize)]
pub struct Moved {
    pub sandbox: SandboxName,
    pub to: CheckpointId,
    /// The checkpoint that holds the state from before the move.
    pub saved: CheckpointId,
    pub duration_ms: u64,
    /// Whether a machine resumed the processes that were saved in the target.
    pub resumed: bool,
    pub left_alone: Vec<LeftOut>,
    /// This field and the next mean the same as in [`Preview`](crate::preview::Preview).
    pub irreversible: Vec<Step>,
    pub contacted: Vec<Contact>,
    pub warnings: Vec<String>,
    pub trace_id: Option<String>,
}

pub(crate) fn cannot_keep(path: &TreePath) -> Error {
    const MOUNTS_ONLY: &str = "in a machine, only paths in its mounts can be kept";
    Error::new(ErrorKind::UnknownPath, format!("{path} is not among the paths that can be kept"))
        .with_flag_hint(
            format!("--dry-run lists what would change; {MOUNTS_ONLY}"),
            format!("the preview lists what would change; {MOUNTS_ONLY}"),
        )
}
