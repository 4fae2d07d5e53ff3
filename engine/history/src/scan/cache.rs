//! The result of an earlier walk of a directory.
//! The next walk need not read a file whose stamp (inode, size and times) is unchanged.
//!
//! Losing the cache costs only time, so it is verified when read and never synced to disk.

use std::path::PathBuf;

use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;
use belay_base::{fault, sys};
use belay_directory::found::Found;
use belay_store::{Hash, decode, encode};
use belay_tree::snapshot::Snapshot;
use serde::{Deserialize, Serialize};

use crate::sandbox::Sandbox;

/// After a reboot, files that changed this shortly before the cache was written are read again. A power cut can keep a
/// file's new stamp and lose its new bytes, which the kernel holds in memory for 30 seconds.
const UNFLUSHED_SECONDS: i64 = 600;

#[derive(Serialize, Deserialize)]
pub(super) struct Cache {
    /// A checkpoint that holds every object that this cache refers to, and that checkpoint's snapshot.
    vouched_by: (CheckpointNumber, Hash),
    /// The boot id and the Unix time at which the cache was written.
    written: (String, i64),
    pub root: Found,
}

impl Cache {
    pub(super) fn read(sandbox: &Sandbox, index: usize) -> Option<Self> {
        Self::read_any(sandbox, index).filter(|cache| cache.is_vouched_for(sandbox, index))
    }

    /// Writes the cache, with only the parts of `root` that checkpoint `number` holds.
    pub(super) fn write(
        sandbox: &Sandbox,
        index: usize,
        mut root: Found,
        number: CheckpointNumber,
    ) -> Result<()> {
        let (store, snapshot) = (&*sandbox.engine.store, sandbox.state(number)?.snapshot(index)?);
        root.keep_within(Some(&store.get_value::<Snapshot>(snapshot)?.root), store)?;
        let written = (sys::boot_id().unwrap_or_default(), jiff::Timestamp::now().as_second());
        let (body, path) =
            (encode(&Self { vouched_by: (number, snapshot), written, root }), file(sandbox, index));
        let staged = path.with_extension("new");
        let replace = || {
            std::fs::write(&staged, [&checksum(&body)[..], &body].concat())?;
            fault::point("cache.replace")?;
            // Remove the old cache first: renaming over a file makes ext4 flush the new one, which is not needed here.
            let _ = std::fs::remove_file(&path);
            std::fs::rename(&staged, &path)
        };
        replace().map_err(belay_store::at(&path))
    }

    fn read_any(sandbox: &Sandbox, index: usize) -> Option<Self> {
        let bytes = std::fs::read(file(sandbox, index)).ok()?;
        let (sum, body) = bytes.split_first_chunk()?;
        let mut cache: Self = (checksum(body) == *sum).then(|| decode(body).ok())??;
        if sys::boot_id().is_none_or(|now| now != cache.written.0) {
            cache.root.doubt_since(cache.written.1 - UNFLUSHED_SECONDS);
        }
        Some(cache)
    }

    fn is_vouched_for(&self, sandbox: &Sandbox, index: usize) -> bool {
        let (number, snapshot) = self.vouched_by;
        sandbox.state(number).and_then(|state| state.snapshot(index)) == Ok(snapshot)
    }
}

/// Makes the scan caches valid for head, if the checkpoints that they relied on were removed or rewritten.
/// The caller holds the sandbox's lock.
pub fn mend_caches(sandbox: &Sandbox) {
    for index in 0..sandbox.directories().len() {
        if let Some(cache) =
            Cache::read_any(sandbox, index).filter(|cache| !cache.is_vouched_for(sandbox, index))
        {
            // If this fails, the cache stays invalid and scans ignore it.
            let _ = sandbox.head_number().and_then(|head| Cache::write(sandbox, index, cache.root, head));
        }
    }
}

/// Deletes the scan caches. A repair calls this, because the caches may refer to objects that were lost.
pub fn remove_caches(sandbox: &Sandbox) -> Result<()> {
    let paths =
        (0..sandbox.directories().len()).map(|index| file(sandbox, index)).filter(|path| path.exists());
    paths.into_iter().try_for_each(|path| std::fs::remove_file(&path).map_err(belay_store::at(&path)))
}

fn file(sandbox: &Sandbox, index: usize) -> PathBuf {
    sandbox.directory().join(format!("stat-cache-{index}"))
}

/// The checksum depends on the store format, because another format may split files into different chunks.
fn checksum(body: &[u8]) -> [u8; 16] {
    twox_hash::XxHash3_128::oneshot_with_seed(belay_catalog::FORMAT as u64, body).to_le_bytes()
}
