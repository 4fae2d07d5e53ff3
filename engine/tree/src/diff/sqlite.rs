//! The schema and rows that differ between two versions of an SQLite database.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use belay_base::path::TreePath;
use belay_store::sqlite_pages::MAGIC;
use rusqlite::Connection;
use rusqlite::types::ValueRef;

use super::{ContentDiff, Diff};
use crate::changes::{Change, FileChange};
use crate::foreign_sqlite::{DatabaseCopy, Failure};
use crate::sqlite::{Kind, Schema};

const SHOWN_ROWS: usize = 500;
const SHOWN_VALUE_BYTES: usize = 200;
const SIDES: [&str; 2] = ["before", "after"];

/// A changed table, index, view or trigger, with its old and new `CREATE` statements.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SchemaChange {
    pub name: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableDiff {
    pub name: String,
    /// The columns that either version has.
    pub columns: Vec<String>,
    pub added: u64,
    pub changed: u64,
    pub removed: u64,
    /// The added, changed and removed rows, up to `SHOWN_ROWS` of each kind.
    pub rows: Vec<RowChange>,
}

/// A row's old and new values, one for each column, written as in SQL. A value is the empty string if that version
/// lacks the column.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RowChange {
    pub old: Option<Vec<String>>,
    pub new: Option<Vec<String>>,
}

/// Adds the differences to `content`. Returns true if the schema and row changes are all there is to report.
///
/// `None` unless `file` is a database, or the write-ahead log of one that is not itself in the diff.
pub(super) fn compare(
    diff: &Diff,
    file: &FileChange,
    time_limit: Duration,
    content: &mut ContentDiff,
) -> Option<Result<bool, Failure>> {
    let database = |path: &TreePath| Some(path.parent()?.join(path.name().strip_suffix(b"-wal")?));
    let is_listed = |path: &TreePath| {
        diff.files.iter().any(|other| other.path == *path && other.change != Change::Metadata)
    };
    let paths = match database(&file.path).filter(|path| !is_listed(path)) {
        Some(path) => [path.clone(), path],
        None => [file.source().clone(), file.path.clone()],
    }
    .map(|path| diff.base.below(&path));
    let sides = [(&diff.old, &paths[0]), (&diff.new, &paths[1])];
    let starts = sides
        .map(|(files, path)| files.read_path(path, MAGIC.len() as u64).ok().flatten().unwrap_or_default());
    if starts.iter().all(Vec::is_empty) || starts.iter().any(|start| !start.is_empty() && start != MAGIC) {
        return None;
    }
    let mut run = || {
        let mut copy = DatabaseCopy::new(&diff.store, Instant::now() + time_limit)?;
        for (side, (files, path)) in SIDES.into_iter().zip(sides) {
            copy.attach(side, files, path)?;
        }
        compare_attached(&mut copy, time_limit, content)
    };
    Some(run())
}

fn compare_attached(
    copy: &mut DatabaseCopy,
    time_limit: Duration,
    content: &mut ContentDiff,
) -> Result<bool, Failure> {
    let schemas = [Schema::read(&copy.connection, SIDES[0])?, Schema::read(&copy.connection, SIDES[1])?];
    let objects =
        BTreeSet::from_iter(schemas.iter().flat_map(|own| own.0.keys()).map(|(kind, name)| (name, *kind)));
    let (deadline, known, mut indexes) =
        (Instant::now() + time_limit, content.details.len(), BTreeSet::new());
    for pragma in ["user_version", "application_id"] {
        let read = |side| {
            copy.connection.query_row(&format!("PRAGMA {side}.{pragma}"), [], |row| row.get::<_, i64>(0))
        };
        let (old, new) = (read(SIDES[0])?, read(SIDES[1])?);
        if old != new {
            content.note(pragma, format!("{old} → {new}"));
        }
    }
    for (name, kind) in objects {
        let [old, new] = schemas.each_ref().map(|own| own.sql(kind, name).map(str::to_owned));
        let exists = [old.is_some(), new.is_some()];
        let owner = schemas.iter().find_map(|own| own.owner_of(name)).filter(|_| kind == Kind::Table);
        if old != new && owner.is_none() {
            content.schema.push(SchemaChange { name: name.clone(), old, new });
        }
        // Querying a view or a virtual table would run the untrusted file's code. Their data is in real tables anyway.
        if kind != Kind::Table {
            continue;
        }
        // Each table gets some time, however much the ones before it took.
        copy.set_deadline(deadline.max(Instant::now() + time_limit / 10))?;
        match (compare_table(&copy.connection, name, exists), owner) {
            (Ok(table), _) if table.added + table.changed + table.removed == 0 => {}
            (Ok(table), None) => content.tables.push(table),
            (Ok(table), Some(owner)) if name.ends_with("_content") => {
                content.tables.push(as_full_text_table(&copy.connection, table, owner, exists))
            }
            (Ok(_), Some(owner)) => _ = indexes.insert(owner),
            (Err(error), _) => {
                content.note("table", format!("{name} is not compared: {}", Failure::from(error)))
            }
        }
    }
    indexes.retain(|owner| content.tables.iter().all(|table| table.name != *owner));
    indexes.into_iter().for_each(|owner| content.note("index", format!("{owner} has changed")));
    Ok(content.details.len() == known)
}

/// Gives the diff of `NAME_content` the name and column names of the full-text table `NAME`. A full-text table keeps
/// its rows in that content table, as a rowid and numbered columns.
fn as_full_text_table(db: &Connection, mut table: TableDiff, name: &str, exists: [bool; 2]) -> TableDiff {
    let columns = || -> rusqlite::Result<Vec<String>> {
        let mut query = db.prepare("SELECT name FROM pragma_table_info(?, ?)")?;
        query.query_map((name, SIDES[usize::from(exists[1])]), |row| row.get(0))?.collect()
    };
    // The columns keep their numbered names if the table needs a tokenizer that belay does not have.
    table.columns.iter_mut().skip(1).zip(columns().unwrap_or_default()).for_each(|(own, name)| *own = name);
    TableDiff { name: name.to_owned(), ..table }
}

fn compare_table(db: &Connection, name: &str, exists: [bool; 2]) -> rusqlite::Result<TableDiff> {
    let columns_of = |side: usize| -> rusqlite::Result<Vec<(String, bool)>> {
        let mut query = db.prepare("SELECT name, pk > 0 FROM pragma_table_info(?, ?) WHERE ?")?;
        query.query_map((name, SIDES[side], exists[side]), |row| row.try_into())?.collect()
    };
    let sides = [columns_of(0)?, columns_of(1)?];
    let has = |side: usize, column: &str| sides[side].iter().any(|(name, _)| name == column);
    let columns = sides[1]
        .iter()
        .chain(sides[0].iter().filter(|(column, _)| !has(1, column)))
        .map(|(column, _)| column.clone());
    let mut table = TableDiff { name: name.to_owned(), columns: columns.collect(), ..TableDiff::default() };

    let key = |side: usize| {
        sides[side].iter().filter(|(_, is_key)| *is_key).map(|(column, _)| quote(column)).collect::<Vec<_>>()
    };
    let key = match (key(0), key(1)) {
        _ if exists != [true; 2] => Vec::new(),
        (old, new) if old.is_empty() && new.is_empty() => vec!["_rowid_".to_owned()],
        (old, new) if old == new => new,
        // If the primary key changed, no old row can be matched with a new row.
        _ => Vec::new(),
    };
    let same_row = key
        .iter()
        .map(|column| format!("before.{column} IS after.{column}"))
        .collect::<Vec<_>>()
        .join(" AND ");
    let source = |side: usize| format!("{0}.{1} AS {0}", SIDES[side], quote(name));
    let values = |side: usize| {
        let value = |column: &String| {
            if has(side, column) { format!("{}.{}", SIDES[side], quote(column)) } else { "NULL".to_owned() }
        };
        table.columns.iter().map(value).collect::<Vec<_>>().join(", ")
    };
    let mut queries = Vec::new();
    for side in (0..2).filter(|&side| exists[side]) {
        let unmatched = if key.is_empty() {
            String::new()
        } else {
            format!("WHERE NOT EXISTS (SELECT 1 FROM {} WHERE {same_row})", source(1 - side))
        };
        queries.push((
            [side == 0, side == 1],
            format!("SELECT {} FROM {} {unmatched}", values(side), source(side)),
        ));
    }
    let shared =
        table.columns.iter().filter(|column| has(0, column) && has(1, column)).map(|column| quote(column));
    let differs: Vec<String> =
        shared.map(|column| format!("before.{column} IS NOT after.{column} COLLATE BINARY")).collect();
    if !key.is_empty() && !differs.is_empty() {
        let (columns, differs) = (format!("{}, {}", values(0), values(1)), differs.join(" OR "));
        queries.insert(
            0,
            (
                [true; 2],
                format!(
                    "SELECT {columns} FROM {} JOIN {} ON {same_row} WHERE {differs}",
                    source(0),
                    source(1)
                ),
            ),
        );
    }

    for (present, sql) in queries {
        let mut statement = db.prepare(&sql)?;
        let (mut rows, mut count) = (statement.query([])?, 0);
        while let Some(row) = rows.next()? {
            count += 1;
            if count <= SHOWN_ROWS {
                let read = |side: usize| {
                    let first = if side == 1 && present[0] { table.columns.len() } else { 0 };
                    let cell = |(index, column): (usize, &String)| {
                        if has(side, column) {
                            show(row.get_ref_unwrap(first + index))
                        } else {
                            String::new()
                        }
                    };
                    present[side].then(|| table.columns.iter().enumerate().map(cell).collect())
                };
                let change = RowChange { old: read(0), new: read(1) };
                table.rows.push(change);
            }
        }
        *match present {
            [true, true] => &mut table.changed,
            [true, false] => &mut table.removed,
            _ => &mut table.added,
        } = count as u64;
    }
    Ok(table)
}

fn quote(identifier: &str) -> String {
    format!("\"{}\"", identifier.replace('"', "\"\""))
}

fn show(value: ValueRef) -> String {
    match value {
        ValueRef::Null => "NULL".to_owned(),
        ValueRef::Integer(number) => number.to_string(),
        ValueRef::Real(number) => format!("{number:?}"),
        ValueRef::Text(text) if text.len() > SHOWN_VALUE_BYTES => {
            format!("'{}…'", String::from_utf8_lossy(&text[..SHOWN_VALUE_BYTES]))
        }
        ValueRef::Text(text) => format!("'{}'", belay_base::text::escaped(text)),
        ValueRef::Blob(bytes) if bytes.len() > 16 => {
            format!("x'{}…' ({} bytes)", hex::encode(&bytes[..16]), bytes.len())
        }
        ValueRef::Blob(bytes) => format!("x'{}'", hex::encode(bytes)),
    }
}
