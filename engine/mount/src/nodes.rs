//! The node ids by which a guest refers to the files of a mount.
//!
//! An id stands for a path, and is also the inode number that the guest sees. An id is never reused for another file,
//! so it needs no reference count, and it means the same after the files have been restored or copied.

use std::collections::{BTreeMap, HashMap};

use belay_base::path::TreePath;
use bstr::{BStr, BString};
use rustix::fs::{FileType, Statx};
use serde::{Deserialize, Serialize};

pub(super) use super::saved::NodeId;

pub(super) const ROOT: NodeId = NodeId(1);

/// Identifies a host file by device, inode number and birth time. The birth time detects a reused inode number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Identity((u32, u32), u64, (i64, u32));

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Node {
    /// The file type bits of the mode.
    kind: u32,
    /// The node's names, each with its parent directory. Hard links have several, and a deleted file has none.
    pub names: Vec<(NodeId, BString)>,
    /// How many times the guest has the file open.
    pub opens: u32,
    /// The host file behind this node. After a restore it is `None` until the node is next used.
    #[serde(skip)]
    identity: Option<Identity>,
}

pub(super) struct Nodes {
    pub by_id: BTreeMap<NodeId, Node>,
    pub last: NodeId,
    children: HashMap<NodeId, HashMap<BString, NodeId>>,
    by_identity: HashMap<Identity, NodeId>,
}

impl Node {
    pub(super) fn is(&self, kind: FileType) -> bool {
        self.kind == kind.as_raw_mode()
    }

    /// Whether `stat` can belong to this node. Any directory matches a directory node, so that a program can keep
    /// working in a directory that was replaced.
    fn may_be(&self, stat: &Statx) -> bool {
        self.kind == kind(stat)
            && (self.is(FileType::Directory) || self.identity.is_none_or(|known| known == identity(stat)))
    }
}

impl Default for Nodes {
    fn default() -> Self {
        let root =
            Node { kind: FileType::Directory.as_raw_mode(), names: Vec::new(), opens: 0, identity: None };
        Self::new([(ROOT, root)].into(), ROOT)
    }
}

impl Nodes {
    pub(super) fn new(by_id: BTreeMap<NodeId, Node>, last: NodeId) -> Self {
        let mut children: HashMap<NodeId, HashMap<_, _>> = HashMap::new();
        for (&id, node) in &by_id {
            for (parent, name) in &node.names {
                children.entry(*parent).or_default().insert(name.clone(), id);
            }
        }
        Self { by_id, last, children, by_identity: HashMap::new() }
    }

    pub(super) fn child(&self, parent: NodeId, name: &BStr) -> Option<NodeId> {
        self.children.get(&parent)?.get(name).copied()
    }

    pub(super) fn names_in(&self, directory: NodeId) -> impl Iterator<Item = &BString> {
        self.children.get(&directory).into_iter().flat_map(HashMap::keys)
    }

    pub(super) fn children_of(&self, directory: NodeId) -> impl Iterator<Item = NodeId> {
        self.children.get(&directory).into_iter().flat_map(HashMap::values).copied()
    }

    /// For a newly booted guest, which has nothing open.
    pub(super) fn close_all(&mut self) {
        self.by_id.values_mut().for_each(|node| node.opens = 0);
        Vec::from_iter(self.by_id.keys().copied()).into_iter().for_each(|id| self.drop_if_unused(id));
    }

    /// The paths at which the node was last seen.
    pub(super) fn paths(&self, id: NodeId) -> Vec<TreePath> {
        let names = self.by_id.get(&id).map_or(&[][..], |node| &node.names);
        let named = names.iter().filter_map(|(parent, name)| Some(self.directory(*parent)?.join(name)));
        named.chain((id == ROOT).then(TreePath::default)).collect()
    }

    pub(super) fn directory(&self, id: NodeId) -> Option<TreePath> {
        self.by_id.get(&id).filter(|node| node.is(FileType::Directory))?;
        let way: Vec<_> = self.way_up(id).collect();
        (way.last().map_or(id, |(parent, _)| *parent) == ROOT)
            .then(|| way.iter().rev().fold(TreePath::default(), |path, (_, name)| path.join(name)))
    }

    /// Whether `stat` belongs to node `id`. If so, remembers that host file as the node's identity.
    pub(super) fn recognise(&mut self, id: NodeId, stat: &Statx) -> bool {
        let Some(node) = self.by_id.get_mut(&id).filter(|node| node.may_be(stat)) else { return false };
        if let Some(old) = node.identity.replace(identity(stat)) {
            self.by_identity.remove(&old);
        }
        self.by_identity.insert(identity(stat), id);
        true
    }

    /// Returns the node for the file that has just been found under `name`, and creates the node if necessary.
    pub(super) fn found(&mut self, parent: NodeId, name: &BStr, stat: &Statx) -> NodeId {
        if let Some(known) = self.child(parent, name).filter(|&known| self.recognise(known, stat)) {
            return known;
        }
        self.unlink(parent, name);
        // The file may be known under another name, as a hard link or because it was renamed on the host.
        let other = self.by_identity.get(&identity(stat)).copied().filter(|&other| {
            other != parent
                && self.way_up(parent).all(|(above, _)| *above != other)
                && self.recognise(other, stat)
        });
        let id = other.unwrap_or_else(|| {
            self.last.0 += 1;
            self.by_id
                .insert(self.last, Node { kind: kind(stat), names: Vec::new(), opens: 0, identity: None });
            self.recognise(self.last, stat);
            self.last
        });
        if stat.stx_nlink <= 1 || self.by_id[&id].is(FileType::Directory) {
            for (parent, name) in self.by_id[&id].names.clone() {
                self.take(parent, name.as_ref());
            }
        }
        self.name(id, parent, name);
        id
    }

    pub(super) fn unlink(&mut self, parent: NodeId, name: &BStr) {
        if let Some(id) = self.take(parent, name) {
            self.drop_if_unused(id);
        }
    }

    pub(super) fn rename(&mut self, from: (NodeId, &BStr), to: (NodeId, &BStr), exchange: bool) {
        // A rename between two hard links to the same file does nothing.
        if self.child(from.0, from.1) == self.child(to.0, to.1) {
            return;
        }
        let (moved, replaced) = (self.take(from.0, from.1), self.take(to.0, to.1));
        moved.into_iter().for_each(|moved| self.name(moved, to.0, to.1));
        match replaced {
            Some(other) if exchange => self.name(other, from.0, from.1),
            Some(gone) => self.drop_if_unused(gone),
            None => {}
        }
    }

    /// Forgets a node that has no name and is not open, along with the nodes that are known only below it.
    pub(super) fn drop_if_unused(&mut self, id: NodeId) {
        let mut pending = vec![id];
        while let Some(id) = pending.pop() {
            if id == ROOT || self.by_id.get(&id).is_none_or(|node| node.opens > 0 || !node.names.is_empty()) {
                continue;
            }
            let identity = self.by_id.remove(&id).and_then(|node| node.identity);
            identity.map(|identity| self.by_identity.remove(&identity));
            for (_, child) in self.children.remove(&id).into_iter().flatten() {
                self.by_id.entry(child).and_modify(|node| node.names.retain(|(parent, _)| *parent != id));
                pending.push(child);
            }
        }
    }

    /// The parents and names from `id` up to the root. The number of steps is limited to the number of nodes, because
    /// renames in both guest and host can create a cycle.
    fn way_up(&self, id: NodeId) -> impl Iterator<Item = &(NodeId, BString)> {
        let first_name = |id| self.by_id.get(&id)?.names.first();
        std::iter::successors(first_name(id), move |(parent, _)| first_name(*parent)).take(self.by_id.len())
    }

    fn name(&mut self, id: NodeId, parent: NodeId, name: &BStr) {
        self.by_id.entry(id).and_modify(|node| node.names.push((parent, name.into())));
        self.children.entry(parent).or_default().insert(name.into(), id);
    }

    fn take(&mut self, parent: NodeId, name: &BStr) -> Option<NodeId> {
        let id = self.children.get_mut(&parent)?.remove(name)?;
        self.by_id.get_mut(&id)?.names.retain(|(above, own)| (*above, own.as_ref()) != (parent, name));
        Some(id)
    }
}

fn kind(stat: &Statx) -> u32 {
    FileType::from_raw_mode(stat.stx_mode.into()).as_raw_mode()
}

fn identity(stat: &Statx) -> Identity {
    let born = (stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec);
    Identity((stat.stx_dev_major, stat.stx_dev_minor), stat.stx_ino, born)
}
