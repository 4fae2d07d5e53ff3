//! The part of a checkpoint that lets a guest keep using a mount: the nodes, and the deleted files that are still open.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use belay_base::error::{Context, Result};
use belay_base::path::TreePath;
use belay_base::progress::Silent;
use belay_history::host_edits::Written;
use belay_store::{Content, Hash, Live, Sink, Store, encode};
use rustix::fs::{Mode, fchmod};
use serde::{Deserialize, Serialize};

use super::confined::{link, stat};
use super::nodes::{Node, NodeId, Nodes, ROOT};
use super::share::{OpenFile, Share, Stamp};

/// Nodes are stored in pages of this many ids, so that a checkpoint adds only the pages that changed.
const PAGE: u64 = 512;

#[derive(Serialize, Deserialize)]
pub(super) struct Saved {
    last: NodeId,
    pages: Vec<Hash>,
    told: Vec<(NodeId, Stamp)>,
    orphans: Vec<(NodeId, Stamp, Orphan)>,
}

/// An open file that no path leads to.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Orphan {
    content: Content,
    size: u64,
    mode: u32,
}

impl Saved {
    pub(super) fn mark(hash: Hash, store: &Store, live: &mut Live) -> Result<()> {
        if !live.enter(hash) {
            return Ok(());
        }
        let saved: Self = store.get_value(hash)?;
        saved.pages.iter().for_each(|&page| live.keep(page));
        saved.orphans.iter().try_for_each(|(.., orphan)| orphan.content.mark(store, live))
    }
}

/// Everything that a [`Share`] needs to continue from a checkpoint, already read from the store.
#[derive(Default)]
pub struct Loaded {
    nodes: Nodes,
    told: Vec<(NodeId, Stamp)>,
    orphans: Vec<(NodeId, std::fs::File)>,
}

impl Loaded {
    pub fn read(store: &Store, hash: Hash) -> Result<Self> {
        let saved: Saved = store.get_value(hash)?;
        let mut by_id = BTreeMap::new();
        for page in saved.pages {
            by_id.extend(store.get_value::<Vec<(NodeId, Node)>>(page)?);
        }
        let copy = |(id, _, orphan): (NodeId, Stamp, Orphan)| {
            let (file, action) = (store.scratch_file()?, "restore a deleted file that is open");
            file.set_len(orphan.size).doing(action)?;
            let mut offset = 0;
            for piece in orphan.content.pieces(store, orphan.size)? {
                if piece.hash != Hash::ZERO {
                    file.write_all_at(&store.get(piece.hash)?, offset).doing(action)?;
                }
                offset += piece.length;
            }
            fchmod(&file, Mode::from_raw_mode(orphan.mode & 0o777)).doing(action)?;
            Ok((id, file))
        };
        let orphans = saved.orphans.into_iter().map(copy).collect::<Result<_>>()?;
        Ok(Self { nodes: Nodes::new(by_id, saved.last), told: saved.told, orphans })
    }
}

impl Share {
    pub(super) fn save(&mut self, sink: &dyn Sink) -> Result<Saved> {
        self.written_before_capture.add_all(&std::mem::take(&mut self.written), &TreePath::default());
        let mut orphans = Vec::new();
        for id in self.open.keys().copied().collect::<Vec<_>>() {
            if !self.has_path(id) {
                for (parent, name) in
                    self.nodes.by_id.get(&id).map(|node| node.names.clone()).unwrap_or_default()
                {
                    self.nodes.unlink(parent, name.as_ref());
                }
                let (stamp, orphan) =
                    save_orphan(&self.open[&id], sink).doing("save a deleted file that is open")?;
                orphans.push((id, stamp, orphan));
            }
        }
        let all: Vec<(&NodeId, &Node)> = self.nodes.by_id.iter().collect();
        let pages =
            all.chunk_by(|a, b| a.0.0 / PAGE == b.0.0 / PAGE).map(|page| sink.put_node(&encode(page)));
        let mut told: Vec<_> = self.told.iter().map(|(id, (_, stamp))| (*id, *stamp)).collect();
        told.sort_unstable_by_key(|(id, _)| *id);
        Ok(Saved { last: self.nodes.last, pages: pages.collect::<Result<_>>()?, told, orphans })
    }

    /// Whether an open file can be opened again by name. The host may have moved the file, or the whole folder.
    fn has_path(&mut self, id: NodeId) -> bool {
        if self.reach_by_name(id).is_ok() {
            return true;
        }
        let file = Arc::clone(&self.open[&id].file);
        if stat(&file).is_ok_and(|found| found.stx_nlink > 0) && self.folder.is_gone() {
            return !self.nodes.paths(id).is_empty();
        }
        let now = std::fs::read_link(link(&file)).unwrap_or_default();
        let root = self.folder.root.clone();
        let walk = |inside: &Path| {
            let step = |parent, name: &OsStr| {
                Some(NodeId(self.look_up(parent, name.as_encoded_bytes().into()).ok()?.node))
            };
            inside.iter().try_fold(ROOT, step)
        };
        now.strip_prefix(root).ok().and_then(walk) == Some(id)
    }

    /// Notes that `saved` is in a checkpoint, so that its files need not be read again until they change.
    pub(super) fn accept(&mut self, saved: &Saved) {
        self.written_before_capture = Written::default();
        for &(id, stamp, orphan) in saved.orphans.iter().filter(|(_, stamp, _)| stamp.is_settled()) {
            self.open.entry(id).and_modify(|open| open.saved = Some((stamp, orphan)));
        }
    }

    pub(super) fn load(&mut self, loaded: Loaded) {
        self.reset(loaded.nodes);
        self.told.extend(loaded.told.into_iter().map(|(id, stamp)| (id, (Instant::now(), stamp))));
        let open = |file| OpenFile { file: Arc::new(file), is_writable: true, saved: None };
        self.open.extend(loaded.orphans.into_iter().map(|(id, file)| (id, open(file))));
        let in_use: Vec<NodeId> =
            self.nodes.by_id.iter().filter(|(_, node)| node.opens > 0).map(|(id, _)| *id).collect();
        // Reopen the files at once, so that they stay usable if they are deleted. If a file is already gone, the guest
        // gets an error when it uses the file.
        in_use.into_iter().for_each(|id| drop(self.file(id, false)));
    }
}

fn save_orphan(open: &OpenFile, sink: &dyn Sink) -> std::io::Result<(Stamp, Orphan)> {
    let found = stat(&open.file)?;
    if let Some(saved) = open.saved.filter(|(stamp, _)| *stamp == Stamp::of(&found)) {
        return Ok(saved);
    }
    let (content, size) = Content::save(&open.file, &open.file.metadata()?, sink, &Silent)?;
    Ok((Stamp::of(&found), Orphan { content, size, mode: found.stx_mode.into() }))
}
