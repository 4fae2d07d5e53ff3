//! Steps: how they are recorded in the catalog, and read back.
use belay_base::error::Result;
use belay_base::masking::mask;
use belay_base::processes::Process;
use belay_base::risk::{Effect, Reach, Risk};
use belay_store::{Json, Time};
use belay_tracing::TraceContext;
use jiff::Timestamp;
use rusqlite::{Connection, Row, params};
use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Ending, Footprint, Start};
use crate::agents::SessionId;
use crate::engine::Engine;
use crate::folder::Outside;
use crate::log::{
    Event, LogKind, {self},
};
use crate::sandbox::{Sandbox, SandboxId, removed};
use crate::step::Beginning;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum StepState {
    Running,
    /// The step's caller has moved on, and the step may still be running.
    Background,
    Ended,
    Interrupted,
    /// The step's end was never reported. It may not have run at all.
    Unknown,
}

/// A step: something that ran in a sandbox, with the checkpoints around it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Command {
    pub id: u64,
    /// The step's number, which is never reused in its sandbox.
    pub step: u64,
    pub state: StepState,
    pub actor: String,
    /// The command line, quoted as for a shell, with credentials masked.
    pub line: String,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    /// `None` if the step is still running, was detached, or its end was not observed.
    pub exit_code: Option<i32>,
    pub running: bool,
    /// The number of the checkpoint that was head when the step started.
    pub before: u64,
    /// Whether `before` was saved for this step. If not, the step's changes are mixed with other changes.
    pub saved: bool,
    pub after: Option<u64>,
    pub trace_id: Option<String>,
    pub span_id: Option<String>,
    /// Whether the command line looks as if it deletes or overwrites something.
    pub destructive: bool,
    /// Whether the command line looks as if it acts on something that the sandbox does not save.
    pub irreversible: bool,
    /// The number of the agent's run that the step belongs to.
    pub run: Option<u64>,
    /// Whether the agent never reported the step's end. Usually that means the call was refused or interrupted.
    pub unanswered: bool,
    #[serde(skip)]
    pub(crate) session: Option<SessionId>,
    /// The trace in which the step's agent was started.
    #[serde(skip)]
    pub(crate) outer_trace_id: Option<String>,
    #[serde(skip)]
    effect: Effect,
    #[serde(skip)]
    pub(crate) footprint: Footprint,
    /// The paths outside the folder that the step names, with their snapshots before and after the step.
    #[serde(skip)]
    pub(crate) outside: Option<Outside>,
    #[serde(skip)]
    pub(crate) waiter: u32,
    /// The processes that the step left running. The step ends when the last of them does.
    #[serde(skip)]
    pub(crate) processes: Vec<Process>,
}

impl Command {
    pub(crate) fn ran_in_background(&self) -> bool {
        self.footprint.is_background
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.effect == Effect::ReadOnly
    }

    /// Whether the command `whole` started this step. A command passes its trace on to the programs that it starts.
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
    /// The running commands that process `waiter` is waiting for, each with its sandbox.
    pub(crate) fn commands_awaited_by(&self, waiter: u32) -> Result<Vec<(Sandbox, Command)>> {
        let rows: Vec<(SandboxId, u64)> = self.store.read(|db| {
            let mut query = db.prepare_cached(
                r#"SELECT sandbox, id FROM commands
                   WHERE waiter_pid = ? AND ended_at IS NULL AND session IS NULL AND state = '"running"'"#,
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
    /// Records the start of a step, and returns its id. `before` is the checkpoint taken for the step, if there is one.
    pub(crate) fn begin_command(
        &self,
        db: &Connection,
        (beginning, start): (&Beginning, &Start),
        before: Option<u64>,
        span: &tracing::Span,
    ) -> Result<u64> {
        let trace = TraceContext::of(span);
        db.prepare_cached("UPDATE sandboxes SET last_step = last_step + 1 WHERE id = ?")?
            .execute([self.id])?;
        db.execute(
            "INSERT INTO commands (sandbox, actor, line, started_at, before, is_saved, trace_id, span_id, waiter_pid, risk, session, run,
                                   step, state, footprint, outside)
             VALUES (?1, ?2, ?3, ?4, coalesce(?5, (SELECT head FROM sandboxes WHERE id = ?1)), ?5 IS NOT NULL, ?6, ?7, ?8, ?9,
                     ?10, (SELECT run FROM sessions WHERE id = ?10), (SELECT last_step FROM sandboxes WHERE id = ?1), ?11, ?12, ?13)",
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
                Json(StepState::Running),
                Json(&start.footprint),
                start.outside.as_ref().map(Json),
            ],
        )?;
        let id = db.last_insert_rowid() as u64;
        self.log_command(db, LogKind::Start, id).map(|()| id)
    }

    /// Records the end of a step. A step that continues in the background stays open.
    pub(crate) fn end_command(&self, db: &Connection, id: u64, ending: &Ending) -> Result<()> {
        let Ending { ended, state, exit_code, after, footprint, outside, processes, .. } = ending;
        let sql = "UPDATE commands SET ended_at = ?, state = ?, exit_code = ?, after = ?, footprint = ?, outside = ?, processes = ?
                   WHERE id = ?";
        let values = (
            ended.map(Time),
            Json(state),
            exit_code,
            after,
            Json(footprint),
            outside.as_ref().map(Json),
            Json(processes),
            id,
        );
        match db.prepare_cached(sql)?.execute(values)? {
            // The command has removed its own sandbox.
            0 => Ok(()),
            _ if ending.is_logged => self.log_command(db, LogKind::Command, id),
            _ => Ok(()),
        }
    }

    /// The steps whose end has not been recorded, oldest first.
    pub(crate) fn open_commands(&self) -> Result<Vec<Command>> {
        self.engine.store.read(|db| self.query_commands(db, "ended_at IS NULL AND id > ?2 ORDER BY id", 0))
    }

    pub(crate) fn command(&self, db: &Connection, id: u64) -> Result<Command> {
        self.query_commands(db, "id = ?2", id)?.pop().ok_or_else(removed)
    }

    /// The steps of a run, oldest first.
    pub(crate) fn commands_of_run(&self, db: &Connection, run: u64) -> Result<Vec<Command>> {
        self.query_commands(db, "run = ?2 ORDER BY id", run)
    }

    /// The steps that may have ended at checkpoint `since` or later, oldest first.
    pub(super) fn select_commands(&self, db: &Connection, since: u64) -> Result<Vec<Command>> {
        self.query_commands(db, "(coalesce(after, before) >= ?2 OR ended_at IS NULL) ORDER BY id", since)
    }

    fn log_command(&self, db: &Connection, kind: LogKind, id: u64) -> Result<()> {
        let command = self.command(db, id)?;
        let details = json!({
            "step": command.step,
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
                    (SELECT outer_trace_id FROM runs WHERE (runs.sandbox, number) = (commands.sandbox, commands.run)),
                    step, state, footprint, outside, processes
             FROM commands WHERE sandbox = ?1 AND {condition}"
        ))?;
        let saved = if self.folder().is_some() { Reach::Files } else { Reach::System };
        let read = |row: &Row| {
            let ended_at = row.get::<_, Option<Time>>(4)?.map(|time| time.0);
            let (waiter, Json(Risk { effect, reach })): (u32, _) = (row.get(11)?, row.get(12)?);
            let (Json(recorded), Json(processes)): (_, Json<Vec<Process>>) = (row.get(18)?, row.get(21)?);
            let is_awaited =
                || Pid::from_raw(waiter as i32).is_some_and(|pid| test_kill_process(pid).is_ok());
            let state = match recorded {
                _ if ended_at.is_some() => recorded,
                StepState::Background if processes.iter().any(|process| process.is_alive()) => recorded,
                StepState::Background if !processes.is_empty() => StepState::Ended,
                _ if is_awaited() => recorded,
                _ => StepState::Unknown,
            };
            let running = state == StepState::Running;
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
                step: row.get(17)?,
                state,
                footprint: row.get::<_, Json<_>>(19)?.0,
                outside: row.get::<_, Option<Json<_>>>(20)?.map(|Json(outside)| outside),
                waiter,
                processes,
            })
        };
        Ok(query.query_map((self.id, value), read)?.collect::<Result<_, _>>()?)
    }
}
