//! Stores in temporary directories, for the unit tests of this crate and of the crates that depend on it.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;

use belay_base::progress::Silent;

use crate::{Limits, Schema, Store, Writer};

pub(crate) const NO_TABLES: Schema = Schema { tables: "", upgrades: &[] };

pub fn limit_of(max_bytes: u64) -> Limits {
    Limits { max_bytes, min_free_bytes: 0, ..Limits::default() }
}

/// The store is deleted when the directory is dropped.
pub fn scratch_store() -> (tempfile::TempDir, Arc<Store>) {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path(), limit_of(1 << 30), &NO_TABLES).unwrap();
    (directory, Arc::new(store))
}

/// Commits the objects that `write` adds.
pub fn save<T>(store: &Store, write: impl FnOnce(&Writer) -> T) -> T {
    let writer = Writer::new(store, &Silent).unwrap();
    let value = write(&writer);
    writer.commit(|_, _| Ok(())).unwrap();
    value
}

/// Gives a fuzz target the path for a store, and an empty directory.
///
/// Several inputs share one store, because creating one costs more than running an input. It is then replaced, because
/// a store slows down as it fills.
pub fn with_fuzzing_paths<T>(work: impl FnOnce(&Path, &Path) -> T) -> T {
    const INPUTS_PER_STORE: u32 = 40;
    thread_local!(static KEPT: RefCell<Option<(tempfile::TempDir, u32)>> = const { RefCell::new(None) });
    KEPT.with_borrow_mut(|kept| {
        kept.take_if(|(_, uses)| *uses == INPUTS_PER_STORE);
        let (directory, uses) = kept.get_or_insert_with(|| (tempfile::tempdir().unwrap(), 0));
        *uses += 1;
        work(&directory.path().join("store"), tempfile::tempdir_in(directory.path()).unwrap().path())
    })
}

/// Like [`with_fuzzing_paths`], with the store opened.
pub fn with_fuzzing_store<T>(work: impl FnOnce(&Arc<Store>, &Path) -> T) -> T {
    with_fuzzing_paths(|store, directory| {
        work(&Arc::new(Store::open(store, limit_of(64 << 20), &NO_TABLES).unwrap()), directory)
    })
}
