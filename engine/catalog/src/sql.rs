//! Short forms for running one statement.

use belay_base::error::Result;
use belay_store::Json;
use belay_tracing::TraceContext;
use rusqlite::{Connection, OptionalExtension, Params, Row};
use serde::de::DeserializeOwned;

/// Runs a statement that changes rows, and returns how many it changed.
pub(crate) fn count_changed(db: &Connection, sql: &str, values: impl Params) -> Result<usize> {
    Ok(db.prepare_cached(sql)?.execute(values)?)
}

pub(crate) fn change(db: &Connection, sql: &str, values: impl Params) -> Result<()> {
    count_changed(db, sql, values).map(drop)
}

pub(crate) fn exists(db: &Connection, sql: &str, values: impl Params) -> Result<bool> {
    Ok(db.prepare_cached(sql)?.exists(values)?)
}

pub(crate) fn first<T>(
    db: &Connection,
    sql: &str,
    values: impl Params,
    read: impl FnOnce(&Row) -> rusqlite::Result<T>,
) -> Result<Option<T>> {
    Ok(db.prepare_cached(sql)?.query_row(values, read).optional()?)
}

pub(crate) fn all<T>(
    db: &Connection,
    sql: &str,
    values: impl Params,
    read: impl FnMut(&Row) -> rusqlite::Result<T>,
) -> Result<Vec<T>> {
    Ok(db.prepare_cached(sql)?.query_map(values, read)?.collect::<Result<_, _>>()?)
}

pub(crate) fn json<T: DeserializeOwned>(row: &Row, column: usize) -> rusqlite::Result<T> {
    row.get(column).map(|Json(value)| value)
}

pub(crate) fn optional_json<T: DeserializeOwned>(row: &Row, column: usize) -> rusqlite::Result<Option<T>> {
    Ok(row.get::<_, Option<Json<T>>>(column)?.map(|Json(value)| value))
}

/// Reads a trace context from the trace id at `column` and the span id in the next column.
pub(crate) fn trace(row: &Row, column: usize) -> rusqlite::Result<Option<TraceContext>> {
    let ids: (Option<String>, Option<String>) = (row.get(column)?, row.get(column + 1)?);
    Ok(ids.0.zip(ids.1).and_then(|(trace, span)| TraceContext::with_ids(&trace, &span)))
}
