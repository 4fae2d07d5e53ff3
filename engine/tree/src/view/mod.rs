//! A folder's snapshot as a [`Tree`].

pub mod layer;
pub mod unsaved;

use std::sync::Arc;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_store::{Hash, Store, encode};
use bstr::{BStr, BString};
use jiff::Timestamp;
use lru::LruCache;
use parking_lot::Mutex;

use super::snapshot::{Body, Entry, Snapshot};
use crate::files::{Chunks, FileKind, Files, Handle, Node, Tree};
use crate::view::unsaved::Unsaved;

const CACHED_LISTINGS: std::num::NonZeroUsize = std::num::NonZeroUsize::new(64).unwrap();

pub struct FolderView {
    store: Arc<Store>,
    directory: usize,
    pub snapshot: Snapshot,
    pub unsaved: Arc<Unsaved>,
    /// For a container's layer: the parts that `snapshot` is merged from.
    pub layer: Option<Arc<layer::Layer>>,
    /// A cache of directory listings, since lookups of many paths pass through the same few directories.
    listings: Mutex<LruCache<Hash, Arc<Vec<Entry>>>>,
}

impl FolderView {
    /// Opens the stored snapshot `hash`, which holds the paths outside the folder that a step named.
    pub fn of_outside(store: &Arc<Store>, hash: Hash) -> Result<Self> {
        Ok(Self::new(store, 0, store.get_value(hash)?, Arc::default()))
    }

    pub fn new(store: &Arc<Store>, directory: usize, snapshot: Snapshot, unsaved: Arc<Unsaved>) -> Self {
        Self {
            store: Arc::clone(store),
            directory,
            snapshot,
            unsaved,
            layer: None,
            listings: Mutex::new(LruCache::new(CACHED_LISTINGS)),
        }
    }

    /// Returns a view of `snapshot` that shares this view's store and unsaved data.
    pub fn with_snapshot(&self, snapshot: Snapshot) -> Self {
        Self::new(&self.store, self.directory, snapshot, Arc::clone(&self.unsaved))
    }

    /// Returns a view whose root is `root`, one of this view's directories.
    pub fn with_root(&self, root: Entry) -> Self {
        self.with_snapshot(Snapshot {
            root,
            exists: true,
            has_rights: self.snapshot.has_rights,
            left_out: Vec::new(),
        })
    }

    /// The index of this directory among those of its sandbox.
    pub fn index(&self) -> usize {
        self.directory
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Finds the entry at `path`, without following symlinks.
    pub fn entry(&self, path: &TreePath) -> Result<Option<Entry>> {
        self.entry_below(&self.snapshot.root, path)
    }

    pub fn entry_below(&self, top: &Entry, path: &TreePath) -> Result<Option<Entry>> {
        let mut here = top.clone();
        for name in path.parts() {
            let entries = self.entries(&here.body)?;
            match entries.binary_search_by(|entry| BStr::new(&entry.name).cmp(name)) {
                Ok(index) => here = entries[index].clone(),
                Err(_) => return Ok(None),
            }
        }
        Ok(Some(here))
    }

    /// Turns this view into a [`Files`] that holds only this snapshot, with its root at `place`.
    pub fn into_files(self, place: &TreePath) -> Files {
        Files { tree: Arc::new(self), root: place.clone() }
    }

    /// Reads a directory's entries. Empty if `body` is not a directory.
    pub fn entries(&self, body: &Body) -> Result<Arc<Vec<Entry>>> {
        let &Body::Dir { listing, .. } = body else { return Ok(Arc::default()) };
        if let Some(entries) = self.listings.lock().get(&listing) {
            return Ok(Arc::clone(entries));
        }
        let unsaved = self.unsaved.listing(listing);
        let entries: Arc<Vec<Entry>> = Arc::new(unsaved.unwrap_or_else(|| self.store.get_value(listing))?);
        self.listings.lock().put(listing, Arc::clone(&entries));
        Ok(entries)
    }

    /// Reads a whole file into memory. Meant for small files.
    pub fn read(&self, file: &Entry) -> Result<Vec<u8>> {
        Ok(self.chunks_of(&file.body)?.collect::<Result<Vec<_>>>()?.concat())
    }

    /// A file's bytes, or a link's target.
    pub fn chunks_of(&self, body: &Body) -> Result<Chunks<'_>> {
        match *body {
            Body::File { content, size, .. } => match self.unsaved.chunks(content, size)? {
                Some(chunks) => Ok(chunks),
                None => Ok(Box::new(content.chunks(&self.store, size)?)),
            },
            Body::Symlink(ref target) => Ok(Box::new(std::iter::once(Ok(target.to_vec())))),
            _ => Ok(Box::new(std::iter::empty())),
        }
    }
}

impl Tree for FolderView {
    fn is_partial_at(&self, _: &TreePath) -> bool {
        self.layer.is_some()
    }

    fn root(&self) -> Result<Node> {
        Ok(node(self.directory, &self.snapshot.root))
    }

    fn list(&self, directory: &Node) -> Result<Vec<(BString, Node)>> {
        Ok(self
            .entries(body(directory))?
            .iter()
            .map(|entry| (entry.name.clone(), node(self.directory, entry)))
            .collect())
    }

    fn child(&self, directory: &Node, name: &BStr) -> Result<Option<Node>> {
        let entries = self.entries(body(directory))?;
        Ok(entries
            .binary_search_by(|entry| BStr::new(&entry.name).cmp(name))
            .ok()
            .map(|index| node(self.directory, &entries[index])))
    }

    fn chunks(&self, node: &Node) -> Result<Chunks<'_>> {
        self.chunks_of(body(node))
    }

    fn content_id(&self, node: &Node) -> Result<Hash> {
        Ok(match body(node) {
            Body::File { content, .. } => content.hash(),
            Body::Symlink(target) => Hash::of(target),
            _ => Hash::ZERO,
        })
    }
}

/// Whether two directories have the same contents, ignoring times.
pub fn same_subtree(old: &Node, new: &Node) -> bool {
    matches!((body(old), body(new)), (Body::Dir { shape: a, .. }, Body::Dir { shape: b, .. }) if a == b)
}

/// Whether two files with the same bytes would have the same [`Tree::content_id`].
pub(crate) fn have_comparable_ids(old: &Node, new: &Node) -> bool {
    match (body(old), body(new)) {
        (Body::File { content: a, .. }, Body::File { content: b, .. }) => a.is_cut_like(*b),
        _ => true,
    }
}

fn body(node: &Node) -> &Body {
    match &node.handle {
        Handle::Saved(_, body) => body,
        // A node from another kind of tree is treated like a pipe, which has no bytes and no entries.
        _ => &Body::Fifo,
    }
}

fn node(directory: usize, entry: &Entry) -> Node {
    let (kind, size, left_out) = match &entry.body {
        Body::File { size, .. } => (FileKind::File, *size, None),
        Body::Dir { .. } => (FileKind::Dir, 0, None),
        Body::Symlink(target) => (FileKind::Symlink, target.len() as u64, None),
        Body::Fifo | Body::Whiteout => (FileKind::Other, 0, None),
        Body::Unread { size } => (FileKind::Other, *size, None),
        Body::LeftOut(reason) => (FileKind::Other, 0, Some(*reason)),
    };
    let meta = &entry.meta;
    Node {
        kind,
        mode: meta.mode,
        uid: meta.uid,
        gid: meta.gid,
        size,
        modified: Timestamp::new(meta.mtime.seconds, meta.mtime.nanoseconds as i32).unwrap_or_default(),
        left_out,
        xattrs: if meta.xattrs.is_empty() { Hash::ZERO } else { Hash::of(&encode(&meta.xattrs)) },
        handle: Handle::Saved(directory, Box::new(entry.body.clone())),
    }
}
