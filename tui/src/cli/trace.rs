use belay_engine::Result;
use belay_tracing::TraceSummary;
use jiff::Timestamp;

use super::Session;
use super::args::TraceCommand;
use crate::view::Row;
use crate::view::waterfall::{Scale, Trace};
use crate::view::words::{age, duration};

pub(super) fn run(session: &Session, command: TraceCommand) -> Result<()> {
    let (console, now) = (&session.console, Timestamp::now());
    match command {
        TraceCommand::Ls(named) => {
            let traces = session.find(&named.name)?.traces()?;
            let row = |trace: &TraceSummary| {
                let started = format!("{} ago", age(trace.start, now));
                [
                    trace.trace_id.clone(),
                    started,
                    duration(trace.duration_ms),
                    trace.spans.to_string(),
                    trace.name.clone(),
                ]
                .map(Row::plain)
            };
            console.result(&traces, || {
                console.table(["TRACE", "STARTED", "TOOK", "SPANS", "NAME"], traces.iter().map(row))
            });
        }
        TraceCommand::Show { trace_id } => {
            let spans = session.engine.trace(&trace_id)?;
            console.result(&spans, || {
                let trace = Trace::new(spans.clone());
                let scale = Scale { start: 0.0, length: trace.length(now), now, width: console.columns() };
                console.line(Trace::ruler(scale, &console.palette));
                (0..trace.nodes.len())
                    .for_each(|index| console.line(trace.row(index, false, false, scale, &console.palette)));
            });
        }
    }
    Ok(())
}
