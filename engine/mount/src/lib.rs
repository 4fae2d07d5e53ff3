//! Mounts: live host folders in a machine, served as FUSE over the channel and saved by the folder code.
//!
//! The [`server`] keeps a [`share`] for each mount. A share answers [`requests`] through [`nodes`], which stand for
//! paths, and [`confined`], which keeps those paths inside the folder. The guest may [`cache`] what it is told.
//! Readers see mounts in a [`MachineTree`].

#[cfg(machines)]
mod body;
#[cfg(machines)]
mod cache;
#[cfg(machines)]
mod confined;
#[cfg(all(machines, any(test, fuzzing)))]
pub mod fuzz;
#[cfg(machines)]
mod listing;
#[cfg(machines)]
mod nodes;
#[cfg(machines)]
mod persist;
#[cfg(machines)]
mod requests;
mod saved;
#[cfg(machines)]
mod server;
#[cfg(machines)]
mod share;
#[cfg(all(machines, test))]
mod tests;
#[cfg(machines)]
mod watch;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use belay_base::error::{Error, Result};
use belay_base::path::{TreePath, host_path};
use belay_history::sandbox::Engine;
use belay_history::tracked::{FolderOptions, FolderSpec};
use belay_store::{Hash, Live, Store};
use belay_tree::files::{FileKind, Files};
use belay_wire::MountPoint;
use bstr::ByteSlice;
#[cfg(machines)]
pub use persist::Loaded;
use serde::{Deserialize, Serialize};
#[cfg(machines)]
pub use server::{Guest, Hold, HostEdits, Server};
/// A machine's files as its programs see them.
pub type MachineTree = belay_tree::mounted::MountedTree<belay_image::ext4::Ext4>;

/// The kernel's top-level directories, which a mount may not use on the host or in the guest.
const RESERVED: [&str; 3] = ["proc", "sys", "dev"];

/// A host folder, and the path at which a machine mounts it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Mount {
    #[serde(serialize_with = "belay_base::path::as_lossy_text")]
    pub host: PathBuf,
    #[serde(serialize_with = "TreePath::as_text")]
    pub guest: TreePath,
    pub read_only: bool,
}

impl Mount {
    /// Mounts `host` at the path where an agent finds its project.
    pub fn of_project(host: &Path) -> Self {
        Self {
            host: host.to_owned(),
            guest: TreePath::machine_root().join(&PROJECT_MOUNT[1..]),
            read_only: false,
        }
    }

    /// Parses `HOST:GUEST`, optionally followed by `:ro` or `:rw`.
    pub fn parse(text: &OsStr) -> Result<Self> {
        let bytes = text.as_encoded_bytes();
        let writable = bytes.strip_suffix(b":rw").unwrap_or(bytes);
        let (paths, read_only) = bytes.strip_suffix(b":ro").map_or((writable, false), |paths| (paths, true));
        let split =
            paths.rsplit_once_str(":").filter(|(host, guest)| !host.is_empty() && guest.starts_with(b"/"));
        match split.and_then(|(host, guest)| Some((host, TreePath::machine_root().resolve(guest)?))) {
            Some((host, guest)) => Ok(Self { host: host_path(host).to_owned(), guest, read_only }),
            None => Err(Error::usage(format!("{text:?} is not a mount"))
                .with_hint("write HOST:GUEST or HOST:GUEST:ro, with an absolute GUEST, as in .:/work")),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MountSpec {
    pub folder: FolderSpec,
    pub guest: TreePath,
    pub is_read_only: bool,
}

/// A mount's part of a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MountState {
    pub snapshot: Hash,
    /// The saved table of nodes. `None` if the guest has not mounted the folder yet.
    pub nodes: Option<Hash>,
}

impl MountState {
    pub fn mark_nodes(&self, store: &Store, live: &mut Live) -> Result<()> {
        self.nodes.map_or(Ok(()), |nodes| saved::Saved::mark(nodes, store, live))
    }
}

impl MountSpec {
    pub fn all(engine: &Engine, mounts: &[Mount], options: &FolderOptions) -> Result<Vec<Self>> {
        let spec = |mount: &Mount| {
            let folder = FolderSpec::new(&engine.host, &mount.host, options)?.hiding_our_own(&engine.host);
            Ok(Self { folder, guest: mount.guest.clone(), is_read_only: mount.read_only })
        };
        let specs = mounts.iter().map(spec).collect::<Result<Vec<_>>>()?;
        Self::check(&specs).map(|()| specs)
    }

    pub fn check(specs: &[Self]) -> Result<()> {
        for (index, spec) in specs.iter().enumerate() {
            let (host, guest) = (spec.folder.root.path(), &spec.guest);
            let tops =
                [host.iter().nth(1).map(OsStr::as_encoded_bytes), guest.parts().next().map(|top| &**top)];
            let is_reserved = |top: &Option<&[u8]>| {
                top.is_none_or(|top| RESERVED.iter().any(|name| name.as_bytes() == top))
            };
            if is_reserved(&tops[1]) || (is_reserved(&tops[0]) && !host.starts_with("/dev/shm")) {
                return Err(Error::usage(format!("cannot mount {} at {guest}", host.display()))
                    .with_hint("neither path may be / itself, or lie in /proc, /sys or /dev"));
            }
            let overlaps = |other: &&Self| {
                let root = other.folder.root.path();
                guest.starts_with(&other.guest)
                    || other.guest.starts_with(guest)
                    || host.starts_with(root)
                    || root.starts_with(host)
            };
            if let Some(other) = specs[..index].iter().find(overlaps) {
                return Err(Error::usage(format!("the mounts at {} and {guest} overlap", other.guest))
                    .with_hint("no mount may lie inside another, on the host or in the machine"));
            }
        }
        Ok(())
    }

    /// Fails if the image has a file or a symlink along the guest path, since the mount would end up somewhere else.
    pub fn check_place(&self, image: &Files) -> Result<()> {
        for path in self.guest.ancestors() {
            if image.find(&path, false)?.is_some_and(|node| node.kind != FileKind::Dir) {
                return Err(Error::usage(format!(
                    "cannot mount at {}: {path} is a file or a link",
                    self.guest
                ))
                .with_hint("give another path, or the one that the link leads to"));
            }
        }
        Ok(())
    }

    pub fn point(&self) -> MountPoint {
        MountPoint { path: self.guest.as_bytes().to_vec().into(), is_read_only: self.is_read_only }
    }

    pub fn describe(&self) -> Mount {
        Mount {
            host: self.folder.root.path().to_owned(),
            guest: self.guest.clone(),
            read_only: self.is_read_only,
        }
    }
}

/// Where the project is mounted in a machine that is created for an agent.
pub const PROJECT_MOUNT: &str = "/work";
