//! Records a conversation's commands. A hook process handles only one event, so all state is kept in the catalog.

use belay_backends::output::Excerpt;
use belay_base::error::Result;
use belay_base::ids::{CheckpointNumber, SessionId};
use belay_base::masking::{excerpt, mask, mask_printed};
use belay_base::risk::{Risk, Targets};
use belay_base::sys::processes;
use belay_base::words::shortened;
use belay_catalog::log::{Event, LogKind};
use belay_catalog::steps::{Ending, Step, StepState};
use belay_catalog::{PackedOutput, Rows};
use belay_engine::checkpoint;
use belay_engine::steps::beginning::Beginning;
use belay_engine::steps::observe::{left_running, observe_end, observe_start};
use belay_engine::steps::open::OpenStep;
use belay_history::draft::Recheck;
use belay_history::sandbox::Sandbox;
use belay_tracing::mark_failed;
use jiff::Timestamp;
use serde_json::json;
use tracing::field::Empty;

use crate::event::SILENT_CALL;
use crate::known::Agent;
use crate::outcome::Outcome;

const MAX_LINE: usize = 64 << 10;
/// How many bytes from the end of a call's output are kept in the call's own row, for lists of steps.
const LISTED_OUTPUT: usize = 2 << 10;

#[derive(Clone)]
pub struct Session {
    pub sandbox: Sandbox,
    pub id: SessionId,
    pub is_inside: bool,
    /// A process id. The session's commands count as running for as long as this process runs.
    waiter: u32,
    /// The subagent that acts, or `None` for the agent itself.
    pub subagent: Option<String>,
}

pub struct Call<'a> {
    /// The key that matches the end of the call with its beginning.
    pub key: &'a str,
    pub line: &'a str,
    pub judged: &'a (Risk, Targets),
}

impl Session {
    pub fn on_host(sandbox: Sandbox, id: SessionId, waiter: u32) -> Self {
        Self { sandbox, id, is_inside: false, waiter, subagent: None }
    }

    /// Finds or creates a session inside a machine. The caller is a helper, whose parent is the machine's supervisor.
    pub fn inside(sandbox: &Sandbox, key: &str) -> Result<Self> {
        let id = sandbox.write(|rows| rows.session_inside(&sandbox.engine.host.actor, key))?;
        Ok(Self {
            sandbox: sandbox.clone(),
            id,
            is_inside: true,
            subagent: None,
            waiter: std::os::unix::process::parent_id(),
        })
    }

    /// This session, followed by the sessions of the same conversation in other sandboxes.
    pub(crate) fn with_siblings(&self) -> Result<Vec<Self>> {
        let (engine, others) =
            (&self.sandbox.engine, self.sandbox.read(|rows| rows.sibling_sessions(self.id))?);
        let sibling =
            |(id, sandbox)| Some(Self { id, sandbox: engine.sandbox_by_id(sandbox).ok()?, ..self.clone() });
        Ok(std::iter::once(self.clone()).chain(others.into_iter().filter_map(sibling)).collect())
    }

    /// Creates the span for a command, as a child of the current run's span.
    pub fn span(&self, name: &str, line: &str) -> Result<tracing::Span> {
        let span = tracing::info_span!(
            "call",
            otel.name = name,
            belay.sandbox = %self.sandbox.name,
            belay.command = excerpt(line),
            belay.provisional = true,
            gen_ai.operation.name = Empty,
            gen_ai.tool.name = Empty,
            gen_ai.tool.call.id = Empty,
        );
        Ok(match self.run_trace()? {
            Some(run) => {
                run.adopt(&span);
                span
            }
            None => self.sandbox.engine.continuing(span),
        })
    }

    /// Takes a checkpoint. A stopped machine stays stopped, even when an agent on the host works in one of its mounts.
    pub fn save(sandbox: &Sandbox, recheck: Recheck) -> Result<CheckpointNumber> {
        let known = sandbox.checkpoint_at(sandbox.head_number()?)?;
        Ok(OpenStep::save_with(sandbox, &known, recheck, checkpoint::save_as_it_is)?.id.number())
    }

    /// Records a call that starts from checkpoint `before`. If the call must be denied, returns the denial instead.
    pub fn begin(
        &self,
        call: &Call,
        before: Option<CheckpointNumber>,
        span: &tracing::Span,
    ) -> Result<Option<String>> {
        let line = shortened(call.line, MAX_LINE);
        let beginning = Beginning {
            waiter: self.waiter,
            session: Some(self.id),
            is_on_host: !self.is_inside,
            checkpoint: before.is_some(),
            ..Beginning::new(&self.sandbox, "", &line, call.judged)
        };
        let start = observe_start(&self.sandbox, &beginning);
        self.write(|rows| {
            if let Some(denial) = self.take_denial(rows, call.line)? {
                mark_failed(span, "denied after a rewind");
                return Ok(Some(denial));
            }

            // The call is recorded already: two hooks were called for the same event.
            if rows.has_open_call(self.id, call.key, before)? {
                return Ok(None);
            }
            let step = beginning.record(rows, &self.sandbox.engine.host.actor, &start, before, span)?;
            rows.add_call(step, self.id, call.key)?;
            rows.reopen_run(self.id).map(|()| None)
        })
    }

    /// The newest call with this key whose end has not been reported.
    pub fn awaited(&self, key: &str) -> Result<Option<Step>> {
        self.sandbox.read(|rows| rows.unanswered_call(self.id, key))
    }

    /// Takes a checkpoint with `save`, and records the end of a call. The end is recorded even if `save` fails.
    pub fn end(
        &self,
        command: &Step,
        outcome: &Outcome,
        save: impl FnOnce() -> Result<CheckpointNumber>,
    ) -> Result<()> {
        let span = tracing::info_span!("result", belay.prolongs = true, belay.sandbox = %self.sandbox.name, process.exit.code = outcome.exit_code);
        command.trace().into_iter().for_each(|parent| parent.adopt(&span));
        if let Some(code) = outcome.exit_code.filter(|&code| code != 0) {
            mark_failed(&span, format_args!("exit code {code}"));
        }
        let (ended, saved) = (Timestamp::now(), span.in_scope(save));
        let whole = Excerpt::of(&outcome.output).into_text(|text| mask_printed(&command.line, text));
        let plain = belay_base::escapes::strip(&whole);
        let output = &plain[plain.ceil_char_boundary(plain.len().saturating_sub(LISTED_OUTPUT))..];
        let packed = (output != whole).then(|| PackedOutput::new(&whole)).transpose()?;
        let is_background = outcome.state == StepState::Background;
        let goes_on = is_background || command.footprint.starts_background;
        let left = if command.saved { left_running(&self.sandbox, command, goes_on) } else { Vec::new() };
        let ending = match (is_background && command.saved) || !left.is_empty() {
            true => Ending::in_background(command, left),
            false => observe_end(&self.sandbox, command, outcome.state, ended, saved.as_ref().ok().copied()),
        };
        self.write(|rows| {
            if !rows.answer_call(command.id, output)? {
                return Ok(());
            }
            packed.map_or(Ok(()), |packed| {
                rows.keep_output(command.id, &packed, self.sandbox.engine.store.limits())
            })?;
            rows.end_step(command.id, &ending.with_exit_code(outcome.exit_code))
        })?;
        saved.map(drop)
    }

    /// Records that the agent's hooks work.
    pub(crate) fn record_hooks_working(&self) -> Result<()> {
        self.write(|rows| rows.touch_session(self.id))
    }

    /// Ends the open calls of skill commands at checkpoint `number`. The agent reports no end for these calls, but they
    /// are over before its next tool call.
    pub(crate) fn close_silent_calls(&self, number: CheckpointNumber) -> Result<()> {
        let calls = self.sandbox.read(|rows| rows.open_calls(self.id, SILENT_CALL))?;
        let ending =
            |call| observe_end(&self.sandbox, call, StepState::Ended, Timestamp::now(), Some(number));
        calls.iter().try_for_each(|call| self.end_if_open(call, &ending(call)))
    }

    fn end_if_open(&self, call: &Step, ending: &Ending) -> Result<()> {
        self.sandbox.write(|rows| rows.end_step_if_open(call.id, ending))
    }

    /// Records that a call was denied.
    pub fn deny(&self, line: &str, reason: &str) -> Result<()> {
        self.write(|rows| self.log_denial(rows, line, reason))
    }

    /// Handles a call that is not recorded as a step. Returns the denial if the call must be denied.
    pub fn pass(&self, line: &str) -> Result<Option<String>> {
        self.write(|rows| self.take_denial(rows, line))
    }

    fn take_denial(&self, rows: Rows, line: &str) -> Result<Option<String>> {
        let text = rows.take_notices(self.id, self.subagent.as_deref())?.map(|text| denial(&text));
        text.iter().try_for_each(|denial| self.log_denial(rows, line, denial)).map(|()| text)
    }

    fn log_denial(&self, rows: Rows, line: &str, reason: &str) -> Result<()> {
        let event = Event::new(LogKind::Denied, &self.sandbox.engine.host.actor, json!({"reason": reason}));
        rows.log(Event { command: Some(&mask(&shortened(line, MAX_LINE))), ..event })
    }

    /// Ends the open calls as `state` when the agent stops or is interrupted, so that later edits do not count as their
    /// changes.
    ///
    /// A call stays open if its processes are known to be still running.
    pub(crate) fn close_calls(
        &self,
        state: StepState,
        save: impl FnOnce() -> Result<CheckpointNumber>,
    ) -> Result<()> {
        let is_open = |call: &Step| call.session == Some(self.id) && call.footprint.unattended_from.is_none();
        if !self.sandbox.read(|rows| rows.open_steps())?.iter().any(is_open) {
            return Ok(());
        }
        let (ended, saved) = (Timestamp::now(), save());
        let host = &self.sandbox.engine.host;
        for mut call in self.sandbox.read(|rows| rows.open_steps())?.into_iter().filter(is_open) {
            // Codex leaves a slow command running when it moves on or is interrupted, and does not report this.
            if call.running && call.saved && host.actor == Agent::Codex.name() {
                call.processes = match self.is_inside {
                    true => left_running(&self.sandbox, &call, true),
                    false => processes::started_since(call.started_at, call.waiter, &[], &host.program),
                };
                call.state = if call.processes.is_empty() { call.state } else { StepState::Background };
            }
            let ending = match (call.state, &saved) {
                (StepState::Background, Ok(number)) if !call.processes.is_empty() => {
                    Ending::unattended(&call, *number)
                }
                (StepState::Running, _) => {
                    observe_end(&self.sandbox, &call, state, ended, saved.as_ref().ok().copied())
                }
                _ => {
                    observe_end(&self.sandbox, &call, StepState::Unknown, ended, saved.as_ref().ok().copied())
                }
            };
            self.end_if_open(&call, &ending)?;
        }
        saved.map(drop)
    }

    /// Drops the pending notices, for an agent that already knows about the last rewind or undo.
    pub(crate) fn forget_notices(&self) -> Result<()> {
        self.write(|rows| rows.take_notices(self.id, self.subagent.as_deref()).map(drop))
    }

    /// Runs a write transaction, unless the work was cancelled. So nothing is recorded for a program that a rewind has
    /// ended meanwhile.
    pub fn write<T>(&self, change: impl FnOnce(Rows) -> Result<T>) -> Result<T> {
        self.sandbox.write(|rows| self.sandbox.engine.reporter.check_cancelled().and_then(|()| change(rows)))
    }
}

pub(crate) fn denial(notice: &str) -> String {
    format!(
        "belay did not run this call. {notice} Look at the current state before you go on, and do not repeat what was \
         undone unless the user asks for it."
    )
}

/// Drops the notices for the acting agent inside `sandbox`, which has learned of the last rewind from the answer to a
/// pending call.
pub fn mark_told(sandbox: &Sandbox) -> Result<()> {
    sandbox.write(|rows| rows.drop_notices_inside(&sandbox.engine.host.actor))
}
