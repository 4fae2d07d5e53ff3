//! The work that the state asks for. [`jobs`](crate::jobs) carries it out.

use std::path::PathBuf;
use std::sync::Arc;

use belay_base::error::Error;
use belay_base::ids::{CheckpointNumber, CommentNumber};
use belay_base::names::SandboxName;
use belay_base::path::TreePath;
use belay_catalog::comments::Comment;
use belay_catalog::runs::Run;
use belay_catalog::timeline::Timeline;
use belay_engine::comments::Lines;
use belay_engine::diff_drivers::Driver;
use belay_engine::real_home::{HomePlan, HomeRequest};
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_review::test_command::{Bisection, Probe};
use belay_tree::diff::{ContentDiff, Diff};
use belay_undo::plan::Plan;
use belay_undo::request::{Goal, Request};
use belay_view::Needle;

use super::{ContentKey, DiffKey, OutputKey, Pair};

/// Work that only reads.
pub(crate) enum Query {
    Sandboxes,
    History(Sandbox),
    /// Judges these steps, given by their index, by their output.
    Failures(Sandbox, Arc<Timeline>, Vec<usize>),
    /// Finds the versions of the path that the timeline is filtered by.
    Touching(Sandbox, TreePath),
    Diff(Sandbox, Arc<Timeline>, DiffKey),
    /// Counts the changes between head and the live state.
    Live(Sandbox, Pair),
    Tallies(Sandbox, Arc<Timeline>, Vec<Pair>),
    Contents(Source, Vec<Wanted>),
    /// Like `Contents`, for the files that have a diff driver and so take much longer.
    Converted(Source, Vec<Wanted>),
    Colours(Source, Vec<(usize, Arc<ContentDiff>)>),
    Blame(Source, Vec<Wanted>),
    Moves(Source, Vec<Wanted>),
    /// Searches the files in the given order. The flag says whether that order is backwards.
    Search(Source, Vec<Wanted>, (Needle, bool)),
    Output(Sandbox, OutputKey),
    Processes(Sandbox, Arc<Timeline>),
    Trace(String),
    /// Plans a request. The path is the directory that the dashboard was opened in, whose worktree has "the last step".
    Plan(Sandbox, Box<Request>, Option<PathBuf>),
    Log(Sandbox),
    Review(Sandbox),
    Versions(Sandbox, TreePath),
}

/// The diff in view, and how its files are to be read.
pub(crate) struct Source {
    pub(crate) sandbox: Sandbox,
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) diff: Arc<Diff>,
    pub(crate) key: ContentKey,
    pub(crate) comments: Arc<[Comment]>,
}

/// One file of the diff.
pub(crate) struct Wanted {
    pub(crate) file: usize,
    /// The checkpoint at which the file was viewed, if only what is new since then is shown.
    pub(crate) since: Option<CheckpointNumber>,
    pub(crate) driver: Option<Arc<Driver>>,
}

/// Work that changes a sandbox.
pub(crate) enum Operation {
    Checkpoint(Sandbox, Option<String>),
    Label(Sandbox, CheckpointNumber, String),
    /// Applies a request. The plan, if there is one, is the one that the user confirmed.
    Apply(Sandbox, Box<Request>, Option<Box<Plan>>),
    RewindUnlessEdited(Sandbox, CheckpointNumber),
    Accept(Sandbox, Box<Run>),
    /// Runs a shell line as a check.
    Check(Sandbox, Trial, String),
    Allow(Sandbox, String),
    Fork(Sandbox, CheckpointNumber, SandboxName),
    Start(Sandbox),
    Stop(Sandbox),
    Track(SandboxName, PathBuf),
    /// Prepares the merge of a fork, or of these paths of it, for the user to confirm.
    PreviewMerge(Sandbox, Vec<TreePath>),
    /// Plans an apply to the real home, for the user to confirm.
    PreviewHome(Sandbox, HomeRequest),
    ApplyHome(Sandbox, Box<HomePlan>),
    CreateContainer(SandboxName, PathBuf),
    CreateMachine(SandboxName),
}

/// Where a check runs.
#[derive(Clone, Copy)]
pub(crate) enum Trial {
    At(Moment),
    /// Without `good`, the search goes back until the check passes.
    Bisect {
        good: Option<CheckpointNumber>,
        bad: Moment,
    },
}

/// The result of an operation.
pub(crate) enum Done {
    /// Head has moved, so the dashboard selects it and shows this message.
    Moved(String),
    Said(String),
    Created(SandboxName),
    /// A fork was applied to this sandbox, so the dashboard goes there.
    Merged(SandboxName, String),
    /// The request needs a look from the user. The error is why it was not applied, if it was tried.
    NeedsConsent(Sandbox, Box<Request>, Option<Error>),
    HomePlanned(Sandbox, Box<HomePlan>),
    Checked(Probe),
    Bisected(Box<Bisection>),
}

/// Work that stores a reviewer's comments and marks.
pub(crate) enum Errand {
    AddComment(Lines, String),
    /// Changes a comment's text. Empty text removes the comment.
    RewordComment(CommentNumber, String),
    /// Marks files of a diff, whose new side is at the given moment.
    MarkViewed(Arc<Diff>, Vec<usize>, Moment),
    UnmarkViewed(Vec<TreePath>),
    Looked(CheckpointNumber),
}

/// A program that gets the user's terminal until it ends.
pub(crate) enum Outing {
    /// Edits the live file, at the place of the line with index `line` in the version `shown`, which is from `at`.
    Edit {
        path: TreePath,
        at: Moment,
        shown: String,
        line: u32,
    },
    Shell(Moment),
}

impl Operation {
    pub(crate) fn activity(&self) -> &'static str {
        match self {
            Self::Checkpoint(..) | Self::Label(..) => "saving",
            Self::Apply(_, request, _) => match request.goal {
                Goal::Rewind(_) | Goal::Redo => "rewinding",
                Goal::Undo(_) | Goal::UndoLast(_) | Goal::Lines(_) => "undoing",
                Goal::Reject(_) => "rejecting",
                Goal::Merge(_) => "applying",
                Goal::Restore { .. } => "restoring",
            },
            Self::RewindUnlessEdited(..) => "rewinding",
            Self::Check(..) => "checking",
            Self::Accept(..) => "accepting",

            Self::Allow(..) => "allowing",
            Self::Fork(..) => "forking",
            Self::Start(_) => "starting",
            Self::Stop(_) => "stopping",
            Self::PreviewHome(..) | Self::PreviewMerge(..) => "comparing",
            Self::ApplyHome(..) => "applying",
            Self::Track(..) | Self::CreateContainer(..) | Self::CreateMachine(_) => "creating",
        }
    }
}
