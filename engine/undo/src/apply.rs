//! Carries out a request: saves the live state, computes the plan again, writes the files, and checks the result.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::{CheckpointNumber, SessionId};
use belay_base::masking::mask;
use belay_base::names::SandboxName;
use belay_base::path::TreePath;
use belay_base::quoting::quote;
use belay_catalog::checkpoints::Cause;
use belay_catalog::evidence::{AppliedFork, Footprint};
use belay_catalog::moves::{Choice, HeadMove, MoveKind, Outcome, Partial};
use belay_catalog::notices::Notice;
use belay_catalog::runs::{Decision, Run};
use belay_catalog::steps::Step;
use belay_history::draft::Draft;
use belay_history::restore::put_back::put_back;
use belay_history::run_trace::join_trace;
use belay_history::sandbox::{Locked, Sandbox, SystemPaths};
use belay_history::spans::traced;
use belay_history::thinning::prune::drop_unreached;
use belay_history::view::Moment;
use belay_history::{outside, scan};
use belay_store::Writer;
use belay_tracing::TraceContext;
use belay_tree::view::FolderView;
use serde::Serialize;
use serde_json::json;

use crate::applied::kept_by_applies;
use crate::change::Area;
use crate::checks::prepare_for;
use crate::files::FilePlan;
use crate::history::History;
use crate::intent::{Intent, Method};
use crate::notice::News;
use crate::plan::{Plan, describe_goal, irreversible_steps};
use crate::preview::warnings_after_rewind;
use crate::processes::ProcessPlan;
use crate::recovery::{again_if_overtaken, carry_out, lock_for_rewind};
use crate::request::{Conflict, Goal, Kept, Moved, Request, UnitChange, refuse};
use crate::route::route_between;
use crate::subject::{Subject, differences};
use crate::target::save_target;
use crate::whole_system::DiskPlan;

/// When looking for agents to notify, each step is checked for the paths that it names, and for this many others.
const FIRST_PATHS: usize = 200;
/// How many of the newest steps with unknown paths are checked when looking for agents to notify.
const RECENT_STEPS: usize = 200;

/// The result of a request that was carried out.
#[derive(Clone, Debug)]
pub struct Applied {
    pub sandbox: SandboxName,
    pub goal: Goal,
    /// The steps that were asked for, as in [`Plan::steps`]. For a merge, the step that it has become.
    pub steps: Vec<Step>,
    pub run: Option<Run>,
    pub is_rewind: bool,
    /// `None` for a rejection that only recorded the decision, and for a fork that had nothing new.
    pub moved: Option<Moved>,
    /// The files, databases and repositories that changed. Empty for a rewind.
    pub paths: Vec<TreePath>,
    pub details: Vec<UnitChange>,
    pub kept: Vec<Kept>,
    /// The conflicts in which later changes were overwritten.
    pub conflicts: Vec<Conflict>,
    /// The paths that changed while the steps ran, and that were kept because the steps did not change them.
    pub others: Vec<TreePath>,
    pub processes: ProcessPlan,
}

impl Applied {
    /// False if a change that should have been taken back is still there.
    pub fn is_complete(&self) -> bool {
        self.kept.iter().all(|kept| kept.asked)
    }
}

impl Serialize for Applied {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let unmoved = || json!({"sandbox": self.sandbox, "to": null, "saved": null});
        let mut value = self.moved.as_ref().map_or_else(unmoved, |moved| json!(moved));
        (value["complete"], value["kept"]) = (json!(self.is_complete()), json!(self.kept));
        (value["conflicts"], value["details"]) = (json!(self.conflicts), json!(self.details));
        value["processes"] = json!(self.processes);
        describe_goal(&mut value, (&self.sandbox, &self.goal), &self.steps);
        if let Goal::Merge(_) = self.goal {
            value["step"] = json!(self.steps.first().map(|step| step.step));
            value["paths"] = self.paths.iter().map(ToString::to_string).collect();
        }
        if self.run.is_some() {
            let left = BTreeSet::from_iter(self.kept.iter().map(|kept| &kept.path).chain(&self.others));
            (value["decision"], value["left"]) =
                (json!(Decision::Rejected), left.iter().map(ToString::to_string).collect());
        }
        value.serialize(serializer)
    }
}

/// One call of [`apply`].
struct Application<'a> {
    sandbox: &'a Locked,
    request: &'a Request,
    /// The fingerprint of the plan that the user agreed to.
    fingerprint: Option<blake3::Hash>,
    /// The steps or checkpoint that the request meant when the locks were taken.
    intent: Intent,
    trace_id: Option<String>,
    started: Instant,
    /// What the attempts so far have planned for a container's processes.
    processes: RefCell<ProcessPlan>,
}

/// Saves the live state, then carries out `request`. [`Goal::Redo`] reverses the result.
///
/// `shown` is the plan that the user agreed to. If the current plan differs from it, nothing is changed, and the
/// error is [`ErrorKind::PlanChanged`].
pub fn apply(sandbox: &Sandbox, request: &Request, shown: Option<&Plan>) -> Result<Applied> {
    let started = Instant::now();
    prepare_for(sandbox, request)?;
    let locked = lock_for_rewind(sandbox)?;
    let timeline = sandbox.timeline()?;
    let history = History::new(sandbox, &timeline, false)?;
    let chosen = shown.map(|plan| Vec::from_iter(plan.steps.iter().map(|step| step.step)));
    let intent = history.intent(request, chosen.as_deref())?;
    let verb = match request.goal {
        Goal::Restore { .. } => "restore",
        Goal::Redo => "redo",
        Goal::Merge(_) => "apply",
        Goal::Undo(_) | Goal::UndoLast(_) | Goal::Lines(_) => "undo",
        Goal::Rewind(_) | Goal::Reject(_) => "rewind",
    };
    let run_trace = intent
        .run
        .as_ref()
        .and_then(|run| TraceContext::with_ids(run.trace_id.as_ref()?, run.span_id.as_ref()?));
    let engine = sandbox.engine.with_host(|host| host.trace_parent = run_trace.or(host.trace_parent.take()));
    let span = join_trace(
        &Sandbox { engine, ..sandbox.clone() },
        tracing::info_span!(
            "rewind",
            otel.name = verb,
            belay.sandbox = %sandbox.name,
            belay.checkpoint = %sandbox.checkpoint_at(history.origin(&intent))?.id,
            belay.note = request.options.note.as_deref().map(mask),
        ),
    );
    let (fingerprint, trace_id) =
        (shown.and_then(|plan| plan.fingerprint), TraceContext::of(&span).map(|trace| trace.trace_id()));
    let application = Application {
        sandbox: &locked,
        request,
        fingerprint,
        intent,
        trace_id,
        started,
        processes: RefCell::default(),
    };
    let applied = traced(span, || match application.intent.method {
        Method::Nothing => application.decide_only(),
        Method::Rewind(target) => application.rewind(&history, target),
        _ => application.change_files(),
    });
    let applied = applied.and_then(|mut applied| {
        applied.kept.extend(kept_by_applies(&history)?);
        Ok(applied)
    });
    let mut processes = application.processes.take();
    drop(locked);
    let warnings = processes.restart(sandbox, applied.is_err());
    let mut applied = Applied { processes, ..applied? };
    applied.moved.iter_mut().for_each(|moved| moved.warnings.extend(warnings.clone()));
    Ok(applied)
}

impl Application<'_> {
    fn applied(&self, moved: Option<Moved>) -> Applied {
        Applied {
            sandbox: self.sandbox.name.clone(),
            goal: self.request.goal.clone(),
            steps: self.intent.steps.clone(),
            run: self.intent.run.clone(),
            is_rewind: matches!(self.intent.method, Method::Rewind(_)),
            moved,
            paths: Vec::new(),
            details: Vec::new(),
            kept: Vec::new(),
            conflicts: Vec::new(),
            others: Vec::new(),
            processes: ProcessPlan::default(),
        }
    }

    fn moved(&self, outcome: Outcome) -> Result<Moved> {
        let (name, Outcome { saved, left_alone, warnings }) = (&self.sandbox.name, outcome);
        Ok(Moved {
            sandbox: name.clone(),
            to: name.checkpoint(self.sandbox.head_number()?),
            saved: name.checkpoint(saved),
            duration_ms: self.started.elapsed().as_millis() as u64,
            resumed: false,
            left_alone,
            irreversible: Vec::new(),
            contacted: Vec::new(),
            warnings: [self.intent.notes.clone(), warnings].concat(),
            trace_id: self.trace_id.clone(),
        })
    }

    /// The note for the timeline and the agent. For a rejection, it also names the run.
    fn note(&self) -> Option<String> {
        let note = self.request.options.note.as_deref();
        match &self.intent.run {
            Some(run) => Some(format!(
                "{} was rejected{}",
                run.id,
                note.map(|note| format!(": {note}")).unwrap_or_default()
            )),
            None => note.map(str::to_owned),
        }
    }

    /// Words `news` for the agents.
    fn notice(&self, news: News) -> Notice {
        let mut notice = news
            .with_processes(&self.processes.borrow())
            .to_notice(&self.sandbox.engine.host.actor, self.note().as_deref());
        notice.target = notice.target.filter(|_| self.sandbox.backend.container().is_none());
        notice
    }

    fn new_move(&self, target: CheckpointNumber, notice: Notice) -> HeadMove {
        let kind = match (&self.request.goal, &self.intent.method, &self.intent.redoes) {
            (_, _, Some(last)) => MoveKind::Redo { rewind: last.id },
            (_, Method::Paths { paths, from }, _) => MoveKind::Restore { paths: paths.clone(), from: *from },
            (_, Method::Merge(fork), _) => {
                let Choice { only, .. } = &self.request.choice;
                let paths = only.iter().map(|only| format!(" {}", quote(only.path.as_bytes())));
                let only = only.iter().map(|only| only.path.clone()).collect();
                let applied = Some(Box::new(AppliedFork {
                    fork: fork.identity,
                    at: fork.at,
                    only,
                    except: Vec::new(),
                }));
                let footprint =
                    Footprint { is_complete: true, is_beside_machine: true, applied, ..Footprint::default() };
                MoveKind::Merge {
                    line: format!("belay apply {}{}", fork.name, String::from_iter(paths)),
                    footprint: Box::new(footprint),
                }
            }
            (_, Method::Lines(edit), _) => {
                MoveKind::Restore { paths: vec![edit.path.clone()], from: edit.from }
            }
            (Goal::Rewind(_), ..) | (Goal::Reject(_), Method::Rewind(_), _) => MoveKind::Rewind,
            _ => MoveKind::Undo,
        };
        let mut options = self.request.options.clone();
        let rejects = self.intent.run.as_ref().map(|run| (run.number, options.note.clone()));
        options.note = self.note();
        // An undo with `--only` leaves the rest of the step in effect, so the step is not recorded as undone.
        let steps = if self.request.choice.only.is_empty() { self.intent.numbers() } else { Vec::new() };
        let actor = self.sandbox.engine.host.actor.clone();
        HeadMove {
            target,
            kind,
            actor,
            options,
            trace_id: self.trace_id.clone(),
            notice,
            steps,
            kept: Vec::new(),
            rejects,
            partial: None,
            spares_host_edits: None,
            ends: self.processes.borrow().on_host.clone(),
        }
    }

    fn decide_only(&self) -> Result<Applied> {
        let note = self.request.options.note.as_deref();
        self.intent.run.iter().try_for_each(|run| self.sandbox.decide(run, Decision::Rejected, note))?;
        Ok(self.applied(None))
    }

    fn check_fingerprint(&self, now: impl FnOnce() -> Result<blake3::Hash>) -> Result<()> {
        match self.fingerprint {
            Some(shown) if shown != now()? => Err(Error::new(
                ErrorKind::PlanChanged,
                "nothing was changed, since the sandbox has moved on and the plan is another now",
            )
            .with_hint("look at the new plan, and confirm again")),
            _ => Ok(()),
        }
    }

    fn rewind<'h>(&self, history: &'h History<'h>, target: CheckpointNumber) -> Result<Applied> {
        let (sandbox, request, intent) = (self.sandbox, self.request, &self.intent);
        self.check_fingerprint(|| {
            Ok(history.fingerprint_of_rewind(&history.preview_rewind(request, target)?.0))
        })?;
        let conflicts = Vec::from_iter(history.rewind_conflict(request, intent));
        if !conflicts.is_empty() && !request.choice.overwrite {
            return Err(refuse(&conflicts));
        }
        if let Some(interrupted) = sandbox.journal()? {
            let target = sandbox.name.checkpoint(interrupted.wanted.target);
            sandbox
                .engine
                .reporter
                .notice(&format!("a rewind to {target} was interrupted, and this one takes its place"));
        }
        let (goal, route) =
            (sandbox.checkpoint_at(target)?, route_between(sandbox, history.standing.head, target)?);
        let is_redo = intent.redoes.is_some();
        let undone = route.those(|step| route.undoes(step) || (!is_redo && intent.steps.contains(step)));
        let report = News::of_rewind(&goal.id, undone, route.those(|step| route.redoes(step)));
        if sandbox.backend.container().is_some() {
            self.processes.replace(history.preview_rewind(request, target)?.0.processes);
        }
        let mut wanted = self.new_move(target, self.notice(report));
        if !matches!(request.goal, Goal::Rewind(_) | Goal::Redo) && !request.options.keep_mounts {
            wanted.spares_host_edits = Some(request.choice.clone());
        }
        // Ignore errors here: a machine that is too broken to inspect must still be rewindable.
        wanted.options.ends_agents =
            intent.run.is_some() && history.has_lost_agent(target, &intent.steps).unwrap_or(false);
        let has_memory = sandbox.state(target)?.memory().is_some();
        let (irreversible, contacted) = (route.irreversible_since(&goal), sandbox.reached_since(target)?);
        let outcome = again_if_overtaken(|| carry_out(sandbox, &wanted))?;
        let asked = request
            .choice
            .keep
            .iter()
            .map(|path| Kept { asked: true, ..Kept::new(path.clone(), "as asked") });
        let kept = outcome.left_alone.iter().filter_map(Kept::of_rewind).chain(asked).collect();
        let saved = outcome.saved;
        let mut moved = Moved {
            resumed: has_memory && !request.options.boot,
            irreversible,
            contacted,
            ..self.moved(outcome)?
        };
        // A user who saw no preview must still get its warnings. The rewind is done, so errors here are ignored.
        if self.fingerprint.is_none() && matches!(request.goal, Goal::Rewind(_)) {
            moved
                .warnings
                .extend(warnings_after_rewind(sandbox, saved, target, &moved.left_alone).unwrap_or_default());
        }
        Ok(Applied { kept, conflicts, ..self.applied(Some(moved)) })
    }

    fn change_files(&self) -> Result<Applied> {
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
