//! A trace as a tree of bars under a ruler.

use std::collections::HashMap;

use belay_themes::{Palette, Role};
use belay_tracing::{Span, Status};
use jiff::Timestamp;

use super::Row;
use super::words::duration;

const DURATION_COLUMNS: usize = 8;
const TICK_SPACING: usize = 12;

/// A trace's spans in depth-first order: each span before its children, and siblings by start time.
pub struct Trace {
    pub nodes: Vec<Node>,
    pub origin: Timestamp,
    /// The latest start or end of any span, in milliseconds from `origin`, the start of the first span.
    last_known: f64,
    pub is_running: bool,
}

pub struct Node {
    pub span: Span,
    pub depth: usize,
    /// The index after this node's last descendant.
    pub end: usize,
    /// Whether the span is on the critical path: had it been quicker, the whole trace would have been quicker.
    is_critical: bool,
}

/// The part of a trace's time that is in view, in milliseconds from its origin.
#[derive(Clone, Copy)]
pub struct Scale {
    pub start: f64,
    pub length: f64,
    pub now: Timestamp,
    pub width: usize,
}

impl Scale {
    /// Returns the width for the spans' names, and the width for their bars.
    fn columns(self) -> (usize, usize) {
        let names = (self.width * 3 / 10).clamp(16, 48).min(self.width);
        (names, self.width.saturating_sub(names + DURATION_COLUMNS + 2))
    }
}

impl Trace {
    /// Builds the tree. `spans` must be sorted by start. A span with a missing parent, or in a cycle, becomes a root.
    pub fn new(spans: Vec<Span>) -> Self {
        let index: HashMap<&str, usize> =
            spans.iter().enumerate().map(|(index, span)| (span.span_id.as_str(), index)).collect();
        let (mut children, mut roots) = (vec![Vec::new(); spans.len()], Vec::new());
        for (child, span) in spans.iter().enumerate() {
            span.parent_span_id
                .as_deref()
                .and_then(|parent| index.get(parent))
                .map_or(&mut roots, |&parent| &mut children[parent])
                .push(child);
        }
        let origin = spans.first().map(|span| span.start).unwrap_or_default();
        let last = spans.iter().map(|span| span.end.unwrap_or(span.start)).max().unwrap_or(origin);
        let is_running = spans.iter().any(|span| span.end.is_none());
        let critical = critical_path(&spans, &roots, &children);

        let mut waiting: Vec<Option<Span>> = spans.into_iter().map(Some).collect();
        let mut pending: Vec<(usize, usize)> =
            roots.into_iter().chain(0..waiting.len()).rev().map(|root| (root, 0)).collect();
        let (mut nodes, mut open): (Vec<Node>, Vec<usize>) = (Vec::with_capacity(waiting.len()), Vec::new());
        while let Some((index, depth)) = pending.pop() {
            let Some(span) = waiting[index].take() else { continue };
            let position = nodes.len();
            open.drain(depth..).for_each(|closed| nodes[closed].end = position);
            open.push(position);
            nodes.push(Node { span, depth, end: waiting.len(), is_critical: critical[index] });
            pending.extend(children[index].iter().rev().map(|&child| (child, depth + 1)));
        }
        Self { nodes, origin, last_known: milliseconds(origin, last), is_running }
    }

    /// Returns the trace's length in milliseconds, which grows while a span is running.
    pub fn length(&self, now: Timestamp) -> f64 {
        self.last_known.max(if self.is_running { milliseconds(self.origin, now) } else { 0.0 }).max(0.001)
    }

    /// A span's start and end, in milliseconds from the origin.
    pub fn extent(&self, span: &Span, now: Timestamp) -> (f64, f64) {
        (
            milliseconds(self.origin, span.start),
            milliseconds(self.origin, span.end.unwrap_or(now).max(span.start)),
        )
    }

    pub fn ruler(scale: Scale, palette: &Palette) -> Row {
        let (names, bars) = scale.columns();
        // Choose a round interval between ticks: 1, 2 or 5 times a power of ten.
        let least = scale.length * TICK_SPACING as f64 / bars.max(1) as f64;
        let power = 10_f64.powf(least.log10().floor());
        let step = [1.0, 2.0, 5.0]
            .into_iter()
            .map(|factor| factor * power)
            .find(|&step| step >= least)
            .unwrap_or(10.0 * power);
        let (unit, suffix) = if scale.start + scale.length >= 2000.0 { (1000.0, "s") } else { (1.0, "ms") };
        let decimals = (-(step / unit).log10().floor()).max(0.0) as usize;
        let mut ticks = Row::new();
        for time in ((scale.start / step).ceil() as u64..).map(|tick| tick as f64 * step).take(bars) {
            let (column, label) = (
                ((time - scale.start) / scale.length * bars as f64) as usize,
                format!("{:.decimals$}{suffix}", time / unit),
            );
            if column >= ticks.width() && column.saturating_add(label.len()) < bars {
                ticks = ticks.fit(column).and("▏", palette[Role::Border]).and(label, palette[Role::Dim]);
            }
        }
        Row::new().fit(names + DURATION_COLUMNS + 2).then(ticks).fit(scale.width)
    }

    /// Renders one span's row. With `critical_only`, a span that is not on the critical path is drawn faintly.
    pub fn row(
        &self,
        index: usize,
        is_folded: bool,
        critical_only: bool,
        scale: Scale,
        palette: &Palette,
    ) -> Row {
        let Node { span, depth, end, is_critical } = &self.nodes[index];
        let (names, bars) = scale.columns();
        let is_faint = critical_only && !is_critical;
        let role = match span.name.as_str() {
            _ if span.status == Status::Error => Role::Removed,
            _ if is_faint => Role::Dim,
            _ if span.origin.is_some() => Role::Accent,
            _ if span.attributes.get("process.executable.name").is_some() => Role::Added,
            "checkpoint" => Role::Focus,
            "rewind" | "redo" | "restore" => Role::Changed,
            _ if *depth == 0 => Role::Renamed,
            _ => Role::Dim,
        };
        let fold = match *end > index + 1 {
            true if is_folded => "▸ ",
            true => "▾ ",
            false => "  ",
        };
        let name = Row::of(" ".repeat((depth * 2).min(names / 2)) + fold, palette[Role::Dim])
            .and(if span.status == Status::Error { "✗ " } else { "" }, palette[Role::Error])
            .and(
                span.service().map(|service| format!("{service} ")).unwrap_or_default(),
                palette[if is_faint { Role::Dim } else { Role::Accent }],
            )
            .and(&span.name, if is_faint { palette[Role::Dim] } else { ratatui::style::Style::new() });

        let (start, stop) = self.extent(span, scale.now);
        let took = format!("{}{}", duration(stop - start), if span.end.is_none() { "…" } else { "" });
        let column = |time: f64| (time - scale.start) / scale.length * bars as f64;
        let bar = if column(stop) < 0.0 {
            "‹".to_owned()
        } else if column(start) > bars as f64 {
            format!("{:>bars$}", "›")
        } else {
            let first = (column(start).max(0.0) as usize).min(bars.saturating_sub(1));
            // The bar is less than a full row high, so that the bars of neighbouring spans do not touch.
            let body = match (column(stop).min(bars as f64) - column(start).max(0.0)).round() as usize {
                0 => "▏".to_owned(),
                cells => if is_faint { "░" } else { "▆" }.repeat(cells),
            };
            " ".repeat(first) + &body
        };
        name.fit(names)
            .and(format!("{took:>DURATION_COLUMNS$}  "), palette[Role::Dim])
            .then(Row::of(bar, palette[role]).split_at(bars).0)
            .fit(scale.width)
    }
}

pub fn milliseconds(from: Timestamp, to: Timestamp) -> f64 {
    to.duration_since(from).as_secs_f64() * 1000.0
}

/// Marks the spans on the critical path. Among siblings, it takes the span that ended last, then the last span that
/// ended before that one began, and so on. It does the same among the children of each span taken.
fn critical_path(spans: &[Span], roots: &[usize], children: &[Vec<usize>]) -> Vec<bool> {
    let mut critical = vec![false; spans.len()];
    let end = |index: usize| spans[index].end.unwrap_or(Timestamp::MAX);
    let mut pending = vec![roots.to_vec()];
    while let Some(mut siblings) = pending.pop() {
        siblings.sort_by_key(|&index| std::cmp::Reverse(end(index)));
        let mut limit = Timestamp::MAX;
        for index in siblings {
            if end(index) <= limit {
                critical[index] = true;
                limit = spans[index].start;
                pending.push(children[index].clone());
            }
        }
    }
    critical
}

/// A span's status, attributes and events.
pub fn details(trace: &Trace, span: &Span, palette: &Palette) -> Vec<Row> {
    let pair = |indent: &str, key: &str, value: &serde_json::Value| {
        Row::of(format!("{indent}{key} "), palette[Role::Dim])
            .text(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    };
    let mut rows: Vec<Row> =
        span.status_message.iter().map(|message| Row::of(message, palette[Role::Error])).collect();
    rows.extend(span.attributes.iter().map(|(key, value)| pair("", key, value)));
    rows.extend(
        span.origin.iter().flat_map(|origin| origin.resource.iter()).map(|(key, value)| pair("", key, value)),
    );
    rows.extend(span.links.iter().map(|link| Row::of("link ", palette[Role::Dim]).text(&link.trace_id)));
    for event in &span.events {
        rows.push(
            Row::of(
                format!("◆ {} ", duration(milliseconds(trace.origin, event.time))),
                palette[Role::Changed],
            )
            .text(&event.name),
        );
        rows.extend(event.attributes.iter().map(|(key, value)| pair("  ", key, value)));
    }
    rows
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(name: &str, parent: &str, start: i64, end: i64) -> Span {
        Span {
            trace_id: "4bf92f3577b34da6a3ce929d0e0e4736".to_owned(),
            span_id: name.to_owned(),
            parent_span_id: Some(parent.to_owned()),
            name: name.to_owned(),
            start: Timestamp::from_millisecond(start).unwrap(),
            end: Timestamp::from_millisecond(end).ok(),
            ..Span::default()
        }
    }

    #[test]
    fn orphans_and_cycles_become_roots_and_the_critical_path_skips_what_ran_beside_it() {
        let spans = [
            ("root", "gone", 0, 100),
            ("first", "root", 0, 40),
            ("beside", "root", 30, 60),
            ("last", "root", 45, 99),
            ("x", "y", 50, 51),
            ("y", "x", 51, 52),
        ];
        let trace = Trace::new(spans.map(|(name, parent, start, end)| span(name, parent, start, end)).into());
        let found: Vec<_> = trace
            .nodes
            .iter()
            .map(|node| (node.span.name.as_str(), node.depth, node.end, node.is_critical))
            .collect();
        let expected = [
            ("root", 0, 4, true),
            ("first", 1, 2, true),
            ("beside", 1, 3, false),
            ("last", 1, 4, true),
            ("x", 0, 6, false),
            ("y", 1, 6, false),
        ];
        assert_eq!(found, expected);
    }
}
