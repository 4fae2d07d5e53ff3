//! Plans the changes that turn one snapshot of a folder into another. Planning writes nothing.

use std::collections::{HashMap, HashSet};

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_store::Store;
use belay_tree::files::{LeftOut, pair_by_name};
use belay_tree::git::{self, DOT_GIT, Role};
use belay_tree::handles::folded;
use belay_tree::left_out::LeftOutReason;
use belay_tree::snapshot::{Body, Entry, Meta};
use belay_tree::units;
use belay_tree::view::FolderView;
use bstr::{BString, ByteSlice};
use rayon::prelude::*;

#[derive(Default)]
pub struct Plan {
    /// The directories that stay, with parents before their children.
    pub directories: Vec<DirectoryPlan>,
    pub left_alone: Vec<LeftOut>,
    swapped: HashSet<TreePath>,
    /// The lock files that git would take for the same swaps.
    pub git_locks: Vec<TreePath>,
    pub moves_a_branch: bool,
}

#[derive(Clone, Copy)]
pub struct Rules<'a> {
    /// Also restore a file that differs only in its modification time.
    pub exact_times: bool,
    pub keep_git: bool,
    /// Whether the given version of a path is an agent's settings file with belay's hooks in it.
    pub has_hooks: HasHooks,
    /// The paths that are not replaced because a program is using them, each with the reason to report, if any.
    pub spared: &'a HashMap<TreePath, Option<LeftOutReason>>,
    /// The programs that use the files keep running. The rewind then takes git's locks, and does not restore lock files
    /// that a checkpoint happened to save.
    pub programs_keep_running: bool,
    /// Whether a path exists. A filesystem that ignores case may find a spelling that is in no listing.
    pub is_taken: &'a dyn Fn(&TreePath) -> bool,
}

/// Swaps are made in this order, so that git never sees a ref without its objects, or misses a ref that is kept.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    AddObjects,
    Files,
    SetRefs,
    PackedRefs,
    RemoveRefs,
    RemoveObjects,
}

/// The changes inside a directory that is not itself replaced.
pub struct DirectoryPlan {
    pub path: TreePath,
    pub meta: Meta,
    pub swaps: Vec<Swap>,
    /// Files that have the right contents, but the wrong mode, owner, attributes or time.
    pub(crate) adjustments: Vec<Entry>,
    /// Pairs of a live name and its target name that differ only in a way that the filesystem ignores, such as case.
    /// The rest of the plan uses the live name.
    pub(crate) respellings: Vec<[BString; 2]>,
}

/// A name whose whole subtree is created, replaced or removed.
pub struct Swap {
    pub name: BString,
    pub old: Option<Entry>,
    pub new: Option<Entry>,
    pub phase: Phase,
}

struct Planner<'a> {
    live: &'a FolderView,
    target: &'a FolderView,
    rules: Rules<'a>,
    sets_owners: bool,
    plan: Plan,
}

impl Plan {
    pub fn new(live: &FolderView, target: &FolderView, rules: Rules) -> Result<Self> {
        let sets_owners = rustix::process::geteuid().is_root();
        let mut planner = Planner { live, target, rules, sets_owners, plan: Self::default() };
        planner.directory(TreePath::default(), &live.snapshot.root, Some(&target.snapshot.root), None)?;
        let mut plan = planner.plan;
        // Do not take a lock whose file the rewind removes. Either the git that made the file has exited, or it still
        // has the file open, which stops the rewind.
        plan.git_locks.retain(|path| !plan.swapped.contains(path));
        let unknown = live.snapshot.left_out.iter().chain(&target.snapshot.left_out);
        let unknown = unknown.filter(|(_, reason)| *reason != LeftOutReason::Discarded);
        plan.left_alone.extend(unknown.map(|(path, reason)| LeftOut { path: path.clone(), reason: *reason }));
        plan.left_alone.sort();
        plan.left_alone.dedup_by(|a, b| a.path == b.path);
        Ok(plan)
    }

    /// Whether the live file at `path` is replaced or removed.
    pub fn replaces(&self, path: &TreePath) -> bool {
        path.ancestors().any(|path| self.swapped.contains(&path))
    }

    /// Whether anything at or below `top` is created, replaced or removed.
    pub fn changes_below(&self, top: &TreePath) -> bool {
        self.replaces(top) || self.swapped.iter().any(|path| path.starts_with(top))
    }

    /// The directories that are replaced or removed, and those that are written to.
    pub fn touched_directories(&self) -> HashSet<TreePath> {
        self.swapped.iter().flat_map(TreePath::ancestors).collect()
    }

    /// The paths that are swapped or adjusted, and the directories that hold them.
    pub fn changed_paths(&self) -> Vec<TreePath> {
        let adjusted = self.directories.iter().flat_map(|own| {
            own.adjustments.iter().map(|entry| own.path.join(&entry.name)).chain([own.path.clone()])
        });
        self.swapped.iter().cloned().chain(adjusted).collect()
    }

    pub fn swaps(&self) -> impl Iterator<Item = &Swap> {
        self.directories.iter().flat_map(|directory| &directory.swaps)
    }

    /// Verifies that the store can read everything that the plan writes or deletes. Returns how many paths are written.
    pub fn verify(&self, store: &Store) -> Result<u64> {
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
    /// Plans the changes in the directory at `path`. If `new` is `None`, everything that was saved is removed from the
    /// directory. `git` is the enclosing git directory, if any.
    fn directory(
        &mut self,
        path: TreePath,
        old: &Entry,
        new: Option<&Entry>,
        git: Option<&TreePath>,
    ) -> Result<()> {
        let old_entries = self.live.entries(&old.body)?.to_vec();
        let mut new_entries =
            new.map(|new| self.target.entries(&new.body)).transpose()?.unwrap_or_default().to_vec();
        let is_git = |entries: &[Entry]| {
            units::is_git_directory(|name| entries.iter().any(|entry| entry.name == name))
        };
        let own_git =
            (path.name() == DOT_GIT || is_git(&old_entries) || is_git(&new_entries)).then(|| path.clone());
        let (git, index) = (own_git.as_ref().or(git), self.plan.directories.len());
        let meta = new.map_or_else(|| old.meta.clone(), |new| self.with_rights(new.clone(), Some(old)).meta);
        let respellings = self.spell_as_live(&path, &old_entries, &mut new_entries);
        self.plan.directories.push(DirectoryPlan {
            path: path.clone(),
            meta,
            swaps: Vec::new(),
            adjustments: Vec::new(),
            respellings,
        });

        for (old, new) in pair_by_name(old_entries, new_entries, |entry| &entry.name) {
            let Some(name) = old.as_ref().or(new.as_ref()).map(|entry| entry.name.clone()) else { continue };
            let (path, new) = (path.join(&name), new.map(|new| self.with_rights(new, old.as_ref())));
            let in_git = git.and_then(|git| path.strip_prefix(git));
            let is_git_lock =
                self.rules.programs_keep_running && in_git.is_some() && name.ends_with(b".lock");
            if is_git_lock && new.is_some() {
                continue;
            }
            let is_unknown_now = old.as_ref().is_some_and(is_unknown);
            let is_unknown_then = matches!(new, Some(Entry { body: Body::LeftOut(_), .. }));
            let is_same = old.as_ref().zip(new.as_ref()).is_some_and(|(old, new)| self.is_same(old, new));
            if is_unknown_now || is_unknown_then || is_same {
                continue;
            }
            let hooks = self.keeps_hooks(&path, old.as_ref(), new.as_ref())?.then_some(LeftOutReason::Hooks);
            let spared = self.rules.spared.get(&path);
            if let Some(reason) = self.keeps_git(&name).or(hooks).or(spared.copied().flatten()) {
                self.plan.left_alone.push(LeftOut { path, reason });
                continue;
            }
            match (old, new) {
                (Some(old), Some(new)) if spared.is_some() && old.meta.timeless() != new.meta.timeless() => {
                    self.plan.directories[index].adjustments.push(new);
                }
                _ if spared.is_some() => {}
                (Some(old), Some(new))
                    if old.is_dir() && new.is_dir() && !self.is_swapped_whole(&path, &old)? =>
                {
                    self.directory(path, &old, Some(&new), git)?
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
                    self.directory(path, &old, None, git)?;
                }
                (old, new) => {
                    let phase =
                        in_git.map_or(Phase::Files, |own| self.note_git_swap(&path, &own, new.is_some()));
                    self.plan.swapped.insert(path);
                    self.plan.directories[index].swaps.push(Swap { name, old, new, phase });
                }
            }
        }
        Ok(())
    }

    /// Renames each of `targets` whose name the filesystem treats as the name of a live entry, so that both are spelled
    /// alike. Returns the pairs of live name and target name.
    fn spell_as_live(
        &mut self,
        path: &TreePath,
        live: &[Entry],
        targets: &mut Vec<Entry>,
    ) -> Vec<[BString; 2]> {
        let has = |entries: &[Entry], name: &BString| {
            entries.binary_search_by(|entry| entry.name.cmp(name)).is_ok()
        };
        let (mut by_folded, mut respellings, mut clashes) = (None, Vec::<[BString; 2]>::new(), Vec::new());
        for Entry { name, .. } in targets.iter().filter(|entry| !has(live, &entry.name)) {
            let by_folded = by_folded.get_or_insert_with(|| {
                HashMap::<_, _>::from_iter(live.iter().map(|entry| (folded(&entry.name), &entry.name)))
            });
            match by_folded.get(&folded(name)).filter(|_| (self.rules.is_taken)(&path.join(name))) {
                Some(&own) if has(targets, own) || respellings.iter().any(|[from, _]| from == own) => {
                    clashes.push(name.clone())
                }
                Some(&own) => respellings.push([own.clone(), name.clone()]),
                None => {}
            }
        }
        targets.retain(|entry| !clashes.contains(&entry.name));
        let left =
            clashes.iter().map(|name| LeftOut { path: path.join(name), reason: LeftOutReason::SameName });
        self.plan.left_alone.extend(left);
        for [from, to] in &respellings {
            targets
                .iter_mut()
                .filter(|entry| entry.name == *to)
                .for_each(|entry| entry.name.clone_from(from));
        }
        targets.sort_by(|a, b| a.name.cmp(&b.name));
        respellings
    }

    /// Gives `target` the ACLs and capabilities of `live` if the target snapshot is too old to have saved them, so that
    /// the rewind does not remove them.
    fn with_rights(&self, mut target: Entry, live: Option<&Entry>) -> Entry {
        let live = live.filter(|live| !self.target.snapshot.has_rights && live.is_dir() == target.is_dir());
        live.into_iter().for_each(|live| target.meta.adopt_rights(&live.meta));
        target
    }

    /// Returns the phase for a swap inside a git directory, and records any lock that the swap needs. `own` is `path`
    /// relative to the git directory.
    fn note_git_swap(&mut self, path: &TreePath, own: &TreePath, stays: bool) -> Phase {
        let role = Role::of(own);
        let is_locked = matches!(role, Role::Refs | Role::Index) || own.as_bytes() == b"config";
        if is_locked && self.rules.programs_keep_running {
            self.plan.git_locks.push(
                path.parent()
                    .unwrap_or_default()
                    .join([path.name(), b".lock".as_bstr()].map(|part| part.as_bytes()).concat()),
            );
        }
        self.plan.moves_a_branch |=
            role == Role::Refs && git::split_worktree(own).1.as_bytes().starts_with(b"refs/heads/");
        match (role, stays) {
            (Role::Objects, true) => Phase::AddObjects,
            (Role::Objects, false) => Phase::RemoveObjects,
            (Role::Refs, _) if own.name() == "packed-refs" => Phase::PackedRefs,
            (Role::Refs | Role::Index, true) => Phase::SetRefs,
            (Role::Refs, false) => Phase::RemoveRefs,
            _ => Phase::Files,
        }
    }

    /// Whether the directory holds a database and is replaced in one exchange, so that a kill
    /// cannot leave it half replaced.
    fn is_swapped_whole(&self, path: &TreePath, live: &Entry) -> Result<bool> {
        let entries = self.live.entries(&live.body)?;
        let is_database = units::database_system(entries.iter().map(|entry| &**entry.name)).is_some();
        Ok(is_database && self.rules.programs_keep_running && !self.holds_what_must_stay(path, live)?)
    }

    fn is_same(&self, old: &Entry, new: &Entry) -> bool {
        // Only root can change a file's owner, so for other users a different owner alone is not a change to restore.
        let uid = if self.sets_owners { old.meta.uid } else { new.meta.uid };
        let old = Entry { meta: Meta { uid, ..old.meta.clone() }, ..old.clone() };
        if self.rules.exact_times { old == *new } else { old.differs_only_in_times(new) }
    }

    fn holds_what_must_stay(&self, path: &TreePath, entry: &Entry) -> Result<bool> {
        for child in self.live.entries(&entry.body)?.iter() {
            let path = path.join(&child.name);
            if is_unknown(child)
                || self.keeps_hooks(&path, Some(child), None)?
                || self.rules.spared.contains_key(&path)
                || self.keeps_git(&child.name).is_some()
                || self.holds_what_must_stay(&path, child)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether to keep the live file because it has belay's hooks and the target does not. Without the hooks, an agent
    /// would keep working with no checkpoints, and nobody would be told.
    fn keeps_hooks(&self, path: &TreePath, live: Option<&Entry>, target: Option<&Entry>) -> Result<bool> {
        let has_hooks = |view, entry: Option<&Entry>| {
            entry.map_or(Ok(false), |entry| (self.rules.has_hooks)(path, view, entry))
        };
        Ok(has_hooks(self.live, live)? && !has_hooks(self.target, target)?)
    }

    fn keeps_git(&self, name: &BString) -> Option<LeftOutReason> {
        (name == DOT_GIT && self.rules.keep_git).then_some(LeftOutReason::Git)
    }
}

fn is_unknown(entry: &Entry) -> bool {
    matches!(entry.body, Body::LeftOut(reason) if reason != LeftOutReason::Discarded)
}

/// Tells whether an entry at a path is an agent's settings file that lists belay's hooks.
pub type HasHooks = fn(&TreePath, &FolderView, &Entry) -> Result<bool>;
