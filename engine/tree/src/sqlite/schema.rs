//! A database's schema, read from `sqlite_schema` and the pragmas.

use std::collections::BTreeMap;

use rusqlite::Connection;

/// The name suffixes of shadow tables, where the virtual tables of SQLite and common extensions keep their data.
const SHADOW_ENDINGS: [&str; 14] = [
    "data", "idx", "content", "docsize", "config", "segments", "segdir", "stat", "node", "parent", "rowid",
    "info", "chunks", "rowids",
];

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Object {
    pub kind: Kind,
    pub sql: String,
    /// The table that an index or a trigger belongs to.
    pub(super) table: String,
}

/// The kinds of schema object, in the order in which they must be created.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Table,
    VirtualTable,
    Index,
    View,
    Trigger,
}

/// A database's objects, keyed by kind and name because a trigger may have the same name as a table. SQLite's internal
/// objects are omitted.
pub(crate) struct Schema(pub BTreeMap<(Kind, String), Object>);

impl Schema {
    pub(crate) fn read(db: &Connection, side: &str) -> rusqlite::Result<Self> {
        let mut query = db.prepare(&format!(
            "SELECT name, type, rootpage, sql, tbl_name FROM {side}.sqlite_schema
             WHERE sql IS NOT NULL AND name NOT LIKE 'sqlite\\_%' ESCAPE '\\'"
        ))?;
        let read = |row: &rusqlite::Row| {
            let kind = match (row.get_ref(1)?.as_str()?, row.get::<_, Option<i64>>(2)?) {
                ("table", Some(1..)) => Kind::Table,
                ("table", _) => Kind::VirtualTable,
                ("index", _) => Kind::Index,
                ("view", _) => Kind::View,
                _ => Kind::Trigger,
            };
            Ok(((kind, row.get(0)?), Object { kind, sql: row.get(3)?, table: row.get(4)? }))
        };
        query.query_map([], read)?.collect::<Result<_, _>>().map(Self)
    }

    pub(crate) fn sql(&self, kind: Kind, name: &str) -> Option<&str> {
        self.0.get(&(kind, name.to_owned())).map(|object| &*object.sql)
    }

    pub(super) fn names(&self, kind: Kind) -> impl Iterator<Item = &str> {
        self.0.keys().filter(move |(own, _)| *own == kind).map(|(_, name)| &**name)
    }

    /// The virtual table whose data `table` holds.
    pub(crate) fn owner_of(&self, table: &str) -> Option<&str> {
        self.names(Kind::VirtualTable).find(|owner| {
            let ending = table.strip_prefix(owner).and_then(|rest| rest.strip_prefix('_'));
            ending
                .is_some_and(|ending| SHADOW_ENDINGS.contains(&ending) || ending.starts_with("vector_chunks"))
        })
    }
}

/// A table's stored columns, and the key that identifies a row.
#[derive(Clone)]
pub(super) struct Table {
    /// The table's name, quoted for SQL. The column names are quoted too.
    pub(super) name: String,
    pub(super) columns: Vec<String>,
    /// The SQL for each column's default value.
    pub(super) defaults: Vec<String>,
    /// The primary key, or else the rowid.
    pub(super) key: Vec<String>,
    /// The name to use for the rowid, if rows have a rowid that is not one of the columns.
    pub(super) hidden_rowid: Option<String>,
}

impl Table {
    pub(super) fn read(db: &Connection, side: &str, name: &str) -> rusqlite::Result<Self> {
        let mut query = db.prepare(
            "SELECT name, coalesce(dflt_value, 'NULL'), pk > 0 FROM pragma_table_xinfo(?, ?) WHERE hidden = 0",
        )?;
        let all: Vec<(String, String, bool)> =
            query.query_map((name, side), |row| row.try_into())?.collect::<Result<_, _>>()?;
        let columns = Vec::from_iter(all.iter().map(|(column, ..)| quote(column)));
        let mut key =
            Vec::from_iter(all.iter().filter(|(.., is_key)| *is_key).map(|(column, ..)| quote(column)));
        // An INTEGER PRIMARY KEY is the rowid, and has no index of its own.
        let has_key_index =
            db.prepare("SELECT 1 FROM pragma_index_list(?, ?) WHERE origin = 'pk'")?.exists((name, side))?;
        let is_free = |alias: &&str| !all.iter().any(|(column, ..)| column.eq_ignore_ascii_case(alias));
        let alias = ["_rowid_", "rowid", "oid"].into_iter().find(is_free).unwrap_or("_rowid_");
        let has_rowid = db.prepare(&format!("SELECT {alias} FROM {side}.{}", quote(name))).is_ok();
        let hidden_rowid = (has_rowid && (key.is_empty() || has_key_index)).then(|| alias.to_owned());
        if key.is_empty() {
            key.extend(hidden_rowid.clone());
        }
        let defaults = all.into_iter().map(|(_, default, _)| default).collect();
        Ok(Self { name: quote(name), columns, defaults, key, hidden_rowid })
    }

    pub(super) fn has_primary_key(&self) -> bool {
        self.key.first() != self.hidden_rowid.as_ref()
    }

    /// SQL that is true if the rows `a` and `b` have the same key.
    pub(super) fn same_key(&self, a: &str, b: &str) -> String {
        all(self.key.iter().map(|column| format!("{a}.{column} IS {b}.{column}")))
    }
}

/// SQL that is true if the rows `a` and `b` have exactly the same values in `columns`.
pub(super) fn same_values(columns: &[String], a: &str, b: &str) -> String {
    all(columns.iter().map(|column| {
        format!(
            "({a}.{column} IS {b}.{column} COLLATE BINARY AND typeof({a}.{column}) = typeof({b}.{column}))"
        )
    }))
}

/// Joins `conditions` with `AND`. They are put in groups, because SQLite limits the depth of an expression.
pub(super) fn all(conditions: impl Iterator<Item = String>) -> String {
    let conditions = Vec::from_iter(conditions);
    let groups = Vec::from_iter(conditions.chunks(40).map(|group| format!("({})", group.join(" AND "))));
    if groups.is_empty() { "1".to_owned() } else { format!("({})", groups.join(" AND ")) }
}

pub(crate) fn quote(identifier: &str) -> String {
    format!("\"{}\"", identifier.replace('"', "\"\""))
}
