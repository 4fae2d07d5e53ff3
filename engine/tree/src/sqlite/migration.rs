//! Reverses a change to a table's columns, and keeps the rows that were written since.

use rusqlite::Connection;

use super::rows::{self, LIVE, NEW, OLD, prefixed};
use super::schema::{Table, all, same_values};

/// The writes to the live table since the change. Temporary tables hold them while the live table is rebuilt.
pub(super) struct LaterRows<'a> {
    db: &'a Connection,
    old: Table,
    new: Table,
    /// The columns that the table has both before and after the change.
    shared: Vec<String>,
}

impl<'a> LaterRows<'a> {
    /// Copies the later writes to temporary tables. `None` if the table's versions have different keys, or have no
    /// column in common.
    pub(super) fn set_aside(db: &'a Connection, name: &str) -> rusqlite::Result<Option<Self>> {
        let (old, mut new, live) =
            (Table::read(db, OLD, name)?, Table::read(db, NEW, name)?, Table::read(db, LIVE, name)?);
        if [&new, &live].iter().any(|other| old.key != other.key || old.hidden_rowid != other.hidden_rowid) {
            return Ok(None);
        }
        (new.columns, new.defaults) = new
            .columns
            .into_iter()
            .zip(new.defaults)
            .filter(|(column, _)| live.columns.contains(column))
            .unzip();
        if !new.columns.iter().any(|column| old.columns.contains(column)) {
            return Ok(None);
        }
        let shared =
            Vec::from_iter(new.columns.iter().filter(|column| old.columns.contains(column)).cloned());
        let (name, rowid) =
            (&new.name, new.hidden_rowid.iter().map(|rowid| format!("s.{rowid} AS {rowid}, ")));
        let columns = format!("{}{}", rowid.collect::<String>(), prefixed("s", &new.columns));
        let (same_key, same) = (new.same_key("s", "t"), same_values(&new.columns, "s", "t"));
        db.execute_batch(&format!(
            "DROP TABLE IF EXISTS temp.written; DROP TABLE IF EXISTS temp.replaced;
             CREATE TABLE temp.written AS SELECT {columns} FROM main.{name} s
             WHERE NOT EXISTS (SELECT 1 FROM new.{name} t WHERE {same_key} AND {same});
             CREATE TABLE temp.replaced AS SELECT {columns} FROM new.{name} s
             WHERE NOT EXISTS (SELECT 1 FROM main.{name} t WHERE {same_key} AND {same});"
        ))?;
        Ok(Some(Self { db, old, new, shared }))
    }

    /// Discards the later writes to rows that the reversed change also modified.
    pub(super) fn drop_clashes(&self) -> rusqlite::Result<()> {
        let (name, same_key, key) = (&self.new.name, self.new.same_key("s", "t"), self.new.key.join(", "));
        let is_touched = format!(
            "NOT EXISTS (SELECT 1 FROM old.{name} t WHERE {same_key} AND {})",
            same_values(&self.shared, "s", "t")
        );
        self.db.execute_batch(&format!(
            "DELETE FROM temp.written WHERE ({key}) IN (SELECT {key} FROM temp.replaced s WHERE {is_touched});
             DELETE FROM temp.replaced AS s WHERE {is_touched};"
        ))
    }

    /// Whether the later writes fit the old table. False if a later value has no column there, or if the reversed
    /// change modified the same rows.
    pub(super) fn fit_the_old_table(&self) -> rusqlite::Result<bool> {
        let (name, same_key) = (&self.new.name, self.new.same_key("s", "t"));
        let added = || {
            self.new
                .columns
                .iter()
                .zip(&self.new.defaults)
                .filter(|(column, _)| !self.shared.contains(column))
        };
        let is_default = all(added().map(|(column, default)| format!("s.{column} IS ({default})")));
        let is_as_added = all(added().map(|(column, _)| format!("s.{column} IS t.{column}")));
        let sql = format!(
            "SELECT NOT EXISTS (SELECT 1 FROM temp.written s WHERE NOT {is_default}
                                AND NOT EXISTS (SELECT 1 FROM new.{name} t WHERE {same_key} AND {is_as_added}))
                AND NOT EXISTS (SELECT 1 FROM temp.replaced s
                                WHERE NOT EXISTS (SELECT 1 FROM old.{name} t WHERE {same_key} AND {}))",
            same_values(&self.shared, "s", "t")
        );
        self.db.query_row(&sql, [], |row| row.get(0))
    }

    /// Applies the later writes again. The live table must already have been restored to its version in `old`.
    pub(super) fn write_again(&self) -> rusqlite::Result<()> {
        let (name, key) = (&self.old.name, self.old.key.join(", "));
        let (shared, values) = (self.shared.join(", "), prefixed("s", &self.shared));
        let is_updated = format!("({key}) IN (SELECT {key} FROM temp.replaced)");
        self.db.execute_batch(&format!(
            "DELETE FROM main.{name} WHERE {is_updated} AND ({key}) NOT IN (SELECT {key} FROM temp.written);
             UPDATE OR ABORT main.{name} AS t SET ({shared}) = ({values})
             FROM (SELECT * FROM temp.written WHERE {is_updated}) AS s WHERE {};
             DELETE FROM temp.written WHERE {is_updated};",
            self.old.same_key("t", "s"),
        ))?;
        // Without a primary key, a row may get a different rowid. With a primary key, a duplicate key fails the insert.
        rows::insert(self.db, &self.old, &self.shared, "temp.written s", false)
    }
}
