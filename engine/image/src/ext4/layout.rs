//! The superblock and the group descriptors: where the inodes are.

use std::ops::Range;

use belay_base::error::{Error, Result};
use belay_store::BLOCK;

const SUPERBLOCK_OFFSET: usize = 1024;
const MAGIC: u16 = 0xef53;
const NEEDS_RECOVERY: u32 = 0x4;
const WIDE_DESCRIPTORS: u32 = 0x80;
/// The `incompat` feature flags that the reader supports without checking for them: file types in entries, extents,
/// flexible groups, multi-mount protection, a checksum seed and large directories.
const HARMLESS: u32 = 0x2 | 0x40 | 0x200 | 0x100 | 0x2000 | 0x4000;
const MAX_GROUPS: u64 = 1 << 20;

pub(super) struct Layout {
    pub inode_size: usize,
    inodes_per_group: u32,
    /// The first block of each group's inode table.
    tables: Vec<u64>,
    /// The journal's inode, if the filesystem was neither frozen nor unmounted.
    pub journal_to_replay: Option<u32>,
}

pub(super) fn corrupt(what: &str) -> Error {
    Error::machine(format!("the machine's filesystem cannot be read: {what}"))
        .with_hint("the machine damaged it; an earlier checkpoint can still be read and rewound to")
}

/// Reads `N` bytes at `at`. Returns zeros beyond the end, which is the value of the fields that a short inode lacks.
fn bytes_at<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes.get(at..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}

pub(super) fn le16(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes(bytes_at(bytes, at))
}

pub(super) fn le32(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes_at(bytes, at))
}

pub(super) fn be32(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(bytes_at(bytes, at))
}

impl Layout {
    pub(super) fn read(disk_blocks: u64, block: impl Fn(u64) -> Result<Vec<u8>>) -> Result<Self> {
        let first = block(0)?;
        let superblock = &first[SUPERBLOCK_OFFSET..];
        let incompatible = le32(superblock, 0x60);
        let (inode_size, inodes_per_group) = (usize::from(le16(superblock, 0x58)), le32(superblock, 0x28));
        let descriptor_size =
            if incompatible & WIDE_DESCRIPTORS == 0 { 32 } else { usize::from(le16(superblock, 0xfe)) };
        let groups = u64::from(le32(superblock, 0).checked_div(inodes_per_group).unwrap_or(0));
        if le16(superblock, 0x38) != MAGIC {
            return Err(corrupt("it is not ext4"));
        }
        if le32(superblock, 0x18) != 2 || incompatible & !(HARMLESS | NEEDS_RECOVERY | WIDE_DESCRIPTORS) != 0
        {
            return Err(corrupt("it has a block size or a feature that belay does not read"));
        }
        let fits = |size: usize, least| size.is_power_of_two() && (least..=BLOCK).contains(&size);
        if !fits(inode_size, 128)
            || !fits(descriptor_size, 32)
            || !(1..=MAX_GROUPS.min(disk_blocks / 2)).contains(&groups)
        {
            return Err(corrupt("its superblock makes no sense"));
        }

        let mut tables = Vec::new();
        for index in 1..=(groups * descriptor_size as u64).div_ceil(BLOCK as u64) {
            let table = |descriptor: &[u8]| {
                u64::from(le32(descriptor, 0x8)) | u64::from(le32(descriptor, 0x28)) << 32
            };
            tables
                .extend(block(index)?.chunks(descriptor_size).map(table).map(|first| first.min(disk_blocks)));
        }
        tables.truncate(groups as usize);
        let journal_to_replay = (incompatible & NEEDS_RECOVERY != 0).then(|| le32(superblock, 0xe0));
        Ok(Self { inode_size, inodes_per_group, tables, journal_to_replay })
    }

    /// Whether each inode is at the same place on disk in both layouts.
    pub(super) fn matches(&self, other: &Self) -> bool {
        (self.inode_size, self.inodes_per_group, &self.tables)
            == (other.inode_size, other.inodes_per_group, &other.tables)
    }

    /// The block that holds an inode, and the inode's offset in that block.
    pub(super) fn place_of(&self, number: u32) -> Result<(u64, usize)> {
        let index = number.wrapping_sub(1);
        let table = self
            .tables
            .get((index / self.inodes_per_group) as usize)
            .ok_or_else(|| corrupt("an inode does not exist"))?;
        let offset = (index % self.inodes_per_group) as usize * self.inode_size;
        Ok((table + (offset / BLOCK) as u64, offset % BLOCK))
    }

    /// Picks from the sorted `blocks` those that lie in an inode table, each with the inode numbers that it holds.
    pub(super) fn inodes_in<'a>(&'a self, blocks: &'a [u64]) -> impl Iterator<Item = (u64, Range<u64>)> + 'a {
        let (per_block, per_group) = ((BLOCK / self.inode_size) as u64, u64::from(self.inodes_per_group));
        (0..).zip(&self.tables).flat_map(move |(group, &table)| {
            let inside = blocks[blocks.partition_point(|&block| block < table)..].iter();
            inside.take_while(move |&&block| (block - table) * per_block < per_group).map(move |&block| {
                let first = (block - table) * per_block;
                let base = group * per_group + 1;
                (block, base + first..base + (first + per_block).min(per_group))
            })
        })
    }
}
