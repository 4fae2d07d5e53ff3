//! A directory that a fork or an import is filling. If that is killed, a later command clears it away.
//!
//! A file in the store names the directory. Its owner holds it locked, and keeps touching it. Whatever in the directory
//! is older than the claim, or newer than the last touch, is thus known to be someone else's.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::engine::Engine;
use crate::error::Result;
use crate::fault;
use crate::folder::handles;
use crate::path::{host_path, path_bytes, resolved};
use crate::store::{at, decode, encode, private_directory};

const CLAIMS: &str = "claims";
const TOUCH_EVERY: Duration = Duration::from_millis(100);
/// By how much its owner's writes may lie outside the times that are known.
const SLACK: Duration = Duration::from_secs(1);

/// The directory is emptied again when this is dropped, if it was taken and not kept.
pub(crate) struct Claim {
    claimed: Claimed,
    record: PathBuf,
    /// The record, locked.
    file: File,
    _touching: Sender<()>,
}

#[derive(Serialize, Deserialize)]
struct Claimed {
    path: Vec<u8>,
    existed: bool,
    since: SystemTime,
    /// Once it is taken. Another disk may later be mounted at its path, or another tree moved there.
    inode: Option<u64>,
}

impl Claimed {
    fn directory(&self) -> &Path {
        host_path(&self.path)
    }

    fn clear(&self) -> io::Result<()> {
        handles::remove_tree(self.directory())?;
        if self.existed { fs::create_dir(self.directory()) } else { Ok(()) }
    }

    fn holds_only_what_was_written(&self, until: SystemTime) -> bool {
        let changed = |found: fs::Metadata| {
            SystemTime::UNIX_EPOCH + Duration::new(found.ctime().max(0) as u64, found.ctime_nsec() as u32)
        };
        let is_ours = |entry: ignore::DirEntry| {
            let since = if entry.depth() == 0 { SystemTime::UNIX_EPOCH } else { self.since - SLACK };
            entry.metadata().is_ok_and(|found| (since..=until + SLACK).contains(&changed(found)))
        };
        ignore::WalkBuilder::new(self.directory())
            .standard_filters(false)
            .build()
            .all(|entry| entry.is_ok_and(is_ours))
    }
}

impl Claim {
    /// `directory` is empty, or is about to be created.
    pub(crate) fn new(engine: &Engine, directory: &Path) -> Result<Self> {
        let (claims, path) =
            (engine.store.directory().join(CLAIMS), path_bytes(&resolved(directory)).to_vec());
        let claimed = Claimed { path, existed: directory.exists(), since: SystemTime::now(), inode: None };
        let write = || -> io::Result<_> {
            private_directory(&claims)?;
            fault::point("claim.write")?;
            let mut record = tempfile::NamedTempFile::new_in(&claims)?;
            record.as_file().lock()?;
            record.write_all(&encode(&claimed))?;
            let touched = record.reopen()?;
            Ok((record.keep()?, touched))
        };
        let ((file, record), touched) = write().map_err(at(&claims))?;
        let (touching, ended) = channel();
        std::thread::spawn(move || {
            while ended.recv_timeout(TOUCH_EVERY) == Err(RecvTimeoutError::Timeout) {
                // Otherwise the directory is only not cleared away.
                let _ = touched.set_modified(SystemTime::now());
            }
        });
        Ok(Self { claimed, record, file, _touching: touching })
    }

    /// `directory`, which it has open, is now known to be no one else's.
    pub(crate) fn take(&mut self, directory: &File) -> Result<()> {
        self.claimed.inode = Some(directory.metadata().map_err(at(self.claimed.directory()))?.ino());
        let written =
            fault::point("claim.write").and_then(|()| self.file.write_all_at(&encode(&self.claimed), 0));
        written.map_err(at(&self.record))
    }

    pub(crate) fn keep(mut self) {
        self.claimed.inode = None;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // The failure that led here is the one to report, and what stays is cleared away later.
        if self.claimed.inode.is_none() || self.claimed.clear().is_ok() {
            let _ = fs::remove_file(&self.record);
        }
    }
}

impl Engine {
    pub(crate) fn clear_abandoned_claims(&self) -> Result<()> {
        for entry in fs::read_dir(self.store.directory().join(CLAIMS)).into_iter().flatten().flatten() {
            let record = entry.path();
            if let Ok(lock) = File::open(&record)
                && lock.try_lock().is_ok()
                && let Ok((bytes, touched)) =
                    fs::read(&record).and_then(|bytes| Ok((bytes, lock.metadata()?.modified()?)))
            {
                decode(&bytes).iter().try_for_each(|claimed| self.clear(claimed, touched))?;
                // Another process may have been first.
                let _ = fs::remove_file(&record);
            }
        }
        Ok(())
    }

    fn clear(&self, claimed: &Claimed, until: SystemTime) -> Result<()> {
        let directory = claimed.directory();
        let Ok(found) = directory.symlink_metadata() else { return Ok(()) };
        let overlaps = |root: PathBuf| root.starts_with(directory);
        if self.sandboxes()?.iter().flat_map(|sandbox| sandbox.host_paths()).any(overlaps) {
            return Ok(());
        }
        if claimed.inode != Some(found.ino()) {
            // It may just have been created. This deletes only an empty one.
            let _ = (claimed.inode.is_none() && !claimed.existed).then(|| fs::remove_dir(directory));
            return Ok(());
        }
        let fate = if claimed.holds_only_what_was_written(until) && claimed.clear().is_ok() {
            "was cleared away"
        } else {
            "has changed since, and is yours to delete"
        };
        self.reporter
            .notice(&format!("{}, which an interrupted fork or import left, {fate}", directory.display()));
        Ok(())
    }
}
