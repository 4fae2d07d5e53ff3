//! Sets of objects, gathered by following references.

use std::collections::HashSet;

use belay_base::error::{Error, ErrorKind, Result};

use super::{Hash, Store};

/// The objects that something refers to.
#[derive(Default)]
pub struct Live {
    kept: HashSet<Hash>,
    /// The objects whose references have been followed. Separate from `kept`, because a saved file may have the
    /// same bytes as a tree node.
    entered: HashSet<Hash>,
    /// The hashes added during the current [`attempt`](Self::attempt), so that they can be removed if it fails.
    trail: Option<Vec<Hash>>,
}

impl Live {
    pub fn keep(&mut self, hash: Hash) {
        if hash != Hash::ZERO && self.kept.insert(hash) {
            self.trail.iter_mut().for_each(|trail| trail.push(hash));
        }
    }

    /// Keeps an object that refers to other objects. Returns true if the caller still has to visit those objects.
    pub fn enter(&mut self, hash: Hash) -> bool {
        self.keep(hash);
        let is_new = self.entered.insert(hash);
        self.trail.iter_mut().filter(|_| is_new).for_each(|trail| trail.push(hash));
        is_new
    }

    /// Runs `mark`, and returns whether every object that it adds is intact. The objects stay in the set only if all
    /// are intact, so a later attempt does not check them again.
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
    /// The disk space that the objects in `live` take. Objects are compressed together in frames, so each object counts
    /// as its share of its frame.
    pub fn bytes_of(&self, live: &Live) -> Result<u64> {
        let packs = self.refresh()?;
        let shares = packs.open.iter().flat_map(|pack| {
            let kept = pack.objects().filter(|(_, object)| live.has(&object.hash));
            kept.map(|(frame, object)| pack.stored_share(frame, &object))
        });
        Ok(shares.sum())
    }

    /// The objects in `live` with their lengths, in the order of the packs, which is the fastest to read them in.
    pub fn in_stored_order(&self, live: &Live) -> Result<Vec<(Hash, u32)>> {
        let packs = self.refresh()?;
        let locate = |hash: &Hash| {
            let mut places =
                packs.open.iter().enumerate().filter_map(|(index, pack)| Some((index, pack.find(hash)?)));
            let (index, (frame, object)) =
                places.next().ok_or_else(|| Error::damaged(format_args!("object {hash:?} is missing")))?;
            Ok(((index, frame, object.offset), (*hash, object.length)))
        };
        let mut located = live.kept.iter().map(locate).collect::<Result<Vec<_>>>()?;
        located.sort_unstable_by_key(|(place, _)| *place);
        Ok(located.into_iter().map(|(_, object)| object).collect())
    }
}
