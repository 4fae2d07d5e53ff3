//! A remote's packs. Each is one compressed stream of objects, and has an index in a file of its own.
//!
//! An object keeps its slot for the life of its pack. Erasing it leaves the slot empty, so no manifest has to change.

use std::io::{self, Read, Write};

use belay_base::error::{Context, Result};
use belay_store::{Hash, MAX_OBJECT};
use serde::{Deserialize, Serialize};

use super::manifest::{PackId, Share};
use super::open::Remote;

/// The directory of the cache that has the indexes of the packs that this store has written or read.
const INDEXES: &str = "indexes";
const INDEX: &str = ".index";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Index {
    /// The hash and the length of the object in each slot. An empty slot has [`Hash::ZERO`].
    pub objects: Vec<(Hash, u32)>,
    /// For a pack of history: the sandbox's last removal when the pack was written.
    pub history_after: Option<u32>,
}

impl Index {
    pub(super) fn bytes(&self) -> u64 {
        self.objects.iter().map(|(_, length)| u64::from(*length)).sum()
    }

    /// The objects that `share` needs, each with its slot.
    pub(super) fn objects_in(&self, share: &Share) -> impl Iterator<Item = (usize, Hash, u32)> {
        let all = self.objects.iter().enumerate().map(|(slot, &(hash, length))| (slot, hash, length));
        all.filter(|&(slot, hash, _)| share.has(slot) && hash != Hash::ZERO)
    }
}

impl PackId {
    pub(super) fn name(self) -> String {
        hex::encode(self.id)
    }

    pub(super) fn path(self) -> String {
        self.home.path(&format!("packs/{}", self.name()))
    }

    pub(super) fn index_name(self) -> String {
        self.name() + INDEX
    }

    fn cache_name(self) -> String {
        format!("{INDEXES}/{}-{}", self.home, self.name())
    }
}

/// The id of the pack that a file in a `packs` directory is, or is the index of.
pub(super) fn id_in(name: &str) -> Option<[u8; 16]> {
    hex::FromHex::from_hex(name.trim_end_matches(INDEX)).ok()
}

impl Remote {
    /// The index of a pack that this store has written, or has fetched and verified. Objects may have been erased since.
    pub(super) fn known_index(&self, pack: PackId) -> Option<Index> {
        self.cached(&pack.cache_name())
    }

    pub(super) fn note_verified(&self, pack: PackId, index: &Index) -> Result<()> {
        self.cache(&pack.cache_name(), index)
    }

    pub(super) fn forget_index(&self, pack: PackId) {
        self.uncache(&pack.cache_name());
    }

    /// `None` if the remote has no such pack.
    pub(super) fn index(&self, pack: PackId) -> Result<Option<Index>> {
        self.known_index(pack).map_or_else(|| self.get_value(&(pack.path() + INDEX)), |known| Ok(Some(known)))
    }

    /// Writes a pack. `fill` is given a function to call for each slot, with nothing for an empty one.
    pub(super) fn write_pack(
        &self,
        pack: PackId,
        index: &Index,
        fill: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let mut stream = zstd::Encoder::new(Vec::new(), 1).doing("compress")?;
        fill(&mut |bytes| {
            stream
                .write_all(&(bytes.len() as u32).to_le_bytes())
                .and_then(|()| stream.write_all(bytes))
                .doing("compress")
        })?;
        self.bucket.put(&pack.path(), self.key.seal(&pack.path(), stream.finish().doing("compress")?))?;
        self.put_value(&(pack.path() + INDEX), index)?;
        self.note_verified(pack, index)
    }

    /// Calls `visit` on each slot's bytes, with `None` for a slot that is empty or does not match `index`.
    pub(super) fn read_pack(
        &self,
        pack: PackId,
        index: &Index,
        mut visit: impl FnMut(usize, Option<&[u8]>) -> Result<()>,
    ) -> Result<()> {
        let damaged = |_| self.damaged(&pack.path());
        let packed = self.fetch(&pack.path())?.ok_or_else(|| self.damaged(&pack.path()))?;
        let (mut stream, mut bytes) = (zstd::Decoder::with_buffer(&packed[..]).map_err(damaged)?, Vec::new());
        for (slot, &(hash, length)) in index.objects.iter().enumerate() {
            self.engine.reporter.check_cancelled()?;
            let mut read = || {
                let mut prefix = [0; 4];
                stream.read_exact(&mut prefix)?;
                bytes.clear();
                let wanted = (u32::from_le_bytes(prefix) as usize).min(MAX_OBJECT);
                stream.by_ref().take(wanted as u64).read_to_end(&mut bytes).map(drop) as io::Result<()>
            };
            read().map_err(damaged)?;
            visit(
                slot,
                Some(&bytes[..]).filter(|bytes| bytes.len() == length as usize && Hash::of(bytes) == hash),
            )?;
        }
        Ok(())
    }

    pub(super) fn delete_pack(&self, pack: PackId) -> Result<()> {
        self.forget_index(pack);
        self.bucket.delete(&pack.path()).and_then(|()| self.bucket.delete(&(pack.path() + INDEX)))
    }
}
