//! Rewind, undo and redo: save the live state, then move head.

use std::collections::HashSet;
use std::time::Instant;

use belay_tracing::TraceContext;
use belay_wire::inside::{RestoreCause, Restored};
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::route::Route;
use super::{Checkpoint, Command, State};
use crate::agents::Notice;
use crate::engine::traced;
use crate::error::{Error, ErrorKind, Result};
use crate::log::{self, Event, LogKind};
use crate::machine::Contact;
use crate::names::{CheckpointId, SandboxName};
use crate::path::TreePath;
use crate::risk::mask;
use crate::sandbox::{Sandbox, SandboxId, Spec};
use crate::store::Time;
use crate::tree::LeftOut;
use crate::{folder, machine};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RewindOptions {
    pub note: Option<String>,
    /// Leave a machine's mounts as they are.
    pub keep_mounts: bool,
    /// Leave every `.git` as it is.
    pub keep_git: bool,
    /// Give restored files their recorded times, not the current one.
    pub exact_times: bool,
    /// Paths to replace without saving them first. For a machine those in mounts, or its root, which
    /// means its disk and memory.
    pub discard: Vec<TreePath>,
    /// Replace files that host processes have open for writing.
    pub force: bool,
    /// Boot a machine from the checkpoint's disk instead of loading its memory.
    pub boot: bool,
    /// The agents that the checkpoint has in it must not go on.
    pub(crate) ends_agents: bool,
    /// The number of the run that this takes back.
    pub(crate) rejects: Option<u64>,
}

/// The result of a rewind, undo, restore or redo.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Moved {
    pub sandbox: SandboxName,
    pub to: CheckpointId,
    /// The state that was left.
    pub saved: CheckpointId,
    pub duration_ms: u64,
    /// Whether a machine's processes are those of the target now.
    pub resumed: bool,
    pub left_alone: Vec<LeftOut>,
    /// These two are as in a [`Preview`](super::Preview).
    pub irreversible: Vec<Command>,
    pub contacted: Vec<Contact>,
    pub warnings: Vec<String>,
    pub trace_id: Option<String>,
}

/// A rewind or redo that happened. Checkpoints are given by number.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rewind {
    pub time: Timestamp,
    pub saved: u64,
    pub target: u64,
    pub note: Option<String>,
    /// For an undo, the command's id.
    undid: Option<u64>,
    /// For a rejection, the run's number.
    pub(crate) rejected: Option<u64>,
}

impl Rewind {
    /// An undo in a folder may have made a checkpoint that descends from `end`, where the command's changes are.
    pub(crate) fn takes_back(&self, command: &Command, end: u64, lineage: &HashSet<u64>) -> bool {
        self.undid == Some(command.id) && self.target > end && lineage.contains(&self.target)
    }
}

/// A rewind or redo that is wanted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Move {
    pub(crate) target: u64,
    pub(crate) way: Way,
    pub(crate) actor: String,
    pub(crate) options: RewindOptions,
    pub(super) trace_id: Option<String>,
    pub(super) notice: Notice,
}

impl Move {
    /// What completes the requests that the target's programs are waiting on.
    pub(crate) fn restored(&self) -> Restored {
        let cause = match self.way {
            Way::Redo { .. } => RestoreCause::Redo,
            _ if self.options.ends_agents => RestoreCause::Rejection,
            _ => RestoreCause::Rewind,
        };
        Restored { cause, text: self.notice.text.clone() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Way {
    Rewind,
    /// With `only_until`, only the changes from the target to that checkpoint are taken back.
    Undo {
        command: u64,
        only_until: Option<u64>,
    },
    Redo {
        rewind: i64,
    },
    /// Only these paths go back, to how checkpoint `from` has them.
    Restore {
        paths: Vec<TreePath>,
        from: u64,
    },
}

pub(crate) struct Outcome {
    pub(crate) saved: u64,
    pub(crate) left_alone: Vec<LeftOut>,
    pub(crate) warnings: Vec<String>,
}

/// Moves head, once the live state is the target's.
pub(crate) fn record_move(db: &Connection, sandbox: SandboxId, done: &Move, saved: u64) -> Result<()> {
    let (kind, takes_back, undid) = match done.way {
        Way::Rewind => (LogKind::Rewind, None, None),
        Way::Undo { command, .. } => (LogKind::Undo, None, Some(command)),
        Way::Redo { rewind } => (LogKind::Redo, Some(rewind), None),
        Way::Restore { .. } => (LogKind::Restore, None, None),
    };
    let note = done.options.note.as_deref().map(mask);
    db.execute(
        "INSERT INTO moves (sandbox, time, actor, saved, target, note, can_redo, trace_id, undid, rejected) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        params![sandbox, Time::now(), done.actor, saved, done.target, note, takes_back.is_none(), done.trace_id, undid, done.options.rejects],
    )?;
    // A restore takes back no command, and nobody's memory.
    if kind != LogKind::Restore {
        done.notice.record(db, sandbox, db.last_insert_rowid(), takes_back, saved)?;
    }
    db.execute("UPDATE moves SET can_redo = 0 WHERE id = ?", [takes_back])?;
    let sql = "SELECT name, (SELECT line FROM commands WHERE id = ?) FROM sandboxes WHERE id = ?";
    let (name, line): (String, Option<String>) = db.query_row(sql, (undid, sandbox), |row| row.try_into())?;
    let name: SandboxName = name.parse()?;
    let mut details = json!({"saved": name.checkpoint(saved), "note": note});
    if let Way::Restore { paths, from } = &done.way {
        (details["paths"], details["from"]) =
            (json!(crate::exec::quote_all(paths)), json!(name.checkpoint(*from)));
    }
    let event = Event::new(kind, &done.actor, details);
    let (checkpoint, trace_id) = (Some(done.target), done.trace_id.clone());
    log::append(db, sandbox, Event { checkpoint, command: line.as_deref(), trace_id, ..event })?;
    db.execute("UPDATE sandboxes SET head = ?, pending_move = NULL WHERE id = ?", (done.target, sandbox))?;
    Ok(())
}

impl Sandbox {
    /// Saves the live state, then returns to checkpoint `target`. Later history stays, as a branch.
    pub fn rewind(&self, target: u64, options: &RewindOptions) -> Result<Moved> {
        self.travel(target, Way::Rewind, &[], options)
    }

    /// Takes back the last rewind or undo that has not been taken back.
    pub fn redo(&self, options: &RewindOptions) -> Result<Moved> {
        self.recover()?;
        let (rewind, saved) = self.last_rewind()?;
        self.travel(saved, Way::Redo { rewind }, &[], options)
    }

    /// Where [`redo`](Self::redo) would go.
    pub fn redo_target(&self) -> Result<Checkpoint> {
        self.checkpoint_at(self.last_rewind()?.1)
    }

    fn last_rewind(&self) -> Result<(i64, u64)> {
        let sql = "SELECT id, saved FROM moves WHERE sandbox = ? AND can_redo ORDER BY id DESC LIMIT 1";
        self.engine
            .store
            .read(|db| Ok(db.query_row(sql, [self.id], |row| row.try_into()).optional()?))?
            .ok_or_else(|| {
                Error::new(ErrorKind::NothingToRedo, format!("{} has no rewind to take back", self.name))
                    .with_hint(format!(
                        "`belay rewind {} --to REF` goes to any checkpoint, also a later one",
                        self.name
                    ))
            })
    }

    /// `along` is as in [`Undo`](super::Undo).
    pub(super) fn travel(
        &self,
        target: u64,
        way: Way,
        along: &[Command],
        options: &RewindOptions,
    ) -> Result<Moved> {
        let started = Instant::now();
        self.check_options(options)?;
        let goal = self.checkpoint_at(target)?;
        let to = &goal.id;
        let verb = match way {
            Way::Rewind => "rewind",
            Way::Undo { .. } => "undo",
            Way::Redo { .. } => "redo",
            Way::Restore { .. } => "restore",
        };
        let has_memory = matches!(self.state(target)?, State::Machine(state) if state.has_memory());
        let resumed = has_memory && !options.boot && !matches!(way, Way::Restore { .. });
        let span = self.join_trace(tracing::info_span!(
            "rewind",
            otel.name = verb,
            belay.sandbox = %self.name,
            belay.checkpoint = %to,
            belay.note = options.note.as_deref().map(mask),
        ));
        let trace_id = TraceContext::of(&span).map(|trace| trace.trace_id());
        traced(span, || {
            let _locks = self.lock_for_rewind()?;
            // So one that cannot be completed as it was asked for is no trap.
            if let Some(interrupted) = self.journal()? {
                let target = self.name.checkpoint(interrupted.wanted.target);
                self.engine
                    .reporter
                    .notice(&format!("a rewind to {target} was interrupted, and this one takes its place"));
            }
            let route = self.route(self.head_number()?, target)?;
            let (irreversible, contacted) = match way {
                Way::Restore { .. } => Default::default(),
                Way::Undo { command, .. } if self.folder().is_some() => {
                    (route.irreversible_of(command), Vec::new())
                }
                _ => (route.irreversible_since(&goal), self.reached_since(target)?),
            };
            let (actor, notice) =
                (self.engine.host.actor.clone(), self.notice_of(&route, to, &way, along, options));
            let wanted =
                Move { target, way, actor, options: options.clone(), trace_id: trace_id.clone(), notice };
            let Outcome { saved, left_alone, warnings } = self.carry_out(&wanted)?;
            Ok(Moved {
                sandbox: self.name.clone(),
                to: self.name.checkpoint(self.head_number()?),
                saved: self.name.checkpoint(saved),
                duration_ms: started.elapsed().as_millis() as u64,
                resumed,
                left_alone,
                irreversible,
                contacted,
                warnings,
                trace_id,
            })
        })
    }

    fn notice_of(
        &self,
        route: &Route,
        to: &CheckpointId,
        way: &Way,
        along: &[Command],
        options: &RewindOptions,
    ) -> Notice {
        let is_undone = |command: &&Command| match *way {
            Way::Undo { command: id, .. } => {
                command.id == id || (self.folder().is_none() && route.undoes(command))
            }
            _ => route.undoes(command),
        };
        let undone: Vec<&Command> = along.iter().chain(route.commands.iter().filter(is_undone)).collect();
        let redone: Vec<&Command> = route.commands.iter().filter(|command| route.redoes(command)).collect();
        Notice::new(&self.engine.host.actor, to, &undone, &redone, options.note.as_deref())
    }

    /// The caller holds the locks.
    pub(super) fn carry_out(&self, wanted: &Move) -> Result<Outcome> {
        match (&wanted.way, &*self.spec) {
            (Way::Restore { paths, from }, _) => self.restore_paths(wanted, paths, *from),
            (_, Spec::Folder(_)) => folder::rewind(self, wanted),
            (_, Spec::Machine(_)) => machine::rewind(self, wanted),
        }
    }

    pub(super) fn check_options(&self, options: &RewindOptions) -> Result<()> {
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
            "SELECT time, saved, target, note, undid, rejected FROM moves WHERE sandbox = ? ORDER BY id",
        )?;
        let read = |row: &Row| {
            Ok(Rewind {
                time: row.get::<_, Time>(0)?.0,
                saved: row.get(1)?,
                target: row.get(2)?,
                note: row.get(3)?,
                undid: row.get(4)?,
                rejected: row.get(5)?,
            })
        };
        Ok(query.query_map([self.id], read)?.collect::<Result<_, _>>()?)
    }
}
