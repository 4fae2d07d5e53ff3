//! A folder's rewind: guard, check, journal, restore. And its completion after a kill.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::materialize::Materializer;
use super::plan::Plan;
use super::restore::Restore;
use super::save::save;
use super::scan::Scanner;
use super::snapshot::Snapshot;
use super::view::{FolderView, Unsaved};
use super::{FolderSpec, writers};
use crate::diff::View;
use crate::engine::traced;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::lock::Lock;
use crate::report::Silent;
use crate::sandbox::Sandbox;
use crate::store::{Json, Sink, Writer, encode};
use crate::timeline::{
    Capture, Cause, Draft, Move, Outcome, RewindOptions, State, insert_checkpoint, record_move,
};
use crate::tree::LeftOut;

/// In the catalog from before a rewind's first write until after its last.
#[derive(Serialize, Deserialize)]
struct Journal {
    wanted: Move,
    guard: u64,
}

/// Takes the place of a rewind that was killed, so that one which cannot be completed as it was asked for is no trap.
pub(crate) fn rewind(sandbox: &Sandbox, wanted: &Move) -> Result<Outcome> {
    let _locks = lock_with_overlapping(sandbox)?;
    let interrupted = journal(sandbox)?;
    if let Some(Journal { wanted, .. }) = &interrupted {
        let target = sandbox.name.checkpoint(wanted.target);
        sandbox
            .engine
            .reporter
            .notice(&format!("a rewind to {target} was interrupted, and this one takes its place"));
    }
    carry_out(sandbox, wanted, interrupted.map(|journal| journal.guard))
}

/// Completes a rewind that was killed.
pub(crate) fn recover(sandbox: &Sandbox) -> Result<()> {
    if journal(sandbox)?.is_none() {
        return Ok(());
    }
    let _locks = lock_with_overlapping(sandbox)?;
    // With the lock ours, a journal that is still there has no living owner.
    let Some(Journal { mut wanted, guard }) = journal(sandbox)? else { return Ok(()) };
    // What was given up may have been written again since, and would now be lost without anyone asking.
    wanted.options.discard.clear();
    let (name, target) = (&sandbox.name, sandbox.name.checkpoint(wanted.target));
    let span = tracing::info_span!("recover", belay.sandbox = %name, belay.checkpoint = %target);
    let outcome = traced(sandbox.engine.continuing(span), || carry_out(sandbox, &wanted, Some(guard)))
        .map_err(|error| {
            let advice = error.hint().map(|hint| format!("; {hint}")).unwrap_or_default();
            let hint = format!("ask for it again with `belay rewind {name} --to {}`{advice}", wanted.target);
            error
                .within(format_args!("a rewind to {target} was interrupted, and cannot be completed"))
                .with_hint(hint)
        })?;
    let reporter = &sandbox.engine.reporter;
    reporter.notice(&format!(
        "a rewind of {name} to {target} was interrupted, and is now complete; the state before it is {}",
        name.checkpoint(outcome.saved)
    ));
    outcome.warnings.iter().for_each(|warning| reporter.notice(warning));
    Ok(())
}

/// The sandbox's lock, with no rewind left half done.
pub(super) fn lock_settled(sandbox: &Sandbox) -> Result<Lock> {
    loop {
        recover(sandbox)?;
        let lock = sandbox.lock()?;
        if journal(sandbox)?.is_none() {
            return Ok(lock);
        }
    }
}

/// The other folder sandboxes that share paths with this one.
pub(crate) fn overlapping(sandbox: &Sandbox) -> Result<Vec<Sandbox>> {
    let Some(root) = sandbox.folder() else { return Ok(Vec::new()) };
    let mut others = sandbox.engine.sandboxes()?;
    others.retain(|other| {
        !other.is(sandbox)
            && other.folder().is_some_and(|path| path.starts_with(root) || root.starts_with(path))
    });
    Ok(others)
}

/// What a rewind from `live` to `target` would not touch. Nothing, unless they are a folder's.
pub(crate) fn left_alone(live: &View, target: &View, options: &RewindOptions) -> Result<Vec<LeftOut>> {
    match (live.folder(), target.folder()) {
        (Some(live), Some(target)) => Ok(Plan::new(live, target, options)?.left_alone),
        _ => Ok(Vec::new()),
    }
}

fn lock_with_overlapping(sandbox: &Sandbox) -> Result<Vec<Lock>> {
    let mut all = overlapping(sandbox)?;
    all.push(sandbox.clone());
    // One order for everyone, so that two rewinds cannot wait for each other.
    all.sort_by_key(|sandbox| sandbox.id);
    all.iter().map(Sandbox::lock).collect()
}

fn journal(sandbox: &Sandbox) -> Result<Option<Journal>> {
    Ok(sandbox.column::<Option<Json<Journal>>>("pending_move")?.map(|Json(journal)| journal))
}

fn set_journal(sandbox: &Sandbox, journal: Option<Journal>) -> Result<()> {
    let sql = "UPDATE sandboxes SET pending_move = ? WHERE id = ?";
    sandbox.engine.store.write(|db| Ok(db.execute(sql, (journal.map(Json), sandbox.id)).map(drop)?))
}

/// `interrupted` is the guard of the attempt that was killed, if this completes one.
fn carry_out(sandbox: &Sandbox, wanted: &Move, interrupted: Option<u64>) -> Result<Outcome> {
    let (store, options) = (&sandbox.engine.store, &wanted.options);
    let spec = sandbox.folder_spec()?;
    let root = spec.root.open(&sandbox.name)?;
    let target = FolderView::saved(store, sandbox.folder_state(wanted.target)?)?;
    let draft = Draft::new(Cause::Rewind, &wanted.actor);
    let guard = save(sandbox, &spec, root.as_ref(), &draft, &options.discard)?;
    let live = FolderView::saved(store, sandbox.folder_state(guard)?)?;

    let (plan, total) = traced(tracing::info_span!("check"), || {
        let plan = Plan::new(&live, &target, options)?;
        if !options.force {
            check_writers(&plan, &spec)?;
        }
        let total = plan.verify(store)?;
        Ok((plan, total))
    })?;

    let mut warnings = Vec::new();
    let mut saved = interrupted.unwrap_or(guard);
    if interrupted.is_some_and(|first| first != guard) {
        warnings.push(format!("what was there when it was completed is {}", sandbox.name.checkpoint(guard)));
    }
    set_journal(sandbox, Some(Journal { wanted: wanted.clone(), guard: saved }))?;
    // The journal stays if there is still something for the next command to complete.
    let give_up = |error: Error, undone: Result<()>| match undone {
        Ok(()) if interrupted.is_none() => {
            set_journal(sandbox, None).err().unwrap_or(error.within("nothing was changed"))
        }
        Ok(()) => error,
        Err(second) => {
            second.within(error).with_hint("the next command on this sandbox completes the rewind")
        }
    };
    let root =
        root.map_or_else(|| recreate_root(sandbox, &spec), Ok).map_err(|error| give_up(error, Ok(())))?;
    traced(tracing::info_span!("restore", belay.paths = total as i64), || {
        let mut restore = Restore::new(Materializer {
            store,
            root: &root,
            plan: &plan,
            live: &live.snapshot.root,
            exact_times: options.exact_times,
            reporter: &*sandbox.engine.reporter,
            total,
            done: 0.into(),
            linked: Default::default(),
        });
        let swapped = restore.stage().and_then(|()| restore.swap());
        match swapped.and_then(|()| save_late_edits(sandbox, &mut restore, &root, &live.snapshot, wanted)) {
            Ok(late) => {
                if let Some((number, warning)) = late {
                    saved = interrupted.unwrap_or(number);
                    warnings.push(warning);
                }
                warnings.extend(restore.finish());
                Ok(())
            }
            Err(error) => {
                let unsaved = Unsaved::default();
                let scanner = Scanner::new(&root, store.directory(), None, &[], &unsaved, &Silent);
                Err(give_up(error, scanner.and_then(|scanner| restore.roll_back(&scanner))))
            }
        }
    })?;
    if !target.snapshot.exists {
        // It stays if it holds something that was left alone, which is named.
        let _ = std::fs::remove_dir(spec.root.path());
    }
    store.write(|db| record_move(db, sandbox.id, wanted, saved))?;
    Ok(Outcome { saved, left_alone: plan.left_alone, warnings })
}

fn recreate_root(sandbox: &Sandbox, spec: &FolderSpec) -> Result<OwnedFd> {
    let path = spec.root.path();
    std::fs::create_dir_all(path).doing(format_args!("create {}", path.display()))?;
    sandbox.set_root(path)?.folder_spec()?.require_root(&sandbox.name)
}

fn check_writers(plan: &Plan, spec: &FolderSpec) -> Result<()> {
    if plan.swaps().all(|swap| swap.old.is_none()) {
        return Ok(());
    }
    match writers::open_for_writing(spec.root.path()).into_iter().find(|open| plan.replaces(&open.path)) {
        Some(writers::OpenForWriting { path, pid, program }) => Err(Error::new(
            ErrorKind::FileInUse,
            format!("{program} (pid {pid}) has {path} open for writing"),
        )
        .with_hint("stop it first, or pass --force: it would then go on writing to a copy that is gone")),
        None => Ok(()),
    }
}

/// Saves, as a child of the guard, what was written between the guard and the swap.
fn save_late_edits(
    sandbox: &Sandbox,
    restore: &mut Restore,
    root: &OwnedFd,
    guard: &Snapshot,
    wanted: &Move,
) -> Result<Option<(u64, String)>> {
    let (started, store) = (Instant::now(), &*sandbox.engine.store);
    // Files are in their new places by now, so this step is not one to cancel.
    let writer = Writer::for_guard(store, &Silent)?;
    let scanner = Scanner::new(root, store.directory(), None, &wanted.options.discard, &writer, &Silent)?;
    let late = restore.inspect(&scanner, &writer)?;
    let Some((first, _)) = late.first() else { return Ok(None) };
    let root = guard.root.with(store, &writer, 0, &late.iter().collect::<Vec<_>>())?;
    let state = State::Folder(writer.put_node(&encode(&Snapshot { root, ..guard.clone() }))?);
    let draft = Draft::new(Cause::Rewind, &wanted.actor);
    let span = draft.span(&sandbox.name);
    let capture =
        Capture { state, started, pause: Duration::ZERO, warnings: Vec::new(), is_forced: false, span };
    let number = writer.commit(|db, bytes| insert_checkpoint(db, sandbox.id, &draft, &capture, bytes))?;
    let others = if late.len() > 1 { format!(" and {} more", late.len() - 1) } else { String::new() };
    Ok(Some((
        number,
        format!("{first}{others} changed during the rewind; {} has that", sandbox.name.checkpoint(number)),
    )))
}
