//! Folder sandboxes: a host directory's files, with no isolation and no set-up.
//!
//! A [`scan`] finds what is there, and [`save`] makes a [`snapshot`] of it. To go back, [`mod@rewind`] makes a
//! [`plan`] from the live snapshot to the target's, and [`restore`] carries it out.

mod found;
pub(crate) mod handles;
mod materialize;
mod plan;
mod restore;
mod rewind;
mod root;
mod rules;
mod save;
mod scan;
pub(crate) mod snapshot;
mod view;
mod writers;

use std::path::Path;

pub(crate) use rewind::{left_alone, overlapping, recover, rewind};
use root::Root;
pub(crate) use save::{checkpoint, look};
use serde::{Deserialize, Serialize};
pub(crate) use view::{FolderView, same_subtree};

use crate::error::{Error, Result};
use crate::names::SandboxName;
use crate::sandbox::{Sandbox, SandboxState, Spec};

/// Patterns are in the syntax of `.gitignore`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FolderOptions {
    /// What to leave out.
    pub exclude: Vec<String>,
    /// Cache directories to save all the same.
    pub include: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FolderSpec {
    pub(crate) root: Root,
    options: FolderOptions,
}

impl FolderSpec {
    pub(crate) fn state(&self, name: &SandboxName) -> SandboxState {
        if self.require_root(name).is_ok() { SandboxState::Ready } else { SandboxState::Missing }
    }

    pub(crate) fn require_root(&self, name: &SandboxName) -> Result<std::os::fd::OwnedFd> {
        self.root.open(name)?.ok_or_else(|| self.root.deleted(name))
    }

    fn filters(&self) -> Result<scan::Filters> {
        let FolderOptions { exclude, include } = &self.options;
        Ok(scan::Filters { exclude: rules::Patterns::new(exclude)?, include: rules::Patterns::new(include)? })
    }
}

impl Sandbox {
    /// Points a folder sandbox at where its root is now. No file is touched.
    pub fn relocate(&self, path: &Path) -> Result<Self> {
        let _lock = self.lock()?;
        self.set_root(path)
    }

    fn set_root(&self, path: &Path) -> Result<Self> {
        let options = self.folder_spec()?.options;
        let spec =
            Spec::Folder(FolderSpec { root: Root::new(path, self.engine.store.directory())?, options });
        self.save_spec(&spec)?;
        Ok(Self { spec: spec.into(), ..self.clone() })
    }

    /// As the catalog has it now: the folder may have been relocated since this handle was made.
    pub(crate) fn folder_spec(&self) -> Result<FolderSpec> {
        match &*self.engine.sandbox_by_id(self.id)?.spec {
            Spec::Folder(spec) => Ok(spec.clone()),
            Spec::Machine(_) => {
                Err(Error::usage(format!("{} is a machine", self.name))
                    .with_hint("this is for folder sandboxes"))
            }
        }
    }
}
