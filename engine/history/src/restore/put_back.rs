//! Restores a sandbox's host directories, all or none: checks the plan, writes the journal, then replaces the files.

use std::os::fd::OwnedFd;
use std::time::Instant;

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::path::{TreePath, path_bytes};
use belay_base::progress::Silent;
use belay_base::sys::processes::kill_all;
use belay_catalog::checkpoints::Cause;
use belay_catalog::moves::{HeadMove, Journal, Outcome, RewindOptions};
use belay_directory::git_locks::GitLocks;
use belay_directory::materialize::Materializer;
use belay_directory::restore::{Problems, Restore};
use belay_directory::scanner::Scanner;
use belay_store::{Sink, Writer, encode};
use belay_tree::files::LeftOut;
use belay_tree::left_out::LeftOutReason;
use belay_tree::snapshot::Snapshot;
use belay_tree::view::unsaved::Unsaved;

use super::live_databases::Transactions;
use super::transition::{Transition, Writing};
use crate::capture::{NewCheckpoint, insert_checkpoint};
use crate::draft::Draft;
use crate::restore::live_databases::overtaken;
use crate::sandbox::Sandbox;
use crate::spans::traced;
use crate::tracked::Purpose;

const COMPLETED_LATER: &str = "the next command on this sandbox completes the rewind";

/// A transition that has been checked.
struct Job {
    transition: Transition,
    writing: Writing,
    paths: u64,
}

/// Carries out `transitions`, which start from the newly saved checkpoint `guard`. The caller then records the move.
///
/// `last_step` runs when every new file is in place and no old file is deleted yet.
/// If it fails, the old files are put back.
pub fn put_back(
    sandbox: &Sandbox,
    wanted: &HeadMove,
    guard: CheckpointNumber,
    transitions: Vec<Transition>,
    last_step: impl FnOnce() -> Result<()>,
) -> Result<Outcome> {
    let store = &sandbox.engine.store;
    let interrupted = sandbox.journal()?.map(|journal| journal.guard);
    let mut outcome =
        Outcome { saved: interrupted.unwrap_or(guard), left_alone: Vec::new(), warnings: Vec::new() };
    let transitions = transitions.iter().map(Transition::on_disk).collect::<Result<Vec<_>>>()?;
    let _lease =
        transitions.iter().any(|own| own.is_built_in_memory).then(|| store.lease(&Silent)).transpose()?;
    let mut jobs = Vec::new();
    for transition in transitions {
        let check = || Job::check(sandbox, transition, wanted, &mut outcome.left_alone);
        jobs.extend(traced(tracing::info_span!("check"), check)?);
    }
    outcome.warnings.extend(jobs.iter().flat_map(|job| job.writing.in_use.warnings.clone()));
    if jobs.is_empty() {
        return last_step().map(|()| outcome);
    }
    if interrupted.is_some_and(|first| first != guard) {
        outcome
            .warnings
            .push(format!("what was there when it was completed is {}", sandbox.name.checkpoint(guard)));
    }
    let git_locks = jobs.iter().flat_map(Job::git_locks).collect();
    sandbox.write(|rows| {
        rows.set_journal(Some(&Journal { wanted: wanted.clone(), guard: outcome.saved, git_locks }))
    })?;
    // The journal stays if there is still something for the next command to complete.
    let give_up = |error: Error, undone: Result<()>| match undone {
        Ok(()) if interrupted.is_none() => {
            sandbox.write(|rows| rows.set_journal(None)).err().unwrap_or(error.within("nothing was changed"))
        }
        Ok(()) => error,
        Err(second) => second.within(error).with_hint(COMPLETED_LATER),
    };
    let roots: Result<Vec<OwnedFd>> = jobs.iter().map(|job| job.open_root(sandbox)).collect();
    let roots = roots.map_err(|error| give_up(error, Ok(())))?;
    let paths: u64 = jobs.iter().map(|job| job.paths).sum();
    let restored = traced(tracing::info_span!("restore", belay.paths = paths as i64), || {
        let begin = |(job, root): (_, _)| Job::restore(job, sandbox, root, &wanted.options);
        let mut restores: Vec<Restore> = jobs.iter().zip(&roots).map(begin).collect();
        let (mut locks, mut transactions) = (GitLocks::default(), Transactions::default());
        let swap_in = || {
            restores.iter_mut().try_for_each(Restore::stage)?;
            kill_all(&wanted.ends);
            for (job, root) in jobs.iter().zip(&roots) {
                let (transition, Writing { plan, in_use }) = (&job.transition, &job.writing);
                plan.git_locks
                    .iter()
                    .try_for_each(|path| locks.take((root, &transition.folder.place), path))?;
                in_use.databases.iter().try_for_each(|path| transactions.begin(transition, path))?;
            }
            restores.iter_mut().try_for_each(Restore::swap)?;
            let late = save_late_edits(sandbox, wanted, guard, &jobs, &roots, &mut restores)?;
            last_step().and_then(|()| transactions.commit()).map(|()| late)
        };
        match swap_in() {
            Ok(late) => {
                drop(locks);
                if let Some((number, warning)) = late {
                    outcome.saved = interrupted.unwrap_or(number);
                    outcome.warnings.push(warning);
                }
                let mut problems = Problems::default();
                for (restore, job) in restores.into_iter().zip(&jobs) {
                    restore.finish(&mut problems);
                    let failed = |path| LeftOut {
                        path: job.transition.folder.place.below(&path),
                        reason: LeftOutReason::Failed,
                    };
                    outcome.left_alone.extend(problems.failed.drain(..).map(failed));
                }
                // Saved processes have already been loaded by now, and must run. Without any, the rewind can fail here.
                if problems.is_disk_failing && !sandbox.capabilities().saves_processes {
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
                Err(give_up(error, undone.into_iter().chain([transactions.roll_back()]).collect()))
            }
        }
    });
    // Even a failed attempt has renamed files under the overlay.
    let shown = jobs.iter().try_for_each(|job| job.show_layer(sandbox));
    restored?;
    outcome.warnings.extend(
        shown.err().map(|error| format!("programs that are running may still see old files: {error}")),
    );
    for job in jobs.iter().filter(|job| !job.transition.target.snapshot.exists) {
        // This fails, and the root stays, if it holds a path that was left alone. That path is reported to the user.
        let _ = std::fs::remove_dir(job.transition.folder.spec.root.path());
    }
    Ok(outcome)
}

impl Job {
    fn check(
        sandbox: &Sandbox,
        transition: Transition,
        wanted: &HeadMove,
        left_alone: &mut Vec<LeftOut>,
    ) -> Result<Option<Self>> {
        let leaving = Vec::from_iter(wanted.ends.iter().map(|process| process.pid()));
        let Some(writing) =
            Writing::plan(&sandbox.engine, &transition, (&wanted.options, &leaving), left_alone)?
        else {
            return Ok(None);
        };
        writing.in_use.refusal().map_or(Ok(()), Err)?;
        if transition.is_built_in_memory {
            let writer = Writer::for_guard(&sandbox.engine.store, &Silent)?;
            transition.live.save(&writer).and(transition.target.save(&writer))?;
            writer.commit(|_, _| Ok(()))?;
        }
        let paths = writing.plan.verify(&sandbox.engine.store)?;
        Ok(Some(Self { transition, writing, paths }))
    }

    fn show_layer(&self, sandbox: &Sandbox) -> Result<()> {
        let Some(container) = sandbox.backend.container().filter(|_| self.transition.folder.is_layer())
        else {
            return Ok(());
        };
        container.show_layer(sandbox, &self.writing.plan.changed_paths())
    }

    /// The host paths of the git lock files that this job takes.
    fn git_locks(&self) -> impl Iterator<Item = bstr::BString> {
        let root = self.transition.folder.spec.root.path();
        self.writing.plan.git_locks.iter().map(|path| path_bytes(&root.join(path.relative())).into())
    }

    /// Opens the root directory, and creates it again if it was deleted.
    fn open_root(&self, sandbox: &Sandbox) -> Result<OwnedFd> {
        let folder = &self.transition.folder;
        if folder.purpose == Purpose::Outside || folder.spec.root.open(&sandbox.name)?.is_some() {
            return folder.spec.require_root(&sandbox.name);
        }
        let path = folder.spec.root.path();
        std::fs::create_dir_all(path).doing(format_args!("create {}", path.display()))?;
        let spec = folder.spec.with_root(path)?;
        sandbox.set_directory(folder.index, spec.clone())?;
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
            plan: &self.writing.plan,
            live: &self.transition.live.snapshot.root,
            exact_times: options.exact_times,
            reporter: &*sandbox.engine.reporter,
            total: self.paths,
            done: 0.into(),
            linked: Default::default(),
        })
    }
}

/// Saves what was written between the guard and the swap, as a child of the guard. For a merge this fails instead,
/// because the merge must start again.
fn save_late_edits(
    sandbox: &Sandbox,
    wanted: &HeadMove,
    guard: CheckpointNumber,
    jobs: &[Job],
    roots: &[OwnedFd],
    restores: &mut [Restore],
) -> Result<Option<(CheckpointNumber, String)>> {
    let (started, store) = (Instant::now(), &*sandbox.engine.store);
    // The new files are already in place, so this step must not be cancelled.
    let writer = Writer::for_guard(store, &Silent)?;
    let state = sandbox.state(guard)?;
    let (mut snapshots, mut paths) = (state.snapshots(), Vec::<TreePath>::new());
    for ((job, root), restore) in jobs.iter().zip(roots).zip(restores) {
        let Transition { folder, live, is_merge, .. } = &job.transition;
        let discard = folder.own(&wanted.options.discard);
        let late = restore.inspect(&Scanner::new(root, store, &discard, &writer, &Silent)?, &writer)?;
        if let Some((first, _)) = late.first() {
            if *is_merge {
                return Err(overtaken(&folder.place.below(first)));
            }
            let root = live.snapshot.root.with(store, &writer, 0, &late.iter().collect::<Vec<_>>())?;
            snapshots[folder.index] =
                writer.put_node(&encode(&Snapshot { root, ..live.snapshot.clone() }))?;
            paths.extend(late.iter().map(|(path, _)| folder.place.below(path)));
        }
    }
    let Some(first) = paths.first() else { return Ok(None) };
    let draft = Draft::new(Cause::Rewind, &wanted.actor);
    let capture = draft
        .span(&sandbox.name)
        .in_scope(|| NewCheckpoint::new(state.with_snapshots(&snapshots), started, Vec::new()));
    let number = writer.commit(|db, bytes| insert_checkpoint(sandbox.rows(db), &draft, &capture, bytes))?;
    let others = if paths.len() > 1 { format!(" and {} more", paths.len() - 1) } else { String::new() };
    Ok(Some((
        number,
        format!("{first}{others} changed during the rewind; {} has that", sandbox.name.checkpoint(number)),
    )))
}
