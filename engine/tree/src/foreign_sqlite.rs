//! Opens the SQLite databases in a sandbox. They are untrusted, so only copies are opened, with size and time limits.

use std::fs::File;
use std::time::Instant;

use belay_base::error::Error;
use belay_base::path::{TreePath, path_bytes};
use belay_store::Store;
use bytesize::ByteSize;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode};

use crate::files::{FileKind, Files};

const MAX_BYTES: u64 = 512 << 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("it is larger than {}", ByteSize(MAX_BYTES))]
    TooLarge,
    #[error("it took too long")]
    TooSlow,
    #[error(transparent)]
    Sqlite(rusqlite::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Read(#[from] Error),
}

impl From<rusqlite::Error> for Failure {
    fn from(error: rusqlite::Error) -> Self {
        if error.sqlite_error_code() == Some(ErrorCode::OperationInterrupted) {
            Self::TooSlow
        } else {
            Self::Sqlite(error)
        }
    }
}

pub(crate) struct DatabaseCopy {
    pub connection: Connection,
    directory: belay_store::Scratch,
}

impl DatabaseCopy {
    pub(crate) fn new(store: &Store, deadline: Instant) -> Result<Self, Failure> {
        let connection = Connection::open_in_memory()?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DEFENSIVE, true)?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_TRUSTED_SCHEMA, false)?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false)?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        connection.pragma_update(None, "cell_size_check", true)?;
        let mut copy = Self { connection, directory: store.scratch_directory()? };
        copy.set_deadline(deadline).map(|()| copy)
    }

    /// Makes a query that runs past `deadline` fail with [`Failure::TooSlow`].
    pub(crate) fn set_deadline(&mut self, deadline: Instant) -> Result<(), Failure> {
        Ok(self.connection.progress_handler(10_000, Some(move || Instant::now() > deadline))?)
    }

    /// Attaches a copy of the database at `path` as `schema`, including the data that is still in its write-ahead log.
    /// A missing database is attached as an empty one.
    pub(crate) fn attach(&self, schema: &'static str, files: &Files, path: &TreePath) -> Result<(), Failure> {
        for suffix in ["", "-wal"] {
            let source = path.parent().unwrap_or_default().join([path.name(), suffix.as_bytes()].concat());
            match files.find(&source, true)?.filter(|node| node.kind == FileKind::File) {
                Some(node) if node.size > MAX_BYTES => return Err(Failure::TooLarge),
                Some(node) => {
                    let mut copy = File::create(self.directory.path().join(format!("{schema}{suffix}")))?;
                    std::io::copy(&mut files.open(&node)?, &mut copy)?;
                }
                None => {}
            }
        }
        let copy = self.directory.path().join(schema);
        self.connection.execute(&format!("ATTACH CAST(? AS TEXT) AS {schema}"), [path_bytes(&copy)])?;
        Ok(())
    }
}
