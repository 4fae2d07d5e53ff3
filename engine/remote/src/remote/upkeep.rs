//! Erases from a remote what no sandbox needs.
//!
//! A sandbox may borrow objects in the packs of another. It first writes a claim into the lender's directory, and then checks
//! that the lender's manifest still has those objects. The lender first drops objects from its manifest, and then reads the
//! claims. So one of the two always sees the other, and no lock is needed.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use belay_base::error::{ErrorKind, Result};
use belay_store::Hash;

use super::manifest::{Manifest, PackId, Place, Share};
use super::open::Remote;
use super::packs::{Index, id_in};

/// The ids of the packs in a directory's listing.
pub(super) fn packs_in(home: Place, files: &BTreeMap<String, u64>) -> BTreeSet<PackId> {
    files
        .keys()
        .filter_map(|path| id_in(path.strip_prefix("packs/")?))
        .map(|id| PackId { home, id })
        .collect()
}

/// The shares that lie in the packs of other sandboxes, by lender.
pub(super) fn borrowed(borrower: Place, shares: &[Share]) -> BTreeMap<Place, Vec<Share>> {
    let mut all = BTreeMap::<Place, Vec<Share>>::new();
    shares
        .iter()
        .filter(|share| share.pack.home != borrower)
        .for_each(|share| all.entry(share.pack.home).or_default().push(share.clone()));
    all
}

/// The entry of the cache that lists the packs of a push that has not written its manifest.
pub(super) fn unfinished_name(place: Place) -> String {
    format!("unfinished/{place}")
}

fn claims_name(borrower: Place) -> String {
    format!("claims/{borrower}")
}

impl Remote {
    /// What this store has claimed for `borrower`, by lender. A claim is noted here before it is written.
    fn claims_of(&self, borrower: Place) -> BTreeMap<Place, Vec<Share>> {
        self.cached(&claims_name(borrower)).unwrap_or_default()
    }

    /// Claims `shares` of a lender's packs, besides those that the manifest at the remote has already. Returns the lender's
    /// manifest as it is after that, which says whether the claim was in time.
    pub(super) fn claim(
        &self,
        (borrower, lender): (Place, Place),
        shares: Vec<Share>,
    ) -> Result<Option<Manifest>> {
        let mut all = self.claims_of(borrower);
        all.entry(lender).or_default().extend(shares.iter().cloned());
        self.cache(&claims_name(borrower), &all)?;
        self.put_value(&lender.path(&claims_name(borrower)), &shares)?;
        match self.manifest(lender) {
            Err(error) if error.kind() == ErrorKind::Archive => Ok(None),
            read => read,
        }
    }

    /// Narrows the borrower's claims to its shares `now`, and erases what only it needed. It had the shares `before`.
    pub(super) fn release_claims(&self, borrower: Place, before: &[Share], now: &[Share]) -> Result<()> {
        let (mut claimed, now) = (self.claims_of(borrower), borrowed(borrower, now));
        borrowed(borrower, before)
            .into_iter()
            .for_each(|(lender, shares)| claimed.entry(lender).or_default().extend(shares));
        for (&lender, shares) in &claimed {
            let kept = now.get(&lender).map_or(&[][..], Vec::as_slice);
            let given_up = shares.iter().filter(|share| !kept.iter().any(|own| own.covers(share)));
            let packs = BTreeSet::from_iter(given_up.map(|share| share.pack));
            let path = lender.path(&claims_name(borrower));
            if !packs.is_empty() {
                if kept.is_empty() { self.bucket.delete(&path) } else { self.put_value(&path, &kept) }?;
                self.sweep(lender, self.manifest(lender)?.as_ref(), &packs)?;
            }
        }
        if claimed.is_empty() { Ok(()) } else { self.cache(&claims_name(borrower), &now) }
    }

    /// Erases from `packs`, which lie in `home`, all that neither its newest `manifest` nor a claim has.
    pub(super) fn sweep(
        &self,
        home: Place,
        manifest: Option<&Manifest>,
        packs: &BTreeSet<PackId>,
    ) -> Result<()> {
        let mut needed = HashMap::<PackId, Vec<Share>>::new();
        manifest
            .iter()
            .flat_map(|own| &own.shares)
            .for_each(|share| needed.entry(share.pack).or_default().push(share.clone()));
        let last_removal = manifest.map_or(u32::MAX, |manifest| manifest.last_removal);
        let is_needed = |needed: &HashMap<PackId, Vec<Share>>, pack, slot| {
            needed.get(&pack).is_some_and(|all| all.iter().any(|own| own.has(slot)))
        };
        let has_waste = |needed: &HashMap<_, _>, pack, index: &Index| {
            let slots = index
                .objects
                .iter()
                .enumerate()
                .filter(|(slot, (hash, _))| *hash != Hash::ZERO && !is_needed(needed, pack, *slot));
            let (count, bytes) = slots
                .fold((0, 0), |(count, bytes), (_, (_, length))| (count + 1, bytes + u64::from(*length)));
            // Each push leaves a few pieces of history behind. They have nothing that was removed, and can wait.
            count > 0
                && index.history_after.is_none_or(|then| then < last_removal || bytes > index.bytes() / 2)
        };
        let is_suspect = |pack: &&PackId| {
            !needed.contains_key(pack)
                || self.known_index(**pack).is_none_or(|index| has_waste(&needed, **pack, &index))
        };
        let suspects = Vec::from_iter(packs.iter().filter(is_suspect).copied());
        if suspects.is_empty() {
            return Ok(());
        }

        let claims = Vec::from_iter(self.bucket.list(&home.path("claims"))?.into_keys());
        let claims = self
            .for_each(&claims, |name| self.get_value::<Vec<Share>>(&home.path(&format!("claims/{name}"))))?;
        claims
            .into_iter()
            .flatten()
            .flatten()
            .for_each(|share| needed.entry(share.pack).or_default().push(share));
        let tidy = |&pack: &PackId| {
            self.engine.reporter.step("erasing what is no longer needed", 0, None)?;
            if !needed.contains_key(&pack) {
                return self.delete_pack(pack);
            }
            let Some(old) = self.index(pack)?.filter(|index| has_waste(&needed, pack, index)) else {
                return Ok(());
            };
            let kept = |(slot, object): (usize, &(Hash, u32))| {
                if is_needed(&needed, pack, slot) { *object } else { (Hash::ZERO, 0) }
            };
            let new = Index {
                objects: old.objects.iter().enumerate().map(kept).collect(),
                history_after: old.history_after.map(|_| last_removal),
            };
            self.write_pack(pack, &new, |add| {
                self.read_pack(pack, &old, |slot, bytes| match bytes {
                    _ if new.objects[slot].0 == Hash::ZERO => add(&[]),
                    Some(bytes) => add(bytes),
                    None => Err(self.damaged(&pack.path())),
                })
            })
        };
        self.for_each(&suspects, tidy).map(drop)
    }
}

/// Removes the sandbox `name` from the remote, whoever owns it. Returns false if there was no trace of it.
pub fn erase(remote: &Remote, name: &str) -> Result<bool> {
    let (place, _lock) = (remote.place(name), remote.lock(name)?);
    let files = remote.bucket.list(&place.path(""))?;
    let shares = match remote.manifest(place) {
        Err(error) if error.kind() == ErrorKind::Archive => Vec::new(),
        read => read?.map(|manifest| manifest.shares).unwrap_or_default(),
    };
    // The oldest goes first, so that an earlier manifest never becomes the newest.
    remote
        .manifest_numbers(place)?
        .into_iter()
        .try_for_each(|number| remote.bucket.delete(&place.manifest_path(number)))?;
    remote.note_seen(place, None)?;
    remote.uncache(&unfinished_name(place));
    remote.bucket.delete(&place.path("attachment"))?;
    remote.release_claims(place, &shares, &[])?;
    remote.sweep(place, None, &packs_in(place, &files))?;
    Ok(!files.is_empty())
}
