//! Records a step: the checkpoints before and after a command, and the command's row in the catalog.

use std::io;

use belay_base::error::{Context, Error, Result};
use belay_base::names::CheckpointId;
use belay_base::sys::processes::Process;
use belay_catalog::checkpoints::{Cause, Checkpoint};
use belay_catalog::steps::{Ending, Step, StepState};
use belay_history::draft::{Draft, Recheck};
use belay_history::sandbox::Sandbox;
use belay_history::spans::traced;
use belay_tracing::{TraceContext, mark_failed};
use belay_undo::recovery::recover;
use jiff::Timestamp;

use super::footprint::recheck_before;
use super::observe::{closing_steps, left_running, observe_end, observe_start};
use crate::checkpoint;
use crate::layer::uncover_host_edits;
use crate::steps::beginning::Beginning;

/// A row of the timeline: a checkpoint, something that changes the sandbox, and another checkpoint.
pub struct OpenStep {
    pub sandbox: Sandbox,
    command: Step,
    before: Option<Checkpoint>,
    pub span: tracing::Span,
}

impl OpenStep {
    pub fn begin(sandbox: &Sandbox, beginning: &Beginning) -> Result<Self> {
        let Beginning { name, checkpoint, .. } = *beginning;
        let span = sandbox
            .engine
            .continuing(tracing::info_span!("exec", otel.name = name, belay.sandbox = %sandbox.name));
        traced(span.clone(), || {
            recover(sandbox)?;
            sandbox.check_root()?;
            if let Err(error) = uncover_host_edits(sandbox) {
                sandbox
                    .engine
                    .reporter
                    .notice(&format!("the container may not see the host's latest changes: {error}"));
            }
            let known = sandbox.checkpoint_at(sandbox.head_number()?)?;
            let before = checkpoint
                .then(|| {
                    let recheck =
                        recheck_before(sandbox, beginning.risk, beginning.targets, beginning.is_on_host);
                    Self::save_with(sandbox, &known, recheck, checkpoint::save)
                })
                .transpose()?;
            let number = before.as_ref().map(|before| before.id.number());
            let start = observe_start(sandbox, beginning);
            let actor = &sandbox.engine.host.actor;
            let command =
                sandbox.write(|rows| rows.step(beginning.record(rows, actor, &start, number, &span)?))?;
            Ok(Self { sandbox: sandbox.clone(), command, before, span: span.clone() })
        })
    }

    /// Takes over a step that another process began.
    pub fn resume(sandbox: &Sandbox, command: &Step, span: tracing::Span) -> Result<Self> {
        let before = command.saved.then(|| sandbox.checkpoint_at(command.before)).transpose()?;
        Ok(Self { sandbox: sandbox.clone(), command: command.clone(), before, span })
    }

    /// Takes a checkpoint with `save`, and reports only the warnings that the checkpoint `known` does not have.
    pub fn save_with(
        sandbox: &Sandbox,
        known: &Checkpoint,
        recheck: Recheck,
        save: fn(&Sandbox, &Draft) -> Result<Checkpoint>,
    ) -> Result<Checkpoint> {
        let draft = Draft { recheck, ..Draft::new(Cause::Command, &sandbox.engine.host.actor) };
        let saved =
            sandbox.checkpoint_at(closing_steps(sandbox, || Ok(save(sandbox, &draft)?.id.number()))?)?;
        let new = saved.warnings.iter().filter(|warning| !known.warnings.contains(warning));
        new.for_each(|warning| sandbox.engine.reporter.notice(warning));
        Ok(saved)
    }

    /// The step as it was recorded when it began.
    pub fn step(&self) -> &Step {
        &self.command
    }

    /// Ends the step. Without an exit code, its state is recorded as unknown.
    pub fn end(self, exit_code: Option<i32>, save: bool) -> Result<Finished> {
        let left = left_running(&self.sandbox, &self.command, self.command.footprint.starts_background);
        self.finish(exit_code.map_or(StepState::Unknown, |_| StepState::Ended), exit_code, save, left)
    }

    /// Ends a step whose program keeps running. Except in a machine, the step stays open for as long as it runs.
    pub fn detach(self, pid: u32) -> Result<Finished> {
        let left = match self.sandbox.capabilities() {
            can if can.saves_processes => return self.finish(StepState::Background, None, true, Vec::new()),
            can if can.isolates_programs => left_running(&self.sandbox, &self.command, true),
            _ => Vec::from_iter(Process::find(pid)),
        };
        self.finish(StepState::Ended, None, true, left)
    }

    /// Records the end of the step. The command has already run, so a failed checkpoint is a notice and not an error.
    fn finish(
        self,
        state: StepState,
        exit_code: Option<i32>,
        save: bool,
        left: Vec<Process>,
    ) -> Result<Finished> {
        let _entered = self.span.enter();
        let ended = Timestamp::now();
        let after = self.before.as_ref().filter(|_| save).and_then(|before| {
            let failed = |error: &Error| {
                self.sandbox
                    .engine
                    .reporter
                    .notice(&format!("the command's changes are not saved yet: {error}"))
            };
            Self::save_with(&self.sandbox, before, Recheck::Nothing, checkpoint::save)
                .inspect_err(failed)
                .ok()
        });
        let (sandbox, number) = (&self.sandbox, after.as_ref().map(|after| after.id.number()));
        let ending = match left.is_empty() || !self.command.saved {
            true => observe_end(sandbox, &self.command, state, ended, number),
            false => Ending::in_background(&self.command, left),
        };
        sandbox.write(|rows| rows.end_step(self.command.id, &ending.with_exit_code(exit_code)))?;
        Ok(Finished {
            exit_code,
            pid: None,
            before: self.before.as_ref().map(|before| before.id.clone()),
            after: after.map(|after| after.id),
            trace_id: TraceContext::of(&self.span).map(|trace| trace.trace_id()),
        })
    }

    /// Ends a step that belay could not complete, and returns `error`.
    pub fn abandon(self, error: Error) -> Error {
        mark_failed(&self.span, &error);
        // A second error is ignored, since the first one explains the failure.
        let _ = self.end(None, false);
        error
    }
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct Finished {
    /// `None` if the command was detached.
    pub exit_code: Option<i32>,
    pub pid: Option<u32>,
    pub before: Option<CheckpointId>,
    pub after: Option<CheckpointId>,
    pub trace_id: Option<String>,
}

/// Runs `copy` as a step of the timeline. `action` is the rest of the error message "cannot ...".
pub fn in_step(
    sandbox: &Sandbox,
    beginning: &Beginning,
    action: &str,
    copy: impl FnOnce() -> io::Result<()>,
) -> Result<()> {
    let step = OpenStep::begin(sandbox, beginning)?;
    match step.span.in_scope(copy).doing(action) {
        Ok(()) => step.end(Some(0), true).map(drop),
        Err(error) => Err(step.abandon(error)),
    }
}
