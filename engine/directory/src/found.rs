//! A folder as a scan saw it. The result becomes a [`Snapshot`], and the engine caches it for the next scan.

use std::collections::HashMap;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_store::{Content, Sink, Store};
use belay_tree::left_out::LeftOutReason;
use belay_tree::snapshot::{Body, Entry, FileTime, Meta, Snapshot};
use bstr::{BStr, BString};
use rayon::prelude::*;
use rustix::fs::Stat;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Found {
    pub name: BString,
    pub meta: Meta,
    pub what: What,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum What {
    File(FoundFile),
    Dir(FoundDir),
    Symlink(BString),
    Fifo,
    LeftOut(LeftOutReason),
    /// The path was not examined, because a watcher knows that it has not changed.
    Kept(Body),
    Whiteout,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FoundDir {
    /// Sorted by name.
    pub children: Vec<Found>,
    /// Set only if an unchanged stamp at a later scan will prove that the directory has the same names.
    pub stamp: Option<Stamp>,
    /// The directory's body in a snapshot. Never set if there is a hard link below the directory, because a hard link's
    /// entry depends on other directories.
    pub body: Option<Body>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FoundFile {
    pub size: u64,
    pub content: Content,
    pub stamp: Stamp,
    /// An unchanged stamp at a later scan will prove that the contents are unchanged.
    pub is_settled: bool,
    pub has_other_names: bool,
    /// Needed to recognise hard links, because two btrfs subvolumes can use the same inode numbers.
    pub device: u64,
}

impl FoundFile {
    fn identity(&self) -> (u64, u64, Content) {
        (self.device, self.stamp.inode, self.content)
    }
}

/// The fields of `stat` that show whether a file has changed. Any write through a file descriptor changes them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    size: i64,
    pub mtime: FileTime,
    pub ctime: FileTime,
}

impl Stamp {
    pub fn of(stat: &Stat) -> Self {
        Self {
            inode: stat.st_ino,
            size: stat.st_size,
            mtime: FileTime { seconds: stat.st_mtime, nanoseconds: stat.st_mtime_nsec as u32 },
            ctime: FileTime { seconds: stat.st_ctime, nanoseconds: stat.st_ctime_nsec as u32 },
        }
    }
}

/// The first path of each file that has several hard links in the folder.
type Links = HashMap<(u64, u64, Content), TreePath>;

impl Found {
    pub fn left_out(name: &BStr, reason: LeftOutReason) -> Self {
        Self { name: name.into(), meta: Meta::default(), what: What::LeftOut(reason) }
    }

    pub fn children(&self) -> &[Self] {
        match &self.what {
            What::Dir(directory) => &directory.children,
            _ => &[],
        }
    }

    /// Whether both are known to give the same snapshot entry.
    pub fn is_like(&self, other: &Self) -> bool {
        let is_same = match (&self.what, &other.what) {
            (What::Dir(a), What::Dir(b)) => a.body == b.body,
            (What::File(a), What::File(b)) => (a.content, a.size) == (b.content, b.size),
            (What::Symlink(a), What::Symlink(b)) => a == b,
            (What::LeftOut(a), What::LeftOut(b)) => a == b,
            (a, b) => matches!((a, b), (What::Fifo, What::Fifo) | (What::Whiteout, What::Whiteout)),
        };
        is_same && self.stands_alone() && self.name == other.name && self.meta == other.meta
    }

    /// Whether this path's snapshot entry is known without looking at the rest of the folder.
    fn stands_alone(&self) -> bool {
        match &self.what {
            What::File(file) => !file.has_other_names,
            What::Dir(directory) => directory.body.is_some(),
            _ => true,
        }
    }

    /// Makes the next scan read every file that changed at or after the Unix time `seconds`.
    pub fn doubt_since(&mut self, seconds: i64) {
        match &mut self.what {
            What::File(file) => file.is_settled &= file.stamp.ctime.seconds < seconds,
            What::Dir(directory) => {
                directory.children.iter_mut().for_each(|child| child.doubt_since(seconds))
            }
            _ => {}
        }
    }

    /// Invalidates the cached contents and listings that differ from `saved`, so that the next scan stores them again.
    pub fn keep_within(&mut self, saved: Option<&Entry>, store: &Store) -> Result<()> {
        let body = saved.map(|saved| &saved.body);
        match &mut self.what {
            What::File(file) => {
                file.is_settled &=
                    matches!(body, Some(Body::File { content, .. }) if *content == file.content)
            }
            What::Dir(directory) if body.is_none() || directory.body.as_ref() != body => {
                directory.body = None;
                let entries = saved.map_or(Ok(Vec::new()), |saved| saved.children(store))?;
                for child in &mut directory.children {
                    let place = entries.binary_search_by(|entry| entry.name.cmp(&child.name));
                    child.keep_within(place.ok().map(|index| &entries[index]), store)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Calls `visit` with each descendant of this directory and the path of its parent. This directory is at `path`.
    pub fn walk<'a>(&'a self, path: &TreePath, visit: &mut impl FnMut(&TreePath, &'a Self)) {
        for child in self.children() {
            visit(path, child);
            if !child.children().is_empty() {
                child.walk(&path.join(&child.name), visit);
            }
        }
    }

    pub fn snapshot(&mut self, exists: bool, sink: &dyn Sink) -> Result<Snapshot> {
        let mut left_out = Vec::new();
        let (mut firsts, mut links) = (Links::new(), Links::new());
        self.walk(&TreePath::default(), &mut |parent, found| match &found.what {
            What::LeftOut(reason) => left_out.push((parent.join(&found.name), *reason)),
            What::File(file) if file.has_other_names => {
                let key = file.identity();
                match firsts.get(&key) {
                    Some(first) => links.insert(key, first.clone()),
                    None => firsts.insert(key, parent.join(&found.name)),
                };
            }
            _ => {}
        });
        Ok(Snapshot { root: self.encode(&links, sink)?, exists, has_rights: true, left_out })
    }

    /// Converts this path to a snapshot entry, without recording hard links.
    pub fn entry(&mut self, sink: &dyn Sink) -> Result<Entry> {
        self.encode(&Links::new(), sink)
    }

    fn encode(&mut self, links: &Links, sink: &dyn Sink) -> Result<Entry> {
        let body = match &mut self.what {
            What::File(file) => {
                let link = file.has_other_names.then(|| links.get(&file.identity())).flatten();
                Body::File { size: file.size, content: file.content, link: link.cloned() }
            }
            What::Dir(FoundDir { body: Some(body), .. }) | What::Kept(body) => body.clone(),
            What::Dir(directory) => {
                let entries: Result<Vec<Entry>> =
                    directory.children.par_iter_mut().map(|child| child.encode(links, sink)).collect();
                let body = Body::directory(&entries?, sink)?;
                directory.body = directory.children.iter().all(Self::stands_alone).then(|| body.clone());
                body
            }
            What::Symlink(target) => Body::Symlink(target.clone()),
            What::Fifo => Body::Fifo,
            What::Whiteout => Body::Whiteout,
            What::LeftOut(reason) => Body::LeftOut(*reason),
        };
        Ok(Entry { name: self.name.clone(), meta: self.meta.clone(), body })
    }
}
