//! The events that update the state, and the effects that the state asks for in return.

use std::sync::Arc;
use std::time::Duration;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_engine::file_history::Version;
use belay_history::sandbox::Sandbox;
use belay_themes::Rgb;
use belay_tree::diff::ContentDiff;
use belay_undo::plan::Plan;
use belay_undo::request::Request;
use belay_view::changes::Tally;
use belay_view::syntax::Colours;
use belay_view::waterfall::Trace;
use crossterm::event::{KeyEvent, MouseEvent};
use jiff::Timestamp;

use super::{ContentKey, DiffKey, FileTree, History, Listed, Log, Pair, Review};
use crate::jobs::{Done, Operation, Query};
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

pub(crate) enum Effect {
    Query(Query),
    Operate(Box<Operation>),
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
