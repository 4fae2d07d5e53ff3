//! Which spans a collector has yet to get.

use jiff::{SignedDuration, Timestamp};
use rusqlite::{TransactionBehavior, params};

use super::rows::{self, nanoseconds};
use super::{Error, SpanStore};
use crate::Span;

const BATCH: usize = 512;
/// No sender looks further back than this.
const MEMORY: SignedDuration = SignedDuration::from_mins(10);

impl SpanStore {
    /// Some of a sandbox's spans that have settled since `since`, and that nobody has claimed for `collector`.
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
