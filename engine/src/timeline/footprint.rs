//! The evidence that is kept with each step. An undo uses it to tell the step's changes from other changes.

use std::path::{Path, PathBuf};

use belay_base::path::{TreePath, host_path, path_bytes, resolved};
use belay_base::risk::{Effect, Risk, Targets};
use belay_tree::git::{Checkout, WorktreeName};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::folder::Recheck;
use crate::folder::outside::NotSaved;
use crate::sandbox::Sandbox;

/// A step that names more paths than this is treated as if it could have changed any path.
const MAX_NAMES: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Footprint {
    /// The sandbox paths that the step's command line says it changes. Each includes everything below it.
    pub(crate) names: Vec<TreePath>,
    /// This field and the next three mean the same as in [`Targets`].
    pub(crate) is_complete: bool,
    pub(crate) is_query: bool,
    pub(crate) inserts_nothing: bool,
    pub(crate) starts_background: bool,
    /// Whether the step kept running after its caller had moved on.
    pub(crate) is_background: bool,
    /// Whether the step ran on the host, in a folder that a machine has mounted.
    pub(crate) is_beside_machine: bool,
    /// The worktrees that the step ran in. Empty if that is not known.
    pub(crate) worktrees: Vec<Worktree>,
    /// The files that processes older than the step had open for writing when the step ended.
    pub(crate) logs: Vec<TreePath>,
    /// The paths outside the folder that the step names and that could not be saved.
    pub(crate) unsaved_outside: Vec<(TreePath, NotSaved)>,
    /// For a step that continues in the background: the checkpoint at which its agent stopped or its caller moved on.
    pub(crate) unattended_from: Option<u64>,
    /// When the checkpoint after the step was complete.
    pub(crate) saved_at: Option<Timestamp>,
}

impl Footprint {
    /// Whether the step ran in the worktree that has this root. `None` matches any worktree.
    pub(crate) fn ran_in(&self, worktree: Option<&TreePath>) -> bool {
        let mut roots = self.worktrees.iter().filter_map(|own| own.root.as_ref()).peekable();
        worktree.is_none_or(|here| {
            if roots.peek().is_none() { here.is_root() } else { roots.any(|root| root == here) }
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Worktree {
    /// The sandbox path of the worktree's root. `None` if the worktree is outside the sandbox.
    pub(crate) root: Option<TreePath>,
    pub(crate) name: WorktreeName,
}

impl Sandbox {
    /// What must be read again before a step, since the step may destroy a version that no watcher has reported.
    pub(crate) fn recheck_before(&self, risk: Risk, targets: &Targets, is_on_host: bool) -> Recheck {
        match risk.effect {
            Effect::Destructive => Recheck::Everything,
            _ if targets.paths.is_empty() => Recheck::Nothing,
            _ => Recheck::Files(self.footprint(targets, is_on_host).0.names),
        }
    }

    /// Builds a step's footprint. Also returns the paths outside the sandbox that the step names. If `is_on_host` is
    /// set, `targets` holds host paths.
    pub(crate) fn footprint(&self, targets: &Targets, is_on_host: bool) -> (Footprint, Vec<PathBuf>) {
        let on_host = |path: &Path| if is_on_host { Some(path.to_owned()) } else { self.host_path_of(path) };
        let mut paths = Vec::new();
        for target in &targets.paths {
            match on_host(&target.path).is_some_and(|path| path.is_dir()) && !target.names.is_empty() {
                true => paths.extend(target.names.iter().map(|name| target.path.join(name))),
                false => paths.push(target.path.clone()),
            }
        }
        if is_on_host {
            // A program may change a symbolic link or the link's target, so name both.
            let unlinked = |path: &PathBuf| {
                path.parent().zip(path.file_name()).map(|(parent, name)| resolved(parent).join(name))
            };
            paths = paths
                .iter()
                .flat_map(|path| [unlinked(path).unwrap_or_else(|| path.clone()), resolved(path)])
                .collect();
        }
        paths.sort();
        paths.dedup();
        let roots = Vec::from_iter(self.spec.directories().iter().map(|own| own.spec.root.path().to_owned()));
        let place = |path: &Path| match is_on_host {
            true => self.tree_path_of(path).or_else(|| {
                let is_in_repository = roots.iter().any(|root| path.starts_with(root));
                TreePath::machine_root().resolve(path_bytes(path)).filter(|_| is_in_repository)
            }),
            false => TreePath::machine_root().resolve(path_bytes(path)),
        };
        let covers_a_root =
            |path: &PathBuf| is_on_host && roots.iter().any(|root| root != path && root.starts_with(path));
        let is_complete = targets.is_complete && paths.len() <= MAX_NAMES && !paths.iter().any(covers_a_root);
        let mut footprint = Footprint {
            names: paths.iter().filter_map(|path| place(path)).take(MAX_NAMES).collect(),
            is_complete,
            is_query: targets.is_query,
            inserts_nothing: targets.inserts_nothing,
            starts_background: targets.starts_background,
            is_beside_machine: is_on_host && self.folder().is_none(),
            ..Footprint::default()
        };
        if self.folder().is_some() {
            let parents = Vec::from_iter(
                paths
                    .iter()
                    .filter(|path| self.tree_path_of(path).is_some())
                    .filter_map(|path| path.parent()),
            );
            let directories = targets.directories.iter().map(PathBuf::as_path);
            let places = if is_complete && !parents.is_empty() { parents } else { directories.collect() };
            for worktree in places.into_iter().map(|directory| self.worktree_at(&resolved(directory))) {
                footprint.worktrees.extend((!footprint.worktrees.contains(&worktree)).then_some(worktree));
            }
        }
        paths.retain(|path| place(path).is_none() && !covers_a_root(path));
        (footprint, paths)
    }

    /// The linked worktree that holds a host directory. If there is none, the sandbox's own worktree.
    fn worktree_at(&self, directory: &Path) -> Worktree {
        let linked = directory.ancestors().filter_map(Checkout::at).find(|checkout| checkout.name.is_some());
        let root = self.folder().unwrap_or(directory);
        match linked.or_else(|| Checkout::holding(directory).filter(|_| !directory.starts_with(root))) {
            Some(checkout) if !root.starts_with(&checkout.root) || root == checkout.root => {
                Worktree { root: self.tree_path_of(&checkout.root), name: checkout.name }
            }
            _ => Worktree { root: Some(TreePath::default()), name: self.spec.own_worktree() },
        }
    }

    /// The root of the worktree that holds a host directory, if the directory is in this folder.
    pub fn worktree_of(&self, directory: &Path) -> Option<TreePath> {
        self.folder()
            .filter(|root| directory.starts_with(root))
            .and_then(|_| self.worktree_at(directory).root)
    }

    /// Converts a host path to a sandbox path. `None` if the path is outside the sandbox's folder or mounts.
    pub fn tree_path_of(&self, path: &Path) -> Option<TreePath> {
        let folders = self.spec.folders();
        folders.iter().find_map(|folder| {
            folder.place.resolve(path_bytes(path.strip_prefix(folder.spec.root.path()).ok()?))
        })
    }

    /// Converts a path in one of a machine's mounts to a host path.
    fn host_path_of(&self, path: &Path) -> Option<PathBuf> {
        let folders = self.spec.folders();
        folders.iter().find_map(|folder| {
            Some(folder.spec.root.path().join(path.strip_prefix(host_path(folder.place.as_bytes())).ok()?))
        })
    }
}
