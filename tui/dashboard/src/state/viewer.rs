//! The diff of one file: how it is laid out, and which part is in view.

use std::sync::Arc;

use belay_base::path::TreePath;
use belay_themes::Palette;
use belay_tree::diff::ContentDiff;
use belay_view::document::{Document, Look, Shape};
use belay_view::syntax::Colours;
use belay_view::{Needle, Row};
use ratatui::layout::Rect;

use super::cursor::round_from;

/// How many rows stay in view above the target of a jump.
const LEAD: isize = 3;

/// What the viewer needs from the rest of the dashboard.
#[derive(Clone, Copy)]
pub(crate) struct Frame<'a> {
    pub(crate) area: Rect,
    pub(crate) wrap: bool,
    pub(crate) needle: Option<&'a Needle>,
    pub(crate) palette: &'a Palette,
}

pub(crate) struct Viewer {
    pub(crate) content: Arc<ContentDiff>,
    pub(super) path: TreePath,
    pub(super) colours: Colours,
    document: Document,
    shape: Shape,
    /// The first item in view, and how many of its rows are above the view.
    top: (usize, usize),
    pan: usize,
    /// The item that was last jumped to.
    landed: Option<usize>,
}

impl Viewer {
    pub(super) fn new(content: Arc<ContentDiff>, path: TreePath, shape: Shape, frame: Frame) -> Self {
        let document = Document::new(Arc::clone(&content), &shape, frame.palette);
        let mut viewer = Self {
            content,
            path,
            colours: Colours::default(),
            document,
            shape,
            top: (0, 0),
            pan: 0,
            landed: None,
        };
        viewer.landed = (0..viewer.document.len()).find(|&item| viewer.document.starts_hunk(item));
        // Scroll sideways to the first change only if it is far to the right, since that hides the starts of the lines.
        if let Some(item) = viewer.landed.filter(|&item| viewer.document.point_of_interest(item, None) > 200)
        {
            viewer.land(item, Frame { needle: None, ..frame });
        }
        viewer
    }

    /// Copies the scroll position and the opened folds from an older diff of the same file.
    pub(super) fn inherit(&mut self, older: &Self, frame: Frame) {
        self.shape.unfolded.clone_from(&older.shape.unfolded);
        self.document = Document::new(Arc::clone(&self.content), &self.shape, frame.palette);
        (self.top, self.pan, self.landed) = (older.top, older.pan, older.landed);
    }

    /// Lays the diff out again if `split` or `context` changed, or if `restyle` says that the palette changed.
    pub(super) fn reshape(&mut self, split: bool, context: usize, restyle: bool, frame: Frame) {
        if restyle || (self.shape.split, self.shape.context) != (split, context) {
            (self.shape.split, self.shape.context) = (split, context);
            self.rebuild(frame);
        }
        self.scroll(0, frame);
    }

    fn rebuild(&mut self, frame: Frame) {
        let rows =
            [Some(self.top.0).filter(|&top| top > 0), self.landed].map(|item| self.document.text_row(item?));
        self.document = Document::new(Arc::clone(&self.content), &self.shape, frame.palette);
        let [top, landed] = rows.map(|row| self.document.item_of(row?));
        (self.top, self.landed) = ((top.unwrap_or(0), 0), landed);
    }

    fn look<'a>(&'a self, frame: Frame<'a>) -> Look<'a> {
        let pan = if frame.wrap { 0 } else { self.pan };
        Look {
            width: frame.area.width.into(),
            wrap: frame.wrap,
            pan,
            colours: &self.colours,
            needle: frame.needle,
            palette: frame.palette,
        }
    }

    /// Returns the items in view, each with the range of its rows that is visible.
    fn window(&self, frame: Frame) -> Vec<(usize, std::ops::Range<usize>)> {
        let (mut room, mut skipped) = (usize::from(frame.area.height), self.top.1);
        let part = |item| {
            let height = (room > 0).then(|| self.document.height(item, self.look(frame)))?;
            let first = std::mem::take(&mut skipped).min(height - 1);
            let part = first..height.min(first + room);
            room -= part.len();
            Some((item, part))
        };
        (self.top.0..self.document.len()).map_while(part).collect()
    }

    pub(crate) fn rows(&self, frame: Frame) -> Vec<Row> {
        self.window(frame)
            .into_iter()
            .flat_map(|(item, part)| self.document.rows(item, part, self.look(frame)))
            .collect()
    }

    /// Returns how far down the view is, as a percentage. `None` if the whole diff fits.
    pub(crate) fn percent(&self, frame: Frame) -> Option<usize> {
        let last = self.window(frame).last()?.0 + 1;
        (self.top != (0, 0) || last < self.document.len()).then(|| last * 100 / self.document.len())
    }

    /// Returns the position `by` rows from the given one, limited to between the first row and just after the last.
    fn moved(&self, (mut item, mut row): (usize, usize), by: isize, frame: Frame) -> (usize, usize) {
        let (length, mut left) = (self.document.len(), by.unsigned_abs());
        let height = |item| self.document.height(item, self.look(frame));
        while by < 0 && left > row && item > 0 {
            left -= row;
            item -= 1;
            row = height(item);
        }
        if by < 0 {
            return (item, row.saturating_sub(left));
        }
        row = row.saturating_add(left);
        while item < length && row >= height(item) {
            row -= height(item);
            item += 1;
        }
        if item < length { (item, row) } else { (length, 0) }
    }

    pub(super) fn scroll(&mut self, by: isize, frame: Frame) {
        let lowest = self.moved((self.document.len(), 0), -(frame.area.height.max(1) as isize), frame);
        self.top = match by {
            isize::MAX => lowest,
            isize::MIN => (0, 0),
            _ => self
                .moved(if frame.wrap { self.top } else { (self.top.0, 0) }.min(lowest), by, frame)
                .min(lowest),
        };
        self.landed = self.landed.filter(|_| by == 0);
    }

    /// Scrolls sideways. Returns false if the view did not move: it is at the left edge, or lines are wrapped.
    pub(super) fn pan(&mut self, rightwards: bool, frame: Frame) -> bool {
        let (before, step) = (self.pan, self.document.stride(frame.area.width.into()).div_ceil(3));
        self.pan = if rightwards { self.pan + step } else { self.pan.saturating_sub(step) };
        !frame.wrap && self.pan != before
    }

    /// Opens the fold on the given row of the view. Without a row, opens the first fold in view.
    pub(super) fn unfold(&mut self, row: Option<u16>, frame: Frame) {
        let items = self.window(frame).into_iter().flat_map(|(item, part)| part.map(move |_| item));
        let mut wanted = items.zip(0..).filter(|(_, shown)| row.is_none_or(|row| row == *shown));
        if let Some(fold) = wanted.find_map(|(item, _)| self.document.fold_at(item)) {
            self.shape.unfolded.insert(fold);
            self.rebuild(frame);
        }
    }

    /// Jumps to the next hunk. Returns false if there is none in that direction.
    pub(super) fn next_hunk(&mut self, backwards: bool, frame: Frame) -> bool {
        let (from, is_hunk) =
            (self.landed.unwrap_or(self.top.0), |item: &usize| self.document.starts_hunk(*item));
        let found =
            if backwards { (0..from).rfind(is_hunk) } else { (from + 1..self.document.len()).find(is_hunk) };
        found.map(|item| self.land(item, frame)).is_some()
    }

    /// Jumps to the next match, wrapping round and opening any fold that hides it. Returns false if there is none.
    pub(super) fn next_match(&mut self, needle: &Needle, backwards: bool, frame: Frame) -> bool {
        for mut item in round_from(self.landed.unwrap_or(self.top.0), self.document.len(), backwards) {
            if let Some(row) = self.document.hidden_match(item, needle, backwards) {
                self.shape.unfolded.extend(self.document.fold_at(item));
                self.rebuild(frame);
                item = self.document.item_of(row).unwrap_or(0);
            }
            if self.document.texts(item).iter().any(|text| needle.is_in(text)) {
                self.land(item, frame);
                return true;
            }
        }
        false
    }

    fn land(&mut self, item: usize, frame: Frame) {
        let (column, stride) = (
            self.document.point_of_interest(item, frame.needle),
            self.document.stride(frame.area.width.into()),
        );
        self.pan = if column < stride * 9 / 10 { 0 } else { column - stride / 2 };
        self.top = self.moved((item, if frame.wrap { column / stride } else { 0 }), -LEAD, frame);
        self.scroll(0, frame);
        self.landed = Some(item);
    }
}
