//! Deletes the directory that a fork or an import was filling, if the fork or import fails or is killed.
//!
//! A claim file in the store names the directory, and stays locked while the copying process runs. Other programs can
//! write to the directory too, so it is deleted only if it holds nothing but the files that were being copied.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use belay_base::error::Result;
use belay_base::fault;
use belay_base::path::{host_path, path_bytes, resolved};
use belay_directory::partial::is_partial_copy;
use belay_store::{Hash, Store, at, decode, encode, private_directory};
use belay_tree::handles;
use serde::{Deserialize, Serialize};

use crate::sandbox::Engine;

const CLAIMS: &str = "claims";
const STAYS: &str = "may hold other work, and is yours to delete";

pub struct Claim<'a> {
    engine: &'a Engine,
    claimed: Claimed,
    record: PathBuf,
    /// The file at `record`, open and locked.
    file: File,
}

#[derive(Serialize, Deserialize)]
struct Claimed {
    path: Vec<u8>,
    existed: bool,
    /// The snapshots that are copied into the directory, each with its path relative to the directory.
    sources: Vec<(Vec<u8>, Hash)>,
    /// The directory's inode, set by [`Claim::take`]. The path alone is not enough, since another disk may later be
    /// mounted there, or another directory moved there.
    inode: Option<u64>,
}

impl Claimed {
    fn directory(&self) -> &Path {
        host_path(&self.path)
    }

    fn holds_only_copies(&self, store: &Store, below: &Path) -> io::Result<bool> {
        let path = self.directory().join(below);
        if let Some((_, snapshot)) = self.sources.iter().find(|(place, _)| host_path(place) == below) {
            return is_partial_copy(store, &path, *snapshot);
        }
        let is_on_the_way = self.sources.iter().any(|(place, _)| host_path(place).starts_with(below));
        let mut entries = fs::read_dir(&path)?;
        entries.try_fold(is_on_the_way, |all, entry| {
            Ok(all && self.holds_only_copies(store, &below.join(entry?.file_name()))?)
        })
    }

    /// Deletes what was copied. Returns false if the directory holds anything else, or cannot be cleared.
    fn clear(&self, store: &Store) -> bool {
        let directory = self.directory();
        let is_ours = directory.starts_with(store.directory())
            || self.holds_only_copies(store, Path::new("")).unwrap_or(false);
        is_ours
            && handles::remove_tree(directory).is_ok()
            && (!self.existed || fs::create_dir(directory).is_ok())
    }
}

impl<'a> Claim<'a> {
    /// Records a claim on `directory`, which is empty or is about to be created.
    pub fn new(engine: &'a Engine, directory: &Path, sources: &[(PathBuf, Hash)]) -> Result<Self> {
        let claims = engine.store.directory().join(CLAIMS);
        let claimed = Claimed {
            path: path_bytes(&resolved(directory)).to_vec(),
            existed: directory.exists(),
            sources: sources
                .iter()
                .map(|(place, snapshot)| (path_bytes(place).to_vec(), *snapshot))
                .collect(),
            inode: None,
        };
        let write = || -> io::Result<_> {
            private_directory(&claims)?;
            fault::point("claim.write")?;
            let mut record = tempfile::NamedTempFile::new_in(&claims)?;
            record.as_file().lock()?;
            record.write_all(&encode(&claimed))?;
            Ok(record.keep()?)
        };
        let (file, record) = write().map_err(at(&claims))?;
        Ok(Self { engine, claimed, record, file })
    }

    /// Records the inode of the open `directory`, once the caller has made sure that nothing else uses it.
    pub fn take(&mut self, directory: &File) -> Result<()> {
        self.claimed.inode = Some(directory.metadata().map_err(at(self.claimed.directory()))?.ino());
        let written =
            fault::point("claim.write").and_then(|()| self.file.write_all_at(&encode(&self.claimed), 0));
        written.map_err(at(&self.record))
    }

    pub fn keep(mut self) {
        self.claimed.inode = None;
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if self.claimed.inode.is_some() && !self.claimed.clear(&self.engine.store) {
            tell_of(self.engine, &self.claimed, STAYS);
        }
        // If this fails, a later command finds the record and sees that there is nothing to do.
        let _ = fs::remove_file(&self.record);
    }
}

pub fn clear_abandoned_claims(engine: &Engine) -> Result<()> {
    for entry in fs::read_dir(engine.store.directory().join(CLAIMS)).into_iter().flatten().flatten() {
        let record = entry.path();
        if let Ok(lock) = File::open(&record)
            && lock.try_lock().is_ok()
            && let Ok(bytes) = fs::read(&record)
        {
            decode(&bytes).iter().try_for_each(|claimed| clear_abandoned(engine, claimed))?;
            // Another process may have removed the record first.
            let _ = fs::remove_file(&record);
        }
    }
    Ok(())
}

fn clear_abandoned(engine: &Engine, claimed: &Claimed) -> Result<()> {
    let directory = claimed.directory();
    let Ok(found) = directory.symlink_metadata() else { return Ok(()) };
    let overlaps = |root: PathBuf| root.starts_with(directory);
    if engine.sandboxes()?.iter().flat_map(|sandbox| sandbox.host_paths()).any(overlaps) {
        return Ok(());
    }
    if claimed.inode == Some(found.ino()) {
        tell_of(engine, claimed, if claimed.clear(&engine.store) { "was cleared away" } else { STAYS });
    } else if claimed.inode.is_none() && !claimed.existed {
        // The directory may have been created just before the interruption. It is deleted only if it is empty.
        let _ = fs::remove_dir(directory);
    }
    Ok(())
}

fn tell_of(engine: &Engine, claimed: &Claimed, fate: &str) {
    let directory = claimed.directory().display();
    engine.reporter.notice(&format!("{directory}, which an interrupted fork or import left, {fate}"));
}
