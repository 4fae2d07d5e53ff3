//! Converts between spans and rows of the `spans` table.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use rusqlite::types::Type;
use rusqlite::{Connection, Params, Result, Row, params};
use rustix::process::{Pid, test_kill_process};
use serde_json::json;

use crate::{Origin, Span, SpanKind, Status};

/// Roughly how many bytes a row's ids, times and index entry take.
const OVERHEAD: usize = 200;

/// Inserts a span, and returns roughly how many bytes were written. `on_conflict` is the keyword after `INSERT OR`.
pub(super) fn insert(
    db: &Connection,
    on_conflict: &str,
    span: &Span,
    origin: Option<i64>,
    settled: Option<Timestamp>,
) -> Result<usize> {
    let texts =
        [json!(span.attributes), json!(span.events), json!(span.links)].map(|value| value.to_string());
    let sql =
        format!("INSERT OR {on_conflict} INTO spans VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)");
    let rows = db.prepare_cached(&sql)?.execute(params![
        span.trace_id,
        span.span_id,
        span.parent_span_id,
        span.name,
        nanoseconds(span.start),
        span.end.map(nanoseconds),
        span.status as u8,
        span.status_message,
        texts[0],
        texts[1],
        std::process::id(),
        span.kind as u8,
        texts[2],
        span.trace_state,
        origin,
        settled.map(nanoseconds),
    ])?;
    let all = texts.iter().chain([&span.name]).chain(&span.status_message).chain(&span.trace_state);
    Ok(rows * (OVERHEAD + all.map(String::len).sum::<usize>()))
}

pub(super) fn list_under(db: &Connection, sandbox: &str, span: &Span) -> Result<()> {
    db.prepare_cached("INSERT OR IGNORE INTO sandbox_traces VALUES (?, ?)")?
        .execute([sandbox, &span.trace_id])
        .map(drop)
}

pub(super) fn select(db: &Connection, condition: &str, values: impl Params) -> Result<Vec<Span>> {
    let mut origins: HashMap<i64, Arc<Origin>> = HashMap::new();
    let read = |row: &Row| {
        let id: Option<i64> = row.get(14)?;
        if let Some(id) = id.filter(|id| !origins.contains_key(id)) {
            let origin = db.query_row("SELECT value FROM origins WHERE id = ?", [id], |row| json(row, 0))?;
            origins.insert(id, origin);
        }
        Ok(Span { origin: id.map(|id| Arc::clone(&origins[&id])), ..read_span(row)? })
    };
    db.prepare_cached(&format!("SELECT * FROM spans WHERE {condition}"))?.query_map(values, read)?.collect()
}

fn read_span(row: &Row) -> Result<Span> {
    let mut span = Span {
        trace_id: row.get(0)?,
        span_id: row.get(1)?,
        parent_span_id: row.get(2)?,
        name: row.get(3)?,
        start: time(row.get(4)?),
        end: row.get::<_, Option<i64>>(5)?.map(time),
        status: Status::numbered(row.get(6)?),
        status_message: row.get(7)?,
        attributes: json(row, 8)?,
        events: json(row, 9)?,
        kind: SpanKind::numbered(row.get(11)?),
        links: json(row, 12)?,
        trace_state: row.get(13)?,
        origin: None,
    };
    if span.end.is_none() && Pid::from_raw(row.get(10)?).is_none_or(|pid| test_kill_process(pid).is_err()) {
        span.end = Some(span.start);
        span.status = Status::Error;
        span.status_message = Some("belay was killed before this ended".to_owned());
    }
    Ok(span)
}

fn json<T: serde::de::DeserializeOwned>(row: &Row, column: usize) -> Result<T> {
    serde_json::from_str(row.get_ref(column)?.as_str()?)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.into()))
}

pub(super) fn nanoseconds(time: Timestamp) -> i64 {
    time.as_nanosecond().clamp(0, i64::MAX.into()) as i64
}

pub(super) fn time(nanoseconds: i64) -> Timestamp {
    Timestamp::from_nanosecond(nanoseconds.into()).unwrap_or_default()
}
