//! A folder's root: where it is, and whether it is still there.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::names::SandboxName;
use belay_base::path::{host_path, path_bytes};
use belay_tree::handles;
use bstr::BString;
use rustix::fs::CWD;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Root {
    path: BString,
    /// The mount point of the root's filesystem. Unlike a device number, it stays the same after a reboot.
    mount_point: BString,
    /// The inode and birth time of the root and of each ancestor, used to recognise these directories after a rename.
    identities: Vec<Option<(u64, SystemTime)>>,
}

impl Root {
    pub fn new(path: &Path) -> Result<Self> {
        let hint = "give the path of a directory that exists";
        let path = path
            .canonicalize()
            .doing(format_args!("track {}", path.display()))
            .map_err(|error| error.with_hint(hint))?;
        if !path.is_dir() {
            return Err(Error::usage(format!("{} is not a directory", path.display())).with_hint(hint));
        }
        Ok(Self {
            mount_point: path_bytes(top_of_mount(mount_point(&path))).into(),
            identities: path.ancestors().map(birth).collect(),
            path: path_bytes(&path).into(),
        })
    }

    pub fn path(&self) -> &Path {
        host_path(&self.path)
    }

    /// Opens the root. Returns `None` if the root was deleted, and an error if it was only moved or unmounted.
    pub fn open(&self, name: &SandboxName) -> Result<Option<OwnedFd>> {
        let path = self.path();
        let gone =
            |message: String, hint: String| Err(Error::new(ErrorKind::FolderGone, message).with_hint(hint));
        let recorded = host_path(&self.mount_point);
        if !mount_point(path).starts_with(recorded) {
            return gone(
                format!(
                    "the filesystem that holds {} is not mounted at {}",
                    path.display(),
                    recorded.display()
                ),
                format!(
                    "mount it again, or say where the folder is with `belay sandbox relocate {name} PATH`"
                ),
            );
        }
        match handles::open_dir(CWD, &self.path) {
            Ok(handle) => Ok(Some(handle)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => match self.renamed_to() {
                Some(new) => gone(
                    format!("{} was moved to {}", path.display(), new.display()),
                    format!(
                        "follow it with `belay sandbox relocate {name} {}`",
                        belay_base::quoting::quote(path_bytes(&new))
                    ),
                ),
                None => Ok(None),
            },
            Err(error) if path.symlink_metadata().is_ok_and(|found| !found.is_dir()) => gone(
                format!(
                    "{} is not a directory any more: {}",
                    path.display(),
                    belay_base::error::reason(&error)
                ),
                format!("move it away and rewind, or use `belay sandbox relocate {name} PATH`"),
            ),
            Err(error) => Err(error).doing(format_args!("open {}", path.display())),
        }
    }

    pub fn deleted(&self, name: &SandboxName) -> Error {
        Error::new(ErrorKind::FolderGone, format!("{} does not exist", self.path().display())).with_hint(format!(
            "`belay rewind {name}` brings it back; if it was moved, use `belay sandbox relocate {name} PATH`"
        ))
    }

    /// Whether the root is gone from its path because it was moved to `directory`.
    pub fn has_moved_to(&self, directory: &Path) -> bool {
        let known = self.identities.first().copied().flatten();
        known.is_some() && birth(directory) == known && self.path().symlink_metadata().is_err()
    }

    /// The root's new path, if it or an ancestor was renamed. Searches the siblings of the highest missing directory.
    fn renamed_to(&self) -> Option<PathBuf> {
        let (missing, known) =
            self.path().ancestors().zip(&self.identities).take_while(|(path, _)| !path.exists()).last()?;
        let mut siblings = std::fs::read_dir(missing.parent()?).ok()?.flatten().map(|entry| entry.path());
        let renamed = siblings.find(|path| known.is_some() && birth(path) == *known)?;
        Some(renamed.components().chain(self.path().strip_prefix(missing).ok()?.components()).collect())
    }
}

fn birth(path: &Path) -> Option<(u64, SystemTime)> {
    let metadata = path.symlink_metadata().ok()?;
    Some((metadata.ino(), metadata.created().ok()?))
}

/// The top of the filesystem that `path`, or its nearest ancestor that exists, is on.
fn mount_point(path: &Path) -> &Path {
    let mut devices =
        path.ancestors().filter_map(|path| Some((path, path.metadata().ok()?.dev()))).peekable();
    let device = devices.peek().map(|(_, device)| *device);
    devices.take_while(|(_, other)| Some(*other) == device).last().map_or(path, |(top, _)| top)
}

/// The real mount point at or above `path`. [`mount_point`] stops at the top of a btrfs subvolume, but a step can
/// delete a subvolume like any directory, which must not look like an unmount.
fn top_of_mount(path: &Path) -> &Path {
    let id = |path: &Path| belay_base::sys::files::mount_id(CWD, path_bytes(path));
    let own = id(path);
    path.ancestors().take_while(|above| own.is_some() && id(above) == own).last().unwrap_or(path)
}

/// A directory's device and inode.
pub type Identity = (u64, u64);

pub fn identity(path: &Path) -> Option<Identity> {
    path.symlink_metadata().ok().filter(|found| found.is_dir()).map(|found| (found.dev(), found.ino()))
}
