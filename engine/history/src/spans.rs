//! Runs work inside a trace span.

use belay_base::error::Result;

/// Runs `work` inside `span`, and marks the span as failed if `work` fails.
pub fn traced<T>(span: tracing::Span, work: impl FnOnce() -> Result<T>) -> Result<T> {
    span.in_scope(work).inspect_err(|error| belay_tracing::mark_failed(&span, error))
}
