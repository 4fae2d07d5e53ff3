//! Gives each run one trace, and adds to that trace whatever happens during the run.

use belay_base::error::Result;
use belay_store::Time;
use belay_tracing::TraceContext;
use jiff::{SignedDuration, Timestamp};
use rusqlite::{Connection, OptionalExtension, Row};

use crate::sandbox::Sandbox;

/// A run with no new step for this long counts as over, since an agent that was killed never ends its run.
const GIVEN_UP_AFTER: SignedDuration = SignedDuration::from_hours(1);

/// Reads a trace context from the trace id at `column` and the span id in the next column.
pub(super) fn read(row: &Row, column: usize) -> rusqlite::Result<Option<TraceContext>> {
    let ids: (Option<String>, Option<String>) = (row.get(column)?, row.get(column + 1)?);
    Ok(ids.0.zip(ids.1).and_then(|(trace, span)| TraceContext::with_ids(&trace, &span)))
}

/// Connects a run's span to `outer`, the one context that an agent launched by belay has for its whole life. The first
/// run continues that trace, and later runs link to it.
pub(super) fn place_run(db: &Connection, outer: &TraceContext, span: &tracing::Span) -> Result<()> {
    let sql = "SELECT 1 WHERE EXISTS (SELECT 1 FROM runs WHERE trace_id = ?1)
               AND EXISTS (SELECT 1 FROM commands WHERE trace_id = ?1 AND session IS NULL)";
    if db.prepare(sql)?.exists([outer.trace_id()])? {
        outer.link_from(span)
    } else {
        outer.adopt(span)
    }
    Ok(())
}

impl Sandbox {
    /// Makes `span` a child of the caller's trace context, or else of the run in progress.
    pub fn join_trace(&self, span: tracing::Span) -> tracing::Span {
        let given = self.engine.host.trace_parent.as_ref().map(TraceContext::trace_id);
        let run = tracing::Span::current()
            .is_none()
            .then(|| self.engine.store.read(|db| self.open_run(db)).ok()?)
            .flatten();
        match run {
            Some((run, outer)) if given.is_none() || (given == outer && given != Some(run.trace_id())) => {
                run.adopt(&span);
                span
            }
            _ => self.engine.continuing(span),
        }
    }

    /// The trace context of the command that an agent or a shell is running in this machine. Between two commands, the
    /// context of the agent's run.
    pub(crate) fn trace_inside(&self) -> Result<Option<TraceContext>> {
        self.engine.store.read(|db| {
            let sql = "SELECT trace_id, span_id FROM commands
                       WHERE waiter_pid = ?1 AND ended_at IS NULL AND sandbox = ?2 ORDER BY id DESC";
            let call = db.query_row(sql, (std::process::id(), self.id), |row| read(row, 0)).optional()?;
            call.map_or_else(|| Ok(self.open_run(db)?.map(|(run, _)| run)), Ok)
        })
    }

    /// The trace context of the run in progress, with the id of the trace that its agent was started in.
    fn open_run(&self, db: &Connection) -> Result<Option<(TraceContext, Option<String>)>> {
        let mut query = db.prepare_cached(
            "SELECT trace_id, span_id, outer_trace_id FROM runs
             WHERE sandbox = ?1 AND number = (SELECT max(number) FROM runs WHERE sandbox = ?1) AND ended_at IS NULL
             AND coalesce((SELECT max(started_at) FROM commands WHERE sandbox = ?1 AND run = number), started_at) > ?2",
        )?;
        let found = query.query_row((self.id, Time(Timestamp::now() - GIVEN_UP_AFTER)), |row| {
            Ok((read(row, 0)?, row.get(2)?))
        });
        Ok(found.optional()?.and_then(|(run, outer)| Some((run?, outer))))
    }
}
