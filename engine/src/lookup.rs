//! Finds the sandbox for a directory of the host. Commands, hooks, the dashboard and the MCP server all use this.

use std::path::Path;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::path::resolved;
use belay_store::lock::{Access, Lock};
use belay_tree::git::Checkout;

use crate::engine::Engine;
use crate::sandbox::{Sandbox, Spec};

impl Engine {
    /// The sandboxes whose folder or mount contains `directory`, the deepest root first. At equal depth, folders come
    /// before machines, and newer sandboxes before older ones.
    ///
    /// If a folder sandbox's root was renamed to `directory` or a directory above it, the sandbox is relocated there.
    pub fn sandboxes_holding(&self, directory: &Path) -> Result<Vec<Sandbox>> {
        let (directory, mut holders) = (resolved(directory), Vec::new());
        for sandbox in self.sandboxes()? {
            let sandbox = sandbox.follow_to(&directory)?;
            let root = sandbox.host_paths().into_iter().find(|root| directory.starts_with(root));
            holders.extend(
                root.map(|root| ((root.as_os_str().len(), sandbox.folder().is_some(), sandbox.id), sandbox)),
            );
        }
        holders.sort_by_key(|(rank, _)| std::cmp::Reverse(*rank));
        Ok(holders.into_iter().map(|(_, sandbox)| sandbox).collect())
    }

    /// The first of [`sandboxes_holding`](Self::sandboxes_holding).
    pub fn find_sandbox(&self, directory: &Path) -> Result<Option<Sandbox>> {
        Ok(self.sandboxes_holding(directory)?.into_iter().next())
    }

    /// Like [`find_sandbox`](Self::find_sandbox), but fails if no sandbox contains `directory`.
    pub fn sandbox_holding(&self, directory: &Path) -> Result<Sandbox> {
        self.find_sandbox(directory)?.ok_or_else(|| {
            Error::new(ErrorKind::UnknownSandbox, format!("no sandbox holds {}", directory.display()))
                .with_hint("name a sandbox, or track this folder with `belay init`")
        })
    }

    /// The sandbox that saves a step in `directory`. For a new worktree of a tracked repository, a sandbox is created.
    pub(crate) fn sandbox_for_step(&self, directory: &Path) -> Result<Option<Sandbox>> {
        if let Some(found) = self.find_sandbox(directory)? {
            return Ok(Some(found));
        }
        let linked = resolved(directory).ancestors().filter_map(Checkout::at).find(|own| own.name.is_some());
        let Some(checkout) = linked else { return Ok(None) };
        let sandboxes = self.sandboxes()?;
        let has_repository = |spec: &Spec| {
            spec.directories().iter().any(|own| checkout.repository.starts_with(own.spec.root.path()))
        };
        let Some(Spec::Folder(model)) = sandboxes
            .iter()
            .filter(|own| own.folder().is_some())
            .map(|own| &*own.spec)
            .find(|spec| has_repository(spec))
        else {
            return Ok(None);
        };
        // An agent's first tool calls in the worktree may arrive at the same time, and only one may create the sandbox.
        let _alone = Lock::take(&self.store.lock_path("worktrees"), Access::Exclusive, &*self.reporter)?;
        if let Some(found) = self.find_sandbox(directory)? {
            return Ok(Some(found));
        }
        let sandbox =
            self.create_folder(&self.name_for(&checkout.root, "")?, &checkout.root, &model.options)?;
        self.reporter.notice(&format!(
            "the worktree {} is now saved too, as {}",
            checkout.root.display(),
            sandbox.name
        ));
        Ok(Some(sandbox))
    }
}

impl Sandbox {
    /// Relocates a folder sandbox whose root was moved to `directory`, or to a directory above it.
    fn follow_to(self, directory: &Path) -> Result<Self> {
        let Spec::Folder(folder) = &*self.spec else { return Ok(self) };
        let is_gone = folder.root.path().symlink_metadata().is_err();
        let Some(root) = directory.ancestors().filter(|_| is_gone).find(|own| folder.root.has_moved_to(own))
        else {
            return Ok(self);
        };
        self.engine.reporter.notice(&format!(
            "{} has moved to {}, and its history follows it",
            self.name,
            root.display()
        ));
        self.relocate(root)
    }
}
