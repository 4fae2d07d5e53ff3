//! Reads ext4 from a checkpoint's blocks, without the guest and without mounting.
//!
//! The untrusted guest wrote every byte, so each number is checked before it is used, and each walk is bounded.
//! [`Ext4`] implements [`Tree`]. [`changes`] narrows a diff to the directories where two disks can differ.

mod changes;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod inode;
mod journal;
mod layout;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use belay_base::error::Result;
use belay_store::{BLOCK, Blocks, Hash, Store};
use belay_tree::files::{Chunks, FileKind, Handle, Node, Tree};
use bstr::{BStr, BString};
pub use changes::Touched;
use lru::LruCache;
use parking_lot::Mutex;

use self::inode::{Extent, Inode};
use self::journal::Replayed;
use self::layout::{Layout, corrupt, le16, le32};

const ROOT: u32 = 2;
const CACHED_BLOCKS: std::num::NonZeroUsize = std::num::NonZeroUsize::new(512).unwrap();
const CHUNK_BLOCKS: u64 = 16;
/// The size limit for one directory, which allows about ten million entries.
const MAX_DIRECTORY_BYTES: u64 = 256 << 20;

pub struct Ext4 {
    store: Arc<Store>,
    disk: Blocks,
    layout: Layout,
    /// Blocks whose newest version is still in the journal.
    replayed: HashMap<u64, Replayed>,
    metadata: Mutex<LruCache<u64, Arc<Vec<u8>>>>,
}

impl Ext4 {
    pub fn open(store: &Arc<Store>, disk: Blocks) -> Result<Self> {
        let mut filesystem = Self {
            store: Arc::clone(store),
            disk,
            layout: Layout::read(disk.count, |block| disk.read(store, block))?,
            replayed: HashMap::new(),
            metadata: Mutex::new(LruCache::new(CACHED_BLOCKS)),
        };
        if let Some(journal) = filesystem.layout.journal_to_replay {
            filesystem.replayed = journal::replay(&filesystem, journal)?;
            filesystem.metadata.lock().clear();
        }
        Ok(filesystem)
    }

    /// The extended attributes and ACLs of `node`, with their full names.
    pub fn attributes(&self, node: &Node) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        self.inode_of(node)?.attributes(self)
    }

    /// The inode number of `node`, if it is a regular file with more than one hard link.
    pub fn shared_inode(&self, node: &Node) -> Result<Option<u32>> {
        let (FileKind::File, Handle::Inode(number)) = (node.kind, &node.handle) else { return Ok(None) };
        Ok((self.inode(*number)?.link_count() > 1).then_some(*number))
    }

    fn block(&self, index: u64) -> Result<Vec<u8>> {
        match self.replayed.get(&index) {
            _ if index >= self.disk.count => Err(corrupt("a block lies beyond the disk")),
            Some(copy) => Ok(copy.restore(self.disk.read(&self.store, copy.block)?)),
            None => self.disk.read(&self.store, index),
        }
    }

    fn cached_block(&self, index: u64) -> Result<Arc<Vec<u8>>> {
        if let Some(block) = self.metadata.lock().get(&index) {
            return Ok(Arc::clone(block));
        }
        let block = Arc::new(self.block(index)?);
        self.metadata.lock().put(index, Arc::clone(&block));
        Ok(block)
    }

    fn inode(&self, number: u32) -> Result<Inode> {
        let (block, offset) = self.layout.place_of(number)?;
        Ok(Inode::new(number, &self.cached_block(block)?[offset..offset + self.layout.inode_size]))
    }

    fn inode_of(&self, node: &Node) -> Result<Inode> {
        match node.handle {
            Handle::Inode(number) => self.inode(number),
            _ => Err(corrupt("this file is from another tree")),
        }
    }

    /// A directory's names and inode numbers, without `.` and `..`. A hashed directory's index blocks read as empty.
    fn entries(&self, directory: &Inode) -> Result<Vec<(BString, u32)>> {
        if directory.size() > MAX_DIRECTORY_BYTES {
            return Err(corrupt("a directory is too large"));
        }
        let mut entries = Vec::new();
        for (_, physical) in mapped_blocks(&directory.map(self)?.extents, directory.size()) {
            let block = self.cached_block(physical)?;
            let mut rest = &block[..];
            while rest.len() >= 8 {
                let (number, length, name_length) =
                    (le32(rest, 0), usize::from(le16(rest, 4)), usize::from(rest[6]));
                let (entry, next) =
                    rest.split_at_checked(length).ok_or_else(|| corrupt("a directory entry is too long"))?;
                let name =
                    entry.get(8..8 + name_length).ok_or_else(|| corrupt("a directory entry is too short"))?;
                if number != 0 && !matches!(name, b"" | b"." | b"..") {
                    if name.contains(&b'/') || name.contains(&0) {
                        return Err(corrupt("a file name holds a slash or a zero"));
                    }
                    entries.push((name.into(), number));
                }
                rest = next;
            }
        }
        Ok(entries)
    }

    /// Reads `count` blocks of a file, starting at block `first`. Holes read as zeros.
    fn read_blocks(&self, extents: &[Extent], first: u64, count: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(count as usize * BLOCK);
        for logical in first..first + count {
            match Extent::find(extents, logical) {
                Some(physical) => bytes.extend(self.block(physical)?),
                None => bytes.extend([0; BLOCK]),
            }
        }
        Ok(bytes)
    }
}

/// The logical and physical numbers of the blocks that hold the first `size` bytes.
fn mapped_blocks(extents: &[Extent], size: u64) -> impl Iterator<Item = (u64, u64)> {
    let blocks = extents
        .iter()
        .flat_map(|extent| (0..extent.length).map(|i| (extent.logical + i, extent.physical + i)));
    blocks.take_while(move |(logical, _)| *logical < size.div_ceil(BLOCK as u64))
}

impl Tree for Ext4 {
    fn root(&self) -> Result<Node> {
        self.inode(ROOT)?.node(self)
    }

    fn list(&self, directory: &Node) -> Result<Vec<(BString, Node)>> {
        let mut entries = self.entries(&self.inode_of(directory)?)?;
        entries.sort_unstable();
        entries.dedup_by(|a, b| a.0 == b.0);
        entries.into_iter().map(|(name, number)| Ok((name, self.inode(number)?.node(self)?))).collect()
    }

    fn child(&self, directory: &Node, name: &BStr) -> Result<Option<Node>> {
        let found =
            self.entries(&self.inode_of(directory)?)?.into_iter().find(|(candidate, _)| candidate == name);
        found.map(|(_, number)| self.inode(number)?.node(self)).transpose()
    }

    fn chunks(&self, node: &Node) -> Result<Chunks<'_>> {
        let inode = self.inode_of(node)?;
        if let Some(target) = inode.inline_target() {
            return Ok(Box::new(std::iter::once(Ok(target.to_vec()))));
        }
        let (extents, size) = (inode.map(self)?.extents, node.size);
        let blocks = size.div_ceil(BLOCK as u64);
        Ok(Box::new((0..blocks).step_by(CHUNK_BLOCKS as usize).map(move |first| {
            let mut bytes = self.read_blocks(&extents, first, CHUNK_BLOCKS.min(blocks - first))?;
            bytes.truncate((size - first * BLOCK as u64).min(bytes.len() as u64) as usize);
            Ok(bytes)
        })))
    }

    /// Derives the id from the disk's block hashes, so that only the last, partial block of data has to be read.
    fn content_id(&self, node: &Node) -> Result<Hash> {
        let inode = self.inode_of(node)?;
        if node.kind == FileKind::Other {
            return Ok(Hash::of(inode.identity()));
        }
        if let Some(target) = inode.inline_target() {
            return Ok(Hash::of(target));
        }
        let mut hasher = blake3::Hasher::new();
        hasher.update(&node.size.to_le_bytes());
        for (logical, physical) in mapped_blocks(&inode.map(self)?.extents, node.size) {
            let used = (node.size - logical * BLOCK as u64).min(BLOCK as u64) as usize;
            let hash = if used < BLOCK || self.replayed.contains_key(&physical) {
                let block = self.block(physical)?;
                if block[..used].iter().all(|&byte| byte == 0) {
                    Hash::ZERO
                } else {
                    Hash::of(&block[..used])
                }
            } else {
                self.disk.leaf(&self.store, physical)?
            };
            if hash != Hash::ZERO {
                hasher.update(&logical.to_le_bytes()).update(&hash.0);
            }
        }
        Ok(Hash(hasher.finalize().into()))
    }
}
