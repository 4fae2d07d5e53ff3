//! Carries out a request: saves the live state, computes the plan again, writes the files, and checks the result.

mod files;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Instant;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::masking::mask;
use belay_base::names::SandboxName;
use belay_base::path::TreePath;
use belay_base::quoting::quote;
use belay_catalog::evidence::{AppliedFork, Footprint};
use belay_catalog::moves::{Choice, HeadMove, MoveKind, Outcome};
use belay_catalog::notices::Notice;
use belay_catalog::runs::{Decision, Run};
use belay_catalog::steps::Step;
use belay_history::run_trace::join_trace;
use belay_history::sandbox::{Locked, Sandbox};
use belay_history::spans::traced;
use belay_tracing::TraceContext;
use serde::Serialize;
use serde_json::json;

use crate::applied::kept_by_applies;
use crate::checks::prepare_for;
use crate::history::History;
use crate::intent::{Intent, Method};
use crate::notice::News;
use crate::plan::{Plan, describe_goal};
use crate::preview::warnings_after_rewind;
use crate::processes::ProcessPlan;
use crate::recovery::{again_if_overtaken, carry_out, lock_for_rewind};
use crate::request::{Conflict, Goal, Kept, Moved, Request, UnitChange, refuse};
use crate::route::route_between;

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
}
