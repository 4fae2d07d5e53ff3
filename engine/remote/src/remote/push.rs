//! Sends a sandbox to a remote.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::names::{SandboxName, random};
use belay_history::sandbox::Sandbox;
use belay_store::{Hash, Live};
use jiff::Timestamp;

use super::history::Cutter;
use super::manifest::{Manifest, PackId, Place, Share};
use super::open::{Remote, Transferred};
use super::packs::Index;
use super::upkeep::{borrowed, packs_in, unfinished_name};
use crate::records;

/// How many bytes of objects go into a pack, before compression.
const PACK_BYTES: u64 = 16 << 20;
/// Each push adds small packs. Once there are this many, their objects are sent again in one.
const MAX_SMALL_PACKS: usize = 64;
const SMALL_PACK: u64 = 256 << 10;

#[derive(Clone, Default)]
pub struct PushOptions {
    /// Its name at the remote. By default the one that it was last pushed under, or else its own.
    pub name: Option<SandboxName>,
    pub with_memory: bool,
    /// Rely on nothing that the remote has, and so mend any damage there.
    pub resends: bool,
    /// Text to keep in the manifest, which is written together with all the rest or not at all.
    pub note: Option<String>,
}

/// The objects that have no place at the remote yet, and the shares of those that have one.
struct Placing {
    lacking: HashMap<Hash, u32>,
    shares: BTreeMap<PackId, Share>,
}

/// One push, up to its manifest.
struct Push<'a> {
    sandbox: &'a Sandbox,
    remote: &'a Remote,
    place: Place,
    /// The files in the sandbox's directory when the push began.
    files: BTreeMap<String, u64>,
    /// The shares of the manifest that the remote has.
    before: Vec<Share>,
}

/// Saves the live state, and makes the remote's copy of the sandbox like this one.
pub fn push(sandbox: &Sandbox, remote: &Remote, options: &PushOptions) -> Result<Transferred> {
    sandbox.check_owned()?;
    let real = remote.bucket.directory.as_deref().map(belay_base::path::resolved);
    if real.is_some_and(|real| sandbox.host_paths().iter().any(|root| real.starts_with(root))) {
        return Err(Error::usage(format!(
            "{} lies inside {}, so each push would send the last one again",
            remote.name, sandbox.name
        ))
        .with_hint("use a remote outside the folder"));
    }
    records::save_first(sandbox, "pushed")?;
    push_saved(sandbox, remote, options)
}

/// Like [`push`], and takes no checkpoint.
pub(super) fn push_saved(sandbox: &Sandbox, remote: &Remote, options: &PushOptions) -> Result<Transferred> {
    let (store, owner) = (&*sandbox.engine.store, sandbox.read(|rows| rows.owner_mark())?);
    let last_name = format!("names/{owner}");
    let name = options
        .name
        .as_ref()
        .map(ToString::to_string)
        .or_else(|| remote.cached(&last_name))
        .unwrap_or_else(|| sandbox.name.to_string());
    let (place, _lock) = (remote.place(&name), remote.lock(&name)?);
    let files = remote.bucket.list(&place.path(""))?;
    let newest = files.keys().filter_map(|path| path.strip_prefix("manifests/")?.parse::<u64>().ok()).max();
    let old: Option<Manifest> = match newest
        .map(|number| remote.get_value(&place.manifest_path(number)))
        .transpose()
    {
        // Only the store that wrote a damaged manifest can know whose it was.
        Err(error) if error.kind() == ErrorKind::Archive => Some(
            remote.seen(place).filter(|seen| options.resends && Some(seen.number) == newest).ok_or(error)?,
        ),
        Ok(Some(None)) => return Err(overtaken(remote, &name)),
        read => read?.flatten(),
    };
    old.iter().try_for_each(|old| check_owner(sandbox, remote, old, &owner))?;

    let lease = store.lease(&*sandbox.engine.reporter)?;
    let mut cutter = Cutter::default();
    let written = records::write(sandbox, options.with_memory, |record| cutter.add(record))?;
    let ((history, pieces), header) = (cutter.finish(), &written.header);
    let push = Push {
        sandbox,
        remote,
        place,
        files,
        before: old.as_ref().map(|old| old.shares.clone()).unwrap_or_default(),
    };
    let shares = push.send(&written.objects(store)?, (&pieces, written.last_removal), options.resends)?;
    drop(lease);

    let is_same = |old: &&Manifest| {
        (&old.history, &old.shares, &old.note) == (&history, &shares, &options.note) && !options.resends
    };
    let unchanged = old.as_ref().filter(is_same).cloned();
    let changed = unchanged.is_none();
    let manifest = unchanged.unwrap_or_else(|| Manifest {
        number: newest.unwrap_or(0) + 1,
        name: name.clone(),
        identity: header.identity,
        owner,
        log: header.log.clone(),
        last_removal: written.last_removal,
        kind: sandbox.kind().to_string(),
        head: header.counters.head,
        checkpoints: written.states.len(),
        pushed_at: Timestamp::now(),
        history,
        shares,
        note: options.note.clone(),
    });
    remote.cache(&last_name, &name)?;
    if changed {
        push.commit(&manifest)?;
    }
    push.tidy(&manifest).map_err(|error| {
        error.within(format_args!("{name} is pushed, and what it no longer has is not erased yet"))
    })?;
    let ([bytes, _, requests], head) = (remote.take_counts(), sandbox.name.checkpoint(manifest.head));
    Ok(Transferred {
        sandbox: name.parse()?,
        remote: remote.name.clone(),
        head,
        checkpoints: manifest.checkpoints,
        bytes,
        requests,
        changed,
    })
}

fn check_owner(sandbox: &Sandbox, remote: &Remote, old: &Manifest, owner: &str) -> Result<()> {
    let (name, at) = (&old.name, &remote.name);
    let why = match sandbox.read(|rows| Ok((rows.identity()?, rows.log_continues(&old.log)?)))? {
        (identity, _) if identity != old.identity => format!("{at} has another sandbox named {name}"),
        _ if owner != old.owner => format!("{name} at {at} is owned by another store"),
        (_, false) => format!(
            "{name} at {at} has history that this store lacks, so another copy of the store has pushed it"
        ),
        _ => return Ok(()),
    };
    Err(Error::new(ErrorKind::NotOwner, why).with_hint(format!(
        "push under another name with --name, or replace it after `belay remote erase {at} {name}`"
    )))
}

fn overtaken(remote: &Remote, name: &str) -> Error {
    Error::new(ErrorKind::NotOwner, format!("another store has just pushed {name} to {}", remote.name))
        .with_hint("push under another name with --name")
}

impl Placing {
    /// The part of `offered` that has lacking objects. `None` if there is no such part.
    fn useful(&self, offered: &Share, index: &Index) -> Option<Share> {
        let slots = index.objects_in(offered).filter(|(_, hash, _)| self.lacking.contains_key(hash));
        Some(Share::new(offered.pack, slots.map(|(slot, ..)| slot))).filter(|share| !share.bits.is_empty())
    }

    fn take(&mut self, offered: &Share, index: &Index) {
        let Some(share) = self.useful(offered, index) else { return };
        index.objects_in(&share).for_each(|(_, hash, _)| _ = self.lacking.remove(&hash));
        let earlier = self.shares.remove(&share.pack);
        self.shares.insert(
            share.pack,
            Share::new(share.pack, earlier.iter().chain([&share]).flat_map(Share::slots)),
        );
    }
}

impl Push<'_> {
    /// Gives each object and each piece of history a place in a pack, and returns the sandbox's shares.
    fn send(
        &self,
        live: &Live,
        (pieces, last_removal): (&HashMap<Hash, Vec<u8>>, u32),
        resends: bool,
    ) -> Result<Vec<Share>> {
        let (remote, store) = (self.remote, &*self.sandbox.engine.store);
        let objects = store.in_stored_order(live)?;
        let mut history = Vec::from_iter(
            pieces
                .iter()
                .filter(|(hash, _)| !live.has(hash))
                .map(|(hash, bytes)| (*hash, bytes.len() as u32)),
        );
        history.sort();
        let mut placing =
            Placing { lacking: objects.iter().chain(&history).copied().collect(), shares: BTreeMap::new() };
        // If the manifest has changed since those packs were written, a later push has erased them.
        let unfinished = remote
            .cached(&unfinished_name(self.place))
            .filter(|(before, _): &(Vec<Share>, _)| *before == self.before && !resends);
        let mut unfinished: Vec<PackId> = unfinished.map(|(_, packs)| packs).unwrap_or_default();
        if !resends {
            self.reuse(&mut placing, &unfinished)?;
            self.borrow(&mut placing)?;
        }

        let mut new = Vec::new();
        for (all, history_after) in [(objects, None), (history, Some(last_removal))] {
            let mut bytes = PACK_BYTES;
            for object in all.into_iter().filter(|(hash, _)| placing.lacking.contains_key(hash)) {
                if bytes >= PACK_BYTES {
                    new.push((
                        PackId { home: self.place, id: random() },
                        Index { objects: Vec::new(), history_after },
                    ));
                    bytes = 0;
                }
                bytes += u64::from(object.1);
                new.last_mut().into_iter().for_each(|(_, index)| index.objects.push(object));
            }
        }
        unfinished.extend(new.iter().map(|(pack, _)| *pack));
        remote.cache(&unfinished_name(self.place), &(&self.before, unfinished))?;
        let (done, total) = (AtomicU64::new(0), new.iter().map(|(_, index)| index.bytes()).sum());
        remote.for_each(&new, |(pack, index)| {
            remote.write_pack(*pack, index, |add| {
                index.objects.iter().try_for_each(|(hash, length)| {
                    remote.engine.reporter.step(
                        "pushing",
                        done.fetch_add((*length).into(), Ordering::Relaxed),
                        Some(total),
                    )?;
                    match pieces.get(hash) {
                        Some(piece) => add(piece),
                        None => add(&store.get(*hash)?),
                    }
                })
            })
        })?;
        new.iter().for_each(|(pack, index)| placing.take(&Share::new(*pack, 0..index.objects.len()), index));
        Ok(placing.shares.into_values().collect())
    }

    /// Uses what the manifest has already, and the packs of a push that was cut short.
    fn reuse(&self, placing: &mut Placing, unfinished: &[PackId]) -> Result<()> {
        let has = |name: String| self.files.contains_key(&format!("packs/{name}"));
        let is_there = |pack: PackId| pack.home != self.place || (has(pack.name()) && has(pack.index_name()));
        let shares = Vec::from_iter(self.before.iter().filter(|share| is_there(share.pack)));
        let indexes = self.remote.for_each(&shares, |share| self.remote.index(share.pack))?;
        let mut offers = Vec::from_iter(
            shares.into_iter().cloned().zip(indexes).filter_map(|(share, index)| Some((share, index?))),
        );
        let is_small =
            |(share, index): &(Share, Index)| share.pack.home == self.place && index.bytes() < SMALL_PACK;
        if offers.iter().filter(|offer| is_small(offer)).count() >= MAX_SMALL_PACKS {
            offers.retain(|offer| !is_small(offer));
        }
        let finished = unfinished
            .iter()
            .filter(|pack| is_there(**pack))
            .filter_map(|&pack| Some((pack, self.remote.known_index(pack)?)));
        offers.extend(finished.map(|(pack, index)| (Share::new(pack, 0..index.objects.len()), index)));
        offers.iter().for_each(|(share, index)| placing.take(share, index));
        Ok(())
    }

    /// Uses what the other sandboxes have that this store has pushed or pulled.
    fn borrow(&self, placing: &mut Placing) -> Result<()> {
        let mut held = borrowed(self.place, &self.before);
        for (lender, seen) in self.remote.all_seen().into_iter().filter(|(lender, _)| *lender != self.place) {
            let own = seen.shares.iter().filter(|share| share.pack.home == lender);
            let indexed = own.filter_map(|share| Some((share, self.remote.known_index(share.pack)?)));
            let of_objects = indexed.filter(|(_, index)| index.history_after.is_none());
            let wanted = Vec::from_iter(
                of_objects.filter_map(|(share, index)| Some((placing.useful(share, &index)?, index))),
            );
            let sizes = wanted
                .iter()
                .flat_map(|(share, index)| index.objects_in(share))
                .map(|(.., length)| u64::from(length));
            // A few bytes are cheaper to send than to claim.
            if sizes.sum::<u64>() < 16 << 10 {
                continue;
            }
            let claimed = held
                .remove(&lender)
                .unwrap_or_default()
                .into_iter()
                .chain(wanted.iter().map(|(share, _)| share.clone()));
            let now = self.remote.claim((self.place, lender), claimed.collect())?;
            let is_still_there =
                |share: &Share| now.iter().flat_map(|now| &now.shares).any(|own| own.covers(share));
            wanted
                .iter()
                .filter(|(share, _)| is_still_there(share))
                .for_each(|(share, index)| placing.take(share, index));
            if now.is_none() {
                self.remote.note_seen(lender, None)?;
            }
        }
        Ok(())
    }

    fn commit(&self, manifest: &Manifest) -> Result<()> {
        let (remote, path) = (self.remote, self.place.manifest_path(manifest.number));
        // The name is free too if later pushes have taken it, and have deleted that file again.
        if remote.bucket.create(&path, remote.seal_value(&path, manifest)?)?
            && remote.manifest_numbers(self.place)?.last() == Some(&manifest.number)
        {
            return Ok(());
        }
        let unfinished: Option<(Vec<Share>, Vec<PackId>)> = remote.cached(&unfinished_name(self.place));
        remote.uncache(&unfinished_name(self.place));
        remote.sweep(
            self.place,
            remote.manifest(self.place)?.as_ref(),
            &BTreeSet::from_iter(unfinished.into_iter().flat_map(|(_, packs)| packs)),
        )?;
        Err(overtaken(remote, &manifest.name))
    }

    /// Deletes what the manifest has replaced. If this is cut short, the next push does the rest.
    fn tidy(&self, manifest: &Manifest) -> Result<()> {
        let (remote, place) = (self.remote, self.place);
        remote.uncache(&unfinished_name(place));
        remote.note_seen(place, Some(manifest))?;
        let numbers =
            self.files.keys().filter_map(|path| path.strip_prefix("manifests/")?.parse::<u64>().ok());
        numbers
            .filter(|&number| number < manifest.number)
            .try_for_each(|number| remote.bucket.delete(&place.manifest_path(number)))?;
        remote.bucket.delete_partial_files(&place.path("packs"));
        remote.release_claims(place, &self.before, &manifest.shares)?;
        remote.sweep(place, Some(manifest), &packs_in(place, &self.files))
    }
}
