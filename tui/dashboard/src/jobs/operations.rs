//! Operations, which change something. One runs at a time, with its progress in the footer.

use std::sync::Arc;

use belay_backends::container::create::{ContainerOptions, create_container};
use belay_backends::machine::create::create_machine;
use belay_backends::machine::options::MachineOptions;
use belay_backends::network_rules::allow;
use belay_backends::supervised::control;
use belay_backends::supervised::control::stop;
use belay_base::error::{Error, ErrorKind, Remedy, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::progress::Reporter;
use belay_catalog::moves::Only;
use belay_catalog::runs::Decision;
use belay_engine::checkpoint::save_changes;
use belay_engine::fork::{fork, way_home};
use belay_engine::real_home;
use belay_engine::watching::track;
use belay_history::sandbox::{Engine, Sandbox};
use belay_history::view::Moment;
use belay_review::test_command::{Check, Health, Probe, Prober, bisect, bisect_back};
use belay_undo::apply::{Applied, apply};
use belay_undo::request::{Goal, Request};
use belay_view::{outcome, preview};

use crate::state::{Done, Event, Operation, Trial};

impl Operation {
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
            if let Goal::Merge(_) = applied.goal {
                Done::Merged(applied.sandbox.clone(), outcome::summary(&applied, None))
            } else if applied.is_rewind {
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
            Self::PreviewMerge(fork, paths) => {
                let (origin, goal) = way_home(&reporting(&fork))?;
                let mut request = Request::new(goal);
                request.choice.only = paths.into_iter().map(|path| Only { path, line: None }).collect();
                Done::NeedsConsent(
                    origin.with_reporter(Arc::clone(&fork.engine.reporter)),
                    Box::new(request),
                    None,
                )
            }
            Self::PreviewHome(sandbox, request) => {
                let plan = real_home::plan(&reporting(&sandbox), &request)?;
                Done::HomePlanned(sandbox, Box::new(plan))
            }
            Self::ApplyHome(sandbox, shown) => {
                match real_home::apply(&reporting(&sandbox), &shown.request, Some(&shown)) {
                    Err(error) if error.kind() == ErrorKind::PlanChanged => {
                        reporter.notice(&error.to_string());
                        Self::PreviewHome(sandbox, shown.request).run(&engine, reporter, send)?
                    }
                    done => {
                        let done = done?;
                        belay_view::real_home::shortfall(&done).iter().for_each(|text| reporter.notice(text));
                        Done::Moved(belay_view::real_home::summary(&done))
                    }
                }
            }
            Self::CreateContainer(name, project) => {
                create_container(&engine, &name, &ContainerOptions::new(&project))
                    .map(|_| Done::Created(name))?
            }
            Self::CreateMachine(name) => {
                create_machine(&engine, &name, &MachineOptions::default()).map(|_| Done::Created(name))?
            }
        })
    }
}

fn check(sandbox: &Sandbox, trial: Trial, line: &str, send: &dyn Fn(Event)) -> Result<Done> {
    sandbox.write_for_reader(|rows| rows.set_check_line(line))?;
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
