//! Runs: an agent's work on one prompt, up to its last message.

use belay_tracing::TraceContext;
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::Serialize;
use serde_json::json;

use super::{Session, head};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};
use crate::log::{self, Event, LogKind};
use crate::names::SandboxName;
use crate::risk::mask;
use crate::sandbox::Sandbox;
use crate::store::Time;
use crate::timeline::Command;

const MAX_TEXT: usize = 16 << 10;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Run {
    /// Such as `web-run-2`.
    pub id: String,
    pub sandbox: SandboxName,
    pub number: u64,
    pub actor: String,
    /// Like the last message, with credentials masked and cut at 16 KiB.
    pub prompt: String,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub last_message: Option<String>,
    pub trace_id: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RunStep {
    #[serde(flatten)]
    pub command: Command,
    /// The end of what it printed, with credentials masked. `None` if its end was never reported.
    pub output: Option<String>,
}

impl Engine {
    /// Finds a run by its id.
    pub fn run(&self, id: &str) -> Result<(Sandbox, Run)> {
        let unknown = || {
            Error::new(ErrorKind::UnknownRun, format!("there is no run {id:?}"))
                .with_hint("`belay run ls` lists them")
        };
        let sandbox = self.sandbox(id.rsplit_once("-run-").ok_or_else(unknown)?.0)?;
        let run = sandbox.runs()?.into_iter().find(|run| run.id == id).ok_or_else(unknown)?;
        Ok((sandbox, run))
    }
}

impl Sandbox {
    /// Oldest first.
    pub fn runs(&self) -> Result<Vec<Run>> {
        self.engine.store.read(|db| self.select_runs(db))
    }

    /// Oldest first.
    pub fn steps(&self, run: &Run) -> Result<Vec<RunStep>> {
        self.engine.store.read(|db| {
            let mut query = db.prepare("SELECT output FROM calls WHERE command = ?")?;
            let step = |command: Command| {
                Ok(RunStep { output: query.query_row([command.id], |row| row.get(0))?, command })
            };
            self.commands_of_run(db, run.number)?.into_iter().map(step).collect()
        })
    }

    pub(crate) fn select_runs(&self, db: &Connection) -> Result<Vec<Run>> {
        let mut query = db.prepare_cached(
            "SELECT number, actor, prompt, started_at, ended_at, last_message, trace_id FROM runs WHERE sandbox = ? ORDER BY number",
        )?;
        let read = |row: &Row| {
            Ok(Run {
                id: self.name.run(row.get(0)?),
                sandbox: self.name.clone(),
                number: row.get(0)?,
                actor: row.get(1)?,
                prompt: row.get(2)?,
                started_at: row.get::<_, Time>(3)?.0,
                ended_at: row.get::<_, Option<Time>>(4)?.map(|time| time.0),
                last_message: row.get(5)?,
                trace_id: row.get(6)?,
            })
        };
        Ok(query.query_map([self.id], read)?.collect::<Result<_, _>>()?)
    }
}

/// The session's current run, given the session as `?1`.
const CURRENT: &str = "(sandbox, number) = (SELECT sandbox, run FROM sessions WHERE id = ?1)";

impl Session {
    pub(super) fn begin_run(&self, prompt: &str, conversation: &str) -> Result<()> {
        let (sandbox, actor, prompt) = (&self.sandbox, &self.sandbox.engine.host.actor, kept(prompt));
        self.write(|db| {
            let sql = format!(
                "SELECT 1 FROM runs WHERE {CURRENT} AND prompt = ?2 AND ended_at IS NULL
                 AND NOT EXISTS (SELECT 1 FROM commands WHERE sandbox = runs.sandbox AND run = number)"
            );
            // Two hooks were called for it.
            if db.prepare(&sql)?.exists((self.id, &prompt))? {
                return Ok(());
            }
            self.close_run(db)?;
            let sql = "SELECT coalesce(max(number), 0) + 1 FROM runs WHERE sandbox = ?";
            let number: u64 = db.query_row(sql, [sandbox.id], |row| row.get(0))?;
            let trace = TraceContext::of(&sandbox.engine.continuing(tracing::info_span!(
                "run",
                otel.name = format!("invoke_agent {actor}"),
                belay.sandbox = %sandbox.name,
                belay.run = sandbox.name.run(number),
                gen_ai.operation.name = "invoke_agent",
                gen_ai.agent.name = actor,
                gen_ai.conversation.id = conversation,
            )));
            let (trace_id, span_id) = trace.map(|trace| (trace.trace_id(), trace.span_id())).unzip();
            db.execute(
                "INSERT INTO runs (sandbox, number, session, actor, prompt, started_at, trace_id, span_id) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                params![sandbox.id, number, self.id, actor, prompt, Time::now(), trace_id, span_id],
            )?;
            db.execute("UPDATE sessions SET run = ? WHERE id = ?", (number, self.id))?;
            let event = Event::new(LogKind::Prompt, actor, json!({"run": sandbox.name.run(number), "text": prompt}));
            log::append(db, sandbox.id, Event { trace_id, ..event })
        })
    }

    pub(super) fn end_run(&self, message: Option<&str>) -> Result<()> {
        let (sandbox, message) = (&self.sandbox, message.map(kept));
        self.write(|db| {
            self.stop_waiting(db)?;
            let sql = format!(
                "UPDATE runs SET ended_at = ?2, last_message = coalesce(?3, last_message)
                 WHERE {CURRENT} AND (ended_at IS NULL OR ?3 IS NOT NULL AND last_message IS NOT ?3) RETURNING number, trace_id"
            );
            let ended = db.query_row(&sql, (self.id, Time::now(), &message), |row| row.try_into()).optional()?;
            ended.map_or(Ok(()), |(number, trace_id)| {
                let details = json!({"run": sandbox.name.run(number), "text": message});
                log::append(db, sandbox.id, Event { trace_id, ..Event::new(LogKind::Message, &sandbox.engine.host.actor, details) })
            })
        })?;
        self.run_trace()?
            .into_iter()
            .for_each(|run| run.adopt(&tracing::info_span!("stop", belay.prolongs = true)));
        Ok(())
    }

    /// The agent has ended.
    pub(super) fn leave(&self) -> Result<()> {
        self.write(|db| self.close_run(db))
    }

    /// An agent that is sent back to work, or is rewound, has not had its last word.
    pub(super) fn reopen_run(&self, db: &Connection) -> Result<()> {
        Ok(db
            .execute(
                &format!("UPDATE runs SET ended_at = NULL WHERE {CURRENT} AND ended_at IS NOT NULL"),
                [self.id],
            )
            .map(drop)?)
    }

    pub(super) fn run_trace(&self) -> Result<Option<TraceContext>> {
        let sql = format!("SELECT trace_id, span_id FROM runs WHERE {CURRENT} AND trace_id IS NOT NULL");
        let ids: Option<(String, String)> = self
            .sandbox
            .engine
            .store
            .read(|db| Ok(db.query_row(&sql, [self.id], |row| row.try_into()).optional()?))?;
        Ok(ids.and_then(|(trace, span)| TraceContext::with_ids(&trace, &span)))
    }

    fn close_run(&self, db: &Connection) -> Result<()> {
        self.stop_waiting(db)?;
        let sql = format!("UPDATE runs SET ended_at = ?2 WHERE {CURRENT} AND ended_at IS NULL");
        Ok(db.execute(&sql, (self.id, Time::now())).map(drop)?)
    }
}

/// Masked before the last cut, which could hide the shape of a credential.
fn kept(text: &str) -> String {
    head(&mask(&head(text.trim(), 2 * MAX_TEXT)), MAX_TEXT)
}
