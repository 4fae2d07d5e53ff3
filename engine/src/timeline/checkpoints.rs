//! Checkpoints: what they hold, and how they are saved, labelled and read from the catalog.
use std::time::{Duration, Instant};

use belay_base::error::{Error, Result};
use belay_base::masking::mask;
use belay_base::names::{CheckpointId, SandboxName};
use belay_store::{Hash, Json, Live, Store, Time, Writer};
use belay_tracing::TraceContext;
use belay_tree::snapshot::Snapshot;
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, Row, ToSql, params};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::folder::{self};
use crate::log::{
    Event, LogKind, {self},
};
use crate::machine::{
    MachineState, {self},
};
use crate::sandbox::{Sandbox, SandboxId, SandboxState, Spec, removed};

const MAX_LABEL_BYTES: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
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
#[non_exhaustive]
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

/// The root hashes of everything that a checkpoint holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    Folder(Hash),
    /// A folder whose git directory lies elsewhere.
    Worktree {
        files: Hash,
        repository: Hash,
    },
    Machine(MachineState),
}

impl State {
    /// The snapshot of each host directory, by slot.
    pub(crate) fn snapshots(&self) -> Vec<Hash> {
        match self {
            Self::Folder(snapshot) => vec![*snapshot],
            Self::Worktree { files, repository } => vec![*files, *repository],
            Self::Machine(machine) => machine.mounts.iter().map(|mount| mount.snapshot).collect(),
        }
    }

    pub(crate) fn snapshot(&self, slot: usize) -> Result<Hash> {
        self.snapshots().get(slot).copied().ok_or_else(|| Error::damaged("a checkpoint lacks a mount"))
    }

    pub(crate) fn with_snapshots(&self, snapshots: &[Hash]) -> Self {
        match (self, snapshots) {
            (Self::Machine(machine), _) => Self::Machine(machine.with_snapshots(snapshots)),
            (_, &[files, repository]) => Self::Worktree { files, repository },
            _ => Self::Folder(snapshots[0]),
        }
    }

    pub(crate) fn has_memory(&self) -> bool {
        matches!(self, Self::Machine(machine) if machine.has_memory())
    }

    pub(crate) fn mark(&self, store: &Store, live: &mut Live) -> Result<()> {
        match self {
            Self::Machine(machine) => machine.mark(store, live),
            _ => self.snapshots().into_iter().try_for_each(|snapshot| Snapshot::mark(snapshot, store, live)),
        }
    }
}

/// Why a checkpoint is wanted, and by whom.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Draft {
    pub(crate) label: Option<String>,
    #[serde(default)]
    pub(crate) recheck: folder::Recheck,
    pub(crate) cause: Cause,
    pub(crate) actor: String,
}

impl Draft {
    pub(crate) fn new(cause: Cause, actor: &str) -> Self {
        Self { label: None, recheck: Default::default(), cause, actor: actor.to_owned() }
    }

    /// Creates the span for taking this checkpoint. [`insert_checkpoint`] records the id and the size in that span.
    pub(crate) fn span(&self, sandbox: &SandboxName) -> tracing::Span {
        tracing::info_span!(
            "checkpoint",
            belay.sandbox = %sandbox,
            belay.cause = %self.cause,
            belay.label = self.label,
            belay.checkpoint = tracing::field::Empty,
            belay.stored_bytes = tracing::field::Empty,
        )
    }
}

/// What taking a checkpoint produced.
pub(crate) struct NewCheckpoint {
    pub(crate) state: State,
    pub(crate) started: Instant,
    pub(crate) pause: Duration,
    pub(crate) warnings: Vec<String>,
    pub(crate) is_forced: bool,
    /// The span from [`Draft::span`].
    pub(crate) span: tracing::Span,
}

impl NewCheckpoint {
    /// Describes a checkpoint that needed no pause. Uses the current span.
    pub(crate) fn new(state: State, started: Instant, warnings: Vec<String>) -> Self {
        Self {
            state,
            started,
            pause: Duration::ZERO,
            warnings,
            is_forced: false,
            span: tracing::Span::current(),
        }
    }
}

/// Adds a child of head, and makes it head.
pub(crate) fn insert_checkpoint(
    db: &Connection,
    sandbox: SandboxId,
    draft: &Draft,
    capture: &NewCheckpoint,
    stored_bytes: u64,
) -> Result<u64> {
    let mut query = db.prepare_cached("SELECT name, head, next_number FROM sandboxes WHERE id = ?")?;
    let (name, head, number): (String, u64, u64) =
        query.query_row([sandbox], |row| row.try_into()).optional()?.ok_or_else(removed)?;
    let trace = TraceContext::of(&capture.span);
    let elapsed = capture.started.elapsed();
    db.prepare_cached(
        "INSERT INTO checkpoints VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0, NULL)",
    )?
    .execute(params![
        sandbox,
        number,
        (number > 0).then_some(head),
        draft.label,
        Json(draft.cause),
        draft.actor,
        Time(Timestamp::try_from(std::time::SystemTime::now() - elapsed).unwrap_or_default()),
        elapsed.as_millis() as u64,
        capture.pause.as_millis() as u64,
        stored_bytes,
        trace.as_ref().map(TraceContext::trace_id),
        trace.as_ref().map(TraceContext::span_id),
        Json(&capture.warnings),
        capture.is_forced,
        Json(&capture.state),
    ])?;
    db.prepare_cached("UPDATE sandboxes SET head = ?1, next_number = ?1 + 1 WHERE id = ?2")?
        .execute((number, sandbox))?;
    capture
        .span
        .record(belay_tracing::CHECKPOINT, name.parse::<SandboxName>()?.checkpoint(number).to_string());
    capture.span.record("belay.stored_bytes", stored_bytes as i64);
    let event =
        Event::new(LogKind::Checkpoint, &draft.actor, json!({"cause": draft.cause, "label": draft.label}));
    let trace_id = trace.as_ref().map(TraceContext::trace_id);
    log::append(db, sandbox, Event { checkpoint: Some(number), trace_id, ..event }).map(|()| number)
}

/// Adds a child of `parent` with a state that was never live.
/// Head does not move to the new checkpoint until the live files match it.
pub(crate) fn insert_target(
    sandbox: &Sandbox,
    writer: Writer,
    (draft, parent): (&Draft, u64),
    state: State,
    started: Instant,
) -> Result<u64> {
    let head = sandbox.head_number()?;
    let capture = draft.span(&sandbox.name).in_scope(|| NewCheckpoint::new(state, started, Vec::new()));
    writer.commit(|db, bytes| {
        let set_head =
            |number: u64| db.execute("UPDATE sandboxes SET head = ? WHERE id = ?", (number, sandbox.id));
        set_head(parent)?;
        let number = insert_checkpoint(db, sandbox.id, draft, &capture, bytes)?;
        set_head(head)?;
        Ok(number)
    })
}

impl Sandbox {
    /// Saves the live state as a new checkpoint.
    pub fn checkpoint(&self, label: Option<&str>) -> Result<Checkpoint> {
        let label = label.map(check_label).transpose()?.flatten();
        let recheck = if label.is_some() { folder::Recheck::Everything } else { folder::Recheck::Nothing };
        self.save(&Draft { label, recheck, ..Draft::new(Cause::Manual, &self.engine.host.actor) })
    }

    /// Like an automatic checkpoint: returns head if nothing has changed, and does not start a stopped machine.
    pub fn save_changes(&self) -> Result<Checkpoint> {
        self.save_as_it_is(&Draft::new(Cause::Command, &self.engine.host.actor))
    }

    pub(crate) fn save(&self, draft: &Draft) -> Result<Checkpoint> {
        let number = self.making_room(draft, || match &*self.spec {
            Spec::Folder(_) => folder::checkpoint(self, draft),
            Spec::Machine(_) => machine::checkpoint(self, draft),
        })?;
        self.checkpoint_at(number)
    }

    /// Like [`save`](Self::save), but does not start a stopped machine.
    pub(crate) fn save_as_it_is(&self, draft: &Draft) -> Result<Checkpoint> {
        let number = self.making_room(draft, || {
            let _lock = self.lock_settled()?;
            match self.folder().is_none() && machine::settled_state(self)? == SandboxState::Running {
                true => machine::checkpoint_running(self, draft),
                false => folder::save(self, draft, &[]),
            }
        })?;
        self.checkpoint_at(number)
    }

    /// All checkpoints of this sandbox, oldest first.
    pub fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        self.engine.store.read(|db| self.select_checkpoints(db, "ORDER BY number", &[]))
    }

    /// The checkpoints numbered `first` or higher, oldest first.
    pub(crate) fn checkpoints_from(&self, first: u64) -> Result<Vec<Checkpoint>> {
        self.engine
            .store
            .read(|db| self.select_checkpoints(db, "AND number >= ?2 ORDER BY number", &[&first]))
    }

    pub fn checkpoint_at(&self, number: u64) -> Result<Checkpoint> {
        self.find_checkpoint("AND number = ?2", &number)?.ok_or_else(|| self.unknown_ref(&number.to_string()))
    }

    /// Sets a checkpoint's label. Blank text removes it.
    pub fn label(&self, number: u64, text: &str) -> Result<Checkpoint> {
        let label = check_label(text)?;
        let sql = "UPDATE checkpoints SET label = ? WHERE sandbox = ? AND number = ?";
        self.checkpoint_at(number)?;
        self.engine.store.write(|db| {
            db.execute(sql, (&label, self.id, number))?;
            let event = Event::new(LogKind::Label, &self.engine.host.actor, json!({"label": label}));
            log::append(db, self.id, Event { checkpoint: Some(number), ..event })
        })?;
        self.checkpoint_at(number)
    }

    pub(crate) fn head_number(&self) -> Result<u64> {
        self.column("head")
    }

    pub(crate) fn state(&self, number: u64) -> Result<State> {
        let sql = "SELECT state FROM checkpoints WHERE sandbox = ? AND number = ?";
        let state: Option<Json<State>> = self.engine.store.read(|db| {
            Ok(db.prepare_cached(sql)?.query_row((self.id, number), |row| row.get(0)).optional()?)
        })?;
        state.map(|Json(state)| state).ok_or_else(|| self.unknown_ref(&number.to_string()))
    }

    /// Each checkpoint's number and state, oldest first.
    pub(crate) fn states(&self) -> Result<Vec<(u64, State)>> {
        self.engine.store.read(|db| self.select_states(db))
    }

    pub(crate) fn select_states(&self, db: &Connection) -> Result<Vec<(u64, State)>> {
        let mut query =
            db.prepare_cached("SELECT number, state FROM checkpoints WHERE sandbox = ? ORDER BY number")?;
        let read = |row: &Row| Ok((row.get(0)?, row.get::<_, Json<State>>(1)?.0));
        Ok(query.query_map([self.id], read)?.collect::<Result<_, _>>()?)
    }

    /// Overwrites the states of existing checkpoints. Used by `forget` and by a repair, which rewrite history.
    pub(crate) fn replace_states(&self, db: &Connection, states: &[(u64, State)]) -> Result<()> {
        let mut update = db.prepare("UPDATE checkpoints SET state = ? WHERE sandbox = ? AND number = ?")?;
        states
            .iter()
            .try_for_each(|(number, state)| Ok(update.execute((Json(state), self.id, number)).map(drop)?))
    }

    pub(crate) fn add_warning(&self, db: &Connection, number: u64, text: &str) -> Result<()> {
        let sql = "UPDATE checkpoints SET warnings = json_insert(warnings, '$[#]', ?) WHERE sandbox = ? AND number = ?";
        Ok(db.execute(sql, (text, self.id, number)).map(drop)?)
    }

    pub(crate) fn machine_state(&self, number: u64) -> Result<MachineState> {
        match self.state(number)? {
            State::Machine(state) => Ok(state),
            _ => Err(Error::damaged("a machine has a folder's checkpoint")),
        }
    }

    /// The newest checkpoint that meets `condition`, in which `?2` is `value`.
    pub(super) fn find_checkpoint(&self, condition: &str, value: &dyn ToSql) -> Result<Option<Checkpoint>> {
        let clause = format!("{condition} ORDER BY number DESC LIMIT 1");
        Ok(self.engine.store.read(|db| self.select_checkpoints(db, &clause, &[value]))?.pop())
    }

    pub(super) fn select_checkpoints(
        &self,
        db: &Connection,
        clause: &str,
        values: &[&dyn ToSql],
    ) -> Result<Vec<Checkpoint>> {
        let mut query = db.prepare_cached(&format!(
            "SELECT number, parent, label, cause, actor, created_at, number = (SELECT head FROM sandboxes WHERE id = ?1),
                    duration_ms, pause_ms, stored_bytes, trace_id, span_id, warnings, is_forced, joined
             FROM checkpoints WHERE sandbox = ?1 {clause}"
        ))?;
        let read = |row: &Row| {
            Ok(Checkpoint {
                id: self.name.checkpoint(row.get(0)?),
                sandbox: self.name.clone(),
                parent: row.get::<_, Option<u64>>(1)?.map(|parent| self.name.checkpoint(parent)),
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
        let values = [&[&self.id as &dyn ToSql], values].concat();
        Ok(query.query_map(&*values, read)?.collect::<Result<_, _>>()?)
    }
}

fn check_label(text: &str) -> Result<Option<String>> {
    if text.len() > MAX_LABEL_BYTES {
        return Err(Error::usage("that label is too long")
            .with_hint(format!("keep it within {MAX_LABEL_BYTES} bytes")));
    }
    Ok((!text.trim().is_empty()).then(|| mask(text)))
}
