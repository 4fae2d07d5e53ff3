//! A folder as a scan saw it. It becomes a [`Snapshot`], and is kept as the cache for the next scan.

use std::collections::HashMap;
use std::path::Path;

use bstr::{BStr, BString};
use rayon::prelude::*;
use rustix::fs::Stat;
use serde::{Deserialize, Serialize};

use super::snapshot::{Body, Entry, FileTime, Meta, Snapshot};
use crate::error::Result;
use crate::path::TreePath;
use crate::store::{Content, Hash, Sink, decode, encode};
use crate::tree::LeftOutReason;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Found {
    pub(super) name: BString,
    pub(super) meta: Meta,
    pub(super) what: What,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum What {
    File(FoundFile),
    /// Sorted by name.
    Dir(Vec<Found>),
    Symlink(BString),
    Fifo,
    LeftOut(LeftOutReason),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct FoundFile {
    pub(super) size: u64,
    pub(super) content: Content,
    pub(super) stamp: Stamp,
    /// An equal stamp will mean equal contents.
    pub(super) is_settled: bool,
    pub(super) has_other_names: bool,
}

/// What any write through a descriptor changes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Stamp {
    pub(super) inode: u64,
    size: i64,
    pub(super) mtime: FileTime,
    pub(super) ctime: FileTime,
}

impl Stamp {
    pub(super) fn of(stat: &Stat) -> Self {
        Self {
            inode: stat.st_ino,
            size: stat.st_size,
            mtime: FileTime { seconds: stat.st_mtime, nanoseconds: stat.st_mtime_nsec as u32 },
            ctime: FileTime { seconds: stat.st_ctime, nanoseconds: stat.st_ctime_nsec as u32 },
        }
    }
}

/// For each inode with several names in the folder, the first of them.
type Links = HashMap<(u64, Content), TreePath>;

impl Found {
    pub(super) fn left_out(name: &BStr, reason: LeftOutReason) -> Self {
        Self { name: name.into(), meta: Meta::default(), what: What::LeftOut(reason) }
    }

    pub(super) fn children(&self) -> &[Self] {
        match &self.what {
            What::Dir(children) => children,
            _ => &[],
        }
    }

    pub(super) fn child(&self, name: &BStr) -> Option<&Self> {
        let children = self.children();
        children.binary_search_by(|child| BStr::new(&child.name).cmp(name)).ok().map(|index| &children[index])
    }

    /// Whether nothing differs but the times of directories and links.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        let is_same = match (&self.what, &other.what) {
            (What::Dir(a), What::Dir(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.is_like(b)),
            (What::File(a), What::File(b)) => a == b,
            (What::Symlink(a), What::Symlink(b)) => a == b,
            (What::LeftOut(a), What::LeftOut(b)) => a == b,
            (a, b) => matches!((a, b), (What::Fifo, What::Fifo)),
        };
        is_same && self.name == other.name && self.meta.timeless() == other.meta.timeless()
    }

    /// Visits everything below this directory, which is at `path`, with the path of its parent.
    pub(super) fn walk<'a>(&'a self, path: &TreePath, visit: &mut impl FnMut(&TreePath, &'a Self)) {
        for child in self.children() {
            visit(path, child);
            if !child.children().is_empty() {
                child.walk(&path.join(&child.name), visit);
            }
        }
    }

    pub(super) fn snapshot(&self, exists: bool, sink: &dyn Sink) -> Result<Snapshot> {
        let mut left_out = Vec::new();
        let (mut firsts, mut links) = (Links::new(), Links::new());
        self.walk(&TreePath::default(), &mut |parent, found| match &found.what {
            What::LeftOut(reason) => left_out.push((parent.join(&found.name), *reason)),
            What::File(file) if file.has_other_names => {
                let key = (file.stamp.inode, file.content);
                match firsts.get(&key) {
                    Some(first) => links.insert(key, first.clone()),
                    None => firsts.insert(key, parent.join(&found.name)),
                };
            }
            _ => {}
        });
        Ok(Snapshot { root: self.encode(&links, sink)?, exists, left_out })
    }

    /// As an entry by itself, without its hard links.
    pub(super) fn entry(&self, sink: &dyn Sink) -> Result<Entry> {
        self.encode(&Links::new(), sink)
    }

    fn encode(&self, links: &Links, sink: &dyn Sink) -> Result<Entry> {
        let body = match &self.what {
            What::File(file) => {
                let link =
                    file.has_other_names.then(|| links.get(&(file.stamp.inode, file.content))).flatten();
                Body::File { size: file.size, content: file.content, link: link.cloned() }
            }
            What::Dir(children) => {
                let entries: Result<Vec<Entry>> =
                    children.par_iter().map(|child| child.encode(links, sink)).collect();
                Body::directory(&entries?, sink)?
            }
            What::Symlink(target) => Body::Symlink(target.clone()),
            What::Fifo => Body::Fifo,
            What::LeftOut(reason) => Body::LeftOut(*reason),
        };
        Ok(Entry { name: self.name.clone(), meta: self.meta.clone(), body })
    }
}

/// The last saved scan. Losing it costs only time, so it is checked on reading and never synced.
#[derive(Serialize, Deserialize)]
pub(super) struct Cache {
    /// A checkpoint that holds every content named here, and that checkpoint's snapshot.
    pub(super) vouched_by: (u64, Hash),
    pub(super) root: Found,
    /// That snapshot is head's, and may be used again if only the times of directories have changed.
    #[serde(skip)]
    pub(super) may_stand: bool,
}

impl Cache {
    pub(super) fn read(path: &Path) -> Option<Self> {
        let bytes = std::fs::read(path).ok()?;
        let (checksum, body) = bytes.split_first_chunk()?;
        (Self::checksum(body) == *checksum).then(|| decode(body).ok()).flatten()
    }

    pub(super) fn write(&self, path: &Path) -> std::io::Result<()> {
        let body = encode(self);
        let staged = path.with_extension("new");
        std::fs::write(&staged, [&Self::checksum(&body)[..], &body].concat())?;
        // Renaming over a file makes ext4 flush it first, and that is not needed here.
        let _ = std::fs::remove_file(path);
        std::fs::rename(staged, path)
    }

    fn checksum(body: &[u8]) -> [u8; 16] {
        twox_hash::XxHash3_128::oneshot(body).to_le_bytes()
    }
}
