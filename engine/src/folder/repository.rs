//! A git directory that is outside its folder, as for a linked worktree. That directory is saved with the folder.

use belay_base::error::Result;
use belay_tree::git::{Checkout, WorktreeName};
use serde::{Deserialize, Serialize};

use super::{FolderSpec, Root};
use crate::sandbox::{Sandbox, Spec};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RepositorySpec {
    pub(crate) root: Root,
    /// The folder's name as a worktree of this repository.
    worktree: WorktreeName,
}

impl FolderSpec {
    /// The outside repository that the folder's `.git` points to, unless that repository is already recorded.
    pub(super) fn new_repository(&self) -> Option<Box<RepositorySpec>> {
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
}

impl Spec {
    /// The folder's name as a worktree of its repository.
    pub(crate) fn own_worktree(&self) -> WorktreeName {
        let Self::Folder(folder) = self else { return None };
        folder.repository.as_ref()?.worktree.clone()
    }
}

impl Sandbox {
    /// Updates the recorded repository, since the folder may have become a linked worktree, or its repository may have
    /// moved. The caller holds the lock.
    pub(super) fn follow_repository(&self) -> Result<()> {
        let Spec::Folder(folder) = &*self.current()?.spec else { return Ok(()) };
        let follow = |own| self.set_folder(0, FolderSpec { repository: Some(own), ..folder.clone() });
        folder.new_repository().map_or(Ok(()), follow)
    }
}
