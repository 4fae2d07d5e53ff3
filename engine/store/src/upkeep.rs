//! Merges small packs and collects garbage.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belay_base::error::Result;
use belay_base::progress::{Reporter, Silent};

use super::pack::{NewPack, OpenFrame, Pack};
use super::salvage::{SET_ASIDE, altered};
use super::{Hash, Live, Store, at};
use crate::lock::{Access, Lock};

/// Which packs a garbage collection rewrites to remove their unused objects.
#[derive(Clone, Copy, PartialEq)]
pub enum Rewrite {
    WhereWorthwhile,
    All,
}

/// Small packs are merged once there are this many, because looking up a new object searches every pack.
const MERGE_AT: usize = 24;
/// How many packs are replaced in one transaction. Each needs a second file descriptor, for its transit marker.
const REPLACED_AT_ONCE: usize = 64;
const MAX_MERGED_BYTES: u64 = 1 << 30;
/// A pack up to this size is rewritten if it has any garbage. A larger pack is rewritten only if that frees a twentieth
/// of it, or under [`Rewrite::All`].
const ALWAYS_REWRITE_BYTES: u64 = 64 << 20;

/// The objects in use of one pack, in a new pack that is not in the catalog yet.
struct Rewritten {
    of: Arc<Pack>,
    objects: usize,
    pack: Option<NewPack>,
}

impl Store {
    /// Takes a lock that blocks garbage collection while it is held.
    pub fn lease(&self, reporter: &dyn Reporter) -> Result<Lock> {
        Lock::take(&self.lock_path("objects"), Access::Shared, reporter)
    }

    /// Takes locks that block both garbage collection and the merging of packs while they are held.
    pub fn hold_packs(&self, reporter: &dyn Reporter) -> Result<[Lock; 2]> {
        Ok([self.lease(reporter)?, Lock::take(&self.lock_path("upkeep"), Access::Exclusive, reporter)?])
    }

    pub fn wants_merge(&self) -> Result<bool> {
        Ok(mergeable(&self.refresh()?.open).len() >= MERGE_AT)
    }

    /// Merges small packs. Readers and writers can run at the same time, because no object is removed.
    pub fn merge(&self) -> Result<()> {
        let Some(_alone) = Lock::try_take(&self.lock_path("upkeep"), Access::Exclusive)? else {
            return Ok(());
        };
        let _lease = self.lease(&Silent)?;
        let packs = self.refresh()?;
        let small = mergeable(&packs.open);
        let needed =
            small.iter().map(|pack| pack.bytes).sum::<u64>().saturating_add(self.limits().min_free_bytes);
        if small.len() < MERGE_AT || self.free_bytes()? < needed {
            return Ok(());
        }
        // Skip damaged packs. In a merged pack, an altered object could hide a good copy with the same hash.
        self.repack(&Vec::from_iter(small.iter().filter(|pack| is_whole(pack)).cloned()), |_| true)
    }

    /// Deletes the objects that `mark` does not keep. It is called twice, and skips what `Live` has from the first time.
    /// The first marking and the copying go on beside writers, who wait only while what they have added is marked and the
    /// packs are exchanged.
    ///
    /// Returns the pack files that may still hold garbage. They are damaged, so only a repair may change them.
    pub fn collect(
        &self,
        reporter: &dyn Reporter,
        rewrite: Rewrite,
        mark: impl Fn(&mut Live) -> Result<()>,
    ) -> Result<Vec<PathBuf>> {
        let mut live = Live::default();
        let mut copies = self.copy_ahead(reporter, rewrite, &mut live, &mark)?;
        let _alone = Lock::take(&self.lock_path("objects"), Access::Exclusive, reporter)?;
        self.sweep()?;
        super::remove_abandoned(&self.directory);
        self.clear_scratch();
        mark(&mut live)?;
        let all = self.refresh()?;
        let mut packs = with_garbage(&all.open, &live, rewrite);
        let mut spared = [self.stray_packs()?, self.named_packs()?].concat();
        spared.retain(|id| !all.open.iter().any(|pack| pack.id == *id));
        // If an object in use is in no index, its hash in an index may be damaged. Only a repair can find the object
        // then, so leave the damaged packs alone.
        if !packs.is_empty() && !live.is_all(|hash| all.open.iter().any(|pack| pack.find(hash).is_some())) {
            spared.extend(packs.extract_if(.., |(_, pack)| !is_whole(pack)).map(|(_, pack)| pack.id));
        }
        // Packs that hold only garbage are deleted first. That needs no free space, so this works on a full disk.
        packs.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (shares, packs): (Vec<f64>, Vec<Arc<Pack>>) = packs.into_iter().unzip();
        let (dead, mixed) = packs.split_at(shares.partition_point(|&share| share == 0.0));
        self.repack(dead, |_| false)?;
        for (done, pack) in (0..).zip(mixed) {
            reporter.step("freeing space", done, Some(mixed.len() as u64))?;
            // A writer may have taken up again what was garbage at the time of the copy.
            match copies
                .extract_if(.., |copy| copy.of.id == pack.id && copy.objects == count_live(pack, &live))
                .next()
            {
                Some(copy) => self.replace_packs(&[pack.id], copy.pack, |_| Ok(()))?,
                None => self.repack(std::slice::from_ref(pack), |hash| live.has(hash))?,
            }
        }
        self.refresh()?;
        let spared = spared.into_iter().map(|id| id.path(&self.pack_directory()));
        let aside = self
            .directory
            .join(SET_ASIDE)
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        Ok(spared.filter(|path| path.exists()).chain(aside).collect())
    }

    /// Marks what is in use now, and copies that out of the packs that have garbage, as far as the disk has room.
    fn copy_ahead(
        &self,
        reporter: &dyn Reporter,
        rewrite: Rewrite,
        live: &mut Live,
        mark: impl Fn(&mut Live) -> Result<()>,
    ) -> Result<Vec<Rewritten>> {
        let _lease = self.lease(reporter)?;
        mark(live)?;
        let (directory, mut copies) = (self.pack_directory(), Vec::new());
        let mut mixed = with_garbage(&self.refresh()?.open, live, rewrite);
        mixed.retain(|(share, _)| *share > 0.0);
        mixed.truncate(REPLACED_AT_ONCE);
        for (done, (_, of)) in (0..).zip(&mixed) {
            reporter.step("freeing space", done, Some(mixed.len() as u64))?;
            let has_room =
                self.free_bytes()? > of.bytes.saturating_mul(2).saturating_add(self.limits().min_free_bytes);
            // After a failure the pack is tried again, once the garbage elsewhere is gone.
            let copied = has_room
                .then(|| copy_objects(&directory, std::slice::from_ref(of), |hash| live.has(hash)).ok())
                .flatten();
            copies.extend(copied.map(|pack| Rewritten {
                of: Arc::clone(of),
                objects: count_live(of, live),
                pack,
            }));
        }
        Ok(copies)
    }

    /// Replaces `packs` with fewer packs, which hold only the objects that `keep` accepts.
    fn repack(&self, packs: &[Arc<Pack>], keep: impl Fn(&Hash) -> bool) -> Result<()> {
        let directory = self.pack_directory();
        packs.chunks(REPLACED_AT_ONCE).try_for_each(|packs| {
            let merged = copy_objects(&directory, packs, &keep).map_err(at(&directory))?;
            self.replace_packs(&Vec::from_iter(packs.iter().map(|pack| pack.id)), merged, |_| Ok(()))
        })
    }
}

/// The packs that are worth rewriting, each with the share of it that is in use.
fn with_garbage(all: &[Arc<Pack>], live: &Live, rewrite: Rewrite) -> Vec<(f64, Arc<Pack>)> {
    let live_share = |pack: &Pack| {
        let (mut kept, mut all) = (0, 0);
        for (_, object) in pack.objects() {
            let weight = u64::from(object.length) + 1;
            all += weight;
            kept += if live.has(&object.hash) { weight } else { 0 };
        }
        kept as f64 / all.max(1) as f64
    };

    let mut packs: Vec<_> = all.iter().map(|pack| (live_share(pack), Arc::clone(pack))).collect();
    let is_strict = |pack: &Pack| rewrite == Rewrite::All || pack.bytes <= ALWAYS_REWRITE_BYTES;
    packs.retain(|(share, pack)| *share < if is_strict(pack) { 1.0 } else { 0.95 });
    packs
}

fn count_live(pack: &Pack, live: &Live) -> usize {
    pack.objects().filter(|(_, object)| live.has(&object.hash)).count()
}

fn is_whole(pack: &Pack) -> bool {
    altered(pack, &Silent) == Ok(0)
}

/// The packs that are worth merging. `packs` is sorted largest first, and the result starts at the largest pack whose
/// size is at most a quarter of all smaller packs together. A byte is thus copied only into a pack several times
/// larger, so it is copied a logarithmic number of times.
fn mergeable(packs: &[Arc<Pack>]) -> &[Arc<Pack>] {
    let (mut bytes, mut first) = (0, packs.len());
    for (index, pack) in packs.iter().enumerate().rev() {
        if pack.bytes * 4 <= bytes && bytes + pack.bytes <= MAX_MERGED_BYTES {
            first = index;
        }
        bytes += pack.bytes;
    }
    &packs[first..]
}

fn copy_objects(
    directory: &Path,
    packs: &[Arc<Pack>],
    keep: impl Fn(&Hash) -> bool,
) -> io::Result<Option<NewPack>> {
    let mut merged = None;
    for pack in packs {
        for (number, mut objects) in pack.by_frame() {
            let all = objects.len();
            objects.retain(|object| keep(&object.hash));
            if objects.is_empty() {
                continue;
            }
            let mut frame = pack.frame(number)?;
            if objects.len() < all {
                let plain = frame.expand()?;
                let mut smaller = OpenFrame::default();
                for object in &objects {
                    smaller.push(object.hash, object.within(&plain).ok_or(io::ErrorKind::InvalidData)?);
                }
                (frame, objects) = smaller.close()?;
            }
            match &mut merged {
                Some(merged) => merged,
                None => merged.insert(NewPack::create(directory)?),
            }
            .append(&frame, objects)?;
        }
    }
    merged.as_mut().map(NewPack::seal).transpose()?;
    Ok(merged)
}

#[test]
fn a_writer_goes_on_during_a_collection_and_keeps_the_garbage_that_it_takes_up() {
    use crate::{Sink, Writer};
    let (_directory, store) = crate::testing::scratch_store();
    let put = |all: &[&[u8]]| {
        let writer = Writer::new(&store, &Silent).unwrap();
        let hashes = Vec::from_iter(all.iter().map(|bytes| writer.put(bytes).unwrap()));
        writer.commit(|_, _| Ok(hashes)).unwrap()
    };
    let old = put(&[b"kept", b"taken up again", b"garbage"]);
    let used = std::cell::RefCell::new(vec![old[0]]);
    let mark = |live: &mut Live| {
        let known = used.borrow().clone();
        known.iter().for_each(|hash| live.keep(*hash));
        used.borrow_mut()
            .extend((known.len() == 1).then(|| put(&[b"taken up again", b"new"])).into_iter().flatten());
        Ok(())
    };
    store.collect(&Silent, Rewrite::All, mark).unwrap();
    assert!(used.borrow().iter().all(|hash| store.get(*hash).is_ok()) && store.get(old[2]).is_err());
}
