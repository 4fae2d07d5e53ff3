//! File operations through directory handles. No operation follows a symlink, so a symlink cannot lead one outside the
//! folder.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use belay_base::path::TreePath;
use belay_base::sys::files::{self, mode_from, mount_id, permissions_of};
use bstr::{BStr, BString, ByteSlice};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat, fchmod, fstat, openat, statat, unlinkat};
use rustix::io::Errno;
use unicode_normalization::UnicodeNormalization;

use super::snapshot::{FileTime, Meta};

const NO_FOLLOW: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);
const OWNER_ALL: u32 = 0o700;

pub fn open_dir(parent: impl AsFd, name: &[u8]) -> io::Result<OwnedFd> {
    Ok(openat(parent, name, OFlags::RDONLY | OFlags::DIRECTORY | NO_FOLLOW, Mode::empty())?)
}

pub fn open_below(root: &OwnedFd, path: &TreePath) -> io::Result<OwnedFd> {
    path.parts().try_fold(open_dir(root, b".")?, |parent, name| open_dir(parent, name))
}

/// Opens a file for reading. Does not block if the file has just been replaced by a pipe.
pub fn open_file(parent: impl AsFd, name: &[u8]) -> io::Result<File> {
    Ok(openat(parent, name, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | NO_FOLLOW, Mode::empty())?
        .into())
}

pub fn create_file(parent: impl AsFd, name: &[u8]) -> io::Result<File> {
    Ok(openat(
        parent,
        name,
        OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | NO_FOLLOW,
        Mode::RUSR | Mode::WUSR,
    )?
    .into())
}

pub fn stat(parent: impl AsFd, name: &[u8]) -> io::Result<Stat> {
    Ok(statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?)
}

pub fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// Lists the names in a directory, sorted.
pub fn names(directory: impl AsFd) -> io::Result<Vec<BString>> {
    names_if_few(directory, usize::MAX).map(Option::unwrap_or_default)
}

/// Like [`names`], but gives up with `None` on finding more than `limit` names.
pub fn names_if_few(directory: impl AsFd, limit: usize) -> io::Result<Option<Vec<BString>>> {
    let mut names = Vec::new();
    files::each_name(directory.as_fd(), &mut |name| {
        names.extend((name != b"." && name != b"..").then(|| BString::from(name)));
        names.len() <= limit
    })?;
    if names.len() > limit {
        return Ok(None);
    }
    names.sort_unstable();
    names.dedup();
    Ok(Some(names))
}

pub fn meta(stat: &Stat, xattrs: Vec<(BString, BString)>) -> Meta {
    let mtime = FileTime { seconds: stat.st_mtime, nanoseconds: stat.st_mtime_nsec as u32 };
    Meta { mode: permissions_of(stat), uid: stat.st_uid, gid: stat.st_gid, mtime, xattrs }
}

/// Whether a filesystem is mounted at `name`. A btrfs subvolume has its own device number, but is not a mount point.
pub fn is_mount_point(parent: impl AsFd, name: &[u8]) -> io::Result<bool> {
    let is_other_device = stat(&parent, name)?.st_dev != fstat(&parent)?.st_dev;
    Ok(is_other_device && mount_id(&parent, name).is_none_or(|own| Some(own) != mount_id(&parent, b".")))
}

/// Normalises a name, so that two names are equal if a filesystem that ignores case or Unicode normalisation would
/// treat them as the same.
pub fn folded(name: &[u8]) -> BString {
    match name.to_str() {
        Ok(text) if !text.is_ascii() => {
            text.nfd().flat_map(char::to_uppercase).nfd().collect::<String>().into()
        }
        _ => name.to_ascii_uppercase().into(),
    }
}

/// Lets the owner change a read-only directory, such as Go's module cache. Returns the old mode if it was changed.
pub fn make_writable(directory: &OwnedFd) -> io::Result<Option<Mode>> {
    let stat = fstat(directory)?;
    let user = rustix::process::geteuid();
    if permissions_of(&stat) & OWNER_ALL == OWNER_ALL || user.is_root() || stat.st_uid != user.as_raw() {
        return Ok(None);
    }
    fchmod(directory, mode_from(permissions_of(&stat) | OWNER_ALL))?;
    Ok(Some(Mode::from_raw_mode(stat.st_mode)))
}

/// Deletes whatever is at `name`, but nothing on another filesystem.
pub fn remove_all(parent: &OwnedFd, name: &BStr) -> io::Result<()> {
    match unlinkat(parent, name.as_bytes(), AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => return Ok(()),
        Err(Errno::ISDIR) => {}
        // POSIX gives this error for a directory, where Linux gives the other.
        Err(Errno::PERM) if kind(&stat(parent, name)?) == FileType::Directory => {}
        Err(error) => return Err(error.into()),
    }
    if is_mount_point(parent, name)? {
        return Err(io::ErrorKind::CrossesDevices.into());
    }
    // An overlay's work directory has mode 0, and so cannot be opened.
    let directory = open_dir(parent, name).or_else(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => {
            rustix::fs::chmodat(parent, name.as_bytes(), Mode::RWXU, AtFlags::empty())
                .map_err(|_| error)
                .and_then(|()| open_dir(parent, name))
        }
        _ => Err(error),
    })?;
    make_writable(&directory)?;
    names(&directory)?.iter().try_for_each(|child| remove_all(&directory, child.as_bstr()))?;
    Ok(unlinkat(parent, name.as_bytes(), AtFlags::REMOVEDIR)?)
}

/// Like [`remove_all`], but takes a path. Meant for directories that belay itself created.
pub fn remove_tree(path: &std::path::Path) -> io::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    remove_all(&File::open(parent)?.into(), name.as_encoded_bytes().as_bstr())
}
