//! Records a conversation's commands. A hook process handles only one event, so all state is kept in the catalog.

use std::collections::HashMap;

use belay_base::error::Result;
use belay_base::masking::{mask, mask_printed};
use belay_base::processes;
use belay_base::risk::{Risk, Targets};
use belay_store::Time;
use belay_tracing::mark_failed;
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension};
use serde_json::json;
use tracing::field::Empty;

use super::event::SILENT_CALL;
use super::{Agent, Outcome, excerpt, head, notice};
use crate::folder::Recheck;
use crate::log::{
    Event, LogKind, {self},
};
use crate::output::{
    Excerpt, {self},
};
use crate::sandbox::{Sandbox, SandboxId};
use crate::step::{Beginning, Step};
use crate::timeline::{Command, Ending, StepState};

const MAX_LINE: usize = 64 << 10;
/// How many bytes from the end of a call's output are kept in the call's own row, for lists of steps.
const LISTED_OUTPUT: usize = 2 << 10;

/// An SQL query for session `?1` and the sessions of the same conversation in other sandboxes. A session without a key
/// matches only itself.
pub(super) const CONVERSATION: &str = "SELECT other.id FROM sessions own JOIN sessions other USING (key, actor)
    WHERE own.id = ?1 AND (other.id = own.id OR (own.key != '' AND NOT own.is_inside AND NOT other.is_inside))";

pub(crate) type SessionId = i64;

#[derive(Clone)]
pub(crate) struct Session {
    pub(super) sandbox: Sandbox,
    pub(super) id: SessionId,
    pub(super) is_inside: bool,
    /// A process id. The session's commands count as running for as long as this process runs.
    waiter: u32,
    /// The subagent that acts, or `None` for the agent itself.
    pub(super) subagent: Option<String>,
}

pub(crate) struct Call<'a> {
    /// The key that matches the end of the call with its beginning.
    pub(crate) key: &'a str,
    pub(crate) line: &'a str,
    pub(crate) judged: &'a (Risk, Targets),
}

impl Session {
    pub(super) fn on_host(sandbox: Sandbox, id: SessionId, waiter: u32) -> Self {
        Self { sandbox, id, is_inside: false, waiter, subagent: None }
    }

    /// Finds or creates a session inside a machine. The caller is a helper, whose parent is the machine's supervisor.
    pub(crate) fn inside(sandbox: &Sandbox, key: &str) -> Result<Self> {
        let id = sandbox.engine.store.write(|db| {
            let values = (sandbox.id, &sandbox.engine.host.actor, key);
            let sql = "SELECT id FROM sessions WHERE sandbox = ? AND actor = ? AND key = ? AND is_inside";
            let insert =
                "INSERT INTO sessions (sandbox, actor, key, is_inside) VALUES (?, ?, ?, 1) RETURNING id";
            let known = db.query_row(sql, values, |row| row.get(0)).optional()?;
            Ok(known.map_or_else(|| db.query_row(insert, values, |row| row.get(0)), Ok)?)
        })?;
        Ok(Self {
            sandbox: sandbox.clone(),
            id,
            is_inside: true,
            subagent: None,
            waiter: std::os::unix::process::parent_id(),
        })
    }

    /// This session, followed by the sessions of the same conversation in other sandboxes.
    pub(super) fn with_siblings(&self) -> Result<Vec<Self>> {
        let (engine, sql) = (
            &self.sandbox.engine,
            format!(
                "SELECT id, sandbox FROM sessions WHERE id IN ({CONVERSATION}) AND id != ?1 AND sandbox IS NOT NULL"
            ),
        );
        let others: Vec<(SessionId, SandboxId)> = engine.store.read(|db| {
            Ok(db
                .prepare_cached(&sql)?
                .query_map([self.id], |row| row.try_into())?
                .collect::<Result<_, _>>()?)
        })?;
        let sibling =
            |(id, sandbox)| Some(Self { id, sandbox: engine.sandbox_by_id(sandbox).ok()?, ..self.clone() });
        Ok(std::iter::once(self.clone()).chain(others.into_iter().filter_map(sibling)).collect())
    }

    /// Creates the span for a command, as a child of the current run's span.
    pub(crate) fn span(&self, name: &str, line: &str) -> Result<tracing::Span> {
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
    pub(crate) fn save(sandbox: &Sandbox, recheck: Recheck) -> Result<u64> {
        let known = sandbox.checkpoint_at(sandbox.head_number()?)?;
        Ok(Step::save_with(sandbox, &known, recheck, Sandbox::save_as_it_is)?.id.number())
    }

    /// Records a call that starts from checkpoint `before`. If the call must be denied, returns the denial instead.
    pub(crate) fn begin(
        &self,
        call: &Call,
        before: Option<u64>,
        span: &tracing::Span,
    ) -> Result<Option<String>> {
        let line = head(call.line, MAX_LINE);
        let beginning = Beginning {
            waiter: self.waiter,
            session: Some(self.id),
            is_on_host: !self.is_inside,
            checkpoint: before.is_some(),
            ..Beginning::new(&self.sandbox, "", &line, call.judged)
        };
        let start = self.sandbox.observe_start(&beginning);
        self.write(|db| {
            if let Some(denial) = self.take_denial(db, call.line)? {
                mark_failed(span, "denied after a rewind");
                return Ok(Some(denial));
            }
            let sql = "SELECT 1 FROM calls JOIN commands ON id = command
                       WHERE calls.session = ? AND output IS NULL AND key = ? AND before = ? AND ended_at IS NULL";
            // The call is recorded already: two hooks were called for the same event.
            if db.prepare(sql)?.exists((self.id, call.key, before))? {
                return Ok(None);
            }
            let command = self.sandbox.begin_command(db, (&beginning, &start), before, span)?;
            db.execute("INSERT INTO calls (command, session, key) VALUES (?, ?, ?)", (command, self.id, call.key))?;
            self.reopen_run(db).map(|()| None)
        })
    }

    /// The newest call with this key whose end has not been reported.
    pub(crate) fn awaited(&self, key: &str) -> Result<Option<Command>> {
        self.sandbox.engine.store.read(|db| {
            let sql = "SELECT max(command) FROM calls WHERE session = ? AND key = ? AND output IS NULL";
            let id: Option<u64> = db.query_row(sql, (self.id, key), |row| row.get(0))?;
            id.map(|id| self.sandbox.command(db, id)).transpose()
        })
    }

    /// Takes a checkpoint with `save`, and records the end of a call. The end is recorded even if `save` fails.
    pub(crate) fn end(
        &self,
        command: &Command,
        outcome: &Outcome,
        save: impl FnOnce() -> Result<u64>,
    ) -> Result<()> {
        let span = tracing::info_span!("result", belay.prolongs = true, belay.sandbox = %self.sandbox.name, process.exit.code = outcome.exit_code);
        command.trace().into_iter().for_each(|parent| parent.adopt(&span));
        if let Some(code) = outcome.exit_code.filter(|&code| code != 0) {
            mark_failed(&span, format_args!("exit code {code}"));
        }
        let (ended, saved) = (Timestamp::now(), span.in_scope(save));
        let whole = mask_printed(&command.line, Excerpt::of(&outcome.output).into_text());
        let output = &whole[whole.ceil_char_boundary(whole.len().saturating_sub(LISTED_OUTPUT))..];
        let packed = (output.len() < whole.len()).then(|| output::pack(&whole)).transpose()?;
        let is_background = outcome.state == StepState::Background;
        let may_go_on =
            command.saved && !self.is_inside && (is_background || command.footprint.starts_background);
        let left = if may_go_on { self.sandbox.left_running(command) } else { Vec::new() };
        let ending = match (is_background && command.saved) || !left.is_empty() {
            true => Ending::in_background(command, left),
            false => self.sandbox.observe_end(command, outcome.state, ended, saved.as_ref().ok().copied()),
        };
        self.write(|db| {
            match db.execute(
                "UPDATE calls SET output = ? WHERE command = ? AND output IS NULL",
                (output, command.id),
            )? {
                0 => Ok(()),
                _ => {
                    packed.map_or(Ok(()), |packed| {
                        output::keep(db, command.id, &packed, self.sandbox.engine.store.limits())
                    })?;
                    self.sandbox.end_command(db, command.id, &ending.with_exit_code(outcome.exit_code))
                }
            }
        })?;
        saved.map(drop)
    }

    /// Records that the agent's hooks work.
    pub(super) fn record_hooks_working(&self) -> Result<()> {
        self.write(|db| {
            Ok(db
                .execute("UPDATE sessions SET bound_at = ? WHERE id = ?", (Time::now(), self.id))
                .map(drop)?)
        })
    }

    /// Ends the open calls of skill commands at checkpoint `number`. The agent reports no end for these calls, but they
    /// are over before its next tool call.
    pub(super) fn close_silent_calls(&self, number: u64) -> Result<()> {
        let sql = "SELECT command FROM calls JOIN commands ON id = command
                   WHERE calls.session = ? AND output IS NULL AND ended_at IS NULL AND key GLOB ? || '*'";
        let calls: Vec<Command> = self.sandbox.engine.store.read(|db| {
            let ids =
                Vec::from_iter(db.prepare_cached(sql)?.query_map((self.id, SILENT_CALL), |row| row.get(0))?);
            ids.into_iter().map(|id| self.sandbox.command(db, id?)).collect()
        })?;
        let ending = |call| self.sandbox.observe_end(call, StepState::Ended, Timestamp::now(), Some(number));
        calls.iter().try_for_each(|call| self.sandbox.end_if_open(call, &ending(call)))
    }

    /// Records that a call was denied.
    pub(super) fn deny(&self, line: &str, reason: &str) -> Result<()> {
        self.write(|db| self.log_denial(db, line, reason))
    }

    /// Handles a call that is not recorded as a step. Returns the denial if the call must be denied.
    pub(super) fn pass(&self, line: &str) -> Result<Option<String>> {
        self.write(|db| self.take_denial(db, line))
    }

    fn take_denial(&self, db: &Connection, line: &str) -> Result<Option<String>> {
        let denial = notice::take(db, self.id, self.subagent.as_deref())?.map(|text| notice::denial(&text));
        denial.iter().try_for_each(|denial| self.log_denial(db, line, denial)).map(|()| denial)
    }

    fn log_denial(&self, db: &Connection, line: &str, reason: &str) -> Result<()> {
        let event = Event::new(LogKind::Denied, &self.sandbox.engine.host.actor, json!({"reason": reason}));
        log::append(db, self.sandbox.id, Event { command: Some(&mask(&head(line, MAX_LINE))), ..event })
    }

    /// Ends the open calls as `state` when the agent stops or is interrupted, so that later edits do not count as their
    /// changes.
    ///
    /// A call stays open if its processes are known to be still running.
    pub(super) fn close_calls(&self, state: StepState, save: impl FnOnce() -> Result<u64>) -> Result<()> {
        let is_open =
            |call: &Command| call.session == Some(self.id) && call.footprint.unattended_from.is_none();
        if !self.sandbox.open_commands()?.iter().any(is_open) {
            return Ok(());
        }
        let (ended, saved) = (Timestamp::now(), save());
        let host = &self.sandbox.engine.host;
        for mut call in self.sandbox.open_commands()?.into_iter().filter(is_open) {
            // Codex leaves a slow command running when it moves on or is interrupted, and does not report this.
            if call.running && call.saved && !self.is_inside && host.actor == Agent::Codex.name() {
                call.processes = processes::started_since(call.started_at, call.waiter, &[], &host.program);
                call.state = if call.processes.is_empty() { call.state } else { StepState::Background };
            }
            let ending = match (call.state, &saved) {
                (StepState::Background, Ok(number)) if !call.processes.is_empty() => {
                    Ending::unattended(&call, *number)
                }
                (StepState::Running, _) => {
                    self.sandbox.observe_end(&call, state, ended, saved.as_ref().ok().copied())
                }
                _ => self.sandbox.observe_end(&call, StepState::Unknown, ended, saved.as_ref().ok().copied()),
            };
            self.sandbox.end_if_open(&call, &ending)?;
        }
        saved.map(drop)
    }

    /// Drops the pending notices, for an agent that already knows about the last rewind or undo.
    pub(super) fn forget_notices(&self) -> Result<()> {
        self.write(|db| notice::take(db, self.id, self.subagent.as_deref()).map(drop))
    }

    /// Runs a write transaction, unless the work was cancelled. So nothing is recorded for a program that a rewind has
    /// ended meanwhile.
    pub(super) fn write<T>(&self, change: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        self.sandbox
            .engine
            .store
            .write(|db| self.sandbox.engine.reporter.check_cancelled().and_then(|()| change(db)))
    }
}

impl Sandbox {
    /// Maps each of this sandbox's sessions to the id that its agent uses for it.
    pub(crate) fn session_keys(&self) -> Result<HashMap<SessionId, String>> {
        self.engine.store.read(|db| {
            let mut query = db.prepare_cached("SELECT id, key FROM sessions WHERE sandbox = ?")?;
            Ok(query.query_map([self.id], |row| row.try_into())?.collect::<Result<_, _>>()?)
        })
    }
}
