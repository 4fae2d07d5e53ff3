//! Reads a sandbox's catalog rows for an export, and inserts them for an import.

use std::collections::HashMap;

use belay_base::error::{Error, Result};
use belay_base::ids::{CheckpointNumber, SandboxId};
use belay_store::Json;
use rusqlite::types::{Value, ValueRef};
use rusqlite::{Connection, params_from_iter};
use serde::{Deserialize, Serialize};

use crate::retention::Retention;
use crate::rows::Rows;
use crate::{format_2, outputs, sql};

/// One row of a table. Its cells are in the order of the table's columns in [`TABLES`].
#[derive(Serialize, Deserialize)]
pub struct Row {
    table: String,
    cells: Vec<Cell>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Cell {
    Null,
    Number(i64),
    Text(String),
}

#[derive(Clone, Copy)]
enum Column {
    Text,
    /// A step's output, which is compressed in the catalog and plain text in an archive.
    Packed,
    Count,
    Signed,
    /// The row's id. The importing store assigns a new one.
    Id,
    /// The id of a row in the named table.
    IdIn(&'static str),
}
use Column::{Count, Id, IdIn, Packed, Signed, Text};

struct Table {
    name: &'static str,
    columns: &'static [(&'static str, Column)],
    /// The SQL that selects the rows of sandbox `?1`, and orders them.
    rows: &'static str,
    /// The columns that an archive lacks, and the values that an import gives them.
    given: (&'static str, &'static str),
}

const OWN: (&str, &str) = (", sandbox", ", ?");
/// The tables in an archive. Each table comes after the tables that it refers to.
///
/// An imported session gets a key that no agent sends, and an imported command has no waiting process. Paths
/// outside the sandbox are never archived, since an undo would write to them.
#[rustfmt::skip]
const TABLES: [Table; 12] = [
    Table { name: CHECKPOINTS, rows: "sandbox = ?1 ORDER BY number", given: OWN, columns: &[
        ("number", Count), ("state", Text), ("parent", Count), ("label", Text), ("cause", Text), ("actor", Text),
        ("created_at", Count), ("duration_ms", Count), ("pause_ms", Count), ("stored_bytes", Count), ("trace_id", Text),
        ("span_id", Text), ("warnings", Text), ("is_forced", Count), ("joined", Count), ("host_edits", Text),
    ] },
    Table { name: "sessions", rows: "sandbox = ?1 ORDER BY id", given: (", key, bound_at, sandbox", ", 'imported-' || (SELECT count(*) + 1 FROM sessions WHERE sandbox = :own), 0, :own"), columns: &[
        ("id", Id), ("actor", Text), ("is_inside", Count), ("run", Count),
    ] },
    Table { name: "runs", rows: "sandbox = ?1 ORDER BY number", given: (", transcript, sandbox", ", NULL, ?"), columns: &[
        ("number", Count), ("session", IdIn("sessions")), ("actor", Text), ("prompt", Text), ("started_at", Count),
        ("ended_at", Count), ("last_message", Text), ("trace_id", Text), ("span_id", Text), ("outer_trace_id", Text),
        ("review", Text), ("decision", Text), ("decided_at", Count), ("decided_by", Text), ("decision_note", Text),
        ("missing_steps", Count),
    ] },
    Table { name: "commands", rows: "sandbox = ?1 ORDER BY id", given: (", waiter_pid, processes, outside, sandbox", ", 0, '[]', NULL, ?"), columns: &[
        ("id", Id), ("actor", Text), ("line", Text), ("started_at", Count), ("ended_at", Count), ("exit_code", Signed),
        ("before", Count), ("is_saved", Count), ("after", Count), ("trace_id", Text), ("span_id", Text), ("risk", Text),
        ("session", IdIn("sessions")), ("run", Count), ("step", Count), ("state", Text), ("footprint", Text),
    ] },
    Table { name: "calls", rows: "command IN (SELECT id FROM commands WHERE sandbox = ?1)", given: ("", ""), columns: &[
        ("command", IdIn("commands")), ("session", IdIn("sessions")), ("key", Text), ("output", Text),
    ] },
    Table { name: "outputs", rows: "command IN (SELECT id FROM commands WHERE sandbox = ?1)", given: ("", ""), columns: &[
        ("command", IdIn("commands")), ("packed", Packed),
    ] },
    Table { name: "moves", rows: "sandbox = ?1 ORDER BY id", given: (", outside, sandbox", ", NULL, ?"), columns: &[
        ("time", Count), ("actor", Text), ("saved", Count), ("target", Count), ("note", Text), ("can_redo", Count),
        ("trace_id", Text), ("steps", Text), ("rejected", Count), ("is_redo", Count), ("planned", Count),
        ("kept", Text),
    ] },
    Table { name: "comments", rows: "sandbox = ?1 ORDER BY id", given: OWN, columns: &[
        ("id", Id), ("number", Count), ("path", Text), ("text", Text), ("actor", Text), ("created_at", Count), ("anchor", Text),
        ("session", IdIn("sessions")), ("run", Count),
    ] },
    Table { name: "deliveries", rows: "comment IN (SELECT id FROM comments WHERE sandbox = ?1)", given: ("", ""), columns: &[
        ("comment", IdIn("comments")), ("session", IdIn("sessions")), ("time", Count),
    ] },
    Table { name: VIEWED, rows: "sandbox = ?1", given: OWN, columns: &[("path", Text), ("content", Text), ("checkpoint", Count)] },
    Table { name: "contacts", rows: "sandbox = ?1", given: OWN, columns: &[
        ("before", Count), ("host", Text), ("port", Count), ("refusal", Text), ("count", Count), ("last_at", Count),
    ] },
    Table { name: "log", rows: "sandbox = ?1 ORDER BY seq", given: OWN, columns: &[("seq", Count), ("body", Text), ("hash", Text)] },
];
const CHECKPOINTS: &str = "checkpoints";
const VIEWED: &str = "viewed";
/// The limit for a count. Many counts can be added without overflow, and any real time in microseconds fits.
const MAX_COUNT: i64 = 1 << 53;

impl Table {
    fn columns_in(&self, version: Version) -> Vec<(&'static str, Column)> {
        let of_format_1 = |&(name, column): &(&'static str, Column)| match (self.name, name) {
            (_, "host_edits" | "step" | "footprint" | "is_redo" | "planned" | "kept")
            | ("commands", "state") => None,
            (_, "steps") => Some((name, IdIn("commands"))),
            _ => Some((name, column)),
        };
        match version {
            Version::One => self.columns.iter().filter_map(of_format_1).collect(),
            Version::Two => self.columns.to_vec(),
        }
    }
}

impl Row {
    /// Whether this row records what a reviewer has viewed. Each store has its own marks for a mirror.
    pub fn is_viewed_mark(&self) -> bool {
        self.table == VIEWED
    }

    /// If this row is a checkpoint, returns its number and its state as JSON.
    pub fn state(&mut self) -> Option<(CheckpointNumber, &mut String)> {
        match &mut self.cells[..] {
            [Cell::Number(number), Cell::Text(state), ..] if self.table == CHECKPOINTS => {
                Some((CheckpointNumber(*number as u64), state))
            }
            _ => None,
        }
    }
}

/// Adds untrusted rows to one sandbox.
pub struct Inserter<'a> {
    db: &'a Connection,
    sandbox: SandboxId,
    version: Version,
    ids: HashMap<(&'static str, i64), i64>,
}

impl<'a> Inserter<'a> {
    /// Writes the sandbox's own row after the last of the other rows, and upgrades rows of an older format.
    pub fn finish(self, counters: &Counters, retention: Retention) -> Result<()> {
        let update = "UPDATE sandboxes SET head = ?, next_number = ?, last_step = ?, retention = ?,
            last_comment = (SELECT coalesce(max(number), 0) FROM comments WHERE sandbox = ?5) WHERE id = ?5";
        sql::change(
            self.db,
            update,
            (counters.head, counters.next_number, counters.last_step, Json(retention), self.sandbox),
        )?;
        if self.version == Version::One { format_2::upgrade_rows(self.db, self.sandbox) } else { Ok(()) }
    }

    pub fn new(db: &'a Connection, sandbox: SandboxId, version: Version) -> Self {
        Self { db, sandbox, version, ids: HashMap::new() }
    }

    pub fn insert(&mut self, row: Row) -> Result<()> {
        let wrong = || Error::archive(format_args!("it has a row of {:?} that cannot be", row.table));
        let table = TABLES.iter().find(|table| table.name == row.table).ok_or_else(wrong)?;
        let columns = Some(table.columns_in(self.version))
            .filter(|own| own.len() == row.cells.len())
            .ok_or_else(wrong)?;
        let (mut values, mut own_id) = (Vec::new(), None);
        for (cell, (_, column)) in row.cells.iter().zip(&columns) {
            values.push(match (cell, *column) {
                (Cell::Null, _) => Value::Null,
                (Cell::Text(text), Text) => Value::Text(text.clone()),
                (Cell::Text(text), Packed) => Value::Blob(outputs::pack(text)?),
                (&Cell::Number(number @ 0..MAX_COUNT), Count) | (&Cell::Number(number), Signed) => {
                    Value::Integer(number)
                }
                (&Cell::Number(id), Id) => {
                    own_id = Some(id);
                    Value::Null
                }
                // An unknown id becomes NULL, since a command that was undone may have been pruned since.
                (&Cell::Number(id), IdIn(other)) => self.ids.get(&(other, id)).copied().into(),
                _ => return Err(wrong()),
            });
        }
        let (Table { name, given: (more, supplied), .. }, places) =
            (table, vec!["?"; values.len()].join(", "));
        values.extend(supplied.contains(['?', ':']).then_some(Value::Integer(self.sandbox.0)));
        let names: Vec<&str> = columns.iter().map(|(name, _)| *name).collect();
        let sql = format!("INSERT INTO {name} ({}{more}) VALUES ({places}{supplied})", names.join(", "));
        self.db.prepare_cached(&sql)?.execute(params_from_iter(values)).map_err(|error| {
            if error.sqlite_error_code() == Some(rusqlite::ErrorCode::ConstraintViolation) {
                wrong()
            } else {
                error.into()
            }
        })?;
        self.ids.extend(own_id.map(|id| ((*name, id), self.db.last_insert_rowid())));
        Ok(())
    }
}

/// The format of an archive.
#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    One,
    Two,
}

/// The numbers in a sandbox's own row that an archive holds.
#[derive(Serialize, Deserialize)]
pub struct Counters {
    pub head: CheckpointNumber,
    pub next_number: u32,
    /// Archives of format 1 lack this field.
    #[serde(default)]
    pub last_step: u32,
}

impl Rows<'_> {
    pub fn counters(&self) -> Result<Counters> {
        Ok(Counters {
            head: self.head()?,
            next_number: self.column("next_number")?,
            last_step: self.column("last_step")?,
        })
    }

    /// Deletes the rows that a pull is about to insert again.
    pub fn clear_history(&self) -> Result<()> {
        let owned = TABLES.iter().filter(|table| table.given.0.ends_with("sandbox") && table.name != VIEWED);
        owned.rev().try_for_each(|table| {
            sql::change(self.db, &format!("DELETE FROM {} WHERE sandbox = ?", table.name), [self.id])
        })
    }

    /// Deletes the viewed marks whose checkpoints are gone.
    pub fn drop_stale_marks(&self) -> Result<()> {
        let delete = "DELETE FROM viewed WHERE sandbox = ?1
            AND checkpoint NOT IN (SELECT number FROM checkpoints WHERE sandbox = ?1)";
        sql::change(self.db, delete, [self.id])
    }

    /// Calls `visit` on every row that an archive holds.
    pub fn export_rows(&self, mut visit: impl FnMut(Row) -> Result<()>) -> Result<()> {
        for table in &TABLES {
            let names: Vec<&str> = table.columns.iter().map(|(name, _)| *name).collect();
            let mut query = self.db.prepare(&format!(
                "SELECT {} FROM {} WHERE {}",
                names.join(", "),
                table.name,
                table.rows
            ))?;
            let mut rows = query.query([self.id])?;
            while let Some(row) = rows.next()? {
                let cell = |(index, (_, column)): (usize, &(_, Column))| {
                    Ok(match (row.get_ref(index), column) {
                        (Ok(ValueRef::Integer(number)), _) => Cell::Number(number),
                        (Ok(ValueRef::Blob(packed)), Packed) => Cell::Text(outputs::unpack(packed)?),
                        (Ok(ValueRef::Text(text) | ValueRef::Blob(text)), _) => {
                            Cell::Text(String::from_utf8_lossy(text).into_owned())
                        }
                        _ => Cell::Null,
                    })
                };
                let cells = table.columns.iter().enumerate().map(cell).collect::<Result<_>>()?;
                visit(Row { table: table.name.to_owned(), cells })?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_column_is_left_behind() {
        let db = Connection::open_in_memory().unwrap();
        db.execute_batch(crate::SCHEMA.tables).unwrap();
        for table in &TABLES {
            let mut listed: Vec<&str> = table
                .columns
                .iter()
                .map(|(name, _)| *name)
                .chain(table.given.0.split(", ").skip(1))
                .collect();
            // The ids of moves are not archived, since only their order matters.
            listed.extend((table.name == "moves").then_some("id"));
            listed.sort_unstable();
            let sql = "SELECT group_concat(name, ' ' ORDER BY name) FROM pragma_table_info(?)";
            let present: String = db.query_row(sql, [table.name], |row| row.get(0)).unwrap();
            assert_eq!(listed.join(" "), present);
        }
    }
}
