//! Rewinds a repository that is shared with worktrees outside the sandbox, and keeps what those have done.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;
use belay_base::path::{TreePath, host_path, resolved};
use belay_history::sandbox::Sandbox;
use belay_history::tracked::Tracked;
use belay_tree::editor::Editor;
use belay_tree::git::{DOT_GIT, Repository, WorktreeName};
use belay_tree::left_out::LeftOutReason;
use belay_tree::snapshot::{Body, Entry, Meta};
use belay_tree::sqlite::Additions;
use belay_tree::units;
use belay_tree::view::FolderView;

use crate::change::{Area, Change};
use crate::history::History;
use crate::planner::{Planner, Rules};
use crate::route::steps_between;
use crate::worktrees::{Versions, holders, read};

impl History<'_> {
    /// The worktrees of the live repository whose files are outside the sandbox.
    fn foreign_worktrees(&self, index: usize, live: &Repository) -> Result<BTreeSet<WorktreeName>> {
        let directory: &Tracked = &self.directories[index];
        let mut foreign = BTreeSet::new();
        for name in live.worktrees() {
            let is_own = match &name {
                _ if directory.is_repository() && name == self.sandbox.own_worktree() => true,
                Some(own) => {
                    let pointer = live.pointer_of(own)?;
                    let in_machine = TreePath::machine_root()
                        .resolve(&pointer)
                        .filter(|path| path.starts_with(&directory.place));
                    self.sandbox.tree_path_of(&resolved(host_path(&pointer))).is_some()
                        || (self.sandbox.capabilities().isolates_programs && in_machine.is_some())
                }
                None => !directory.is_repository(),
            };
            foreign.extend((!is_own).then_some(name));
        }
        Ok(foreign)
    }

    /// Drops the changes that belong to a worktree outside the sandbox. The new side of `changes` is the live state.
    pub(crate) fn without_foreign(&self, changes: Vec<Change>) -> Result<Vec<Change>> {
        let (versions, mut own) = (Versions::default(), Vec::new());
        for change in changes {
            let is_foreign = match (change.area, change.subject.repository()) {
                (Area::Saved(index), Some(repository)) => match &*versions.of(&change, repository)? {
                    Some([_, live]) => {
                        !self.foreign_worktrees(index, live)?.is_disjoint(&holders(&change.subject, &[live]))
                    }
                    None => false,
                },
                _ => false,
            };
            own.extend((!is_foreign).then_some(change));
        }
        Ok(own)
    }
}

/// The snapshot that one directory should have after a rewind from `live` to `target`, which is checkpoint
/// `number`. `None` means `target` itself.
///
/// The result differs from `target` only in repositories that are shared with worktrees outside the sandbox. There,
/// only the sandbox's own worktrees, their branches, and the changes of the sandbox's steps are rewound. `is_saved`
/// says that `live` has just been saved as head.
pub(crate) fn rewind_target(
    sandbox: &Sandbox,
    directory: &Tracked,
    [live, target]: [&Arc<FolderView>; 2],
    number: CheckpointNumber,
    is_saved: bool,
) -> Result<Option<FolderView>> {
    let mut candidates = Vec::new();
    find_shared(
        &TreePath::default(),
        (live, &live.snapshot.root),
        (target, Some(&target.snapshot.root)),
        directory.is_repository(),
        &mut candidates,
    )?;
    if candidates.is_empty() {
        return Ok(None);
    }
    let timeline = sandbox.timeline()?;
    let (history, area) = (History::new(sandbox, &timeline, is_saved)?, Area::Saved(directory.index));
    let mut shared = Vec::new();
    for path in candidates {
        let Some(repository) = read(live, &path)? else { continue };
        let foreign = history.foreign_worktrees(directory.index, &repository)?;
        shared.extend(
            (!foreign.is_empty() || directory.is_repository()).then_some((path, repository, foreign)),
        );
    }
    if shared.is_empty() {
        return Ok(None);
    }
    let mut by_steps = HashSet::new();
    for step in steps_between(sandbox, history.standing.head, number)? {
        let owned = history.owned(&step, &history.standing.stretches(&step))?;
        by_steps.extend(
            owned.changes.into_iter().filter(|change| change.area == area).map(|change| change.subject),
        );
    }
    let mut editor = Editor::new(Arc::new(live.with_snapshot(target.snapshot.clone())));
    let (all, mut left_out) = (Change::all(area, target, live, false)?, Vec::new());
    for (path, now, foreign) in shared {
        let Some(then) = read(target, &path)? else {
            let body = Body::LeftOut(LeftOutReason::GitWorktrees);
            editor.put(&path, Entry { name: path.name().into(), meta: Meta::default(), body }, live)?;
            left_out.push((path, LeftOutReason::GitWorktrees));
            continue;
        };
        let goes_back = |change: &&Change| {
            let is_own = |name: &WorktreeName| {
                !foreign.contains(name) && (name.as_ref().is_none_or(|name| now.linked.contains(name)))
            };
            let holding = holders(&change.subject, &[&then, &now]);
            let is_submodule =
                change.subject.repository().is_some_and(|own| *own != path) && !directory.is_repository();
            change.subject.path().starts_with(&path)
                && foreign.is_disjoint(&holders(&change.subject, &[&now]))
                && (holding.iter().any(is_own)
                    || by_steps.contains(&change.subject)
                    || is_submodule
                    || change.subject.is_git_objects())
        };
        let mut planner = Planner::new(&history, Rules::overwriting("belay: rewind"));
        planner.open(area, Arc::clone(live));
        planner.reverse(Vec::from_iter(all.iter().filter(goes_back).cloned()), Additions::Any)?;
        planner.remove_spares(area, target)?;
        editor.set(&path, planner.entry(area, &path)?, live)?;
    }
    let mut merged = editor.finish(target.snapshot.exists)?;
    merged.snapshot.left_out = [&target.snapshot.left_out[..], &left_out].concat();
    Ok(Some(merged))
}

/// Adds to `found` the git directories that differ between `live` and `target`, and have linked worktrees in `live`.
fn find_shared(
    path: &TreePath,
    (live, now): (&FolderView, &Entry),
    (target, then): (&FolderView, Option<&Entry>),
    is_shared: bool,
    found: &mut Vec<TreePath>,
) -> Result<()> {
    if !now.is_dir() || then.is_some_and(|then| then.differs_only_in_times(now) || then.left_out().is_some())
    {
        return Ok(());
    }
    let children = live.entries(&now.body)?;
    let has = |name: &str| children.iter().any(|child| child.name == name);
    if is_shared || path.name() == DOT_GIT || units::is_git_directory(has) {
        found.extend((is_shared || has("worktrees")).then(|| path.clone()));
        return Ok(());
    }
    for child in children.iter() {
        let then = then
            .map(|then| target.entry_below(then, &TreePath::default().join(&child.name)))
            .transpose()?
            .flatten();
        find_shared(&path.join(&child.name), (live, child), (target, then.as_ref()), false, found)?;
    }
    Ok(())
}
