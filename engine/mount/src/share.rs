//! The guest's view of one mount: the nodes, their owners and the open files.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use belay_base::path::TreePath;
use belay_history::host_edits::Written;
use belay_wire::fuse::{Attr, AttrOut, EntryOut, SHORT};
use bstr::BStr;
use lru::LruCache;
use rustix::fs::{FileType, Statx};
use rustix::io::{Errno, Result};

use super::cache::Cache;
use super::confined::{Confined, stat};
use super::listing::Listings;
use super::nodes::{NodeId, Nodes};
use super::saved::Orphan;
use super::watch::Watch;

/// A stamp is trusted only once it is this old, because another write within this time might leave it unchanged.
const SETTLING: Duration = Duration::from_secs(2);
const DEPARTED: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const BLOCK_SIZE: u32 = 64 << 10;

/// A user id and a group id.
pub(super) type Owner = (u32, u32);

pub(super) struct Share {
    pub folder: Confined,
    /// The user and group that the guest sees as the owner of a file, unless `owners` has others.
    owner: Owner,
    /// The owners that the guest has given files. On the host, all files stay the user's.
    pub owners: BTreeMap<NodeId, Owner>,
    pub nodes: Nodes,
    pub open: HashMap<NodeId, OpenFile>,
    /// The limit on open files, which leaves the supervisor enough descriptors to save the machine.
    max_open: usize,
    pub cache: Cache,
    /// The version of each file that the guest's page cache is known to hold.
    pub pages: HashMap<NodeId, Stamp>,
    pub listings: Listings,
    /// The last attributes of removed pipes and directories. The guest may have them open without the host knowing.
    departed: LruCache<NodeId, Attr>,
    /// The paths that the guest has changed since the last capture.
    pub written: Written,
    /// The paths that the guest changed before the last capture. They are kept until its checkpoint is committed.
    pub written_before_capture: Written,
}

pub(super) struct OpenFile {
    pub file: Arc<File>,
    pub is_writable: bool,
    /// For a deleted file: the version that was last saved, and its copy in the store.
    pub saved: Option<(Stamp, Orphan)>,
}

pub(super) use super::saved::Stamp;

impl Stamp {
    pub(super) fn of(stat: &Statx) -> Self {
        let [modified, changed] = [stat.stx_mtime, stat.stx_ctime].map(|time| (time.tv_sec, time.tv_nsec));
        Self { size: stat.stx_size, modified, changed }
    }

    /// A stamp that equals no file's, and still tells the content and the age.
    pub(super) fn in_doubt(self) -> Self {
        Self { changed: (self.changed.0, u32::MAX), ..self }
    }

    pub(super) fn has_other_content(self, other: Self) -> bool {
        (self.size, self.modified) != (other.size, other.modified)
    }

    pub(super) fn is_newer_than(self, other: Self) -> bool {
        self.changed.0 >= other.changed.0
    }

    pub(super) fn is_settled(self) -> bool {
        jiff::Timestamp::new(self.changed.0, self.changed.1 as i32)
            .is_ok_and(|changed| changed < jiff::Timestamp::now() - SETTLING)
    }
}

impl Share {
    pub(super) fn new(folder: Confined, owner: (u32, u32), max_open: usize) -> Self {
        Self {
            folder,
            owner,
            nodes: Nodes::default(),
            open: HashMap::new(),
            max_open,
            owners: BTreeMap::new(),
            cache: Cache::new(Watch::new()),
            pages: HashMap::new(),
            listings: Listings::default(),
            departed: LruCache::new(DEPARTED),
            written: Written::default(),
            written_before_capture: Written::default(),
        }
    }

    /// Clears all state, to continue with a guest that knows `nodes`.
    pub(super) fn reset(&mut self, nodes: Nodes) {
        (self.nodes, self.listings) = (nodes, Listings::default());
        self.open.clear();
        self.pages.clear();
        self.departed.clear();
        (self.written, self.written_before_capture) = Default::default();
    }

    pub(super) fn owner_of(&self, id: NodeId) -> Owner {
        self.owners.get(&id).copied().unwrap_or(self.owner)
    }

    pub(super) fn set_owner(&mut self, id: NodeId, owner: Owner) {
        if owner == self.owner {
            self.owners.remove(&id)
        } else {
            self.owners.insert(id, owner)
        };
    }

    /// Records that the request being served may raise events for this node.
    pub(super) fn note_touched(&mut self, id: NodeId) {
        self.cache.touched.extend(self.nodes.by_id.get(&id).into_iter().flat_map(|node| node.names.clone()));
    }

    pub(super) fn note_written(&mut self, id: NodeId) {
        self.note_touched(id);
        self.nodes.paths(id).into_iter().for_each(|path| self.written.add(path));
    }

    /// Returns a node's handle and attributes. On `ESTALE`, the guest's kernel looks the path up again and
    /// retries.
    pub(super) fn reach(&mut self, id: NodeId) -> Result<(Arc<File>, Statx)> {
        match self.open.get(&id) {
            Some(open) => Ok((Arc::clone(&open.file), stat(&open.file)?)),
            None => self.reach_by_name(id).map(|(handle, stat)| (Arc::new(handle), stat)),
        }
    }

    pub(super) fn reach_by_name(&mut self, id: NodeId) -> Result<(File, Statx)> {
        for path in self.nodes.paths(id) {
            match self.folder.find(&path).and_then(|handle| Ok((stat(&handle)?, handle))) {
                Ok((stat, handle)) if self.nodes.recognise(id, &stat) => return Ok((handle, stat)),
                Ok(_) | Err(Errno::NOENT) => {}
                Err(error) => return Err(error),
            }
        }
        Err(Errno::STALE)
    }

    pub(super) fn path(&self, parent: NodeId, name: &BStr) -> Result<TreePath> {
        Ok(self.nodes.directory(parent).ok_or(Errno::STALE)?.join(name))
    }

    /// Opens the node's file. The file stays open on the host for as long as the guest has it open.
    pub(super) fn file(&mut self, id: NodeId, writable: bool) -> Result<Arc<File>> {
        if let Some(open) = self.open.get(&id).filter(|open| open.is_writable || !writable) {
            return Ok(Arc::clone(&open.file));
        }
        let handle = self.reach(id)?.0;
        let file = Arc::new(self.folder.reopen(&handle, writable)?);
        if self.nodes.by_id.get(&id).is_some_and(|node| node.opens > 0) {
            self.open.insert(id, OpenFile { file: Arc::clone(&file), is_writable: writable, saved: None });
        }
        Ok(file)
    }

    /// Records that the guest has opened the file once more. Returns whether the guest's cached pages are still valid.
    pub(super) fn acquire(&mut self, id: NodeId, writable: bool) -> Result<bool> {
        if self.open.len() >= self.max_open {
            return Err(Errno::NFILE);
        }
        let node = self
            .nodes
            .by_id
            .get_mut(&id)
            .filter(|node| node.is(FileType::RegularFile))
            .ok_or(Errno::STALE)?;
        node.opens = node.opens.checked_add(1).ok_or(Errno::NFILE)?;
        let found = self.file(id, writable).and_then(stat).inspect_err(|_| self.release(id))?;
        let (stamp, is_mapped) = (Stamp::of(&found), self.cache.mapped.contains(&found.stx_ino));
        let before = if stamp.is_settled() && !is_mapped {
            self.pages.insert(id, stamp)
        } else {
            self.pages.remove(&id)
        };
        Ok(before == Some(stamp) && !is_mapped)
    }

    pub(super) fn release(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.by_id.get_mut(&id) {
            node.opens = node.opens.saturating_sub(1);
            if node.opens == 0 {
                self.open.remove(&id);
                self.nodes.drop_if_unused(id);
            }
        }
    }

    /// Call this before a name is removed. If the guest has that file open, the host opens it too, to keep it usable.
    pub(super) fn hold_on_to(&mut self, parent: NodeId, name: &BStr) {
        let Some(id) = self.nodes.child(parent, name) else { return };
        let node = &self.nodes.by_id[&id];
        // Ignore errors: if the file is already gone, the guest gets an error when it uses the file.
        if node.opens > 0 {
            let _ = self.file(id, false);
        } else if (node.is(FileType::Fifo) || node.is(FileType::Directory))
            && let Ok(last) = self.attributes(id)
        {
            self.departed.put(id, Attr { links: 0, ..last.attr });
        }
    }

    pub(super) fn look_up(&mut self, parent: NodeId, name: &BStr) -> Result<EntryOut> {
        self.look_up_as(parent, name, self.owner_of(parent))
    }

    /// A file that has no node yet gets `owner`.
    pub(super) fn look_up_as(&mut self, parent: NodeId, name: &BStr, owner: Owner) -> Result<EntryOut> {
        self.watch(parent);
        let found = self.folder.find(&self.path(parent, name)?).and_then(stat);
        // Keep the name if the whole folder is gone. It may have moved, and its names apply again if belay follows it.
        let is_known = self.nodes.child(parent, name).is_some();
        if is_known && found.is_err_and(|error| error == Errno::NOENT) && !self.folder.is_gone() {
            self.nodes.unlink(parent, name);
        }
        let (mut stat, last) = (found?, self.nodes.last);
        let id = self.nodes.found(parent, name, &stat);
        if id > last {
            self.set_owner(id, owner);
        }
        // A program may watch a directory without asking the host anything more.
        if self.watch(id) {
            stat = self.reach(id).map_or(stat, |(_, now)| now);
        }
        let AttrOut { valid_seconds, attr, .. } = self.tell(id, &stat);
        Ok(EntryOut {
            node: id.0,
            valid_seconds: [self.cache.validity_in(parent), valid_seconds],
            attr,
            ..EntryOut::default()
        })
    }

    pub(super) fn attributes(&mut self, id: NodeId) -> Result<AttrOut> {
        self.watch(id);
        match self.departed.get(&id).filter(|_| !self.nodes.by_id.contains_key(&id)) {
            Some(&attr) => Ok(AttrOut { valid_seconds: SHORT, unused: 0, attr }),
            None => self.reach(id).map(|(_, stat)| self.tell(id, &stat)),
        }
    }

    fn tell(&mut self, id: NodeId, stat: &Statx) -> AttrOut {
        let (valid_seconds, (uid, gid)) = (self.remember(id, stat), self.owner_of(id));
        let times = [stat.stx_atime, stat.stx_mtime, stat.stx_ctime];
        let attr = Attr {
            inode: id.0,
            size: stat.stx_size,
            blocks: stat.stx_blocks,
            seconds: times.map(|time| time.tv_sec),
            nanoseconds: times.map(|time| time.tv_nsec),
            mode: stat.stx_mode.into(),
            links: stat.stx_nlink,
            uid,
            gid,
            block_size: BLOCK_SIZE,
            ..Attr::default()
        };
        AttrOut { valid_seconds, unused: 0, attr }
    }
}
