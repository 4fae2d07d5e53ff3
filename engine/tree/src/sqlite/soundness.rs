//! Finds broken foreign keys, views and triggers. SQLite lets a change break these without an error.

use std::collections::BTreeSet;

use rusqlite::Connection;
use rusqlite::config::DbConfig;

use super::rows::LIVE;
use super::schema::{Kind, Schema, Table, quote};

/// A row whose foreign key refers to a missing row.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Orphan {
    pub(super) table: String,
    /// `None` in a table without rowids.
    pub(super) rowid: Option<i64>,
}

/// Returns one entry for each broken reference. A table whose foreign key definition is invalid gives no entries.
pub(super) fn orphans(db: &Connection, side: &str) -> rusqlite::Result<Vec<Orphan>> {
    let of_table = |table: &str| {
        let mut query = db.prepare("SELECT rowid FROM pragma_foreign_key_check(?, ?)")?;
        let rows = query
            .query_map((table, side), |row| Ok(Orphan { table: table.to_owned(), rowid: row.get(0)? }))?;
        rows.collect::<rusqlite::Result<Vec<_>>>()
    };
    Ok(Schema::read(db, side)?
        .names(Kind::Table)
        .flat_map(|table| of_table(table).unwrap_or_default())
        .collect())
}

/// Finds the views and triggers of the live database that name a missing table or column.
pub(super) fn broken_objects(db: &Connection) -> rusqlite::Result<BTreeSet<(Kind, String)>> {
    let schema = Schema::read(db, LIVE)?;
    let is_broken = |sql: String| {
        let problem = db.prepare(&sql).err().map(|error| error.to_string()).unwrap_or_default();
        ["no such table", "no such column", "has no column"].iter().any(|words| problem.contains(words))
    };
    let mut broken = BTreeSet::new();
    // SQLite compiles a table's triggers with each statement that would fire them. The statements are never run here.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, true)?;
    for (key @ (kind, name), object) in &schema.0 {
        let table = format!("main.{}", quote(&object.table));
        let statements = match kind {
            Kind::View => vec![format!("SELECT * FROM main.{}", quote(name))],
            Kind::Trigger => {
                let columns = Table::read(db, LIVE, &object.table).map(|own| own.columns).unwrap_or_default();
                let columns = columns.join(", ");
                vec![
                    format!("INSERT INTO {table} DEFAULT VALUES"),
                    format!("UPDATE {table} SET ({columns}) = ({columns})"),
                    format!("DELETE FROM {table}"),
                ]
            }
            _ => continue,
        };
        broken.extend(statements.into_iter().any(is_broken).then(|| key.clone()));
    }
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false)?;
    Ok(broken)
}
