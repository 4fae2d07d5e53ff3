//! Finds the changed paths by walking two trees side by side, and skips subtrees that are known to be the same.

pub mod noise;
mod renames;

use std::collections::HashSet;

use belay_base::error::{Context, Error, Result};
use belay_base::path::TreePath;
use belay_base::progress::Reporter;
pub use noise::{Noise, is_cache, is_noise};
pub use renames::detect_renames;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use crate::files::{FileKind, Files, Handle, LeftOut, Node, pair_by_name};
use crate::view::have_comparable_ids;

/// Limits the memory that deeply nested directories on a guest's disk can make the walk use.
const MAX_PATH_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Change {
    Added,
    Removed,
    Modified,
    Renamed,
    /// Only the mode, owner or extended attributes changed. A new time alone does not count as a change.
    Metadata,
}

/// One changed path. A path whose kind changed, say from a file to a directory, is listed twice: removed, then added.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FileChange {
    #[serde(flatten, serialize_with = "TreePath::as_path_field")]
    pub path: TreePath,
    pub change: Change,
    pub kind: FileKind,
    #[serde(flatten, serialize_with = "as_old_path_field")]
    pub old_path: Option<TreePath>,
    #[serde(skip)]
    pub old: Option<Node>,
    #[serde(skip)]
    pub new: Option<Node>,
    /// Set if the change is noise, which a diff only counts unless the user asks to see it.
    pub noise: Option<Noise>,
}

/// For `#[serde(flatten, serialize_with)]` on a field named `old_path`.
pub fn as_old_path_field<S: Serializer>(path: &Option<TreePath>, serializer: S) -> Result<S::Ok, S::Error> {
    let mut map = serializer.serialize_map(None)?;
    match path {
        Some(path) => path.write_json("old_path", &mut map),
        None => map.serialize_entry("old_path", &()),
    }?;
    map.end()
}

impl FileChange {
    /// The file's path in the old tree. It differs from `path` only for a rename.
    pub fn source(&self) -> &TreePath {
        self.old_path.as_ref().unwrap_or(&self.path)
    }
}

#[derive(Default)]
pub struct Changes {
    pub files: Vec<FileChange>,
    pub left_out: Vec<LeftOut>,
}

/// Lists the paths that differ between two trees. `is_same` is a shortcut: it returns true if two nodes are known to
/// have the same contents, and may return false when it cannot tell.
pub fn walk_changes(
    old: &Files,
    new: &Files,
    is_same: &dyn Fn(&Node, &Node) -> bool,
    reporter: &dyn Reporter,
) -> Result<Changes> {
    let mut changes = Changes::default();
    let mut entered = [HashSet::new(), HashSet::new()];
    let mut pending = vec![(old.root.clone(), Some(old.tree.root()?), Some(new.tree.root()?))];
    while let Some((path, before, after)) = pending.pop() {
        let reasons = [&before, &after].map(|node| node.as_ref().and_then(|node| node.left_out));
        if let Some(reason) = reasons[1].or(reasons[0]) {
            if reasons.contains(&None) {
                changes.left_out.push(LeftOut { path, reason });
            }
            continue;
        }
        let (kind, change, descend) = match (&before, &after) {
            (Some(a), Some(b)) if a.kind != b.kind => {
                pending.extend([(path.clone(), None, after), (path, before, None)]);
                continue;
            }
            (Some(a), Some(b)) => {
                let is_same = is_same(a, b);
                let differs = a.kind != FileKind::Dir && !is_same && !have_same_bytes((old, a), (new, b))?;
                let metadata = a.differs_in_metadata(b).then_some(Change::Metadata);
                (a.kind, if differs { Some(Change::Modified) } else { metadata }, !is_same)
            }
            (Some(gone), None) => (gone.kind, Some(Change::Removed), true),
            (None, Some(made)) => (made.kind, Some(Change::Added), true),
            (None, None) => continue,
        };
        if kind == FileKind::Dir && descend {
            reporter.step("comparing files", changes.files.len() as u64, None)?;
            let mut list = |side: usize, files: &Files, node: &Option<Node>| match node {
                Some(Node { handle: Handle::Inode(number), .. })
                    if !entered[side].insert(*number) || path.as_bytes().len() > MAX_PATH_BYTES =>
                {
                    Err(Error::machine(
                        "the machine's filesystem has a directory inside itself, or nested too deeply",
                    ))
                }
                Some(node) => files.list(node),
                None => Ok(Vec::new()),
            };
            let first = pending.len();
            for (a, b) in pair_by_name(list(0, old, &before)?, list(1, new, &after)?, |(name, _)| name) {
                let path =
                    a.as_ref().or(b.as_ref()).map_or_else(TreePath::default, |(name, _)| path.join(name));
                pending.push((path, a.map(|(_, node)| node), b.map(|(_, node)| node)));
            }
            pending[first..].reverse();
        }
        if let Some(change) = change {
            changes.files.push(FileChange {
                noise: noise::by_name(&path),
                path,
                change,
                kind,
                old_path: None,
                old: before,
                new: after,
            });
        }
    }
    Ok(changes)
}

pub fn have_same_bytes((old, a): (&Files, &Node), (new, b): (&Files, &Node)) -> Result<bool> {
    let digest = |files: &Files, file: &Node| {
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(files.open(file)?).map(|hasher| hasher.finalize()).doing("read a saved file")
    };
    match have_comparable_ids(a, b) {
        _ if a.size != b.size => Ok(false),
        true => Ok(old.tree.content_id(a)? == new.tree.content_id(b)?),
        false => Ok(digest(old, a)? == digest(new, b)?),
    }
}
