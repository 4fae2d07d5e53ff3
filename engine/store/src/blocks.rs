//! Memory and disks as Merkle trees over 4 KiB blocks.
//!
//! A node holds 32 hashes. [`Hash::ZERO`] stands for zeros at every level, so an empty disk takes no space.

use std::sync::Arc;

use belay_base::error::{Error, Result};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{Hash, Live, Sink, Store, Writer};

pub const BLOCK: usize = 4096;
const FANOUT_BITS: u32 = 5;
const FANOUT: usize = 1 << FANOUT_BITS;

pub(super) type Node = [Hash; FANOUT];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blocks {
    pub root: Hash,
    pub count: u64,
}

impl Blocks {
    pub fn zeros(count: u64) -> Self {
        Self { root: Hash::ZERO, count }
    }

    fn height(self) -> u32 {
        (u64::BITS - self.count.saturating_sub(1).leading_zeros()).div_ceil(FANOUT_BITS)
    }

    pub fn leaf(self, store: &Store, index: u64) -> Result<Hash> {
        (0..self.height()).rev().try_fold(self.root, |hash, level| match hash {
            Hash::ZERO => Ok(hash),
            _ => Ok(store.node(hash)?[slot(index, level)]),
        })
    }

    pub fn read(self, store: &Store, index: u64) -> Result<Vec<u8>> {
        store.block(self.leaf(store, index)?)
    }

    /// Returns this tree with `changes` applied. The changes must be sorted by block index.
    pub fn with(self, store: &Store, writer: &Writer, changes: &[(u64, Hash)]) -> Result<Self> {
        fn update(
            store: &Store,
            writer: &Writer,
            hash: Hash,
            height: u32,
            changes: &[(u64, Hash)],
        ) -> Result<Hash> {
            let Some(&(_, last)) = changes.last() else { return Ok(hash) };
            let Some(level) = height.checked_sub(1) else { return Ok(last) };
            let mut node = *store.node(hash)?;
            for group in changes.chunk_by(|a, b| slot(a.0, level) == slot(b.0, level)) {
                let child = &mut node[slot(group[0].0, level)];
                *child = update(store, writer, *child, level, group)?;
            }
            if node == [Hash::ZERO; FANOUT] {
                return Ok(Hash::ZERO);
            }
            let hash = writer.put_node(node.map(|child| child.0).as_flattened())?;
            // Cache the node, because the next checkpoint mostly changes the same parts of the tree.
            store.nodes.lock().put(hash, Arc::new(node));
            Ok(hash)
        }
        Ok(Self { root: update(store, writer, self.root, self.height(), changes)?, ..self })
    }

    /// The changes that turn this tree into `other`, sorted by block index. Both trees must have the same size.
    pub fn changes_to(self, store: &Store, other: Self) -> Result<Vec<(u64, Hash)>> {
        fn walk(
            store: &Store,
            pair: [Hash; 2],
            height: u32,
            first: u64,
            found: &mut Vec<(u64, Hash)>,
        ) -> Result<()> {
            if pair[0] == pair[1] {
                return Ok(());
            }
            let Some(level) = height.checked_sub(1) else {
                found.push((first, pair[1]));
                return Ok(());
            };
            let (old, new) = (store.node(pair[0])?, store.node(pair[1])?);
            (0..FANOUT).try_for_each(|i| {
                walk(store, [old[i], new[i]], level, first + ((i as u64) << (level * FANOUT_BITS)), found)
            })
        }
        let mut found = Vec::new();
        walk(store, [self.root, other.root], self.height(), 0, &mut found)?;
        Ok(found)
    }

    pub fn mark(self, store: &Store, live: &mut Live) -> Result<()> {
        fn walk(store: &Store, hash: Hash, height: u32, live: &mut Live) -> Result<()> {
            match height.checked_sub(1) {
                Some(level) if hash != Hash::ZERO && live.enter(hash) => {
                    store.node(hash)?.iter().try_for_each(|&child| walk(store, child, level, live))
                }
                _ => {
                    live.keep(hash);
                    Ok(())
                }
            }
        }
        walk(store, self.root, self.height(), live)
    }
}

fn slot(index: u64, level: u32) -> usize {
    (index >> (level * FANOUT_BITS)) as usize % FANOUT
}

impl Store {
    pub fn block(&self, hash: Hash) -> Result<Vec<u8>> {
        let block = if hash == Hash::ZERO { vec![0; BLOCK] } else { self.get(hash)? };
        if block.len() == BLOCK { Ok(block) } else { Err(Error::damaged("a block has the wrong size")) }
    }

    /// Fails unless every block can be read.
    pub fn verify_blocks(&self, blocks: &[(u64, Hash)]) -> Result<()> {
        blocks.par_iter().with_min_len(64).try_for_each(|&(_, hash)| self.block(hash).map(drop))
    }

    fn node(&self, hash: Hash) -> Result<Arc<Node>> {
        if hash == Hash::ZERO {
            return Ok(Arc::new([Hash::ZERO; FANOUT]));
        }
        if let Some(node) = self.nodes.lock().get(&hash) {
            return Ok(Arc::clone(node));
        }
        let bytes = self.get(hash)?;
        let children = <[[u8; 32]; FANOUT]>::try_from(bytes.as_chunks().0);
        let node =
            Arc::new(children.map_err(|_| Error::damaged("a tree node has the wrong size"))?.map(Hash));
        self.nodes.lock().put(hash, Arc::clone(&node));
        Ok(node)
    }
}

impl Writer<'_> {
    /// Stores one block. An existing copy is trusted without being read back, because a machine's memory pages mostly
    /// repeat scattered blocks of its disk, and reading each would double the cost.
    pub fn put_block(&self, block: &[u8]) -> Result<Hash> {
        if block == [0; BLOCK] { Ok(Hash::ZERO) } else { self.put_node(block) }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;
    use crate::testing::{save, scratch_store};

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(24))]

        #[test]
        fn a_tree_reads_like_an_array(
            count in 1..40_000_u64,
            rounds in prop::collection::vec(prop::collection::vec((0..40_000_u64, 0..3_u8), 0..40), 1..4),
        ) {
            let (_directory, store) = scratch_store();
            let mut tree = Blocks::zeros(count);
            let mut model = BTreeMap::new();
            for round in rounds {
                let writes: BTreeMap<u64, u8> = round.into_iter().map(|(index, fill)| (index % count, fill)).collect();
                let next = save(&store, |writer| {
                    let put = |(&index, &fill)| (index, writer.put_block(&[fill; BLOCK]).unwrap());
                    tree.with(&store, writer, &writes.iter().map(put).collect::<Vec<_>>()).unwrap()
                });
                let differing = writes.iter().filter(|(index, fill)| model.get(*index).unwrap_or(&0) != *fill);
                let found = tree.changes_to(&store, next).unwrap();
                prop_assert!(differing.map(|(index, _)| *index).eq(found.iter().map(|(index, _)| *index)));
                model.extend(writes);
                tree = next;
                for (&index, &fill) in &model {
                    prop_assert_eq!(tree.read(&store, index).unwrap(), [fill; BLOCK]);
                }
            }
        }
    }
}
