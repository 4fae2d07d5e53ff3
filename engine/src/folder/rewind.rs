//! Puts a sandbox's host directories back, all or none: check, journal, restore.

use std::os::fd::OwnedFd;
use std::time::Instant;

use super::materialize::Materializer;
use super::plan::Plan;
use super::restore::{Problems, Restore};
use super::scanner::Scanner;
use super::snapshot::{Body, Snapshot};
use super::view::{FolderView, Unsaved};
use super::{Tracked, revert, save, writers};
use crate::engine::traced;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::path::TreePath;
use crate::report::Silent;
use crate::sandbox::Sandbox;
use crate::store::{Sink, Writer, encode};
use crate::timeline::{
    Capture, Cause, Draft, Journal, Move, Outcome, RewindOptions, Way, insert_checkpoint, record_move,
};
use crate::tree::{LeftOut, LeftOutReason};

const COMPLETED_LATER: &str = "the next command on this sandbox completes the rewind";

/// One directory's way from the guard to the target.
struct Job {
    folder: Tracked,
    live: FolderView,
    should_exist: bool,
    plan: Plan,
    paths: u64,
}

/// A folder sandbox's rewind. The caller holds the locks.
pub(crate) fn rewind(sandbox: &Sandbox, wanted: &Move) -> Result<Outcome> {
    let guard = save(sandbox, &Draft::new(Cause::Rewind, &wanted.actor), &wanted.options.discard)?;
    let mut wanted = wanted.clone();
    // Completing it after a kill is again to take back some changes only: those from the target to this guard.
    if let Way::Undo { only_until: Some(until), .. } = &mut wanted.way {
        wanted.target = revert::without(sandbox, [wanted.target, *until, guard], &wanted.actor)?;
        *until = guard;
    }
    let outcome = put_back(sandbox, &wanted, guard, || Ok(()))?;
    sandbox.engine.store.write(|db| record_move(db, sandbox.id, &wanted, outcome.saved))?;
    Ok(outcome)
}

impl Tracked {
    /// `None` if the whole directory is left alone. Adds to `left_alone` what is.
    pub(crate) fn plan(
        &self,
        [live, target]: [&FolderView; 2],
        options: &RewindOptions,
        left_alone: &mut Vec<LeftOut>,
    ) -> Result<Option<Plan>> {
        let [now, then] = [live, target].map(|view| &view.snapshot.root);
        let reason = match (&now.body, &then.body) {
            (Body::LeftOut(reason), _) | (_, Body::LeftOut(reason)) => *reason,
            _ if self.is_read_only => LeftOutReason::ReadOnlyMount,
            _ if options.keep_mounts && !self.place.is_root() => LeftOutReason::KeptMount,
            _ => {
                let plan = Plan::new(live, target, options)?;
                let placed = |left: &LeftOut| LeftOut { path: self.place.below(&left.path), ..*left };
                left_alone.extend(plan.left_alone.iter().map(placed));
                return Ok(Some(plan));
            }
        };
        if !now.differs_only_in_times(then) || matches!(now.body, Body::LeftOut(_)) {
            left_alone.push(LeftOut { path: self.place.clone(), reason });
        }
        Ok(None)
    }
}

/// Goes from `guard`, which has just been saved, to the target. The caller then records the move.
///
/// `last_step` runs when every file is in its new place, and nothing old is deleted yet. If it fails, they return.
pub(crate) fn put_back(
    sandbox: &Sandbox,
    wanted: &Move,
    guard: u64,
    last_step: impl FnOnce() -> Result<()>,
) -> Result<Outcome> {
    let store = &sandbox.engine.store;
    let interrupted = sandbox.journal()?.map(|journal| journal.guard);
    let mut outcome =
        Outcome { saved: interrupted.unwrap_or(guard), left_alone: Vec::new(), warnings: Vec::new() };
    let mut jobs = Vec::new();
    for folder in sandbox.current()?.spec.folders() {
        let check =
            || Job::check(sandbox, folder, [guard, wanted.target], &wanted.options, &mut outcome.left_alone);
        jobs.extend(traced(tracing::info_span!("check"), check)?);
    }
    if jobs.is_empty() {
        return last_step().map(|()| outcome);
    }
    if interrupted.is_some_and(|first| first != guard) {
        outcome
            .warnings
            .push(format!("what was there when it was completed is {}", sandbox.name.checkpoint(guard)));
    }
    sandbox.set_journal(Some(Journal { wanted: wanted.clone(), guard: outcome.saved }))?;
    // The journal stays if there is still something for the next command to complete.
    let give_up = |error: Error, undone: Result<()>| match undone {
        Ok(()) if interrupted.is_none() => {
            sandbox.set_journal(None).err().unwrap_or(error.within("nothing was changed"))
        }
        Ok(()) => error,
        Err(second) => second.within(error).with_hint(COMPLETED_LATER),
    };
    let roots: Result<Vec<OwnedFd>> = jobs.iter().map(|job| job.open_root(sandbox)).collect();
    let roots = roots.map_err(|error| give_up(error, Ok(())))?;
    let paths: u64 = jobs.iter().map(|job| job.paths).sum();
    traced(tracing::info_span!("restore", belay.paths = paths as i64), || {
        let begin = |(job, root): (_, _)| Job::restore(job, sandbox, root, &wanted.options);
        let mut restores: Vec<Restore> = jobs.iter().zip(&roots).map(begin).collect();
        let swap_in = || {
            restores.iter_mut().try_for_each(Restore::stage)?;
            restores.iter_mut().try_for_each(Restore::swap)?;
            let late = save_late_edits(sandbox, wanted, guard, &jobs, &roots, &mut restores)?;
            last_step().map(|()| late)
        };
        match swap_in() {
            Ok(late) => {
                if let Some((number, warning)) = late {
                    outcome.saved = interrupted.unwrap_or(number);
                    outcome.warnings.push(warning);
                }
                let mut problems = Problems::default();
                restores.into_iter().for_each(|restore| restore.finish(&mut problems));
                // A machine has been loaded by now, and must run.
                if problems.is_disk_failing && sandbox.folder().is_some() {
                    return Err(
                        Error::new(ErrorKind::Io, problems.warnings.join("; ")).with_hint(COMPLETED_LATER)
                    );
                }
                outcome.warnings.extend(problems.warnings);
                Ok(())
            }
            Err(error) => {
                let roll_back = |(restore, root): (Restore, _)| {
                    restore.roll_back(&Scanner::new(root, store, &[], &Unsaved::default(), &Silent)?)
                };
                let undone: Vec<Result<()>> = restores.into_iter().zip(&roots).map(roll_back).collect();
                Err(give_up(error, undone.into_iter().collect()))
            }
        }
    })?;
    for job in jobs.iter().filter(|job| !job.should_exist) {
        // It stays if it holds something that was left alone, which is named.
        let _ = std::fs::remove_dir(job.folder.spec.root.path());
    }
    Ok(outcome)
}

impl Job {
    fn check(
        sandbox: &Sandbox,
        folder: Tracked,
        [guard, target]: [u64; 2],
        options: &RewindOptions,
        left_alone: &mut Vec<LeftOut>,
    ) -> Result<Option<Self>> {
        let view = |number| folder.view(&sandbox.engine.store, &sandbox.state(number)?);
        let (live, target) = (view(guard)?, view(target)?);
        let Some(plan) = folder.plan([&live, &target], options, left_alone)? else { return Ok(None) };
        if !options.force {
            check_writers(&plan, &folder)?;
        }
        let paths = plan.verify(&sandbox.engine.store)?;
        Ok(Some(Self { folder, live, should_exist: target.snapshot.exists, plan, paths }))
    }

    /// Creates it again if it was deleted.
    fn open_root(&self, sandbox: &Sandbox) -> Result<OwnedFd> {
        if let Some(root) = self.folder.spec.root.open(&sandbox.name)? {
            return Ok(root);
        }
        let (path, slot) = (self.folder.spec.root.path(), self.folder.slot);
        std::fs::create_dir_all(path).doing(format_args!("create {}", path.display()))?;
        let spec = self.folder.spec.with_root(path)?;
        sandbox.set_folder(slot, spec.clone())?;
        spec.require_root(&sandbox.name)
    }

    fn restore<'a>(
        &'a self,
        sandbox: &'a Sandbox,
        root: &'a OwnedFd,
        options: &RewindOptions,
    ) -> Restore<'a> {
        Restore::new(Materializer {
            store: &sandbox.engine.store,
            root,
            plan: &self.plan,
            live: &self.live.snapshot.root,
            exact_times: options.exact_times,
            reporter: &*sandbox.engine.reporter,
            total: self.paths,
            done: 0.into(),
            linked: Default::default(),
        })
    }
}

fn check_writers(plan: &Plan, folder: &Tracked) -> Result<()> {
    if plan.swaps().all(|swap| swap.old.is_none()) {
        return Ok(());
    }
    // What this process has open belongs to its own guest, which is rewound too.
    let is_affected =
        |open: &writers::OpenForWriting| open.pid != std::process::id() && plan.replaces(&open.path);
    match writers::survey(folder.spec.root.path()).open.into_iter().find(is_affected) {
        Some(writers::OpenForWriting { path, pid, program }) => Err(Error::new(
            ErrorKind::FileInUse,
            format!("{program} (pid {pid}) has {} open for writing", folder.place.below(&path)),
        )
        .with_hint("stop it first, or pass --force: it would then go on writing to a copy that is gone")),
        None => Ok(()),
    }
}

/// Saves, as a child of the guard, what was written between the guard and the swap.
fn save_late_edits(
    sandbox: &Sandbox,
    wanted: &Move,
    guard: u64,
    jobs: &[Job],
    roots: &[OwnedFd],
    restores: &mut [Restore],
) -> Result<Option<(u64, String)>> {
    let (started, store) = (Instant::now(), &*sandbox.engine.store);
    // Files are in their new places by now, so this step is not one to cancel.
    let writer = Writer::for_guard(store, &Silent)?;
    let state = sandbox.state(guard)?;
    let (mut snapshots, mut paths) = (state.snapshots(), Vec::<TreePath>::new());
    for ((job, root), restore) in jobs.iter().zip(roots).zip(restores) {
        let discard = job.folder.own(&wanted.options.discard);
        let late = restore.inspect(&Scanner::new(root, store, &discard, &writer, &Silent)?, &writer)?;
        if !late.is_empty() {
            let saved = &job.live.snapshot;
            let root = saved.root.with(store, &writer, 0, &late.iter().collect::<Vec<_>>())?;
            snapshots[job.folder.slot] = writer.put_node(&encode(&Snapshot { root, ..saved.clone() }))?;
            paths.extend(late.iter().map(|(path, _)| job.folder.place.below(path)));
        }
    }
    let Some(first) = paths.first() else { return Ok(None) };
    let draft = Draft::new(Cause::Rewind, &wanted.actor);
    let capture = draft
        .span(&sandbox.name)
        .in_scope(|| Capture::new(state.with_snapshots(&snapshots), started, Vec::new()));
    let number = writer.commit(|db, bytes| insert_checkpoint(db, sandbox.id, &draft, &capture, bytes))?;
    let others = if paths.len() > 1 { format!(" and {} more", paths.len() - 1) } else { String::new() };
    Ok(Some((
        number,
        format!("{first}{others} changed during the rewind; {} has that", sandbox.name.checkpoint(number)),
    )))
}
