//! Tracks which spans have not yet been sent to a collector.

use jiff::{SignedDuration, Timestamp};
use rusqlite::{TransactionBehavior, params};

use super::rows::{self, nanoseconds};
use super::{Error, SpanStore};
use crate::Span;

const BATCH: usize = 512;
/// Spans that settled longer ago than this are not sent, and older records of sent spans are deleted.
const MEMORY: SignedDuration = SignedDuration::from_mins(10);

impl SpanStore {
    /// Claims and returns a batch of a sandbox's spans that no process has yet claimed for `collector`. Only spans that
    /// settled (became final) at or after `since` are included.
    pub fn claim(&mut self, collector: &str, sandbox: &str, since: Timestamp) -> Result<Vec<Span>, Error> {
        let db = self.0.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let now = Timestamp::now();
        let spans = rows::select(
            &db,
            "settled_ns >= ? AND EXISTS (SELECT 1 FROM sandbox_traces t WHERE sandbox = ? AND t.trace_id = spans.trace_id)
             AND NOT EXISTS (SELECT 1 FROM sent s WHERE collector = ? AND (s.trace_id, s.span_id) = (spans.trace_id, spans.span_id))
             LIMIT ?",
            params![nanoseconds(since.max(now - MEMORY)), sandbox, collector, BATCH],
        )?;
        for span in &spans {
            let mut insert = db.prepare_cached("INSERT INTO sent VALUES (?, ?, ?, ?)")?;
            insert.execute((collector, &span.trace_id, &span.span_id, nanoseconds(now)))?;
        }
        if !spans.is_empty() {
            db.execute("DELETE FROM sent WHERE time_ns < ?", [nanoseconds(now - MEMORY)])?;
        }
        db.commit()?;
        Ok(spans)
    }
}
