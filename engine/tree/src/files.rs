//! A read-only view of a sandbox's files at one moment.
//!
//! A folder's snapshot and a machine's disk each provide a [`Tree`]. [`Files`] adds lookup by path, so the code for
//! diffs, packages and copies is written once for both.

use std::io::{self, Read};
use std::sync::Arc;

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::path::TreePath;
use belay_store::Hash;
use bstr::{BStr, BString, ByteSlice};
use jiff::Timestamp;
use serde::Serialize;

use crate::left_out::LeftOutReason;
use crate::snapshot::Body;

pub const MAX_LINKS: usize = 40;
/// Directories nested deeper than this are reported as left out. This limits stack use and open file descriptors.
pub const MAX_DEPTH: usize = 200;

pub type Chunks<'a> = Box<dyn Iterator<Item = Result<Vec<u8>>> + Send + 'a>;

pub trait Tree: std::any::Any + Send + Sync {
    fn root(&self) -> Result<Node>;
    /// Lists a directory's entries, sorted by name.
    fn list(&self, directory: &Node) -> Result<Vec<(BString, Node)>>;
    fn child(&self, directory: &Node, name: &BStr) -> Result<Option<Node>>;
    /// A file's bytes, or a link's target.
    fn chunks(&self, node: &Node) -> Result<Chunks<'_>>;
    /// A hash that identifies the bytes of a file or a link. Within one sandbox, the same bytes give the same id,
    /// unless only one of the two files was saved as SQLite pages.
    fn content_id(&self, node: &Node) -> Result<Hash>;

    /// Whether programs may see a file at `path` that this tree lacks, as in a container's home.
    fn is_partial_at(&self, _path: &TreePath) -> bool {
        false
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FileKind {
    File,
    Dir,
    Symlink,
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct LeftOut {
    #[serde(flatten, serialize_with = "TreePath::as_path_field")]
    pub path: TreePath,
    pub reason: LeftOutReason,
}

/// A file, directory or link.
#[derive(Clone, Debug, Serialize)]
pub struct Node {
    pub kind: FileKind,
    /// Permission bits, with set-id and sticky.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub modified: Timestamp,
    /// Why the path was left out. If this is set, nothing else about the node is known.
    pub left_out: Option<LeftOutReason>,
    /// A hash of the extended attributes.
    #[serde(skip)]
    pub xattrs: Hash,
    #[serde(skip)]
    pub handle: Handle,
}

impl Node {
    /// Whether the mode, owner, group or extended attributes differ. Times are ignored.
    pub fn differs_in_metadata(&self, other: &Self) -> bool {
        (self.mode, self.uid, self.gid, self.xattrs) != (other.mode, other.uid, other.gid, other.xattrs)
    }
}

/// The data that a tree needs to read one of its nodes.
#[derive(Clone, Debug)]
pub enum Handle {
    /// An entry of a snapshot: the index of its host directory in the sandbox, and its body.
    Saved(usize, Box<Body>),
    Inode(u32),
    /// An ancestor directory of a mount: its path, and the directory that the machine's disk has there, if any.
    AboveMount(Box<(TreePath, Option<Node>)>),
}

/// A sandbox's files at a checkpoint, or live.
#[derive(Clone)]
pub struct Files {
    pub tree: Arc<dyn Tree>,
    pub root: TreePath,
}

/// The number and total size of a tree's files, and the paths that were left out.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Census {
    pub files: u64,
    pub bytes: u64,
    pub left_out: Vec<LeftOut>,
}

impl Files {
    /// Finds the node at `path`. Symlinks among the parents are followed, and a final symlink too if `follow` is set.
    pub fn find(&self, path: &TreePath, follow: bool) -> Result<Option<Node>> {
        Ok(self.locate(path, follow)?.map(|(_, node)| node))
    }

    /// Like [`find`](Self::find), but also returns the node's path with symlinks resolved.
    pub fn locate(&self, path: &TreePath, follow: bool) -> Result<Option<(TreePath, Node)>> {
        let mut pending: Vec<BString> = path.parts().rev().map(BString::from).collect();
        let mut trail = vec![(self.root.clone(), self.tree.root()?)];
        let mut links = 0;
        while let Some(name) = pending.pop() {
            let Some((place, here)) = trail.last().filter(|(_, here)| here.kind == FileKind::Dir) else {
                return Ok(trail.pop().filter(|(_, here)| here.left_out.is_some()));
            };
            let is_machine = self.root == TreePath::machine_root();
            match name.as_bytes() {
                b"." => {}
                b".." if trail.len() > 1 => drop(trail.pop()),
                b".." if is_machine => {}
                b".." => return Ok(None),
                _ => match self.tree.child(here, name.as_bstr())? {
                    Some(link) if link.kind == FileKind::Symlink && (follow || !pending.is_empty()) => {
                        let target = self.link_target(&link)?;
                        links += 1;
                        if links > MAX_LINKS || (target.starts_with(b"/") && !is_machine) {
                            return Ok(None);
                        }
                        trail.truncate(if target.starts_with(b"/") { 1 } else { trail.len() });
                        pending.extend(
                            target.rsplit_str("/").filter(|part| !part.is_empty()).map(BString::from),
                        );
                    }
                    Some(node) => trail.push((place.join(&name), node)),
                    None => return Ok(None),
                },
            }
        }
        Ok(trail.pop())
    }

    /// Like [`find`](Self::find), but a path that is absent or was left out is an error.
    pub fn get(&self, path: &TreePath, follow: bool) -> Result<Node> {
        let missing = |why: String| Error::new(ErrorKind::UnknownPath, format!("{path} {why}"));
        match self.find(path, follow)? {
            Some(Node { left_out: Some(reason), .. }) => Err(missing(format!("is not saved: {reason}"))),
            Some(node) => Ok(node),
            None if self.tree.is_partial_at(path) => Err(missing(
                "does not exist there, or the container has never changed it".to_owned(),
            )
            .with_hint(
                "outside its project a container saves only what it changes; `belay exec` reads the rest",
            )),
            None => Err(missing("does not exist there".to_owned())
                .with_hint("`belay ls NAME DIR --at REF` lists what does")),
        }
    }

    /// A directory's entries, sorted by name.
    pub fn list(&self, directory: &Node) -> Result<Vec<(BString, Node)>> {
        if directory.kind == FileKind::Dir { self.tree.list(directory) } else { Ok(Vec::new()) }
    }

    /// Visits `top` and everything below it, in name order. `visit` returns whether to enter a directory.
    pub fn walk(
        &self,
        top: &TreePath,
        visit: &mut dyn FnMut(&TreePath, &Node) -> Result<bool>,
    ) -> Result<()> {
        let mut pending = Vec::from_iter(self.find(top, false)?.map(|node| (top.clone(), node)));
        // A guest's disk is untrusted: one directory can appear at two paths, or inside itself.
        let mut entered = std::collections::HashSet::new();
        while let Some((path, node)) = pending.pop() {
            if visit(&path, &node)?
                && node.kind == FileKind::Dir
                && !matches!(node.handle, Handle::Inode(number) if !entered.insert(number))
            {
                pending.extend(
                    self.list(&node)?.into_iter().rev().map(|(name, child)| (path.join(name), child)),
                );
            }
        }
        Ok(())
    }

    pub fn census(&self) -> Result<Census> {
        let mut census = Census::default();
        self.walk(&self.root, &mut |path, node| {
            match (node.left_out, node.kind) {
                (Some(reason), _) => census.left_out.push(LeftOut { path: path.clone(), reason }),
                (_, FileKind::Dir) => {}
                _ => (census.files, census.bytes) = (census.files + 1, census.bytes + node.size),
            }
            Ok(true)
        })?;
        Ok(census)
    }

    pub fn open(&self, file: &Node) -> Result<impl Read + Send + use<'_>> {
        Ok(ChunkReader::new(self.tree.chunks(file)?))
    }

    /// The first `limit` bytes of a file.
    pub fn read(&self, file: &Node, limit: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(file.size.min(limit) as usize);
        self.open(file)?.take(limit).read_to_end(&mut bytes).doing("read a saved file")?;
        Ok(bytes)
    }

    pub fn link_target(&self, link: &Node) -> Result<BString> {
        self.read(link, 4096).map(BString::from)
    }

    /// The first `limit` bytes of the file at `path`, if there is one.
    pub fn read_path(&self, path: &TreePath, limit: u64) -> Result<Option<Vec<u8>>> {
        let file = self.find(path, true)?.filter(|node| node.kind == FileKind::File);
        file.map(|file| self.read(&file, limit)).transpose()
    }
}

pub struct ChunkReader<I> {
    chunks: I,
    current: io::Cursor<Vec<u8>>,
}

impl<I> ChunkReader<I> {
    pub fn new(chunks: I) -> Self {
        Self { chunks, current: io::Cursor::default() }
    }
}

impl<I: Iterator<Item = Result<Vec<u8>>>> Read for ChunkReader<I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.position() == self.current.get_ref().len() as u64 {
            let Some(chunk) = self.chunks.next() else { return Ok(0) };
            self.current = io::Cursor::new(chunk?);
        }
        self.current.read(buffer)
    }
}

/// Pairs up two lists that are sorted by name.
pub fn pair_by_name<T>(
    old: Vec<T>,
    new: Vec<T>,
    name: impl Fn(&T) -> &BString,
) -> impl Iterator<Item = (Option<T>, Option<T>)> {
    let (mut old, mut new) = (old.into_iter().peekable(), new.into_iter().peekable());
    std::iter::from_fn(move || {
        let order = match (old.peek(), new.peek()) {
            (None, None) => return None,
            (Some(a), Some(b)) => name(a).cmp(name(b)),
            (Some(_), None) => std::cmp::Ordering::Less,
            (None, Some(_)) => std::cmp::Ordering::Greater,
        };
        Some((old.next_if(|_| order.is_le()), new.next_if(|_| order.is_ge())))
    })
}
