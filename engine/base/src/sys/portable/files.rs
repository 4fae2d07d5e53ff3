//! Operations on files. The Linux module of this name says what each does.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{Dir, Timespec};
use rustix::io::Errno;

use crate::sys::abilities::Ability;

/// POSIX lets `sync` return before it is done.
pub const SYNCS_WHOLE_FILESYSTEM: bool = false;
/// APFS has been seen to report holes where a new file has data.
pub const TELLS_HOLES: bool = false;
/// macOS has room for 103 bytes in a socket's address. This leaves 23 for the socket's name.
const SHORT_PATH: usize = 80;
/// How far the clock that stamps files may be behind the exact one.
const CLOCK_TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

/// On macOS an `fsync` reaches only the drive's cache, and this empties that.
pub fn finish_syncing(root: BorrowedFd, _is_each_synced: bool) -> io::Result<()> {
    crate::sys::files::sync(&File::from(root.try_clone_to_owned()?))
}

pub fn file_clock() -> Timespec {
    rustix::time::clock_gettime(rustix::time::ClockId::Realtime) - CLOCK_TICK
}

pub fn make_fifo(parent: BorrowedFd, name: &[u8]) -> io::Result<()> {
    let name = CString::new(name)?;
    // SAFETY: the descriptor is open, and the name is a C string.
    let outcome = unsafe { libc::mkfifoat(parent.as_raw_fd(), name.as_ptr(), libc::S_IRUSR) };
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Only a container's layer has these.
pub fn make_whiteout(_: BorrowedFd, _: &[u8]) -> io::Result<()> {
    Err(Ability::Containers.refusal().into())
}

pub fn each_name(directory: BorrowedFd, visit: &mut dyn FnMut(&[u8]) -> bool) -> io::Result<()> {
    let entries = match Dir::read_from(directory) {
        Err(Errno::NOENT) => return Ok(()),
        entries => entries?,
    };
    for entry in entries.take_while(|entry| !matches!(entry, Err(Errno::NOENT))) {
        if !visit(entry?.file_name().to_bytes()) {
            break;
        }
    }
    Ok(())
}

/// Mounts have no ids, so only device numbers tell them apart.
pub fn mount_id(_: impl AsFd, _: &[u8]) -> Option<u64> {
    None
}

/// A long path goes through a link in a directory that only this user can enter.
pub fn with_short_path<T>(directory: &Path, with: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    if directory.as_os_str().len() <= SHORT_PATH {
        return with(directory);
    }
    // Not TMPDIR, which may be long itself.
    let private = tempfile::Builder::new()
        .prefix("belay")
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
        .tempdir_in("/tmp")?;
    let link = private.path().join("to");
    std::os::unix::fs::symlink(std::path::absolute(directory)?, &link).and_then(|()| with(&link))
}

/// What POSIX lacks, and macOS has calls for.
#[cfg(sys = "portable")]
mod lacking {
    use std::os::fd::BorrowedFd;

    use bstr::BString;
    use rustix::io::{Errno, Result};

    use crate::sys::files::Rename;

    pub fn rename(_: (BorrowedFd, &[u8]), _: (BorrowedFd, &[u8]), _: Rename) -> Result<()> {
        Err(Errno::OPNOTSUPP)
    }

    pub fn attributes(_: BorrowedFd, _: fn(&[u8]) -> bool) -> std::io::Result<Vec<(BString, BString)>> {
        Ok(Vec::new())
    }

    pub fn set_attribute(_: BorrowedFd, _: &[u8], _: Option<&[u8]>) -> Result<()> {
        Err(Errno::OPNOTSUPP)
    }
}
#[cfg(sys = "portable")]
pub use lacking::{attributes, rename, set_attribute};
