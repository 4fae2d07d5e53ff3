//! Spans in an SQLite database of their own, so that recording one never waits for a checkpoint's sync.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use rusqlite::types::Type;
use rusqlite::{Connection, Row, TransactionBehavior, params};
use rustix::process::{Pid, test_kill_process};
use serde_json::Value;

use crate::{CHECKPOINT, PROLONGS, SANDBOX, Span, Status, TraceSummary, open_database};

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS spans (
        trace_id TEXT NOT NULL,
        span_id TEXT NOT NULL,
        parent_span_id TEXT,
        name TEXT NOT NULL,
        start_ns INTEGER NOT NULL,
        end_ns INTEGER,
        status INTEGER NOT NULL,
        status_message TEXT,
        attributes TEXT NOT NULL,
        events TEXT NOT NULL,
        writer_pid INTEGER NOT NULL,
        PRIMARY KEY (trace_id, span_id)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS sandbox_traces (
        sandbox TEXT NOT NULL,
        trace_id TEXT NOT NULL,
        PRIMARY KEY (sandbox, trace_id)
    ) WITHOUT ROWID;";

const PROLONG: &str = "
    UPDATE spans SET end_ns = max(end_ns, ?1) WHERE trace_id = ?2
    AND span_id IN (?3, (SELECT parent_span_id FROM spans WHERE trace_id = ?2 AND span_id = ?3))";

#[derive(Debug, thiserror::Error)]
#[error("the span database failed: {0}")]
pub struct Error(#[from] rusqlite::Error);

#[derive(Debug)]
pub struct SpanStore(Connection);

impl SpanStore {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let connection = open_database(path)?;
        connection.busy_timeout(Duration::from_secs(10))?;
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")?;
        connection.execute_batch(SCHEMA)?;
        Ok(Self(connection))
    }

    /// Adds spans, or replaces earlier versions of them.
    pub fn put(&mut self, spans: &[Span]) -> Result<(), Error> {
        let transaction = self.0.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for span in spans {
            transaction
                .prepare_cached("INSERT OR REPLACE INTO spans VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?
                .execute(params![
                    span.trace_id,
                    span.span_id,
                    span.parent_span_id,
                    span.name,
                    span.start.as_nanosecond() as i64,
                    span.end.map(|end| end.as_nanosecond() as i64),
                    span.status as u8,
                    span.status_message,
                    serde_json::json!(span.attributes).to_string(),
                    serde_json::json!(span.events).to_string(),
                    std::process::id(),
                ])?;
            if let Some(end) = span.end.filter(|_| span.attributes.get(PROLONGS).is_some()) {
                transaction
                    .execute(PROLONG, (end.as_nanosecond() as i64, &span.trace_id, &span.parent_span_id))?;
            }
            if let Some(Value::String(sandbox)) = span.attributes.get(SANDBOX) {
                let mut link =
                    transaction.prepare_cached("INSERT OR IGNORE INTO sandbox_traces VALUES (?, ?)")?;
                link.execute([sandbox, &span.trace_id])?;
            }
        }
        Ok(transaction.commit()?)
    }

    /// Adds spans from another store, whose sandbox `old` is `new` here. A trace that was here before stays as it is.
    ///
    /// `fresh` gathers the ids of the others, from one call to the next.
    pub fn adopt(
        &mut self,
        spans: Vec<Span>,
        [old, new]: [&str; 2],
        fresh: &mut HashSet<String>,
    ) -> Result<(), Error> {
        let mut kept = Vec::new();
        for span in spans {
            if !fresh.contains(&span.trace_id) {
                self.0
                    .execute("INSERT OR IGNORE INTO sandbox_traces VALUES (?, ?)", [new, &span.trace_id])?;
                if self
                    .0
                    .prepare_cached("SELECT 1 FROM spans WHERE trace_id = ?")?
                    .exists([&span.trace_id])?
                {
                    continue;
                }
                fresh.insert(span.trace_id.clone());
            }
            let rename = |(name, value): (&str, &Value)| {
                let value = match (name, value.as_str().and_then(|text| text.strip_prefix(old))) {
                    (SANDBOX, _) => new.into(),
                    (CHECKPOINT, Some(rest)) => format!("{new}{rest}").into(),
                    _ => value.clone(),
                };
                (name.to_owned(), value)
            };
            kept.push(Span {
                attributes: span.attributes.iter().map(rename).collect(),
                end: span.end.or(Some(span.start)),
                ..span
            });
        }
        self.put(&kept)
    }

    /// A sandbox's traces, oldest first.
    pub fn traces(&self, sandbox: &str) -> Result<Vec<TraceSummary>, Error> {
        let mut query = self.0.prepare_cached(
            "SELECT trace_id,
                    (SELECT name FROM spans s WHERE s.trace_id = t.trace_id ORDER BY start_ns LIMIT 1),
                    min(start_ns), max(coalesce(end_ns, start_ns)), count(*)
             FROM sandbox_traces t JOIN spans USING (trace_id) WHERE sandbox = ? GROUP BY trace_id ORDER BY 3",
        )?;
        let rows = query.query_map([sandbox], |row| {
            let (start, end): (i64, i64) = (row.get(2)?, row.get(3)?);
            let duration_ms = ((end - start) / 1000) as f64 / 1000.0;
            Ok(TraceSummary {
                trace_id: row.get(0)?,
                name: row.get(1)?,
                start: time(start),
                duration_ms,
                spans: row.get(4)?,
            })
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    /// Up to two trace ids that begin with `prefix`: enough to tell none, one and many apart.
    pub fn complete(&self, prefix: &str) -> Result<Vec<String>, Error> {
        let mut query = self.0.prepare_cached(
            "SELECT DISTINCT trace_id FROM spans WHERE trace_id >= ?1 AND trace_id < ?1 || '~' LIMIT 2",
        )?;
        Ok(query.query_map([prefix], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    /// A trace's spans, by start time.
    pub fn trace(&self, trace_id: &str) -> Result<Vec<Span>, Error> {
        let mut query = self.0.prepare_cached("SELECT * FROM spans WHERE trace_id = ?")?;
        let mut spans: Vec<Span> = query.query_map([trace_id], read_span)?.collect::<Result<_, _>>()?;
        spans.sort_by_key(|span| span.start);
        Ok(spans)
    }

    /// Deletes the traces that only this sandbox has.
    pub fn forget(&mut self, sandbox: &str) -> Result<(), Error> {
        let transaction = self.0.transaction_with_behavior(TransactionBehavior::Immediate)?;
        transaction.execute(
            "DELETE FROM spans WHERE trace_id IN (SELECT trace_id FROM sandbox_traces WHERE sandbox = ?1
                                           EXCEPT SELECT trace_id FROM sandbox_traces WHERE sandbox != ?1)",
            [sandbox],
        )?;
        transaction.execute("DELETE FROM sandbox_traces WHERE sandbox = ?", [sandbox])?;
        Ok(transaction.commit()?)
    }

    /// Changes whenever another connection writes.
    pub fn version(&self) -> Result<i64, Error> {
        Ok(self.0.prepare_cached("PRAGMA data_version")?.query_row([], |row| row.get(0))?)
    }
}

fn read_span(row: &Row) -> rusqlite::Result<Span> {
    let mut span = Span {
        trace_id: row.get(0)?,
        span_id: row.get(1)?,
        parent_span_id: row.get(2)?,
        name: row.get(3)?,
        start: time(row.get(4)?),
        end: row.get::<_, Option<i64>>(5)?.map(time),
        status: [Status::Unset, Status::Ok, Status::Error]
            .get(row.get::<_, usize>(6)?)
            .copied()
            .unwrap_or(Status::Unset),
        status_message: row.get(7)?,
        attributes: json(row, 8)?,
        events: json(row, 9)?,
    };
    if span.end.is_none() && Pid::from_raw(row.get(10)?).is_none_or(|pid| test_kill_process(pid).is_err()) {
        span.end = Some(span.start);
        span.status = Status::Error;
        span.status_message = Some("belay was killed before this ended".to_owned());
    }
    Ok(span)
}

fn json<T: serde::de::DeserializeOwned>(row: &Row, column: usize) -> rusqlite::Result<T> {
    serde_json::from_str(row.get_ref(column)?.as_str()?)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.into()))
}

fn time(nanoseconds: i64) -> Timestamp {
    Timestamp::from_nanosecond(nanoseconds.into()).unwrap_or_default()
}
