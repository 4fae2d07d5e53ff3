//! The host directories that a sandbox saves: a folder sandbox's root, its repository, or a machine's mounts.

use std::path::Path;
use std::sync::Arc;

use belay_base::error::{Error, Result};
use belay_base::names::SandboxName;
use belay_base::path::{TreePath, path_bytes, resolved};
use belay_directory::root::Root;
use belay_directory::{rules, scanner};
use belay_store::Store;
use belay_tree::git::{Checkout, WorktreeName};
use belay_tree::view::FolderView;
use serde::{Deserialize, Serialize};

use crate::host::Host;
use crate::state::State;

/// Which paths of a folder are saved. Patterns are in the syntax of `.gitignore`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FolderOptions {
    /// Patterns for the paths to leave out.
    pub exclude: Vec<String>,
    /// Patterns for cache directories to save, although caches are normally left out.
    pub include: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FolderSpec {
    pub root: Root,
    pub options: FolderOptions,
    /// For a mount: the paths of belay's own store and settings, if they are inside the mount.
    pub hidden: Vec<TreePath>,
    /// The git directory of a folder sandbox, if that directory is outside the folder.
    pub repository: Option<Box<RepositorySpec>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RepositorySpec {
    pub root: Root,
    /// The folder's name as a worktree of this repository.
    pub worktree: WorktreeName,
}

impl FolderSpec {
    pub fn new(host: &Host, path: &Path, options: &FolderOptions) -> Result<Self> {
        let spec =
            Self { root: Root::new(path)?, options: options.clone(), hidden: Vec::new(), repository: None };
        if spec.root.path().starts_with(&host.store) {
            return Err(Error::usage(format!("{} is inside belay's store", spec.root.path().display()))
                .with_hint("track another folder, or move the store with BELAY_HOME"));
        }
        spec.filters().map(|_| spec)
    }

    /// Hides belay's store and settings, both at their real paths and at the paths that reach them through symbolic
    /// links.
    pub fn hiding_our_own(self, host: &Host) -> Self {
        let own = host.settings.iter().chain([&host.store]);
        let spellings = own.flat_map(|path| {
            path.ancestors().map(move |top| resolved(top).join(path.strip_prefix(top).unwrap_or(path)))
        });
        let inside = |path: std::path::PathBuf| {
            TreePath::default().resolve(path_bytes(path.strip_prefix(self.root.path()).ok()?))
        };
        let mut hidden: Vec<TreePath> = spellings.filter_map(inside).collect();
        hidden.sort();
        hidden.dedup();
        Self { hidden, ..self }
    }

    /// Clears the hidden paths and the repository of an imported spec, and checks its patterns.
    /// The spec gets its root later.
    pub fn confine(&mut self) -> Result<()> {
        (self.hidden, self.repository) = (Vec::new(), None);
        self.filters().map(drop)
    }

    pub fn with_root(&self, path: &Path) -> Result<Self> {
        Ok(Self { root: Root::new(path)?, ..self.clone() })
    }

    /// The outside repository that the folder's `.git` points to, unless that repository is already recorded.
    pub fn new_repository(&self) -> Option<Box<RepositorySpec>> {
        let root = self.root.path();
        let checkout = Checkout::at(root).filter(|own| !own.repository.starts_with(root))?;
        // Switch repositories only if the recorded one is gone: a rewind must never write one repository's past into
        // another.
        let is_new =
            self.repository.as_ref().is_none_or(|known| match known.root.path() == checkout.repository {
                true => known.worktree != checkout.name,
                false => !known.root.path().exists(),
            });
        let root = is_new.then(|| Root::new(&checkout.repository).ok()).flatten()?;
        Some(Box::new(RepositorySpec { root, worktree: checkout.name }))
    }

    pub fn require_root(&self, name: &SandboxName) -> Result<std::os::fd::OwnedFd> {
        self.root.open(name)?.ok_or_else(|| self.root.deleted(name))
    }

    pub fn filters(&self) -> Result<scanner::Filters> {
        let FolderOptions { exclude, include } = &self.options;
        let (exclude, include) = (rules::Patterns::new(exclude)?, rules::Patterns::new(include)?);
        Ok(scanner::Filters { exclude, include, hidden: self.hidden.clone(), skips_credentials: false })
    }
}

#[derive(Clone)]
pub struct Tracked {
    /// The index of this directory among the snapshots of each checkpoint.
    pub index: usize,
    pub spec: FolderSpec,
    /// The sandbox path of this directory.
    pub place: TreePath,
    pub is_read_only: bool,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Root,
    /// A git directory that is outside the folder's root. Its `place` is its absolute path.
    Repository,
    Mount,
    /// A directory that holds a path outside the folder that a step named. It has no index.
    Outside,
}

impl Tracked {
    pub fn outside(spec: FolderSpec, place: TreePath) -> Self {
        Self { index: 0, spec, place, is_read_only: false, purpose: Purpose::Outside }
    }

    pub fn is_repository(&self) -> bool {
        self.purpose == Purpose::Repository
    }

    /// Whether this is a machine's mount, where the guest's file locks are separate from the host's.
    pub(crate) fn is_mount(&self) -> bool {
        self.purpose == Purpose::Mount
    }

    /// The `paths` that are in this directory, made relative to its root.
    pub fn own(&self, paths: &[TreePath]) -> Vec<TreePath> {
        paths.iter().filter_map(|path| path.strip_prefix(&self.place)).collect()
    }

    /// Fails if the directory was moved or unmounted. A directory that was really deleted passes.
    pub fn check_reach(&self, name: &SandboxName) -> Result<()> {
        self.spec.root.open(name).map(drop)
    }

    pub fn view(&self, store: &Arc<Store>, state: &State) -> Result<FolderView> {
        let snapshot = store.get_value(state.snapshot(self.index)?)?;
        Ok(FolderView::new(store, self.index, snapshot, Arc::default()))
    }
}
