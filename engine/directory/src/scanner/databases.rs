//! Reads a consistent copy of an SQLite database and its side files, such as the WAL, even
//! while a program writes to them.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use belay_base::path::TreePath;
use belay_store::{at, sqlite_pages};
use belay_tree::handles;
use belay_tree::sqlite::{self, ReadLock};
use bstr::{BStr, BString};
use rustix::fs::{FileType, Stat, fstat};

use super::{Scanner, is_being_written};
use crate::found::{Found, Stamp, What};

/// How long to wait for a writer's lock. A program in exclusive locking mode never releases it.
const PATIENCE: Duration = Duration::from_secs(2);

/// A database that a scan has come across.
pub(super) struct Database<'a> {
    pub(super) parent: &'a OwnedFd,
    pub(super) directory: &'a TreePath,
    pub(super) name: &'a BStr,
    /// The files that the scan has already found in the directory. Unchanged files among them are not read again.
    pub(super) known: &'a [Found],
    pub(super) is_excluded: &'a dyn Fn(&BString) -> bool,
}

struct Part {
    name: BString,
    file: File,
    stat: Stat,
}

impl Part {
    fn open(parent: &OwnedFd, database: &BStr, suffix: &str) -> io::Result<Option<Self>> {
        let name = sqlite::part_name(database, suffix);
        if !handles::stat(parent, &name).is_ok_and(|stat| handles::kind(&stat) == FileType::RegularFile) {
            return Ok(None);
        }
        match handles::open_file(parent, &name) {
            Ok(file) => Ok(Some(Self { stat: fstat(&file)?, name, file })),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn is_unchanged(&self) -> io::Result<bool> {
        Ok(Stamp::of(&fstat(&self.file)?) == Stamp::of(&self.stat))
    }
}

/// The name of the database that the open file `name` is a part of, if any.
pub(super) fn database_name(parent: &OwnedFd, name: &BStr, file: &File) -> Option<BString> {
    let is_database = |name: &&BStr| {
        Part::open(parent, name, "")
            .is_ok_and(|part| part.is_some_and(|part| sqlite_pages::is_database(&part.file)))
    };
    if sqlite_pages::is_database(file) { Some(name) } else { sqlite::database_of(name).filter(is_database) }
        .map(BString::from)
}

impl Scanner<'_> {
    pub(super) fn read_database(&self, database: &Database) -> io::Result<Vec<Found>> {
        let deadline = Instant::now() + PATIENCE;
        let mut is_first_try = true;
        loop {
            self.reporter.check_cancelled()?;
            let is_last_try = Instant::now() > deadline;
            if let Some(found) = self.try_database(database, is_first_try, is_last_try)? {
                return Ok(found);
            }
            is_first_try = false;
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Tries once to read the database. `None` if a writer interfered, and the caller should try again.
    fn try_database(
        &self,
        &Database { parent, directory, name, known, is_excluded }: &Database,
        is_first_try: bool,
        is_last_try: bool,
    ) -> io::Result<Option<Vec<Found>>> {
        let open = |suffix| Part::open(parent, name, suffix);
        let Some(mut database) = open("")? else { return Ok(Some(Vec::new())) };
        let (index, wal) = (open(sqlite::WAL_INDEX)?, open(sqlite::WAL)?);
        // An idle database is read without a lock, so that a program which starts to write does not have to wait.
        let is_idle =
            is_first_try && ![&database].into_iter().chain(&wal).any(|part| is_being_written(&part.stat));
        let locked = database.file.try_clone()?;
        let lock =
            (!is_idle).then(|| ReadLock::try_take(&locked, index.as_ref().map(|part| &part.file))).flatten();
        database.stat = fstat(&database.file)?;
        if lock.is_none() && is_being_written(&database.stat) && !is_last_try {
            return Ok(None);
        }

        let wal_header = || open(sqlite::WAL).map(|wal| wal.and_then(|wal| sqlite_pages::header(&wal.file)));
        let first_header = wal_header()?;
        let mut parts = Vec::new();
        for suffix in sqlite::SUFFIXES {
            let Some(part) = open(suffix)? else { continue };
            if is_excluded(&part.name) {
                continue;
            }
            let read = match known.iter().find(|found| is_same_file(found, &part)) {
                Some(found) => Reading::Known(found.clone().into()),
                None if is_idle => Reading::Known(self.save_part(directory, &part, None)?.into()),
                // Writers wait for the lock, so only copy the file here. Hashing and compressing are much slower.
                None => Reading::Copied(self.copy(&part)?),
            };
            parts.push((part, read));
        }
        // The WAL is allowed to have grown, because SQLite ignores appended frames until they are complete.
        let held_still = database.is_unchanged()? && wal_header()? == first_header;
        drop(lock);
        if !held_still && !is_last_try {
            return Ok(None);
        }
        if !held_still {
            self.warn_of_mixed_copy(&directory.join(name));
        }
        let save = |(part, read)| match read {
            Reading::Known(found) => Ok(*found),
            Reading::Copied(copy) => self.save_part(directory, &part, Some(copy)),
        };
        parts.into_iter().map(save).collect::<io::Result<_>>().map(Some)
    }

    fn copy(&self, part: &Part) -> io::Result<File> {
        let mut copy = self.store.scratch_file()?;
        let mut source = (&part.file).take(part.stat.st_size as u64);
        io::copy(&mut source, &mut copy).map_err(at(self.store.directory()))?;
        Ok(copy)
    }

    fn save_part(&self, directory: &TreePath, part: &Part, copy: Option<File>) -> io::Result<Found> {
        let saved = self.save_content(copy.as_ref().unwrap_or(&part.file))?;
        let path = directory.join(&part.name);
        self.found_file(&path, (&part.file, &part.stat), saved, part.is_unchanged()?, copy)
    }
}

enum Reading {
    Known(Box<Found>),
    Copied(File),
}

fn is_same_file(found: &Found, part: &Part) -> bool {
    found.name == part.name
        && matches!(&found.what, What::File(file) if file.is_settled && file.stamp == Stamp::of(&part.stat))
}
