//! Tells agents when belay changes their files. Otherwise an agent on the host would build on work that is gone, and an
//! agent inside a machine would repeat the command that was just undone.

use std::collections::BTreeSet;

use belay_base::ids::{CheckpointNumber, SessionId};
use belay_base::masking::mask;
use belay_base::names::CheckpointId;
use belay_base::path::TreePath;
use belay_base::words::{first_few, shortened};
use belay_catalog::notices::Notice;
use belay_catalog::steps::Step;

use crate::processes::ProcessPlan;
use crate::request::{Goal, Kept};

const LISTED_COMMANDS: usize = 10;
const LISTED_PATHS: usize = 20;
const MAX_LINE: usize = 200;
const MAX_NOTE: usize = 2000;

/// What a rewind, undo, restore or redo did.
pub struct News {
    /// The phrase that follows the actor's name, such as "undid changes to the files".
    deed: String,
    undone: Vec<Step>,
    redone: Vec<Step>,
    /// Sentences that list which paths were changed, which were not put back, and what happened to processes.
    files: String,
    target: Option<CheckpointNumber>,
    sessions: BTreeSet<SessionId>,
}

impl News {
    pub(crate) fn of_rewind(to: &CheckpointId, undone: Vec<Step>, redone: Vec<Step>) -> Self {
        let sessions = undone.iter().chain(&redone).filter_map(|step| step.session).collect();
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
        steps: Vec<Step>,
        (changed, kept): (&[TreePath], &[Kept]),
        sessions: BTreeSet<SessionId>,
    ) -> Self {
        let (deed, undone, redone) = match goal {
            Goal::Redo => ("brought back changes that had been undone", Vec::new(), steps),
            Goal::Lines(edit) => (&*format!("took back {}", edit.describe()), steps, Vec::new()),
            Goal::Merge(fork) => (&*format!("merged in the changes of {}", fork.name), steps, Vec::new()),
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

impl News {
    pub(crate) fn with_processes(mut self, processes: &ProcessPlan) -> Self {
        let sentences = processes.describe(["Ended:", "Started again:", "Still not running:"]);
        self.files.extend(sentences.iter().map(|sentence| format!(" {sentence}.")));
        self
    }

    pub(crate) fn to_notice(&self, actor: &str, note: Option<&str>) -> Notice {
        let who = if actor == "human" { "The user" } else { actor };
        let mut text = format!("{who} {}.", self.deed);
        for (heading, steps) in [("Undone", &self.undone), ("Brought back", &self.redone)] {
            let lines: Vec<&str> =
                steps.iter().filter(|step| !step.is_read_only()).map(|step| &*step.line).collect();
            let (earlier, last) = lines.split_at(lines.len().saturating_sub(LISTED_COMMANDS));
            let mut listed: Vec<String> =
                last.iter().map(|line| format!("`{}`", shortened(line, MAX_LINE))).collect();
            listed.extend((!earlier.is_empty()).then(|| format!("and {} before those", earlier.len())));
            text.extend((!listed.is_empty()).then(|| format!(" {heading}: {}.", listed.join(", "))));
        }
        text += &self.files;
        let note = note.map(str::trim).filter(|note| !note.is_empty());
        text.extend(note.map(|note| format!(" The note with it: \"{}\".", shortened(&mask(note), MAX_NOTE))));
        Notice { text, target: self.target, sessions: self.sessions.clone() }
    }
}
