//! Tells agents when belay changes their files. Otherwise an agent on the host would build on work that is gone, and an
//! agent inside a machine would repeat the command that was just undone.

use std::collections::BTreeSet;

use belay_base::error::Result;
use belay_base::masking::mask;
use belay_base::names::CheckpointId;
use belay_base::path::TreePath;
use belay_base::words::first_few;
use belay_store::{Json, Time};
use belay_wire::inside::{RestoreCause, Restored};
use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use super::session::CONVERSATION;
use super::{SessionId, head};
use crate::sandbox::{Sandbox, SandboxId};
use crate::timeline::{Command, StepState};
use crate::undo::{Goal, Kept};

const LISTED_COMMANDS: usize = 10;
const LISTED_PATHS: usize = 20;
const MAX_LINE: usize = 200;
const MAX_NOTE: usize = 2000;

/// What a rewind, undo, restore or redo did.
pub(crate) struct News {
    /// The phrase that follows the actor's name, such as "undid changes to the files".
    deed: String,
    undone: Vec<Command>,
    redone: Vec<Command>,
    /// Sentences that list which paths were changed, and which were not put back.
    files: String,
    target: Option<u64>,
    sessions: BTreeSet<SessionId>,
}

impl News {
    pub(crate) fn of_rewind(to: &CheckpointId, undone: Vec<Command>, redone: Vec<Command>) -> Self {
        let sessions = undone.iter().chain(&redone).filter_map(|command| command.session).collect();
        Self {
            deed: format!("rewound the sandbox to {to}"),
            undone,
            redone,
            files: String::new(),
            target: Some(to.number()),
            sessions,
        }
    }

    /// Describes a change to the files alone. `changed` are the paths that were put back, and `sessions` are the
    /// sessions to tell.
    pub(crate) fn of_files(
        goal: &Goal,
        steps: Vec<Command>,
        (changed, kept): (&[TreePath], &[Kept]),
        sessions: BTreeSet<SessionId>,
    ) -> Self {
        let (deed, undone, redone) = match goal {
            Goal::Redo => ("brought back changes that had been undone", Vec::new(), steps),
            Goal::Restore { .. } => ("restored files to an earlier version", steps, Vec::new()),
            _ if kept.is_empty() => ("undid changes to the files", steps, Vec::new()),
            _ => ("undid changes to the files, but only in part", steps, Vec::new()),
        };
        let mut files = String::new();
        files
            .extend((!kept.is_empty()).then(|| format!(" Not put back: {}.", first_few(kept, LISTED_PATHS))));
        files.extend(
            (!changed.is_empty()).then(|| format!(" Changed by this: {}.", first_few(changed, LISTED_PATHS))),
        );
        Self { deed: deed.to_owned(), undone, redone, files: mask(&files), target: None, sessions }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Notice {
    pub(crate) text: String,
    /// For a rewind, the checkpoint that the whole sandbox returns to, including the memory of agents inside it.
    target: Option<u64>,
    /// The sessions to tell.
    sessions: BTreeSet<SessionId>,
}

impl Notice {
    pub(crate) fn new(actor: &str, news: &News, note: Option<&str>) -> Self {
        let who = if actor == "human" { "The user" } else { actor };
        let mut text = format!("{who} {}.", news.deed);
        for (heading, commands) in [("Undone", &news.undone), ("Brought back", &news.redone)] {
            let lines: Vec<&str> = commands
                .iter()
                .filter(|command| !command.is_read_only())
                .map(|command| &*command.line)
                .collect();
            let (earlier, last) = lines.split_at(lines.len().saturating_sub(LISTED_COMMANDS));
            let mut listed: Vec<String> =
                last.iter().map(|line| format!("`{}`", head(line, MAX_LINE))).collect();
            listed.extend((!earlier.is_empty()).then(|| format!("and {} before those", earlier.len())));
            text.extend((!listed.is_empty()).then(|| format!(" {heading}: {}.", listed.join(", "))));
        }
        text += &news.files;
        let note = note.map(str::trim).filter(|note| !note.is_empty());
        text.extend(note.map(|note| format!(" The note with it: \"{}\".", head(&mask(note), MAX_NOTE))));
        Self { text, target: news.target, sessions: news.sessions.clone() }
    }

    /// Queues the notice for its sessions, in the transaction that records move `id` away from checkpoint `saved`.
    pub(crate) fn record(
        &self,
        db: &Connection,
        sandbox: SandboxId,
        id: i64,
        takes_back: Option<i64>,
        saved: u64,
    ) -> Result<()> {
        self.target.map_or(Ok(()), |target| rewind_sessions_inside(db, sandbox, [saved, target]))?;
        for session in &self.sessions {
            // A session that was never told of the rewind does not need to be told that the rewind is reversed.
            if db.execute("DELETE FROM notices WHERE session = ? AND move = ?", (session, takes_back))? == 0 {
                // Skip an agent inside a machine on the redo of a rewind, which restores the agent's memory. Skip
                // humans too, since they see the dashboard.
                let remembers = takes_back.is_some() && self.target.is_some();
                let sql = "INSERT INTO notices (session, move, text) SELECT id, ?, ? FROM sessions
                           WHERE id = ? AND actor != 'human' AND NOT (is_inside AND ?)";
                db.execute(sql, (id, &self.text, session, remembers))?;
            }
        }
        Ok(())
    }
}

/// Updates the sessions inside a machine for a rewind, which resets their agents' memory to `target`. Each session
/// returns to the run that it had then, and its open steps end as interrupted.
fn rewind_sessions_inside(db: &Connection, sandbox: SandboxId, [saved, target]: [u64; 2]) -> Result<()> {
    const INSIDE: &str = "(SELECT id FROM sessions WHERE sandbox = ?1 AND is_inside)";
    db.execute(&format!("DELETE FROM notices WHERE session IN {INSIDE}"), [sandbox])?;
    db.execute(
            &format!("UPDATE commands SET ended_at = ?2, after = iif(is_saved, ?3, NULL), state = ?4 WHERE ended_at IS NULL AND session IN {INSIDE}"),
            (sandbox, Time::now(), saved, Json(StepState::Interrupted)),
        )?;
    db.execute(
        "UPDATE sessions SET run = coalesce(
                 (SELECT max(run) FROM commands WHERE sandbox = ?1 AND before = ?2 AND session = sessions.id),
                 (SELECT max(number) FROM runs WHERE sandbox = ?1 AND session = sessions.id
                  AND started_at <= (SELECT created_at FROM checkpoints WHERE sandbox = ?1 AND number = ?2)))
             WHERE sandbox = ?1 AND is_inside",
        (sandbox, target),
    )?;
    Ok(())
}

impl Sandbox {
    /// Drops the notices for the acting agent in this machine, which has learned of the last rewind from the answer to
    /// a pending call.
    pub fn mark_told(&self) -> Result<()> {
        let sql = "DELETE FROM notices WHERE session IN (SELECT id FROM sessions WHERE sandbox = ? AND actor = ? AND is_inside)";
        self.engine.store.write(|db| Ok(db.execute(sql, (self.id, &self.engine.host.actor)).map(drop)?))
    }
}

/// Returns the notices that the agent, or `subagent`, has not been given yet, and marks them as given.
pub(super) fn take(db: &Connection, session: SessionId, subagent: Option<&str>) -> Result<Option<String>> {
    let untold = format!("session IN ({CONVERSATION}) AND (?2 IS NULL OR NOT instr(told, ?2))");
    let mut query = db.prepare(&format!("SELECT text FROM notices WHERE {untold} ORDER BY move"))?;
    let texts: Vec<String> =
        query.query_map((session, subagent), |row| row.get(0))?.collect::<Result<_, _>>()?;
    if texts.is_empty() {
        return Ok(None);
    }
    let change = if subagent.is_some() {
        "UPDATE notices SET told = told || ' ' || ?2"
    } else {
        "DELETE FROM notices"
    };
    db.execute(&format!("{change} WHERE {untold}"), (session, subagent))?;
    Ok(Some(texts[texts.len().saturating_sub(LISTED_COMMANDS)..].join(" ")))
}

pub(super) fn denial(notice: &str) -> String {
    format!(
        "belay did not run this call. {notice} Look at the current state before you go on, and do not repeat what was \
         undone unless the user asks for it."
    )
}

/// The message for an agent whose machine resumes from `from` after a fork, a crash or a stop.
pub(crate) fn restored(cause: RestoreCause, from: &CheckpointId) -> Restored {
    let text = match cause {
        RestoreCause::Fork => {
            format!("This machine is {}, a new fork of the one that you were working in.", from.sandbox())
        }
        RestoreCause::Recovery => format!(
            "This machine crashed, and was resumed from {from}. Its mounted folders may already have this call's changes."
        ),
        _ => format!("This machine was stopped, and was resumed from {from}."),
    };
    Restored { cause, text }
}
