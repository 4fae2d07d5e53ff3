//! Carries out a request that changes some files, and does not move the whole sandbox.

use std::collections::BTreeSet;
use std::sync::Arc;

use belay_base::error::Result;
use belay_base::ids::{CheckpointNumber, SessionId};
use belay_base::path::TreePath;
use belay_catalog::checkpoints::Cause;
use belay_catalog::moves::{MoveKind, Partial};
use belay_catalog::steps::Step;
use belay_history::draft::Draft;
use belay_history::restore::put_back::put_back;
use belay_history::sandbox::SystemPaths;
use belay_history::thinning::prune::drop_unreached;
use belay_history::view::Moment;
use belay_history::{outside, scan};
use belay_store::Writer;
use belay_tree::view::FolderView;

use super::{Application, Applied};
use crate::change::Area;
use crate::files::FilePlan;
use crate::history::History;
use crate::intent::Method;
use crate::notice::News;
use crate::plan::irreversible_steps;
use crate::recovery::again_if_overtaken;
use crate::request::{Goal, Kept, Moved, refuse};
use crate::subject::{Subject, differences};
use crate::target::save_target;
use crate::whole_system::DiskPlan;

/// When looking for agents to notify, each step is checked for the paths that it names, and for this many others.
const FIRST_PATHS: usize = 200;

/// How many of the newest steps with unknown paths are checked when looking for agents to notify.
const RECENT_STEPS: usize = 200;

impl Application<'_> {
    pub(super) fn change_files(&self) -> Result<Applied> {
        let sandbox = self.sandbox;
        let _lease = sandbox.engine.store.lease(&*sandbox.engine.reporter)?;
        let mut on_disk = None;
        let applied = again_if_overtaken(|| self.try_files(&mut on_disk));
        applied.map_err(|error| match on_disk {
            Some((guard, _)) => error.with_hint(format!(
                "`belay rewind {} --to {guard}` returns to before the attempt",
                sandbox.name
            )),
            None => error,
        })
    }

    /// Makes one attempt to change the files. Once a machine's disk has been changed, `on_disk` holds the checkpoint
    /// from before that change, and the plan for the disk.
    fn try_files(&self, on_disk: &mut Option<(CheckpointNumber, DiskPlan)>) -> Result<Applied> {
        let (sandbox, request, actor) = (self.sandbox, self.request, &self.sandbox.engine.host.actor);
        let cause = if on_disk.is_some() { Cause::Restore } else { Cause::Rewind };
        let guard =
            sandbox.backend().capture_as_it_is(&Draft::new(cause, actor), &request.options.discard)?;
        let timeline = sandbox.timeline()?;
        let history = History::new(sandbox, &timeline, true)?;
        let mut plan = history.plan_files(request, &self.intent, &self.processes.borrow())?;
        if on_disk.is_none() {
            self.check_fingerprint(|| plan.fingerprint(&self.intent))?;
        } else if matches!(request.goal, Goal::Merge(_)) {
            // The conflicts on the disk were settled before it was written.
            plan.findings.conflicts.retain(|(area, ..)| *area != Area::Outside);
        }
        if !plan.findings.conflicts.is_empty() && !request.choice.overwrite {
            return Err(refuse(&plan.conflicts()));
        }
        if on_disk.is_none() {
            let disk = history.disk_plan(request, &self.intent)?;
            if !disk.paths.is_empty() {
                sandbox.with_supervisor(|supervisor| supervisor.start())?;
                let disk = &on_disk.insert((guard, disk)).1;
                let source = disk.fork.as_ref().unwrap_or(sandbox).state(disk.from)?;
                sandbox.backend().restore_system_files(
                    &source,
                    guard,
                    SystemPaths { all: &disk.paths, shallow: &disk.shallow },
                )?;
                return self.try_files(on_disk);
            }
            plan.findings.kept.extend(disk.kept);
        }
        plan.findings.kept.extend(on_disk.iter().flat_map(|(_, disk)| disk.kept.clone()));

        let mut paths = Vec::from_iter(BTreeSet::from_iter(
            plan.findings.reversed.keys().map(|(area, subject)| history.place(*area).below(subject.path())),
        ));
        paths.extend(on_disk.iter().flat_map(|(_, disk)| disk.paths.clone()));
        if paths.is_empty() && matches!(request.goal, Goal::Merge(_)) {
            plan.warnings.iter().for_each(|warning| sandbox.engine.reporter.notice(warning));
            return Ok(Applied { kept: plan.findings.kept, ..self.applied(None) });
        }
        self.processes.replace_with(|earlier| {
            plan.processes.add_earlier(earlier);
            plan.processes.clone()
        });
        let sessions = self.sessions_concerned(&history, &plan)?;
        let notice = |paths: &[TreePath], kept: &[Kept]| {
            let report = News::of_files(
                &self.request.goal,
                self.intent.steps.iter().filter(|step| !plan.spared.contains(&step.step)).cloned().collect(),
                (paths, kept),
                sessions.clone(),
            );
            self.notice(report)
        };
        let mut wanted = self.new_move(guard, notice(&paths, &plan.findings.kept));
        wanted.kept = plan.findings.kept.iter().map(|kept| kept.path.clone()).collect();
        wanted.steps.retain(|step| !plan.spared.contains(step));
        if let MoveKind::Merge { footprint, .. } = &mut wanted.kind {
            footprint.names.clone_from(&paths);
            footprint.names.dedup_by(|inner, outer| inner.starts_with(outer));
        }
        wanted.note_paths_not_applied();
        if paths.is_empty() && !wanted.kept.is_empty() && plan.findings.kept.iter().all(|kept| kept.asked) {
            wanted.steps.clear();
        }
        let earlier = self.earlier_checkpoint(&history, &plan)?;
        let (target, outside) = match earlier {
            Some(number) => {
                let writer = Writer::for_guard(&sandbox.engine.store, &*sandbox.engine.reporter)?;
                let (_, outside) = plan.save(&writer)?;
                writer.commit(|_, _| Ok((number, outside)))?
            }
            None => save_target(sandbox, &plan, guard, wanted.kind.cause(), actor)?,
        };
        (wanted.target, wanted.partial) =
            (target, Some(Partial { base: guard, planned: target, outside, has_disk: on_disk.is_some() }));
        let mut outcome =
            put_back(sandbox, &wanted, guard, history.transitions(&plan)?, || Ok(())).or_else(|error| {
                if earlier.is_some() { Ok(()) } else { drop_unreached(sandbox, target) }.and(Err(error))
            })?;
        outcome.saved = on_disk.as_ref().map_or(outcome.saved, |(first, _)| *first);
        outcome.left_alone.retain(|left| history.is_planned(&plan, &left.path));
        outcome.warnings.splice(0..0, plan.warnings.clone());

        let mut kept = history.kept(&plan, &outcome.left_alone);
        match self.missed(&history, &plan) {
            Ok(missed) => kept.extend(Vec::from_iter(missed.into_iter().filter(|own| {
                !kept
                    .iter()
                    .any(|known| own.path.starts_with(&known.path) || known.path.starts_with(&own.path))
            }))),
            Err(error) => outcome.warnings.push(format!("the result could not be checked: {error}")),
        }
        paths.retain(|path| outcome.left_alone.iter().all(|left| left.path != *path));
        wanted.notice = notice(&paths, &kept);
        wanted.kept = kept.iter().map(|kept| kept.path.clone()).collect();
        wanted.note_paths_not_applied();
        // If part of a step was kept, head must descend from that step. Otherwise the part could not be undone later.
        if earlier.is_some() && !kept.is_empty() && self.intent.redoes.is_none() {
            wanted.target = save_target(sandbox, &plan, guard, wanted.kind.cause(), actor)?.0;
        }
        sandbox.engine.store.write(|db| sandbox.rows(db).record_move(&wanted, outcome.saved))?;
        let steps = match request.goal {
            Goal::Merge(_) => sandbox
                .read(|rows| rows.steps_since(wanted.target))?
                .into_iter()
                .filter(|step| step.after == Some(wanted.target))
                .collect(),
            _ => self.intent.steps.clone(),
        };
        let irreversible =
            if self.intent.redoes.is_some() { Vec::new() } else { irreversible_steps(&self.intent.steps) };
        let moved = Moved { irreversible, ..self.moved(outcome)? };
        let (conflicts, others) = (plan.conflicts(), Vec::from_iter(plan.others));
        Ok(Applied {
            steps,
            paths,
            details: plan.findings.details,
            kept,
            conflicts,
            others,
            ..self.applied(Some(moved))
        })
    }

    /// The earlier checkpoint that a folder will match exactly, if moving head there would drop no other step.
    fn earlier_checkpoint(&self, history: &History, plan: &FilePlan) -> Result<Option<CheckpointNumber>> {
        // A checkpoint with system files or processes never matches the live state exactly.
        if self.sandbox.capabilities().isolates_programs {
            return Ok(None);
        }
        let (origin, standing) = (history.origin(&self.intent), &history.standing);
        let is_left_behind = |step: &Step| step.after.is_none_or(|after| after > origin);
        let stays = |step: &Step| {
            let has_changes = step.after != Some(step.before) || step.outside.is_some();
            is_left_behind(step)
                && has_changes
                && !step.is_read_only()
                && !standing.is_launcher(step)
                && !self.intent.steps.contains(step)
                && !standing.is_undone(step)
        };
        let can_go = match self.intent.method {
            Method::Move => true,
            Method::Steps => {
                let has_changes = |step: &Step| {
                    step.after.is_some_and(|after| after > origin)
                        || (step.after == Some(step.before) && step.outside.is_none())
                };
                self.request.choice.only.is_empty()
                    && plan.findings.kept.is_empty()
                    && !plan.findings.reversed.is_empty()
                    && self.intent.steps.iter().all(has_changes)
                    && standing.timeline.ancestry(standing.head).any(|number| number == origin)
                    && !history.steps().iter().any(stays)
                    && !standing.has_reversal_since(origin, &self.intent.steps)
            }
            _ => false,
        };
        for index in 0..history.directories.len() {
            let is_same = |then: Arc<FolderView>| {
                then.snapshot.differs_only_in_times(&plan.areas[&Area::Saved(index)][1].snapshot)
            };
            if !can_go || !history.view(Moment::Checkpoint(origin), index)?.is_some_and(is_same) {
                return Ok(None);
            }
        }
        Ok(can_go.then_some(origin))
    }

    /// The agent sessions to notify: those whose steps are taken back, share a change with such a step, or wrote to one
    /// of the same paths.
    fn sessions_concerned(&self, history: &History, plan: &FilePlan) -> Result<BTreeSet<SessionId>> {
        let sharers =
            history.sharers(&plan.findings, &self.intent.numbers()).into_iter().map(|(step, _)| step);
        let mut sessions =
            BTreeSet::from_iter(self.intent.steps.iter().chain(sharers).filter_map(|step| step.session));
        let subjects = Vec::from_iter(plan.findings.reversed.keys().map(|(area, subject)| (*area, subject)));
        let paths =
            Vec::from_iter(subjects.iter().map(|(area, subject)| history.place(*area).below(subject.path())));
        let mut looked_at = 0;
        for step in history.steps().iter().rev() {
            let Some(session) = step.session.filter(|session| !sessions.contains(session)) else { continue };
            looked_at += usize::from(!step.footprint.is_complete);
            if looked_at > RECENT_STEPS && !step.footprint.is_complete {
                continue;
            }
            let is_named = |path: &TreePath| step.footprint.names.iter().any(|name| path.starts_with(name));
            let wanted = subjects
                .iter()
                .zip(&paths)
                .enumerate()
                .filter(|(index, (_, path))| *index < FIRST_PATHS || is_named(path));
            if history.has_changed(
                step,
                &Vec::from_iter(wanted.map(|(_, (subject, _))| *subject)),
                CheckpointNumber::FIRST,
            )? {
                sessions.insert(session);
            }
        }
        Ok(sessions)
    }

    /// Reads the files again, and returns those that differ from the plan.
    fn missed(&self, history: &History, plan: &FilePlan) -> Result<Vec<Kept>> {
        let (sandbox, mut missed) = (self.sandbox, Vec::new());
        let directories = sandbox.current()?.directories();
        for (&area, [_, target]) in
            plan.areas.iter().filter(|(area, _)| plan.findings.reversed.keys().any(|own| own.0 == **area))
        {
            let live = Arc::new(match area {
                Area::Saved(index) => scan::look(sandbox, &directories[index])?,
                Area::Outside => outside::look(sandbox, &plan.outside_paths)?,
            });
            // A real file that the undo has uncovered may have changed since the layer covered it.
            let live = match live.layer.as_ref().zip(plan.areas[&area][0].layer.as_ref()) {
                Some((now, before)) => Arc::new(now.merged(&live, &before.real)?),
                None => live,
            };
            for subject in differences(target, &live, false)? {
                let is_missed = match (&subject, target.entry(subject.path())?, live.entry(subject.path())?) {
                    // The database's transaction has checked the rows, and the application may have written more since.
                    (Subject::Database(_), Some(_), Some(_)) => false,
                    // Owners are not compared, because only root can restore them.
                    (Subject::Path(_) | Subject::GitFile(..), Some(wanted), Some(found)) => {
                        (wanted.meta.mode, &wanted.meta.xattrs) != (found.meta.mode, &found.meta.xattrs)
                            || !(wanted.has_same_content(&found) || wanted.is_dir() && found.is_dir())
                    }
                    (Subject::Whole(..), Some(wanted), Some(found)) => !wanted.is_dir() || !found.is_dir(),
                    _ => true,
                };
                if is_missed && plan.findings.reversed.contains_key(&(area, subject.clone())) {
                    missed.push(Kept::new(
                        history.place(area).below(subject.path()),
                        "it is not as planned, and may have been written again",
                    ));
                }
            }
        }
        missed.dedup();
        Ok(missed)
    }
}
