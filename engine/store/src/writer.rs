//! Adds objects to the store. They are deduplicated, compressed, and synced before the catalog lists their pack.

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

/// The size at which a frame is closed. Objects compress better together, but reading one object
/// decompresses its whole frame.
const FRAME_BYTES: usize = 64 << 10;

/// Receives the objects that a scan produces.
pub trait Sink: Sync {
    /// Stores file contents.
    fn put(&self, bytes: &[u8]) -> Result<Hash>;
    /// Stores an object that refers to other objects, such as a directory listing.
    fn put_node(&self, bytes: &[u8]) -> Result<Hash>;
    /// Stores a page of a database. Most pages do not change between checkpoints.
    fn put_page(&self, bytes: &[u8]) -> Result<Hash>;

    /// Whether this object is stored, so that it need not be put again.
    fn has(&self, _: Hash) -> bool {
        false
    }
}

pub struct Writer<'a> {
    store: &'a Store,
    known: Arc<Packs>,
    seen: Mutex<HashSet<Hash>>,
    /// One open frame for each thread, so that data which was read together is stored together.
    frames: Vec<Mutex<OpenFrame>>,
    pack: Mutex<Option<NewPack>>,
    /// For a writer from [`weighing`](Self::weighing), the number of bytes that it would have written.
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

    /// A writer for the guard checkpoint. It may exceed the limits a little, so that a full store can still rewind.
    pub fn for_guard(store: &'a Store, reporter: &dyn Reporter) -> Result<Self> {
        let Limits { max_bytes, min_free_bytes, .. } = store.limits();
        let max_bytes = max_bytes.saturating_add(max_bytes / 16);
        Self::with_limits(store, reporter, [max_bytes, min_free_bytes / 2])
    }

    /// A writer for a repair, which ignores the size limit. A damaged store cannot be pruned, so the limit would
    /// otherwise block the repair.
    pub fn for_repair(store: &'a Store, reporter: &dyn Reporter) -> Result<Self> {
        Self::with_limits(store, reporter, [u64::MAX, store.limits().min_free_bytes / 16])
    }

    /// A writer without limits, for the few bytes that `forget` or a repair needs to rewrite snapshots.
    pub fn unlimited(store: &'a Store, reporter: &dyn Reporter) -> Result<Self> {
        Self::with_limits(store, reporter, [u64::MAX, 0])
    }

    /// A writer that writes nothing. Its [`weight`](Self::weight) is the number of bytes that it would have written.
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

    /// False if a pack is missing. An object that was saved earlier may then be gone from the store.
    pub fn is_store_whole(&self) -> bool {
        !self.known.is_incomplete
    }

    /// Syncs the new pack, then adds it to the catalog in one transaction with `record`, which gets the pack's size.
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
    /// Reuses a stored copy only if it reads back intact. Otherwise stores `bytes` again, which repairs the object.
    fn put(&self, bytes: &[u8]) -> Result<Hash> {
        self.add(bytes, |hash| self.store.get_from(&self.known, hash).is_some())
    }

    /// Reuses a stored copy without reading it back, because every checkpoint of a folder puts all its listings again.
    fn put_node(&self, bytes: &[u8]) -> Result<Hash> {
        self.add(bytes, |hash| self.has(hash))
    }

    fn has(&self, hash: Hash) -> bool {
        self.known.open.iter().any(|pack| pack.find(&hash).is_some())
    }

    /// Reuses a stored copy without reading it back, because reading every page would take longer than the checkpoint.
    fn put_page(&self, bytes: &[u8]) -> Result<Hash> {
        self.put_node(bytes)
    }
}
