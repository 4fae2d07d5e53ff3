//! Stores in temporary directories, for the unit tests of this crate and of the crates that depend on it.

use std::sync::Arc;

use belay_base::progress::Silent;

use crate::{Limits, Store, Writer};

pub(crate) fn limit_of(max_bytes: u64) -> Limits {
    Limits { max_bytes, min_free_bytes: 0, ..Limits::default() }
}

/// The store is deleted when the directory is dropped.
pub fn scratch_store() -> (tempfile::TempDir, Arc<Store>) {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path(), limit_of(1 << 30)).unwrap();
    (directory, Arc::new(store))
}

/// Commits the objects that `write` adds.
pub fn save<T>(store: &Store, write: impl FnOnce(&Writer) -> T) -> T {
    let writer = Writer::new(store, &Silent).unwrap();
    let value = write(&writer);
    writer.commit(|_, _| Ok(())).unwrap();
    value
}
