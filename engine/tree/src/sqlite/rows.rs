//! Reverses the changes to one table's rows.
//!
//! The live database is `main`. The versions before and after the change are attached as `old` and `new`.

use rusqlite::Connection;

use super::schema::{Table, all, same_values};

pub(super) const LIVE: &str = "main";
pub(super) const OLD: &str = "old";
pub(super) const NEW: &str = "new";

/// How many deleted rows a reversal restores, updated rows it reverts, and added rows it removes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Counts {
    pub(super) restored: u64,
    pub(super) reverted: u64,
    pub(super) removed: u64,
}

/// The rows of a table that differ between `old` and `new`, held in a temporary table.
pub(super) struct ChangedRows<'a> {
    db: &'a Connection,
    table: Table,
    /// The temporary table's name. Its columns are the row's key as `k0`, `k1` and so on, and the flags `in_old` and
    /// `in_new`.
    keys: String,
}

impl<'a> ChangedRows<'a> {
    /// Finds the rows of `table` that changed. `number` makes the temporary table's name unique.
    pub(super) fn find(db: &'a Connection, table: Table, number: usize) -> rusqlite::Result<Self> {
        let (keys, name) = (format!("temp.changed_{number}"), &table.name);
        let key_of = |row: &str| {
            Vec::from_iter(
                table.key.iter().enumerate().map(|(index, key)| format!("{row}.{key} AS k{index}")),
            )
            .join(", ")
        };
        let (same_key, same) = (table.same_key("o", "n"), same_values(&table.columns, "o", "n"));
        db.execute(
            &format!(
                "CREATE TABLE {keys} AS
                 SELECT {}, 1 AS in_old, EXISTS (SELECT 1 FROM new.{name} n WHERE {same_key}) AS in_new FROM old.{name} o
                 WHERE NOT EXISTS (SELECT 1 FROM new.{name} n WHERE {same_key} AND {same})
                 UNION ALL
                 SELECT {}, 0, 1 FROM new.{name} n WHERE NOT EXISTS (SELECT 1 FROM old.{name} o WHERE {same_key})",
                key_of("o"),
                key_of("n"),
            ),
            [],
        )?;
        Ok(Self { db, table, keys })
    }

    pub(super) fn counts(&self) -> rusqlite::Result<Counts> {
        let sql = format!(
            "SELECT count(*) FILTER (WHERE NOT in_new), count(*) FILTER (WHERE in_old AND in_new),
                    count(*) FILTER (WHERE NOT in_old) FROM {}",
            self.keys
        );
        self.db.query_row(&sql, [], |row| {
            Ok(Counts { restored: row.get(0)?, reverted: row.get(1)?, removed: row.get(2)? })
        })
    }

    /// Excludes the added rows from the reversal, because someone else added them.
    pub(super) fn keep_added(&self) -> rusqlite::Result<()> {
        self.forget("NOT in_old")
    }

    /// Counts the changed rows whose live state matches neither `old` nor `new`. Also excludes from the reversal the
    /// rows that already match `old`.
    ///
    /// For a table whose only key is the rowid, `is_exact` promises that no rowid has been reused.
    pub(super) fn count_conflicts(&self, is_exact: bool) -> rusqlite::Result<u64> {
        let is_as = |side: &str| {
            let (name, same) = (&self.table.name, same_values(&self.table.columns, "l", "s"));
            format!(
                "iif(in_{side},
                     EXISTS (SELECT 1 FROM main.{name} l, {side}.{name} s WHERE {} AND {} AND {same}),
                     NOT EXISTS (SELECT 1 FROM main.{name} l WHERE {}))",
                self.is_row("l"),
                self.is_row("s"),
                self.is_row("l"),
            )
        };
        let is_loose = !is_exact && !self.table.has_primary_key();
        if is_loose {
            // `VACUUM` may have changed rowids, so an added row counts as gone only if no live row has its values.
            let (name, same) = (&self.table.name, same_values(&self.table.columns, "l", "s"));
            let moved = format!(
                "EXISTS (SELECT 1 FROM new.{name} s, main.{name} l WHERE {} AND {same})",
                self.is_row("s")
            );
            self.forget(&format!("{} AND (in_old OR NOT {moved})", is_as(OLD)))?;
        } else {
            self.forget(&is_as(OLD))?;
        }
        // A deleted row whose rowid has been reused is not a conflict, because it can be restored with a new rowid.
        let can_clash = if is_loose { "in_new" } else { "1" };
        let sql = format!("SELECT count(*) FROM {} AS c WHERE {can_clash} AND NOT {}", self.keys, is_as(NEW));
        self.db.query_row(&sql, [], |row| row.get(0))
    }

    /// Reverses the changed rows. With `overwrite`, a restored row replaces any row that shares a unique value with it.
    pub(super) fn take_back(&self, overwrite: bool) -> rusqlite::Result<()> {
        let (Table { name, key, .. }, keys) = (&self.table, &self.keys);
        let replaces = if self.table.has_primary_key() { "1" } else { "in_new" };
        let doomed =
            format!("FROM {keys} c CROSS JOIN main.{name} l ON {} WHERE {replaces}", self.is_row("l"));
        // A primary key may hold NULL, which `IN` does not find.
        let by = self.table.hidden_rowid.as_ref().map_or(&key[..], std::slice::from_ref);
        let (own, chosen) = (by.join(", "), prefixed("l", by));
        self.db
            .execute(&format!("DELETE FROM main.{name} WHERE ({own}) IN (SELECT {chosen} {doomed})"), [])?;
        let source = format!("{keys} c CROSS JOIN old.{name} s ON {}", self.is_row("s"));
        insert(self.db, &self.table, &self.table.columns, &source, overwrite)
    }

    fn forget(&self, condition: &str) -> rusqlite::Result<()> {
        self.db.execute(&format!("DELETE FROM {} AS c WHERE {condition}", self.keys), []).map(drop)
    }

    /// SQL that is true if `row` has the key of the changed row `c`.
    fn is_row(&self, row: &str) -> String {
        all(self.table.key.iter().enumerate().map(|(index, key)| format!("{row}.{key} IS c.k{index}")))
    }
}

/// Whether a table has the same rows in two attached databases. Its schema must be the same in both.
pub(super) fn have_same_rows(db: &Connection, table: &Table, [a, b]: [&str; 2]) -> rusqlite::Result<bool> {
    let (name, same_key, same) =
        (&table.name, table.same_key("a", "b"), same_values(&table.columns, "a", "b"));
    let sql = format!(
        "SELECT (SELECT count(*) FROM {a}.{name}) = (SELECT count(*) FROM {b}.{name}) AND NOT EXISTS
         (SELECT 1 FROM {a}.{name} a WHERE NOT EXISTS (SELECT 1 FROM {b}.{name} b WHERE {same_key} AND {same}))"
    );
    db.query_row(&sql, [], |row| row.get(0))
}

/// Replaces the live table's rows with its rows in the `old` database.
pub(super) fn copy_old_rows(db: &Connection, table: &Table) -> rusqlite::Result<()> {
    db.execute(&format!("DELETE FROM main.{}", table.name), [])?;
    insert(db, table, &table.columns, &format!("old.{} s", table.name), false)
}

/// Inserts `columns` from the SQL `source`, which must give its rows the alias `s`. A row keeps its rowid if that rowid
/// is free.
pub(super) fn insert(
    db: &Connection,
    table: &Table,
    columns: &[String],
    source: &str,
    overwrite: bool,
) -> rusqlite::Result<()> {
    // An explicit `OR` clause overrides the table's own `ON CONFLICT` clauses.
    let (verb, name) = (if overwrite { "INSERT OR REPLACE" } else { "INSERT OR ABORT" }, &table.name);
    let (own, values) = (columns.join(", "), prefixed("s", columns));
    let sql = match &table.hidden_rowid {
        Some(rowid) => format!(
            "{verb} INTO main.{name} ({rowid}, {own})
             SELECT (SELECT s.{rowid} WHERE NOT EXISTS (SELECT 1 FROM main.{name} l WHERE l.{rowid} = s.{rowid})) AS free,
                    {values} FROM {source} ORDER BY free NULLS LAST"
        ),
        None => format!("{verb} INTO main.{name} ({own}) SELECT {values} FROM {source}"),
    };
    db.execute(&sql, []).map(drop)
}

pub(super) fn prefixed(row: &str, columns: &[String]) -> String {
    Vec::from_iter(columns.iter().map(|column| format!("{row}.{column}"))).join(", ")
}
