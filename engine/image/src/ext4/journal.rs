//! Replays ext4's journal in memory, for a disk that was saved without being frozen.

use std::collections::HashMap;

use belay_base::error::Result;
use belay_store::BLOCK;

use super::Ext4;
use super::inode::Extent;
use super::layout::{be32, corrupt};

const MAGIC: u32 = 0xc03b_3998;
const DESCRIPTOR: u32 = 1;
const COMMIT: u32 = 2;
const REVOKE: u32 = 5;
const HEADER: usize = 12;
const WIDE_BLOCKS: u32 = 0x2;
const CHECKSUMS_V2: u32 = 0x8;
const CHECKSUMS_V3: u32 = 0x10;
const TAG_ESCAPED: u32 = 0x1;
const TAG_SAME_UUID: u32 = 0x2;
const TAG_LAST: u32 = 0x8;
const MAX_JOURNAL_BLOCKS: u32 = 1 << 18;

/// A block's copy in the journal.
#[derive(Clone, Copy)]
pub(super) struct Replayed {
    pub block: u64,
    /// Whether the block began with the journal's magic number, which is zeroed in the copy.
    is_escaped: bool,
}

impl Replayed {
    pub(super) fn restore(self, mut bytes: Vec<u8>) -> Vec<u8> {
        if self.is_escaped {
            bytes[..4].copy_from_slice(&MAGIC.to_be_bytes());
        }
        bytes
    }
}

/// The newest committed copy of each block in the journal.
pub(super) fn replay(filesystem: &Ext4, journal: u32) -> Result<HashMap<u64, Replayed>> {
    let extents = filesystem.inode(journal)?.map(filesystem)?.extents;
    let locate =
        |index: u32| Extent::find(&extents, index.into()).ok_or_else(|| corrupt("its journal has a hole"));
    let superblock = filesystem.block(locate(0)?)?;
    let (length, first, start) = (be32(&superblock, 0x10), be32(&superblock, 0x14), be32(&superblock, 0x1c));
    let mut replayed = HashMap::new();
    if be32(&superblock, 0) != MAGIC || length > MAX_JOURNAL_BLOCKS {
        return Err(corrupt("its journal is malformed"));
    }
    if start == 0 {
        return Ok(replayed);
    }

    let features = be32(&superblock, 0x28);
    let has = |feature: u32| features & feature != 0;
    let tag_size = if has(CHECKSUMS_V3) {
        16
    } else {
        8 + 4 * usize::from(has(WIDE_BLOCKS)) + 2 * usize::from(has(CHECKSUMS_V2))
    };
    let usable = if has(CHECKSUMS_V2 | CHECKSUMS_V3) { BLOCK - 4 } else { BLOCK };
    // The log is a ring buffer. Read at most one full turn of it.
    let mut log = (start..length).chain(first..start.min(length)).map(locate);
    let mut sequence = be32(&superblock, 0x18);
    let (mut written, mut revoked) = (Vec::new(), Vec::new());
    while let Some(place) = log.next() {
        let block = filesystem.block(place?)?;
        if be32(&block, 0) != MAGIC || be32(&block, 8) != sequence {
            break;
        }
        match be32(&block, 4) {
            DESCRIPTOR => {
                let mut at = HEADER;
                while at + tag_size <= usable
                    && let Some(copy) = log.next()
                {
                    let flags = be32(&block, at + 4) & 0xffff;
                    let high = if has(WIDE_BLOCKS) { be32(&block, at + 8) } else { 0 };
                    let target = u64::from(be32(&block, at)) | u64::from(high) << 32;
                    written.push((target, Replayed { block: copy?, is_escaped: flags & TAG_ESCAPED != 0 }));
                    at += if flags & TAG_LAST != 0 {
                        BLOCK
                    } else {
                        tag_size + if flags & TAG_SAME_UUID == 0 { 16 } else { 0 }
                    };
                }
            }
            REVOKE => {
                let records = block.get(16..be32(&block, HEADER) as usize).unwrap_or_default();
                let number =
                    |record: &[u8]| record.iter().fold(0, |number, &byte| number << 8 | u64::from(byte));
                revoked.extend(records.chunks_exact(if has(WIDE_BLOCKS) { 8 } else { 4 }).map(number));
                revoked.truncate(MAX_JOURNAL_BLOCKS as usize * 16);
            }
            COMMIT => {
                // A revocation applies to its own transaction and to all earlier transactions.
                replayed.extend(written.drain(..));
                for target in revoked.drain(..) {
                    replayed.remove(&target);
                }
                sequence = sequence.wrapping_add(1);
            }
            _ => break,
        }
    }
    Ok(replayed)
}
