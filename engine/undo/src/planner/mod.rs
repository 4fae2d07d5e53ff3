//! Reverses changes in a copy of the live snapshots. It writes neither to the store nor to the sandbox.

mod paths;
mod units;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use belay_base::error::Result;
use belay_base::ids::StepNumber;
use belay_base::path::TreePath;
use belay_catalog::moves::Choice;
use belay_tree::changes::is_cache;
use belay_tree::editor::{Editor, PathState};
use belay_tree::git::Item;
use belay_tree::snapshot::Entry;
use belay_tree::sqlite::Additions;
use belay_tree::units::Reversal;
use belay_tree::view::FolderView;

use crate::change::{Area, Change};
use crate::history::History;
use crate::merge::Clash;
use crate::request::{Conflict, Kept, UnitChange};
use crate::subject::Subject;

#[derive(Default)]
pub struct Rules {
    pub choice: Choice,
    pub keep_git: bool,
    /// Set when completing a killed undo.
    /// A repository or a database may be half replaced, so it is replaced whatever it holds.
    pub is_recovery: bool,
    /// The subjects whose later changes are overwritten without a conflict.
    pub replaceable: Vec<(Area, Subject)>,
    /// The message to write to git's reflog.
    pub reason: String,
}

impl Rules {
    pub(crate) fn overwriting(reason: &str) -> Self {
        Self {
            choice: Choice { overwrite: true, ..Choice::default() },
            reason: reason.to_owned(),
            ..Self::default()
        }
    }
}

/// What a planner has done, and what it could not do. Paths without an [`Area`] are sandbox paths.
#[derive(Default)]
pub struct Findings {
    /// The subjects that were reversed, each with the other steps that may have contributed to its change.
    pub reversed: BTreeMap<(Area, Subject), BTreeSet<StepNumber>>,
    pub details: Vec<UnitChange>,
    pub conflicts: Vec<(Area, Subject, Conflict)>,
    pub clashes: Vec<(TreePath, Clash)>,
    pub kept: Vec<Kept>,
    /// The directories that would have been removed, but stay because others have put files in them.
    pub occupied: BTreeSet<TreePath>,
    /// The databases that must be written through SQLite.
    pub databases: BTreeSet<(Area, TreePath)>,
    /// The indexes of the entries in [`Choice::only`] that matched a change.
    pub matched: BTreeSet<usize>,
    /// How many changes were chosen to be reversed, and not left out by a [`Choice`].
    pub chosen: usize,
}

pub struct Planner<'a> {
    pub history: &'a History<'a>,
    pub rules: Rules,
    /// For each open area, its editor and whether its root directory should exist.
    editors: BTreeMap<Area, (Editor, bool)>,
    pub findings: Findings,
}

/// What the plan does with one path.
pub(crate) enum Resolution {
    Leave,
    Set(Option<Entry>),
    /// Holds the reason for the conflict, and the entry to set if the later change is overwritten.
    Conflict(&'static str, Option<Entry>),
}

impl<'a> Planner<'a> {
    pub fn new(history: &'a History<'a>, rules: Rules) -> Self {
        Self { history, rules, editors: BTreeMap::new(), findings: Findings::default() }
    }

    /// Opens an area, starting from its live snapshot. Changes can be reversed only in open areas.
    pub fn open(&mut self, area: Area, live: Arc<FolderView>) {
        let exists = live.snapshot.exists;
        self.editors.insert(area, (Editor::new(live), exists));
    }

    pub fn areas(&self) -> Vec<Area> {
        self.editors.keys().copied().collect()
    }

    pub(crate) fn editor(&mut self, area: Area) -> &mut Editor {
        &mut self.editors.get_mut(&area).expect("changes lie in areas that are open").0
    }

    pub fn entry(&mut self, area: Area, path: &TreePath) -> Result<Option<Entry>> {
        self.editor(area).get(path)
    }

    /// Returns the planned snapshot of each area, and the findings.
    pub fn finish(self) -> Result<(BTreeMap<Area, FolderView>, Findings)> {
        let targets =
            self.editors.into_iter().map(|(area, (editor, exists))| Ok((area, editor.finish(exists)?)));
        Ok((targets.collect::<Result<_>>()?, self.findings))
    }

    /// Takes back one step's changes, the latest first.
    pub fn reverse(&mut self, changes: Vec<Change>, additions: Additions) -> Result<()> {
        let mut chosen = Vec::new();
        for change in changes {
            chosen.extend(self.is_chosen(&change)?.then_some(change));
        }
        self.findings.chosen += chosen.len();
        chosen.sort_by(|a, b| (b.round, a.area, a.subject.path()).cmp(&(a.round, b.area, b.subject.path())));
        let mut made_directories = Vec::new();
        for round in chosen.chunk_by(|a, b| a.round == b.round) {
            let is_path =
                |change: &&Change| matches!(change.subject, Subject::Path(_) | Subject::GitFile(..));
            // Removals come first, so that a name is free before an entry of another type takes it. They run from the
            // bottom up, to empty each directory.
            let (mut removals, mut others) = (Vec::new(), Vec::new());
            for change in round {
                self.history.sandbox.engine.reporter.check_cancelled()?;
                match change.entries()? {
                    [None, Some(made)] if made.is_dir() && is_path(&change) => made_directories.push(change),
                    [None, _] => removals.push(change),
                    [Some(old), Some(new)] if !old.is_dir() && new.is_dir() => removals.push(change),
                    _ => others.push(change),
                }
            }
            for change in removals.into_iter().rev().chain(others) {
                if change.old.snapshot.exists != change.new.snapshot.exists {
                    self.editors
                        .entry(change.area)
                        .and_modify(|(_, exists)| *exists |= change.old.snapshot.exists);
                }
                match &change.subject {
                    Subject::Path(_) | Subject::GitFile(..) => self.path(change, &made_directories)?,
                    Subject::Database(_) => self.database(change, additions)?,
                    Subject::Whole(_, system) => self.whole(change, system)?,
                    Subject::Git(..) => {}
                }
            }
            // Git items come last: whether a worktree can be removed depends on whether its files were removed.
            let items =
                Vec::from_iter(round.iter().filter(|change| matches!(change.subject, Subject::Git(..))));
            if items.iter().any(|change| matches!(change.subject, Subject::Git(_, Item::Worktree(_)))) {
                self.remove_emptied(made_directories.iter().copied())?;
            }
            let is_same_repository =
                |a: &&Change, b: &&Change| a.area == b.area && a.subject.path() == b.subject.path();
            items.chunk_by(is_same_repository).try_for_each(|items| self.repository(items))?;
        }
        self.remove_emptied(made_directories.into_iter())
    }

    /// Removes the `directories` that are empty. A directory that holds someone else's files stays.
    fn remove_emptied<'c>(&mut self, directories: impl Iterator<Item = &'c Change>) -> Result<()> {
        let mut directories = Vec::from_iter(directories);
        directories.sort_by_key(|change| std::cmp::Reverse(change.subject.path()));
        for change in directories {
            match self.editor(change.area).look(change.subject.path())? {
                PathState::Directory { is_empty: true, .. } => self.resolve(change, Resolution::Set(None))?,
                PathState::Directory { .. } => _ = self.findings.occupied.insert(self.shown(change)),
                _ => {}
            }
        }
        Ok(())
    }

    /// Removes the temporary files that a killed attempt left beside the files of `target`. They are nobody's work.
    pub(crate) fn remove_spares(&mut self, area: Area, target: &FolderView) -> Result<()> {
        let editor = self.editor(area);
        belay_directory::restore::spares(editor.view(), target)?
            .iter()
            .try_for_each(|path| editor.remove(path))
    }

    fn is_chosen(&mut self, change: &Change) -> Result<bool> {
        let (history, Rules { choice, keep_git, .. }) = (self.history, &self.rules);
        let mut is_wanted = choice.only.is_empty();
        for (index, only) in choice.only.iter().enumerate() {
            if change.is_among(&history.within(change.area, std::slice::from_ref(&only.path)))? {
                is_wanted |= only.line.is_none() || self.shown(change) == only.path;
                self.findings.matched.extend(only.line.is_none().then_some(index));
            }
        }
        let asked = choice.keep.iter().find(|path| {
            history
                .within(change.area, std::slice::from_ref(path))
                .iter()
                .any(|own| change.subject.lies_in(own))
        });
        let repository = change
            .subject
            .repository()
            .filter(|_| *keep_git)
            .map(|path| history.place(change.area).below(path));
        let kept = asked.cloned().or(repository).filter(|_| is_wanted);
        let is_chosen = is_wanted && kept.is_none();
        kept.into_iter().for_each(|path| self.keep(Kept { asked: true, ..Kept::new(path, "as asked") }));
        Ok(is_chosen)
    }

    pub fn shown(&self, change: &Change) -> TreePath {
        self.history.place(change.area).below(change.subject.path())
    }

    pub fn keep(&mut self, kept: Kept) {
        if self.findings.kept.iter().all(|known| !kept.path.starts_with(&known.path)) {
            self.findings.kept.push(kept);
        }
    }

    pub(crate) fn note_reversed(&mut self, change: &Change) {
        let shared = change.shared.iter().filter(|_| !change.subject.is_git_objects());
        self.findings.reversed.entry((change.area, change.subject.clone())).or_default().extend(shared);
    }

    pub(crate) fn note_detail(&mut self, change: &Change, text: impl Into<String>) {
        let detail = UnitChange { path: self.shown(change), text: text.into() };
        self.findings.details.extend((!self.findings.details.contains(&detail)).then_some(detail));
    }

    /// Records a conflict, and returns whether to overwrite the later change.
    pub fn conflict(&mut self, change: &Change, reason: impl Into<String>) -> bool {
        if self
            .rules
            .replaceable
            .iter()
            .any(|(area, subject)| *area == change.area && *subject == change.subject)
        {
            return true;
        }
        let conflict = Conflict { path: self.shown(change), reason: reason.into(), steps: Vec::new() };
        if self.findings.conflicts.last().is_none_or(|(.., last)| *last != conflict) {
            self.findings.conflicts.push((change.area, change.subject.clone(), conflict));
        }
        self.rules.choice.overwrite
    }

    /// Records the outcome of reversing a database or a repository. Returns false if a conflict prevented the reversal.
    pub(crate) fn note_reversal(&mut self, change: &Change, reversal: Reversal) -> bool {
        if !reversal.conflicts.is_empty() && !self.conflict(change, reversal.conflicts.join(", and ")) {
            return false;
        }
        reversal.changes.into_iter().for_each(|text| self.note_detail(change, text));
        if !reversal.missed.is_empty() {
            self.keep(Kept::new(self.shown(change), reversal.missed.join(", and ")));
        }
        true
    }

    fn resolve(&mut self, change: &Change, resolution: Resolution) -> Result<()> {
        let entry = match resolution {
            Resolution::Set(entry) => entry,
            // The program that wrote a cache file again does not need the old version, so this is no conflict.
            Resolution::Conflict(..) if is_cache(change.subject.path()) => return Ok(()),
            Resolution::Conflict(reason, entry) if self.conflict(change, reason) => entry,
            _ => return Ok(()),
        };
        let (editor, path) = (self.editor(change.area), change.subject.path());
        match entry {
            Some(entry) if entry.is_dir() && !matches!(change.subject, Subject::Whole(..)) => {
                editor.put_directory(path, entry.meta, &change.old)
            }
            entry => editor.set(path, entry, &change.old),
        }?;
        self.note_reversed(change);
        Ok(())
    }
}
