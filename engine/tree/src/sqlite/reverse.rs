//! Reverses the change between two versions of a database (`old` and `new`) in a third (`live`), in one transaction.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use belay_base::words::count;
use rusqlite::{Connection, ErrorCode, OptionalExtension};

use super::copy::{self, Copy};
use super::migration::LaterRows;
use super::rows::{ChangedRows, Counts, LIVE, NEW, OLD, copy_old_rows, have_same_rows};
use super::schema::{Kind, Schema, Table, quote};
use super::soundness::{Orphan, broken_objects, orphans};
use crate::units::Reversal;

/// How long to wait for a transaction of the application that uses the database.
const PATIENCE: Duration = Duration::from_secs(15);
/// The fields of the database header that applications set.
const PRAGMAS: [&str; 2] = ["user_version", "application_id"];

/// Which rows the reversed change can have added. Any other rows that appeared meanwhile were added by someone else.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Additions {
    #[default]
    Any,
    /// Only rows whose key the change updated. Such rows can appear only in a table that also lost a row.
    Rekeyed,
    None,
}

#[derive(Clone, Copy, Default)]
pub struct Rules {
    /// Also reverse the rows and tables that have changed again since.
    pub overwrite: bool,
    pub additions: Additions,
    /// True if the live database matched `new` a moment ago, or has been partly changed from `new` to `old`.
    pub is_exact: bool,
}

/// Whether two versions have the same schema and rows.
pub fn have_same_contents(old: &Copy, new: &Copy) -> rusqlite::Result<bool> {
    let db = attach(old.open()?, [old, new])?;
    let (before, after) = (Schema::read(&db, OLD)?, Schema::read(&db, NEW)?);
    let mut is_same = before.0 == after.0;
    for name in PRAGMAS {
        is_same = is_same && pragma(&db, OLD, name)? == pragma(&db, NEW, name)?;
    }
    for name in before.names(Kind::Table) {
        is_same = is_same && have_same_rows(&db, &Table::read(&db, OLD, name)?, [OLD, NEW])?;
    }
    Ok(is_same)
}

/// Reverses, in `live`, the change between `versions`, which are the old and the new version.
pub fn reverse(live: &Copy, versions: [&Copy; 2], rules: Rules) -> rusqlite::Result<Reversal> {
    let (pending, reversal) = Pending::begin(attach(live.open()?, versions)?, rules)?;
    if reversal.conflicts.is_empty() || rules.overwrite {
        pending.commit()?;
    }
    Ok(reversal)
}

/// A transaction that is rolled back unless it is committed.
pub struct Pending(Connection);

impl Pending {
    /// Starts a transaction that changes the database at `path` to match `to`. The database matched `from` a moment
    /// ago, and anything written since then is kept.
    ///
    /// `None` if those later writes conflict with the change, for example by touching the same rows.
    pub fn transfer(path: &Path, from: &Copy, to: &Copy) -> rusqlite::Result<Option<Self>> {
        let db = copy::open(path)?;
        db.busy_timeout(PATIENCE)?;
        db.pragma_update(None, "synchronous", "EXTRA")?;
        // On macOS a plain sync ends in the drive's cache.
        db.pragma_update(None, "fullfsync", true)?;
        let (pending, reversal) =
            Self::begin(attach(db, [to, from])?, Rules { is_exact: true, ..Rules::default() })?;
        Ok(reversal.conflicts.is_empty().then_some(pending))
    }

    pub fn commit(self) -> rusqlite::Result<()> {
        self.0.execute_batch("COMMIT")
    }

    fn begin(db: Connection, rules: Rules) -> rusqlite::Result<(Self, Reversal)> {
        let (old, new) = (Schema::read(&db, OLD)?, Schema::read(&db, NEW)?);
        // This reads all of both versions, so do it before taking the write lock that blocks the application.
        let rows = changed_rows(&db, &old, &new, rules)?;
        db.execute_batch("BEGIN IMMEDIATE")?;
        let live = Schema::read(&db, LIVE)?;
        let mut reverser = Reverser { db: &db, old, new, live, rules, done: Reversal::default() };
        reverser.run(rows)?;
        let reversal = reverser.done;
        Ok((Self(db), reversal))
    }
}

fn attach(db: Connection, [old, new]: [&Copy; 2]) -> rusqlite::Result<Connection> {
    old.attach(&db, OLD).and_then(|()| new.attach(&db, NEW)).map(|()| db)
}

fn pragma(db: &Connection, side: &str, name: &str) -> rusqlite::Result<i64> {
    db.query_row(&format!("PRAGMA {side}.{name}"), [], |row| row.get(0))
}

/// Finds the changed rows of each table that has the same schema in both versions.
fn changed_rows<'a>(
    db: &'a Connection,
    old: &Schema,
    new: &Schema,
    rules: Rules,
) -> rusqlite::Result<BTreeMap<String, ChangedRows<'a>>> {
    let has_triggers = old.names(Kind::Trigger).next().is_some();
    let mut all = BTreeMap::new();
    for (number, name) in old.names(Kind::Table).enumerate() {
        if old.sql(Kind::Table, name) == new.sql(Kind::Table, name) {
            let rows = ChangedRows::find(db, Table::read(db, OLD, name)?, number)?;
            let adds_none = match rules.additions {
                Additions::Any => false,
                Additions::Rekeyed => rows.counts()?.restored == 0,
                Additions::None => true,
            };
            if adds_none && !has_triggers && old.owner_of(name).is_none() {
                rows.keep_added()?;
            }
            all.extend((rows.counts()? != Counts::default()).then(|| (name.to_owned(), rows)));
        }
    }
    Ok(all)
}

struct Reverser<'a> {
    db: &'a Connection,
    old: Schema,
    new: Schema,
    /// The live schema as it was when the transaction began.
    live: Schema,
    rules: Rules,
    done: Reversal,
}

impl Reverser<'_> {
    fn run(&mut self, mut rows: BTreeMap<String, ChangedRows>) -> rusqlite::Result<()> {
        let were_orphans = orphans(self.db, LIVE)?;
        let were_broken = (self.old.0 != self.new.0).then(|| broken_objects(self.db)).transpose()?;
        let (sequences, wanted) = (self.sequences(LIVE)?, self.wanted_objects());
        self.drop_unwanted(&wanted)?;
        let rebuilt = self.virtual_tables(&mut rows)?;
        let tables = self.old.names(Kind::Table).chain(self.new.names(Kind::Table));
        for name in BTreeSet::from_iter(tables.map(str::to_owned)) {
            let [old, new] = [&self.old, &self.new].map(|schema| schema.sql(Kind::Table, &name));
            match rows.get(&name) {
                _ if old != new => self.table(&name)?,
                Some(rows) => self.rows(&name, rows)?,
                None => {}
            }
        }
        self.create_missing(&wanted)?;
        for name in rebuilt.iter().map(|name| quote(name)) {
            self.db.execute(&format!("INSERT INTO main.{name} ({name}) VALUES ('rebuild')"), [])?;
        }
        self.restore_sequences(&sequences)?;
        PRAGMAS.into_iter().try_for_each(|name| self.header_field(name))?;
        were_broken.map_or(Ok(()), |known| self.check_objects(&known))?;
        self.check_references(were_orphans)
    }

    /// Reports a conflict for each later view or trigger that needs a table or column which the reversal removed.
    /// `known` holds the objects that were already broken.
    fn check_objects(&mut self, known: &BTreeSet<(Kind, String)>) -> rusqlite::Result<()> {
        for (kind, name) in broken_objects(self.db)?.difference(known) {
            let word = if *kind == Kind::View { "view" } else { "trigger" };
            if self.old.sql(*kind, name).is_none()
                && self.conflict(format!("{word} {name} needs a table or a column that would go"))
            {
                self.db.execute(&format!("DROP {word} IF EXISTS main.{}", quote(name)), [])?;
                self.done.changes.push(format!("drops {name}"));
            }
        }
        Ok(())
    }

    /// Reports a conflict if the reversal breaks a foreign key. Overwriting deletes the rows with the broken
    /// references. `known` holds the references that were already broken.
    fn check_references(&mut self, mut known: Vec<Orphan>) -> rusqlite::Result<()> {
        let (now, at_first) = (orphans(self.db, LIVE)?, orphans(self.db, OLD)?);
        if now.len() <= known.len().max(at_first.len()) {
            return Ok(());
        }
        known.extend(at_first);
        let (db, known) = (self.db, BTreeSet::from_iter(known));
        let is_in = |side: &str, Orphan { table, rowid }: &Orphan| {
            let sql = format!("SELECT 1 FROM {side}.{} WHERE _rowid_ = ?", quote(table));
            db.prepare(&sql).and_then(|mut query| query.exists([rowid])).unwrap_or(false)
        };
        let is_restored = |orphan: &Orphan| is_in(OLD, orphan) && !is_in(NEW, orphan);
        let reason = match now.iter().filter(|own| !known.contains(own)).all(is_restored) {
            true => "rows that would come back refer to rows that were deleted since",
            false => "later rows refer to rows that would go",
        };
        if !self.conflict(reason.to_owned()) {
            return Ok(());
        }
        let mut removed: BTreeMap<(bool, String), usize> = BTreeMap::new();
        // Repeat, because other rows may refer to the rows that were just deleted.
        loop {
            let found =
                BTreeSet::from_iter(orphans(db, LIVE)?.into_iter().filter(|own| !known.contains(own)));
            let (rows, others): (Vec<_>, Vec<_>) = found.into_iter().partition(|own| own.rowid.is_some());
            if rows.is_empty() {
                let texts =
                    others.iter().map(|own| format!("rows of {} refer to rows that are gone", own.table));
                self.done.missed.extend(texts);
                break;
            }
            for orphan in rows {
                db.execute(
                    &format!("DELETE FROM main.{} WHERE _rowid_ = ?", quote(&orphan.table)),
                    [orphan.rowid],
                )?;
                *removed.entry((is_restored(&orphan), orphan.table)).or_default() += 1;
            }
        }
        for ((is_restored, table), rows) in removed {
            match is_restored {
                true => self
                    .done
                    .missed
                    .push(format!("{} of {table} would refer to a deleted row", count(rows, "row"))),
                false => self.done.changes.push(format!("removes {} in {table}", count(rows, "later row"))),
            }
        }
        Ok(())
    }

    /// Records a conflict. Returns true if the caller should overwrite the later change anyway.
    fn conflict(&mut self, what: String) -> bool {
        self.done.conflicts.push(what);
        self.rules.overwrite
    }

    fn rows(&mut self, name: &str, rows: &ChangedRows) -> rusqlite::Result<()> {
        if self.live.sql(Kind::Table, name) != self.new.sql(Kind::Table, name) {
            return self.replace_table_on_conflict(name, format!("the schema of {name} has changed since"));
        }
        let clashes = rows.count_conflicts(self.rules.is_exact)?;
        if clashes > 0 && !self.conflict(format!("{} of {name} changed again", count(clashes, "row"))) {
            return Ok(());
        }
        let Counts { restored, reverted, removed } = rows.counts()?;
        if !self.attempt(|| rows.take_back(false))?
            && self.conflict(format!("later rows of {name} have the same unique values"))
        {
            rows.take_back(true)?;
        }
        let parts = [("restores", restored), ("reverts", reverted), ("removes", removed)];
        let parts = parts.into_iter().filter(|(_, rows)| *rows > 0);
        let parts = Vec::from_iter(parts.map(|(verb, rows)| format!("{verb} {}", count(rows, "row"))));
        if !parts.is_empty() && self.old.owner_of(name).is_none() {
            self.done.changes.push(format!("{} in {name}", parts.join(", ")));
        }
        Ok(())
    }

    /// Reverses the change to a table that was created, dropped or altered.
    fn table(&mut self, name: &str) -> rusqlite::Result<()> {
        let db = self.db;
        let [old, new, live] = [&self.old, &self.new, &self.live].map(|schema| schema.sql(Kind::Table, name));
        let is_as = |side: &str, sql: Option<&str>| {
            Ok::<_, rusqlite::Error>(
                live == sql
                    && (sql.is_none() || have_same_rows(db, &Table::read(db, side, name)?, [LIVE, side])?),
            )
        };
        if is_as(OLD, old)? {
            return Ok(());
        }
        if is_as(NEW, new)? {
            return self.replace_table(name).map(|()| self.note_table(name));
        }
        if live != new {
            return self.replace_table_on_conflict(name, format!("the schema of {name} has changed again"));
        }
        let later = if old.is_some() { LaterRows::set_aside(db, name)? } else { None };
        if let Some(later) = later
            && later.fit_the_old_table()?
            && self.attempt(|| self.replace_table(name).and_then(|()| later.write_again()))?
        {
            self.note_table(name);
            return Ok(());
        }
        self.replace_table_on_conflict(
            name,
            format!("rows were written to {name} since, and do not fit its earlier schema"),
        )
    }

    /// Records `conflict` and, if overwriting is on, restores the old table. Rows written later are kept as far as they
    /// fit the old table.
    fn replace_table_on_conflict(&mut self, name: &str, conflict: String) -> rusqlite::Result<()> {
        if !self.conflict(conflict) {
            return Ok(());
        }
        let is_in_all =
            [&self.old, &self.new, &self.live].iter().all(|schema| schema.sql(Kind::Table, name).is_some());
        let is_kept = match if is_in_all { LaterRows::set_aside(self.db, name)? } else { None } {
            Some(later) => self.attempt(|| {
                later
                    .drop_clashes()
                    .and_then(|()| self.replace_table(name))
                    .and_then(|()| later.write_again())
            })?,
            None => false,
        };
        if !is_kept {
            self.replace_table(name)?;
        }
        self.note_table(name);
        if !is_kept && self.live.sql(Kind::Table, name).is_some() {
            self.done.changes.push(format!("removes all that was written to {name} since"));
        }
        Ok(())
    }

    fn note_table(&mut self, name: &str) {
        let verb = match [&self.old, &self.live].map(|schema| schema.sql(Kind::Table, name)) {
            [None, _] => "drops",
            [_, None] => "restores",
            _ => "changes the schema of",
        };
        self.done.changes.push(format!("{verb} table {name}"));
    }

    /// Replaces a live table with its old version, or drops it if there is none. The table's indexes and triggers are
    /// dropped with it, and `create_missing` creates them again.
    fn replace_table(&self, name: &str) -> rusqlite::Result<()> {
        self.db.execute(&format!("DROP TABLE IF EXISTS main.{}", quote(name)), [])?;
        let Some(sql) = self.old.sql(Kind::Table, name) else { return Ok(()) };
        self.db.execute(sql, [])?;
        copy_old_rows(self.db, &Table::read(self.db, OLD, name)?)
    }

    /// Makes sure that a virtual table's shadow tables are reversed together or not at all. Returns the search indexes
    /// that must be rebuilt instead.
    fn virtual_tables(&mut self, rows: &mut BTreeMap<String, ChangedRows>) -> rusqlite::Result<Vec<String>> {
        let mut rebuilt = Vec::new();
        let owners =
            BTreeSet::from_iter(rows.keys().filter_map(|name| self.old.owner_of(name)).map(str::to_owned));
        for owner in owners {
            let own = self.old.names(Kind::Table).filter(|name| self.old.owner_of(name) == Some(&owner));
            let own = Vec::from_iter(own.map(str::to_owned));
            let mut is_as = [true; 2];
            for name in &own {
                let table = Table::read(self.db, OLD, name)?;
                for (is_as, side) in is_as.iter_mut().zip([OLD, NEW]) {
                    *is_as = *is_as
                        && self.live.sql(Kind::Table, name) == self.old.sql(Kind::Table, name)
                        && have_same_rows(self.db, &table, [LIVE, side])?;
                }
            }
            self.done.changes.extend((!is_as[0]).then(|| format!("reverts rows in {owner}")));
            if is_as.contains(&true) {
                continue;
            }
            let rebuild = format!("INSERT INTO main.{0} ({0}) VALUES ('rebuild')", quote(&owner));
            self.db.execute_batch("SAVEPOINT trial")?;
            let can_rebuild = !self.rules.is_exact && self.db.execute(&rebuild, []).is_ok();
            self.db.execute_batch("ROLLBACK TO trial; RELEASE trial")?;
            rows.retain(|name, _| !own.contains(name) || (can_rebuild && name.ends_with("_content")));
            if can_rebuild {
                rebuilt.push(owner);
            } else if self.conflict(format!("{owner} has changed again")) {
                own.iter().try_for_each(|name| self.replace_table(name))?;
            }
        }
        Ok(rebuilt)
    }

    /// Returns the SQL of each object that should exist after the reversal, except ordinary tables.
    fn wanted_objects(&mut self) -> BTreeMap<(Kind, String), String> {
        let all = [&self.old, &self.new, &self.live].into_iter().flat_map(|schema| schema.0.keys());
        let mut wanted = BTreeMap::new();
        for (kind, name) in BTreeSet::from_iter(all.filter(|(kind, _)| *kind != Kind::Table).cloned()) {
            let [old, new, live] =
                [&self.old, &self.new, &self.live].map(|schema| schema.sql(kind, &name).map(str::to_owned));
            let goes_back = old != new
                && old != live
                && (live == new || self.conflict(format!("{name} has changed again")));
            if goes_back {
                self.done
                    .changes
                    .push(format!("{} {name}", if old.is_some() { "restores" } else { "drops" }));
            }
            wanted.extend(if goes_back { old } else { live }.map(|sql| ((kind, name), sql)));
        }
        wanted
    }

    fn drop_unwanted(&self, wanted: &BTreeMap<(Kind, String), String>) -> rusqlite::Result<()> {
        for (key @ (kind, name), object) in self.live.0.iter().rev() {
            let word = match kind {
                _ if wanted.get(key) == Some(&object.sql) => continue,
                Kind::Table => continue,
                Kind::VirtualTable => {
                    self.edit_schema(
                        "DELETE FROM main.sqlite_schema WHERE type = 'table' AND name = ?",
                        &[name],
                    )?;
                    continue;
                }
                Kind::Index => "INDEX",
                Kind::View => "VIEW",
                Kind::Trigger => "TRIGGER",
            };
            self.db.execute(&format!("DROP {word} IF EXISTS main.{}", quote(name)), [])?;
        }
        Ok(())
    }

    fn create_missing(&mut self, wanted: &BTreeMap<(Kind, String), String>) -> rusqlite::Result<()> {
        let present = Schema::read(self.db, LIVE)?;
        for ((kind, name), sql) in wanted.iter().filter(|(key, _)| !present.0.contains_key(key)) {
            if *kind == Kind::VirtualTable {
                self.edit_schema(
                    "INSERT INTO main.sqlite_schema VALUES ('table', ?1, ?1, 0, ?2)",
                    &[name, sql],
                )?;
            } else if !self.attempt(|| self.db.execute(sql, []).map(drop))? {
                self.conflict(format!("{name} does not fit the tables as they would be"));
                self.done.changes.retain(|change| *change != format!("restores {name}"));
                match self.old.sql(*kind, name) == Some(sql) {
                    true => {
                        self.done.missed.push(format!("{name} does not fit the rows that were written since"))
                    }
                    false => self.done.changes.push(format!("drops {name}")),
                }
            }
        }
        Ok(())
    }

    /// Adds or removes a virtual table by editing `sqlite_schema`, as `.dump` does. This works without the table's
    /// module, and its shadow tables are reversed like ordinary tables.
    fn edit_schema(&self, sql: &str, values: &[&String]) -> rusqlite::Result<()> {
        let version = pragma(self.db, LIVE, "schema_version")?;
        self.db.execute_batch("PRAGMA writable_schema = ON")?;
        self.db.execute(sql, rusqlite::params_from_iter(values))?;
        self.db.execute_batch(&format!(
            "PRAGMA main.schema_version = {}; PRAGMA writable_schema = RESET",
            version + 1
        ))
    }

    /// The highest id that each table with `AUTOINCREMENT` has given out.
    fn sequences(&self, side: &str) -> rusqlite::Result<BTreeMap<String, i64>> {
        let exists = format!("SELECT 1 FROM {side}.sqlite_schema WHERE name = 'sqlite_sequence'");
        if self.db.query_row(&exists, [], |_| Ok(())).optional()?.is_none() {
            return Ok(BTreeMap::new());
        }
        let mut query =
            self.db.prepare(&format!("SELECT name, CAST(seq AS INTEGER) FROM {side}.sqlite_sequence"))?;
        query.query_map([], |row| row.try_into())?.collect()
    }

    /// Reverses the `AUTOINCREMENT` counters. A counter is lowered only if it has not changed since, so that no id is
    /// given out twice.
    fn restore_sequences(&self, live: &BTreeMap<String, i64>) -> rusqlite::Result<()> {
        let (old, new, now) = (self.sequences(OLD)?, self.sequences(NEW)?, self.sequences(LIVE)?);
        let present = Schema::read(self.db, LIVE)?;
        for name in present.names(Kind::Table) {
            let [old, new, live, now] = [&old, &new, live, &now].map(|all| all.get(name));
            let wanted = if live == new && self.rules.additions == Additions::Any {
                old
            } else {
                old.max(live).max(now)
            };
            if wanted != now {
                self.db.execute("DELETE FROM main.sqlite_sequence WHERE name = ?", [name])?;
                let sql = "INSERT INTO main.sqlite_sequence SELECT ?1, ?2 WHERE ?2 IS NOT NULL";
                self.db.execute(sql, (name, wanted))?;
            }
        }
        Ok(())
    }

    fn header_field(&mut self, name: &str) -> rusqlite::Result<()> {
        let [old, new, live] =
            [pragma(self.db, OLD, name)?, pragma(self.db, NEW, name)?, pragma(self.db, LIVE, name)?];
        if old != new
            && old != live
            && (live == new || self.conflict(format!("its {name} has changed again")))
        {
            self.done.changes.push(format!("sets {name} to {old}"));
            self.db.execute_batch(&format!("PRAGMA main.{name} = {old}"))?;
        }
        Ok(())
    }

    /// Runs `change` in a savepoint. Rolls back and returns false if the data or the schema does not allow the change.
    fn attempt(&self, change: impl FnOnce() -> rusqlite::Result<()>) -> rusqlite::Result<bool> {
        self.db.execute_batch("SAVEPOINT attempt")?;
        let is_refusal = |error: &rusqlite::Error| {
            matches!(error, rusqlite::Error::SqlInputError { .. })
                || matches!(
                    error.sqlite_error_code(),
                    Some(ErrorCode::ConstraintViolation | ErrorCode::Unknown)
                )
        };
        match change() {
            Ok(()) => self.db.execute_batch("RELEASE attempt").map(|()| true),
            Err(error) if is_refusal(&error) => {
                self.db.execute_batch("ROLLBACK TO attempt; RELEASE attempt").map(|()| false)
            }
            Err(error) => Err(error),
        }
    }
}
