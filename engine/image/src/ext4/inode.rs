//! An inode: its attributes, and the map from the file's blocks to the disk's blocks.

use belay_base::error::Result;
use belay_store::{BLOCK, Hash, encode};
use belay_tree::files::{FileKind, Handle, Node};
use jiff::Timestamp;

use super::Ext4;
use super::layout::{corrupt, le16, le32};

const BLOCK_MAP: std::ops::Range<usize> = 0x28..0x64;
const BASE_SIZE: usize = 128;
const USES_EXTENTS: u32 = 0x8_0000;
const EXTENT_MAGIC: u16 = 0xf30a;
const MAX_EXTENT_DEPTH: u16 = 5;
/// A length above this marks an extent that is allocated and reads as zeros.
const UNWRITTEN: u16 = 0x8000;
const DIRECT_BLOCKS: usize = 12;
const XATTR_MAGIC: u32 = 0xea02_0000;
const XATTR_BLOCK_HEADER: usize = 32;

pub(super) struct Inode {
    number: u32,
    raw: Vec<u8>,
}

#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub logical: u64,
    pub physical: u64,
    pub length: u64,
}

#[derive(Default)]
pub(super) struct BlockMap {
    /// The extents, in logical order and without overlaps.
    pub extents: Vec<Extent>,
    /// The blocks that hold the map itself.
    pub nodes: Vec<u64>,
    mapped: u64,
}

impl Extent {
    pub(super) fn find(extents: &[Self], logical: u64) -> Option<u64> {
        let extent = extents[..extents.partition_point(|extent| extent.logical <= logical)].last()?;
        (logical - extent.logical < extent.length).then(|| extent.physical + logical - extent.logical)
    }
}

impl Inode {
    pub(super) fn new(number: u32, raw: &[u8]) -> Self {
        Self { number, raw: raw.to_vec() }
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.link_count() > 0
    }

    pub(super) fn kind(&self) -> FileKind {
        match le16(&self.raw, 0) >> 12 {
            0x8 => FileKind::File,
            0x4 => FileKind::Dir,
            0xa => FileKind::Symlink,
            _ => FileKind::Other,
        }
    }

    pub(super) fn size(&self) -> u64 {
        u64::from(le32(&self.raw, 0x4)) | u64::from(le32(&self.raw, 0x6c)) << 32
    }

    /// The bytes that distinguish one device, pipe or socket from another.
    pub(super) fn identity(&self) -> &[u8] {
        &self.raw[BLOCK_MAP]
    }

    /// The target of a short symlink, which ext4 stores in place of the block map.
    pub(super) fn inline_target(&self) -> Option<&[u8]> {
        (self.kind() == FileKind::Symlink && self.size() < BLOCK_MAP.len() as u64)
            .then(|| &self.identity()[..self.size() as usize])
    }

    pub(super) fn xattr_block(&self) -> Option<u64> {
        Some(u64::from(le32(&self.raw, 0x68)) | u64::from(le16(&self.raw, 0x76)) << 32)
            .filter(|&block| block != 0)
    }

    pub(super) fn node(&self, filesystem: &Ext4) -> Result<Node> {
        let wide = |low, high| u32::from(le16(&self.raw, low)) | u32::from(le16(&self.raw, high)) << 16;
        // The extra field has two more bits of seconds, then the nanoseconds.
        let extra = if le16(&self.raw, 0x80) >= 12 { le32(&self.raw, 0x88) } else { 0 };
        let seconds = i64::from(le32(&self.raw, 0x10) as i32) + (i64::from(extra & 3) << 32);
        let kind = self.kind();
        Ok(Node {
            kind,
            mode: u32::from(le16(&self.raw, 0)) & 0o7777,
            uid: wide(0x2, 0x78),
            gid: wide(0x18, 0x7a),
            size: if matches!(kind, FileKind::File | FileKind::Symlink) { self.size() } else { 0 },
            modified: Timestamp::new(seconds, (extra >> 2).min(999_999_999) as i32).unwrap_or_default(),
            left_out: None,
            xattrs: self.xattr_digest(filesystem)?,
            handle: Handle::Inode(self.number),
        })
    }

    pub(super) fn map(&self, filesystem: &Ext4) -> Result<BlockMap> {
        let mut map = BlockMap::default();
        if self.kind() == FileKind::Other || self.inline_target().is_some() {
            return Ok(map);
        }
        if le32(&self.raw, 0x20) & USES_EXTENTS != 0 {
            map.add_extents(filesystem, self.identity(), MAX_EXTENT_DEPTH + 1)?;
            return Ok(map);
        }
        let mut logical = 0;
        for slot in 0..BLOCK_MAP.len() / 4 {
            let depth = (slot + 1).saturating_sub(DIRECT_BLOCKS) as u32;
            map.add_indirect(filesystem, le32(self.identity(), slot * 4).into(), depth, &mut logical)?;
        }
        Ok(map)
    }

    pub(super) fn link_count(&self) -> u16 {
        le16(&self.raw, 0x1a)
    }

    /// The names and values of the extended attributes, as `getxattr` would return them.
    pub(super) fn attributes(&self, filesystem: &Ext4) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let named = |(namespace, name, value): StoredXattr| {
            let (prefix, value) = match namespace {
                1 => ("user.", value),
                2 => ("system.posix_acl_access", expand_acl(&value)),
                3 => ("system.posix_acl_default", expand_acl(&value)),
                4 => ("trusted.", value),
                6 => ("security.", value),
                _ => return None,
            };
            Some(([prefix.as_bytes(), &name].concat(), value))
        };
        Ok(self.stored_xattrs(filesystem)?.into_iter().filter_map(named).collect())
    }

    fn xattr_digest(&self, filesystem: &Ext4) -> Result<Hash> {
        let found = self.stored_xattrs(filesystem)?;
        Ok(if found.is_empty() { Hash::ZERO } else { Hash::of(&encode(&found)) })
    }

    fn stored_xattrs(&self, filesystem: &Ext4) -> Result<Vec<StoredXattr>> {
        let mut found = Vec::new();
        let spare = self.raw.get(BASE_SIZE + usize::from(le16(&self.raw, 0x80))..).unwrap_or_default();
        if le32(spare, 0) == XATTR_MAGIC {
            read_xattrs(&spare[4..], 0, &mut found);
        }
        if let Some(block) = self.xattr_block() {
            read_xattrs(&filesystem.cached_block(block)?, XATTR_BLOCK_HEADER, &mut found);
        }
        found.sort();
        Ok(found)
    }
}

/// An extended attribute as ext4 stores it: the namespace's number, the name within the namespace, and the value.
type StoredXattr = (u8, Vec<u8>, Vec<u8>);

/// Converts an ACL to the system call's format, which has an id in every entry. ext4 stores an id only in the entries
/// for a named user or group.
fn expand_acl(stored: &[u8]) -> Vec<u8> {
    const NAMED_TAGS: [u16; 2] = [0x2, 0x8];
    let (mut acl, mut at) = (2_u32.to_le_bytes().to_vec(), 4);
    while let Some(tag_and_rights) = stored.get(at..at + 4) {
        let is_named = NAMED_TAGS.contains(&le16(stored, at));
        acl.extend(tag_and_rights);
        acl.extend(if is_named { le32(stored, at + 4) } else { u32::MAX }.to_le_bytes());
        at += if is_named { 8 } else { 4 };
    }
    acl
}

/// Adds the attribute entries from offset `at` onwards to `found`. Their values' offsets are relative to `area`.
fn read_xattrs(area: &[u8], mut at: usize, found: &mut Vec<StoredXattr>) {
    let bytes = |start: usize, length: usize| area.get(start..start + length).unwrap_or_default().to_vec();
    while le32(area, at) != 0 {
        let name_length = usize::from(area[at]);
        let value = bytes(le16(area, at + 2).into(), le32(area, at + 8) as usize);
        found.push((area[at + 1], bytes(at + 16, name_length), value));
        at += (16 + name_length).next_multiple_of(4);
    }
}

impl BlockMap {
    /// Adds the extents below an extent tree's node, whose depth must be less than `above`, its parent's depth.
    fn add_extents(&mut self, filesystem: &Ext4, node: &[u8], above: u16) -> Result<()> {
        let depth = le16(node, 6);
        if le16(node, 0) != EXTENT_MAGIC || depth >= above {
            return Err(corrupt("an extent tree is malformed"));
        }
        for entry in node[12..].chunks_exact(12).take(le16(node, 2).into()) {
            if depth > 0 {
                let child =
                    self.node(filesystem, u64::from(le32(entry, 4)) | u64::from(le16(entry, 8)) << 32)?;
                self.add_extents(filesystem, &child, depth)?;
            } else if le16(entry, 4) <= UNWRITTEN {
                let physical = u64::from(le32(entry, 8)) | u64::from(le16(entry, 6)) << 32;
                self.push(
                    filesystem,
                    Extent { logical: le32(entry, 0).into(), physical, length: le16(entry, 4).into() },
                )?;
            }
        }
        Ok(())
    }

    fn add_indirect(&mut self, filesystem: &Ext4, block: u64, depth: u32, logical: &mut u64) -> Result<()> {
        if block != 0 && depth > 0 {
            let node = self.node(filesystem, block)?;
            return (0..BLOCK / 4).try_for_each(|slot| {
                self.add_indirect(filesystem, le32(&node, slot * 4).into(), depth - 1, logical)
            });
        }
        if block != 0 {
            self.push(filesystem, Extent { logical: *logical, physical: block, length: 1 })?;
        }
        *logical += (BLOCK as u64 / 4).pow(depth);
        Ok(())
    }

    fn node(&mut self, filesystem: &Ext4, block: u64) -> Result<Vec<u8>> {
        // A node maps hundreds of blocks, so a map with more nodes than this must contain a cycle.
        if self.nodes.len() as u64 > filesystem.disk.count / 64 {
            return Err(corrupt("a file's block map is too large"));
        }
        self.nodes.push(block);
        filesystem.block(block)
    }

    fn push(&mut self, filesystem: &Ext4, extent: Extent) -> Result<()> {
        self.mapped += extent.length;
        let is_ordered = self.extents.last().is_none_or(|last| last.logical + last.length <= extent.logical);
        if !is_ordered
            || extent.length == 0
            || self.mapped.max(extent.physical + extent.length) > filesystem.disk.count
        {
            return Err(corrupt("a file's extents overlap or lie beyond the disk"));
        }
        self.extents.push(extent);
        Ok(())
    }
}
