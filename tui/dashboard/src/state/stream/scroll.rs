//! Moves the cursor and the view through the stream.

use std::ops::Range;

use belay_themes::Palette;
use belay_view::Needle;
use belay_view::document::Look;
use ratatui::layout::Rect;

use super::{Stream, Viewer};

/// How many rows stay in view around the cursor. The first row in view is covered by the pinned header.
const MARGIN: usize = 3;
/// How many sections are loaded beyond each edge of the view.
const READ_AHEAD: usize = 3;
const FAR_RIGHT: usize = 200;
/// How many rows an error takes, in place of a file's diff.
pub(crate) const ERROR_ROWS: usize = 3;

/// What the stream needs from the rest of the dashboard.
#[derive(Clone, Copy)]
pub(crate) struct Frame<'a> {
    /// The area for the files' lines, without the columns of the cursor and of blame.
    pub(crate) area: Rect,
    pub(crate) wrap: bool,
    pub(crate) needle: Option<&'a Needle>,
    pub(crate) palette: &'a Palette,
}

/// A row of the screen, in the stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    /// The section, as a node of the tree.
    pub(crate) node: usize,
    /// 0 for the header. The viewer's items follow from 1.
    pub(crate) item: usize,
    /// The row within an item that is wrapped.
    pub(crate) row: usize,
}

/// A place in a file that may not be loaded yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Landing {
    /// The header, unless the first change is so far to the right that it would not be seen.
    Start,
    FirstHunk,
    LastHunk,
    End,
    /// A side, and the index of a line there.
    Line(usize, u32),
    /// The first match of the search, or the last.
    Match {
        backwards: bool,
    },
}

impl Stream {
    /// The sections after `node`, or those before it, nearest first.
    pub(crate) fn sections(&self, node: usize, backwards: bool) -> impl Iterator<Item = usize> {
        let shown = &self.tree.outline.shown;
        let (before, after) = (
            &shown[..shown.partition_point(|&own| own < node)],
            &shown[shown.partition_point(|&own| own <= node)..],
        );
        let (before, after) = if backwards { (before, &[][..]) } else { (&[][..], after) };
        before.iter().rev().chain(after).copied().filter(|&node| self.is_section(node))
    }

    fn is_section(&self, node: usize) -> bool {
        self.tree.nodes.get(node).is_some_and(|own| own.tally.is_none() || self.tree.outline.is_folded(node))
    }

    /// How many items a section has. A file that is not loaded has one in place of its diff.
    fn items(&self, node: usize) -> usize {
        1 + match self.open_file(node).map(|file| self.loaded(file)) {
            None => 0,
            Some(None) => 1,
            Some(Some(loaded)) => loaded.as_ref().map_or(ERROR_ROWS, |viewer| viewer.document.len()),
        }
    }

    pub(crate) fn look<'a>(&self, viewer: &'a Viewer, frame: Frame<'a>) -> Look<'a> {
        let pan = if frame.wrap { 0 } else { self.pan };
        Look {
            width: frame.area.width.into(),
            wrap: frame.wrap,
            pan,
            colours: &viewer.colours,
            needle: frame.needle,
            palette: frame.palette,
        }
    }

    fn height(&self, at: Position, frame: Frame) -> usize {
        let viewer = frame.wrap.then(|| self.viewer(at.node)).flatten().filter(|_| at.item > 0);
        viewer.map_or(1, |viewer| viewer.document.height(at.item - 1, self.look(viewer, frame)))
    }

    /// The nearest position that exists. A section can shrink, or be hidden in a fold.
    fn valid(&self, at: Position, frame: Frame) -> Position {
        if !self.is_section(at.node) || self.tree.outline.shown.binary_search(&at.node).is_err() {
            let holder =
                self.sections(at.node, true).next().filter(|&above| self.tree.nodes[above].end > at.node);
            let node = holder
                .or_else(|| self.sections(at.node, false).next())
                .or_else(|| self.sections(at.node, true).next());
            return Position { node: node.unwrap_or(0), item: 0, row: 0 };
        }
        let at = Position { item: at.item.min(self.items(at.node) - 1), ..at };
        Position { row: at.row.min(self.height(at, frame) - 1), ..at }
    }

    /// The first row of the next item, or of the previous one.
    fn neighbour(&self, Position { node, item, .. }: Position, backwards: bool) -> Option<Position> {
        let (node, item) = match backwards {
            true if item > 0 => (node, item - 1),
            true => self.sections(node, true).next().map(|node| (node, self.items(node) - 1))?,
            false if item + 1 < self.items(node) => (node, item + 1),
            false => (self.sections(node, false).next()?, 0),
        };
        Some(Position { node, item, row: 0 })
    }

    /// The position `by` rows from `at`, or else the first or the last one.
    fn moved(&self, mut at: Position, by: isize, frame: Frame) -> Position {
        let (backwards, mut left) = (by < 0, by.unsigned_abs());
        loop {
            let room = if backwards { at.row } else { self.height(at, frame) - 1 - at.row };
            let step = left.min(room);
            at.row = if backwards { at.row - step } else { at.row + step };
            let Some(next) = self.neighbour(at, backwards).filter(|_| left > room) else { return at };
            left -= room + 1;
            at = Position { row: if backwards { self.height(next, frame) - 1 } else { 0 }, ..next };
        }
    }

    fn end(&self, frame: Frame) -> Position {
        let node = self.sections(usize::MAX, true).next().unwrap_or(0);
        self.valid(Position { node, item: usize::MAX, row: usize::MAX }, frame)
    }

    /// The items in view, each with the range of its rows that is visible.
    pub(crate) fn window(&self, frame: Frame) -> Vec<(Position, Range<usize>)> {
        let mut room = usize::from(frame.area.height);
        let part = |at: Position| {
            let part = at.row..(room > 0).then(|| self.height(at, frame))?.min(at.row + room);
            room -= part.len();
            Some((at, part))
        };
        let first = (!self.is_empty()).then(|| self.valid(self.top, frame));
        std::iter::successors(first, |&at| self.neighbour(at, false)).map_while(part).collect()
    }

    /// The open files that are in view, and then those next to the view. Also returns how many are in view.
    pub(in crate::state) fn near_files(&self, frame: Frame) -> (Vec<usize>, usize) {
        let mut nodes = Vec::from_iter(self.window(frame).iter().map(|(at, _)| at.node));
        nodes.dedup();
        let mut files = Vec::from_iter(nodes.iter().filter_map(|&node| self.open_file(node)));
        let in_view = files.len();
        for (edge, backwards) in [(nodes.last(), false), (nodes.first(), true)] {
            let beyond = edge.into_iter().flat_map(|&node| self.sections(node, backwards).take(READ_AHEAD));
            files.extend(beyond.filter_map(|node| self.open_file(node)));
        }
        (files, in_view)
    }

    /// Puts a section at the top of the view. An open directory stands for the first section in it.
    pub(in crate::state) fn go_to(&mut self, node: usize, landing: Option<Landing>) {
        if node < self.tree.nodes.len() {
            self.tree.outline.point_at(node);
            let section = Some(node)
                .filter(|&node| self.is_section(node))
                .or_else(|| self.sections(node, false).next());
            self.cursor = Position { node: section.unwrap_or(node), item: 0, row: 0 };
            (self.top, self.anchor, self.landing, self.pan) = (self.cursor, None, landing, 0);
        }
    }

    pub(in crate::state) fn go_to_first(&mut self, landing: Landing) {
        self.go_to(0, None);
        self.go_to(self.cursor.node, Some(landing));
    }

    /// Whether the cursor is on the first section's header.
    pub(in crate::state) fn is_at_start(&self) -> bool {
        self.cursor.item == 0 && !(0..self.cursor.node).any(|node| self.is_section(node))
    }

    /// Goes to what is selected in the tree.
    pub(in crate::state) fn follow_tree(&mut self) {
        self.tree.outline.selected().into_iter().for_each(|node| self.go_to(node, Some(Landing::Start)));
    }

    /// Moves the cursor, and the tree's selection with it.
    pub(in crate::state) fn put_cursor(&mut self, at: Position, landing: Option<Landing>) {
        self.anchor = self.anchor.filter(|_| at.node == self.cursor.node);
        (self.cursor, self.landing) = (at, landing);
        self.tree.outline.point_at(at.node);
    }

    pub(in crate::state) fn step(&mut self, by: isize, frame: Frame) {
        if self.is_empty() {
            return;
        }
        let own = |item| self.valid(Position { item, row: item, ..self.cursor }, frame);
        let mut to = match by {
            isize::MAX => self.end(frame),
            isize::MIN => self.valid(Position::default(), frame),
            _ => self.moved(self.cursor, by, frame),
        };
        // A selection stays within its file.
        if self.anchor.is_some() {
            to = to.max(Position { row: 0, ..own(1) }).min(own(usize::MAX));
        }
        // A page moves the view as far as the cursor.
        if (2..isize::MAX.unsigned_abs()).contains(&by.unsigned_abs()) {
            self.top = self.moved(self.top, by, frame).min(self.lowest_top(frame).max(self.top));
        }
        let came_from_below = (by == isize::MAX || by < 0) && to.item > 0 && self.viewer(to.node).is_none();
        self.put_cursor(to, came_from_below.then_some(Landing::End));
    }

    fn lowest_top(&self, frame: Frame) -> Position {
        self.moved(self.end(frame), 1 - frame.area.height.max(1) as isize, frame)
    }

    /// Moves the cursor to its landing place if its file has arrived, and scrolls the cursor into view.
    pub(in crate::state) fn settle(&mut self, frame: Frame) {
        if self.is_empty() {
            return;
        }
        (self.top, self.cursor) = (self.valid(self.top, frame), self.valid(self.cursor, frame));
        let is_awaited = self.open_file(self.cursor.node).is_some_and(|file| self.loaded(file).is_none());
        if let Some(landing) = self.landing.take_if(|_| !is_awaited) {
            self.land(landing, frame);
        }
        self.anchor = self.anchor.filter(|_| self.line().is_some());
        let height = usize::from(frame.area.height).max(1);
        let margin = MARGIN.min((height - 1) / 2);
        let earliest =
            self.moved(self.cursor, -((height - 1 - margin) as isize), frame).min(self.lowest_top(frame));
        // A header needs nothing above it.
        let header = Position { item: 0, row: 0, ..self.cursor };
        let latest = self.moved(self.cursor, -(margin as isize), frame).max(header);
        self.top = self.valid(self.top, frame).max(earliest).min(latest);
    }

    fn land(&mut self, landing: Landing, frame: Frame) {
        let Some(viewer) = self.viewer(self.cursor.node) else { return };
        let (document, mut all) = (&viewer.document, 0..viewer.document.len());
        let item = match landing {
            Landing::Start => all
                .find(|&item| document.starts_hunk(item))
                .filter(|&item| document.point_of_interest(item, None) > FAR_RIGHT),
            Landing::FirstHunk => all.find(|&item| document.starts_hunk(item)),
            Landing::LastHunk => all.rfind(|&item| document.starts_hunk(item)),
            Landing::End => return self.cursor.item = all.end,
            Landing::Line(side, line) => document.item_of(side, line),
            Landing::Match { backwards } => {
                self.cursor.item = if backwards { all.end + 1 } else { 0 };
                frame.needle.map(|needle| self.next_match(needle, backwards, frame));
                return self.cursor = self.valid(self.cursor, frame);
            }
        };
        item.into_iter().for_each(|item| self.show_item(item, frame));
    }

    /// Puts the cursor on an item of its file, and scrolls to the item's first match or changed word.
    fn show_item(&mut self, item: usize, frame: Frame) {
        let Some(Viewer { document, .. }) = self.viewer(self.cursor.node) else { return };
        let (column, stride) =
            (document.point_of_interest(item, frame.needle), document.stride(frame.area.width.into()));
        self.pan = if column < stride * 9 / 10 { 0 } else { column - stride / 2 };
        self.put_cursor(
            Position { item: item + 1, row: if frame.wrap { column / stride } else { 0 }, ..self.cursor },
            None,
        );
        self.cursor = self.valid(self.cursor, frame);
        // Show what follows too, unless the item is already in the upper part of the view.
        if self.moved(self.top, frame.area.height as isize * 2 / 3, frame) < self.cursor {
            self.top =
                self.moved(self.cursor, -(frame.area.height as isize / 4), frame).min(self.lowest_top(frame));
        }
    }

    /// Scrolls sideways. Returns false if the view did not move: it is at the left edge, or lines are wrapped.
    pub(in crate::state) fn pan(&mut self, rightwards: bool, frame: Frame) -> bool {
        let (before, step) = (self.pan, usize::from(frame.area.width).div_ceil(6));
        self.pan = if rightwards { self.pan + step } else { self.pan.saturating_sub(step) };
        !frame.wrap && self.pan != before
    }

    /// The viewer's items after the cursor, or those before it, nearest first.
    fn items_beyond(&self, backwards: bool) -> impl Iterator<Item = usize> + use<> {
        let length = self.viewer(self.cursor.node).map_or(0, |viewer| viewer.document.len());
        let (before, after) = if backwards {
            (0..self.cursor.item.saturating_sub(1).min(length), 0..0)
        } else {
            (0..0, self.cursor.item..length)
        };
        before.rev().chain(after)
    }

    /// Goes to the next hunk, in this file or in the next open one. Returns false if there is none.
    pub(in crate::state) fn next_hunk(&mut self, backwards: bool, frame: Frame) -> bool {
        let starts_hunk = |&item: &usize| {
            self.viewer(self.cursor.node).is_some_and(|viewer| viewer.document.starts_hunk(item))
        };
        if let Some(item) = self.items_beyond(backwards).find(starts_hunk) {
            self.show_item(item, frame);
            return true;
        }
        let next = self.sections(self.cursor.node, backwards).find(|&node| self.open_file(node).is_some());
        let landing = if backwards { Landing::LastHunk } else { Landing::FirstHunk };
        next.map(|node| self.put_cursor(Position { node, item: 0, row: 0 }, Some(landing))).is_some()
    }

    /// Goes to the next match in the cursor's file, and opens any fold that hides it. Returns false if there is none.
    pub(in crate::state) fn next_match(&mut self, needle: &Needle, backwards: bool, frame: Frame) -> bool {
        let Some(viewer) = self.viewer(self.cursor.node) else { return false };
        let matching = |item: usize| match viewer.document.hidden_match(item, needle, backwards) {
            Some(row) => Some((item, viewer.text()?.rows[row].new)),
            None => viewer.document.texts(item).iter().any(|text| needle.is_in(text)).then_some((item, None)),
        };
        let Some((item, hidden)) = self.items_beyond(backwards).find_map(matching) else { return false };
        match hidden {
            Some(line) => {
                self.unfold(item, frame.palette);
                self.land(Landing::Line(belay_view::document::NEW, line), frame);
            }
            None => self.show_item(item, frame),
        }
        true
    }
}
