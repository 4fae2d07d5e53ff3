//! Uses the blocks that differ between two disks to find the inodes and directories that may differ.
//!
//! A changed block is part of an inode table, or belongs to some inode. An index maps blocks to their inodes, and
//! inodes to the directories that hold them. The index keeps every entry that was ever true for the sandbox, so it only
//! grows and can be updated from the changes alone. An outdated entry costs one needless comparison.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::time::Duration;

use belay_base::error::Result;
use belay_store::{BLOCK, Blocks, Json};
use belay_tree::files::{FileKind, Handle, Node};
use rusqlite::{Connection, OptionalExtension, TransactionBehavior};

use super::Ext4;

/// Extents are split at multiples of this many blocks, so that finding a block's owners is one short range scan.
const BUCKET_BLOCKS: u64 = 1024;
const SCHEMA: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS disks (id INTEGER PRIMARY KEY, disk TEXT NOT NULL UNIQUE);
    CREATE TABLE IF NOT EXISTS links (inode INTEGER, parent INTEGER, PRIMARY KEY (inode, parent)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS extents (first INTEGER, end INTEGER, inode INTEGER, PRIMARY KEY (first, end, inode)) WITHOUT ROWID;";

/// The inodes that may differ between two disks, and every directory above them.
pub struct Touched(Option<HashSet<u32>>);

impl Touched {
    /// Compares two disks. The index at `path` is only a cache: if it cannot be used, every inode counts as touched.
    pub fn between(old: &Ext4, new: &Ext4, path: &Path) -> Self {
        if old.disk == new.disk {
            return Self(Some(HashSet::new()));
        }
        Self(old.layout.matches(&new.layout).then(|| touched(old, new, path).ok()).flatten())
    }

    /// Whether `old` and `new` are the same inode, with nothing changed in or below it.
    pub fn is_same(&self, old: &Node, new: &Node) -> bool {
        match (&old.handle, &new.handle, &self.0) {
            (Handle::Inode(a), Handle::Inode(b), Some(touched)) => a == b && !touched.contains(a),
            _ => false,
        }
    }
}

fn touched(old: &Ext4, new: &Ext4, path: &Path) -> Result<HashSet<u32>> {
    let mut connection = Connection::open(path)?;
    connection.busy_timeout(Duration::from_secs(30))?;
    connection.execute_batch(SCHEMA)?;
    let index = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    if !is_indexed(&index, old)? {
        let latest: Option<Json<Blocks>> = index
            .query_row("SELECT disk FROM disks ORDER BY id DESC LIMIT 1", [], |row| row.get(0))
            .optional()?;
        // The disk that was indexed last may have been garbage collected or reformatted since.
        let base = latest
            .and_then(|Json(disk)| Ext4::open(&old.store, disk).ok())
            .filter(|base| base.layout.matches(&old.layout));
        let since_base = base.and_then(|base| changed_inodes(&index, Some(&base), old).ok());
        add(&index, old, &since_base.map_or_else(|| changed_inodes(&index, None, old), Ok)?)?;
    }
    let changed = changed_inodes(&index, Some(old), new)?;
    if !is_indexed(&index, new)? {
        add(&index, new, &changed)?;
    }

    let mut touched: HashSet<u32> = changed.iter().copied().collect();
    let mut pending: Vec<u32> = changed.into_iter().collect();
    while let Some(inode) = pending.pop() {
        for parent in index
            .prepare_cached("SELECT parent FROM links WHERE inode = ?")?
            .query_map([inode], |row| row.get(0))?
        {
            pending.extend(Some(parent?).filter(|&parent| touched.insert(parent)));
        }
    }
    index.commit()?;
    Ok(touched)
}

fn is_indexed(index: &Connection, filesystem: &Ext4) -> Result<bool> {
    Ok(index.prepare_cached("SELECT 1 FROM disks WHERE disk = ?")?.exists([Json(filesystem.disk)])?)
}

/// The inodes that differ between `old`, which must be in the index, and `new`. Without `old`, all inodes of `new`.
fn changed_inodes(index: &Connection, old: Option<&Ext4>, new: &Ext4) -> Result<BTreeSet<u32>> {
    let old_disk = old.map_or(Blocks::zeros(new.disk.count), |old| old.disk);
    let mut blocks: Vec<u64> =
        old_disk.changes_to(&new.store, new.disk)?.into_iter().map(|(block, _)| block).collect();
    blocks.extend(
        old.into_iter()
            .chain([new])
            .flat_map(|filesystem| filesystem.replayed.keys())
            .filter(|&&block| block < new.disk.count),
    );
    blocks.sort_unstable();
    blocks.dedup();

    let mut changed = BTreeSet::new();
    for (block, numbers) in new.layout.inodes_in(&blocks) {
        let (before, after) = (old.map_or(Ok(vec![0; BLOCK]), |old| old.block(block))?, new.block(block)?);
        let pairs = before.chunks(new.layout.inode_size).zip(after.chunks(new.layout.inode_size));
        changed.extend(numbers.zip(pairs).filter(|(_, (a, b))| a != b).map(|(number, _)| number as u32));
    }
    // A file's data can change while its inode does not: through `mmap`, or by a direct write to the device.
    let mut owners =
        index.prepare_cached("SELECT first, end, inode FROM extents WHERE first BETWEEN ? AND ?")?;
    for bucket in blocks.chunk_by(|a, b| a / BUCKET_BLOCKS == b / BUCKET_BLOCKS) {
        let range = [bucket[0] / BUCKET_BLOCKS * BUCKET_BLOCKS, bucket[bucket.len() - 1]];
        for row in owners.query_map(range, |row| <(u64, u64, u32)>::try_from(row))? {
            let (first, end, inode) = row?;
            if bucket.get(bucket.partition_point(|&block| block < first)).is_some_and(|&block| block < end) {
                changed.insert(inode);
            }
        }
    }
    Ok(changed)
}

fn add(index: &Connection, filesystem: &Ext4, inodes: &BTreeSet<u32>) -> Result<()> {
    let mut add_link = index.prepare_cached("INSERT OR IGNORE INTO links VALUES (?, ?)")?;
    let mut add_extent = index.prepare_cached("INSERT OR IGNORE INTO extents VALUES (?, ?, ?)")?;
    let mut claimed = 0;
    for &number in inodes {
        let inode = filesystem.inode(number)?;
        if !inode.is_in_use() {
            continue;
        }
        let map = inode.map(filesystem)?;
        let singles = map.nodes.iter().copied().chain(inode.xattr_block()).map(|block| (block, 1));
        for (mut first, length) in
            map.extents.iter().map(|extent| (extent.physical, extent.length)).chain(singles)
        {
            claimed += length;
            if claimed > 2 * filesystem.disk.count {
                return Err(super::corrupt("files share their blocks"));
            }
            let end = first + length;
            while first < end {
                let cut = end.min((first / BUCKET_BLOCKS + 1) * BUCKET_BLOCKS);
                add_extent.execute((first, cut, number))?;
                first = cut;
            }
        }
        if inode.kind() == FileKind::Dir {
            for (_, child) in filesystem.entries(&inode)? {
                add_link.execute([child, number])?;
            }
        }
    }
    index.execute("INSERT INTO disks (disk) VALUES (?)", [Json(filesystem.disk)])?;
    Ok(())
}
