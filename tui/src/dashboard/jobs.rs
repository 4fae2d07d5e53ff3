//! All of the dashboard's I/O. A [`Query`] reads and an [`Operation`] changes; each answers with events.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use belay_engine::{
    Checkpoint, CheckpointId, Diff, DiffOptions, Engine, FolderOptions, MachineOptions, Moment, Moved,
    Rejection, Reporter, Result, RewindOptions, Run, Sandbox, SandboxName, TreePath, Undo,
};

use super::state::{ContentKey, DiffKey, Event, FileTree, History, Listed, Log, Pair, Rejecting, Review};
use crate::view::changes::Tally;
use crate::view::waterfall::Trace;
use crate::view::{preview, syntax};

const DIFF_TIME_LIMIT: Duration = Duration::from_secs(3);
/// After this the rest of a file stays without syntax colour.
const COLOUR_TIME_LIMIT: Duration = Duration::from_secs(8);
const COLOUR_BATCH: u32 = 300;
const LOG_ENTRIES: u64 = 2000;

pub(super) enum Query {
    Sandboxes,
    History(Sandbox),
    Diff(Sandbox, DiffKey),
    /// How the live state differs from head, in numbers.
    Live(Sandbox, Pair),
    Tallies(Sandbox, Vec<Pair>),
    Content(Arc<Diff>, ContentKey),
    Trace(String),
    /// Of a rewind to a checkpoint, or of the undo of a command that began there.
    Preview(Sandbox, u64, Option<Box<Undo>>),
    Log(Sandbox),
    Review(Sandbox),
    Versions(Sandbox, TreePath),
    /// Of a restore from a checkpoint.
    RestorePreview(Sandbox, TreePath, u64),
}

pub(super) enum Operation {
    Checkpoint(Sandbox, Option<String>),
    Label(Sandbox, u64, String),
    Rewind(Sandbox, Checkpoint, Option<String>),
    RewindUnlessEdited(Sandbox, Checkpoint),
    FindUndo(Sandbox),
    Undo(Sandbox, Box<Undo>, Option<String>),
    Redo(Sandbox),
    Restore(Sandbox, TreePath, CheckpointId),
    Accept(Sandbox, Box<Run>),
    PlanRejection(Sandbox, Box<Run>),
    Reject(Box<Rejecting>),
    Allow(Sandbox, String),
    Fork(Sandbox, u64, SandboxName),
    Start(Sandbox),
    Stop(Sandbox),
    Track(SandboxName, PathBuf),
    CreateMachine(SandboxName),
}

/// What an operation came to.
pub(super) enum Done {
    /// Head has moved, and the selection follows it.
    Moved(String),
    Said(String),
    Created(SandboxName),
    NeedsPreview(Sandbox, Box<Checkpoint>, Option<Box<Undo>>),
    NeedsConsent(Box<Rejecting>),
}

impl Query {
    pub(super) fn run(self, engine: &Engine, reporter: &Arc<dyn Reporter>, send: &dyn Fn(Event)) {
        let compare = |sandbox: &Sandbox, pair: Pair| {
            sandbox.with_reporter(Arc::clone(reporter)).diff(Moment::Checkpoint(pair.from), pair.to)
        };
        let started = Instant::now();
        match self {
            Self::Sandboxes => {
                // One that has just been removed has nothing to tell.
                let describe = |sandbox: Sandbox| Some(Listed { info: sandbox.info().ok()?, sandbox });
                let listed = engine.sandboxes().map(|all| all.into_iter().filter_map(describe).collect());
                send(Event::Sandboxes(listed.and_then(|listed| Ok((listed, engine.store_bytes()?)))));
            }
            Self::History(sandbox) => {
                let history =
                    sandbox.timeline().map(|timeline| Box::new(History::new(timeline, sandbox.kind())));
                send(Event::History(sandbox, history));
            }
            Self::Diff(sandbox, key) => {
                let diff = compare(&sandbox, key.pair).map(|diff| Box::new(FileTree::new(Arc::new(diff))));
                send(Event::Diff(key, diff, started.elapsed()));
            }
            Self::Live(sandbox, pair) => {
                let tally = compare(&sandbox, pair).ok().map(|diff| Tally::of(&diff));
                send(Event::Tally(sandbox, pair, tally, started.elapsed()));
            }
            Self::Tallies(sandbox, pairs) => {
                for pair in pairs.into_iter().take_while(|_| !reporter.is_cancelled()) {
                    Self::Live(sandbox.clone(), pair).run(engine, reporter, send);
                }
            }
            Self::Content(diff, key) => content(&diff, key, &**reporter, send),
            Self::Trace(id) => send(Event::Trace(id.clone(), engine.trace(&id).map(Trace::new))),
            Self::Preview(sandbox, target, undone) => {
                let (sandbox, options) =
                    (sandbox.with_reporter(Arc::clone(reporter)), RewindOptions::default());
                let preview = undone.map_or_else(
                    || sandbox.preview(target, &options),
                    |undo| sandbox.preview_undo(&undo, &options),
                );
                send(Event::Preview(target, preview.map(Box::new)));
            }
            Self::Versions(sandbox, path) => {
                let versions = sandbox.with_reporter(Arc::clone(reporter)).versions(&path);
                send(Event::Versions(path, versions));
            }
            Self::RestorePreview(sandbox, path, from) => {
                let changes = sandbox
                    .with_reporter(Arc::clone(reporter))
                    .preview_restore(std::slice::from_ref(&path), from);
                send(Event::RestorePreview(path, from, changes));
            }
            Self::Review(sandbox) => {
                let findings = sandbox.with_reporter(Arc::clone(reporter)).findings();
                let review =
                    findings.and_then(|findings| Ok(Box::new(Review::new(sandbox.runs()?, findings))));
                send(Event::Review(sandbox, review));
            }
            Self::Log(sandbox) => {
                let (reading, mut entries) = (sandbox.with_reporter(Arc::clone(reporter)), Vec::new());
                // An entry that cannot be read ends the list, and the verdict names it.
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

/// The diff comes first, and its colours follow in batches.
fn content(diff: &Diff, key: ContentKey, reporter: &dyn Reporter, send: &dyn Fn(Event)) {
    let file = &diff.files[key.file];
    let mut options = DiffOptions::default();
    (options.ignore_whitespace, options.time_limit) = (key.ignore_whitespace, DIFF_TIME_LIMIT);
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
    pub(super) fn activity(&self) -> &'static str {
        match self {
            Self::Checkpoint(..) | Self::Label(..) => "saving",
            Self::Rewind(..) | Self::RewindUnlessEdited(..) | Self::Redo(_) => "rewinding",
            Self::FindUndo(_) | Self::Undo(..) => "undoing",
            Self::Restore(..) => "restoring",
            Self::Accept(..) => "accepting",
            Self::PlanRejection(..) | Self::Reject(_) => "rejecting",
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
        let arrived = |moved: Moved, describe: &dyn Fn(&Moved) -> String| {
            moved.warnings.iter().for_each(|warning| reporter.notice(warning));
            let parts = std::iter::once(describe(&moved)).chain(preview::remarks(&moved));
            Done::Moved(Vec::from_iter(parts).join("; "))
        };
        let went_back = |moved: &Moved| preview::moved(moved, None);
        let mut options = RewindOptions::default();
        Ok(match self {
            Self::Checkpoint(sandbox, label) => {
                let checkpoint = reporting(&sandbox).checkpoint(label.as_deref())?;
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
            Self::Rewind(sandbox, target, note) => {
                options.note = note;
                arrived(reporting(&sandbox).rewind(target.id.number(), &options)?, &went_back)
            }
            Self::RewindUnlessEdited(sandbox, target) => {
                match reporting(&sandbox).preview(target.id.number(), &options) {
                    Ok(preview) if !preview.outside_edits => {
                        Self::Rewind(sandbox, target, None).run(&engine, reporter)?
                    }
                    Err(error) if reporter.is_cancelled() => return Err(error),
                    _ => Done::NeedsPreview(sandbox, Box::new(target), None),
                }
            }
            Self::FindUndo(sandbox) => {
                let undo = reporting(&sandbox).undo_target()?;
                let target = Box::new(sandbox.checkpoint_at(undo.command.before)?);
                Done::NeedsPreview(sandbox, target, Some(Box::new(undo)))
            }
            Self::Undo(sandbox, undo, note) => {
                options.note = note;
                arrived(reporting(&sandbox).undo(&undo, &options)?, &|moved| {
                    preview::undone(moved, &undo.command)
                })
            }
            Self::Redo(sandbox) => arrived(reporting(&sandbox).redo(&options)?, &went_back),
            Self::Restore(sandbox, path, from) => {
                let moved =
                    reporting(&sandbox).restore(std::slice::from_ref(&path), from.number(), &options)?;
                arrived(moved, &|moved| preview::restored(moved, std::slice::from_ref(&path), &from))
            }
            Self::Accept(sandbox, run) => {
                sandbox.accept(&run, None).map(|()| Done::Said(format!("{} is accepted", run.id)))?
            }
            Self::PlanRejection(sandbox, run) => {
                let plan = reporting(&sandbox).plan_rejection(&run)?;
                let preview = if let Rejection::Rewind { start } = plan {
                    Some(reporting(&sandbox).preview(start, &options)?)
                } else {
                    None
                };
                Done::NeedsConsent(Box::new(Rejecting { sandbox, run: *run, plan, preview }))
            }
            Self::Reject(rejecting) => {
                let Rejecting { sandbox, run, plan, .. } = &*rejecting;
                match reporting(sandbox).reject(run, plan, &options)? {
                    Some(moved) => arrived(moved, &|moved| preview::rejected(run, plan, Some(moved))),
                    None => Done::Said(preview::rejected(run, plan, None)),
                }
            }
            Self::Allow(sandbox, host) => {
                sandbox.allow(&host).map(|_| Done::Said(format!("{} may reach {host}", sandbox.name())))?
            }
            Self::Fork(sandbox, from, name) => reporting(&sandbox)
                .fork(&name, Moment::Checkpoint(from), None)
                .map(|_| Done::Created(name))?,
            Self::Start(sandbox) => reporting(&sandbox)
                .start(false)
                .map(|()| Done::Said(format!("{} is running", sandbox.name())))?,
            Self::Stop(sandbox) => reporting(&sandbox)
                .stop()
                .map(|()| Done::Moved(format!("{} is saved and stopped", sandbox.name())))?,
            Self::Track(name, path) => {
                let sandbox = engine.create_folder(&name, &path, &FolderOptions::default())?;
                sandbox.checkpoint_at(0)?.warnings.iter().for_each(|warning| reporter.notice(warning));
                sandbox
                    .watch()
                    .unwrap_or_else(|error| reporter.notice(&format!("{name} is not watched: {error}")));
                Done::Created(name)
            }
            Self::CreateMachine(name) => {
                engine.create_machine(&name, &MachineOptions::default()).map(|_| Done::Created(name))?
            }
        })
    }
}
