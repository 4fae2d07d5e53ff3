//! The selection and scroll position in a list, and in a tree with folds.

use std::ops::Range;

/// A list's selected row, and the first row in view.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    pub(crate) at: usize,
    top: usize,
}

impl Cursor {
    pub(super) fn step(&mut self, by: isize, length: usize) {
        self.at = self.at.saturating_add_signed(by).min(length.saturating_sub(1));
    }

    /// Scrolls just enough to show the selection, with a row or two around it.
    pub(super) fn reveal(&mut self, height: u16, length: usize) {
        let height = usize::from(height).max(1);
        let margin = ((height - 1) / 4).min(2);
        self.step(0, length);
        self.top = self
            .top
            .max((self.at + margin + 1).saturating_sub(height))
            .min(self.at.saturating_sub(margin))
            .min(length.saturating_sub(height));
    }

    pub(crate) fn window(self, height: u16, length: usize) -> Range<usize> {
        self.top.min(length)..(self.top + usize::from(height)).min(length)
    }

    /// Selects the row that is `offset` below the top of the view, if there is one.
    pub(super) fn click(&mut self, offset: u16, length: usize) {
        self.at = Some(self.row_at(offset)).filter(|&row| row < length).unwrap_or(self.at);
    }

    pub(super) fn row_at(self, offset: u16) -> usize {
        self.top + usize::from(offset)
    }
}

/// Yields every index below `length` once, starting next to `from` and wrapping round at the end.
pub(super) fn round_from(from: usize, length: usize, backwards: bool) -> impl Iterator<Item = usize> {
    (1..=length).map(move |step| (from % length + if backwards { length - step } else { step }) % length)
}

/// A tree in depth-first order, some of whose nodes are folded.
#[derive(Default)]
pub(crate) struct Outline {
    /// For each node, the index after its last descendant.
    ends: Vec<usize>,
    folded: Vec<bool>,
    /// The nodes that no fold hides.
    pub(crate) shown: Vec<usize>,
    pub(crate) cursor: Cursor,
}

impl Outline {
    /// `nodes` gives, for each node, the index after its last descendant and whether it starts folded.
    pub(super) fn new(nodes: impl Iterator<Item = (usize, bool)>) -> Self {
        let (ends, folded) = nodes.unzip();
        let mut outline = Self { ends, folded, ..Self::default() };
        outline.select(0);
        outline
    }

    pub(crate) fn selected(&self) -> Option<usize> {
        self.shown.get(self.cursor.at).copied()
    }

    pub(crate) fn is_folded(&self, node: usize) -> bool {
        self.folded[node]
    }

    pub(super) fn has_children(&self, node: usize) -> bool {
        self.ends[node] > node + 1
    }

    pub(super) fn parent(&self, node: usize) -> Option<usize> {
        (0..node).rfind(|&above| self.ends[above] > node)
    }

    pub(super) fn set_folded(&mut self, node: usize, folded: bool) {
        self.folded[node] = folded && self.has_children(node);
        self.select(node);
    }

    /// Copies the folds and the cursor from `older`. `counterpart` maps a node to the same node in `older`.
    pub(super) fn inherit(&mut self, older: &Self, counterpart: impl Fn(usize) -> Option<usize>) {
        for node in (0..self.ends.len()).filter(|&node| self.ends[node] > node + 1) {
            self.folded[node] = counterpart(node).map_or(self.folded[node], |old| older.folded[old]);
        }
        self.cursor = older.cursor;
    }

    /// Selects `node`, and opens any folds that hide it.
    pub(super) fn select(&mut self, node: usize) {
        self.shown.clear();
        let mut next = 0;
        while next < self.ends.len() {
            self.folded[next] &= !(next < node && node < self.ends[next]);
            self.shown.push(next);
            next = if self.folded[next] { self.ends[next] } else { next + 1 };
        }
        self.cursor.at = self.shown.binary_search(&node).unwrap_or(0);
    }

    /// Like [`select`](Self::select), but cheaper for a node that is shown already.
    pub(super) fn point_at(&mut self, node: usize) {
        match self.shown.binary_search(&node) {
            Ok(row) => self.cursor.at = row,
            Err(_) => self.select(node),
        }
    }

    pub(super) fn step(&mut self, by: isize) {
        self.cursor.step(by, self.shown.len());
    }

    /// Selects the next node that `is_wanted` accepts, even inside a fold. Returns false if there is none.
    pub(super) fn seek(&mut self, backwards: bool, is_wanted: impl Fn(usize) -> bool) -> bool {
        let found = round_from(self.selected().unwrap_or(0), self.ends.len(), backwards)
            .find(|&node| is_wanted(node));
        found.map(|node| self.select(node)).is_some()
    }
}
