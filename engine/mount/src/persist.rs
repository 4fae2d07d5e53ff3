//! The part of a checkpoint that lets a guest keep using a mount: the nodes, and the deleted files that are still open.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use belay_base::error::{Context, Result};
use belay_base::path::TreePath;
use belay_base::progress::Silent;
use belay_history::host_edits::Written;
use belay_store::{Content, Hash, Sink, Store, encode};
use rustix::fs::{Mode, fchmod};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::confined::{link, stat};
use super::nodes::{NodeId, Nodes, ROOT};
use super::saved::{Extras, Files, Orphan, Saved};
use super::share::{OpenFile, Owner, Share, Stamp};

/// Nodes are stored in pages of this many ids, so that a checkpoint adds only the pages that changed.
const PAGE: u64 = 512;

fn save_pages<'a, T: Serialize + 'a>(
    entries: impl IntoIterator<Item = (&'a NodeId, &'a T)>,
    sink: &dyn Sink,
) -> Result<Vec<Hash>> {
    let all = Vec::from_iter(entries);
    all.chunk_by(|a, b| a.0.0 / PAGE == b.0.0 / PAGE).map(|page| sink.put_node(&encode(page))).collect()
}

fn read_pages<T: DeserializeOwned>(pages: &[Hash], store: &Store) -> Result<BTreeMap<NodeId, T>> {
    let pages = pages.iter().map(|&page| store.get_value::<Vec<(NodeId, T)>>(page));
    Ok(pages.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

/// Everything that a [`Share`] needs to continue from a checkpoint, already read from the store.
#[derive(Default)]
pub struct Loaded {
    nodes: Nodes,
    told: Vec<(NodeId, Stamp)>,
    orphans: Vec<(NodeId, std::fs::File)>,
    lasting: BTreeMap<NodeId, Stamp>,
    owners: BTreeMap<NodeId, Owner>,
}

impl Loaded {
    /// For a newly booted guest, which has nothing cached or open. The files keep their owners.
    pub(super) fn for_boot(mut self) -> Self {
        self.nodes.close_all();
        Self { nodes: self.nodes, owners: self.owners, ..Self::default() }
    }

    pub fn read(store: &Store, hash: Hash) -> Result<Self> {
        let Saved { files: saved, extras } = Saved::read(store, hash)?;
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
        Ok(Self {
            nodes: Nodes::new(read_pages(&saved.pages, store)?, saved.last),
            told: saved.told,
            orphans,
            lasting: read_pages(&extras.lasting, store)?,
            owners: read_pages(&extras.owners, store)?,
        })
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
        let lasting = BTreeMap::from_iter(self.lasting_to_save());
        self.forget_expired();
        self.owners.retain(|id, _| self.nodes.by_id.contains_key(id));
        let told = self.cache.told.iter().filter(|(id, _)| !lasting.contains_key(id));
        let mut told: Vec<_> = told.map(|(id, (_, stamp))| (*id, *stamp)).collect();
        told.sort_unstable_by_key(|(id, _)| *id);
        Ok(Saved {
            files: Files {
                last: self.nodes.last,
                pages: save_pages(&self.nodes.by_id, sink)?,
                told,
                orphans,
            },
            extras: Extras { lasting: save_pages(&lasting, sink)?, owners: save_pages(&self.owners, sink)? },
        })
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
        for &(id, stamp, orphan) in saved.files.orphans.iter().filter(|(_, stamp, _)| stamp.is_settled()) {
            self.open.entry(id).and_modify(|open| open.saved = Some((stamp, orphan)));
        }
    }

    pub(super) fn load(&mut self, loaded: Loaded) {
        self.reset(loaded.nodes);
        self.reset_cache(loaded.told, loaded.lasting);
        self.owners = loaded.owners;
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
