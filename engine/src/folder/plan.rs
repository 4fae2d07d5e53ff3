//! What must change to turn one snapshot of a folder into another. Planning touches nothing.

use std::collections::HashSet;

use bstr::{BString, ByteSlice};
use rayon::prelude::*;

use super::snapshot::{Body, Entry, Meta};
use super::view::FolderView;
use crate::agents;
use crate::error::Result;
use crate::path::TreePath;
use crate::store::Store;
use crate::timeline::RewindOptions;
use crate::tree::{LeftOut, LeftOutReason, pair_by_name};

#[derive(Default)]
pub(crate) struct Plan {
    /// Parents before children.
    pub(super) directories: Vec<DirectoryPlan>,
    pub(crate) left_alone: Vec<LeftOut>,
    swapped: HashSet<TreePath>,
}

/// A directory that stays, and what happens in it.
pub(super) struct DirectoryPlan {
    pub(super) path: TreePath,
    pub(super) meta: Meta,
    pub(super) swaps: Vec<Swap>,
    /// Files whose bytes are right, and whose mode, owner, attributes or time are not.
    pub(super) adjustments: Vec<Entry>,
}

/// A name whose whole subtree is created, replaced or removed.
pub(super) struct Swap {
    pub(super) name: BString,
    pub(super) old: Option<Entry>,
    pub(super) new: Option<Entry>,
}

struct Planner<'a> {
    live: &'a FolderView,
    target: &'a FolderView,
    options: &'a RewindOptions,
    sets_owners: bool,
    plan: Plan,
}

impl Plan {
    pub(crate) fn new(live: &FolderView, target: &FolderView, options: &RewindOptions) -> Result<Self> {
        let sets_owners = rustix::process::geteuid().is_root();
        let mut planner = Planner { live, target, options, sets_owners, plan: Self::default() };
        planner.directory(TreePath::default(), &live.snapshot.root, Some(&target.snapshot.root))?;
        let mut plan = planner.plan;
        let unknown = live.snapshot.left_out.iter().chain(&target.snapshot.left_out);
        let unknown = unknown.filter(|(_, reason)| *reason != LeftOutReason::Discarded);
        plan.left_alone.extend(unknown.map(|(path, reason)| LeftOut { path: path.clone(), reason: *reason }));
        plan.left_alone.sort();
        plan.left_alone.dedup_by(|a, b| a.path == b.path);
        Ok(plan)
    }

    /// Whether the file now at `path` is replaced or removed.
    pub(super) fn replaces(&self, path: &TreePath) -> bool {
        path.ancestors().any(|path| self.swapped.contains(&path))
    }

    pub(super) fn swaps(&self) -> impl Iterator<Item = &Swap> {
        self.directories.iter().flat_map(|directory| &directory.swaps)
    }

    /// Reads back all that is to be written and all that is to be deleted. Returns how many paths are written.
    pub(super) fn verify(&self, store: &Store) -> Result<u64> {
        fn count_verified(entry: &Entry, store: &Store) -> Result<u64> {
            if let Body::File { content, .. } = entry.body {
                content.verify(store).map_err(|error| error.within(entry.name.as_bstr()))?;
            }
            let below: Result<u64> =
                entry.children(store)?.par_iter().map(|child| count_verified(child, store)).sum();
            Ok(1 + below?)
        }
        let count =
            |entry: &Option<Entry>| entry.as_ref().map_or(Ok(0), |entry| count_verified(entry, store));
        self.swaps().collect::<Vec<_>>().par_iter().map(|swap| count(&swap.old).and(count(&swap.new))).sum()
    }
}

impl Planner<'_> {
    /// Without `new`, the directory is emptied of all that was saved.
    fn directory(&mut self, path: TreePath, old: &Entry, new: Option<&Entry>) -> Result<()> {
        let old_entries = self.live.entries(&old.body)?.to_vec();
        let new_entries =
            new.map(|new| self.target.entries(&new.body)).transpose()?.unwrap_or_default().to_vec();
        let index = self.plan.directories.len();
        let meta = new.unwrap_or(old).meta.clone();
        self.plan.directories.push(DirectoryPlan {
            path: path.clone(),
            meta,
            swaps: Vec::new(),
            adjustments: Vec::new(),
        });

        for (old, new) in pair_by_name(old_entries, new_entries, |entry| &entry.name) {
            let Some(name) = old.as_ref().or(new.as_ref()).map(|entry| entry.name.clone()) else { continue };
            let path = path.join(&name);
            let is_unknown_now = old.as_ref().is_some_and(is_unknown);
            let is_unknown_then = matches!(new, Some(Entry { body: Body::LeftOut(_), .. }));
            let is_same = old.as_ref().zip(new.as_ref()).is_some_and(|(old, new)| self.is_same(old, new));
            if is_unknown_now || is_unknown_then || is_same {
                continue;
            }
            let hooks = self.keeps_hooks(&path, old.as_ref(), new.as_ref())?.then_some(LeftOutReason::Hooks);
            if let Some(reason) = self.keeps_git(&name, old.as_ref())?.or(hooks) {
                self.plan.left_alone.push(LeftOut { path, reason });
                continue;
            }
            match (old, new) {
                (Some(old), Some(new)) if old.is_dir() && new.is_dir() => {
                    self.directory(path, &old, Some(&new))?
                }
                (Some(old), Some(new)) if old.body == new.body && matches!(new.body, Body::File { .. }) => {
                    self.plan.directories[index].adjustments.push(new);
                }
                (Some(old), new) if self.holds_what_must_stay(&path, &old)? => {
                    if new.is_some() {
                        self.plan
                            .left_alone
                            .push(LeftOut { path: path.clone(), reason: LeftOutReason::HoldsUnsaved });
                    }
                    self.directory(path, &old, None)?;
                }
                (old, new) => {
                    self.plan.swapped.insert(path);
                    self.plan.directories[index].swaps.push(Swap { name, old, new });
                }
            }
        }
        Ok(())
    }

    fn is_same(&self, old: &Entry, new: &Entry) -> bool {
        // Only root can give a file away, so for others a different owner alone is nothing to restore.
        let uid = if self.sets_owners { old.meta.uid } else { new.meta.uid };
        let old = Entry { meta: Meta { uid, ..old.meta.clone() }, ..old.clone() };
        if self.options.exact_times { old == *new } else { old.differs_only_in_times(new) }
    }

    fn holds_what_must_stay(&self, path: &TreePath, entry: &Entry) -> Result<bool> {
        for child in self.live.entries(&entry.body)?.iter() {
            let path = path.join(&child.name);
            if is_unknown(child)
                || self.keeps_hooks(&path, Some(child), None)?
                || self.keeps_git(&child.name, Some(child))?.is_some()
                || self.holds_what_must_stay(&path, child)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Without its hooks an agent would go on unsaved, and nobody would be told.
    fn keeps_hooks(&self, path: &TreePath, live: Option<&Entry>, target: Option<&Entry>) -> Result<bool> {
        let has_hooks = |view: &FolderView, entry: Option<&Entry>| match entry {
            Some(entry @ Entry { body: Body::File { size: ..=agents::MAX_SETTINGS, .. }, .. }) => {
                view.read(entry).map(|text| agents::has_hooks(&text))
            }
            _ => Ok(false),
        };
        Ok(agents::is_settings(path) && has_hooks(self.live, live)? && !has_hooks(self.target, target)?)
    }

    /// Linked worktrees share one repository, so rewinding it would take commits from the others.
    fn keeps_git(&self, name: &BString, live: Option<&Entry>) -> Result<Option<LeftOutReason>> {
        if name != ".git" {
            return Ok(None);
        }
        if self.options.keep_git {
            return Ok(Some(LeftOutReason::Git));
        }
        let Some(git) = live else { return Ok(None) };
        let is_shared = match self.live.entries(&git.body)?.iter().find(|entry| entry.name == "worktrees") {
            Some(worktrees) => !self.live.entries(&worktrees.body)?.is_empty(),
            None => false,
        };
        Ok(is_shared.then_some(LeftOutReason::GitWorktrees))
    }
}

fn is_unknown(entry: &Entry) -> bool {
    matches!(entry.body, Body::LeftOut(reason) if reason != LeftOutReason::Discarded)
}
