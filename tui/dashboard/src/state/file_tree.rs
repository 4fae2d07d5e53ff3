//! A diff's files as a tree with counts. Noise (package, git and cache files) comes last, in a folded group per kind.

use std::collections::HashMap;
use std::sync::Arc;

use belay_base::path::TreePath;
use belay_engine::diff_drivers::Assigned;
use belay_tree::changes::{Change, FileChange};
use belay_tree::diff::Diff;
use belay_tree::files::FileKind;
use belay_view::changes::{Tally, noise_counts};
use bstr::BStr;

use super::cursor::Outline;

/// A removed directory with more files than this starts folded.
const FOLD_ABOVE: usize = 30;
const MAX_DEPTH: usize = 256;

pub(crate) struct FileTree {
    pub(crate) diff: Arc<Diff>,
    pub(crate) tally: Tally,
    pub(crate) nodes: Vec<Node>,
    pub(crate) outline: Outline,
    pub(crate) drivers: Assigned,
}

pub(crate) struct Node {
    pub(crate) label: String,
    pub(crate) depth: usize,
    /// How many components the node's path has.
    parts: usize,
    /// The change to this node's own path, as an index into the diff's files.
    pub(crate) file: Option<usize>,
    /// For a directory or group, the counts of the changes inside it.
    pub(crate) tally: Option<Tally>,
    pub(crate) is_noise: bool,
    pub(crate) end: usize,
}

impl FileTree {
    pub(crate) fn new(diff: Arc<Diff>, drivers: Assigned) -> Self {
        let mut nodes = Vec::new();
        let those =
            |noise| (0..diff.files.len()).filter(|&file| diff.files[file].noise == noise).collect::<Vec<_>>();
        add(&mut nodes, &diff.files, &those(None), 0, 0);
        for (noise, count) in noise_counts(&diff.files) {
            let group = nodes.len();
            nodes.push(Node {
                label: format!("{count} {noise}"),
                depth: 0,
                parts: 0,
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
                || (node.file.is_some_and(|file| diff.files[file].change == Change::Removed)
                    && node.tally.is_some_and(|tally| tally.files() > FOLD_ABOVE))
        };
        let outline = Outline::new(nodes.iter().map(|node| (node.end, starts_folded(node))));
        let mut tally = Tally::of(&diff);
        let is_whole = |file: &&FileChange| {
            file.kind == FileKind::Dir && file.change != Change::Modified && drivers.contains_key(&file.path)
        };
        diff.files.iter().filter(is_whole).for_each(|file| tally.add(file.change));
        Self { tally, diff, nodes, outline, drivers }
    }

    /// The index of a node's file, unless the node is a directory or a group.
    pub(crate) fn file_at(&self, node: usize) -> Option<usize> {
        self.nodes.get(node).filter(|node| node.tally.is_none())?.file
    }

    /// The indices of the files at and below a node.
    pub(crate) fn files_below(&self, node: usize) -> impl Iterator<Item = usize> {
        (node..self.nodes[node].end).filter_map(|node| self.file_at(node))
    }

    pub(crate) fn node_of(&self, is_wanted: impl Fn(usize, &FileChange) -> bool) -> Option<usize> {
        self.nodes
            .iter()
            .position(|node| node.file.is_some_and(|file| is_wanted(file, &self.diff.files[file])))
    }

    /// A node's path. `None` for a group of noise.
    pub(crate) fn path_of(&self, node: usize) -> Option<TreePath> {
        let own = self.nodes.get(node).filter(|own| !own.is_noise)?;
        let first = &self.diff.files[self.nodes[node..own.end].iter().find_map(|node| node.file)?].path;
        first.ancestors().chain([first.clone()]).find(|path| path.parts().count() == own.parts)
    }

    /// Copies the folds and the scroll position of `older`, the tree that this one replaces.
    pub(super) fn inherit(&mut self, older: &Self) {
        let places: HashMap<_, _> =
            older.nodes.iter().enumerate().map(|(index, node)| ((node.depth, &node.label), index)).collect();
        self.outline.inherit(&older.outline, |node| {
            places.get(&(self.nodes[node].depth, &self.nodes[node].label)).copied()
        });
        self.outline.select(0);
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
                parts: files[file].path.parts().count(),
                file: Some(file),
                tally: None,
                is_noise: false,
                end: nodes.len() + 1,
            });
            (!is_directory || files[file].change == Change::Modified).then(|| total.add(files[file].change));
        }
        let Some((&first, &last)) = below.first().zip(below.last()) else { continue };
        // A chain of directories that each hold only the next one shares a single row.
        let leads_on =
            |index: usize| part(first, index) == part(last, index) && part(first, index + 1).is_some();
        let end = (shared + 1..).find(|&index| directory.is_some() || !leads_on(index)).unwrap_or(shared + 1);
        let label =
            (shared..end).filter_map(|index| part(first, index)).map(|name| format!("{name}/")).collect();
        let index = nodes.len();
        nodes.push(Node { label, depth, parts: end, file: directory, tally: None, is_noise: false, end: 0 });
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
