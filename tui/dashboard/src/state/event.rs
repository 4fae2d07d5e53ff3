//! The events that update the state, and the effects that the state asks for in return.

use std::time::Duration;

use belay_base::error::{Error, Result};
use belay_base::ids::StepNumber;
use belay_base::names::SandboxName;
use belay_base::path::TreePath;
use belay_engine::file_history::{Blame, Version};
use belay_engine::processes::RunningProcess;
use belay_history::sandbox::Sandbox;
use belay_review::test_command::Probe;
use belay_themes::Rgb;
use belay_tree::diff::moved::Move;
use belay_undo::plan::Plan;
use belay_undo::request::Request;
use belay_view::changes::Tally;
use belay_view::printed::Printed;
use belay_view::syntax::Colours;
use belay_view::waterfall::Trace;
use crossterm::event::{KeyEvent, MouseEvent};
use jiff::Timestamp;

use super::{
    ContentKey, DiffKey, Done, Errand, History, Listed, Loaded, Log, Notes, Operation, Outing, OutputKey,
    Pair, Query, Review, Stream,
};
use crate::link::Order;

pub(crate) enum Event {
    Key(KeyEvent),
    Mouse(MouseEvent),
    Paste(String),
    Resize(u16, u16),
    Background(Rgb),
    Suspend,
    Terminate,
    Tick(Timestamp),
    StoreChanged {
        timeline: bool,
        spans: bool,
    },
    /// The list of sandboxes, and the size of the store in bytes.
    Sandboxes(Result<(Vec<Listed>, u64)>),
    /// A sandbox is missing from that list, because it could not be read.
    Unreadable(SandboxName, Error),
    History(Sandbox, Result<Box<History>>),
    Notes(Sandbox, Notes),
    /// For some steps that have no exit code: whether their output shows a failure.
    Failures(Sandbox, Vec<(StepNumber, bool)>),
    Touching(TreePath, Result<Vec<Version>>),
    /// A diff, and how long it took to compute.
    Diff(DiffKey, Result<Box<Stream>>, Duration),
    Tally(Sandbox, Pair, Option<Tally>, Duration),
    /// This event and the next two name a file by its index in the diff.
    Content(ContentKey, usize, Result<Loaded>),
    /// Syntax colours for a batch of a file's lines, from the line with index `first`.
    Colours {
        key: ContentKey,
        file: usize,
        first: usize,
        lines: Colours,
        is_last: bool,
    },
    Blame(ContentKey, usize, [Option<Blame>; 2]),
    Moves(DiffKey, Vec<Move>),
    /// The next file that has a match of the search.
    Found {
        key: DiffKey,
        file: Option<usize>,
        backwards: bool,
    },
    /// The rows of the Output tab, and whether more may follow.
    Output(OutputKey, Result<(Box<Printed>, bool)>),
    Processes(Sandbox, Result<Vec<RunningProcess>>),
    Trace(String, Result<Trace>),
    Plan(Box<Request>, Result<Box<Plan>>),
    Log(Sandbox, Result<Box<Log>>),
    Review(Sandbox, Result<Box<Review>>),
    Versions(TreePath, Result<Vec<Version>>),
    Progress(String, u64, Option<u64>),
    /// A check has run at one checkpoint.
    Probe(Probe),
    Notice(String),
    TerminalChanged,
    /// An errand has ended.
    Stored(Result<()>),
    /// An outing has ended, and the dashboard has the terminal again.
    Returned(Result<()>),
    Finished(Result<Done>),
}

pub(crate) enum Effect {
    Query(Query),
    Operate(Box<Operation>),
    Errand(Sandbox, Errand),
    Outing(Sandbox, Outing),
    Cancel,
    Terminal(Order),
    Copy(String),
    Suspend,
    Exit(Exit),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Exit {
    Quit,
    Demo,
}
