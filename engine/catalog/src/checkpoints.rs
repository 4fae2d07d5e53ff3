//! Checkpoints, and which of them is head.

use std::time::Duration;

use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;
use belay_base::names::{CheckpointId, SandboxName};
use belay_base::path::TreePath;
use belay_store::{Json, Time};
use belay_tracing::TraceContext;
use jiff::Timestamp;
use rusqlite::{Row, ToSql, params};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::log::{Event, LogKind};
use crate::rows::{Rows, removed};
use crate::sql;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    Create,
    Manual,
    Command,
    /// The guard: the live state, saved just before a rewind or an undo.
    Rewind,
    Stop,
    /// The live state with the changes of some steps taken back.
    Undo,
    /// A watcher took the checkpoint after a burst of writes.
    Watch,
    /// The live state with some paths put back.
    Restore,
}

/// An immutable state of a sandbox.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Checkpoint {
    pub id: CheckpointId,
    pub sandbox: SandboxName,
    pub parent: Option<CheckpointId>,
    pub label: Option<String>,
    pub cause: Cause,
    pub actor: String,
    pub created_at: Timestamp,
    /// Whether this is head, the checkpoint that the live state directly descends from.
    pub head: bool,
    pub duration_ms: u64,
    /// How long programs were frozen.
    pub pause_ms: u64,
    /// How many bytes this checkpoint added to the store.
    pub stored_bytes: u64,
    pub trace_id: Option<String>,
    pub span_id: Option<String>,
    pub warnings: Vec<String>,
    /// Whether the machine did not answer and was saved as it was. If so, its files may lack writes still in memory.
    pub forced: bool,
    /// How many checkpoints between this one and its parent were removed. Their changes show as this checkpoint's.
    pub joined: u64,
}

/// The values of a checkpoint that is about to be added.
pub struct CheckpointRow<'a> {
    pub label: Option<&'a str>,
    pub cause: Cause,
    pub actor: &'a str,
    /// How long ago saving began.
    pub duration: Duration,
    pub pause: Duration,
    pub stored_bytes: u64,
    pub trace: Option<TraceContext>,
    pub warnings: &'a [String],
    pub is_forced: bool,
    /// What the checkpoint holds, as the backend's JSON.
    pub state: String,
}

impl Rows<'_> {
    pub fn head(&self) -> Result<CheckpointNumber> {
        self.column("head")
    }

    pub fn set_head(&self, number: CheckpointNumber) -> Result<()> {
        self.set_column("head", number)
    }

    /// The number that the next checkpoint will get.
    pub fn next_checkpoint(&self) -> Result<CheckpointNumber> {
        self.column("next_number")
    }

    /// Adds a child of head, and makes it head.
    pub fn insert_checkpoint(&self, new: &CheckpointRow) -> Result<CheckpointNumber> {
        let (head, number) = (self.head()?, self.next_checkpoint()?);
        let trace_id = new.trace.as_ref().map(TraceContext::trace_id);
        let values = params![
            self.id,
            number,
            (number > CheckpointNumber::FIRST).then_some(head),
            new.label,
            Json(new.cause),
            new.actor,
            Time(Timestamp::try_from(std::time::SystemTime::now() - new.duration).unwrap_or_default()),
            new.duration.as_millis() as u64,
            new.pause.as_millis() as u64,
            new.stored_bytes,
            trace_id,
            new.trace.as_ref().map(TraceContext::span_id),
            Json(new.warnings),
            new.is_forced,
            new.state,
        ];
        sql::change(
            self.db,
            "INSERT INTO checkpoints VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0, NULL)",
            values,
        )?;
        sql::change(
            self.db,
            "UPDATE sandboxes SET head = ?1, next_number = ?1 + 1 WHERE id = ?2",
            (number, self.id),
        )?;
        let event =
            Event::new(LogKind::Checkpoint, new.actor, json!({"cause": new.cause, "label": new.label}));
        self.log(Event { checkpoint: Some(number), trace_id, ..event }).map(|()| number)
    }

    /// The checkpoints numbered `first` or higher, oldest first.
    pub fn checkpoints_from(&self, first: CheckpointNumber) -> Result<Vec<Checkpoint>> {
        self.select_checkpoints("number >= ?2 ORDER BY number", first)
    }

    pub fn checkpoint(&self, number: CheckpointNumber) -> Result<Option<Checkpoint>> {
        Ok(self.select_checkpoints("number = ?2", number)?.pop())
    }

    /// The newest checkpoint with this label.
    pub fn labelled(&self, label: &str) -> Result<Option<Checkpoint>> {
        Ok(self.select_checkpoints("label = ?2 ORDER BY number DESC LIMIT 1", label)?.pop())
    }

    /// The checkpoint that was head at `time`.
    pub fn head_at(&self, time: Timestamp) -> Result<Option<CheckpointNumber>> {
        let query = "SELECT number, created_at FROM checkpoints WHERE sandbox = ?1 AND created_at <= ?2
                     UNION ALL SELECT target, time FROM moves WHERE sandbox = ?1 AND time <= ?2 ORDER BY 2 DESC LIMIT 1";
        sql::first(self.db, query, (self.id, Time(time)), |row| row.get(0))
    }

    /// How many checkpoints there are, and when the newest was taken.
    pub fn checkpoint_summary(&self) -> Result<(u64, Timestamp)> {
        let query = "SELECT (SELECT count(*) FROM checkpoints WHERE sandbox = ?1), created_at
                     FROM checkpoints WHERE sandbox = ?1 ORDER BY number DESC LIMIT 1";
        let (count, Time(newest)) =
            sql::first(self.db, query, [self.id], |row| row.try_into())?.ok_or_else(removed)?;
        Ok((count, newest))
    }

    pub fn set_label(&self, number: CheckpointNumber, label: Option<&str>, actor: &str) -> Result<()> {
        sql::change(
            self.db,
            "UPDATE checkpoints SET label = ? WHERE sandbox = ? AND number = ?",
            (label, self.id, number),
        )?;
        self.log(Event {
            checkpoint: Some(number),
            ..Event::new(LogKind::Label, actor, json!({"label": label}))
        })
    }

    pub fn add_warning(&self, number: CheckpointNumber, text: &str) -> Result<()> {
        let update = "UPDATE checkpoints SET warnings = json_insert(warnings, '$[#]', ?) WHERE sandbox = ? AND number = ?";
        sql::change(self.db, update, (text, self.id, number))
    }

    /// What a checkpoint holds, as the backend's JSON.
    pub fn state(&self, number: CheckpointNumber) -> Result<Option<String>> {
        sql::first(
            self.db,
            "SELECT state FROM checkpoints WHERE sandbox = ? AND number = ?",
            (self.id, number),
            |row| row.get(0),
        )
    }

    /// The state of the checkpoint that was saved last, on any branch.
    pub fn newest_state(&self) -> Result<Option<String>> {
        let newest = "SELECT max(number) FROM checkpoints WHERE sandbox = ?";
        self.state(self.db.query_row(newest, [self.id], |row| row.get(0))?)
    }

    /// Each checkpoint's number and state, oldest first.
    pub fn states(&self) -> Result<Vec<(CheckpointNumber, String)>> {
        sql::all(
            self.db,
            "SELECT number, state FROM checkpoints WHERE sandbox = ? ORDER BY number",
            [self.id],
            |row| row.try_into(),
        )
    }

    /// Overwrites a checkpoint's state. Only `forget` and a repair rewrite history in this way.
    pub fn replace_state(&self, number: CheckpointNumber, state: &str) -> Result<()> {
        sql::change(
            self.db,
            "UPDATE checkpoints SET state = ? WHERE sandbox = ? AND number = ?",
            (state, self.id, number),
        )
    }

    /// The paths in a machine's mounts that only the host changed between a checkpoint and its parent.
    pub fn host_edits(&self, number: CheckpointNumber) -> Result<Vec<TreePath>> {
        let query = "SELECT host_edits FROM checkpoints WHERE sandbox = ? AND number = ?";
        Ok(sql::first(self.db, query, (self.id, number), |row| sql::optional_json(row, 0))?
            .flatten()
            .unwrap_or_default())
    }

    pub fn set_host_edits(&self, number: CheckpointNumber, paths: &[TreePath]) -> Result<()> {
        sql::change(
            self.db,
            "UPDATE checkpoints SET host_edits = ? WHERE sandbox = ? AND number = ?",
            (Json(paths), self.id, number),
        )
    }

    fn select_checkpoints(&self, clause: &str, value: impl ToSql) -> Result<Vec<Checkpoint>> {
        let mut query = self.db.prepare_cached(&format!(
            "SELECT number, parent, label, cause, actor, created_at, number = (SELECT head FROM sandboxes WHERE id = ?1),
                    duration_ms, pause_ms, stored_bytes, trace_id, span_id, warnings, is_forced, joined
             FROM checkpoints WHERE sandbox = ?1 AND {clause}"
        ))?;
        let read = |row: &Row| {
            Ok(Checkpoint {
                id: self.name.checkpoint(row.get(0)?),
                sandbox: self.name.clone(),
                parent: row.get::<_, Option<CheckpointNumber>>(1)?.map(|parent| self.name.checkpoint(parent)),
                label: row.get(2)?,
                cause: row.get::<_, Json<_>>(3)?.0,
                actor: row.get(4)?,
                created_at: row.get::<_, Time>(5)?.0,
                head: row.get(6)?,
                duration_ms: row.get(7)?,
                pause_ms: row.get(8)?,
                stored_bytes: row.get(9)?,
                trace_id: row.get(10)?,
                span_id: row.get(11)?,
                warnings: row.get::<_, Json<_>>(12)?.0,
                forced: row.get(13)?,
                joined: row.get(14)?,
            })
        };
        Ok(query.query_map((self.id, value), read)?.collect::<Result<_, _>>()?)
    }
}
