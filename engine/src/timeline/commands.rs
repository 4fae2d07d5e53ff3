use belay_tracing::TraceContext;
use jiff::Timestamp;
use rusqlite::{Connection, Row, params};
use rustix::process::{Pid, test_kill_process};
use serde::Serialize;
use serde_json::json;

use crate::agents::SessionId;
use crate::engine::Engine;
use crate::error::Result;
use crate::log::{self, Event, LogKind};
use crate::risk::{Effect, Reach, Risk, mask};
use crate::sandbox::{Sandbox, SandboxId, removed};
use crate::step::Beginning;
use crate::store::{Json, Time};

/// Something that ran in a sandbox, with the checkpoints around it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Command {
    pub id: u64,
    pub actor: String,
    /// Quoted as for a shell, with credentials masked.
    pub line: String,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    /// `None` if it runs, was detached, or was lost sight of.
    pub exit_code: Option<i32>,
    pub running: bool,
    /// The number of head when it started.
    pub before: u64,
    /// Whether `before` was saved for it. If not, its changes are mixed with others.
    pub saved: bool,
    pub after: Option<u64>,
    pub trace_id: Option<String>,
    pub span_id: Option<String>,
    /// By its text, it deletes or overwrites something.
    pub destructive: bool,
    /// By its text, it acts on something that the sandbox does not save.
    pub irreversible: bool,
    /// The number of the agent's run that it belongs to.
    pub run: Option<u64>,
    /// Its agent never reported its end. Mostly that means it was refused or interrupted.
    pub unanswered: bool,
    #[serde(skip)]
    pub(crate) session: Option<SessionId>,
    /// The trace that its run's agent was started in.
    #[serde(skip)]
    pub(crate) outer_trace_id: Option<String>,
    #[serde(skip)]
    effect: Effect,
}

impl Command {
    pub(crate) fn is_read_only(&self) -> bool {
        self.effect == Effect::ReadOnly
    }

    /// A command hands its trace to what it starts.
    pub(crate) fn is_part_of(&self, whole: &Self) -> bool {
        whole.session.is_none()
            && whole.trace_id.is_some()
            && (self.trace_id == whole.trace_id || self.outer_trace_id == whole.trace_id)
            && whole.ended_at.map_or(whole.running, |end| self.started_at < end)
    }

    pub(crate) fn trace(&self) -> Option<TraceContext> {
        TraceContext::with_ids(self.trace_id.as_ref()?, self.span_id.as_ref()?)
    }
}

impl Engine {
    /// Those that have not ended.
    pub(crate) fn commands_awaited_by(&self, waiter: u32) -> Result<Vec<(Sandbox, Command)>> {
        let rows: Vec<(SandboxId, u64)> = self.store.read(|db| {
            let mut query = db.prepare_cached(
                "SELECT sandbox, id FROM commands WHERE waiter_pid = ? AND ended_at IS NULL AND session IS NULL",
            )?;
            Ok(query.query_map([waiter], |row| row.try_into())?.collect::<Result<_, _>>()?)
        })?;
        let find = |(sandbox, id)| {
            let sandbox = self.sandbox_by_id(sandbox)?;
            self.store.read(|db| sandbox.command(db, id)).map(|command| (sandbox, command))
        };
        rows.into_iter().map(find).collect()
    }
}

impl Sandbox {
    /// `before` is the checkpoint that was taken for it, if one was.
    pub(crate) fn begin_command(
        &self,
        db: &Connection,
        beginning: &Beginning,
        before: Option<u64>,
        span: &tracing::Span,
    ) -> Result<u64> {
        let trace = TraceContext::of(span);
        db.execute(
            "INSERT INTO commands (sandbox, actor, line, started_at, before, is_saved, trace_id, span_id, waiter_pid, risk, session, run)
             VALUES (?1, ?2, ?3, ?4, coalesce(?5, (SELECT head FROM sandboxes WHERE id = ?1)), ?5 IS NOT NULL, ?6, ?7, ?8, ?9,
                     ?10, (SELECT run FROM sessions WHERE id = ?10))",
            params![
                self.id,
                self.engine.host.actor,
                mask(beginning.line),
                Time::now(),
                before,
                trace.as_ref().map(TraceContext::trace_id),
                trace.as_ref().map(TraceContext::span_id),
                beginning.waiter,
                Json(beginning.risk),
                beginning.session,
            ],
        )?;
        let id = db.last_insert_rowid() as u64;
        self.log_command(db, LogKind::Start, id).map(|()| id)
    }

    pub(crate) fn end_command(
        &self,
        db: &Connection,
        id: u64,
        ended: Timestamp,
        exit_code: Option<i32>,
        after: Option<u64>,
    ) -> Result<()> {
        let sql = "UPDATE commands SET ended_at = ?, exit_code = ?, after = ? WHERE id = ?";
        match db.execute(sql, (Time(ended), exit_code, after, id))? {
            // The command has removed its own sandbox.
            0 => Ok(()),
            _ => self.log_command(db, LogKind::Command, id),
        }
    }

    pub(crate) fn command(&self, db: &Connection, id: u64) -> Result<Command> {
        self.query_commands(db, "id = ?2", id)?.pop().ok_or_else(removed)
    }

    /// Oldest first.
    pub(crate) fn commands_of_run(&self, db: &Connection, run: u64) -> Result<Vec<Command>> {
        self.query_commands(db, "run = ?2 ORDER BY id", run)
    }

    /// Those that may have ended at checkpoint `since` or later, oldest first.
    pub(super) fn select_commands(&self, db: &Connection, since: u64) -> Result<Vec<Command>> {
        self.query_commands(db, "(coalesce(after, before) >= ?2 OR ended_at IS NULL) ORDER BY id", since)
    }

    fn log_command(&self, db: &Connection, kind: LogKind, id: u64) -> Result<()> {
        let command = self.command(db, id)?;
        let details = json!({
            "after": command.after.map(|number| self.name.checkpoint(number)),
            "saved": command.saved,
            "destructive": command.destructive,
            "irreversible": command.irreversible,
            "run": command.run.map(|number| self.name.run(number)),
        });
        let event = Event {
            checkpoint: Some(command.before),
            command: Some(&command.line),
            exit_code: command.exit_code,
            trace_id: command.trace_id,
            ..Event::new(kind, &command.actor, details)
        };
        log::append(db, self.id, event)
    }

    fn query_commands(&self, db: &Connection, condition: &str, value: u64) -> Result<Vec<Command>> {
        let mut query = db.prepare_cached(&format!(
            "SELECT id, actor, line, started_at, ended_at, exit_code, before, is_saved, after, trace_id, span_id, waiter_pid, risk, session, run,
                    session IS NOT NULL AND (SELECT output IS NULL FROM calls WHERE command = id),
                    (SELECT outer_trace_id FROM runs WHERE (runs.sandbox, number) = (commands.sandbox, commands.run))
             FROM commands WHERE sandbox = ?1 AND {condition}"
        ))?;
        let saved = if self.folder().is_some() { Reach::Files } else { Reach::System };
        let read = |row: &Row| {
            let ended_at = row.get::<_, Option<Time>>(4)?.map(|time| time.0);
            let (waiter, Json(Risk { effect, reach })) = (Pid::from_raw(row.get(11)?), row.get(12)?);
            let running = ended_at.is_none() && waiter.is_some_and(|pid| test_kill_process(pid).is_ok());
            Ok(Command {
                id: row.get(0)?,
                actor: row.get(1)?,
                line: row.get(2)?,
                started_at: row.get::<_, Time>(3)?.0,
                ended_at,
                exit_code: row.get(5)?,
                running,
                before: row.get(6)?,
                saved: row.get(7)?,
                after: row.get(8)?,
                trace_id: row.get(9)?,
                span_id: row.get(10)?,
                destructive: effect == Effect::Destructive,
                irreversible: reach > saved,
                session: row.get(13)?,
                run: row.get(14)?,
                unanswered: !running && row.get(15)?,
                outer_trace_id: row.get(16)?,
                effect,
            })
        };
        Ok(query.query_map((self.id, value), read)?.collect::<Result<_, _>>()?)
    }
}
