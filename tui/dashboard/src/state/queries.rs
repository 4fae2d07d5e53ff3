//! Decides what to read from the store. After each event, the state works out what it needs, and sends a query for
//! whatever differs from its last request. So no action has to track which data it made stale.

use std::sync::Arc;
use std::time::Duration;

use belay_base::ids::{CheckpointNumber, RunNumber, StepNumber};
use belay_base::names::SandboxName;
use belay_base::text::Encoding;
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_undo::request::Request;
use jiff::Timestamp;

use super::{App, Dialog, Effect, Tab};
use crate::jobs::Query;
use crate::layout::inside;

/// How often the sandboxes are listed again, since a crashed machine or a deleted folder does not change the store.
const RELIST_AFTER: Duration = Duration::from_secs(5);
const MIN_FOLDER_REFRESH: Duration = Duration::from_millis(1500);
/// The pause after reading a folder's live state, as a multiple of the time it took. This keeps CPU use under 1%.
const REST_FACTOR: u32 = 400;
/// How often a machine's live state is read. Each read briefly freezes it, so it is read only while it is shown.
const MACHINE_REFRESH: Duration = Duration::from_secs(5);

/// Two states to compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pair {
    pub(crate) from: CheckpointNumber,
    pub(crate) to: Moment,
    /// The step or run whose changes to show. `None` shows all changes.
    pub(crate) owner: Option<Owner>,
}

/// A step or a run, by its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Owner {
    Step(StepNumber),
    Run(RunNumber),
}

impl Pair {
    pub(super) fn new(from: CheckpointNumber, to: Moment) -> Self {
        Self { from, to, owner: None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DiffKey {
    sandbox: SandboxName,
    pub(crate) pair: Pair,
    /// Counts the reads of the live state, so that each has a new key. 0 for checkpoints, which never change.
    look: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ContentKey {
    pub(super) diff: DiffKey,
    pub(crate) file: usize,
    pub(crate) ignore_whitespace: bool,
    pub(crate) encoding: Encoding,
}

/// The last request of each kind of query, so that none is sent twice.
#[derive(Default)]
pub(super) struct Asked {
    pub(super) history: bool,
    pub(super) log: bool,
    pub(super) review: bool,
    pub(super) diff: Option<DiffKey>,
    live: Option<(Pair, u64)>,
    tallies: Option<Vec<Pair>>,
    content: Option<ContentKey>,
    pub(super) trace: Option<String>,
    plan: Option<Request>,
    look: u64,
    next_look: Option<Timestamp>,
    /// Whether to select head when the timeline arrives.
    pub(super) follow_head: bool,
}

impl Asked {
    pub(super) fn look_again(&mut self) {
        self.look += 1;
        self.next_look = None;
    }
}

/// Stores `wanted` in `asked`, and returns it only if it differs from the previous request.
fn news<T: Clone + PartialEq>(asked: &mut Option<T>, wanted: Option<T>) -> Option<T> {
    (std::mem::replace(asked, wanted.clone()) != wanted).then_some(wanted)?
}

impl App {
    /// Returns the states to compare: the marked row and the selected row, or else the selected row's own changes.
    pub(crate) fn pair(&self) -> Option<Pair> {
        let (history, entry) = self.entry().filter(|_| self.attached.is_none())?;
        let marked = self
            .current
            .mark
            .and_then(|id| history.position(id))
            .map(|row| history.moment(&history.entries[row]));
        match (marked, history.moment(entry)) {
            (Some(Moment::Checkpoint(a)), Moment::Checkpoint(b)) if a != b => {
                Some(Pair::new(a.min(b), Moment::Checkpoint(a.max(b))))
            }
            (Some(Moment::Checkpoint(from)), Moment::Now) | (Some(Moment::Now), Moment::Checkpoint(from)) => {
                Some(Pair::new(from, Moment::Now))
            }
            _ => history.pair(entry),
        }
    }

    pub(super) fn content_key(&self) -> Option<ContentKey> {
        let (diff, _) = self.current.changes.as_ref()?;
        Some(ContentKey {
            diff: diff.clone(),
            file: self.tree()?.file()?,
            ignore_whitespace: self.ignore_whitespace,
            encoding: self.encoding,
        })
    }

    pub(super) fn trace_id(&self) -> Option<&str> {
        self.entry().and_then(|(history, entry)| history.span(entry)).map(|(trace, _)| trace)
    }

    /// Whether the selected row's diff is still awaited, so that any diff in view is another row's.
    pub(crate) fn is_comparing(&self) -> bool {
        self.pair() != self.current.changes.as_ref().map(|(key, _)| key.pair)
    }

    /// Whether a pending query's result will change the screen.
    pub(crate) fn is_waiting(&self) -> bool {
        self.is_starting()
            || self.is_comparing()
            || (self.tab == Tab::Files && self.content_key().is_some() && self.viewer().is_none())
    }

    /// Schedules the next read of the live state, after a read that took `cost`.
    pub(super) fn looked(&mut self, cost: Duration) {
        let is_cheap = self.sandbox().is_some_and(is_cheap_to_read);
        self.current.asked.next_look = Some(
            self.now + if is_cheap { (cost * REST_FACTOR).max(MIN_FOLDER_REFRESH) } else { MACHINE_REFRESH },
        );
    }

    pub(super) fn ask(&mut self) {
        let mut queries = Vec::new();
        if self.listed_at.is_none_or(|then| self.now > then + RELIST_AFTER) {
            self.listed_at = Some(self.now);
            queries.push(Query::Sandboxes);
        }
        self.ask_about_sandbox(&mut queries);
        self.effects.extend(queries.into_iter().map(Effect::Query));
    }

    fn ask_about_sandbox(&mut self, queries: &mut Vec<Query>) {
        let Some(sandbox) = self.sandbox().cloned() else { return };
        if self.current.asked.next_look.is_some_and(|due| self.now >= due) && self.busy.is_none() {
            self.current.asked.look_again();
        }
        let look = self.current.asked.look;
        let diff = self.pair().map(|pair| DiffKey {
            sandbox: sandbox.name().clone(),
            pair,
            look: if pair.to == Moment::Now { look } else { 0 },
        });
        let live = self.history().map(|history| Pair::new(history.head, Moment::Now));
        let live = live
            .filter(|&live| is_cheap_to_read(&sandbox) && self.pair() != Some(live))
            .map(|live| (live, look));
        let in_view = self.history().map(|history| {
            let rows = &history.entries
                [self.current.cursor.window(inside(self.areas().timeline).height, history.entries.len())];
            let pairs =
                rows.iter().flat_map(|entry| [history.pair(entry), history.folded_pair(entry)]).flatten();
            // Skip the selected row, whose counts come with its diff.
            let selected = self.pair();
            pairs.filter(|&pair| pair.to != Moment::Now && Some(pair) != selected).collect::<Vec<_>>()
        });
        let content = self
            .content_key()
            .filter(|_| self.tab == Tab::Files || self.current.asked.content == self.content_key());
        let files = self.tree().map(|tree| Arc::clone(&tree.diff));
        let trace = self.trace_id().filter(|_| self.tab == Tab::Trace).map(str::to_owned);
        // Load the review early, for the count in its tab's label. An unfinished run would be reviewed again on every
        // change, so in that case wait until the tab is open.
        let wants_review = self.tab == Tab::Review
            || self
                .history()
                .and_then(|history| history.timeline.runs.last())
                .is_some_and(|run| run.ended_at.is_some());
        let (planned, request) = match &self.dialog {
            Some(Dialog::Confirm(own)) if !own.is_planned() => {
                Some((own.sandbox.clone(), own.request.clone()))
            }
            _ => None,
        }
        .unzip();
        let timeline = self.history().map(|history| Arc::clone(&history.timeline)).unwrap_or_default();

        let current = &mut self.current;
        if diff.is_none() {
            current.changes = None;
        }
        let asked = &mut current.asked;
        queries
            .extend((!std::mem::replace(&mut asked.history, true)).then(|| Query::History(sandbox.clone())));
        let wants_log = self.tab == Tab::Log && !std::mem::replace(&mut asked.log, true);
        queries.extend(wants_log.then(|| Query::Log(sandbox.clone())));
        queries.extend(
            (wants_review && !std::mem::replace(&mut asked.review, true))
                .then(|| Query::Review(sandbox.clone())),
        );
        queries.extend(
            news(&mut asked.diff, diff).map(|key| Query::Diff(sandbox.clone(), Arc::clone(&timeline), key)),
        );
        queries.extend(
            news(&mut asked.content, content).zip(files).map(|(key, diff)| Query::Content(diff, key)),
        );
        queries.extend(news(&mut asked.trace, trace).map(Query::Trace));
        queries.extend(news(&mut asked.live, live).map(|(pair, _)| Query::Live(sandbox.clone(), pair)));
        queries.extend(
            planned
                .zip(news(&mut asked.plan, request))
                .map(|(sandbox, request)| Query::Plan(sandbox, Box::new(request))),
        );
        let mut unknown = news(&mut asked.tallies, in_view).unwrap_or_default();
        unknown.retain(|pair| !current.tallies.contains_key(pair));
        queries.extend((!unknown.is_empty()).then(|| Query::Tallies(sandbox, timeline, unknown)));
    }
}

/// Whether the live state is only host directories, which can be read without pausing anything.
fn is_cheap_to_read(sandbox: &Sandbox) -> bool {
    !sandbox.capabilities().saves_system_files
}
