//! Sets of objects, gathered by following references.

use std::collections::HashSet;

use belay_base::error::{ErrorKind, Result};

use super::{Hash, Store};

/// The objects that something refers to.
#[derive(Default)]
pub struct Live {
    kept: HashSet<Hash>,
    /// Apart from `kept`, because a saved file may hold the same bytes as a node.
    entered: HashSet<Hash>,
    /// What has been added during an [`attempt`](Self::attempt).
    trail: Option<Vec<Hash>>,
}

impl Live {
    pub fn keep(&mut self, hash: Hash) {
        if hash != Hash::ZERO && self.kept.insert(hash) {
            self.trail.iter_mut().for_each(|trail| trail.push(hash));
        }
    }

    /// Keeps an object that names others. True if those are still to be visited.
    pub fn enter(&mut self, hash: Hash) -> bool {
        self.keep(hash);
        let is_new = self.entered.insert(hash);
        self.trail.iter_mut().filter(|_| is_new).for_each(|trail| trail.push(hash));
        is_new
    }

    /// Whether all that `mark` leads to is whole. Only then is it added, so nothing whole is looked at twice.
    pub fn attempt(
        &mut self,
        is_whole: impl Fn(Hash) -> bool,
        mark: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<bool> {
        self.trail = Some(Vec::new());
        let (marked, trail) = (mark(self), self.trail.take().unwrap_or_default());
        match marked {
            Ok(()) if trail.iter().all(|&hash| is_whole(hash)) => return Ok(true),
            Err(error) if error.kind() != ErrorKind::Damaged => return Err(error),
            _ => {}
        }
        for hash in &trail {
            self.kept.remove(hash);
            self.entered.remove(hash);
        }
        Ok(false)
    }

    pub fn has(&self, hash: &Hash) -> bool {
        self.kept.contains(hash)
    }

    pub fn is_all(&self, test: impl Fn(&Hash) -> bool) -> bool {
        self.kept.iter().all(test)
    }
}

impl Store {
    /// The space that they take. Objects are compressed together, so each counts with its share of its frame.
    pub fn bytes_of(&self, live: &Live) -> Result<u64> {
        let packs = self.refresh()?;
        let shares = packs.open.iter().flat_map(|pack| {
            let kept = pack.objects().filter(|(_, object)| live.has(&object.hash));
            kept.map(|(frame, object)| pack.stored_share(frame, &object))
        });
        Ok(shares.sum())
    }

    /// In the order that is quickest to read.
    pub fn in_stored_order(&self, live: &Live) -> Result<Vec<Hash>> {
        let (packs, mut hashes) = (self.refresh()?, Vec::from_iter(live.kept.iter().copied()));
        hashes.sort_by_cached_key(|hash| {
            packs.open.iter().enumerate().find_map(|(index, pack)| {
                pack.find(hash).map(|(frame, object)| (index, frame, object.offset))
            })
        });
        Ok(hashes)
    }
}
