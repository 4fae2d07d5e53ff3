//! Stores spans in a separate SQLite database, so that recording a span never waits for a checkpoint's sync.

mod outbox;
mod received;
mod rows;

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use rusqlite::{Connection, TransactionBehavior, params};
use serde_json::Value;

use self::rows::{nanoseconds, time};
use crate::{CHECKPOINT, PROLONGS, PROVISIONAL, SANDBOX, Span, Status, TraceSummary, open_database};

const SCHEMA: &str = include_str!("schema.sql");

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

    /// Adds belay's own spans, or replaces earlier versions of them.
    pub fn put(&mut self, spans: &[Span]) -> Result<(), Error> {
        let transaction = self.0.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let now = Timestamp::now();
        for span in spans {
            let is_settled = span.end.is_some() && span.attributes.get(PROVISIONAL).is_none();
            rows::insert(&transaction, "REPLACE", span, None, is_settled.then_some(now))?;
            if let Some(end) = span.end.filter(|_| span.attributes.get(PROLONGS).is_some()) {
                prolong(&transaction, span, end, now)?;
            }
            if let Some(Value::String(sandbox)) = span.attributes.get(SANDBOX) {
                rows::list_under(&transaction, sandbox, span)?;
            }
        }
        Ok(transaction.commit()?)
    }

    /// Imports spans from another store, and renames their sandbox from `old` to `new`. A trace that this store already
    /// had keeps its spans unchanged.
    ///
    /// `fresh` collects the ids of the newly added traces. Pass the same set to every call of one import.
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
        let (own, received): (Vec<_>, Vec<_>) = kept.into_iter().partition(|span| span.origin.is_none());
        self.put(&own)?;
        self.receive(new, &received).map(drop)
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

    /// The ids of the traces that no sandbox but this one lists.
    pub fn traces_only_of(&self, sandbox: &str) -> Result<HashSet<String>, Error> {
        let mut query = self.0.prepare_cached(
            "SELECT trace_id FROM sandbox_traces WHERE sandbox = ?1
             EXCEPT SELECT trace_id FROM sandbox_traces WHERE sandbox != ?1",
        )?;
        Ok(query.query_map([sandbox], |row| row.get(0))?.collect::<Result<_, _>>()?)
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
        let mut spans = rows::select(&self.0, "trace_id = ?", [trace_id])?;
        spans.sort_by_key(|span| span.start);
        Ok(spans)
    }

    /// Removes a sandbox's traces and the spans that it received. A trace that another sandbox also lists is kept.
    pub fn forget(&mut self, sandbox: &str) -> Result<(), Error> {
        let transaction = self.0.transaction_with_behavior(TransactionBehavior::Immediate)?;
        transaction.execute(
            "DELETE FROM spans WHERE trace_id IN (SELECT trace_id FROM sandbox_traces WHERE sandbox = ?1
                                           EXCEPT SELECT trace_id FROM sandbox_traces WHERE sandbox != ?1)",
            [sandbox],
        )?;
        transaction.execute("DELETE FROM sandbox_traces WHERE sandbox = ?", [sandbox])?;
        received::forget(&transaction, sandbox)?;
        Ok(transaction.commit()?)
    }

    /// Removes these traces from a sandbox's list, and deletes the traces that no other sandbox lists.
    pub fn forget_traces(&mut self, sandbox: &str, trace_ids: &[String]) -> Result<(), Error> {
        let transaction = self.0.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let ids = Value::from(trace_ids).to_string();
        transaction.execute(
            "DELETE FROM sandbox_traces WHERE sandbox = ? AND trace_id IN (SELECT value FROM json_each(?))",
            [sandbox, &ids],
        )?;
        transaction.execute(
            "DELETE FROM spans WHERE trace_id IN (SELECT value FROM json_each(?) EXCEPT SELECT trace_id FROM sandbox_traces)",
            [&ids],
        )?;
        received::recount(&transaction, sandbox)?;
        Ok(transaction.commit()?)
    }

    /// A number that changes whenever another connection writes to the database.
    pub fn version(&self) -> Result<i64, Error> {
        Ok(self.0.prepare_cached("PRAGMA data_version")?.query_row([], |row| row.get(0))?)
    }
}

/// Extends the parent and grandparent of `last` to `end`, and marks the parent as failed if `last` failed. Also settles
/// the parent and its provisional children, which means that their rows are final and can be exported.
fn prolong(db: &Connection, last: &Span, end: Timestamp, now: Timestamp) -> rusqlite::Result<()> {
    let (trace, parent) = (&last.trace_id, &last.parent_span_id);
    db.execute(
        "UPDATE spans SET end_ns = max(end_ns, ?3) WHERE trace_id = ?1
         AND span_id IN (?2, (SELECT parent_span_id FROM spans WHERE trace_id = ?1 AND span_id = ?2))",
        (trace, parent, nanoseconds(end)),
    )?;
    db.execute(
        "UPDATE spans SET settled_ns = ?3, attributes = json_remove(attributes, ?4)
         WHERE trace_id = ?1 AND ?2 IN (span_id, parent_span_id) AND settled_ns IS NULL AND end_ns IS NOT NULL",
        (trace, parent, nanoseconds(now), format!("$.\"{PROVISIONAL}\"")),
    )?;
    if last.status == Status::Error {
        db.execute(
            r#"UPDATE spans SET status = ?, status_message = ?, attributes = json_set(attributes, '$."error.type"', '_OTHER')
               WHERE trace_id = ? AND span_id = ?"#,
            params![last.status as u8, last.status_message, trace, parent],
        )?;
    }
    Ok(())
}
