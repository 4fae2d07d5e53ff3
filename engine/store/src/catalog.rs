//! Opens the catalog: the SQLite database that lists the packs, and has the caller's own tables too.

use std::path::Path;
use std::time::Duration;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::progress::Silent;
use jiff::Timestamp;
use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ValueRef};
use rusqlite::{Connection, OpenFlags, ToSql, TransactionBehavior};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::upgrade::{self, Step};
use crate::lock::{Access, Lock};

const PACKS: &str = "CREATE TABLE packs (id INTEGER PRIMARY KEY, bytes INTEGER NOT NULL)";

/// The caller's tables in the catalog.
pub struct Schema<'a> {
    /// The SQL that creates the tables in their current format.
    pub tables: &'a str,
    /// The upgrades from format 1 to the current format, one for each format.
    pub upgrades: &'a [Step],
}

impl Schema<'_> {
    pub const fn format(&self) -> usize {
        self.upgrades.len() + 1
    }
}

/// Opens the catalog, and creates or upgrades it if needed. No process can change the format while the returned lock is
/// held.
pub(super) fn open(store: &Path, schema: &Schema) -> Result<(Connection, Lock)> {
    let (path, known) = (store.join("catalog.db"), schema.format());
    let failed = |error: rusqlite::Error| Error::store(format_args!("{}: {error}", path.display()));
    let mut connection = belay_tracing::open_database(&path).map_err(failed)?;
    connection.busy_timeout(Duration::from_secs(30))?;
    if format(&connection).map_err(failed)? == 0 {
        // Switching to WAL fails at once, without waiting, if another process is doing the same.
        let _alone = Lock::take(&store.join("locks/schema"), Access::Exclusive, &Silent)?;
        if format(&connection)? == 0 {
            connection.pragma_update(None, "journal_mode", "WAL")?;
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            transaction.execute_batch(PACKS).and_then(|()| transaction.execute_batch(schema.tables))?;
            transaction.pragma_update(None, "user_version", known)?;
            transaction.commit()?;
        }
    }
    connection
        .execute_batch("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;")?;
    if format(&connection)? < known {
        upgrade::run(store, &mut connection, schema.upgrades)?;
    }
    let (lock, found) = (upgrade::hold_off(store)?, format(&connection)?);
    if found > known {
        let message =
            format!("the store at {} has format {found}, and this belay knows {known}", store.display());
        return Err(
            Error::new(ErrorKind::NewerStore, message).with_hint("upgrade belay; the store was not touched")
        );
    }
    Ok((connection, lock))
}

pub(super) fn format(connection: &Connection) -> rusqlite::Result<usize> {
    connection.pragma_query_value(None, "user_version", |row| row.get(0))
}

/// Opens the catalog read-only, without locking or writing anything. The latest commits may be missing.
pub fn peek(store: &Path) -> rusqlite::Result<Connection> {
    let path = store.join("catalog.db");
    let path = percent_encoding::percent_encode(
        belay_base::path::path_bytes(&path),
        percent_encoding::NON_ALPHANUMERIC,
    );
    Connection::open_with_flags(
        format!("file:{path}?immutable=1"),
        OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI,
    )
}

/// A column that holds JSON.
pub struct Json<T>(pub T);

impl<T: Serialize> ToSql for Json<T> {
    fn to_sql(&self, column: Assign) -> rusqlite::Result<()> {
        serde_json::to_string(&self.0)?.into_sql(column)
    }
}

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Self).map_err(FromSqlError::other)
    }
}

/// A column that holds microseconds since the Unix epoch.
pub struct Time(pub Timestamp);

impl Time {
    pub fn now() -> Self {
        Self(Timestamp::now())
    }
}

impl ToSql for Time {
    fn to_sql(&self, column: Assign) -> rusqlite::Result<()> {
        self.0.as_microsecond().into_sql(column)
    }
}

impl FromSql for Time {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        Timestamp::from_microsecond(value.as_i64()?).map(Self).map_err(FromSqlError::other)
    }
}
