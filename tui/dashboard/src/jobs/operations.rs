//! Operations, which change something. One runs at a time, with its progress in the footer.

use std::path::PathBuf;
use std::sync::Arc;

use belay_backends::machine::control;
use belay_backends::machine::control::stop;
use belay_backends::machine::create::create_machine;
use belay_backends::machine::network::rules::allow;
use belay_backends::machine::options::MachineOptions;
use belay_base::error::{Error, ErrorKind, Remedy, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::names::SandboxName;
use belay_base::progress::Reporter;
use belay_catalog::runs::{Decision, Run};
use belay_engine::checkpoint::save_changes;
use belay_engine::fork::fork;
use belay_engine::watching::track;
use belay_history::sandbox::{Engine, Sandbox};
use belay_history::view::Moment;
use belay_review::test_command::{Bisection, Check, Health, Probe, Prober, bisect, bisect_back};
use belay_undo::apply::{Applied, apply};
use belay_undo::plan::Plan;
use belay_undo::request::{Goal, Request};
use belay_view::{outcome, preview};

use crate::state::Event;

pub(crate) enum Operation {
    Checkpoint(Sandbox, Option<String>),
    Label(Sandbox, CheckpointNumber, String),
    /// Applies a request. The plan, if there is one, is the one that the user confirmed.
    Apply(Sandbox, Box<Request>, Option<Box<Plan>>),
    RewindUnlessEdited(Sandbox, CheckpointNumber),
    Accept(Sandbox, Box<Run>),
    /// Runs a shell line as a check.
    Check(Sandbox, Trial, String),
    Allow(Sandbox, String),
    Fork(Sandbox, CheckpointNumber, SandboxName),
    Start(Sandbox),
    Stop(Sandbox),
    Track(SandboxName, PathBuf),
    CreateMachine(SandboxName),
}

/// Where a check runs.
#[derive(Clone, Copy)]
pub(crate) enum Trial {
    At(Moment),
    /// Without `good`, the search goes back until the check passes.
    Bisect {
        good: Option<CheckpointNumber>,
        bad: Moment,
    },
}

/// The result of an operation.
pub(crate) enum Done {
    /// Head has moved, so the dashboard selects it and shows this message.
    Moved(String),
    Said(String),
    Created(SandboxName),
    /// The request needs a look from the user. The error is why it was not applied, if it was tried.
    NeedsConsent(Sandbox, Box<Request>, Option<Error>),
    Checked(Probe),
    Bisected(Box<Bisection>),
}

impl Operation {
    pub(crate) fn activity(&self) -> &'static str {
        match self {
            Self::Checkpoint(..) | Self::Label(..) => "saving",
            Self::Apply(_, request, _) => match request.goal {
                Goal::Rewind(_) | Goal::Redo => "rewinding",
                Goal::Undo(_) | Goal::UndoLast(_) | Goal::Lines(_) => "undoing",
                Goal::Reject(_) => "rejecting",
                Goal::Restore { .. } => "restoring",
            },
            Self::RewindUnlessEdited(..) => "rewinding",
            Self::Check(..) => "checking",
            Self::Accept(..) => "accepting",

            Self::Allow(..) => "allowing",
            Self::Fork(..) => "forking",
            Self::Start(_) => "starting",
            Self::Stop(_) => "stopping",
            Self::Track(..) | Self::CreateMachine(_) => "creating",
        }
    }

    pub(crate) fn run(
        self,
        engine: &Engine,
        reporter: &Arc<dyn Reporter>,
        send: &dyn Fn(Event),
    ) -> Result<Done> {
        let reporting = |sandbox: &Sandbox| sandbox.with_reporter(Arc::clone(reporter));
        let engine = engine.with_reporter(Arc::clone(reporter));
        let plan = |sandbox: &Sandbox, request: &Request| {
            belay_undo::plan::plan(&reporting(sandbox), request).map(Box::new)
        };
        let arrived = |applied: Applied| {
            let warnings = outcome::shortfall(&applied).into_iter().chain(outcome::warnings(&applied));
            warnings.for_each(|warning| reporter.notice(&warning));
            // After taking back part of the work, the user goes on reading where they were.
            if applied.is_rewind {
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
                    Err(error) if can_be_answered(&error) => {
                        Done::NeedsConsent(sandbox, request, Some(error))
                    }
                    applied => arrived(applied?),
                }
            }
            Self::RewindUnlessEdited(sandbox, target) => {
                let request = Request::new(Goal::Rewind(target));
                let plan = plan(&sandbox, &request)?;
                match plan.preview.as_ref().is_ok_and(|preview| !preview.outside_edits) {
                    true => {
                        Self::Apply(sandbox, Box::new(request), Some(plan)).run(&engine, reporter, send)?
                    }
                    false => Done::NeedsConsent(sandbox, Box::new(request), None),
                }
            }
            Self::Check(sandbox, trial, line) => check(&reporting(&sandbox), trial, &line, send)?,
            Self::Accept(sandbox, run) => sandbox
                .decide(&run, Decision::Accepted, None)
                .map(|()| Done::Said(format!("{} is accepted", run.id)))?,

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

fn check(sandbox: &Sandbox, trial: Trial, line: &str, send: &dyn Fn(Event)) -> Result<Done> {
    sandbox.write(|rows| rows.set_check_line(line))?;
    let (check, tell) = (Check::new(["sh", "-c", line]), |probe: &Probe| send(Event::Probe(probe.clone())));
    let saved =
        |at: Moment| at.checkpoint().map_or_else(|| save_changes(sandbox).map(|saved| saved.id.number()), Ok);
    let (passed, found) = (std::cell::RefCell::new(Vec::new()), |found| Done::Bisected(Box::new(found)));
    match trial {
        Trial::At(at) => Ok(Done::Checked(Prober::new(sandbox, &check, &tell).at(saved(at)?)?.clone())),
        Trial::Bisect { good, bad } => {
            let (bad, note) = (saved(bad)?, |probe: &Probe| {
                passed.borrow_mut().extend((probe.result == Health::Good).then(|| probe.clone()));
                tell(probe)
            });
            let outcome = good.map_or_else(
                || bisect_back(sandbox, bad, &check, &note),
                |good| bisect(sandbox, good, bad, &check, &note),
            );
            // If the check passes on the selected row, there is nothing to find.
            passed
                .take()
                .into_iter()
                .find(|probe| probe.checkpoint.number() == bad)
                .map_or(outcome.map(found), |probe| Ok(Done::Checked(probe)))
        }
    }
}

/// Whether the dialog that confirms a request has a way past this refusal.
fn can_be_answered(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PlanChanged | ErrorKind::Conflict)
        || matches!(error.remedy(), Some(Remedy::StopOrForce | Remedy::DiscardOr(..)))
}
