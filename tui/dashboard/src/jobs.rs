//! The dashboard's I/O jobs. A [`Query`] reads and an [`Operation`] makes changes. Both report back with events.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use belay_backends::info::info;
use belay_backends::machine::control;
use belay_backends::machine::control::stop;
use belay_backends::machine::create::create_machine;
use belay_backends::machine::network::rules::allow;
use belay_backends::machine::options::MachineOptions;
use belay_base::error::{ErrorKind, Result};
use belay_base::ids::{CheckpointNumber, RunNumber};
use belay_base::names::SandboxName;
use belay_base::path::TreePath;
use belay_base::progress::Reporter;
use belay_catalog::runs::{Decision, Run};
use belay_catalog::steps::Step;
use belay_catalog::timeline::Timeline;
use belay_engine::file_history;
use belay_engine::fork::fork;
use belay_engine::watching::track;
use belay_history::sandbox::{Engine, Sandbox};
use belay_history::view::Moment;
use belay_review::review::findings_of;
use belay_tree::diff::{Diff, DiffOptions};
use belay_undo::apply::{Applied, apply};
use belay_undo::plan::Plan;
use belay_undo::request::{Goal, Request};
use belay_undo::steps::diff_of_steps;
use belay_view::changes::Tally;
use belay_view::waterfall::Trace;
use belay_view::{outcome, preview, syntax};

use super::state::{ContentKey, DiffKey, Event, FileTree, History, Listed, Log, Owner, Pair, Review};

const DIFF_TIME_LIMIT: Duration = Duration::from_secs(3);
/// After this long, the rest of a file is left without syntax colour.
const COLOUR_TIME_LIMIT: Duration = Duration::from_secs(8);
const COLOUR_BATCH: u32 = 300;
const LOG_ENTRIES: u64 = 2000;

pub(super) enum Query {
    Sandboxes,
    History(Sandbox),
    Diff(Sandbox, Arc<Timeline>, DiffKey),
    /// Counts the changes between head and the live state.
    Live(Sandbox, Pair),
    Tallies(Sandbox, Arc<Timeline>, Vec<Pair>),
    Content(Arc<Diff>, ContentKey),
    Trace(String),
    Plan(Sandbox, Box<Request>),
    Log(Sandbox),
    Review(Sandbox),
    Versions(Sandbox, TreePath),
}

pub(super) enum Operation {
    Checkpoint(Sandbox, Option<String>),
    Label(Sandbox, CheckpointNumber, String),
    /// Applies a request. The plan, if there is one, is the one that the user confirmed.
    Apply(Sandbox, Box<Request>, Option<Box<Plan>>),
    RewindUnlessEdited(Sandbox, CheckpointNumber),
    /// Plans an undo of the last step. The path is the directory that the dashboard was opened in.
    FindUndo(Sandbox, Option<PathBuf>),
    Accept(Sandbox, Box<Run>),
    PlanRejection(Sandbox, RunNumber),
    Allow(Sandbox, String),
    Fork(Sandbox, CheckpointNumber, SandboxName),
    Start(Sandbox),
    Stop(Sandbox),
    Track(SandboxName, PathBuf),
    CreateMachine(SandboxName),
}

/// The result of an operation.
pub(super) enum Done {
    /// Head has moved, so the dashboard selects it and shows this message.
    Moved(String),
    Said(String),
    Created(SandboxName),
    NeedsConsent(Sandbox, Box<Plan>),
}

impl Query {
    pub(super) fn run(self, engine: &Engine, reporter: &Arc<dyn Reporter>, send: &dyn Fn(Event)) {
        let compare = |sandbox: &Sandbox, timeline: &Timeline, pair: Pair| {
            let sandbox = sandbox.with_reporter(Arc::clone(reporter));
            let Some(owner) = pair.owner else { return sandbox.diff(Moment::Checkpoint(pair.from), pair.to) };
            let is_own =
                |step: &&Step| owner == Owner::Step(step.step) || Some(owner) == step.run.map(Owner::Run);
            diff_of_steps(&sandbox, timeline, &Vec::from_iter(timeline.steps.iter().filter(is_own)))
        };
        let count = |sandbox: &Sandbox, timeline: &Timeline, pair: Pair| {
            let (started, tally) =
                (Instant::now(), compare(sandbox, timeline, pair).ok().map(|diff| Tally::of(&diff)));
            send(Event::Tally(sandbox.clone(), pair, tally, started.elapsed()));
        };
        let started = Instant::now();
        match self {
            Self::Sandboxes => {
                // Skip a sandbox whose details cannot be read, as happens when it has just been removed.
                let describe = |sandbox: Sandbox| Some(Listed { info: info(&sandbox).ok()?, sandbox });
                let listed = engine.sandboxes().map(|all| all.into_iter().filter_map(describe).collect());
                send(Event::Sandboxes(listed.and_then(|listed| Ok((listed, engine.store_bytes()?)))));
            }
            Self::History(sandbox) => {
                let history = sandbox
                    .timeline()
                    .map(|timeline| Box::new(History::new(timeline, sandbox.capabilities().saves_processes)));
                send(Event::History(sandbox, history));
            }
            Self::Diff(sandbox, timeline, key) => {
                let diff = compare(&sandbox, &timeline, key.pair)
                    .map(|diff| Box::new(FileTree::new(Arc::new(diff))));
                send(Event::Diff(key, diff, started.elapsed()));
            }
            Self::Live(sandbox, pair) => count(&sandbox, &Timeline::default(), pair),
            Self::Tallies(sandbox, timeline, pairs) => {
                pairs
                    .into_iter()
                    .take_while(|_| !reporter.is_cancelled())
                    .for_each(|pair| count(&sandbox, &timeline, pair));
            }
            Self::Content(diff, key) => content(&diff, key, &**reporter, send),
            Self::Trace(id) => send(Event::Trace(id.clone(), engine.trace(&id).map(Trace::new))),
            Self::Plan(sandbox, request) => {
                let plan = belay_undo::plan::plan(&sandbox.with_reporter(Arc::clone(reporter)), &request);
                send(Event::Plan(request, plan.map(Box::new)));
            }
            Self::Versions(sandbox, path) => {
                let versions = file_history::versions(&sandbox.with_reporter(Arc::clone(reporter)), &path);
                send(Event::Versions(path, versions));
            }
            Self::Review(sandbox) => {
                let findings = findings_of(&sandbox.with_reporter(Arc::clone(reporter)));
                let review =
                    findings.and_then(|findings| Ok(Box::new(Review::new(sandbox.runs()?, findings))));
                send(Event::Review(sandbox, review));
            }
            Self::Log(sandbox) => {
                let (reading, mut entries) = (sandbox.with_reporter(Arc::clone(reporter)), Vec::new());
                // An unreadable entry ends the list. `verify_log` below reports that entry.
                let _ = reading.read_log(LOG_ENTRIES, |entry| {
                    entries.push(entry);
                    Ok(())
                });
                entries.reverse();
                send(Event::Log(
                    sandbox,
                    reading.verify_log(None).map(|verdict| Box::new(Log { entries, verdict })),
                ));
            }
        }
    }
}

/// Sends a file's diff first, and then its syntax colours in batches.
fn content(diff: &Diff, key: ContentKey, reporter: &dyn Reporter, send: &dyn Fn(Event)) {
    let file = &diff.files[key.file];
    let options = DiffOptions {
        ignore_whitespace: key.ignore_whitespace,
        encoding: key.encoding,
        time_limit: DIFF_TIME_LIMIT,
    };
    let content = diff.content(file, options).map(Arc::new);
    send(Event::Content(key.clone(), content.clone()));
    let Some(text) =
        content.as_ref().ok().and_then(|content| content.text.as_ref()).filter(|_| !reporter.is_cancelled())
    else {
        return;
    };
    let (name, deadline) = (file.path.name().to_string(), Instant::now() + COLOUR_TIME_LIMIT);
    let mut sides = [&text.old, &text.new].map(|side| syntax::colour(&name, side));
    let goes_on = || !reporter.is_cancelled() && Instant::now() < deadline;
    loop {
        let batch = sides.each_mut().map(|lines| {
            (0..COLOUR_BATCH).map_while(|_| goes_on().then(|| lines.next())?).collect::<Vec<_>>()
        });
        if batch.iter().all(Vec::is_empty) {
            return;
        }
        send(Event::Colours(key.clone(), batch));
    }
}

impl Operation {
    pub(super) const UNDOING: &str = "undoing";

    pub(super) fn activity(&self) -> &'static str {
        match self {
            Self::Checkpoint(..) | Self::Label(..) => "saving",
            Self::Apply(_, request, _) => match request.goal {
                Goal::Rewind(_) | Goal::Redo => "rewinding",
                Goal::Undo(_) | Goal::UndoLast(_) | Goal::Lines(_) => Self::UNDOING,
                Goal::Reject(_) => "rejecting",
                Goal::Restore { .. } => "restoring",
            },
            Self::RewindUnlessEdited(..) => "rewinding",
            Self::FindUndo(..) => Self::UNDOING,
            Self::Accept(..) => "accepting",
            Self::PlanRejection(..) => "rejecting",
            Self::Allow(..) => "allowing",
            Self::Fork(..) => "forking",
            Self::Start(_) => "starting",
            Self::Stop(_) => "stopping",
            Self::Track(..) | Self::CreateMachine(_) => "creating",
        }
    }

    pub(super) fn run(self, engine: &Engine, reporter: &Arc<dyn Reporter>) -> Result<Done> {
        let reporting = |sandbox: &Sandbox| sandbox.with_reporter(Arc::clone(reporter));
        let engine = engine.with_reporter(Arc::clone(reporter));
        let plan = |sandbox: &Sandbox, request: &Request| {
            belay_undo::plan::plan(&reporting(sandbox), request).map(Box::new)
        };
        let arrived = |applied: Applied| {
            let warnings = outcome::shortfall(&applied).into_iter().chain(outcome::warnings(&applied));
            warnings.for_each(|warning| reporter.notice(&warning));
            if applied.moved.is_some() {
                Done::Moved(outcome::summary(&applied, None))
            } else {
                Done::Said(outcome::summary(&applied, None))
            }
        };
        Ok(match self {
            Self::Checkpoint(sandbox, label) => {
                let checkpoint =
                    belay_engine::checkpoint::checkpoint(&reporting(&sandbox), label.as_deref())?;
                Done::Moved(
                    [preview::saved(&checkpoint)]
                        .into_iter()
                        .chain(checkpoint.warnings)
                        .collect::<Vec<_>>()
                        .join("; "),
                )
            }
            Self::Label(sandbox, number, text) => {
                Done::Said(format!("labelled {}", sandbox.label(number, &text)?.id))
            }
            Self::Apply(sandbox, request, shown) => {
                match apply(&reporting(&sandbox), &request, shown.as_deref()) {
                    Err(error) if matches!(error.kind(), ErrorKind::PlanChanged | ErrorKind::Conflict) => {
                        reporter.notice(&error.to_string());
                        Done::NeedsConsent(sandbox.clone(), plan(&sandbox, &request)?)
                    }
                    applied => arrived(applied?),
                }
            }
            Self::RewindUnlessEdited(sandbox, target) => {
                let request = Request::new(Goal::Rewind(target));
                let plan = plan(&sandbox, &request)?;
                match plan.preview.as_ref().is_ok_and(|preview| !preview.outside_edits) {
                    true => Self::Apply(sandbox, Box::new(request), Some(plan)).run(&engine, reporter)?,
                    false => Done::NeedsConsent(sandbox, plan),
                }
            }
            Self::FindUndo(sandbox, directory) => {
                let worktree = directory
                    .and_then(|directory| sandbox.worktree_of(&directory))
                    .filter(|root| !root.is_root());
                let mut plan = plan(&sandbox, &Request::new(Goal::UndoLast(worktree)))?;
                plan.pin();
                Done::NeedsConsent(sandbox, plan)
            }
            Self::Accept(sandbox, run) => sandbox
                .decide(&run, Decision::Accepted, None)
                .map(|()| Done::Said(format!("{} is accepted", run.id)))?,
            Self::PlanRejection(sandbox, run) => {
                Done::NeedsConsent(sandbox.clone(), plan(&sandbox, &Request::new(Goal::Reject(run)))?)
            }
            Self::Allow(sandbox, host) => {
                allow(&sandbox, &host).map(|_| Done::Said(format!("{} may reach {host}", sandbox.name())))?
            }
            Self::Fork(sandbox, from, name) => {
                fork(&reporting(&sandbox), &name, Moment::Checkpoint(from), None)
                    .map(|_| Done::Created(name))?
            }
            Self::Start(sandbox) => control::start(&reporting(&sandbox), false)
                .map(|()| Done::Said(format!("{} is running", sandbox.name())))?,
            Self::Stop(sandbox) => stop(&reporting(&sandbox))
                .map(|()| Done::Moved(format!("{} is saved and stopped", sandbox.name())))?,
            Self::Track(name, path) => {
                let sandbox = track(&engine, &name, &path)?;
                sandbox
                    .checkpoint_at(CheckpointNumber::FIRST)?
                    .warnings
                    .iter()
                    .for_each(|warning| reporter.notice(warning));
                Done::Created(name)
            }
            Self::CreateMachine(name) => {
                create_machine(&engine, &name, &MachineOptions::default()).map(|_| Done::Created(name))?
            }
        })
    }
}
