//! Gathers the evidence about a step when it starts and ends, and closes the steps whose end nobody will report.

use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_base::sys::processes;
use belay_base::sys::processes::Process;
use belay_catalog::evidence::{Footprint, NotSaved, Outside};
use belay_catalog::steps::{Ending, Step, StepState};
use belay_history::outside;
use belay_history::residents::Residents;
use belay_history::restore::in_use::written_since_before;
use belay_history::sandbox::Sandbox;
use belay_store::lock::Lock;
use jiff::Timestamp;

use super::beginning::Beginning;
use crate::steps::beginning::Start;
use crate::steps::footprint::footprint_of;

pub fn observe_start(sandbox: &Sandbox, beginning: &Beginning) -> Start {
    let (mut footprint, named) = footprint_of(sandbox, beginning.targets, beginning.is_on_host);
    if named.is_empty() || !beginning.checkpoint || sandbox.capabilities().isolates_programs {
        return Start { footprint, outside: beginning.outside.cloned(), lease: None };
    }
    let (is_everything, unsaved) = (!beginning.targets.has_other_effects, &mut footprint.unsaved_outside);
    let (outside, lease) = save_outside(sandbox, || outside::begin(sandbox, &named, is_everything, unsaved));
    Start { footprint, outside, lease }
}

/// Gathers the evidence at the end of `step`. `after` is the checkpoint that has just been saved for the step.
pub fn observe_end(
    sandbox: &Sandbox,
    step: &Step,
    state: StepState,
    ended: Timestamp,
    after: Option<CheckpointNumber>,
) -> Ending {
    let after = after.filter(|_| step.saved);
    let mut footprint = Footprint { saved_at: after.map(|_| Timestamp::now()), ..step.footprint.clone() };
    if after.is_some_and(|after| after != step.before) && !footprint.is_complete {
        footprint.logs = written_since_before(sandbox, step.started_at);
    }
    let (outside, lease) = step
        .outside
        .as_ref()
        .map(|own| save_outside(sandbox, || outside::end(sandbox, own)))
        .unwrap_or_default();
    if let (Some(before), None) = (&step.outside, &outside) {
        let unsaved = |path| (TreePath::machine_root().below(path), NotSaved::TooLarge);
        footprint.unsaved_outside.extend(before.paths.iter().map(unsaved));
    }
    let is_reported = state != StepState::Unknown || (step.running && step.session.is_none());
    let (exit_code, is_logged) = (step.exit_code, is_reported && !step.ran_in_background());
    Ending {
        ended: Some(ended),
        state,
        exit_code,
        after,
        footprint,
        outside,
        processes: Vec::new(),
        is_logged,
        lease,
    }
}

/// Saves the paths outside the folder with `save`.
/// A failure is only reported: the sandbox itself is saved, so the step can go ahead.
fn save_outside(
    sandbox: &Sandbox,
    save: impl FnOnce() -> Result<Option<Outside>>,
) -> (Option<Outside>, Option<Lock>) {
    let reporter = &*sandbox.engine.reporter;
    let saved = sandbox.engine.store.lease(reporter).and_then(|lease| Ok((save()?, Some(lease))));
    saved
        .inspect_err(|error| {
            reporter.notice(&format!("what this step changes outside the folder is not saved: {error}"))
        })
        .unwrap_or_default()
}

/// The processes that a step has started and that still run, as the host knows them. `goes_on` says that the step looks as
/// if it leaves some. In a container it is known even without that hint.
pub fn left_running(sandbox: &Sandbox, step: &Step, goes_on: bool) -> Vec<Process> {
    match sandbox.capabilities().isolates_programs && !step.footprint.is_beside_machine {
        // If the container does not answer, its processes have ended.
        true => {
            Residents::of(sandbox).and_then(|all| all.left_by(sandbox, step, goes_on)).unwrap_or_default()
        }
        false if goes_on => processes::started_since(
            step.started_at,
            step.waiter,
            &sandbox.host_paths(),
            &sandbox.engine.host.program,
        ),
        false => Vec::new(),
    }
}

/// Takes a checkpoint with `save`, and records it as the end of the open steps whose processes had already ended.
pub(crate) fn closing_steps(
    sandbox: &Sandbox,
    save: impl FnOnce() -> Result<CheckpointNumber>,
) -> Result<CheckpointNumber> {
    let (open, now) = (sandbox.read(|rows| rows.open_steps())?, Timestamp::now());
    let number = save()?;
    for step in open {
        let ending = match step.state {
            StepState::Ended | StepState::Unknown => {
                observe_end(sandbox, &step, step.state, now, Some(number))
            }
            // The user who started this step by hand has moved on to other work.
            StepState::Background if step.session.is_none() && step.footprint.unattended_from.is_none() => {
                Ending::unattended(&step, number)
            }
            _ => continue,
        };
        sandbox.write(|rows| rows.end_step_if_open(step.id, &ending))?;
    }
    Ok(number)
}
