//! Finds the changes that the host made in a machine's mounts: the changes at paths that the guest did not write.

use std::collections::HashSet;

use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_tree::files::pair_by_name;
use belay_tree::snapshot::{Body, Entry};
use belay_tree::view::FolderView;
use serde::{Deserialize, Serialize};

use crate::sandbox::Sandbox;

/// Beyond this many paths, whole directories, or even all paths, count as written by the guest. The limit keeps the
/// list within one message frame.
const MAX_PATHS: usize = 50_000;

/// The paths that a guest has written in its mounts, as the machine names them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Written {
    paths: HashSet<TreePath>,
    /// The paths that count as written together with everything below them.
    trees: HashSet<TreePath>,
}

impl Written {
    pub fn add(&mut self, path: TreePath) {
        self.paths.insert(path);
        self.bound();
    }

    pub fn add_tree(&mut self, top: TreePath) {
        self.trees.insert(top);
        self.bound();
    }

    /// Adds all the paths of `other`, which are relative to `place`.
    pub fn add_all(&mut self, other: &Self, place: &TreePath) {
        self.paths.extend(other.paths.iter().map(|path| place.below(path)));
        self.trees.extend(other.trees.iter().map(|path| place.below(path)));
        self.bound();
    }

    fn bound(&mut self) {
        if self.paths.len() + self.trees.len() > MAX_PATHS {
            // A package manager fills a few directories. Mark those as written, so that other paths stay distinct.
            let shorten =
                |path: &TreePath| path.ancestors().find(|own| own.parts().count() <= 2).unwrap_or_default();
            let tops = HashSet::<TreePath>::from_iter(self.paths.iter().chain(&self.trees).map(shorten));
            let trees = if tops.len() < MAX_PATHS / 2 { tops } else { HashSet::from([TreePath::default()]) };
            *self = Self { paths: HashSet::new(), trees };
        }
    }
}

/// The topmost changed paths in the mount at `place` at and below which the guest has written nothing.
pub fn host_edits(
    place: &TreePath,
    [old, new]: [&FolderView; 2],
    written: &Written,
) -> Result<Vec<TreePath>> {
    let touched = written.paths.iter().chain(&written.trees).flat_map(TreePath::ancestors).collect();
    let mut search = Search { old, new, place, written, touched, found: Vec::new() };
    if !written.trees.iter().any(|top| place.starts_with(top)) {
        search.compare(place.clone(), [Some(&old.snapshot.root), Some(&new.snapshot.root)])?;
    }
    Ok(search.found)
}

struct Search<'a> {
    old: &'a FolderView,
    new: &'a FolderView,
    place: &'a TreePath,
    written: &'a Written,
    /// The paths that the guest wrote, and the directories above them.
    touched: HashSet<TreePath>,
    found: Vec<TreePath>,
}

impl Search<'_> {
    fn compare(&mut self, path: TreePath, sides: [Option<&Entry>; 2]) -> Result<()> {
        let is_written_link = |entry: &&Entry| matches!(&entry.body, Body::File { link: Some(first), .. } if self.touched.contains(&self.place.below(first)));
        if matches!(sides, [Some(a), Some(b)] if a.differs_only_in_times(b))
            || self.written.trees.contains(&path)
            || sides.iter().flatten().any(is_written_link)
        {
            return Ok(());
        }
        if !self.touched.contains(&path) {
            self.found.push(path);
            return Ok(());
        }
        let list =
            |view: &FolderView, side: Option<&Entry>| side.map(|entry| view.entries(&entry.body)).transpose();
        let [old, new] =
            [list(self.old, sides[0])?.unwrap_or_default(), list(self.new, sides[1])?.unwrap_or_default()];
        for (a, b) in pair_by_name(Vec::from_iter(&*old), Vec::from_iter(&*new), |entry| &entry.name) {
            a.or(b).map_or(Ok(()), |child| self.compare(path.join(&child.name), [a, b]))?;
        }
        Ok(())
    }
}

/// Records the host's edits between checkpoint `number` and its parent. `written` is what the guest wrote then.
pub fn note_host_edits(sandbox: &Sandbox, number: CheckpointNumber, written: &Written) -> Result<()> {
    let (store, mounts) = (&sandbox.engine.store, sandbox.folders());
    let Some(parent) = sandbox.checkpoint_at(number)?.parent.filter(|_| !mounts.is_empty()) else {
        return Ok(());
    };
    let (old, new, mut paths) = (sandbox.state(parent.number())?, sandbox.state(number)?, Vec::new());
    for mount in mounts {
        paths.extend(host_edits(
            &mount.place,
            [&mount.view(store, &old)?, &mount.view(store, &new)?],
            written,
        )?);
    }
    if paths.is_empty() {
        return Ok(());
    }
    sandbox.write(|rows| rows.set_host_edits(number, &paths))
}
