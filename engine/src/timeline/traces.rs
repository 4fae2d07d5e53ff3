//! Spans go when the checkpoints and steps that they describe do.

use std::collections::{BTreeMap, HashSet};

use belay_base::error::Result;

use super::Timeline;
use crate::sandbox::Sandbox;

impl Sandbox {
    /// `before` is the timeline from before checkpoints were removed.
    pub(super) fn thin_traces(&self, before: &Timeline) -> Result<()> {
        let now = self.timeline()?;
        let (kept, named) = (trace_ids(&now), trace_ids(before));
        let is_gone = |number| now.checkpoint(number).is_none();
        let by_time =
            BTreeMap::from_iter(before.checkpoints.iter().map(|own| (own.created_at, own.id.number())));
        let name = self.name.as_str();
        self.engine.with_spans(|spans| {
            let mut traces = spans.traces(name)?;
            // One that nothing names, such as a program's own, belongs to the checkpoint that came next.
            traces.retain(|trace| {
                let next = by_time.range(trace.start..).next();
                !kept.contains(&*trace.trace_id)
                    && (named.contains(&*trace.trace_id) || next.is_some_and(|(_, &number)| is_gone(number)))
            });
            spans.forget_traces(name, &Vec::from_iter(traces.into_iter().map(|trace| trace.trace_id)))
        })
    }
}

fn trace_ids(timeline: &Timeline) -> HashSet<&str> {
    let of_checkpoints = timeline.checkpoints.iter().map(|checkpoint| &checkpoint.trace_id);
    of_checkpoints
        .chain(timeline.commands.iter().map(|step| &step.trace_id))
        .flatten()
        .map(String::as_str)
        .collect()
}
