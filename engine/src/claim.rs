//! A directory that a fork or an import is filling. If that is killed, a later command clears it away.
//!
//! A file in the store names the directory. Its owner holds it locked, and keeps touching it, so that anything newer
//! in the directory is known to be someone else's.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::{Duration, SystemTime};

use crate::engine::Engine;
use crate::error::Result;
use crate::fault;
use crate::folder::handles;
use crate::path::{host_path, path_bytes, resolved};
use crate::store::{at, decode, encode, private_directory};

const CLAIMS: &str = "claims";
const TOUCH_EVERY: Duration = Duration::from_millis(100);
/// How long after the last touch its owner may still have written.
const SLACK: Duration = Duration::from_secs(1);

/// The directory is emptied again when this is dropped, if it was taken and not kept.
pub(crate) struct Claim {
    record: PathBuf,
    existed: bool,
    taken: Option<Taken>,
    _touching: Sender<()>,
    _lock: File,
}

struct Taken {
    directory: PathBuf,
    existed: bool,
}

impl Taken {
    fn clear(&self) -> io::Result<()> {
        handles::remove_tree(&self.directory)?;
        if self.existed { fs::create_dir(&self.directory) } else { Ok(()) }
    }
}

impl Claim {
    /// `directory` is empty, or is about to be created.
    pub(crate) fn new(engine: &Engine, directory: &Path) -> Result<Self> {
        let (claims, existed) = (engine.store.directory().join(CLAIMS), directory.exists());
        let write = || -> io::Result<_> {
            private_directory(&claims)?;
            fault::point("claim.write")?;
            let mut record = tempfile::NamedTempFile::new_in(&claims)?;
            record.as_file().lock()?;
            record.write_all(&encode(&(path_bytes(&resolved(directory)), existed)))?;
            let touched = record.reopen()?;
            Ok((record.keep()?, touched))
        };
        let ((lock, record), touched) = write().map_err(at(&claims))?;
        let (touching, ended) = channel();
        std::thread::spawn(move || {
            while ended.recv_timeout(TOUCH_EVERY) == Err(RecvTimeoutError::Timeout) {
                // Otherwise the directory is only not cleared away.
                let _ = touched.set_modified(SystemTime::now());
            }
        });
        Ok(Self { record, existed, taken: None, _touching: touching, _lock: lock })
    }

    /// It is now known to be no one else's.
    pub(crate) fn take(&mut self, directory: &Path) {
        self.taken = Some(Taken { directory: directory.to_owned(), existed: self.existed });
    }

    pub(crate) fn keep(mut self) {
        self.taken = None;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // The failure that led here is the one to report, and what stays is cleared away later.
        if self.taken.as_ref().is_none_or(|taken| taken.clear().is_ok()) {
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
                if let Ok((directory, existed)) = decode::<(Vec<u8>, bool)>(&bytes) {
                    self.clear(
                        &Taken { directory: host_path(&directory).to_owned(), existed },
                        touched + SLACK,
                    )?;
                }
                // Another process may have been first.
                let _ = fs::remove_file(&record);
            }
        }
        Ok(())
    }

    fn clear(&self, taken: &Taken, until: SystemTime) -> Result<()> {
        let directory = &taken.directory;
        let overlaps = |root: PathBuf| root.starts_with(directory);
        if !directory.exists()
            || self.sandboxes()?.iter().flat_map(|sandbox| sandbox.host_paths()).any(overlaps)
        {
            return Ok(());
        }
        let is_older = |entry: Result<ignore::DirEntry, _>| {
            let changed =
                |found: fs::Metadata| Duration::new(found.ctime().max(0) as u64, found.ctime_nsec() as u32);
            entry
                .and_then(|entry| entry.metadata())
                .is_ok_and(|found| SystemTime::UNIX_EPOCH + changed(found) <= until)
        };
        let is_untouched = ignore::WalkBuilder::new(directory).standard_filters(false).build().all(is_older);
        let fate = if is_untouched && taken.clear().is_ok() {
            "was cleared away"
        } else {
            "has changed since, and is yours to delete"
        };
        self.reporter
            .notice(&format!("{}, which an interrupted fork or import left, {fate}", directory.display()));
        Ok(())
    }
}
