//! Decides what to read from the store. After each event, the state works out what it needs, and sends a query for
//! whatever differs from its last request. So no action has to track which data it made stale.

use std::sync::Arc;
use std::time::Duration;

use belay_base::ids::{CheckpointNumber, RunNumber, SandboxId, StepNumber};
use belay_base::names::SandboxName;
use belay_base::path::TreePath;
use belay_base::text::Encoding;
use belay_catalog::steps::{Step, StepState};
use belay_engine::viewed::Viewed;
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_tree::files::FileKind;
use belay_undo::request::Request;
use jiff::Timestamp;

use super::{App, Dialog, Effect, OutputKey, Pane, Query, Source, Tab, Wanted};
use crate::layout::inside;

/// How often the sandboxes are listed again, since a crashed machine or a deleted folder does not change the store.
const RELIST_AFTER: Duration = Duration::from_secs(5);
const MIN_FOLDER_REFRESH: Duration = Duration::from_millis(1500);
/// The pause after reading a folder's live state, as a multiple of the time it took. This keeps CPU use under 1%.
const REST_FACTOR: u32 = 400;
/// How often a machine's live state is read. Each read briefly freezes it, so it is read only while it is shown.
const MACHINE_REFRESH: Duration = Duration::from_secs(5);

const PROCESS_REFRESH: Duration = Duration::from_secs(2);

/// Two states to compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pair {
    pub(crate) from: CheckpointNumber,
    pub(crate) to: Moment,
    /// The step or run whose changes to show. `None` shows all changes.
    pub(crate) owner: Option<Owner>,
    /// Another sandbox, whose live state takes the place of `from`.
    pub(crate) against: Option<SandboxId>,
}

/// A step or a run, by its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Owner {
    Step(StepNumber),
    Run(RunNumber),
}

impl Owner {
    pub(crate) fn has(self, step: &Step) -> bool {
        self == Self::Step(step.step) || Some(self) == step.run.map(Self::Run)
    }
}

impl Pair {
    pub(super) fn new(from: CheckpointNumber, to: Moment) -> Self {
        Self { from, to, owner: None, against: None }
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
    pub(crate) diff: DiffKey,
    /// The value of [`Asked::contents`].
    round: u64,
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
    /// Counts the changes of comments and marks, after which files are read again.
    pub(super) contents: u64,
    loading: FileRequest,
    converting: FileRequest,
    colouring: FileRequest,
    blaming: FileRequest,
    moves: Option<ContentKey>,
    pub(super) failures: bool,
    pub(super) touching: Option<TreePath>,
    pub(super) output: Option<OutputKey>,
    /// When the running processes are to be listed next.
    processes_due: Option<Timestamp>,
    pub(super) trace: Option<String>,
    plan: Option<Request>,
    look: u64,
    next_look: Option<Timestamp>,
    /// Whether to select head when the timeline arrives.
    pub(super) follow_head: bool,
}

/// The files that a query was last asked for.
#[derive(Default)]
struct FileRequest(Option<(ContentKey, Vec<usize>)>);

impl FileRequest {
    /// Returns `missing` if a new query is needed, which it is unless the last one covers all of them.
    fn news(&mut self, key: &ContentKey, missing: Vec<usize>) -> Option<Vec<usize>> {
        let is_covered = self
            .0
            .as_ref()
            .is_some_and(|(own, files)| own == key && missing.iter().all(|file| files.contains(file)));
        if missing.is_empty() {
            // A file that is dropped later must be asked for again.
            self.0 = None;
        } else if !is_covered {
            self.0 = Some((key.clone(), missing.clone()));
            return Some(missing);
        }
        None
    }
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
        if let Some(other) = self.compared_sandbox() {
            let to = if self.focus == Pane::Sandboxes { Moment::Now } else { history.moment(entry) };
            return Some(Pair { against: Some(other.id), ..Pair::new(history.head, to) });
        }
        if self.shown_attempt().is_some() {
            return Some(Pair::new(CheckpointNumber::FIRST, Moment::Now));
        }
        if let Some(since) = self.current.since {
            return Some(Pair::new(since, Moment::Now));
        }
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
            round: self.current.asked.contents,
            ignore_whitespace: self.ignore_whitespace,
            encoding: self.encoding,
        })
    }

    pub(super) fn source(&self) -> Option<Source> {
        Some(Source {
            sandbox: self.sandbox()?.clone(),
            timeline: Arc::clone(&self.history()?.timeline),
            diff: Arc::clone(&self.tree()?.diff),
            key: self.content_key()?,
            comments: Arc::clone(&self.current.notes.comments),
        })
    }

    /// How a file of the stream is to be read.
    pub(crate) fn wanted(&self, file: usize) -> Wanted {
        let since = self.stream().and_then(|stream| {
            if let Viewed::Until(number) = stream.viewed.get(&file)? { Some(*number) } else { None }
        });
        Wanted {
            file,
            since,
            driver: self.tree().and_then(|tree| tree.drivers.get(&tree.diff.files[file].path)).cloned(),
        }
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
            || (self.tab == Tab::Output && self.output().is_none())
            || self.shown_stream().is_some_and(|stream| {
                stream.open_file(stream.cursor.node).is_some_and(|file| stream.loaded(file).is_none())
            })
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
        self.ask_about_files(&mut queries);
        self.ask_about_steps(&mut queries);
        self.effects.extend(queries.into_iter().map(Effect::Query));
    }

    fn ask_about_sandbox(&mut self, queries: &mut Vec<Query>) {
        let Some(sandbox) = self.sandbox().cloned() else { return };
        if self.current.asked.next_look.is_some_and(|due| self.now >= due)
            && self.busy.is_none()
            && self.current.asked.converting.0.is_none()
        {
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

        let (current, directory) = (&mut self.current, self.setup.directory.clone());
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

        queries.extend(news(&mut asked.trace, trace).map(Query::Trace));
        queries.extend(news(&mut asked.live, live).map(|(pair, _)| Query::Live(sandbox.clone(), pair)));
        queries.extend(
            planned
                .zip(news(&mut asked.plan, request))
                .map(|(sandbox, request)| Query::Plan(sandbox, Box::new(request), directory)),
        );
        let mut unknown = news(&mut asked.tallies, in_view).unwrap_or_default();
        unknown.retain(|pair| !current.tallies.contains_key(pair));
        queries.extend((!unknown.is_empty()).then(|| Query::Tallies(sandbox, timeline, unknown)));
    }

    /// Asks for the files near the view, and for what is shown with them.
    fn ask_about_files(&mut self, queries: &mut Vec<Query>) {
        let Some((stream, key)) = self.shown_stream().zip(self.content_key()) else {
            return self.current.asked.converting.0 = None;
        };
        let (near, in_view) = stream.near_files(self.frame());
        let missing = |files: &[usize], has_driver: bool| {
            Vec::from_iter(files.iter().copied().filter(|&file| {
                !stream.is_current(file, &key) && self.wanted(file).driver.is_some() == has_driver
            }))
        };
        let viewers = || {
            near[..in_view]
                .iter()
                .filter(|&&file| stream.is_current(file, &key))
                .filter_map(|&file| Some((file, stream.loaded(file)?.as_ref().ok()?)))
        };
        let with_text = || viewers().filter(|(_, viewer)| viewer.text().is_some());
        let uncoloured = Vec::from_iter(
            with_text()
                .filter(|(_, viewer)| !viewer.is_coloured)
                .map(|(file, viewer)| (file, Arc::clone(&viewer.content))),
        );
        let unblamed = Vec::from_iter(
            with_text()
                .filter(|(_, viewer)| {
                    self.is_blaming && viewer.blame.is_none() && !viewer.content.is_converted
                })
                .map(|(file, _)| file),
        );
        let (unloaded, unconverted) = (missing(&near, false), missing(&near[..in_view], true));
        // Moved blocks are looked for last, so that they never hold up the files themselves.
        let wants_moves = unloaded.is_empty() && !stream.is_empty();
        let asked = &mut self.current.asked;
        let (load, convert, blame) = (
            asked.loading.news(&key, unloaded),
            asked.converting.news(&key, unconverted),
            asked.blaming.news(&key, unblamed),
        );
        let colours = asked.colouring.news(&key, uncoloured.iter().map(|(file, _)| *file).collect());
        let moves = wants_moves && news(&mut asked.moves, Some(key)).is_some();
        let ask = |query: fn(Source, Vec<Wanted>) -> Query, files: Option<Vec<usize>>| {
            Some(query(
                files.as_ref().and_then(|_| self.source())?,
                files?.into_iter().map(|file| self.wanted(file)).collect(),
            ))
        };
        let is_plain = |&file: &usize| {
            self.tree().is_some_and(|tree| {
                let (own, wanted) = (&tree.diff.files[file], self.wanted(file));
                own.noise.is_none() && own.kind == FileKind::File && wanted.driver.is_none()
            })
        };
        let all = moves
            .then(|| (0..self.tree().map_or(0, |tree| tree.diff.files.len())).filter(is_plain).collect());
        queries.extend(
            [
                ask(Query::Contents, load),
                ask(Query::Converted, convert),
                ask(Query::Blame, blame),
                ask(Query::Moves, all),
            ]
            .into_iter()
            .flatten(),
        );
        queries.extend(colours.and_then(|_| self.source()).map(|source| Query::Colours(source, uncoloured)));
        self.stream_mut().into_iter().for_each(|stream| stream.trim(&near));
    }

    /// Asks for output, verdicts, running processes, and the steps that the filter selects.
    fn ask_about_steps(&mut self, queries: &mut Vec<Query>) {
        let Some((sandbox, history)) = self.sandbox().cloned().zip(self.history()) else { return };
        let (timeline, output) = (Arc::clone(&history.timeline), self.output_key());
        let is_open = |&index: &usize| {
            lacks_exit_code(&timeline.steps[index])
                && !history.verdicts.contains_key(&timeline.steps[index].step)
        };
        let unjudged = if self.current.asked.failures {
            Vec::new()
        } else {
            (0..timeline.steps.len()).filter(is_open).collect()
        };
        let path = history.filter.path.as_ref().map(|own| own.path.clone());
        let shows_processes = self.tab == Tab::Processes && self.is_on_now();
        let asked = &mut self.current.asked;
        asked.failures = true;
        queries.extend(
            (!unjudged.is_empty()).then(|| Query::Failures(sandbox.clone(), Arc::clone(&timeline), unjudged)),
        );
        queries.extend(news(&mut asked.touching, path).map(|path| Query::Touching(sandbox.clone(), path)));
        queries.extend(news(&mut asked.output, output).map(|key| Query::Output(sandbox.clone(), key)));
        asked.processes_due.take_if(|due| !shows_processes || self.now >= *due);
        if shows_processes && asked.processes_due.is_none() {
            asked.processes_due =
                Some(self.now + if is_cheap_to_read(&sandbox) { PROCESS_REFRESH } else { MACHINE_REFRESH });
            queries.push(Query::Processes(sandbox, timeline));
        }
    }
}

/// Whether the live state is only host directories, which can be read without pausing anything.
fn is_cheap_to_read(sandbox: &Sandbox) -> bool {
    !sandbox.capabilities().saves_system_files
}

/// Whether only its output can tell if `step` failed.
fn lacks_exit_code(step: &Step) -> bool {
    step.exit_code.is_none() && step.state == StepState::Ended && !step.is_read_only()
}
