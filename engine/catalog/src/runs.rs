//! Runs. A run is an agent's work on one prompt, up to its last message.

use belay_base::error::Result;
use belay_base::ids::{RunNumber, SessionId};
use belay_base::masking::mask;
use belay_base::names::SandboxName;
use belay_base::path::TreePath;
use belay_store::{Json, Time};
use belay_tracing::TraceContext;
use jiff::Timestamp;
use rusqlite::Row;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::log::{Event, LogKind};
use crate::rows::Rows;
use crate::sessions::CONVERSATION;
use crate::sql;
use crate::steps::Step;

/// An SQL condition that selects the current run of session `?1`.
const CURRENT: &str = "(sandbox, number) = (SELECT sandbox, run FROM sessions WHERE id = ?1)";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Decision {
    Accepted,
    Rejected,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Run {
    /// The run's id, such as `web-run-2`.
    pub id: String,
    pub sandbox: SandboxName,
    pub number: RunNumber,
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
pub struct RunStep {
    #[serde(flatten)]
    pub command: Step,
    /// The end of the step's output, with credentials masked. `None` if the agent never reported the step's end.
    pub output: Option<String>,
    /// The agent's own id for the tool call.
    #[serde(skip)]
    pub call: String,
}

/// The values of a run that is about to start.
pub struct RunRow<'a> {
    pub number: RunNumber,
    pub session: SessionId,
    pub actor: &'a str,
    pub prompt: &'a str,
    pub trace: Option<TraceContext>,
    /// The trace that the run's agent was started in.
    pub outer_trace_id: Option<String>,
    /// The host path of the agent's own record of the conversation.
    pub transcript: Option<&'a str>,
}

/// A run that has just ended.
pub struct EndedRun {
    pub number: RunNumber,
    pub trace: Option<TraceContext>,
}

impl EndedRun {
    const RETURNING: &str = "RETURNING number, trace_id, span_id";

    fn read(row: &Row) -> rusqlite::Result<Self> {
        Ok(Self { number: row.get(0)?, trace: sql::trace(row, 1)? })
    }
}

impl Rows<'_> {
    /// The runs, oldest first.
    pub fn runs(&self) -> Result<Vec<Run>> {
        let mut query = self.db.prepare_cached(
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

    /// The steps of a run, oldest first.
    pub fn steps_of_run(&self, run: RunNumber) -> Result<Vec<RunStep>> {
        let mut query = self.db.prepare("SELECT output, key FROM calls WHERE command = ?")?;
        let with_call = |command: Step| {
            let (output, call) = query.query_row([command.id], |row| row.try_into())?;
            Ok(RunStep { command, output, call })
        };
        self.select_steps("run = ?2 ORDER BY id", run)?.into_iter().map(with_call).collect()
    }

    /// The number that the next run will get.
    pub fn next_run(&self) -> Result<RunNumber> {
        Ok(self.db.query_row(
            "SELECT coalesce(max(number), 0) + 1 FROM runs WHERE sandbox = ?",
            [self.id],
            |row| row.get(0),
        )?)
    }

    /// Adds a run, and makes it the current run of its session.
    pub fn begin_run(&self, new: &RunRow) -> Result<()> {
        let RunRow { number, session, actor, prompt, .. } = *new;
        let (trace_id, span_id) = new.trace.as_ref().map(|trace| (trace.trace_id(), trace.span_id())).unzip();
        let insert = "INSERT INTO runs (sandbox, number, session, actor, prompt, started_at, trace_id, span_id, outer_trace_id, transcript)
                      VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        let values = (
            self.id,
            number,
            session,
            actor,
            prompt,
            Time::now(),
            &trace_id,
            span_id,
            &new.outer_trace_id,
            new.transcript,
        );
        sql::change(self.db, insert, values)?;
        sql::change(self.db, "UPDATE sessions SET run = ? WHERE id = ?", (number, session))?;
        self.log(Event {
            trace_id,
            ..Event::new(LogKind::Prompt, actor, json!({"run": self.name.run(number), "text": prompt}))
        })
    }

    /// Whether the session's current run is open, has this prompt, and has no step yet.
    pub fn has_just_begun(&self, session: SessionId, prompt: &str) -> Result<bool> {
        let query = format!(
            "SELECT 1 FROM runs WHERE {CURRENT} AND prompt = ?2 AND ended_at IS NULL
             AND NOT EXISTS (SELECT 1 FROM commands WHERE sandbox = runs.sandbox AND run = number)"
        );
        sql::exists(self.db, &query, (session, prompt))
    }

    pub fn has_open_run(&self, session: SessionId) -> Result<bool> {
        sql::exists(self.db, &format!("SELECT 1 FROM runs WHERE {CURRENT} AND ended_at IS NULL"), [session])
    }

    /// The prompt and the session of the conversation's open run, in any sandbox. A run of `session` itself is preferred.
    pub fn open_run_of_conversation(&self, session: SessionId) -> Result<Option<(String, SessionId)>> {
        let query = format!(
            "SELECT prompt, session FROM runs WHERE session IN ({CONVERSATION}) AND ended_at IS NULL
             ORDER BY session = ?1 DESC, started_at DESC"
        );
        sql::first(self.db, &query, [session], |row| row.try_into())
    }

    /// Ends the session's current run, with its last message. `None` if the run has already ended with that message.
    pub fn end_run(
        &self,
        session: SessionId,
        actor: &str,
        message: Option<&str>,
    ) -> Result<Option<EndedRun>> {
        let update = format!(
            "UPDATE runs SET ended_at = ?2, last_message = coalesce(?3, last_message), review = NULL
             WHERE {CURRENT} AND (ended_at IS NULL OR ?3 IS NOT NULL AND last_message IS NOT ?3) {}",
            EndedRun::RETURNING
        );
        let ended = sql::first(self.db, &update, (session, Time::now(), message), EndedRun::read)?;
        if let Some(EndedRun { number, trace }) = &ended {
            let event =
                Event::new(LogKind::Message, actor, json!({"run": self.name.run(*number), "text": message}));
            self.log(Event { trace_id: trace.as_ref().map(TraceContext::trace_id), ..event })?;
        }
        Ok(ended)
    }

    /// Ends the session's current run without a last message. `None` if the run is not open.
    pub fn close_run(&self, session: SessionId) -> Result<Option<EndedRun>> {
        let update = format!(
            "UPDATE runs SET ended_at = ?2 WHERE {CURRENT} AND ended_at IS NULL {}",
            EndedRun::RETURNING
        );
        sql::first(self.db, &update, (session, Time::now()), EndedRun::read)
    }

    /// Marks the session's current run as open again. An agent that is sent back to work has not finished.
    pub fn reopen_run(&self, session: SessionId) -> Result<()> {
        sql::change(
            self.db,
            &format!(
                "UPDATE runs SET ended_at = NULL, review = NULL WHERE {CURRENT} AND ended_at IS NOT NULL"
            ),
            [session],
        )
    }

    /// The trace context of the session's current run.
    pub fn run_trace(&self, session: SessionId) -> Result<Option<TraceContext>> {
        let query = format!("SELECT trace_id, span_id FROM runs WHERE {CURRENT}");
        Ok(sql::first(self.db, &query, [session], |row| sql::trace(row, 0))?.flatten())
    }

    /// If the last run is open and was active after `since`: its trace context, and the trace that its agent was started in.
    pub fn trace_of_active_run(&self, since: Timestamp) -> Result<Option<(TraceContext, Option<String>)>> {
        let query = "SELECT trace_id, span_id, outer_trace_id FROM runs
                     WHERE sandbox = ?1 AND number = (SELECT max(number) FROM runs WHERE sandbox = ?1) AND ended_at IS NULL
                     AND coalesce((SELECT max(started_at) FROM commands WHERE sandbox = ?1 AND run = number), started_at) > ?2";
        let found =
            sql::first(self.db, query, (self.id, Time(since)), |row| Ok((sql::trace(row, 0)?, row.get(2)?)))?;
        Ok(found.and_then(|(run, outer)| Some((run?, outer))))
    }

    /// Whether `trace_id` is the trace of a step that launched an agent, and already holds one of the agent's runs.
    pub fn is_launch_with_run(&self, trace_id: &str) -> Result<bool> {
        let query = "SELECT 1 WHERE EXISTS (SELECT 1 FROM runs WHERE trace_id = ?1)
                     AND EXISTS (SELECT 1 FROM commands WHERE trace_id = ?1 AND session IS NULL)";
        sql::exists(self.db, query, [trace_id])
    }

    /// Records a decision on a run. `None` makes the run undecided again.
    pub fn decide(
        &self,
        run: RunNumber,
        decision: Option<Decision>,
        actor: &str,
        note: Option<&str>,
    ) -> Result<()> {
        let update = "UPDATE runs SET decision = ?, decided_at = ?, decided_by = ?, decision_note = ?
                      WHERE sandbox = ? AND number = ? RETURNING trace_id";
        let note = note.map(mask);
        let values =
            (decision.map(Json), decision.map(|_| Time::now()), decision.map(|_| actor), &note, self.id, run);
        let trace_id = sql::first(self.db, update, values, |row| row.get(0))?.flatten();
        if decision == Some(Decision::Rejected) {
            self.repeat_comments_on(run)?;
        }
        let details = json!({"run": self.name.run(run), "decision": decision, "note": note});
        self.log(Event { trace_id, ..Event::new(LogKind::Decision, actor, details) })
    }

    /// The path of a run's transcript, and whether the run is the first of its session.
    pub fn transcript_of(&self, run: RunNumber) -> Result<(Option<String>, bool)> {
        let query = "SELECT transcript, NOT EXISTS (SELECT 1 FROM runs WHERE (sandbox, session) = (?1, own.session) AND number < ?2)
                     FROM runs own WHERE sandbox = ?1 AND number = ?2";
        Ok(self.db.query_row(query, (self.id, run), |row| row.try_into())?)
    }

    /// The stored review of a run. `None` if there is none, or if this version of belay cannot read it.
    pub fn review<T: DeserializeOwned>(&self, run: RunNumber) -> Result<Option<T>> {
        let query = "SELECT review FROM runs WHERE sandbox = ? AND number = ?";
        Ok(sql::first(self.db, query, (self.id, run), |row| Ok(sql::json(row, 0).ok()))?.flatten())
    }

    /// Stores a review, unless the run has not ended, or has continued since `run` was read.
    pub fn keep_review(&self, run: &Run, review: &impl Serialize, replaces: bool) -> Result<()> {
        let update = "UPDATE runs SET review = ? WHERE sandbox = ? AND number = ? AND ended_at = ? AND (review IS NULL OR ?)";
        sql::change(self.db, update, (Json(review), self.id, run.number, run.ended_at.map(Time), replaces))
    }

    /// Deletes the reviews that mention `path`, because they may quote its lines. They are computed again when needed.
    pub fn forget_reviews_of(&self, path: &TreePath) -> Result<()> {
        let quoted = json!(path.to_string()).to_string();
        sql::change(
            self.db,
            "UPDATE runs SET review = NULL WHERE sandbox = ? AND instr(review, ?)",
            (self.id, quoted.trim_matches('"')),
        )
    }
}
