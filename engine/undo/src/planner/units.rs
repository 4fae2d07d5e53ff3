//! Reverses the changes to a git repository, and to what can only go back whole, such as a database's directory.

use std::sync::Arc;

use belay_base::error::Result;
use belay_base::path::{TreePath, host_path, resolved};
use belay_tree::editor::PathState;
use belay_tree::git;
use belay_tree::git::{Commits, Item, Repository};
use belay_tree::snapshot::Entry;
use belay_tree::view::FolderView;
use bstr::BStr;
use jiff::Timestamp;

use super::{Planner, Resolution};
use crate::change::Change;
use crate::request::Kept;
use crate::subject::{GIT, Subject, differences};

impl Planner<'_> {
    pub(super) fn whole(&mut self, change: &Change, system: &str) -> Result<()> {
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
    pub(super) fn repository(&mut self, changes: &[&Change]) -> Result<()> {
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
