//! The mask: a small filesystem in memory that mirrors `/`, and is the root of a container.
//!
//! It lies between the layer and the real home, where its whiteouts hide paths even if they are created later. It also
//! has the files that belay adds, and stands in for a directory that cannot be part of an overlay.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use belay_directory::found::Stamp;
use rustix::fs::{CWD, FileType, Mode, mknodat};

/// Numbers are modes.
#[derive(Clone, PartialEq)]
pub(super) enum MaskEntry {
    Directory(u32),
    Whiteout,
    File(Cow<'static, [u8]>, u32),
    /// A copy of a host file, which is made again when the file's stamp changes.
    Copy(PathBuf, Stamp),
    Link(PathBuf),
}

/// The mask's entries, by their absolute path in the container.
#[derive(Default)]
pub(super) struct Mask(BTreeMap<PathBuf, MaskEntry>);

impl Mask {
    /// Adds `entry` unless its path is taken, and the missing directories above it.
    pub(super) fn add(&mut self, path: impl AsRef<Path>, entry: MaskEntry) {
        for above in path.as_ref().ancestors().skip(1) {
            self.0.entry(above.to_owned()).or_insert(MaskEntry::Directory(0o755));
        }
        self.0.entry(path.as_ref().to_owned()).or_insert(entry);
    }

    pub(super) fn add_text(&mut self, path: impl AsRef<Path>, text: impl Into<String>, mode: u32) {
        self.add(path, MaskEntry::File(text.into().into_bytes().into(), mode));
    }

    pub(super) fn get(&self, path: &Path) -> Option<&MaskEntry> {
        self.0.get(path)
    }

    /// Changes the directory `root`, which holds the mask `old`, to hold this one.
    pub(super) fn write(&self, root: &Path, old: &Self, home: &Path) -> io::Result<()> {
        let on_disk = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
        let is_directory = |entry: Option<&MaskEntry>| matches!(entry, Some(MaskEntry::Directory(_)));
        for (path, entry) in old.0.iter().rev().filter(|(path, entry)| self.get(path) != Some(entry)) {
            match is_directory(Some(entry)) {
                // Elsewhere a directory stays, since something may be mounted on it or from it.
                true if path.starts_with(home) && !is_directory(self.get(path)) => {
                    _ = fs::remove_dir(on_disk(path))
                }
                false if on_disk(path).symlink_metadata().is_ok_and(|own| !own.is_dir()) => {
                    fs::remove_file(on_disk(path))?
                }
                _ => {}
            }
        }
        let changed = self.0.iter().filter(|(path, entry)| old.get(path) != Some(entry));
        changed.map(|(path, entry)| (on_disk(path), entry)).try_for_each(|(path, entry)| create(&path, entry))
    }
}

fn create(path: &Path, entry: &MaskEntry) -> io::Result<()> {
    let set_mode = |mode: u32| fs::set_permissions(path, Permissions::from_mode(mode));
    match entry {
        MaskEntry::Directory(mode) => fs::create_dir_all(path).and_then(|()| set_mode(mode | 0o700)),
        _ if path.is_dir() && !path.is_symlink() => Ok(()),
        MaskEntry::Whiteout => Ok(mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), 0)?),
        MaskEntry::File(bytes, mode) => fs::write(path, bytes).and_then(|()| set_mode(*mode)),
        MaskEntry::Link(target) => symlink(target, path),
        // A file that the user cannot read, or that has just been deleted, is left out.
        MaskEntry::Copy(from, _) => match fs::copy(from, path).and_then(|_| from.metadata()?.modified()) {
            Ok(modified) => fs::File::open(path)?.set_modified(modified),
            Err(_) => Ok(()),
        },
    }
}
