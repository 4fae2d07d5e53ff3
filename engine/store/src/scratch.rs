//! Directories for a few seconds' use. They may hold copies of the user's databases, so none outlives its process long.

use std::fs::{
    File, {self},
};
use std::path::Path;

use belay_base::error::Result;

use super::{Store, TEMPORARY, at, private_directory};

const PARENT: &str = "scratch";

pub struct Scratch {
    directory: tempfile::TempDir,
    /// The parent, locked in shared mode. Whoever can lock it alone knows that all in it is abandoned.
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

    /// Deletes what killed processes have left, unless another process is at work there.
    pub(super) fn clear_scratch(&self) {
        let parent = self.directory.join(PARENT);
        if let Some(_alone) = File::open(&parent).ok().filter(|parent| parent.try_lock().is_ok()) {
            // The next call tries again.
            fs::read_dir(parent)
                .into_iter()
                .flatten()
                .flatten()
                .for_each(|entry| _ = fs::remove_dir_all(entry.path()));
        }
    }
}
