//! The store on disk: objects that are named by their hash and kept in [`pack`] files, and the SQLite
//! [`catalog`] that lists the packs.
//!
//! A [`Store`] reads objects. A [`Writer`] adds them, and commits them in one transaction with the rows that refer to
//! them. [`Blocks`] builds a machine's memory or disk out of objects, and [`Content`] a file. To collect garbage, a caller
//! marks what it still uses in a [`Live`] set.

mod blocks;
mod catalog;
mod content;
mod hash;
mod limits;
mod live;
pub mod lock;
mod mapping;
mod pack;
mod salvage;
mod scratch;
pub mod sqlite_pages;
pub mod testing;
mod transit;
mod upgrade;
mod upkeep;
mod writer;

use std::fs::DirBuilder;
use std::io;
use std::num::NonZeroUsize;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belay_base::error::{Error, ErrorKind, Result, reason};
use belay_base::fault;
pub use blocks::{BLOCK, Blocks};
pub use catalog::{Json, Schema, Time, peek};
pub use content::{Content, next_data};
pub use hash::Hash;
pub use limits::Limits;
pub use live::Live;
use lru::LruCache;
pub use pack::MAX_FRAME as MAX_OBJECT;
use pack::{Pack, PackId};
use parking_lot::{Mutex, RwLock};
use rusqlite::{Connection, TransactionBehavior};
pub use salvage::{DamagedPack, Harm, Survey};
pub use scratch::Scratch;
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use upgrade::{is_upgrade_wanted, make_way_for_upgrades};
pub use upkeep::Rewrite;
pub use writer::{Sink, Writer};

use crate::lock::Lock;

pub const SPAN_DATABASE: &str = "spans.db";
/// The name prefix of scratch directories, and of temporary files that will be renamed.
pub const TEMPORARY: &str = ".belay-tmp";
const ABANDONED_AFTER: std::time::Duration = std::time::Duration::from_secs(600);
const CACHED_FRAME_BYTES: usize = 24 << 20;
const CACHED_NODES: NonZeroUsize = NonZeroUsize::new(8192).unwrap();

pub struct Store {
    directory: PathBuf,
    own_limits: Limits,
    shares_limits: bool,
    catalog: Mutex<Connection>,
    /// Keeps a newer belay from upgrading the store's format while this store is open.
    _format: Lock,
    packs: RwLock<Arc<Packs>>,
    frames: Mutex<FrameCache>,
    nodes: Mutex<LruCache<Hash, Arc<blocks::Node>>>,
}

#[derive(Default)]
struct Packs {
    /// Sorted largest first, because most objects are in the largest packs.
    open: Vec<Arc<Pack>>,
    /// A pack that the catalog lists could not be opened.
    is_incomplete: bool,
}

struct FrameCache {
    frames: LruCache<(PackId, u32), Arc<Vec<u8>>>,
    bytes: usize,
    limit: usize,
}

/// Returns a function that turns an I/O error on the store's file at `path` into a store error.
pub fn at<E: Into<io::Error>>(path: &Path) -> impl Fn(E) -> Error {
    move |error| {
        let error = error.into();
        Error::store(format_args!("{}: {}", path.display(), reason(&error))).caused_by(error)
    }
}

pub fn private_directory(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(at(path))
}

fn has_catalog(directory: &Path) -> bool {
    directory.join("catalog.db").metadata().is_ok_and(|found| found.len() > 0)
}

/// Fails if `directory` has no catalog but has files where a store keeps its data. belay and SQLite would delete those
/// files, because no catalog lists them.
fn check_unused(directory: &Path) -> Result<()> {
    let holds_any = |path: &PathBuf| path.read_dir().map_or(path.is_file(), |mut all| all.next().is_some());
    let own = ["packs", "sandboxes", "claims", "checks", "scratch", "catalog.db-wal"]
        .map(|name| directory.join(name));
    // Check for the catalog last. Another process may be creating the store, and it creates the catalog first.
    match own.into_iter().find(holds_any).filter(|_| !has_catalog(directory)) {
        Some(path) => {
            Err(Error::new(ErrorKind::Store, format!("no catalog says what {} holds", path.display()))
                .with_hint("put catalog.db back from a backup, or point BELAY_HOME at a new directory"))
        }
        None => Ok(()),
    }
}

/// Creates the store's files and directories, accessible only to the user. `directory` itself is made
/// private only if it is empty.
fn create_store_layout(directory: &Path) -> io::Result<()> {
    rustix::fs::access(directory, rustix::fs::Access::WRITE_OK)?;
    if std::fs::read_dir(directory)?.next().is_none() {
        std::fs::set_permissions(directory, std::fs::Permissions::from_mode(0o700))?;
    }
    for database in ["catalog.db", SPAN_DATABASE] {
        std::fs::File::options().append(true).create(true).mode(0o600).open(directory.join(database))?;
    }
    let mut folders = DirBuilder::new();
    ["packs", "locks", "sandboxes"]
        .into_iter()
        .try_for_each(|part| folders.recursive(true).mode(0o700).create(directory.join(part)))
}

/// Deletes the temporary files and directories in `parent` that have not been modified for [`ABANDONED_AFTER`].
fn remove_abandoned(parent: &Path) {
    for entry in std::fs::read_dir(parent).into_iter().flatten().flatten() {
        let age = entry.metadata().ok().and_then(|found| found.modified().ok()?.elapsed().ok());
        if entry.file_name().as_encoded_bytes().starts_with(TEMPORARY.as_bytes())
            && age.is_some_and(|age| age > ABANDONED_AFTER)
        {
            // Ignore errors, because another process may be deleting the same entry.
            let _ = std::fs::remove_file(entry.path()).or_else(|_| std::fs::remove_dir_all(entry.path()));
        }
    }
}

impl Store {
    pub fn open(directory: &Path, limits: Limits, schema: &Schema) -> Result<Self> {
        private_directory(directory)?;
        let directory = directory.canonicalize().map_err(at(directory))?;
        if !has_catalog(&directory) || !directory.join("sandboxes").exists() {
            check_unused(&directory)?;
            create_store_layout(&directory).map_err(at(&directory))?;
        }
        fault::enable_for_store(&directory);
        let (catalog, format) = catalog::open(&directory, schema)?;
        Ok(Self {
            catalog: Mutex::new(catalog),
            _format: format,
            directory,
            own_limits: limits,
            shares_limits: true,
            packs: RwLock::default(),
            frames: Mutex::new(FrameCache {
                frames: LruCache::unbounded(),
                bytes: 0,
                limit: CACHED_FRAME_BYTES,
            }),
            nodes: Mutex::new(LruCache::sparse(CACHED_NODES)),
        })
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Sets how many bytes of decompressed frames stay in memory.
    pub fn limit_cache(&self, bytes: usize) {
        self.frames.lock().limit = bytes;
    }

    pub fn lock_path(&self, name: &str) -> PathBuf {
        self.directory.join("locks").join(name)
    }

    /// An unnamed file on the store's disk, gone when it is closed.
    pub fn scratch_file(&self) -> Result<std::fs::File> {
        tempfile::tempfile_in(&self.directory).map_err(at(&self.directory))
    }

    /// Fails if a checkpoint could not be written.
    pub fn check_writable(&self) -> Result<()> {
        self.scratch_file()?;
        self.write(|db| Ok(db.execute("DELETE FROM packs WHERE 0", []).map(drop)?))
    }

    /// Runs queries on one consistent view of the catalog. `query` must not call back into the store.
    pub fn read<T>(&self, query: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        query(&*self.catalog.lock().transaction()?)
    }

    /// Makes one durable change to the catalog. `change` must not call back into the store.
    pub fn write<T>(&self, change: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let mut catalog = self.catalog.lock();
        let transaction = catalog.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let value = change(&transaction)?;
        fault::point("catalog.commit").map_err(at(&self.directory))?;
        transaction.commit()?;
        // The commit has succeeded, so a test can inject only a kill here, not an error.
        let _ = fault::point("catalog.committed");
        Ok(value)
    }

    /// Empties the catalog's write-ahead log, unless a reader still needs it. SQLite also empties the log when the last
    /// process closes the catalog.
    pub fn drop_old_pages(&self) {
        let _ = self.catalog.lock().query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()));
    }

    /// A number that changes whenever any process changes the catalog.
    pub fn version(&self) -> Result<u64> {
        let catalog = self.catalog.lock();
        let others: u64 = catalog.prepare_cached("PRAGMA data_version")?.query_row([], |row| row.get(0))?;
        Ok(others + catalog.total_changes())
    }

    pub fn bytes(&self) -> Result<u64> {
        self.read(|db| Ok(db.query_row("SELECT coalesce(sum(bytes), 0) FROM packs", [], |row| row.get(0))?))
    }

    /// How many bytes can be written before the disk's free space falls to [`Limits::min_free_bytes`].
    pub fn room(&self) -> Result<u64> {
        Ok(self.free_bytes()?.saturating_sub(self.limits().min_free_bytes))
    }

    pub fn free_bytes(&self) -> Result<u64> {
        let disk = rustix::fs::statvfs(&self.directory).map_err(at(&self.directory))?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// Reads an object, and verifies it against its hash.
    pub fn get(&self, hash: Hash) -> Result<Vec<u8>> {
        let known = Arc::clone(&self.packs.read());
        match self.get_from(&known, hash) {
            Some(bytes) => Ok(bytes),
            None => self
                .get_from(&*self.refresh()?, hash)
                .ok_or_else(|| Error::damaged(format_args!("object {hash:?} is missing or altered"))),
        }
    }

    pub fn get_value<T: DeserializeOwned>(&self, hash: Hash) -> Result<T> {
        decode(&self.get(hash)?)
    }

    fn get_from(&self, packs: &Packs, hash: Hash) -> Option<Vec<u8>> {
        packs.open.iter().find_map(|pack| {
            let (frame, object) = pack.find(&hash)?;
            let plain = self.frame(pack, frame)?;
            object.within(&plain).filter(|bytes| Hash::of(bytes) == hash).map(<[u8]>::to_vec)
        })
    }

    fn frame(&self, pack: &Pack, number: u32) -> Option<Arc<Vec<u8>>> {
        if let Some(plain) = self.frames.lock().frames.get(&(pack.id, number)) {
            return Some(Arc::clone(plain));
        }
        let plain = Arc::new(pack.frame(number).and_then(|frame| frame.expand()).ok()?);
        let mut cache = self.frames.lock();
        if cache.frames.put((pack.id, number), Arc::clone(&plain)).is_none() {
            cache.bytes += plain.len();
        }
        while cache.bytes > cache.limit
            && let Some((_, evicted)) = cache.frames.pop_lru()
        {
            cache.bytes -= evicted.len();
        }
        Some(plain)
    }

    fn pack_directory(&self) -> PathBuf {
        self.directory.join("packs")
    }

    fn named_packs(&self) -> Result<Vec<PackId>> {
        self.read(|db| {
            let mut query = db.prepare_cached("SELECT id FROM packs ORDER BY bytes DESC, id")?;
            Ok(query.query_map([], |row| row.get(0).map(PackId))?.collect::<Result<_, _>>()?)
        })
    }

    /// Closes the packs that have been deleted. Their disk space is freed only once they are closed.
    pub fn release_packs(&self) -> Result<()> {
        let is_unused = self.packs.read().open.is_empty();
        if is_unused { Ok(()) } else { self.refresh().map(drop) }
    }

    /// Opens all packs, so that their objects stay readable even if another process prunes them.
    pub fn open_packs(&self) -> Result<()> {
        self.refresh().map(drop)
    }

    /// Opens the packs that the catalog currently lists.
    fn refresh(&self) -> Result<Arc<Packs>> {
        let mut current = self.packs.write();
        let directory = self.pack_directory();
        let mut named = self.named_packs()?;
        loop {
            let mut open = Vec::with_capacity(named.len());
            for &id in &named {
                let known = current.open.iter().find(|pack| pack.id == id && pack.is_in(&directory)).cloned();
                match known.map_or_else(|| Pack::open(&directory, id).map(Arc::new), Ok) {
                    Ok(pack) => open.push(pack),
                    Err(error)
                        if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData) => {}
                    Err(error) => return Err(at(&id.path(&directory))(error)),
                }
            }
            let is_incomplete = open.len() < named.len();
            // A merge may have replaced packs since they were listed.
            if !is_incomplete || std::mem::replace(&mut named, self.named_packs()?) == named {
                *current = Arc::new(Packs { open, is_incomplete });
                return Ok(Arc::clone(&current));
            }
        }
    }
}

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    postcard::to_stdvec(value).expect("stored types have only fields that postcard encodes")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes)
        .map_err(|error| Error::damaged(format_args!("an object does not decode: {error}")))
}

#[cfg(test)]
mod tests {
    use belay_base::progress::Silent;

    use super::*;
    use crate::testing::{NO_TABLES, limit_of, save, scratch_store};

    pub(super) fn noise(seed: u32, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
        bytes
    }

    pub(super) fn pack_files(store: &Store) -> Vec<PathBuf> {
        std::fs::read_dir(store.pack_directory()).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    #[test]
    fn objects_are_stored_once_and_read_by_another_process() {
        let (directory, store) = scratch_store();
        let put_all = |writer: &Writer| {
            (0..5000).map(|seed| writer.put(&noise(seed, 100)).unwrap()).collect::<Vec<_>>()
        };
        let hashes = save(&store, put_all);
        let bytes = store.bytes().unwrap();
        save(&store, put_all);
        assert_eq!(store.bytes().unwrap(), bytes);

        let other = Store::open(directory.path(), Limits::default(), &NO_TABLES).unwrap();
        for (seed, hash) in (0..).zip(hashes) {
            assert_eq!(other.get(hash).unwrap(), noise(seed, 100));
        }
    }

    #[test]
    fn a_flipped_bit_is_an_error_until_the_bytes_are_saved_again() {
        let (_directory, store) = scratch_store();
        let hash = save(&store, |writer| writer.put(&noise(1, 4096)).unwrap());
        let path = &pack_files(&store)[0];
        let mut bytes = std::fs::read(path).unwrap();
        bytes[2000] ^= 1;
        std::fs::write(path, bytes).unwrap();
        assert_eq!(store.get(hash).unwrap_err().kind(), ErrorKind::Damaged);

        save(&store, |writer| writer.put(&noise(1, 4096)).unwrap());
        assert_eq!(store.get(hash).unwrap(), noise(1, 4096));
    }

    #[test]
    fn a_pack_that_is_deleted_or_cut_under_a_process_is_not_relied_on() {
        let delete: fn(&Path) = |path| std::fs::remove_file(path).unwrap();
        for harm in [delete, |path| std::fs::write(path, "").unwrap()] {
            let (directory, store) = scratch_store();
            let hash = save(&store, |writer| writer.put(&noise(1, 40_000)).unwrap());
            store.get(hash).unwrap();
            harm(&pack_files(&store)[0]);
            save(&store, |writer| writer.put(&noise(1, 40_000)).unwrap());
            assert!(Store::open(directory.path(), Limits::default(), &NO_TABLES).unwrap().get(hash).is_ok());
        }
    }

    #[test]
    fn merging_and_collecting_leave_a_damaged_pack_to_a_repair() {
        let (_directory, store) = scratch_store();
        let hash = save(&store, |writer| writer.put(&noise(0, 3000)).unwrap());
        let path = pack_files(&store).remove(0);
        let mut bytes = std::fs::read(&path).unwrap();
        let row = memchr::memmem::find(&bytes, &hash.0).unwrap();
        bytes[row + 31] ^= 1;
        std::fs::write(&path, bytes).unwrap();
        (1..60).for_each(|seed| _ = save(&store, |writer| writer.put(&noise(seed, 3000)).unwrap()));
        store.merge().unwrap();
        assert_eq!(pack_files(&store).len(), 2);
        let mark = |live: &mut Live| {
            live.keep(hash);
            Ok(())
        };
        store.collect(&Silent, Rewrite::All, mark).unwrap();
        assert_eq!(pack_files(&store), [path]);
    }

    #[test]
    fn the_size_limit_refuses_a_write_and_leaves_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path(), limit_of(1 << 20), &NO_TABLES).unwrap();
        let writer = Writer::new(&store, &Silent).unwrap();
        let refused = (0..100).find_map(|seed| writer.put(&noise(seed, 100_000)).err()).unwrap();
        assert_eq!(refused.kind(), ErrorKind::StoreFull);
        drop(writer);
        assert_eq!(pack_files(&store), [] as [PathBuf; 0]);
    }

    #[test]
    fn merging_keeps_every_object_and_collecting_keeps_only_live_ones() {
        let (_directory, store) = scratch_store();
        let put =
            |seed: u32| save(&store, |writer| [0, 1000].map(|n| writer.put(&noise(seed + n, 3000)).unwrap()));
        let pairs: Vec<[Hash; 2]> = (0..60).map(put).collect();
        assert!(store.wants_merge().unwrap());
        store.merge().unwrap();
        assert_eq!(pack_files(&store).len(), 1);
        assert!(pairs.as_flattened().iter().all(|&hash| store.get(hash).is_ok()));

        let mark = |live: &mut Live| {
            pairs.iter().for_each(|pair| live.keep(pair[0]));
            Ok(())
        };
        store.collect(&Silent, Rewrite::WhereWorthwhile, mark).unwrap();
        assert!(pairs.iter().all(|pair| store.get(pair[0]).is_ok() && store.get(pair[1]).is_err()));
        assert!(store.bytes().unwrap() < 60 * 3200);
    }

    #[test]
    fn a_newer_format_is_refused() {
        let (directory, store) = scratch_store();
        store.write(|db| Ok(db.pragma_update(None, "user_version", 99)?)).unwrap();
        assert_eq!(
            Store::open(directory.path(), Limits::default(), &NO_TABLES).err().unwrap().kind(),
            ErrorKind::NewerStore
        );
    }
}
