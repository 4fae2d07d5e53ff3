//! Moves of head: what a rewind, undo, restore or redo is to do, and the record of what it did.

use std::collections::HashSet;

use belay_base::error::Result;
use belay_base::ids::{CheckpointNumber, MoveId, RunNumber, StepNumber};
use belay_base::masking::mask;
use belay_base::path::TreePath;
use belay_base::quoting::quote_all;
use belay_base::risk::Risk;
use belay_base::sys::processes::Process;
use belay_store::{Json, Time};
use belay_tree::files::LeftOut;
use belay_wire::inside::{RestoreCause, Restored};
use jiff::Timestamp;
use rusqlite::{Row, params};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::checkpoints::Cause;
use crate::evidence::{Footprint, Outside};
use crate::log::{Event, LogKind};
use crate::notices::Notice;
use crate::rows::Rows;
use crate::runs::Decision;
use crate::sql;
use crate::steps::StepRow;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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
    pub ends_agents: bool,
}

/// The record of a past rewind, undo, restore or redo. Checkpoints are given by number.
#[derive(Clone, Debug, PartialEq)]
pub struct Rewind {
    pub time: Timestamp,
    pub saved: CheckpointNumber,
    pub target: CheckpointNumber,
    pub note: Option<String>,
    pub id: MoveId,
    /// The steps that the move took back or, for a redo, brought back.
    pub steps: Vec<StepNumber>,
    /// The paths where the changes of `steps` were kept.
    pub kept: Vec<TreePath>,
    pub is_redo: bool,
    pub can_redo: bool,
    /// If the move changed only some files: the checkpoint that differs from `saved` in just those files.
    pub planned: Option<CheckpointNumber>,
    pub outside: Option<Outside>,
    /// For a rejection, the run's number.
    pub rejected: Option<RunNumber>,
}

impl HeadMove {
    /// For a merge, records that the paths in `kept` are still to be applied.
    pub fn note_paths_not_applied(&mut self) {
        if let MoveKind::Merge { footprint, .. } = &mut self.kind {
            footprint.applied.iter_mut().for_each(|applied| applied.except.clone_from(&self.kept));
        }
    }
}

impl Rewind {
    /// Whether the move created a new checkpoint, and that checkpoint is in `lineage`.
    pub fn is_in(&self, lineage: &HashSet<CheckpointNumber>) -> bool {
        self.target > self.saved && lineage.contains(&self.target)
    }
}

/// A move of head that is yet to be carried out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeadMove {
    pub target: CheckpointNumber,
    #[serde(rename = "way")]
    pub kind: MoveKind,
    pub actor: String,
    pub options: RewindOptions,
    pub trace_id: Option<String>,
    pub notice: Notice,
    /// This field and the next mean the same as in [`Rewind`].
    pub steps: Vec<StepNumber>,
    #[serde(default)]
    pub kept: Vec<TreePath>,
    /// The number of the run that the move rejects, and the note for that decision.
    pub rejects: Option<(RunNumber, Option<String>)>,
    /// `None` if the whole sandbox goes to the target.
    pub partial: Option<Partial>,
    /// For a machine: if set, the host's edits in its mounts are merged into the target, following this choice.
    pub spares_host_edits: Option<Choice>,
    /// For a container: the processes to end, just before the files are replaced.
    #[serde(default)]
    pub ends: Vec<Process>,
}

/// A move that changes only some files: those in which `planned` differs from `base`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Partial {
    pub base: CheckpointNumber,
    pub planned: CheckpointNumber,
    pub outside: Option<Outside>,
    /// Whether a machine's disk was changed too, before `base` was saved.
    pub has_disk: bool,
}

impl HeadMove {
    /// The reply to the requests that programs in the target checkpoint are waiting on.
    pub fn restored(&self) -> Restored {
        let cause = match self.kind {
            MoveKind::Redo { .. } => RestoreCause::Redo,
            _ if self.options.ends_agents => RestoreCause::Rejection,
            _ => RestoreCause::Rewind,
        };
        Restored { cause, text: self.notice.text.clone() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum MoveKind {
    Rewind,
    Undo,
    Redo {
        rewind: MoveId,
    },
    /// Only these paths are restored, from checkpoint `from`.
    Restore {
        paths: Vec<TreePath>,
        from: CheckpointNumber,
    },
    /// A fork's changes are merged in. This is recorded as a step with this line, and so is undone like any other.
    Merge {
        line: String,
        footprint: Box<Footprint>,
    },
}

impl MoveKind {
    /// The cause to record for a checkpoint that is created as the target of this kind of move.
    pub fn cause(&self) -> Cause {
        match self {
            Self::Restore { .. } => Cause::Restore,
            Self::Merge { .. } => Cause::Command,
            _ => Cause::Undo,
        }
    }
}

pub struct Outcome {
    pub saved: CheckpointNumber,
    pub left_alone: Vec<LeftOut>,
    pub warnings: Vec<String>,
}

/// Selects which changes are taken back.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    /// If this is not empty, only these paths or hunks are taken back.
    pub only: Vec<Only>,
    pub keep: Vec<TreePath>,
    /// Take changes back even where that loses later changes.
    pub overwrite: bool,
    /// In a machine, take back only the changes in its mounts. The machine keeps running as it is.
    pub files_only: bool,
}

/// A path, or the hunk at a line of the live file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Only {
    pub path: TreePath,
    pub line: Option<u32>,
}

/// The record of a rewind in progress. It is in the catalog from before the first write until after the last.
#[derive(Serialize, Deserialize)]
pub struct Journal {
    pub wanted: HeadMove,
    pub guard: CheckpointNumber,
    /// The host paths of the lock files that the rewind creates in git repositories.
    pub git_locks: Vec<bstr::BString>,
}

impl Rows<'_> {
    /// Records a finished move and sets head. Call this once the live state matches the target.
    pub fn record_move(&self, done: &HeadMove, saved: CheckpointNumber) -> Result<()> {
        let (kind, takes_back) = match &done.kind {
            MoveKind::Merge { line, footprint } => return self.record_merge(done, saved, line, footprint),
            MoveKind::Rewind => (LogKind::Rewind, None),
            MoveKind::Undo => (LogKind::Undo, None),
            &MoveKind::Redo { rewind } => (LogKind::Redo, Some(rewind)),
            MoveKind::Restore { .. } => (LogKind::Restore, None),
        };
        let (note, partial) = (done.options.note.as_deref().map(mask), done.partial.as_ref());
        let planned = partial.filter(|own| !own.has_disk).map(|own| own.planned);
        self.db.execute(
            "INSERT INTO moves (sandbox, time, actor, saved, target, note, can_redo, is_redo, trace_id, steps, rejected, planned, outside, kept)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, NOT ?7, ?7, ?8, ?9, ?10, ?11, ?12, ?13)",
            params![
                self.id,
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
        self.queue_notice(&done.notice, MoveId(self.db.last_insert_rowid()), takes_back, saved)?;
        let last = done.steps.last().filter(|_| kind == LogKind::Undo);
        let query = "SELECT line FROM commands WHERE sandbox = ? AND step = ?";
        let (name, line) =
            (self.name, sql::first(self.db, query, (self.id, last), |row| row.get::<_, String>(0))?);
        let mut details = json!({"saved": name.checkpoint(saved), "note": note, "steps": done.steps});
        if let MoveKind::Restore { paths, from } = &done.kind {
            (details["paths"], details["from"]) = (json!(quote_all(paths)), json!(name.checkpoint(*from)));
        }
        let event = Event::new(kind, &done.actor, details);
        let (checkpoint, trace_id) = (Some(done.target), done.trace_id.clone());
        self.log(Event { checkpoint, command: line.as_deref(), trace_id, ..event })?;

        if let Some((run, note)) = &done.rejects {
            self.decide(*run, Some(Decision::Rejected), &done.actor, note.as_deref())?;
        }
        if let Some(id) = takes_back {
            let sql = "UPDATE moves SET can_redo = 0 WHERE id = ? RETURNING rejected";
            let rejected: Option<RunNumber> = self.db.query_row(sql, [id], |row| row.get(0))?;
            rejected.map_or(Ok(()), |run| self.decide(run, None, &done.actor, None))?;
        }
        self.arrive_at(done.target)
    }

    fn record_merge(
        &self,
        done: &HeadMove,
        saved: CheckpointNumber,
        line: &str,
        footprint: &Footprint,
    ) -> Result<()> {
        let step = StepRow {
            actor: &done.actor,
            line,
            risk: Risk::UNKNOWN,
            before: Some(saved),
            waiter: 0,
            session: None,
            trace: None,
            footprint,
            outside: None,
        };
        let id = self.add_ended_step(&step, done.target, 0)?;
        // A step owns only the checkpoints that were taken after it began.
        let trace = "UPDATE commands SET (trace_id, span_id, started_at) =
            (SELECT trace_id, span_id, created_at - 1 FROM checkpoints WHERE sandbox = commands.sandbox AND number = after) WHERE id = ?";
        sql::change(self.db, trace, [id])?;
        let guard = "UPDATE checkpoints SET cause = ? WHERE sandbox = ? AND number = ? AND cause = ?
            AND number NOT IN (SELECT saved FROM moves WHERE moves.sandbox = checkpoints.sandbox)";
        sql::change(self.db, guard, (Json(Cause::Command), self.id, saved, Json(Cause::Rewind)))?;
        // A notice is filed under its move. No move has a negative id.
        self.queue_notice(&done.notice, MoveId(-(id.0 as i64)), None, saved)?;
        self.arrive_at(done.target)
    }

    fn arrive_at(&self, head: CheckpointNumber) -> Result<()> {
        sql::change(
            self.db,
            "UPDATE sandboxes SET head = ?, pending_move = NULL WHERE id = ?",
            (head, self.id),
        )
    }

    pub fn rewinds(&self) -> Result<Vec<Rewind>> {
        let mut query = self.db.prepare_cached(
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

    pub fn journal(&self) -> Result<Option<Journal>> {
        Ok(self.column::<Option<Json<Journal>>>("pending_move")?.map(|Json(journal)| journal))
    }

    pub fn set_journal(&self, journal: Option<&Journal>) -> Result<()> {
        self.set_column("pending_move", journal.map(Json))
    }
}
