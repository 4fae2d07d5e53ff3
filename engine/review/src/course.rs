//! The path that a run took through the timeline: its steps, and the rewinds between them.

use belay_base::error::Result;
use belay_base::ids::{CheckpointNumber, StepNumber};
use belay_catalog::moves::Rewind;
use belay_catalog::runs::{Run, RunStep};
use belay_catalog::steps::Step;
use belay_catalog::timeline::Timeline;
use belay_history::sandbox::Sandbox;
use belay_undo::history::StepStatuses;
use jiff::Timestamp;

pub struct Course {
    pub legs: Vec<ReviewedStep>,
    pub moves: Vec<Rewind>,
    /// The checkpoints at which the run began and ended. `None` if the run has no steps.
    pub ends: Option<[CheckpointNumber; 2]>,
}

pub struct ReviewedStep {
    pub step: RunStep,
    pub is_rewound: bool,
}

impl ReviewedStep {
    pub fn number(&self) -> StepNumber {
        self.step.command.step
    }

    pub fn end(&self) -> CheckpointNumber {
        reached(&self.step.command)
    }

    /// The checkpoints before and after the step. `None` if they are the same, so that the step changed nothing.
    pub fn changes(&self) -> Option<[CheckpointNumber; 2]> {
        let command = &self.step.command;
        (self.end() != command.before).then_some([command.before, self.end()])
    }
}

fn reached(step: &Step) -> CheckpointNumber {
    step.after.unwrap_or(step.before)
}

impl Course {
    pub fn kept(&self) -> impl DoubleEndedIterator<Item = &ReviewedStep> {
        self.legs.iter().filter(|leg| !leg.is_rewound)
    }
}

/// The course of `run`, including the rewinds between the run's start and `until`.
pub(crate) fn course_of(
    sandbox: &Sandbox,
    timeline: &Timeline,
    run: &Run,
    until: Option<Timestamp>,
) -> Result<Course> {
    let steps = sandbox.steps(run)?;
    let is_during = |own: &&Rewind| own.time >= run.started_at && until.is_none_or(|until| own.time < until);
    let moves: Vec<Rewind> = timeline.rewinds.iter().filter(is_during).cloned().collect();
    let arrivals = steps
        .iter()
        .map(|step| (step.command.ended_at.unwrap_or(step.command.started_at), reached(&step.command)))
        .filter(|(time, _)| until.is_none_or(|until| *time <= until));
    let end = arrivals.chain(moves.iter().map(|own| (own.time, own.target))).max().map(|(_, number)| number);
    let standing = StepStatuses::at(timeline, end.unwrap_or(CheckpointNumber::FIRST));
    let leg = |step: RunStep| ReviewedStep { is_rewound: standing.is_undone(&step.command), step };
    let ends = steps.first().zip(end).map(|(first, end)| [first.command.before, end]);
    Ok(Course { legs: steps.into_iter().map(leg).collect(), moves, ends })
}
