//! A machine's block device: a saved tree of blocks, with the later writes in layers on top.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use belay_base::error::Result;
use belay_store::{BLOCK, Blocks, Store, Writer};
use parking_lot::RwLock;

use super::layer::Layer;

/// The host's free space is checked once for every this many blocks written.
const SPACE_CHECK_BLOCKS: u64 = 4096;

pub struct Disk {
    store: Arc<Store>,
    stack: RwLock<Stack>,
    written: AtomicU64,
    unsaved: AtomicU64,
}

/// A saved disk and the layers on top of it. Later layers hide earlier ones, and writes go only to the last.
#[derive(Clone)]
pub struct Stack {
    base: Blocks,
    layers: Vec<Arc<Layer>>,
}

impl Disk {
    pub fn new(store: &Arc<Store>, base: Blocks) -> Result<Self> {
        Ok(Self {
            store: Arc::clone(store),
            stack: RwLock::new(Stack::over(store, base)?),
            written: 0.into(),
            unsaved: 0.into(),
        })
    }

    pub fn bytes(&self) -> u64 {
        self.stack.read().base.count * BLOCK as u64
    }

    /// The total number of blocks that the guest has written.
    pub(crate) fn blocks_written(&self) -> u64 {
        self.written.load(Ordering::Relaxed)
    }

    /// The number of writes since the last checkpoint or rewind. Writes to the superblock do not count, because every
    /// thaw writes it.
    pub(crate) fn unsaved_writes(&self) -> u64 {
        self.unsaved.load(Ordering::Relaxed)
    }

    /// Resets the count of unsaved writes. Call this while the machine is paused and a checkpoint has all its writes.
    pub(crate) fn count_as_saved(&self) {
        self.unsaved.store(0, Ordering::Relaxed);
    }

    pub fn read(&self, first: u64, buffer: &mut [u8]) -> io::Result<()> {
        let stack = self.stack.read();
        'blocks: for (index, block) in (first..).zip(buffer.chunks_exact_mut(BLOCK)) {
            for layer in stack.layers.iter().rev() {
                if layer.read(index, block)? {
                    continue 'blocks;
                }
            }
            block.copy_from_slice(&stack.base.read(&self.store, index)?);
        }
        Ok(())
    }

    pub fn write(&self, first: u64, data: &[u8]) -> io::Result<()> {
        let count = (data.len() / BLOCK) as u64;
        let before = self.blocks_written();
        // A refused write does not advance the count, so later writes are checked too until there is space.
        if before / SPACE_CHECK_BLOCKS != (before + count) / SPACE_CHECK_BLOCKS
            && self.store.free_bytes()? < self.store.limits().min_free_bytes / 2
        {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.written.fetch_add(count, Ordering::Relaxed);
        self.unsaved.fetch_add(u64::from(first + count > 1), Ordering::Relaxed);
        self.stack.read().layers.last().map_or(Ok(()), |top| top.write(first..first + count, data))
    }

    /// Returns a snapshot of the disk. Later writes go to a new layer, and do not change the snapshot.
    pub(crate) fn seal(&self) -> Result<Stack> {
        let top = Arc::new(Layer::new(&self.store)?);
        let mut stack = self.stack.write();
        stack.layers.retain(|layer| layer.len() > 0);
        let sealed = stack.clone();
        stack.layers.push(top);
        Ok(sealed)
    }

    /// Replaces the sealed layers with `saved`, their copy in the store. Until then, each seal includes them again.
    pub(crate) fn rebase(&self, saved: Blocks) {
        let mut stack = self.stack.write();
        let top = stack.layers.pop();
        *stack = Stack { base: saved, layers: top.into_iter().collect() };
    }

    /// Discards all unsaved writes, and makes `base` the disk's contents.
    pub fn reset(&self, base: Blocks) -> Result<()> {
        *self.stack.write() = Stack::over(&self.store, base)?;
        self.count_as_saved();
        Ok(())
    }
}

impl Stack {
    fn over(store: &Store, base: Blocks) -> Result<Self> {
        Ok(Self { base, layers: vec![Arc::new(Layer::new(store)?)] })
    }

    pub(crate) fn changed_blocks(&self) -> usize {
        self.layers.iter().map(|layer| layer.len()).sum()
    }

    pub fn save(&self, store: &Store, writer: &Writer) -> Result<Blocks> {
        let mut changes = BTreeMap::new();
        for layer in &self.layers {
            changes.extend(layer.save(store, writer)?);
        }
        self.base.with(store, writer, &changes.into_iter().collect::<Vec<_>>())
    }
}

#[cfg(test)]
mod tests {
    use belay_store::testing::{save, scratch_store};

    use super::*;

    #[test]
    fn a_seal_that_was_never_saved_is_part_of_the_next() {
        let (_directory, store) = scratch_store();
        let disk = Disk::new(&store, Blocks::zeros(100)).unwrap();
        disk.write(3, &[1; 2 * BLOCK]).unwrap();
        drop(disk.seal().unwrap());
        disk.write(4, &[2; BLOCK]).unwrap();
        let sealed = disk.seal().unwrap();
        disk.write(3, &[3; BLOCK]).unwrap();

        let saved = save(&store, |writer| sealed.save(&store, writer).unwrap());
        disk.rebase(saved);
        assert_eq!([3, 4, 5].map(|index| saved.read(&store, index).unwrap()[0]), [1, 2, 0]);
        let mut live = [9; 3 * BLOCK];
        disk.read(3, &mut live).unwrap();
        assert_eq!([live[0], live[BLOCK], live[2 * BLOCK]], [3, 2, 0]);
    }
}
