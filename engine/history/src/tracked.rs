//! The host directories that a sandbox saves: a folder sandbox's root, its repository, a machine's mounts, or a
//! container's project and layer.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use belay_base::error::{Error, Result};
use belay_base::names::SandboxName;
use belay_base::path::{TreePath, host_path, path_bytes, resolved};
use belay_base::sys::processes::{self, Process};
use belay_base::sys::writers::{self, OpenForWriting, Writers};
use belay_directory::root::Root;
use belay_directory::{rules, scanner};
use belay_store::Store;
use belay_tree::git::{Checkout, WorktreeName};
use belay_tree::view::FolderView;
use belay_tree::view::layer::Layer;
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
    /// The paths inside that a machine or a container must not see, such as belay's own store.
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
        self.hiding(host.settings.iter().chain([&host.store]))
    }

    pub fn hiding<'a>(self, paths: impl Iterator<Item = &'a std::path::PathBuf>) -> Self {
        let spellings = paths.flat_map(|path| {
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
        Ok(scanner::Filters {
            exclude,
            include,
            hidden: self.hidden.clone(),
            agent_state: rules::Patterns::new(&[])?,
            skips_credentials: false,
        })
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
    /// The container whose programs work in this directory, if it is a container's.
    pub enclosure: Option<Arc<dyn Enclosure>>,
}

/// What scanning and restoring need to know about a container.
pub trait Enclosure: Send + Sync {
    /// The container's first process. `None` unless the container is running.
    fn init(&self) -> Option<Process>;

    /// The home directory's path in the container.
    fn home(&self) -> &TreePath;

    /// The host directory that lies under the container's home.
    fn real_home(&self) -> &Path;

    /// The paths in the real home that the container does not see, relative to that home.
    fn hidden_in_home(&self) -> Vec<TreePath>;

    /// Patterns for the paths in the layer at which agents keep their own state.
    fn agent_state(&self) -> Vec<String>;
}

impl dyn Enclosure {
    /// The host's ids of the container's processes.
    pub fn pids(&self) -> Vec<u32> {
        self.init().map(|init| processes::descendants(init.pid())).unwrap_or_default()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Root,
    /// A git directory that is outside the folder's root. Its `place` is its absolute path.
    Repository,
    Mount,
    /// A container's [layer](belay_tree::view::layer). Its `place` is `/`.
    Layer,
    /// A directory that holds a path outside the folder that a step named. It has no index.
    Outside,
}

impl Tracked {
    pub fn outside(spec: FolderSpec, place: TreePath) -> Self {
        Self { index: 0, spec, place, is_read_only: false, purpose: Purpose::Outside, enclosure: None }
    }

    pub fn is_repository(&self) -> bool {
        self.purpose == Purpose::Repository
    }

    pub(crate) fn is_mount(&self) -> bool {
        self.purpose == Purpose::Mount
    }

    pub fn is_layer(&self) -> bool {
        self.purpose == Purpose::Layer
    }

    /// Whether belay and the sandbox's programs see each other's locks on the files here.
    pub(crate) fn shares_file_locks(&self) -> bool {
        !self.is_mount() && !self.is_layer()
    }

    pub(crate) fn filters(&self) -> Result<scanner::Filters> {
        let agent_state = self.enclosure.as_ref().filter(|_| self.is_layer()).map(|own| own.agent_state());
        Ok(scanner::Filters {
            agent_state: rules::Patterns::new(&agent_state.unwrap_or_default())?,
            ..self.spec.filters()?
        })
    }

    /// The host's ids of the container's processes that write to `path` or below it, or that work in it.
    pub fn users_in_container(&self) -> impl Fn(&TreePath) -> Vec<u32> {
        let pids = self.enclosure.as_ref().map(|own| own.pids()).unwrap_or_default();
        let open = if pids.is_empty() { Vec::new() } else { self.writers().open };
        let working =
            Vec::from_iter(pids.into_iter().filter_map(|pid| Some((pid, processes::directory_of(pid)?))));
        move |path| {
            let inside = self.place.below(path);
            let working = working.iter().filter(|(_, own)| own.starts_with(host_path(inside.as_bytes())));
            let writing = open.iter().filter(|file| file.path.starts_with(path));
            working.map(|(pid, _)| *pid).chain(writing.map(|file| file.pid)).collect()
        }
    }

    /// The files here that programs are writing to.
    pub(crate) fn writers(&self) -> Writers {
        self.writers_remembering(None)
    }

    /// Like [`writers`](Self::writers), without reading the host's processes that have not run since the last call.
    /// The sandbox's `directory` keeps which those are.
    pub(crate) fn writers_lately(&self, directory: &Path) -> Writers {
        self.writers_remembering(Some(&directory.join(format!("idle-{}", self.index))))
    }

    fn writers_remembering(&self, idle: Option<&Path>) -> Writers {
        let (root, place) = (self.spec.root.path(), host_path(self.place.as_bytes()));
        let mut all = if self.is_layer() { Writers::default() } else { writers::survey(root, idle) };
        if let Some(enclosure) = self.enclosure.as_ref().filter(|_| place != root) {
            let inside = writers::survey_among(enclosure.pids(), place, root);
            // An overlay gives a file another inode number than it has in the layer.
            let inode = |file: &OpenForWriting| {
                root.join(file.path.relative()).symlink_metadata().ok().map(|found| found.ino())
            };
            let is_here = |file: &OpenForWriting| !self.is_layer() || inode(file).is_some();
            all.mapped.extend(inside.open.iter().filter(|_| !inside.mapped.is_empty()).filter_map(inode));
            all.open.extend(inside.open.into_iter().filter(is_here));
            all.deleted.extend(inside.deleted);
        }
        all
    }

    /// The `paths` that are in this directory, made relative to its root.
    pub fn own(&self, paths: &[TreePath]) -> Vec<TreePath> {
        paths.iter().filter_map(|path| path.strip_prefix(&self.place)).collect()
    }

    /// Fails if the directory was moved or unmounted. A directory that was really deleted passes.
    pub fn check_reach(&self, name: &SandboxName) -> Result<()> {
        self.spec.root.open(name).map(drop)
    }

    /// The directory in a checkpoint, as programs saw it.
    pub fn view(&self, store: &Arc<Store>, state: &State) -> Result<FolderView> {
        self.shown(self.stored(store, state)?, 0)
    }

    /// The directory in a checkpoint, as it is on disk.
    pub fn on_disk(&self, store: &Arc<Store>, state: &State) -> Result<FolderView> {
        let stored = self.stored(store, state)?;
        Ok(if self.is_layer() { stored.with_snapshot(Layer::of(&stored, 0)?.raw) } else { stored })
    }

    pub(crate) fn stored(&self, store: &Arc<Store>, state: &State) -> Result<FolderView> {
        let snapshot = store.get_value(state.snapshot(self.index)?)?;
        Ok(FolderView::new(store, self.index, snapshot, Arc::default()))
    }

    /// Merges a layer with the real files that are stored with it. Other directories are shown as they are stored.
    pub(crate) fn shown(&self, stored: FolderView, rank: u64) -> Result<FolderView> {
        if !self.is_layer() {
            return Ok(stored);
        }
        let layer = Layer::of(&stored, rank)?;
        layer.merged(&stored, &layer.real)
    }
}
