//! Adds whatever happens during a run to that run's trace.

use belay_base::error::Result;
use belay_catalog::Rows;
use belay_tracing::TraceContext;
use jiff::{SignedDuration, Timestamp};

use crate::sandbox::Sandbox;

/// A run with no new step for this long counts as over, since an agent that was killed never ends its run.
const GIVEN_UP_AFTER: SignedDuration = SignedDuration::from_hours(1);

/// Makes `span` a child of the caller's trace context, or else of the run in progress.
pub fn join_trace(sandbox: &Sandbox, span: tracing::Span) -> tracing::Span {
    let given = sandbox.engine.host.trace_parent.as_ref().map(TraceContext::trace_id);
    let run = tracing::Span::current().is_none().then(|| sandbox.read(active_run).ok()?).flatten();
    match run {
        Some((run, outer)) if given.is_none() || (given == outer && given != Some(run.trace_id())) => {
            run.adopt(&span);
            span
        }
        _ => sandbox.engine.continuing(span),
    }
}

/// The trace context of the step that an agent or a shell is running inside the sandbox. Between two steps, the context
/// of the agent's run. Call this in the sandbox's supervisor.
pub fn trace_inside(sandbox: &Sandbox) -> Result<Option<TraceContext>> {
    sandbox.read(|rows| {
        let of_step = rows.trace_of_awaited(std::process::id())?;
        of_step.map_or_else(|| Ok(active_run(rows)?.map(|(run, _)| run)), Ok)
    })
}

fn active_run(rows: Rows) -> Result<Option<(TraceContext, Option<String>)>> {
    rows.trace_of_active_run(Timestamp::now() - GIVEN_UP_AFTER)
}
