//! A folder's snapshot as a [`Tree`].

use std::collections::HashMap;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bstr::{BStr, BString};
use jiff::Timestamp;
use lru::LruCache;
use parking_lot::Mutex;

use super::handles;
use super::snapshot::{Body, Entry, Snapshot};
use crate::error::{Context, Result};
use crate::path::TreePath;
use crate::store::{Content, Hash, Sink, Store, decode, encode};
use crate::tree::{Chunks, FileKind, Files, Handle, Node, Tree};

const CACHED_LISTINGS: std::num::NonZeroUsize = std::num::NonZeroUsize::new(64).unwrap();

pub(crate) struct FolderView {
    store: Arc<Store>,
    slot: usize,
    pub(crate) snapshot: Snapshot,
    unsaved: Unsaved,
    /// Looking up many paths passes through the same few directories.
    listings: Mutex<LruCache<Hash, Arc<Vec<Entry>>>>,
}

/// What a look at the live folder found beyond the store. Looking writes nothing.
#[derive(Default)]
pub(super) struct Unsaved {
    nodes: Mutex<HashMap<Hash, Vec<u8>>>,
    pub(super) root: Option<OwnedFd>,
    pub(super) files: HashMap<Content, TreePath>,
}

impl Sink for Unsaved {
    fn put(&self, bytes: &[u8]) -> Result<Hash> {
        Ok(Hash::of(bytes))
    }

    fn put_node(&self, bytes: &[u8]) -> Result<Hash> {
        let hash = Hash::of(bytes);
        self.nodes.lock().insert(hash, bytes.to_vec());
        Ok(hash)
    }
}

impl FolderView {
    pub(super) fn new(store: &Arc<Store>, slot: usize, snapshot: Snapshot, unsaved: Unsaved) -> Self {
        Self {
            store: Arc::clone(store),
            slot,
            snapshot,
            unsaved,
            listings: Mutex::new(LruCache::new(CACHED_LISTINGS)),
        }
    }

    /// By itself, with its root at `place`.
    pub(super) fn into_files(self, place: &TreePath) -> Files {
        Files { tree: Arc::new(self), root: place.clone() }
    }

    /// Empty unless `body` is a directory's.
    pub(super) fn entries(&self, body: &Body) -> Result<Arc<Vec<Entry>>> {
        let &Body::Dir { listing, .. } = body else { return Ok(Arc::default()) };
        if let Some(entries) = self.listings.lock().get(&listing) {
            return Ok(Arc::clone(entries));
        }
        let unsaved = self.unsaved.nodes.lock().get(&listing).map(|bytes| decode(bytes));
        let entries: Arc<Vec<Entry>> = Arc::new(unsaved.unwrap_or_else(|| self.store.get_value(listing))?);
        self.listings.lock().put(listing, Arc::clone(&entries));
        Ok(entries)
    }

    /// All of a small file.
    pub(super) fn read(&self, file: &Entry) -> Result<Vec<u8>> {
        Ok(self.chunks(&node(self.slot, file))?.collect::<Result<Vec<_>>>()?.concat())
    }

    fn read_live(root: &OwnedFd, path: &TreePath, size: u64) -> Result<Chunks<'static>> {
        let action = format!("read {path}");
        let parent = handles::open_below(root, &path.parent().unwrap_or_default()).doing(&action)?;
        let mut file = handles::open_file(parent, path.name()).doing(&action)?.take(size);
        Ok(Box::new(std::iter::from_fn(move || {
            let mut chunk = Vec::new();
            match file.by_ref().take(256 << 10).read_to_end(&mut chunk).doing(&action) {
                Ok(0) => None,
                outcome => Some(outcome.map(|_| chunk)),
            }
        })))
    }
}

impl Tree for FolderView {
    fn root(&self) -> Result<Node> {
        Ok(node(self.slot, &self.snapshot.root))
    }

    fn list(&self, directory: &Node) -> Result<Vec<(BString, Node)>> {
        Ok(self
            .entries(body(directory))?
            .iter()
            .map(|entry| (entry.name.clone(), node(self.slot, entry)))
            .collect())
    }

    fn child(&self, directory: &Node, name: &BStr) -> Result<Option<Node>> {
        let entries = self.entries(body(directory))?;
        Ok(entries
            .binary_search_by(|entry| BStr::new(&entry.name).cmp(name))
            .ok()
            .map(|index| node(self.slot, &entries[index])))
    }

    fn chunks(&self, node: &Node) -> Result<Chunks<'_>> {
        match body(node) {
            Body::File { content, size, .. } => match (&self.unsaved.root, self.unsaved.files.get(content)) {
                (Some(root), Some(path)) => Self::read_live(root, path, *size),
                _ => Ok(Box::new(content.chunks(&self.store, *size)?)),
            },
            Body::Symlink(target) => Ok(Box::new(std::iter::once(Ok(target.to_vec())))),
            _ => Ok(Box::new(std::iter::empty())),
        }
    }

    fn content_id(&self, node: &Node) -> Result<Hash> {
        Ok(match body(node) {
            Body::File { content, .. } => content.hash(),
            Body::Symlink(target) => Hash::of(target),
            _ => Hash::ZERO,
        })
    }
}

/// Whether two directories hold the same, times aside.
pub(crate) fn same_subtree(old: &Node, new: &Node) -> bool {
    matches!((body(old), body(new)), (Body::Dir { shape: a, .. }, Body::Dir { shape: b, .. }) if a == b)
}

fn body(node: &Node) -> &Body {
    match &node.handle {
        Handle::Saved(_, body) => body,
        // A node from another kind of tree holds nothing here.
        _ => &Body::Fifo,
    }
}

fn node(slot: usize, entry: &Entry) -> Node {
    let (kind, size, left_out) = match &entry.body {
        Body::File { size, .. } => (FileKind::File, *size, None),
        Body::Dir { .. } => (FileKind::Dir, 0, None),
        Body::Symlink(target) => (FileKind::Symlink, target.len() as u64, None),
        Body::Fifo => (FileKind::Other, 0, None),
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
        handle: Handle::Saved(slot, Box::new(entry.body.clone())),
    }
}
