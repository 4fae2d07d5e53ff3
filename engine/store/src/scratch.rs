//! Short-lived temporary directories. They may hold copies of the user's databases, so any that a killed process leaves
//! behind are soon deleted.

use std::fs::{self, File};
use std::path::Path;

use belay_base::error::Result;

use super::{Store, TEMPORARY, at, private_directory};

const PARENT: &str = "scratch";

pub struct Scratch {
    directory: tempfile::TempDir,
    /// A shared lock on the parent directory. A process that gets the exclusive lock knows that everything in
    /// the parent is abandoned.
    _in_use: File,
}

impl Scratch {
    pub fn path(&self) -> &Path {
        self.directory.path()
    }
}

impl Store {
    pub fn scratch_directory(&self) -> Result<Scratch> {
        let parent = self.directory.join(PARENT);
        private_directory(&parent)?;
        self.clear_scratch();
        let make = || -> std::io::Result<Scratch> {
            let _in_use = File::open(&parent)?;
            _in_use.lock_shared()?;
            Ok(Scratch { directory: tempfile::TempDir::with_prefix_in(TEMPORARY, &parent)?, _in_use })
        };
        make().map_err(at(&parent))
    }

    /// Deletes the scratch directories that killed processes have left, unless any scratch directory is in use.
    pub(super) fn clear_scratch(&self) {
        let parent = self.directory.join(PARENT);
        if let Some(_alone) = File::open(&parent).ok().filter(|parent| parent.try_lock().is_ok()) {
            // Ignore errors, because the next call tries again.
            fs::read_dir(parent)
                .into_iter()
                .flatten()
                .flatten()
                .for_each(|entry| _ = fs::remove_dir_all(entry.path()));
        }
    }
}
