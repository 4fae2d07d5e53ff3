//! Renders one line of a file: measures its columns, styles it, and cuts it to fit.

use std::ops::Range;

use belay_themes::{Palette, Role};
use ratatui::style::Style;
use unicode_segmentation::UnicodeSegmentation;

use super::Row;
use super::text::{is_plain, visible_grapheme, width};

const TAB: usize = 4;

/// A line and its layers of style. Each later field is applied on top of the earlier ones.
pub(super) struct Code<'a> {
    pub(super) text: &'a str,
    pub(super) base: Style,
    pub(super) syntax: &'a [(u32, Option<Role>)],
    pub(super) emphasis: (&'a [Range<usize>], Style),
    pub(super) matches: &'a [Range<usize>],
}

/// Calls `visit` with each cell's column, byte offset and text, until it returns false. Returns the width walked.
fn walk(text: &str, mut visit: impl FnMut(usize, usize, &str) -> bool) -> usize {
    let mut column = 0;
    for (offset, grapheme) in text.grapheme_indices(true) {
        let shown = if grapheme == "\t" { "    "[column % TAB..].into() } else { visible_grapheme(grapheme) };
        for cell in shown.graphemes(true) {
            if !visit(column, offset, cell) {
                return column;
            }
            column += width(cell);
        }
    }
    column
}

pub(super) fn columns(text: &str) -> usize {
    if is_plain(text) { text.len() } else { walk(text, |_, _, _| true) }
}

impl Code<'_> {
    /// Returns `count` rows of `stride` columns, from column `first`. A wide character may make a row one column wider.
    pub(super) fn rows(&self, first: usize, stride: usize, count: usize, palette: &Palette) -> Vec<Row> {
        let mut rows = vec![Row::new(); count];
        let end = first + stride * count;
        let mut put = |column: usize, offset: usize, cell: &str| {
            if (first..end).contains(&column) {
                let row = &mut rows[(column - first) / stride];
                // Pad with a space if a wide character began just left of the view and was skipped.
                if count == 1 && row.width() < column - first {
                    row.push(" ", self.base);
                }
                row.push(cell, self.style_at(offset, palette));
            }
            column < end
        };
        if is_plain(self.text) {
            for offset in first..end.min(self.text.len()) {
                put(offset, offset, &self.text[offset..=offset]);
            }
        } else {
            walk(self.text, put);
        }
        rows
    }

    fn style_at(&self, offset: usize, palette: &Palette) -> Style {
        let covers = |ranges: &[Range<usize>]| {
            ranges
                .get(ranges.partition_point(|range| range.end <= offset))
                .is_some_and(|range| range.start <= offset)
        };
        let role = self.syntax[..self.syntax.partition_point(|run| run.0 as usize <= offset)]
            .last()
            .and_then(|run| run.1);
        let layers = [
            role.map(|role| palette[role]),
            covers(self.emphasis.0).then_some(self.emphasis.1),
            covers(self.matches).then(|| palette[Role::Match]),
        ];
        layers.into_iter().flatten().fold(self.base, Style::patch)
    }
}
