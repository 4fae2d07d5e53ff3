//! [`Row`], a line of styled text that can be measured, cut and wrapped.

use ratatui::style::Style;
use ratatui::text::{Line, Span};
use unicode_segmentation::UnicodeSegmentation;
use unicode_width::UnicodeWidthChar;

use super::text::{Needle, visible, width};

/// One line of styled text. All text for a terminal passes through a `Row`, which makes control characters visible.
#[derive(Clone, Debug, Default)]
pub struct Row {
    spans: Vec<Span<'static>>,
    width: usize,
}

impl Row {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn of(text: impl AsRef<str>, style: Style) -> Self {
        Self::new().and(text, style)
    }

    pub fn plain(text: impl AsRef<str>) -> Self {
        Self::of(text, Style::new())
    }

    #[must_use]
    pub fn and(mut self, text: impl AsRef<str>, style: Style) -> Self {
        self.push(text.as_ref(), style);
        self
    }

    #[must_use]
    pub fn text(self, text: impl AsRef<str>) -> Self {
        self.and(text, Style::new())
    }

    pub fn push(&mut self, text: &str, style: Style) {
        let text = visible(text);
        self.width += width(&text);
        match self.spans.last_mut() {
            _ if text.is_empty() => {}
            Some(last) if last.style == style => last.content.to_mut().push_str(&text),
            _ => self.spans.push(Span::styled(text.into_owned(), style)),
        }
    }

    #[must_use]
    pub fn then(mut self, other: Self) -> Self {
        self.width += other.width;
        self.spans.extend(other.spans);
        self
    }

    /// Joins the rows that are not empty, with `separator` between them.
    pub fn join(rows: impl IntoIterator<Item = Self>, separator: &Self) -> Self {
        rows.into_iter()
            .filter(|row| row.width > 0)
            .reduce(|all, row| all.then(separator.clone()).then(row))
            .unwrap_or_default()
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// Pads the row with spaces, or cuts it with an ellipsis, to exactly `columns`.
    #[must_use]
    pub fn fit(self, columns: usize) -> Self {
        let row = self.clip(columns);
        let padding = columns - row.width;
        row.text(" ".repeat(padding))
    }

    /// Cuts the row with an ellipsis if it is wider than `columns`.
    #[must_use]
    pub fn clip(self, columns: usize) -> Self {
        if self.width <= columns {
            return self;
        }
        let (kept, rest) = self.split_at(columns.saturating_sub(1));
        let style = rest.spans.first().map(|span| span.style).unwrap_or_default();
        if columns == 0 { kept } else { kept.and("…", style) }
    }

    /// Like [`clip`](Self::clip), but keeps the end of the row, where a path has its file name.
    #[must_use]
    pub fn clip_start(self, columns: usize) -> Self {
        let excess = self.width.saturating_sub(columns);
        if excess == 0 { self } else { Self::plain("…").then(self.split_at(excess + 2).1).clip(columns) }
    }

    /// Aligns this row to the left and `right` to the right of `columns`. If both do not fit, this row is cut first.
    #[must_use]
    pub fn between(self, right: Self, columns: usize) -> Self {
        let right = if right.width == 0 { right } else { Self::plain(" ").then(right).clip(columns) };
        self.fit(columns - right.width).then(right)
    }

    /// Splits the row in two, so that the first part is at most `columns` wide.
    pub fn split_at(self, columns: usize) -> (Self, Self) {
        let (mut left, mut right) = (Self::new(), Self::new());
        for span in self.spans {
            let mut room = if right.width == 0 { columns - left.width } else { 0 };
            let fitting = span
                .content
                .graphemes(true)
                .take_while(|grapheme| room.checked_sub(width(grapheme)).map(|left| room = left).is_some());
            let (head, tail) = span.content.split_at(fitting.map(str::len).sum());
            left.push(head, span.style);
            right.push(tail, span.style);
        }
        (left, right)
    }

    /// Wraps the row to `columns`, at spaces where possible. Later lines keep the first line's indent.
    pub fn wrap(mut self, columns: usize) -> Vec<Self> {
        let columns = columns.max(4);
        let indent = self.to_string().chars().take_while(|&c| c == ' ').count().min(columns / 4);
        let mut rows = Vec::new();
        while self.width > columns {
            let head = self.clone().split_at(columns).0.to_string();
            let at = head.rfind(' ').map(|blank| width(&head[..=blank])).filter(|&at| at > columns / 2);
            let (row, rest) = self.split_at(at.unwrap_or(columns));
            rows.push(row);
            self = Self::plain(" ".repeat(indent)).then(rest);
        }
        rows.push(self);
        rows
    }

    /// Applies `style` as the base style, which each span's own style overrides.
    #[must_use]
    pub fn on(mut self, style: Style) -> Self {
        self.spans.iter_mut().for_each(|span| span.style = style.patch(span.style));
        self
    }

    /// Applies `style` on top of each span's own style.
    #[must_use]
    pub fn over(mut self, style: Style) -> Self {
        self.spans.iter_mut().for_each(|span| span.style = span.style.patch(style));
        self
    }

    #[must_use]
    pub fn marking(self, needle: Option<&Needle>, style: Style) -> Self {
        let Some(needle) = needle else { return self };
        let mut marked = Self::new();
        for span in &self.spans {
            let mut from = 0;
            for found in needle.find(&span.content) {
                marked.push(&span.content[from..found.start], span.style);
                marked.push(&span.content[found.clone()], span.style.patch(style));
                from = found.end;
            }
            marked.push(&span.content[from..], span.style);
        }
        marked
    }

    /// Converts the row for ratatui, with a separate cell for each character that has a width. If both halves of a flag
    /// emoji shared a cell, terminals that do not join them would leave the second half on the screen.
    pub fn into_line(self) -> Line<'static> {
        let cells = |span: Span<'static>| {
            if span.content.is_ascii() {
                return vec![span];
            }
            let pieces =
                span.content.match_indices(|c: char| c.width() != Some(0)).map(|(start, _)| start).skip(1);
            let bounds: Vec<usize> = [0].into_iter().chain(pieces).chain([span.content.len()]).collect();
            bounds
                .windows(2)
                .map(|pair| Span::styled(span.content[pair[0]..pair[1]].to_owned(), span.style))
                .collect()
        };
        self.spans.into_iter().flat_map(cells).collect()
    }

    pub fn spans(&self) -> &[Span<'static>] {
        &self.spans
    }
}

impl std::fmt::Display for Row {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.spans.iter().try_for_each(|span| formatter.write_str(&span.content))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_characters_never_break_a_width() {
        for columns in 0..14 {
            let row = || Row::plain("a日本語").and("😀b\tc", Style::new().bold());
            assert_eq!(width(&row().fit(columns).to_string()), columns);
            assert_eq!(width(&row().between(row(), columns).to_string()), columns);
            assert!(row().clip_start(columns).width() <= columns);
            assert_eq!(row().wrap(columns).iter().map(Row::to_string).collect::<String>(), row().to_string());
        }
    }
}
