//! Adds objects to the store: deduplicated, compressed, and durable before the catalog names them.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::progress::Reporter;
use bytesize::ByteSize;
use parking_lot::Mutex;
use rusqlite::Connection;

use super::pack::{NewPack, OpenFrame};
use super::{Hash, Limits, Packs, Store, at};
use crate::lock::Lock;

/// Neighbours compress better together, and reading one object expands its whole frame.
const FRAME_BYTES: usize = 64 << 10;

/// Where a scan puts what it reads.
pub trait Sink: Sync {
    /// File contents.
    fn put(&self, bytes: &[u8]) -> Result<Hash>;
    /// An object that names other objects.
    fn put_node(&self, bytes: &[u8]) -> Result<Hash>;
    /// A page of a database. Most pages are the same at each checkpoint.
    fn put_page(&self, bytes: &[u8]) -> Result<Hash>;
}

pub struct Writer<'a> {
    store: &'a Store,
    known: Arc<Packs>,
    seen: Mutex<HashSet<Hash>>,
    /// One for each thread, so that what was read together is stored together.
    frames: Vec<Mutex<OpenFrame>>,
    pack: Mutex<Option<NewPack>>,
    /// For a writer that only weighs: the bytes that it would have written.
    weight: Option<AtomicU64>,
    under_limit: u64,
    over_floor: u64,
    /// Keeps garbage collection from deleting an object that this writer found and did not store again.
    _lease: Lock,
}

impl<'a> Writer<'a> {
    pub fn new(store: &'a Store, reporter: &dyn Reporter) -> Result<Self> {
        let Limits { max_bytes, min_free_bytes, .. } = store.limits();
        Self::with_limits(store, reporter, [max_bytes, min_free_bytes])
    }

    /// For the checkpoint before a rewind. It may go a little over, so that a full store can still rewind.
    pub fn for_guard(store: &'a Store, reporter: &dyn Reporter) -> Result<Self> {
        let Limits { max_bytes, min_free_bytes, .. } = store.limits();
        let max_bytes = max_bytes.saturating_add(max_bytes / 16);
        Self::with_limits(store, reporter, [max_bytes, min_free_bytes / 2])
    }

    /// A damaged store cannot be pruned, so its limit must not keep it from being repaired.
    pub fn for_repair(store: &'a Store, reporter: &dyn Reporter) -> Result<Self> {
        Self::with_limits(store, reporter, [u64::MAX, store.limits().min_free_bytes / 16])
    }

    /// For the few bytes that it takes to make room.
    pub fn unlimited(store: &'a Store, reporter: &dyn Reporter) -> Result<Self> {
        Self::with_limits(store, reporter, [u64::MAX, 0])
    }

    /// It writes nothing, and then tells its [`weight`](Self::weight).
    pub fn weighing(store: &'a Store, reporter: &dyn Reporter) -> Result<Self> {
        Ok(Self { weight: Some(AtomicU64::new(0)), ..Self::unlimited(store, reporter)? })
    }

    pub fn weight(self) -> Result<u64> {
        self.flush().map(|()| self.weight.map_or(0, AtomicU64::into_inner))
    }

    fn flush(&self) -> Result<()> {
        self.frames.iter().try_for_each(|frame| self.write_frame(std::mem::take(&mut frame.lock())))
    }

    fn with_limits(store: &'a Store, reporter: &dyn Reporter, [most, floor]: [u64; 2]) -> Result<Self> {
        let lease = store.lease(reporter)?;
        store.sweep()?;
        Ok(Self {
            store,
            known: store.refresh()?,
            seen: Mutex::default(),
            frames: (0..=rayon::current_num_threads()).map(|_| Mutex::default()).collect(),
            pack: Mutex::default(),
            weight: None,
            under_limit: most.saturating_sub(store.bytes()?),
            over_floor: store.free_bytes()?.saturating_sub(floor),
            _lease: lease,
        })
    }

    /// False if a pack is missing, so that having saved something once does not mean it is still there.
    pub fn is_store_whole(&self) -> bool {
        !self.known.is_incomplete
    }

    /// Makes the objects durable, then names them in one transaction with `record`, which gets their size.
    pub fn commit<T>(self, record: impl FnOnce(&Connection, u64) -> Result<T>) -> Result<T> {
        self.flush()?;
        let mut pack = self.pack.lock().take();
        pack.iter_mut().try_for_each(NewPack::seal).map_err(at(self.store.directory()))?;
        let bytes = pack.as_ref().map_or(0, NewPack::bytes);
        self.store.replace_packs(&[], pack, |db| record(db, bytes))
    }

    fn write_frame(&self, frame: OpenFrame) -> Result<()> {
        if frame.is_empty() {
            return Ok(());
        }
        let failed = at(self.store.directory());
        let (frame, objects) = frame.close().map_err(&failed)?;
        if let Some(weight) = &self.weight {
            weight.fetch_add(frame.bytes_in_pack(objects.len()), Ordering::Relaxed);
            return Ok(());
        }
        let mut slot = self.pack.lock();
        let pack = match &mut *slot {
            Some(pack) => pack,
            None => slot.insert(NewPack::create(&self.store.pack_directory()).map_err(&failed)?),
        };
        pack.append(&frame, objects).map_err(&failed)?;
        self.check_room(pack.bytes())
    }

    fn check_room(&self, bytes: u64) -> Result<()> {
        let (message, setting) = if bytes > self.under_limit {
            (
                format!(
                    "this would take the store over its limit of {}",
                    ByteSize(self.store.limits().max_bytes)
                ),
                "raise store.max_size",
            )
        } else if bytes > self.over_floor {
            (
                format!(
                    "this would leave under {} free on the store's disk",
                    ByteSize(self.store.limits().min_free_bytes)
                ),
                "lower store.min_free",
            )
        } else {
            return Ok(());
        };
        let hint = format!(
            "make room with `belay prune`, `belay forget` or `belay sandbox rm`, or {setting} in config.toml"
        );
        Err(Error::new(ErrorKind::StoreFull, message).with_hint(hint))
    }
}

impl Writer<'_> {
    fn add(&self, bytes: &[u8], is_stored: impl FnOnce(Hash) -> bool) -> Result<Hash> {
        let hash = Hash::of(bytes);
        if !self.seen.lock().insert(hash) || is_stored(hash) {
            return Ok(hash);
        }
        let thread = rayon::current_thread_index().map_or(0, |index| index + 1);
        let mut frame = self.frames[thread % self.frames.len()].lock();
        frame.push(hash, bytes);
        if frame.len() >= FRAME_BYTES {
            self.write_frame(std::mem::take(&mut frame))?;
        }
        Ok(hash)
    }
}

impl Sink for Writer<'_> {
    /// With the true bytes at hand, a stored copy counts only if it reads back.
    fn put(&self, bytes: &[u8]) -> Result<Hash> {
        self.add(bytes, |hash| self.store.get_from(&self.known, hash).is_some())
    }

    /// Trusts the index, since every checkpoint of a folder puts all of its listings again.
    fn put_node(&self, bytes: &[u8]) -> Result<Hash> {
        self.add(bytes, |hash| self.known.open.iter().any(|pack| pack.find(&hash).is_some()))
    }

    /// Trusts the index too, since reading back every page would take longer than the checkpoint itself.
    fn put_page(&self, bytes: &[u8]) -> Result<Hash> {
        self.put_node(bytes)
    }
}
