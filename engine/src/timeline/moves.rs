//! Moves of head: what a rewind, undo, restore or redo is to do, and the record of what it did.

use std::collections::HashSet;

use belay_base::error::{Error, Result};
use belay_base::masking::mask;
use belay_base::names::{CheckpointId, SandboxName};
use belay_base::path::TreePath;
use belay_store::{Json, Time};
use belay_tree::files::LeftOut;
use belay_wire::inside::{RestoreCause, Restored};
use jiff::Timestamp;
use rusqlite::{Connection, Row, params};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Cause, Command};
use crate::agents::Notice;
use crate::folder::Outside;
use crate::log::{
    Event, LogKind, {self},
};
use crate::machine::Contact;
use crate::review::{Decision, Ruling};
use crate::sandbox::{Sandbox, SandboxId, Spec};
use crate::undo::Choice;
use crate::{folder, machine};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RewindOptions {
    pub note: Option<String>,
    /// Leave a machine's mounts as they are.
    pub keep_mounts: bool,
    /// Leave every `.git` as it is.
    pub keep_git: bool,
    /// Give restored files their recorded times, not the current one.
    pub exact_times: bool,
    /// Paths to replace without saving them first. For a machine these are paths in its mounts, or its root, which
    /// stands for its disk and memory.
    pub discard: Vec<TreePath>,
    /// Replace files that host processes have open for writing.
    pub force: bool,
    /// Boot a machine from the checkpoint's disk instead of loading its memory.
    pub boot: bool,
    /// Whether the agents that were running in the target checkpoint must be ended.
    pub(crate) ends_agents: bool,
}

/// The result of a rewind, undo, restore or redo.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Moved {
    pub sandbox: SandboxName,
    pub to: CheckpointId,
    /// The checkpoint that holds the state from before the move.
    pub saved: CheckpointId,
    pub duration_ms: u64,
    /// Whether a machine resumed the processes that were saved in the target.
    pub resumed: bool,
    pub left_alone: Vec<LeftOut>,
    /// This field and the next mean the same as in [`Preview`](super::Preview).
    pub irreversible: Vec<Command>,
    pub contacted: Vec<Contact>,
    pub warnings: Vec<String>,
    pub trace_id: Option<String>,
}

/// The record of a past rewind, undo, restore or redo. Checkpoints are given by number.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rewind {
    pub time: Timestamp,
    pub saved: u64,
    pub target: u64,
    pub note: Option<String>,
    pub(crate) id: i64,
    /// The steps that the move took back or, for a redo, brought back.
    pub(crate) steps: Vec<u64>,
    /// The paths where the changes of `steps` were kept.
    pub(crate) kept: Vec<TreePath>,
    pub(crate) is_redo: bool,
    pub(crate) can_redo: bool,
    /// If the move changed only some files: the checkpoint that differs from `saved` in just those files.
    pub(crate) planned: Option<u64>,
    pub(crate) outside: Option<Outside>,
    /// For a rejection, the run's number.
    pub(crate) rejected: Option<u64>,
}

impl Rewind {
    /// Whether the move created a new checkpoint, and that checkpoint is in `lineage`.
    pub(crate) fn is_in(&self, lineage: &HashSet<u64>) -> bool {
        self.target > self.saved && lineage.contains(&self.target)
    }
}

/// A move of head that is yet to be carried out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HeadMove {
    pub(crate) target: u64,
    pub(crate) way: MoveKind,
    pub(crate) actor: String,
    pub(crate) options: RewindOptions,
    pub(crate) trace_id: Option<String>,
    pub(crate) notice: Notice,
    /// This field and the next mean the same as in [`Rewind`].
    pub(crate) steps: Vec<u64>,
    #[serde(default)]
    pub(crate) kept: Vec<TreePath>,
    /// The number of the run that the move rejects, and the note for that decision.
    pub(crate) rejects: Option<(u64, Option<String>)>,
    /// `None` if the whole sandbox goes to the target.
    pub(crate) partial: Option<Partial>,
    /// For a machine: if set, the host's edits in its mounts are merged into the target, following this choice.
    pub(crate) spares_host_edits: Option<Choice>,
}

/// A move that changes only some files: those in which `planned` differs from `base`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Partial {
    pub(crate) base: u64,
    pub(crate) planned: u64,
    pub(crate) outside: Option<Outside>,
    /// Whether a machine's disk was changed too, before `base` was saved.
    pub(crate) has_disk: bool,
}

impl HeadMove {
    /// The reply to the requests that programs in the target checkpoint are waiting on.
    pub(crate) fn restored(&self) -> Restored {
        let cause = match self.way {
            MoveKind::Redo { .. } => RestoreCause::Redo,
            _ if self.options.ends_agents => RestoreCause::Rejection,
            _ => RestoreCause::Rewind,
        };
        Restored { cause, text: self.notice.text.clone() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum MoveKind {
    Rewind,
    Undo,
    Redo {
        rewind: i64,
    },
    /// Only these paths are restored, from checkpoint `from`.
    Restore {
        paths: Vec<TreePath>,
        from: u64,
    },
}

impl MoveKind {
    /// The cause to record for a checkpoint that is created as the target of this kind of move.
    pub(crate) fn cause(&self) -> Cause {
        if matches!(self, Self::Restore { .. }) { Cause::Restore } else { Cause::Undo }
    }
}

pub(crate) struct Outcome {
    pub(crate) saved: u64,
    pub(crate) left_alone: Vec<LeftOut>,
    pub(crate) warnings: Vec<String>,
}

/// Records a finished move and sets head. Call this once the live state matches the target.
pub(crate) fn record_move(db: &Connection, sandbox: SandboxId, done: &HeadMove, saved: u64) -> Result<()> {
    let (kind, takes_back) = match done.way {
        MoveKind::Rewind => (LogKind::Rewind, None),
        MoveKind::Undo => (LogKind::Undo, None),
        MoveKind::Redo { rewind } => (LogKind::Redo, Some(rewind)),
        MoveKind::Restore { .. } => (LogKind::Restore, None),
    };
    let (note, partial) = (done.options.note.as_deref().map(mask), done.partial.as_ref());
    let planned = partial.filter(|own| !own.has_disk).map(|own| own.planned);
    db.execute(
        "INSERT INTO moves (sandbox, time, actor, saved, target, note, can_redo, is_redo, trace_id, steps, rejected, planned, outside, kept)
         VALUES (?1, ?2, ?3, ?4, ?5, ?6, NOT ?7, ?7, ?8, ?9, ?10, ?11, ?12, ?13)",
        params![
            sandbox,
            Time::now(),
            done.actor,
            saved,
            done.target,
            note,
            takes_back.is_some(),
            done.trace_id,
            Json(&done.steps),
            done.rejects.as_ref().map(|(run, _)| run),
            planned,
            partial.and_then(|own| own.outside.as_ref()).map(Json),
            Json(&done.kept),
        ],
    )?;
    done.notice.record(db, sandbox, db.last_insert_rowid(), takes_back, saved)?;
    let sql = "SELECT name, (SELECT line FROM commands WHERE sandbox = ?1 AND step = ?2) FROM sandboxes WHERE id = ?1";
    let last = done.steps.last().filter(|_| kind == LogKind::Undo);
    let (name, line): (String, Option<String>) = db.query_row(sql, (sandbox, last), |row| row.try_into())?;
    let name: SandboxName = name.parse()?;
    let mut details = json!({"saved": name.checkpoint(saved), "note": note, "steps": done.steps});
    if let MoveKind::Restore { paths, from } = &done.way {
        (details["paths"], details["from"]) =
            (json!(crate::exec::quote_all(paths)), json!(name.checkpoint(*from)));
    }
    let event = Event::new(kind, &done.actor, details);
    let (checkpoint, trace_id) = (Some(done.target), done.trace_id.clone());
    log::append(db, sandbox, Event { checkpoint, command: line.as_deref(), trace_id, ..event })?;
    let ruling =
        |run, decision, note| Ruling { sandbox: (sandbox, &name), run, actor: &done.actor, decision, note };
    if let Some((run, note)) = &done.rejects {
        ruling(*run, Some(Decision::Rejected), note.as_deref()).record(db)?;
    }
    if let Some(id) = takes_back {
        let sql = "UPDATE moves SET can_redo = 0 WHERE id = ? RETURNING rejected";
        let rejected: Option<u64> = db.query_row(sql, [id], |row| row.get(0))?;
        rejected.map_or(Ok(()), |run| ruling(run, None, None).record(db))?;
    }
    db.execute("UPDATE sandboxes SET head = ?, pending_move = NULL WHERE id = ?", (done.target, sandbox))?;
    Ok(())
}

impl Sandbox {
    /// Carries out a move and records it. The caller holds the locks.
    pub(crate) fn carry_out(&self, wanted: &HeadMove) -> Result<Outcome> {
        match (&wanted.partial, &*self.spec) {
            (Some(partial), _) => self.complete_files(wanted, partial),
            (_, Spec::Folder(_)) => folder::rewind(self, wanted),
            (_, Spec::Machine(_)) => machine::rewind(self, wanted),
        }
    }

    pub(crate) fn check_options(&self, options: &RewindOptions) -> Result<()> {
        let refuse = |message: &str| {
            Err(Error::usage(format!("{} is a {}, and {message}", self.name, self.kind()))
                .with_hint("leave that flag out"))
        };
        let is_in_mount = |path: &TreePath| {
            let parent = path.parent().unwrap_or_default();
            self.spec.folders().iter().any(|mount| parent.starts_with(&mount.place))
        };
        match *self.spec {
            Spec::Folder(_) if options.keep_mounts => refuse("only a machine has mounts"),
            Spec::Folder(_) if options.boot => refuse("only a machine can boot"),
            Spec::Folder(_) if options.discard.iter().any(TreePath::is_root) => {
                refuse("its root cannot be discarded")
            }
            Spec::Machine(_) if !options.discard.iter().all(|path| path.is_root() || is_in_mount(path)) => {
                refuse("its disk rewinds as a whole")
            }
            _ => Ok(()),
        }
    }

    pub(super) fn select_rewinds(&self, db: &Connection) -> Result<Vec<Rewind>> {
        let mut query = db.prepare_cached(
            "SELECT time, saved, target, note, steps, rejected, id, is_redo, can_redo, planned, outside, kept
             FROM moves WHERE sandbox = ? ORDER BY id",
        )?;
        let read = |row: &Row| {
            Ok(Rewind {
                time: row.get::<_, Time>(0)?.0,
                saved: row.get(1)?,
                target: row.get(2)?,
                note: row.get(3)?,
                steps: row.get::<_, Json<_>>(4)?.0,
                kept: row.get::<_, Json<_>>(11)?.0,
                rejected: row.get(5)?,
                id: row.get(6)?,
                is_redo: row.get(7)?,
                can_redo: row.get(8)?,
                planned: row.get(9)?,
                outside: row.get::<_, Option<Json<_>>>(10)?.map(|Json(outside)| outside),
            })
        };
        Ok(query.query_map([self.id], read)?.collect::<Result<_, _>>()?)
    }
}
