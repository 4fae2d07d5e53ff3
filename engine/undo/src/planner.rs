//! Reverses changes in a copy of the live snapshots. It writes neither to the store nor to the sandbox.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::StepNumber;
use belay_base::path::{TreePath, host_path, resolved};
use belay_catalog::moves::Choice;
use belay_tree::changes::is_cache;
use belay_tree::editor::{Editor, PathState};
use belay_tree::git;
use belay_tree::git::{Commits, Item, Repository};
use belay_tree::left_out::LeftOutReason;
use belay_tree::snapshot::{Body, Entry, Meta};
use belay_tree::sqlite::Additions;
use belay_tree::units::Reversal;
use belay_tree::view::FolderView;
use bstr::BStr;
use jiff::Timestamp;

use super::merge;
use crate::change::{Area, Change};
use crate::history::History;
use crate::lines::LineEdit;
use crate::merge::{Clash, Merged, Scope};
use crate::request::{Conflict, Kept, UnitChange};
use crate::subject::{GIT, Subject, differences};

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

    /// Reverses a change to one path.
    /// `made_directories` are the directories that the step created and that are still to be removed.
    fn path(&mut self, change: &Change, made_directories: &[&Change]) -> Result<()> {
        let ([old, new], path) = (change.entries()?, change.subject.path());
        if new.as_ref().is_some_and(Entry::is_dir) && !old.as_ref().is_some_and(Entry::is_dir) {
            let inside = made_directories
                .iter()
                .filter(|own| own.area == change.area && own.subject.path().starts_with(path));
            self.remove_emptied(inside.copied())?;
        }
        let live = self.editor(change.area).look(path)?;
        let unknown = if let PathState::Unknown(why) = live { Some(why) } else { None };
        if let Some(why) =
            old.as_ref().and_then(Entry::left_out).or(unknown.filter(|why| *why != LeftOutReason::Discarded))
        {
            self.keep(Kept::unsaved(self.shown(change), why));
            return Ok(());
        }
        let lines = self.lines_chosen(change);
        let resolution = match (&old, &new, live) {
            (Some(old), Some(new), PathState::Other(live))
                if [old, new, &live].iter().all(|entry| entry.is_file()) =>
            {
                self.file(change, [old, new, &live], &lines)?
            }
            (_, _, live) => {
                self.findings.matched.extend(lines.iter().map(|(index, _)| index));
                other_than_file(old, new, live)
            }
        };
        self.resolve(change, resolution)
    }

    /// The line numbers that `--only` selects in this file, each with its index in [`Choice::only`].
    /// Empty if the whole file is selected.
    fn lines_chosen(&self, change: &Change) -> Vec<(usize, u32)> {
        let (path, only) = (self.shown(change), &self.rules.choice.only);
        let is_whole = only.iter().any(|only| only.line.is_none() && path.starts_with(&only.path));
        let lines = only.iter().enumerate().filter(|(_, only)| only.path == path && !is_whole);
        lines.filter_map(|(index, only)| Some((index, only.line?))).collect()
    }

    fn file(
        &mut self,
        change: &Change,
        [old, new, live]: [&Entry; 3],
        lines: &[(usize, u32)],
    ) -> Result<Resolution> {
        let (meta, is_meta_clean) = merge_meta([&old.meta, &new.meta, &live.meta]);
        let with =
            |body: &Body| Some(Entry { name: live.name.clone(), meta: meta.clone(), body: body.clone() });
        let (entry, conflict) = if live.has_same_content(new) && lines.is_empty() {
            (with(&old.body), None)
        } else if (old.has_same_content(new) || live.has_same_content(old)) && lines.is_empty() {
            (with(&live.body), None)
        } else {
            match self.merge_text(change, [old, new, live], lines)? {
                (Merged::Clean(text), view) if lines.is_empty() => {
                    if text == view.read(live)? {
                        (
                            Some(Entry {
                                meta: Meta { mtime: live.meta.mtime, ..meta.clone() },
                                ..live.clone()
                            }),
                            None,
                        )
                    } else {
                        self.note_detail(change, "merged with later edits, which stay");
                        (with(&view.make_file(text)?), None)
                    }
                }
                (Merged::Clean(text), view) => {
                    (Some(Entry { body: view.make_file(text)?, ..live.clone() }), None)
                }
                (Merged::Conflict(text), view) => {
                    (with(&view.make_file(text)?), Some("the same lines were edited since"))
                }
                (Merged::NotText, _) if lines.is_empty() => {
                    (with(&old.body), Some("it has changed since, and is not text"))
                }
                _ => return Ok(Resolution::Leave),
            }
        };
        Ok(
            match conflict
                .or((!is_meta_clean && lines.is_empty()).then_some("its mode or owner has changed again"))
            {
                Some(reason) => Resolution::Conflict(reason, entry),
                None if entry.as_ref() == Some(live) => Resolution::Leave,
                None if live.has_same_content(old)
                    && !live.has_same_content(new)
                    && meta.timeless() == live.meta.timeless() =>
                {
                    Resolution::Leave
                }
                None => Resolution::Set(entry),
            },
        )
    }

    /// Merges the three versions of a text file. Also returns the view in which to create the merged file.
    fn merge_text(
        &mut self,
        change: &Change,
        versions: [&Entry; 3],
        lines: &[(usize, u32)],
    ) -> Result<(Merged, Arc<FolderView>)> {
        let view = Arc::clone(self.editor(change.area).view());
        if versions.iter().any(|entry| !merge::is_small_file(entry)) {
            return Ok((Merged::NotText, view));
        }
        let texts = [change.old.read(versions[0])?, change.new.read(versions[1])?, view.read(versions[2])?];
        let texts = texts.each_ref().map(Vec::as_slice);
        let has_hunk = |(_, line): &&(usize, u32)| {
            matches!(merge::reverse(texts, &[*line]), Merged::Clean(_) | Merged::Conflict(_))
        };
        self.findings.matched.extend(lines.iter().filter(has_hunk).map(|(index, _)| index));
        let only = Vec::from_iter(lines.iter().map(|(_, line)| *line));
        Ok((self.merge(change, |clashes| merge::reverse_noting(texts, Scope::Hunks(&only), clashes)), view))
    }

    fn merge(&mut self, change: &Change, merge: impl FnOnce(&mut Vec<Clash>) -> Merged) -> Merged {
        let (mut clashes, path) = (Vec::new(), self.shown(change));
        let merged = merge(&mut clashes);
        self.findings.clashes.extend(clashes.into_iter().map(|clash| (path.clone(), clash)));
        merged
    }

    /// Makes `edit` to the live file, which is at `path` in `area`.
    pub(crate) fn edit_lines(&mut self, area: Area, path: TreePath, edit: &LineEdit) -> Result<()> {
        let view = Arc::clone(self.editor(area).view());
        let refuse = |why: &str| {
            Error::new(ErrorKind::UnknownPath, format!("{} {why}", edit.path))
                .with_hint("take back the whole file")
        };
        let live = view.entry(&path)?.filter(merge::is_small_file);
        let live = live.ok_or_else(|| refuse("is not there now as a text file"))?;
        let change = Change {
            area,
            subject: Subject::Path(path),
            old: Arc::clone(&view),
            new: Arc::clone(&view),
            round: 0,
            shared: BTreeSet::new(),
        };
        let (text, with) =
            (view.read(&live)?, |text| view.make_file(text).map(|body| Some(Entry { body, ..live.clone() })));
        let resolution = match self.merge(&change, |clashes| edit.merge_into(&text, clashes)) {
            Merged::Clean(merged) if merged == text => {
                return Err(Error::new(ErrorKind::NothingToUndo, "these lines have been taken back already"));
            }
            Merged::Clean(merged) if edit.removes_empty_file && merged == merge::byte_order_mark(&merged) => {
                Resolution::Set(None)
            }
            Merged::Clean(merged) => Resolution::Set(with(merged)?),
            Merged::Conflict(merged) => {
                Resolution::Conflict("the same lines were edited since", with(merged)?)
            }
            Merged::NotText | Merged::NoSuchHunk => {
                return Err(refuse("is not text in the same encoding now"));
            }
        };
        self.resolve(&change, resolution)
    }

    fn whole(&mut self, change: &Change, system: &str) -> Result<()> {
        let ([old, new], path) = (change.entries()?, change.subject.path());
        if let PathState::Unknown(why) = self.editor(change.area).look(path)? {
            self.keep(Kept::unsaved(self.shown(change), why));
            return Ok(());
        }
        let live = self.entry(change.area, path)?;
        let live = live.filter(|live| {
            !path.is_root() || self.editors[&change.area].0.view().snapshot.exists || !live.is_dir()
        });
        let view = Arc::clone(self.editor(change.area).view());
        let is_like = |side: &Arc<FolderView>, entry: &Option<Entry>| match (entry, &live) {
            (Some(entry), None) => Ok(!side.snapshot.exists && path.is_root() && entry.is_dir()),
            (Some(entry), Some(live)) if system == GIT && !entry.differs_only_in_times(live) => {
                let [then, now] =
                    [(side, entry), (&view, live)].map(|(view, root)| Arc::new(view.with_root(root.clone())));
                let is_harmless =
                    |subject: &Subject| matches!(subject, Subject::Git(_, Item::Objects | Item::Reflog(_)));
                Ok(differences(&then, &now, false)?.iter().all(is_harmless))
            }
            (Some(entry), Some(live)) => Ok(entry.differs_only_in_times(live)),
            (None, live) => Ok::<_, belay_base::error::Error>(live.is_none()),
        };
        let resolution = match self.rules.is_recovery || is_like(&change.new, &new)? {
            true => Resolution::Set(old.clone()),
            false if is_like(&change.old, &old)? => return Ok(()),
            false if system == GIT => Resolution::Conflict(
                "the repository has changed since, and can only go back whole",
                old.clone(),
            ),
            false => Resolution::Conflict(
                "the database has changed since, and can only go back whole",
                old.clone(),
            ),
        };
        let noun = if system == GIT { "repository" } else { "database" };
        self.note_detail(
            change,
            format!("{} the whole {system} {noun}", if old.is_some() { "restores" } else { "removes" }),
        );
        self.resolve(change, resolution)
    }

    /// Reverses `changes`, which are all items of one git repository.
    fn repository(&mut self, changes: &[&Change]) -> Result<()> {
        let (area, place) = (changes[0].area, changes[0].subject.path());
        let is_alike = |a: &&Change, b: &&Change| Arc::ptr_eq(&a.old, &b.old) && Arc::ptr_eq(&a.new, &b.new);
        let mut changes = changes.to_vec();
        changes.sort_by_key(|change| (Arc::as_ptr(&change.old), Arc::as_ptr(&change.new)));
        for group in changes.chunk_by(is_alike) {
            let (first, view) = (group[0], Arc::clone(self.editor(area).view()));
            let read = |view, entry: Option<Entry>| {
                Ok::<_, belay_base::error::Error>(
                    entry.map(|entry| Repository::read(view, &entry)).transpose()?.flatten(),
                )
            };
            let [old, new] = first.entries()?;
            let versions =
                (read(&first.old, old)?, read(&first.new, new)?, read(&view, self.entry(area, place)?)?);
            let (Some(old), Some(new), Some(live)) = versions else {
                let whole = Change { subject: Subject::Whole(place.clone(), GIT), ..first.clone() };
                self.whole(&whole, GIT)?;
                continue;
            };
            let staying = self.staying_checkouts(&live)?;
            let commits = Commits::new(self.history.host_path(area, place));
            let context = git::Context {
                overwrite: self.rules.choice.overwrite,
                time: Timestamp::now(),
                reason: &self.rules.reason.clone(),
                committed: &|commit, path| commits.find(commit, path),
                checkout_stays: &|pointer: &BStr| staying.iter().any(|own| own == pointer),
            };
            let item = |change: &&Change| {
                if let Subject::Git(_, item) = &change.subject { Some(item.clone()) } else { None }
            };
            let items = group.iter().filter_map(item).collect();
            let reversal = git::reverse((self.editor(area), place), [&old, &new], live, &items, &context)?;
            let has_changed = !reversal.changes.is_empty();
            if self.note_reversal(first, reversal) && has_changed {
                group.iter().for_each(|change| self.note_reversed(change));
            }
        }
        Ok(())
    }

    /// The paths of the `.git` files of the linked worktrees that will still hold files, given the plan so far.
    fn staying_checkouts(&mut self, live: &Repository) -> Result<Vec<bstr::BString>> {
        let mut staying = Vec::new();
        for name in live.worktrees().flatten() {
            let pointer = live.pointer_of(&name)?;
            let on_host = resolved(host_path(&pointer));
            let absolute = TreePath::machine_root().resolve(belay_base::path::path_bytes(&on_host));
            let mut is_there = on_host.exists();
            for shown in self.history.sandbox.tree_path_of(&on_host).into_iter().chain(absolute) {
                for (area, (editor, _)) in &mut self.editors {
                    let Some(path) = self.history.within(*area, std::slice::from_ref(&shown)).pop() else {
                        continue;
                    };
                    if editor.view().entry(&path)?.is_some_and(|entry| entry.is_file()) {
                        let checkout = editor.look(&path.parent().unwrap_or_default())?;
                        is_there = matches!(checkout, PathState::Directory { is_empty: false, .. });
                    }
                }
            }
            staying.extend(is_there.then_some(pointer));
        }
        Ok(staying)
    }
}

/// Decides what to do with a path that is not a regular file in at least one of the three versions.
fn other_than_file(old: Option<Entry>, new: Option<Entry>, live: PathState) -> Resolution {
    let is_like = |entry: &Option<Entry>| match (entry, &live) {
        (None, PathState::Nothing | PathState::Blocked) => true,
        (Some(entry), PathState::Other(live)) => {
            entry.has_same_content(live) && entry.meta.timeless() == live.meta.timeless()
        }
        _ => false,
    };
    let [was_directory, became_directory] =
        [&old, &new].map(|entry| entry.as_ref().filter(|entry| entry.is_dir()));
    match (was_directory, became_directory, &live) {
        (Some(was), Some(became), PathState::Directory { meta, .. }) => {
            match merge_meta([&was.meta, &became.meta, meta]) {
                (merged, _) if merged.timeless() == meta.timeless() => Resolution::Leave,
                (meta, true) => Resolution::Set(Some(Entry { meta, ..was.clone() })),
                (meta, false) => Resolution::Conflict(
                    "its mode or owner has changed again",
                    Some(Entry { meta, ..was.clone() }),
                ),
            }
        }
        // Either the deleted directory was created again, or the directory whose mode changed is gone.
        (Some(_), None, PathState::Directory { .. }) | (Some(_), Some(_), _) => Resolution::Leave,
        (_, _, PathState::Unknown(_)) | (None, Some(_), PathState::Directory { is_empty: true, .. }) => {
            Resolution::Set(old)
        }
        (_, _, PathState::Blocked) if old.is_some() => {
            Resolution::Conflict("a file has taken the place of a directory above it", old)
        }
        _ if is_like(&new) => Resolution::Set(old),
        _ if is_like(&old) => Resolution::Leave,
        (_, _, PathState::Nothing) => Resolution::Conflict("it was deleted since", old),
        _ if new.is_none() => Resolution::Conflict("it was created again since", old),
        _ => Resolution::Conflict("it has changed since", old),
    }
}

/// Reverses a change of mode, owner and extended attributes.
/// The flag is false if a later change to the same attribute conflicts.
fn merge_meta([old, new, live]: [&Meta; 3]) -> (Meta, bool) {
    fn pick<T: Clone + PartialEq>([old, new, live]: [&T; 3], is_clean: &mut bool) -> T {
        *is_clean &= old == new || live == new || live == old;
        if old == new { live } else { old }.clone()
    }
    let mut is_clean = true;
    let meta = Meta {
        mode: pick([&old.mode, &new.mode, &live.mode], &mut is_clean),
        uid: pick([&old.uid, &new.uid, &live.uid], &mut is_clean),
        gid: pick([&old.gid, &new.gid, &live.gid], &mut is_clean),
        xattrs: pick([&old.xattrs, &new.xattrs, &live.xattrs], &mut is_clean),
        mtime: old.mtime,
    };
    (meta, is_clean)
}
