//! What a folder's checkpoint holds: a Merkle tree of directory listings.

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_store::{Content, Hash, Live, Sink, Store, encode};
use bstr::{BStr, BString};
use serde::{Deserialize, Serialize};

use crate::left_out::LeftOutReason;

pub const ACL: &str = "system.posix_acl_access";
const DEFAULT_ACL: &str = "system.posix_acl_default";
pub const CAPABILITIES: &str = "security.capability";

/// Whether the extended attribute `name` is an access control list (ACL) or a set of capabilities.
pub fn grants_rights(name: &[u8]) -> bool {
    [ACL, DEFAULT_ACL, CAPABILITIES].iter().any(|own| own.as_bytes() == name)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Snapshot {
    pub root: Entry,
    /// False if the folder itself had been deleted. The root is then empty.
    pub exists: bool,
    /// False for a snapshot in store format 1, which saved no ACLs or capabilities.
    pub has_rights: bool,
    pub left_out: Vec<(TreePath, LeftOutReason)>,
}

/// The stored form of a [`Snapshot`]. Bit 0 of the byte is `exists`, and bit 1 is `has_rights`.
#[derive(Serialize, Deserialize)]
struct Stored(Entry, u8, Vec<(TreePath, LeftOutReason)>);

impl From<Stored> for Snapshot {
    fn from(Stored(root, flags, left_out): Stored) -> Self {
        Self { root, exists: flags & 1 != 0, has_rights: flags & 2 != 0, left_out }
    }
}

impl From<Snapshot> for Stored {
    fn from(Snapshot { root, exists, has_rights, left_out }: Snapshot) -> Self {
        Self(root, u8::from(exists) | u8::from(has_rights) << 1, left_out)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub name: BString,
    pub meta: Meta,
    pub body: Body,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Meta {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: FileTime,
    /// The extended attributes in the `user` namespace, plus ACLs and capabilities, sorted.
    pub xattrs: Vec<(BString, BString)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileTime {
    pub seconds: i64,
    pub nanoseconds: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Body {
    File {
        size: u64,
        content: Content,
        /// For a file with hard links inside the folder: the first of the linked paths. All the links store this path.
        link: Option<TreePath>,
    },
    Dir {
        /// The hash of the directory's sorted list of [`Entry`] values.
        listing: Hash,
        /// A hash of everything below the directory except times. A rewind gives files new times, so this hash, and not
        /// `listing`, tells whether two directories differ.
        shape: Hash,
    },
    Symlink(BString),
    Fifo,
    LeftOut(LeftOutReason),
    /// In an overlay's upper directory: the mark that the path is deleted.
    Whiteout,
    /// Something in the real home that a container has deleted, and that was too large to read. It is still there.
    Unread {
        size: u64,
    },
}

impl FileTime {
    /// The current time by the kernel's coarse clock. No file that is written afterwards gets an earlier time.
    pub fn now() -> Self {
        let now = belay_base::sys::files::file_clock();
        Self { seconds: now.tv_sec, nanoseconds: now.tv_nsec as u32 }
    }

    /// Returns once [`now`](Self::now) is later than the time of every file that has been written so far.
    pub fn wait_for_next_tick() {
        let exact = rustix::time::clock_gettime(rustix::time::ClockId::Realtime);
        let exact = Self { seconds: exact.tv_sec, nanoseconds: exact.tv_nsec as u32 };
        // A clock tick is at most 10 ms. The loop is bounded in case the clock is set back meanwhile.
        for _ in (0..30).take_while(|_| Self::now() <= exact) {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }

    /// A time that is safely after the next clock tick. A file with a later time got that time from another clock.
    pub fn after_next_tick() -> Self {
        let now = Self::now();
        Self { seconds: now.seconds + 1, ..now }
    }
}

impl Meta {
    /// Copies the ACLs and capabilities from `live`. Meant for metadata from a snapshot that did not save them.
    pub fn adopt_rights(&mut self, live: &Self) {
        self.xattrs.extend(live.xattrs.iter().filter(|(name, _)| grants_rights(name)).cloned());
        self.xattrs.sort();
    }

    pub fn timeless(&self) -> (u32, u32, u32, &[(BString, BString)]) {
        (self.mode, self.uid, self.gid, &self.xattrs)
    }
}

impl Body {
    pub fn directory(entries: &[Entry], sink: &dyn Sink) -> Result<Self> {
        let shapes: Vec<_> = entries.iter().map(|entry| (&entry.name, entry.shape())).collect();
        Ok(Self::Dir { listing: sink.put_node(&encode(entries))?, shape: Hash::of(&encode(&shapes)) })
    }
}

impl Entry {
    fn shape(&self) -> impl Serialize + PartialEq {
        let body = match &self.body {
            Body::Dir { shape, .. } => Err(shape),
            other => Ok(other),
        };
        (self.meta.timeless(), body)
    }

    pub fn differs_only_in_times(&self, other: &Self) -> bool {
        self.shape() == other.shape()
    }

    pub fn is_dir(&self) -> bool {
        matches!(self.body, Body::Dir { .. })
    }

    pub fn is_file(&self) -> bool {
        matches!(self.body, Body::File { .. })
    }

    pub fn left_out(&self) -> Option<LeftOutReason> {
        if let Body::LeftOut(reason) = self.body { Some(reason) } else { None }
    }

    /// Whether two entries have the same content. Their own modes, owners, times and hard links are ignored.
    pub fn has_same_content(&self, other: &Self) -> bool {
        match (&self.body, &other.body) {
            (Body::File { content: a, .. }, Body::File { content: b, .. }) => a == b,
            (Body::Dir { shape: a, .. }, Body::Dir { shape: b, .. }) => a == b,
            (a, b) => a == b,
        }
    }

    /// Reads a directory's entries. Empty if this entry is not a directory.
    pub fn children(&self, store: &Store) -> Result<Vec<Self>> {
        match self.body {
            Body::Dir { listing, .. } => store.get_value(listing),
            _ => Ok(Vec::new()),
        }
    }

    pub fn child(&self, store: &Store, name: &BStr) -> Result<Option<Self>> {
        Ok(self.children(store)?.into_iter().find(|child| child.name == name))
    }

    pub fn descendant(&self, store: &Store, path: &TreePath) -> Result<Option<Self>> {
        path.parts()
            .try_fold(Some(self.clone()), |here, name| here.map_or(Ok(None), |here| here.child(store, name)))
    }

    /// Returns a copy of this directory with each of `replacements` put at its path. The first `depth` components of
    /// each path lead to this directory.
    pub fn with(
        &self,
        store: &Store,
        sink: &dyn Sink,
        depth: usize,
        replacements: &[&(TreePath, Self)],
    ) -> Result<Self> {
        let mut children = self.children(store)?;
        let part = |path: &TreePath| path.parts().nth(depth).map(BString::from);
        let mut sorted = replacements.to_vec();
        sorted.sort_by_key(|(path, _)| part(path));
        for group in sorted.chunk_by(|a, b| part(&a.0) == part(&b.0)) {
            let (path, entry) = group[0];
            let name = part(path).unwrap_or_default();
            match children.binary_search_by(|child| child.name.cmp(&name)) {
                Ok(found) if path.parts().count() > depth + 1 => {
                    children[found] = children[found].with(store, sink, depth + 1, group)?;
                }
                Ok(found) => children[found] = Self { name, ..entry.clone() },
                Err(place) => children.insert(place, Self { name, ..entry.clone() }),
            }
        }
        Ok(Self { body: Body::directory(&children, sink)?, ..self.clone() })
    }

    fn mark(&self, store: &Store, live: &mut Live) -> Result<()> {
        match self.body {
            Body::File { content, .. } => content.mark(store, live),
            Body::Dir { listing, .. } if live.enter(listing) => {
                self.children(store)?.iter().try_for_each(|child| child.mark(store, live))
            }
            _ => Ok(()),
        }
    }
}

impl Snapshot {
    pub fn differs_only_in_times(&self, other: &Self) -> bool {
        self.exists == other.exists && self.root.differs_only_in_times(&other.root)
    }

    pub fn mark(hash: Hash, store: &Store, live: &mut Live) -> Result<()> {
        if live.enter(hash) { store.get_value::<Self>(hash)?.root.mark(store, live) } else { Ok(()) }
    }
}
