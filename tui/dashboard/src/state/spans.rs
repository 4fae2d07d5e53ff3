//! The trace in view: what is folded, and how far it is zoomed.

use std::collections::HashMap;

use belay_tracing::Span;
use belay_view::waterfall::{Scale, Trace};
use jiff::Timestamp;

use super::cursor::Outline;

const MAX_ZOOM: f64 = 65_536.0;

pub(crate) struct Spans {
    pub(super) id: String,
    pub(crate) trace: Trace,
    pub(crate) outline: Outline,
    pub(crate) zoom: f64,
    /// The left edge of the view, in milliseconds from the start of the trace.
    start: f64,
}

impl Spans {
    /// Creates the view. If `older` shows the same trace, its selection, folds and zoom are kept.
    pub(super) fn new(id: String, trace: Trace, older: Option<Self>) -> Self {
        let outline = Outline::new(trace.nodes.iter().map(|node| (node.end, false)));
        let mut spans = Self { id, trace, outline, zoom: 1.0, start: 0.0 };
        if let Some(older) = older.filter(|older| older.id == spans.id) {
            let places: HashMap<&str, usize> = older
                .trace
                .nodes
                .iter()
                .enumerate()
                .map(|(index, node)| (&*node.span.span_id, index))
                .collect();
            spans
                .outline
                .inherit(&older.outline, |node| places.get(&*spans.trace.nodes[node].span.span_id).copied());
            spans.select(older.selected().map_or("", |span| &span.span_id));
            (spans.zoom, spans.start) = (older.zoom, older.start);
        }
        spans
    }

    pub(crate) fn selected(&self) -> Option<&Span> {
        self.outline.selected().map(|node| &self.trace.nodes[node].span)
    }

    pub(super) fn select(&mut self, span_id: &str) {
        self.outline
            .select(self.trace.nodes.iter().position(|node| node.span.span_id == span_id).unwrap_or(0));
    }

    pub(super) fn seek(&mut self, backwards: bool, is_wanted: impl Fn(&Span) -> bool) -> bool {
        self.outline.seek(backwards, |node| is_wanted(&self.trace.nodes[node].span))
    }

    /// Returns the checkpoint id recorded on the selected span, or else on an ancestor, or else on a descendant.
    pub(super) fn checkpoint(&self) -> Option<&str> {
        let (nodes, selected) = (&self.trace.nodes, self.outline.selected()?);
        let above = std::iter::successors(Some(selected), |&node| self.outline.parent(node));
        above
            .chain((selected..nodes[selected].end).rev())
            .find_map(|node| nodes[node].span.attributes.get(belay_tracing::CHECKPOINT)?.as_str())
    }

    pub(crate) fn scale(&self, now: Timestamp, width: usize) -> Scale {
        let (whole, length) = (self.trace.length(now), self.trace.length(now) / self.zoom);
        Scale { start: self.start.clamp(0.0, whole - length), length, now, width }
    }

    /// Zooms, and centres the view on the selected span. Shows the span's start if the span does not fit.
    pub(super) fn zoom_by(&mut self, factor: f64, now: Timestamp) {
        self.zoom = (self.zoom * factor).clamp(1.0, MAX_ZOOM);
        let (start, end) = self.selected().map(|span| self.trace.extent(span, now)).unwrap_or_default();
        self.start = start.min((start + end - self.scale(now, 0).length) / 2.0);
    }

    pub(super) fn pan(&mut self, rightwards: bool, now: Timestamp) {
        let scale = self.scale(now, 0);
        self.start = scale.start + scale.length * if rightwards { 0.25 } else { -0.25 };
    }
}
