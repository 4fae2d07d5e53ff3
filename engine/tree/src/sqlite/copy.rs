//! A scratch copy of a saved database, which SQLite may open and change.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use belay_base::error::{Context, Result};
use belay_base::path::{TreePath, path_bytes};
use belay_store::at;
use belay_store::sqlite_pages::MAGIC;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags};

use super::{JOURNAL, SUFFIXES, WAL, part_name};
use crate::snapshot::{Body, Entry};
use crate::view::FolderView;

/// A database's entries in a snapshot, in the order of [`SUFFIXES`].
#[derive(Clone, Default)]
pub struct Parts(pub [Option<Entry>; 4]);

impl Parts {
    pub fn paths(database: &TreePath) -> [TreePath; 4] {
        let directory = database.parent().unwrap_or_default();
        SUFFIXES.map(|suffix| directory.join(part_name(database.name(), suffix)))
    }

    pub fn find(
        database: &TreePath,
        mut entry_at: impl FnMut(&TreePath) -> Result<Option<Entry>>,
    ) -> Result<Self> {
        let [database, journal, wal, index] = Self::paths(database).map(|path| entry_at(&path));
        Ok(Self([database?, journal?, wal?, index?]))
    }

    pub fn main(&self) -> Option<&Entry> {
        self.0[0].as_ref()
    }

    pub fn is_database(&self, view: &FolderView) -> Result<bool> {
        self.main().map_or(Ok(false), |main| is_saved_database(view, main))
    }

    /// Whether the journal or the WAL holds data, so that the main file alone is not the whole database.
    pub fn has_pending_writes(&self) -> bool {
        self.with_data().skip(1).any(|(_, entry)| entry.is_some())
    }

    /// Whether two versions have the same bytes. The WAL index is ignored, because SQLite rebuilds it.
    pub fn has_same_bytes(&self, other: &Self) -> bool {
        self.with_data().zip(other.with_data()).all(|((_, a), (_, b))| match (a, b) {
            (Some(a), Some(b)) => a.has_same_content(b),
            (a, b) => a.is_none() && b.is_none(),
        })
    }

    /// The main file, the journal and the WAL, each with its suffix. An empty side file counts as absent.
    fn with_data(&self) -> impl Iterator<Item = (&'static str, Option<&Entry>)> {
        let has_data = |entry: &&Entry| !matches!(entry.body, Body::File { size: 0, .. });
        let [main, journal, wal, _] = &self.0;
        [
            ("", main.as_ref()),
            (JOURNAL, journal.as_ref().filter(has_data)),
            (WAL, wal.as_ref().filter(has_data)),
        ]
        .into_iter()
    }
}

pub fn is_saved_database(view: &FolderView, entry: &Entry) -> Result<bool> {
    if !matches!(entry.body, Body::File { size: size @ 1.., .. } if size % 512 == 0) {
        return Ok(false);
    }
    Ok(view.chunks_of(&entry.body)?.next().transpose()?.is_some_and(|start| start.starts_with(MAGIC)))
}

pub struct Copy {
    path: PathBuf,
    _directory: belay_store::Scratch,
}

impl Copy {
    /// Copies a database and applies its WAL or journal to the copy. The inner error says why SQLite cannot read it.
    pub fn of(view: &FolderView, parts: &Parts) -> Result<rusqlite::Result<Self>> {
        let directory = view.store().scratch_directory()?;
        for (suffix, entry) in parts.with_data() {
            let Some(entry) = entry else { continue };
            let path = directory.path().join(format!("copy{suffix}"));
            let mut file = File::create(&path).map_err(at(&path))?;
            view.chunks_of(&entry.body)?.try_for_each(|chunk| file.write_all(&chunk?).map_err(at(&path)))?;
        }
        let copy = Self { path: directory.path().join("copy"), _directory: directory };
        let read =
            copy.open().and_then(|db| db.query_row("SELECT count(*) FROM sqlite_schema", [], |_| Ok(())));
        Ok(read.map(|()| copy))
    }

    pub(super) fn open(&self) -> rusqlite::Result<Connection> {
        let db = open(&self.path)?;
        db.pragma_update(None, "synchronous", false).map(|()| db)
    }

    /// Attaches this copy to `db` as `name`. The copy is read-only there, so a transaction takes no lock on it.
    pub(super) fn attach(&self, db: &Connection, name: &str) -> rusqlite::Result<()> {
        let path =
            percent_encoding::percent_encode(path_bytes(&self.path), percent_encoding::NON_ALPHANUMERIC);
        db.execute(&format!("ATTACH ? AS {name}"), [format!("file:{path}?immutable=1")]).map(drop)
    }

    /// Opens the copy's main file. The returned file stays readable after the copy is dropped.
    pub fn file(&self) -> Result<File> {
        File::open(&self.path).doing("read a merged database")
    }
}

/// Opens a database. Changes made through the connection fire no triggers and no foreign key actions.
pub(super) fn open(path: &Path) -> rusqlite::Result<Connection> {
    let flags =
        OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_URI | OpenFlags::SQLITE_OPEN_NOFOLLOW;
    let db = Connection::open_with_flags(path, flags)?;
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false)?;
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_FKEY, false)?;
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_TRUSTED_SCHEMA, false)?;
    Ok(db)
}
