//! Deletes the spans of checkpoints and steps that have been removed.

use std::collections::{BTreeMap, HashSet};

use belay_base::error::Result;
use belay_catalog::timeline::Timeline;

use crate::sandbox::Sandbox;

/// Deletes the traces of removed checkpoints and steps. `before` is the timeline from before the removal.
pub(super) fn thin_traces(sandbox: &Sandbox, before: &Timeline) -> Result<()> {
    let now = sandbox.timeline()?;
    let (kept, named) = (trace_ids(&now), trace_ids(before));
    let is_gone = |number| now.checkpoint(number).is_none();
    let by_time = BTreeMap::from_iter(before.checkpoints.iter().map(|own| (own.created_at, own.id.number())));
    let name = sandbox.name.as_str();
    sandbox.engine.with_spans(|spans| {
        let mut traces = spans.traces(name)?;
        // A trace that no checkpoint or step refers to, such as a program's own, belongs to the next checkpoint.
        traces.retain(|trace| {
            let next = by_time.range(trace.start..).next();
            !kept.contains(&*trace.trace_id)
                && (named.contains(&*trace.trace_id) || next.is_some_and(|(_, &number)| is_gone(number)))
        });
        spans.forget_traces(name, &Vec::from_iter(traces.into_iter().map(|trace| trace.trace_id)))
    })
}

fn trace_ids(timeline: &Timeline) -> HashSet<&str> {
    let of_checkpoints = timeline.checkpoints.iter().map(|checkpoint| &checkpoint.trace_id);
    of_checkpoints
        .chain(timeline.steps.iter().map(|step| &step.trace_id))
        .flatten()
        .map(String::as_str)
        .collect()
}
