//! Stores spans received from other programs. They never replace a stored span, and each sandbox has a quota for them.

use std::sync::Arc;

use jiff::Timestamp;
use rusqlite::{Connection, TransactionBehavior};

use super::{Error, SpanStore, rows};
use crate::{Origin, Span};

const QUOTA: usize = 256 << 20;
/// An SQL condition that selects the spans which sandbox `?1` has received.
const OWN: &str = "origin IN (SELECT id FROM origins WHERE sandbox = ?1)";

impl SpanStore {
    /// Adds spans to a sandbox's traces, and returns how many were new. If the sandbox is over its quota, the older
    /// half of its received spans is deleted first.
    pub fn receive(&mut self, sandbox: &str, spans: &[Span]) -> Result<usize, Error> {
        self.receive_within(QUOTA, sandbox, spans)
    }

    fn receive_within(&mut self, quota: usize, sandbox: &str, spans: &[Span]) -> Result<usize, Error> {
        let db = self.0.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let used: usize = db.query_row(
            "SELECT coalesce(sum(bytes), 0) FROM origins WHERE sandbox = ?",
            [sandbox],
            |row| row.get(0),
        )?;
        if used > quota {
            halve(&db, sandbox)?;
        }
        let (now, mut added) = (Timestamp::now(), 0);
        for group in
            spans.chunk_by(|a, b| a.origin.as_ref().map(Arc::as_ptr) == b.origin.as_ref().map(Arc::as_ptr))
        {
            let value =
                serde_json::json!(group[0].origin.as_deref().unwrap_or(&Origin::default())).to_string();
            // The origin's size counts twice, because the value is stored in both the table and its index.
            let sql = "INSERT INTO origins VALUES (NULL, ?1, ?2, 2 * length(?2)) ON CONFLICT DO UPDATE SET id = id RETURNING id";
            let origin: i64 = db.prepare_cached(sql)?.query_row([sandbox, &value], |row| row.get(0))?;
            let mut bytes = 0;
            for span in group {
                if let written @ 1.. = rows::insert(&db, "IGNORE", span, Some(origin), Some(now))? {
                    rows::list_under(&db, sandbox, span)?;
                    (added, bytes) = (added + 1, bytes + written);
                }
            }
            db.prepare_cached("UPDATE origins SET bytes = bytes + ? WHERE id = ?")?
                .execute((bytes, origin))?;
        }
        db.commit()?;
        Ok(added)
    }
}

fn halve(db: &Connection, sandbox: &str) -> rusqlite::Result<()> {
    let middle = format!(
        "SELECT settled_ns FROM spans WHERE {OWN} ORDER BY 1 LIMIT 1 OFFSET (SELECT (count(*) - 1) / 2 FROM spans WHERE {OWN})"
    );
    db.execute(&format!("DELETE FROM spans WHERE {OWN} AND settled_ns <= ({middle})"), [sandbox])?;
    recount(db, sandbox)
}

/// Recomputes the sandbox's quota usage and its list of traces, after spans were deleted.
pub(super) fn recount(db: &Connection, sandbox: &str) -> rusqlite::Result<()> {
    let statements = [
        "DELETE FROM origins WHERE sandbox = ?1 AND id NOT IN (SELECT origin FROM spans WHERE origin IS NOT NULL)",
        "UPDATE origins SET bytes = 2 * length(value) + left.bytes
         FROM (SELECT origin, sum(200 + octet_length(concat(name, attributes, events, links, status_message, trace_state))) AS bytes
               FROM spans GROUP BY 1) AS left
         WHERE sandbox = ?1 AND id = left.origin",
        "DELETE FROM sandbox_traces WHERE sandbox = ?1
         AND NOT EXISTS (SELECT 1 FROM spans WHERE spans.trace_id = sandbox_traces.trace_id)",
    ];
    statements.into_iter().try_for_each(|sql| db.execute(sql, [sandbox]).map(drop))
}

pub(super) fn forget(db: &Connection, sandbox: &str) -> rusqlite::Result<()> {
    if db.prepare("SELECT 1 FROM origins WHERE sandbox = ?")?.exists([sandbox])? {
        db.execute(&format!("DELETE FROM spans WHERE {OWN}"), [sandbox])?;
        db.execute("DELETE FROM origins WHERE sandbox = ?", [sandbox])?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(trace: usize, name: &str) -> Span {
        let (trace_id, span_id) = (format!("{trace:032x}"), "1".repeat(16));
        Span { trace_id, span_id, name: name.to_owned(), end: Some(Timestamp::UNIX_EPOCH), ..Span::default() }
    }

    #[test]
    fn a_flood_replaces_nothing_and_pushes_out_only_its_own_older_spans() {
        let directory = tempfile::tempdir().unwrap();
        let mut store = SpanStore::open(&directory.path().join("spans.db")).unwrap();
        store.put(&[span(1, "belay's")]).unwrap();
        store.receive("quiet", &[span(2, "kept")]).unwrap();
        for trace in 1..200 {
            let added = store.receive_within(10_000, "loud", &[span(trace, "flood")]).unwrap();
            assert_eq!(added, usize::from(trace > 2));
        }
        let names = [1, 2, 199].map(|trace| store.trace(&format!("{trace:032x}")).unwrap().remove(0).name);
        assert_eq!(names, ["belay's", "kept", "flood"]);
        assert!((20..=50).contains(&store.traces("loud").unwrap().len()));
    }
}
