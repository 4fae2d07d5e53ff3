//! Marker files for packs that are in transit: being added to the catalog, or removed from it.
//!
//! A pack that the catalog does not list is deleted only if it has a marker. A pack without a marker may hold good
//! data, and the catalog may be what is wrong.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belay_base::error::Result;
use belay_base::fault;
use belay_base::sys::files::sync;
use rusqlite::Connection;

use super::pack::{NewPack, PackId};
use super::{Store, at};

const MARKER: &str = "transit";

/// A pack's marker file, which stays locked while this value lives. Dropping the value without calling
/// [`end`](Self::end) leaves the marker for [`Store::sweep`].
pub(super) struct Transit {
    marker: PathBuf,
    _lock: File,
}

impl Transit {
    pub(super) fn begin(directory: &Path, id: PackId) -> io::Result<Self> {
        let marker = id.path(directory).with_extension(MARKER);
        loop {
            let lock = File::create(&marker)?;
            lock.lock()?;
            // A sweep may have deleted the marker before it was locked. If so, create it again.
            if lock.metadata()?.nlink() > 0 {
                return Ok(Self { marker, _lock: lock });
            }
        }
    }

    /// Deletes the marker. Call this once the catalog lists the pack, or the pack has been deleted.
    pub(super) fn end(&self) {
        // Ignore errors, because the next sweep tries again.
        let _ = fs::remove_file(&self.marker);
    }
}

impl Store {
    /// Replaces the `old` packs with the sealed pack `new` in the catalog, in one transaction with `record`. Then
    /// deletes the files of the `old` packs.
    pub(super) fn replace_packs<T>(
        &self,
        old: &[PackId],
        mut new: Option<NewPack>,
        record: impl FnOnce(&Connection) -> Result<T>,
    ) -> Result<T> {
        let directory = self.pack_directory();
        let leaving: io::Result<Vec<Transit>> =
            old.iter().map(|&id| Transit::begin(&directory, id)).collect();
        let leaving = leaving.map_err(at(&directory))?;
        if !leaving.is_empty() {
            File::open(&directory).and_then(|names| sync(&names)).map_err(at(&directory))?;
        }
        let (value, entering) = self.write(|db| {
            let value = record(db)?;
            old.iter().try_for_each(|id| db.execute("DELETE FROM packs WHERE id = ?", [id.0]).map(drop))?;
            new.iter().try_for_each(|pack| {
                db.execute("INSERT INTO packs VALUES (?, ?)", (pack.id.0, pack.bytes())).map(drop)
            })?;
            Ok((value, new.as_mut().and_then(NewPack::keep)))
        })?;
        entering.iter().for_each(Transit::end);
        for (id, transit) in old.iter().zip(leaving) {
            remove(&id.path(&directory))?;
            transit.end();
        }
        Ok(value)
    }

    /// Deletes the markers that killed processes have left, and each marked pack that the catalog does not list.
    pub(super) fn sweep(&self) -> Result<()> {
        let directory = self.pack_directory();
        for id in self.listed(MARKER)? {
            let marker = id.path(&directory).with_extension(MARKER);
            if let Ok(lock) = File::open(&marker)
                && lock.try_lock().is_ok()
                && lock.metadata().is_ok_and(|found| found.nlink() > 0)
            {
                if !self.named_packs()?.contains(&id) {
                    remove(&id.path(&directory))?;
                }
                Transit { marker, _lock: lock }.end();
            }
        }
        Ok(())
    }

    /// The packs that are not in the catalog and have no marker.
    pub(super) fn stray_packs(&self) -> Result<Vec<PackId>> {
        let (directory, mut found) = (self.pack_directory(), self.listed("pack")?);
        // Check the markers before the catalog, because a marker is removed only after its pack is listed or deleted.
        found.retain(|id| !id.path(&directory).with_extension(MARKER).exists());
        let named = self.named_packs()?;
        found.retain(|id| !named.contains(id) && id.path(&directory).exists());
        Ok(found)
    }

    fn listed(&self, extension: &str) -> Result<Vec<PackId>> {
        let directory = self.pack_directory();
        let id = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            i64::from_str_radix(name.strip_suffix(extension)?.strip_suffix('.')?, 16).ok().map(PackId)
        };
        Ok(fs::read_dir(&directory).map_err(at(&directory))?.flatten().filter_map(id).collect())
    }
}

pub(super) fn remove(path: &Path) -> Result<()> {
    match fault::point("pack.remove").and_then(|()| fs::remove_file(path)) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(at(path)(error)),
        _ => Ok(()),
    }
}
