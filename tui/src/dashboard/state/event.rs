//! The events that update the state, and the effects that the state asks for in return.

use std::sync::Arc;
use std::time::Duration;

use belay_engine::{ContentDiff, Plan, Request, Result, Sandbox, TreePath, Version};
use belay_themes::Rgb;
use crossterm::event::{KeyEvent, MouseEvent};
use jiff::Timestamp;

use super::{ContentKey, DiffKey, FileTree, History, Listed, Log, Pair, Review};
use crate::dashboard::jobs::{Done, Operation, Query};
use crate::dashboard::link::Order;
use crate::view::changes::Tally;
use crate::view::syntax::Colours;
use crate::view::waterfall::Trace;

pub(in crate::dashboard) enum Event {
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
    History(Sandbox, Result<Box<History>>),
    /// A diff, and how long it took to compute.
    Diff(DiffKey, Result<Box<FileTree>>, Duration),
    Tally(Sandbox, Pair, Option<Tally>, Duration),
    Content(ContentKey, Result<Arc<ContentDiff>>),
    /// Syntax colours for the next batch of a file's lines.
    Colours(ContentKey, Colours),
    Trace(String, Result<Trace>),
    Plan(Box<Request>, Result<Box<Plan>>),
    Log(Sandbox, Result<Box<Log>>),
    Review(Sandbox, Result<Box<Review>>),
    Versions(TreePath, Result<Vec<Version>>),
    Progress(String, u64, Option<u64>),
    Notice(String),
    TerminalChanged,
    Finished(Result<Done>),
}

pub(in crate::dashboard) enum Effect {
    Query(Query),
    Operate(Box<Operation>),
    Cancel,
    Terminal(Order),
    Copy(String),
    Suspend,
    Exit(Exit),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::dashboard) enum Exit {
    Quit,
    Demo,
}
