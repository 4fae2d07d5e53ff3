use belay_tracing::TraceContext;
use jiff::Timestamp;
use rusqlite::{Connection, Row, params};
use rustix::process::{Pid, test_kill_process};
use serde::Serialize;

use crate::error::Result;
use crate::sandbox::Sandbox;
use crate::store::Time;

/// Something that ran in a sandbox, with the checkpoints around it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Command {
    pub id: u64,
    pub actor: String,
    /// Quoted as for a shell.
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
}

impl Sandbox {
    /// `before` is the checkpoint that was taken for it, if one was.
    pub(crate) fn begin_command(&self, line: &str, before: Option<u64>, span: &tracing::Span) -> Result<u64> {
        let trace = TraceContext::of(span);
        self.engine.store.write(|db| {
            db.execute(
                "INSERT INTO commands (sandbox, actor, line, started_at, before, is_saved, trace_id, span_id, waiter_pid)
                 VALUES (?1, ?2, ?3, ?4, coalesce(?5, (SELECT head FROM sandboxes WHERE id = ?1)), ?5 IS NOT NULL, ?6, ?7, ?8)",
                params![
                    self.id,
                    self.engine.host.actor,
                    line,
                    Time::now(),
                    before,
                    trace.as_ref().map(TraceContext::trace_id),
                    trace.as_ref().map(TraceContext::span_id),
                    std::process::id(),
                ],
            )?;
            Ok(db.last_insert_rowid() as u64)
        })
    }

    pub(crate) fn end_command(
        &self,
        id: u64,
        ended: Timestamp,
        exit_code: Option<i32>,
        after: Option<u64>,
    ) -> Result<()> {
        let sql = "UPDATE commands SET ended_at = ?, exit_code = ?, after = ? WHERE id = ?";
        self.engine.store.write(|db| Ok(db.execute(sql, (Time(ended), exit_code, after, id)).map(drop)?))
    }

    /// Those that may have ended at checkpoint `since` or later, oldest first.
    pub(super) fn select_commands(&self, db: &Connection, since: u64) -> Result<Vec<Command>> {
        let mut query = db.prepare_cached(
            "SELECT id, actor, line, started_at, ended_at, exit_code, before, is_saved, after, trace_id, span_id, waiter_pid
             FROM commands WHERE sandbox = ?1 AND (coalesce(after, before) >= ?2 OR ended_at IS NULL) ORDER BY id",
        )?;
        let read = |row: &Row| {
            let ended_at = row.get::<_, Option<Time>>(4)?.map(|time| time.0);
            let waiter = Pid::from_raw(row.get(11)?);
            Ok(Command {
                id: row.get(0)?,
                actor: row.get(1)?,
                line: row.get(2)?,
                started_at: row.get::<_, Time>(3)?.0,
                ended_at,
                exit_code: row.get(5)?,
                running: ended_at.is_none() && waiter.is_some_and(|pid| test_kill_process(pid).is_ok()),
                before: row.get(6)?,
                saved: row.get(7)?,
                after: row.get(8)?,
                trace_id: row.get(9)?,
                span_id: row.get(10)?,
            })
        };
        Ok(query.query_map((self.id, since), read)?.collect::<Result<_, _>>()?)
    }
}
