//! The result of an earlier walk of a directory.
//! The next walk need not read a file whose stamp (inode, size and times) is unchanged.
//!
//! Losing the cache costs only time, so it is verified when read and never synced to disk.

use std::path::PathBuf;

use belay_base::error::Result;
use belay_base::fault;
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
    vouched_by: (u64, Hash),
    /// The boot id and the Unix time at which the cache was written.
    written: (String, i64),
    pub(super) root: Found,
}

impl Cache {
    pub(super) fn read(sandbox: &Sandbox, slot: usize) -> Option<Self> {
        Self::read_any(sandbox, slot).filter(|cache| cache.is_vouched_for(sandbox, slot))
    }

    /// Writes the cache, with only the parts of `root` that checkpoint `number` holds.
    pub(super) fn write(sandbox: &Sandbox, slot: usize, mut root: Found, number: u64) -> Result<()> {
        let (store, snapshot) = (&*sandbox.engine.store, sandbox.state(number)?.snapshot(slot)?);
        root.keep_within(Some(&store.get_value::<Snapshot>(snapshot)?.root), store)?;
        let written = (boot(), jiff::Timestamp::now().as_second());
        let (body, path) =
            (encode(&Self { vouched_by: (number, snapshot), written, root }), file(sandbox, slot));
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

    fn read_any(sandbox: &Sandbox, slot: usize) -> Option<Self> {
        let bytes = std::fs::read(file(sandbox, slot)).ok()?;
        let (sum, body) = bytes.split_first_chunk()?;
        let mut cache: Self = (checksum(body) == *sum).then(|| decode(body).ok())??;
        if cache.written.0 != boot() {
            cache.root.doubt_since(cache.written.1 - UNFLUSHED_SECONDS);
        }
        Some(cache)
    }

    fn is_vouched_for(&self, sandbox: &Sandbox, slot: usize) -> bool {
        let (number, snapshot) = self.vouched_by;
        sandbox.state(number).and_then(|state| state.snapshot(slot)) == Ok(snapshot)
    }
}

/// Makes the scan caches valid for head, if the checkpoints that they relied on were removed or rewritten.
/// The caller holds the sandbox's lock.
pub(crate) fn mend_caches(sandbox: &Sandbox) {
    for slot in 0..sandbox.spec.directories().len() {
        if let Some(cache) =
            Cache::read_any(sandbox, slot).filter(|cache| !cache.is_vouched_for(sandbox, slot))
        {
            // If this fails, the cache stays invalid and scans ignore it.
            let _ = sandbox.head_number().and_then(|head| Cache::write(sandbox, slot, cache.root, head));
        }
    }
}

/// Deletes the scan caches. A repair calls this, because the caches may refer to objects that were lost.
pub(crate) fn remove_caches(sandbox: &Sandbox) -> Result<()> {
    let paths =
        (0..sandbox.spec.directories().len()).map(|slot| file(sandbox, slot)).filter(|path| path.exists());
    paths.into_iter().try_for_each(|path| std::fs::remove_file(&path).map_err(belay_store::at(&path)))
}

fn boot() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

fn file(sandbox: &Sandbox, slot: usize) -> PathBuf {
    sandbox.directory().join(format!("stat-cache-{slot}"))
}

/// The checksum depends on the store format, because another format may split files into different chunks.
fn checksum(body: &[u8]) -> [u8; 16] {
    twox_hash::XxHash3_128::oneshot_with_seed(belay_store::FORMAT as u64, body).to_le_bytes()
}
