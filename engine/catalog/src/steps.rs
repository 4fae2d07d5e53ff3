//! Steps: how they are recorded in the catalog, and read back.

use belay_base::error::Result;
use belay_base::ids::{CheckpointNumber, RunNumber, SandboxId, SessionId, StepId, StepNumber};
use belay_base::masking::mask;
use belay_base::risk::{Effect, Risk};
use belay_base::sys::processes;
use belay_base::sys::processes::Process;
use belay_store::lock::Lock;
use belay_store::{Json, Time};
use belay_tracing::TraceContext;
use jiff::Timestamp;
use rusqlite::{Connection, Row, ToSql, params};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::evidence::{Footprint, Outside};
use crate::log::{Event, LogKind};
use crate::rows::{Rows, removed};
use crate::sql;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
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
pub struct Step {
    pub id: StepId,
    /// The step's number, which is never reused in its sandbox.
    pub step: StepNumber,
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
    pub before: CheckpointNumber,
    /// Whether `before` was saved for this step. If not, the step's changes are mixed with other changes.
    pub saved: bool,
    pub after: Option<CheckpointNumber>,
    pub trace_id: Option<String>,
    pub span_id: Option<String>,
    /// Whether the command line looks as if it deletes or overwrites something.
    pub destructive: bool,
    /// Whether the command line looks as if it acts on something that the sandbox does not save.
    pub irreversible: bool,
    /// The number of the agent's run that the step belongs to.
    pub run: Option<RunNumber>,
    /// Whether the agent never reported the step's end. Usually that means the call was refused or interrupted.
    pub unanswered: bool,
    #[serde(skip)]
    pub session: Option<SessionId>,
    /// The trace in which the step's agent was started.
    #[serde(skip)]
    pub outer_trace_id: Option<String>,
    #[serde(skip)]
    effect: Effect,
    #[serde(skip)]
    pub footprint: Footprint,
    /// The paths outside the folder that the step names, with their snapshots before and after the step.
    #[serde(skip)]
    pub outside: Option<Box<Outside>>,
    #[serde(skip)]
    pub waiter: u32,
    /// The processes that the step left running. The step ends when the last of them does.
    #[serde(skip)]
    pub processes: Vec<Process>,
}

impl Step {
    pub fn ran_in_background(&self) -> bool {
        self.footprint.is_background
    }

    pub fn is_read_only(&self) -> bool {
        self.effect == Effect::ReadOnly
    }

    /// Whether the command `whole` started this step. A command passes its trace on to the programs that it starts.
    pub fn is_part_of(&self, whole: &Self) -> bool {
        whole.session.is_none()
            && whole.trace_id.is_some()
            && (self.trace_id == whole.trace_id || self.outer_trace_id == whole.trace_id)
            && whole.ended_at.map_or(whole.running, |end| self.started_at < end)
    }

    pub fn trace(&self) -> Option<TraceContext> {
        TraceContext::with_ids(self.trace_id.as_ref()?, self.span_id.as_ref()?)
    }
}

/// The values of a step that is about to start.
pub struct StepRow<'a> {
    pub actor: &'a str,
    pub line: &'a str,
    pub risk: Risk,
    /// The checkpoint that was taken for the step, if there is one.
    pub before: Option<CheckpointNumber>,
    /// The id of the process that will end the step.
    pub waiter: u32,
    pub session: Option<SessionId>,
    pub trace: Option<TraceContext>,
    pub footprint: &'a Footprint,
    pub outside: Option<&'a Outside>,
}

/// The values to write to a step's row when the step ends or moves to the background.
pub struct Ending {
    /// When the step ended. `None` while it continues in the background.
    pub ended: Option<Timestamp>,
    pub state: StepState,
    pub exit_code: Option<i32>,
    pub after: Option<CheckpointNumber>,
    pub footprint: Footprint,
    pub outside: Option<Outside>,
    pub processes: Vec<Process>,
    /// Whether to write a log entry. A step's end is logged only once, when its caller moves on.
    pub is_logged: bool,
    /// Protects the data saved for `outside` from garbage collection until the row refers to it.
    pub lease: Option<Lock>,
}

impl Ending {
    /// Marks `step` as running in the background for as long as one of `processes` runs. If `processes` is empty, the
    /// step lasts until its agent stops.
    pub fn in_background(step: &Step, processes: Vec<Process>) -> Self {
        Self {
            ended: None,
            state: StepState::Background,
            exit_code: step.exit_code,
            after: None,
            footprint: Footprint { is_background: true, ..step.footprint.clone() },
            outside: step.outside.as_deref().cloned(),
            processes,
            is_logged: !step.ran_in_background(),
            lease: None,
        }
    }

    /// Marks `step` as unattended after checkpoint `number`. From then on, the step owns only the paths that it names.
    pub fn unattended(step: &Step, number: CheckpointNumber) -> Self {
        let mut ending = Self::in_background(step, step.processes.clone());
        ending.footprint.unattended_from.get_or_insert(number);
        ending
    }

    #[must_use]
    pub fn with_exit_code(self, exit_code: Option<i32>) -> Self {
        Self { exit_code, ..self }
    }
}

/// The running steps, in any sandbox, that process `waiter` is waiting for.
pub fn awaited_by(db: &Connection, waiter: u32) -> Result<Vec<(SandboxId, StepId)>> {
    let query = r#"SELECT sandbox, id FROM commands
                   WHERE waiter_pid = ? AND ended_at IS NULL AND session IS NULL AND state = '"running"'"#;
    sql::all(db, query, [waiter], |row| row.try_into())
}

impl Rows<'_> {
    /// Records the start of a step.
    pub fn begin_step(&self, new: &StepRow) -> Result<StepId> {
        sql::change(self.db, "UPDATE sandboxes SET last_step = last_step + 1 WHERE id = ?", [self.id])?;
        self.db.execute(
            "INSERT INTO commands (sandbox, actor, line, started_at, before, is_saved, trace_id, span_id, waiter_pid, risk, session, run,
                                   step, state, footprint, outside)
             VALUES (?1, ?2, ?3, ?4, coalesce(?5, (SELECT head FROM sandboxes WHERE id = ?1)), ?5 IS NOT NULL, ?6, ?7, ?8, ?9,
                     ?10, (SELECT run FROM sessions WHERE id = ?10), (SELECT last_step FROM sandboxes WHERE id = ?1), ?11, ?12, ?13)",
            params![
                self.id,
                new.actor,
                mask(new.line),
                Time::now(),
                new.before,
                new.trace.as_ref().map(TraceContext::trace_id),
                new.trace.as_ref().map(TraceContext::span_id),
                new.waiter,
                Json(new.risk),
                new.session,
                Json(StepState::Running),
                Json(new.footprint),
                new.outside.map(Json),
            ],
        )?;
        let id = StepId(self.db.last_insert_rowid() as u64);
        self.log_step(LogKind::Start, id).map(|()| id)
    }

    /// Records a step that is over already, and that led from its `before` to `after`.
    pub fn add_ended_step(&self, new: &StepRow, after: CheckpointNumber, exit_code: i32) -> Result<StepId> {
        let (id, now) = (self.begin_step(new)?, Timestamp::now());
        let ending = Ending {
            ended: Some(now),
            state: StepState::Ended,
            exit_code: Some(exit_code),
            after: Some(after),
            footprint: Footprint { saved_at: Some(now), ..new.footprint.clone() },
            outside: None,
            processes: Vec::new(),
            is_logged: true,
            lease: None,
        };
        self.end_step(id, &ending).map(|()| id)
    }

    /// Like [`end_step`](Self::end_step), but does nothing if another process has ended the step meanwhile.
    pub fn end_step_if_open(&self, id: StepId, ending: &Ending) -> Result<()> {
        let is_open = sql::exists(self.db, "SELECT 1 FROM commands WHERE id = ? AND ended_at IS NULL", [id])?;
        if is_open { self.end_step(id, ending) } else { Ok(()) }
    }

    pub fn step(&self, id: StepId) -> Result<Step> {
        self.select_steps("id = ?2", id)?.pop().ok_or_else(removed)
    }

    /// The steps whose end has not been recorded, oldest first.
    pub fn open_steps(&self) -> Result<Vec<Step>> {
        self.select_steps("ended_at IS NULL AND id > ?2 ORDER BY id", 0)
    }

    /// The steps that have saved paths outside the sandbox, oldest first.
    pub fn steps_with_outside(&self) -> Result<Vec<Step>> {
        self.select_steps("outside IS NOT NULL AND id > ?2 ORDER BY id", 0)
    }

    /// The steps that may have ended at checkpoint `since` or later, oldest first.
    pub fn steps_since(&self, since: CheckpointNumber) -> Result<Vec<Step>> {
        self.select_steps("(coalesce(after, before) >= ?2 OR ended_at IS NULL) ORDER BY id", since)
    }

    /// The trace context of the newest open step that process `waiter` is waiting for.
    pub fn trace_of_awaited(&self, waiter: u32) -> Result<Option<Option<TraceContext>>> {
        let query = "SELECT trace_id, span_id FROM commands WHERE waiter_pid = ? AND ended_at IS NULL AND sandbox = ? ORDER BY id DESC";
        sql::first(self.db, query, (waiter, self.id), |row| sql::trace(row, 0))
    }

    /// The versions of paths outside the folder that steps and moves have saved.
    pub fn saved_outside(&self) -> Result<Vec<Outside>> {
        let query = "SELECT outside FROM commands WHERE sandbox = ?1 AND outside IS NOT NULL
                     UNION ALL SELECT outside FROM moves WHERE sandbox = ?1 AND outside IS NOT NULL";
        sql::all(self.db, query, [self.id], |row| sql::json(row, 0))
    }

    /// Records the end of a step. A step that continues in the background stays open.
    pub fn end_step(&self, id: StepId, ending: &Ending) -> Result<()> {
        let Ending { ended, state, exit_code, after, footprint, outside, processes, .. } = ending;
        let sql = "UPDATE commands SET ended_at = ?, state = ?, exit_code = coalesce(?, exit_code), after = ?, footprint = ?,
            outside = ?, processes = ?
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
        match self.db.prepare_cached(sql)?.execute(values)? {
            // The command has removed its own sandbox.
            0 => Ok(()),
            _ if ending.is_logged => self.log_step(LogKind::Command, id),
            _ => Ok(()),
        }
    }

    /// Records how a detached program has ended, which may be long after its step was recorded.
    pub fn note_exit(&self, id: StepId, exit_code: i32) -> Result<()> {
        let update =
            "UPDATE commands SET exit_code = ?, state = iif(ended_at IS NULL, state, ?) WHERE id = ?";
        sql::change(self.db, update, (exit_code, Json(StepState::Ended), id))
    }

    fn log_step(&self, kind: LogKind, id: StepId) -> Result<()> {
        let step = self.step(id)?;
        let details = json!({
            "step": step.step,
            "after": step.after.map(|number| self.name.checkpoint(number)),
            "saved": step.saved,
            "destructive": step.destructive,
            "irreversible": step.irreversible,
            "run": step.run.map(|number| self.name.run(number)),
        });
        let event = Event {
            checkpoint: Some(step.before),
            command: Some(&step.line),
            exit_code: step.exit_code,
            trace_id: step.trace_id,
            ..Event::new(kind, &step.actor, details)
        };
        self.log(event)
    }

    /// The steps that have applied a fork.
    pub fn applies(&self) -> Result<Vec<Step>> {
        self.select_steps("instr(footprint, ?2)", r#""applied":"#)
    }

    pub(crate) fn select_steps(&self, condition: &str, value: impl ToSql) -> Result<Vec<Step>> {
        let mut query = self.db.prepare_cached(&format!(
            "SELECT id, actor, line, started_at, ended_at, exit_code, before, is_saved, after, trace_id, span_id, waiter_pid, risk, session, run, session IS NOT NULL AND (SELECT output IS NULL FROM calls WHERE command = id),
                    (SELECT outer_trace_id FROM runs WHERE (runs.sandbox, number) = (commands.sandbox, commands.run)),
                    step, state, footprint, outside, processes, (SELECT mirror IS NOT NULL FROM sandboxes WHERE id = ?1)
             FROM commands WHERE sandbox = ?1 AND {condition}"
        ))?;

        let read = |row: &Row| {
            let ended_at = row.get::<_, Option<Time>>(4)?.map(|time| time.0);
            let (waiter, Json(Risk { effect, reach })): (u32, _) = (row.get(11)?, row.get(12)?);
            let (Json(recorded), Json(processes)): (_, Json<Vec<Process>>) = (row.get(18)?, row.get(21)?);
            let is_awaited = || processes::exists(waiter);
            let state = match recorded {
                // A mirror's steps run on another host.
                _ if ended_at.is_some() || row.get(22)? => recorded,
                StepState::Background if processes.iter().any(|process| process.is_alive()) => recorded,
                StepState::Background if !processes.is_empty() => StepState::Ended,
                _ if is_awaited() => recorded,
                _ => StepState::Unknown,
            };
            let running = state == StepState::Running;
            Ok(Step {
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
                irreversible: reach > self.saved_reach,
                session: row.get(13)?,
                run: row.get(14)?,
                unanswered: !running && row.get(15)?,
                outer_trace_id: row.get(16)?,
                effect,
                step: row.get(17)?,
                state,
                footprint: row.get::<_, Json<Footprint>>(19)?.0.compacted(),
                outside: row.get::<_, Option<Json<_>>>(20)?.map(|Json(outside)| outside),
                waiter,
                processes,
            })
        };
        Ok(query.query_map((self.id, value), read)?.collect::<Result<_, _>>()?)
    }
}

impl Step {
    /// Whether the step is running, in the foreground or in the background.
    pub fn is_at_work(&self) -> bool {
        self.ended_at.is_none() && matches!(self.state, StepState::Running | StepState::Background)
    }
}
