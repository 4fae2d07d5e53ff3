//! Runs: an agent's work on one prompt, up to its last message.

use std::process::Stdio;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::masking::mask;
use belay_base::names::SandboxName;
use belay_store::{Json, Time};
use belay_tracing::TraceContext;
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::Serialize;
use serde_json::json;

use super::session::CONVERSATION;
use super::{HookEvent, Session, SessionId, excerpt, head};
use crate::engine::Engine;
use crate::helper::Job;
use crate::log::{
    Event, LogKind, {self},
};
use crate::review::Decision;
use crate::sandbox::Sandbox;
use crate::timeline::Command;

const MAX_TEXT: usize = 16 << 10;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Run {
    /// The run's id, such as `web-run-2`.
    pub id: String,
    pub sandbox: SandboxName,
    pub number: u64,
    pub actor: String,
    /// The prompt, with credentials masked and cut at 16 KiB. `last_message` is masked and cut in the same way.
    pub prompt: String,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub last_message: Option<String>,
    pub trace_id: Option<String>,
    pub span_id: Option<String>,
    pub decision: Option<Decision>,
    pub decided_at: Option<Timestamp>,
    pub decided_by: Option<String>,
    pub decision_note: Option<String>,
    /// How many of the run's steps were removed along with their checkpoints.
    pub missing_steps: u64,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RunStep {
    #[serde(flatten)]
    pub command: Command,
    /// The end of the step's output, with credentials masked. `None` if the agent never reported the step's end.
    pub output: Option<String>,
    /// The agent's own id for the tool call.
    #[serde(skip)]
    pub(crate) call: String,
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
    /// This sandbox's runs, oldest first.
    pub fn runs(&self) -> Result<Vec<Run>> {
        self.engine.store.read(|db| self.select_runs(db))
    }

    /// The steps of `run`, oldest first.
    pub fn steps(&self, run: &Run) -> Result<Vec<RunStep>> {
        self.engine.store.read(|db| {
            let mut query = db.prepare("SELECT output, key FROM calls WHERE command = ?")?;
            let step = |command: Command| {
                let (output, call) = query.query_row([command.id], |row| row.try_into())?;
                Ok(RunStep { command, output, call })
            };
            self.commands_of_run(db, run.number)?.into_iter().map(step).collect()
        })
    }

    pub(crate) fn select_runs(&self, db: &Connection) -> Result<Vec<Run>> {
        let mut query = db.prepare_cached(
            "SELECT number, actor, prompt, started_at, ended_at, last_message, trace_id, span_id, decision, decided_at, decided_by,
             decision_note, missing_steps
             FROM runs WHERE sandbox = ? ORDER BY number",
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
                span_id: row.get(7)?,
                decision: row.get::<_, Option<Json<_>>>(8)?.map(|Json(decision)| decision),
                decided_at: row.get::<_, Option<Time>>(9)?.map(|time| time.0),
                decided_by: row.get(10)?,
                decision_note: row.get(11)?,
                missing_steps: row.get(12)?,
            })
        };
        Ok(query.query_map([self.id], read)?.collect::<Result<_, _>>()?)
    }
}

/// An SQL condition that selects the current run of session `?1`.
const CURRENT: &str = "(sandbox, number) = (SELECT sandbox, run FROM sessions WHERE id = ?1)";

impl Session {
    pub(super) fn begin_run(&self, prompt: &str, event: &HookEvent) -> Result<()> {
        let (sandbox, actor, prompt) = (&self.sandbox, &self.sandbox.engine.host.actor, kept(prompt));
        let mut closed = None;
        self.write(|db| {
            let sql = format!(
                "SELECT 1 FROM runs WHERE {CURRENT} AND prompt = ?2 AND ended_at IS NULL
                 AND NOT EXISTS (SELECT 1 FROM commands WHERE sandbox = runs.sandbox AND run = number)"
            );
            // The run exists already: two hooks were called for the same prompt.
            if db.prepare(&sql)?.exists((self.id, &prompt))? {
                return Ok(());
            }
            closed = self.close_run(db)?;
            let sql = "SELECT coalesce(max(number), 0) + 1 FROM runs WHERE sandbox = ?";
            let number: u64 = db.query_row(sql, [sandbox.id], |row| row.get(0))?;
            let span = tracing::info_span!(
                "run",
                otel.name = format!("invoke_agent {actor}"),
                belay.sandbox = %sandbox.name,
                belay.run = sandbox.name.run(number),
                belay.prompt = excerpt(&prompt),
                belay.provisional = true,
                gen_ai.operation.name = "invoke_agent",
                gen_ai.agent.name = actor,
                gen_ai.conversation.id = event.session,
            );
            let outer = sandbox.engine.host.trace_parent.as_ref();
            outer.map_or(Ok(()), |outer| super::trace::place_run(db, outer, &span))?;
            let (trace_id, span_id) = TraceContext::of(&span).map(|trace| (trace.trace_id(), trace.span_id())).unzip();
            // Ignore a transcript path from inside a machine, since a guest must not make the host read a file.
            let transcript = event.transcript.as_ref().filter(|_| !self.is_inside);
            db.execute(
                "INSERT INTO runs (sandbox, number, session, actor, prompt, started_at, trace_id, span_id, outer_trace_id, transcript)
                 VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                params![sandbox.id, number, self.id, actor, prompt, Time::now(), trace_id, span_id, outer.map(TraceContext::trace_id), transcript],
            )?;
            db.execute("UPDATE sessions SET run = ? WHERE id = ?", (number, self.id))?;
            let event = Event::new(LogKind::Prompt, actor, json!({"run": sandbox.name.run(number), "text": prompt}));
            log::append(db, sandbox.id, Event { trace_id, ..event })
        })?;
        self.wind_up(closed);
        Ok(())
    }

    /// Continues a run in this sandbox, when the conversation has moved here from another sandbox during the run.
    pub(super) fn take_over_run(&self, event: &HookEvent) -> Result<()> {
        let sql = format!(
            "SELECT prompt, session FROM runs WHERE session IN ({CONVERSATION}) AND ended_at IS NULL
             ORDER BY session = ?1 DESC, started_at DESC"
        );
        let open: Option<(String, SessionId)> = self
            .sandbox
            .engine
            .store
            .read(|db| Ok(db.query_row(&sql, [self.id], |row| row.try_into()).optional()?))?;
        open.filter(|(_, session)| *session != self.id)
            .map_or(Ok(()), |(prompt, _)| self.begin_run(&prompt, event))
    }

    pub(super) fn has_open_run(&self) -> Result<bool> {
        let sql = format!("SELECT 1 FROM runs WHERE {CURRENT} AND ended_at IS NULL");
        self.sandbox.engine.store.read(|db| Ok(db.prepare(&sql)?.exists([self.id])?))
    }

    pub(super) fn end_run(&self, message: Option<&str>) -> Result<()> {
        let (sandbox, message) = (&self.sandbox, message.map(kept));
        let ended = self.write(|db| {
            let sql = format!(
                "UPDATE runs SET ended_at = ?2, last_message = coalesce(?3, last_message), review = NULL
                 WHERE {CURRENT} AND (ended_at IS NULL OR ?3 IS NOT NULL AND last_message IS NOT ?3) {}",
                Ended::RETURNING
            );
            let ended = db.query_row(&sql, (self.id, Time::now(), &message), Ended::read).optional()?;
            if let Some(Ended { number, trace }) = &ended {
                let details = json!({"run": sandbox.name.run(*number), "text": message});
                let event = Event::new(LogKind::Message, &sandbox.engine.host.actor, details);
                log::append(
                    db,
                    sandbox.id,
                    Event { trace_id: trace.as_ref().map(TraceContext::trace_id), ..event },
                )?;
            }
            Ok(ended)
        })?;
        self.wind_up(ended);
        Ok(())
    }

    /// Closes the current run without a last message, as when the agent has exited or was interrupted.
    pub(super) fn leave(&self) -> Result<()> {
        self.write(|db| self.close_run(db)).map(|closed| self.wind_up(closed))
    }

    /// Ends the run's span, and starts a helper to review the run. If the helper fails, the run is reviewed when its
    /// findings are asked for.
    fn wind_up(&self, ended: Option<Ended>) {
        let Some(Ended { number, trace }) = ended else { return };
        let stop = || tracing::info_span!("stop", belay.prolongs = true, belay.sandbox = %self.sandbox.name);
        trace.into_iter().for_each(|run| run.adopt(&stop()));
        let _ = self.sandbox.engine.spawn_helper(&Job::Review(self.sandbox.id, number), Stdio::null());
    }

    /// Marks the current run as open again. An agent that is sent back to work, or is rewound, has not finished.
    pub(super) fn reopen_run(&self, db: &Connection) -> Result<()> {
        Ok(db
            .execute(
                &format!(
                    "UPDATE runs SET ended_at = NULL, review = NULL WHERE {CURRENT} AND ended_at IS NOT NULL"
                ),
                [self.id],
            )
            .map(drop)?)
    }

    pub(super) fn run_trace(&self) -> Result<Option<TraceContext>> {
        let sql = format!("SELECT trace_id, span_id FROM runs WHERE {CURRENT}");
        self.sandbox.engine.store.read(|db| {
            Ok(db.query_row(&sql, [self.id], |row| super::trace::read(row, 0)).optional()?.flatten())
        })
    }

    fn close_run(&self, db: &Connection) -> Result<Option<Ended>> {
        let sql = format!(
            "UPDATE runs SET ended_at = ?2 WHERE {CURRENT} AND ended_at IS NULL {}",
            Ended::RETURNING
        );
        Ok(db.query_row(&sql, (self.id, Time::now()), Ended::read).optional()?)
    }
}

struct Ended {
    number: u64,
    trace: Option<TraceContext>,
}

impl Ended {
    const RETURNING: &str = "RETURNING number, trace_id, span_id";

    fn read(row: &Row) -> rusqlite::Result<Self> {
        Ok(Self { number: row.get(0)?, trace: super::trace::read(row, 1)? })
    }
}

/// Masks and shortens a prompt or message. Masking comes before the final cut, since a credential that is cut may not
/// be recognised.
fn kept(text: &str) -> String {
    head(&mask(&head(text.trim(), 2 * MAX_TEXT)), MAX_TEXT)
}
