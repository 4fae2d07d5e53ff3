//! Records a step: the checkpoints before and after a command, and the command's row in the catalog.

use belay_base::error::{Error, Result};
use belay_base::masking::mask_printed;
use belay_base::processes::Process;
use belay_base::risk::{Risk, Targets};
use belay_tracing::{TraceContext, mark_failed};
use jiff::Timestamp;

use crate::agents::SessionId;
use crate::exec::Finished;
use crate::folder::Recheck;
use crate::output;
use crate::sandbox::Sandbox;
use crate::timeline::{Cause, Checkpoint, Command, Draft, Ending, StepState};

pub(crate) struct Beginning<'a> {
    /// The name of the step's span.
    pub(crate) name: &'a str,
    pub(crate) line: &'a str,
    pub(crate) risk: Risk,
    pub(crate) targets: &'a Targets,
    /// Whether the command runs on the host, so that its targets are host paths.
    pub(crate) is_on_host: bool,
    /// Whether to take a checkpoint before and after the command.
    pub(crate) checkpoint: bool,
    /// The id of the process that will end the step.
    pub(crate) waiter: u32,
    pub(crate) session: Option<SessionId>,
}

impl<'a> Beginning<'a> {
    /// Describes a step that runs in `sandbox`, takes checkpoints, and is ended by this process.
    pub(crate) fn new(
        sandbox: &Sandbox,
        name: &'a str,
        line: &'a str,
        (risk, targets): &'a (Risk, Targets),
    ) -> Self {
        let (is_on_host, waiter) = (sandbox.folder().is_some(), std::process::id());
        Self { name, line, risk: *risk, targets, is_on_host, checkpoint: true, waiter, session: None }
    }
}

/// A row of the timeline: a checkpoint, something that changes the sandbox, and another checkpoint.
pub(crate) struct Step {
    pub(crate) sandbox: Sandbox,
    command: Command,
    before: Option<Checkpoint>,
    pub(crate) span: tracing::Span,
}

impl Step {
    pub(crate) fn begin(sandbox: &Sandbox, beginning: &Beginning) -> Result<Self> {
        let Beginning { name, checkpoint, .. } = *beginning;
        let span = sandbox
            .engine
            .continuing(tracing::info_span!("exec", otel.name = name, belay.sandbox = %sandbox.name));
        crate::engine::traced(span.clone(), || {
            sandbox.recover()?;
            if sandbox.folder().is_some() {
                sandbox.folder_spec()?.require_root(&sandbox.name)?;
            }
            let known = sandbox.checkpoint_at(sandbox.head_number()?)?;
            let before = checkpoint
                .then(|| {
                    let recheck =
                        sandbox.recheck_before(beginning.risk, beginning.targets, beginning.is_on_host);
                    Self::save_with(sandbox, &known, recheck, Sandbox::save)
                })
                .transpose()?;
            let number = before.as_ref().map(|before| before.id.number());
            let start = sandbox.observe_start(beginning);
            let command = sandbox.engine.store.write(|db| {
                sandbox
                    .begin_command(db, (beginning, &start), number, &span)
                    .and_then(|id| sandbox.command(db, id))
            })?;
            Ok(Self { sandbox: sandbox.clone(), command, before, span: span.clone() })
        })
    }

    /// Takes over a step that another process began.
    pub(crate) fn resume(sandbox: &Sandbox, command: &Command, span: tracing::Span) -> Result<Self> {
        let before = command.saved.then(|| sandbox.checkpoint_at(command.before)).transpose()?;
        Ok(Self { sandbox: sandbox.clone(), command: command.clone(), before, span })
    }

    /// Takes a checkpoint with `save`, and reports only the warnings that the checkpoint `known` does not have.
    pub(crate) fn save_with(
        sandbox: &Sandbox,
        known: &Checkpoint,
        recheck: Recheck,
        save: fn(&Sandbox, &Draft) -> Result<Checkpoint>,
    ) -> Result<Checkpoint> {
        let draft = Draft { recheck, ..Draft::new(Cause::Command, &sandbox.engine.host.actor) };
        let saved =
            sandbox.checkpoint_at(sandbox.closing_steps(|| Ok(save(sandbox, &draft)?.id.number()))?)?;
        let new = saved.warnings.iter().filter(|warning| !known.warnings.contains(warning));
        new.for_each(|warning| sandbox.engine.reporter.notice(warning));
        Ok(saved)
    }

    /// Stores the command's output. If that fails, the step goes on without its output.
    pub(crate) fn keep_output(&self, text: String) {
        if !text.is_empty() {
            let store = &self.sandbox.engine.store;
            let _ = output::pack(&mask_printed(&self.command.line, text)).and_then(|packed| {
                store.write(|db| output::keep(db, self.command.id, &packed, store.limits()))
            });
        }
    }

    /// Ends the step. Without an exit code, its state is recorded as unknown.
    pub(crate) fn end(self, exit_code: Option<i32>, save: bool) -> Result<Finished> {
        let may_go_on = self.command.footprint.starts_background && self.sandbox.folder().is_some();
        let left = if may_go_on { self.sandbox.left_running(&self.command) } else { Vec::new() };
        self.finish(exit_code.map_or(StepState::Unknown, |_| StepState::Ended), exit_code, save, left)
    }

    /// Ends a step whose program keeps running. In a folder, the step stays open for as long as process `pid` runs.
    pub(crate) fn detach(self, pid: u32) -> Result<Finished> {
        match self.sandbox.folder().map(|_| Process::find(pid)) {
            Some(process) => self.finish(StepState::Ended, None, true, Vec::from_iter(process)),
            None => self.finish(StepState::Background, None, true, Vec::new()),
        }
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
            Self::save_with(&self.sandbox, before, Recheck::Nothing, Sandbox::save).inspect_err(failed).ok()
        });
        let (sandbox, number) = (&self.sandbox, after.as_ref().map(|after| after.id.number()));
        let ending = match left.is_empty() || !self.command.saved {
            true => sandbox.observe_end(&self.command, state, ended, number),
            false => Ending::in_background(&self.command, left),
        };
        sandbox
            .engine
            .store
            .write(|db| sandbox.end_command(db, self.command.id, &ending.with_exit_code(exit_code)))?;
        Ok(Finished {
            exit_code,
            pid: None,
            before: self.before.as_ref().map(|before| before.id.clone()),
            after: after.map(|after| after.id),
            trace_id: TraceContext::of(&self.span).map(|trace| trace.trace_id()),
        })
    }

    /// Ends a step that belay could not complete, and returns `error`.
    pub(crate) fn abandon(self, error: Error) -> Error {
        mark_failed(&self.span, &error);
        // A second error is ignored, since the first one explains the failure.
        let _ = self.end(None, false);
        error
    }
}
