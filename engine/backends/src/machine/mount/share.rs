//! The guest's view of one mount: the nodes, the open files, and what the guest's kernel may have cached.

use std::collections::HashMap;
use std::fs::File;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use belay_base::path::TreePath;
use belay_history::host_edits::Written;
use bstr::BStr;
use lru::LruCache;
use rustix::fs::{FileType, Statx};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::abi;
use super::abi::{Attr, AttrOut, EntryOut};
use super::confined::{Confined, stat};
use super::listing::Listings;
use super::nodes::{NodeId, Nodes};
use super::persist::Orphan;

/// How long the guest may cache a name or attributes.
const VALID_SECONDS: u64 = 1;
/// How long the host remembers the attributes that it sent. This is longer than [`VALID_SECONDS`], because the guest's
/// clock stands still while the machine is paused.
const REMEMBERED: Duration = Duration::from_secs(3);
/// A stamp is trusted only once it is this old, because another write within this time might leave it unchanged.
const SETTLING: Duration = Duration::from_secs(2);
const DEPARTED: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const BLOCK_SIZE: u32 = 64 << 10;

pub(super) struct Share {
    pub folder: Confined,
    /// The user and group that the guest sees as the owner of every file.
    owner: (u32, u32),
    pub nodes: Nodes,
    pub open: HashMap<NodeId, OpenFile>,
    /// The limit on open files, which leaves the supervisor enough descriptors to save the machine.
    max_open: usize,
    /// The attributes that were sent to the guest recently, or that belong to a file which the guest has open.
    pub told: HashMap<NodeId, (Instant, Stamp)>,
    /// The version of each file that the guest's page cache is known to hold.
    cached: HashMap<NodeId, Stamp>,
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

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Stamp {
    size: u64,
    modified: (i64, u32),
    changed: (i64, u32),
}

impl Stamp {
    pub(super) fn of(stat: &Statx) -> Self {
        let [modified, changed] = [stat.stx_mtime, stat.stx_ctime].map(|time| (time.tv_sec, time.tv_nsec));
        Self { size: stat.stx_size, modified, changed }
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
            told: HashMap::new(),
            cached: HashMap::new(),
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
        self.told.clear();
        self.cached.clear();
        self.departed.clear();
        (self.written, self.written_before_capture) = Default::default();
    }

    pub(super) fn note_written(&mut self, id: NodeId) {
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
        let stamp = Stamp::of(&self.file(id, writable).and_then(stat).inspect_err(|_| self.release(id))?);
        let before = if stamp.is_settled() { self.cached.insert(id, stamp) } else { self.cached.remove(&id) };
        Ok(before == Some(stamp))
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
        let found = self.folder.find(&self.path(parent, name)?).and_then(stat);
        // Keep the name if the whole folder is gone. It may have moved, and its names apply again if belay follows it.
        let is_known = self.nodes.child(parent, name).is_some();
        if is_known && found.is_err_and(|error| error == Errno::NOENT) && !self.folder.is_gone() {
            self.nodes.unlink(parent, name);
        }
        let stat = found?;
        let id = self.nodes.found(parent, name, &stat);
        let attr = self.tell(id, &stat);
        Ok(EntryOut { node: id.0, valid_seconds: [VALID_SECONDS; 2], attr, ..EntryOut::default() })
    }

    pub(super) fn attributes(&mut self, id: NodeId) -> Result<AttrOut> {
        let attr = match self.departed.get(&id).filter(|_| !self.nodes.by_id.contains_key(&id)) {
            Some(last) => *last,
            None => self.reach(id).map(|(_, stat)| self.tell(id, &stat))?,
        };
        Ok(AttrOut { valid_seconds: VALID_SECONDS, unused: 0, attr })
    }

    /// Returns notifications for every node that the guest may have cached and that has changed since.
    pub(super) fn stale(&mut self) -> Vec<Vec<u8>> {
        let mut notifications = Vec::new();
        for (id, (_, told)) in self.told.clone() {
            let Some(names) = self.nodes.by_id.get(&id).map(|node| node.names.clone()) else { continue };
            let now = self.reach(id).ok().map(|(_, stat)| Stamp::of(&stat));
            if now != Some(told) {
                notifications.push(abi::invalidation(id.0));
                notifications.extend(names.iter().map(|(parent, name)| abi::expiry(parent.0, name)));
                self.told.entry(id).and_modify(|(_, told)| *told = now.unwrap_or(*told));
            }
        }
        self.forget_expired();
        notifications
    }

    pub(super) fn forget_expired(&mut self) {
        let nodes = &self.nodes.by_id;
        self.told.retain(|id, (when, _)| {
            nodes.get(id).is_some_and(|node| node.opens > 0 || when.elapsed() < REMEMBERED)
        });
        self.cached.retain(|id, _| nodes.contains_key(id));
    }

    fn tell(&mut self, id: NodeId, stat: &Statx) -> Attr {
        // Drop expired entries only when the map is about to grow, which keeps the cost per entry low.
        if self.told.len() == self.told.capacity() {
            self.forget_expired();
            self.told.reserve(self.told.len().max(4096));
        }
        self.told.insert(id, (Instant::now(), Stamp::of(stat)));
        let times = [stat.stx_atime, stat.stx_mtime, stat.stx_ctime];
        Attr {
            inode: id.0,
            size: stat.stx_size,
            blocks: stat.stx_blocks,
            seconds: times.map(|time| time.tv_sec),
            nanoseconds: times.map(|time| time.tv_nsec),
            mode: stat.stx_mode.into(),
            links: stat.stx_nlink,
            uid: self.owner.0,
            gid: self.owner.1,
            block_size: BLOCK_SIZE,
            ..Attr::default()
        }
    }
}
