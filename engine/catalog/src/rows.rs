//! [`Rows`], through which one sandbox's part of the catalog is read and written.

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::SandboxId;
use belay_base::names::SandboxName;
use belay_base::risk::Reach;
use rusqlite::types::FromSql;
use rusqlite::{Connection, ToSql};

use crate::sql;

/// One sandbox's rows, inside a transaction.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub(crate) db: &'a Connection,
    pub(crate) id: SandboxId,
    pub name: &'a SandboxName,
    /// How much the sandbox saves. A step that reaches further cannot be undone.
    pub(crate) saved_reach: Reach,
}

impl<'a> Rows<'a> {
    pub fn new(db: &'a Connection, id: SandboxId, name: &'a SandboxName, saved_reach: Reach) -> Self {
        Self { db, id, name, saved_reach }
    }

    /// Reads one column of the sandbox's own row.
    pub(crate) fn column<T: FromSql>(&self, name: &'static str) -> Result<T> {
        let query = format!("SELECT {name} FROM sandboxes WHERE id = ?");
        sql::first(self.db, &query, [self.id], |row| row.get(0))?.ok_or_else(removed)
    }

    pub(crate) fn set_column(&self, name: &'static str, value: impl ToSql) -> Result<()> {
        sql::change(self.db, &format!("UPDATE sandboxes SET {name} = ? WHERE id = ?"), (value, self.id))
    }
}

/// The error for a sandbox that another process has removed.
pub fn removed() -> Error {
    Error::new(ErrorKind::UnknownSandbox, "the sandbox was removed meanwhile")
        .with_hint("`belay sandbox ls` lists those there are")
}
