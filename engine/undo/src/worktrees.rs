//! Decides which worktree a change to a repository belongs to.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::Arc;

use belay_base::error::Result;
use belay_base::path::{TreePath, host_path};
use belay_catalog::steps::Step;
use belay_tree::git;
use belay_tree::git::{Item, Repository, WorktreeName};
use belay_tree::snapshot::Entry;
use belay_tree::view::FolderView;

use crate::change::{Area, Change};
use crate::history::History;
use crate::subject::Subject;

pub(crate) type Pair = Rc<Option<[Repository; 2]>>;

/// The two versions of each repository in one slice, read once.
#[derive(Default)]
pub struct Versions(RefCell<HashMap<(Area, TreePath), Pair>>);

impl Versions {
    pub(crate) fn of(&self, change: &Change, repository: &TreePath) -> Result<Pair> {
        let key = (change.area, repository.clone());
        if let Some(known) = self.0.borrow().get(&key) {
            return Ok(Rc::clone(known));
        }
        let pair =
            Rc::new(read(&change.old, repository)?.zip(read(&change.new, repository)?).map(<[_; 2]>::from));
        self.0.borrow_mut().insert(key, Rc::clone(&pair));
        Ok(pair)
    }

    /// Whether git made this change in a worktree that the step did not run in.
    pub(crate) fn is_another_worktrees(
        &self,
        history: &History,
        step: &Step,
        change: &Change,
    ) -> Result<bool> {
        let Some(repository) = change.subject.repository() else { return Ok(false) };
        let pair = self.of(change, repository)?;
        let Some([old, new]) = &*pair else { return Ok(false) };
        let is_own = |name: &WorktreeName| match &step.footprint.worktrees[..] {
            [] => *name == history.sandbox.own_worktree(),
            known => known.iter().any(|worktree| worktree.name == *name),
        };
        let comes_or_goes = |name: &WorktreeName| {
            name.as_ref().is_some_and(|name| old.linked.contains(name) != new.linked.contains(name))
        };
        let is_others = |name: &WorktreeName| match name {
            // Removing a worktree's directory in the repository breaks that worktree. So the removal is taken back,
            // unless git removed the worktree cleanly.
            Some(own) if comes_or_goes(name) => {
                let has_checkout =
                    old.linked.contains(own) && host_path(&old.pointer_of(own).unwrap_or_default()).exists();
                !has_checkout && !step.line.to_lowercase().contains("worktree") && !is_own(name)
            }
            _ => !is_own(name) && old.was_used(new, name),
        };
        if old.linked.is_empty() && new.linked.is_empty() {
            return Ok(false);
        }
        let mut holding = holders(&change.subject, &[old, new]);
        if let Subject::Git(_, item @ (Item::Ref(_) | Item::Stash)) = &change.subject {
            let used = Vec::from_iter(
                new.worktrees().filter(|name| !comes_or_goes(name) && old.was_used(new, name)),
            );
            for name in &used {
                holding.extend(old.has_logged(new, name, item)?.then(|| name.clone()));
            }
            // Git keeps no reflog for a tag, so attribute the change to the worktrees in which git is known to have
            // run.
            if holding.is_empty() && !step.line.contains("git") && !used.iter().any(is_own) {
                holding.extend(used);
            }
        }
        Ok(holding.iter().any(is_others))
    }
}

pub(crate) fn read(view: &Arc<FolderView>, path: &TreePath) -> Result<Option<Repository>> {
    Ok(view
        .entry(path)?
        .filter(Entry::is_dir)
        .map(|entry| Repository::read(view, &entry))
        .transpose()?
        .flatten())
}

/// The worktrees that `subject` is private to, or that have it checked out as a branch in one of `versions`.
pub(crate) fn holders(subject: &Subject, versions: &[&Repository]) -> BTreeSet<WorktreeName> {
    let private = match subject {
        Subject::Git(_, Item::Worktree(name)) => Some(Some(name.clone())),
        Subject::Git(_, Item::Ref(path) | Item::Index(path) | Item::Reflog(path)) => git::private_to(path),
        Subject::GitFile(repository, path) => {
            path.strip_prefix(repository).and_then(|path| git::private_to(&path))
        }
        _ => None,
    };
    let has_it = |version: &Repository, name: &WorktreeName| matches!(subject, Subject::Git(_, Item::Ref(path)) if version.branch(name).as_ref() == Some(path));
    let checked_out =
        versions.iter().flat_map(|version| version.worktrees().filter(|name| has_it(version, name)));
    private.into_iter().chain(checked_out).collect()
}
