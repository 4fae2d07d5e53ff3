//! A diff's files as a tree with counts. Noise (package, git and cache files) comes last, in a folded group per kind.

use std::collections::HashMap;
use std::sync::Arc;

use belay_tree::changes::{Change, FileChange};
use belay_tree::diff::Diff;
use belay_tree::files::FileKind;
use belay_view::changes::{Tally, noise_counts};
use bstr::BStr;

use super::cursor::Outline;

/// An added or removed directory with more files than this starts folded.
const FOLD_ABOVE: usize = 30;
const MAX_DEPTH: usize = 256;

pub(crate) struct FileTree {
    pub(crate) diff: Arc<Diff>,
    pub(crate) tally: Tally,
    pub(crate) nodes: Vec<Node>,
    pub(crate) outline: Outline,
    /// The width that the rows need, not counting the files inside noise groups.
    pub(super) width: u16,
}

pub(crate) struct Node {
    pub(crate) label: String,
    pub(crate) depth: usize,
    /// The change to this node's own path, as an index into the diff's files.
    pub(crate) file: Option<usize>,
    /// For a directory or group, the counts of the changes inside it.
    pub(crate) tally: Option<Tally>,
    pub(crate) is_noise: bool,
    pub(crate) end: usize,
}

impl FileTree {
    pub(crate) fn new(diff: Arc<Diff>) -> Self {
        let mut nodes = Vec::new();
        let those =
            |noise| (0..diff.files.len()).filter(|&file| diff.files[file].noise == noise).collect::<Vec<_>>();
        add(&mut nodes, &diff.files, &those(None), 0, 0);
        for (noise, count) in noise_counts(&diff.files) {
            let group = nodes.len();
            nodes.push(Node {
                label: format!("{count} {noise}"),
                depth: 0,
                file: None,
                tally: Some(Tally::default()),
                is_noise: true,
                end: 0,
            });
            add(&mut nodes, &diff.files, &those(Some(noise)), 0, 1);
            nodes[group].end = nodes.len();
        }
        let starts_folded = |node: &Node| {
            node.is_noise
                || (node.file.is_some() && node.tally.is_some_and(|tally| tally.files() > FOLD_ABOVE))
        };
        let mut outline = Outline::new(nodes.iter().map(|node| (node.end, starts_folded(node))));
        // Select the first modified file, which is more likely to matter than the first name in the alphabet.
        let shown = |wanted: &dyn Fn(&FileChange) -> bool| {
            outline.shown.iter().position(|&node| {
                nodes[node].tally.is_none() && nodes[node].file.is_some_and(|file| wanted(&diff.files[file]))
            })
        };
        outline.cursor.at =
            shown(&|file| file.change == Change::Modified).or_else(|| shown(&|_| true)).unwrap_or(0);
        let signal =
            nodes.iter().take_while(|node| !node.is_noise).chain(nodes.iter().filter(|node| node.is_noise));
        let needed = signal
            .map(|node| 2 * node.depth + node.label.len() + if node.tally.is_some() { 8 } else { 4 })
            .max();
        Self { tally: Tally::of(&diff), width: needed.unwrap_or(0).min(100) as u16, diff, nodes, outline }
    }

    /// The selected file, unless a directory or group is selected.
    pub(crate) fn file(&self) -> Option<usize> {
        self.outline.selected().map(|node| &self.nodes[node]).filter(|node| node.tally.is_none())?.file
    }

    /// Selects the same path as in `older`, the tree that this one replaces. With `same_folds`, copies its folds too.
    pub(super) fn inherit(&mut self, older: &Self, same_folds: bool) {
        let kept = older.file().map(|file| &older.diff.files[file].path);
        let same_file = self
            .nodes
            .iter()
            .position(|node| node.file.is_some_and(|file| Some(&self.diff.files[file].path) == kept));
        let mut selected = same_file.or(self.outline.selected());
        if same_folds {
            let places: HashMap<_, _> = older
                .nodes
                .iter()
                .enumerate()
                .map(|(index, node)| ((node.depth, &node.label), index))
                .collect();
            let counterpart =
                |node: usize| places.get(&(self.nodes[node].depth, &self.nodes[node].label)).copied();
            self.outline.inherit(&older.outline, counterpart);
            selected = same_file
                .or((0..self.nodes.len()).find(|&node| counterpart(node) == older.outline.selected()))
                .or(selected);
        }
        self.outline.select(selected.unwrap_or(0));
    }

    /// Selects the next file that no fold hides. Returns false if there is none.
    pub(super) fn next_file(&mut self, backwards: bool) -> bool {
        let (shown, at) = (&self.outline.shown, self.outline.cursor.at);
        let is_file = |&row: &usize| self.nodes[shown[row]].tally.is_none();
        let found = if backwards { (0..at).rfind(is_file) } else { (at + 1..shown.len()).find(is_file) };
        found.map(|row| self.outline.cursor.at = row).is_some()
    }
}

/// Adds nodes for the `chosen` files, and returns their total counts. The files are in depth-first order, and their
/// paths have the first `shared` components in common.
fn add(nodes: &mut Vec<Node>, files: &[FileChange], chosen: &[usize], shared: usize, depth: usize) -> Tally {
    let part = |file: usize, index: usize| -> Option<&BStr> { files[file].path.parts().nth(index) };
    let mut total = Tally::default();
    for group in chosen.chunk_by(|&a, &b| part(a, shared) == part(b, shared)) {
        let (own, below): (Vec<usize>, Vec<usize>) =
            group.iter().partition(|&&file| part(file, shared + 1).is_none());
        let directory =
            own.iter().copied().find(|&file| files[file].kind == FileKind::Dir && !below.is_empty());
        for file in own.into_iter().filter(|&file| Some(file) != directory) {
            let is_directory = files[file].kind == FileKind::Dir;
            let label = format!("{}{}", files[file].path.name(), if is_directory { "/" } else { "" });
            nodes.push(Node {
                label,
                depth,
                file: Some(file),
                tally: None,
                is_noise: false,
                end: nodes.len() + 1,
            });
            (!is_directory).then(|| total.add(files[file].change));
        }
        let Some((&first, &last)) = below.first().zip(below.last()) else { continue };
        // A chain of directories that each hold only the next one shares a single row.
        let leads_on =
            |index: usize| part(first, index) == part(last, index) && part(first, index + 1).is_some();
        let end = (shared + 1..).find(|&index| directory.is_some() || !leads_on(index)).unwrap_or(shared + 1);
        let label =
            (shared..end).filter_map(|index| part(first, index)).map(|name| format!("{name}/")).collect();
        let index = nodes.len();
        nodes.push(Node { label, depth, file: directory, tally: None, is_noise: false, end: 0 });
        // A guest can nest directories without limit, so anything below `MAX_DEPTH` is only counted.
        let tally = if depth < MAX_DEPTH {
            add(nodes, files, &below, end, depth + 1)
        } else {
            Tally { other: below.len(), ..Tally::default() }
        };
        (nodes[index].tally, nodes[index].end) = (Some(tally), nodes.len());
        (total.added, total.changed, total.removed) =
            (total.added + tally.added, total.changed + tally.changed, total.removed + tally.removed);
    }
    total
}
