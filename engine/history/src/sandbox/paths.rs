//! Converts between host paths and paths in a sandbox.

use std::path::{Path, PathBuf};

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::path::{TreePath, below_root, host_path, path_bytes};
use belay_catalog::evidence::Worktree;
use belay_tree::files::MAX_LINKS;
use belay_tree::git::Checkout;

use crate::sandbox::Sandbox;
use crate::tracked::Tracked;

impl Sandbox {
    /// The other sandboxes that share host paths with this one.
    pub fn overlapping(&self) -> Result<Vec<Self>> {
        let own = self.host_paths();
        let shares = |path: &PathBuf| own.iter().any(|root| path.starts_with(root) || root.starts_with(path));
        let mut others = self.engine.sandboxes()?;
        others.retain(|other| !other.is(self) && other.host_paths().iter().any(shares));
        Ok(others)
    }

    /// The path at which this sandbox's programs see the host's `directory`. `None` if it is outside the sandbox.
    pub fn place_of(&self, directory: &Path) -> Option<PathBuf> {
        self.shared_folders().iter().find_map(|folder| {
            let below = directory.strip_prefix(folder.spec.root.path()).ok()?;
            let root = self.host_root().unwrap_or(belay_base::path::host_path(folder.place.as_bytes()));
            Some(root.join(below).components().collect())
        })
    }

    /// The folders that the user works in too: all but a container's layer.
    pub fn shared_folders(&self) -> Vec<Tracked> {
        self.folders().into_iter().filter(|folder| !folder.is_layer()).collect()
    }

    /// The host paths of the [`shared_folders`](Self::shared_folders).
    pub fn host_paths(&self) -> Vec<PathBuf> {
        self.shared_folders().iter().map(|folder| folder.spec.root.path().to_owned()).collect()
    }

    /// Resolves a path that the user typed against the sandbox's root. A folder also accepts an absolute host path.
    /// In a container, a relative path starts at the project.
    pub fn path(&self, text: &Path) -> Result<TreePath> {
        let (root, relative) = match self.host_root() {
            Some(root) if text.is_absolute() => (TreePath::default(), below_root(root, text)),
            Some(_) => (TreePath::default(), Some(text)),
            None => match (self.backend.container(), text.strip_prefix("~")) {
                (Some(container), Ok(below)) => (container.home().clone(), Some(below)),
                (Some(_), _) if text.is_relative() => {
                    (self.shared_folders().swap_remove(0).place, Some(text))
                }
                _ => (TreePath::machine_root(), Some(text)),
            },
        };
        relative
            .and_then(|relative| root.resolve(path_bytes(relative)))
            .map(|path| self.through_real_links(path))
            .ok_or_else(|| {
                Error::new(ErrorKind::UnknownPath, format!("{} is outside {}", text.display(), self.name))
                    .with_hint(
                        "a relative path starts at a folder's root, a container's project, or a machine's /",
                    )
            })
    }

    /// Follows the links of the real home that a container sees. No checkpoint has those.
    fn through_real_links(&self, mut path: TreePath) -> TreePath {
        let Some(container) = self.backend.container() else { return path };
        let folders = self.folders();
        let target = |link: &TreePath| {
            let is_own = folders[1..].iter().any(|own| link.starts_with(&own.place))
                || folders[0].spec.root.path().join(link.relative()).symlink_metadata().is_ok();
            let target = container
                .real_home()
                .join(link.strip_prefix(container.home()).filter(|_| !is_own)?.relative())
                .read_link()
                .ok()?;
            if target.is_absolute() { TreePath::machine_root() } else { link.parent()? }
                .resolve(path_bytes(&target))
        };
        for _ in 0..MAX_LINKS {
            let above = Vec::from_iter(path.ancestors());
            match above.iter().rev().find_map(|link| Some(target(link)?.below(&path.strip_prefix(link)?))) {
                Some(next) => path = next,
                None => break,
            }
        }
        path
    }

    /// Like [`path`](Self::path), but also accepts an absolute path outside a folder, which a step may have changed.
    pub fn path_or_outside(&self, text: &Path) -> Result<TreePath> {
        let outside = || {
            TreePath::machine_root()
                .resolve(belay_base::path::path_bytes(text))
                .filter(|_| text.is_absolute())
        };
        self.path(text).or_else(|error| outside().ok_or(error))
    }

    /// Converts a host path to a sandbox path. `None` if the path is outside the sandbox's folder or mounts.
    pub fn tree_path_of(&self, path: &Path) -> Option<TreePath> {
        let folders = self.shared_folders();
        folders.iter().find_map(|folder| {
            folder.place.resolve(path_bytes(path.strip_prefix(folder.spec.root.path()).ok()?))
        })
    }

    /// Converts a path in one of a machine's mounts to a host path.
    pub fn host_path_of(&self, path: &Path) -> Option<PathBuf> {
        let folders = self.shared_folders();
        folders.iter().find_map(|folder| {
            Some(folder.spec.root.path().join(path.strip_prefix(host_path(folder.place.as_bytes())).ok()?))
        })
    }

    /// The linked worktree that holds a host directory. If there is none, the sandbox's own worktree.
    pub fn worktree_at(&self, directory: &Path) -> Worktree {
        let linked = directory.ancestors().filter_map(Checkout::at).find(|checkout| checkout.name.is_some());
        let root = self.host_root().unwrap_or(directory);
        match linked.or_else(|| Checkout::holding(directory).filter(|_| !directory.starts_with(root))) {
            Some(checkout) if !root.starts_with(&checkout.root) || root == checkout.root => {
                Worktree { root: self.tree_path_of(&checkout.root), name: checkout.name }
            }
            _ => Worktree { root: Some(TreePath::default()), name: self.own_worktree() },
        }
    }

    /// The root of the worktree that holds a host directory, if the directory is in this folder.
    pub fn worktree_of(&self, directory: &Path) -> Option<TreePath> {
        self.host_root()
            .filter(|root| directory.starts_with(root))
            .and_then(|_| self.worktree_at(directory).root)
    }
}
