//! Queries, which only read. A new query cancels the older one of its kind.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use belay_backends::info::info;
use belay_base::error::{ErrorKind, Result};
use belay_base::ids::StepNumber;
use belay_base::progress::Reporter;
use belay_catalog::steps::Step;
use belay_catalog::timeline::Timeline;
use belay_engine::diff_drivers::Drivers;
use belay_engine::{file_history, processes, viewed};
use belay_history::sandbox::{Engine, Sandbox};
use belay_history::view::Moment;
use belay_review::review::findings_of;
use belay_tree::diff::Diff;
use belay_undo::plan::Plan;
use belay_undo::request::{Goal, Request};
use belay_undo::steps::diff_of_steps;
use belay_view::waterfall::Trace;

use super::output;
use crate::state::{Event, FileTree, History, Listed, Log, Notes, Pair, Query, Review, Source, Stream};

const LOG_ENTRIES: u64 = 2000;

impl Query {
    pub(crate) fn run(
        self,
        engine: &Engine,
        drivers: &Drivers,
        reporter: &Arc<dyn Reporter>,
        send: &dyn Fn(Event),
    ) {
        let reading = |sandbox: &Sandbox| sandbox.with_reporter(Arc::clone(reporter));
        let from = |source: Source| Source { sandbox: reading(&source.sandbox), ..source };
        let tree_of = |sandbox: &Sandbox, timeline: &Timeline, pair: Pair| {
            let mut diff = compare(&reading(sandbox), timeline, pair)?;
            let assigned = drivers.assign(&mut diff, &[])?;
            Result::<_>::Ok(FileTree::new(Arc::new(diff), assigned))
        };
        let count = |sandbox: &Sandbox, timeline: &Timeline, pair: Pair| {
            let (started, tally) =
                (Instant::now(), tree_of(sandbox, timeline, pair).ok().map(|tree| tree.tally));
            send(Event::Tally(sandbox.clone(), pair, tally, started.elapsed()));
        };
        let started = Instant::now();
        match self {
            Self::Sandboxes => send(Event::Sandboxes(
                list(engine, send).and_then(|listed| Ok((listed, engine.store_bytes()?))),
            )),
            Self::History(sandbox) => {
                let notes = sandbox.read(|rows| {
                    Ok(Notes {
                        comments: rows.comments()?.into(),
                        last_look: rows.last_look()?,
                        check_line: rows.check_line()?,
                    })
                });
                notes.into_iter().for_each(|notes| send(Event::Notes(sandbox.clone(), notes)));
                let history = sandbox.timeline().map(|timeline| {
                    Box::new(History::new(timeline, sandbox.capabilities().isolates_programs))
                });
                send(Event::History(sandbox, history));
            }
            Self::Failures(sandbox, timeline, indices) => {
                let steps = indices.iter().map(|&index| &timeline.steps[index]);
                let failed = output::failures(&reading(&sandbox), steps.clone()).unwrap_or_default();
                let verdicts: Vec<(StepNumber, bool)> =
                    steps.map(|step| (step.step, failed.contains(&step.step))).collect();
                send(Event::Failures(sandbox, verdicts));
            }
            Self::Touching(sandbox, path) => {
                send(Event::Touching(path.clone(), file_history::versions(&reading(&sandbox), &path)))
            }
            Self::Diff(sandbox, timeline, key) => {
                let stream = tree_of(&sandbox, &timeline, key.pair).and_then(|tree| {
                    let viewed =
                        viewed::of_diff(&sandbox, &timeline, &tree.diff, (key.pair.from, key.pair.to))?;
                    Ok(Box::new(Stream::new(tree, viewed, sandbox.capabilities().isolates_programs)))
                });
                send(Event::Diff(key, stream, started.elapsed()));
            }
            Self::Live(sandbox, pair) => count(&sandbox, &Timeline::default(), pair),
            Self::Tallies(sandbox, timeline, pairs) => pairs
                .into_iter()
                .take_while(|_| !reporter.is_cancelled())
                .for_each(|pair| count(&sandbox, &timeline, pair)),
            Self::Contents(source, files) | Self::Converted(source, files) => from(source).load(files, send),
            Self::Colours(source, files) => from(source).colour(files, send),
            Self::Blame(source, files) => from(source).blame(files, send),
            Self::Moves(source, files) => from(source).find_moves(files, send),
            Self::Search(source, files, search) => from(source).search(files, search, send),
            Self::Output(sandbox, key) => output::follow(&reading(&sandbox), &key, send),
            Self::Processes(sandbox, timeline) => {
                send(Event::Processes(sandbox.clone(), processes::running(&reading(&sandbox), &timeline)))
            }
            Self::Trace(id) => send(Event::Trace(id.clone(), engine.trace(&id).map(Trace::new))),
            Self::Plan(sandbox, request, directory) => {
                send(Event::Plan(request.clone(), plan(&reading(&sandbox), *request, directory)))
            }
            Self::Versions(sandbox, path) => {
                send(Event::Versions(path.clone(), file_history::versions(&reading(&sandbox), &path)))
            }
            Self::Review(sandbox) => {
                let review = findings_of(&reading(&sandbox))
                    .and_then(|findings| Ok(Box::new(Review::new(sandbox.runs()?, findings))));
                send(Event::Review(sandbox, review));
            }
            Self::Log(sandbox) => send(Event::Log(sandbox.clone(), log(&reading(&sandbox)))),
        }
    }
}

fn list(engine: &Engine, send: &dyn Fn(Event)) -> Result<Vec<Listed>> {
    let describe = |sandbox: Sandbox| match info(&sandbox) {
        Ok(info) => Some(Listed { info, sandbox }),
        // It has just been removed.
        Err(error) if error.kind() == ErrorKind::UnknownSandbox => None,
        Err(error) => {
            send(Event::Unreadable(sandbox.name, error));
            None
        }
    };
    Ok(engine.sandboxes()?.into_iter().filter_map(describe).collect())
}

fn compare(sandbox: &Sandbox, timeline: &Timeline, pair: Pair) -> Result<Diff> {
    if let Some(other) = pair.against {
        return sandbox.engine.sandbox_by_id(other)?.diff_with(Moment::Now, sandbox, pair.to);
    }
    let Some(owner) = pair.owner else { return sandbox.diff(Moment::Checkpoint(pair.from), pair.to) };
    let is_own = |step: &&Step| owner.has(step);
    diff_of_steps(sandbox, timeline, &Vec::from_iter(timeline.steps.iter().filter(is_own)))
}

fn plan(sandbox: &Sandbox, mut request: Request, directory: Option<PathBuf>) -> Result<Box<Plan>> {
    if let Goal::UndoLast(worktree) = &mut request.goal {
        *worktree =
            directory.and_then(|directory| sandbox.worktree_of(&directory)).filter(|root| !root.is_root());
    }
    let mut plan = belay_undo::plan::plan(sandbox, &request)?;
    plan.pin();
    Ok(Box::new(plan))
}

fn log(sandbox: &Sandbox) -> Result<Box<Log>> {
    let mut entries = Vec::new();
    // An unreadable entry ends the list. `verify_log` below reports that entry.
    let _ = sandbox.read_log(LOG_ENTRIES, |entry| {
        entries.push(entry);
        Ok(())
    });
    entries.reverse();
    sandbox.verify_log(None).map(|verdict| Box::new(Log { entries, verdict }))
}
