//! Blocks that have changed and are not in the store yet.
//!
//! The blocks are kept in an unnamed file. That costs only a copy into the page cache, and lets the kernel spill a
//! large change to disk.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use belay_base::error::Result;
use belay_store::{BLOCK, Hash, Store, Writer, at};
use parking_lot::RwLock;
use rayon::prelude::*;

pub struct Layer {
    file: File,
    /// Maps each block's index to its position in the file, counted in blocks.
    slots: RwLock<BTreeMap<u64, u64>>,
}

impl Layer {
    pub fn new(store: &Store) -> Result<Self> {
        Ok(Self { file: store.scratch_file()?, slots: RwLock::default() })
    }

    pub(crate) fn len(&self) -> usize {
        self.slots.read().len()
    }

    /// Adds or replaces blocks. `data` holds one block for each of `indexes`.
    pub fn write(&self, indexes: impl IntoIterator<Item = u64>, mut data: &[u8]) -> io::Result<()> {
        let mut slots = self.slots.write();
        let mut next = slots.len() as u64;
        let mut place = |index| {
            slots.get(&index).copied().unwrap_or_else(|| {
                next += 1;
                next - 1
            })
        };
        let places: Vec<(u64, u64)> = indexes.into_iter().map(|index| (index, place(index))).collect();
        for run in places.chunk_by(|a, b| a.1 + 1 == b.1) {
            let (bytes, rest) = data.split_at(run.len() * BLOCK);
            self.file.write_all_at(bytes, run[0].1 * BLOCK as u64)?;
            slots.extend(run.iter().copied());
            data = rest;
        }
        Ok(())
    }

    /// Reads the block at `index` into `block`. Returns false if this layer does not have it.
    pub fn read(&self, index: u64, block: &mut [u8]) -> io::Result<bool> {
        let slot = self.slots.read().get(&index).copied();
        slot.map_or(Ok(false), |slot| self.file.read_exact_at(block, slot * BLOCK as u64).map(|()| true))
    }

    /// Stores every block, and returns their hashes by index.
    pub fn save(&self, store: &Store, writer: &Writer) -> Result<Vec<(u64, Hash)>> {
        let slots: Vec<(u64, u64)> = self.slots.read().iter().map(|(&index, &slot)| (index, slot)).collect();
        let save = |&(index, slot): &(u64, u64)| {
            let mut block = [0; BLOCK];
            self.file.read_exact_at(&mut block, slot * BLOCK as u64).map_err(at(store.directory()))?;
            Ok((index, writer.put_block(&block)?))
        };
        slots.par_iter().with_min_len(64).map(save).collect()
    }
}
