//! Operations on files, with Linux's own calls.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use bstr::{BString, ByteSlice};
use rustix::buffer::spare_capacity;
use rustix::fs::{self, AtFlags, FileType, Mode, RawDir, RenameFlags, StatxFlags, Timespec, XattrFlags};
use rustix::io::{Errno, Result};

use crate::sys::files::Rename;

/// Whether [`finish_syncing`] can sync files that were not synced one by one.
pub const SYNCS_WHOLE_FILESYSTEM: bool = true;
/// Whether a hole that `lseek` reports surely has no data.
pub const TELLS_HOLES: bool = true;
/// The kernel's limit on the size of an extended attribute's value, and on the list of names.
const MAX_ATTRIBUTE: usize = 64 << 10;

/// Makes what was written below `root` durable. `is_each_synced` says that each file has had its `fsync`.
pub fn finish_syncing(root: BorrowedFd, is_each_synced: bool) -> io::Result<()> {
    if is_each_synced { Ok(()) } else { Ok(fs::syncfs(root)?) }
}

/// The current time by the clock that stamps files. No file that is written afterwards gets an earlier time.
pub fn file_clock() -> Timespec {
    rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse)
}

/// Fails with `OPNOTSUPP` or `INVAL` where the system or the filesystem has no such rename.
pub fn rename(from: (BorrowedFd, &[u8]), to: (BorrowedFd, &[u8]), how: Rename) -> Result<()> {
    let flags = match how {
        Rename::Exchange => RenameFlags::EXCHANGE,
        Rename::NoReplace => RenameFlags::NOREPLACE,
    };
    fs::renameat_with(from.0, from.1, to.0, to.1, flags)
}

pub fn make_fifo(parent: BorrowedFd, name: &[u8]) -> io::Result<()> {
    Ok(fs::mknodat(parent, name, FileType::Fifo, Mode::RUSR, 0)?)
}

/// Makes the file that stands for a deleted one in an overlay.
pub fn make_whiteout(parent: BorrowedFd, name: &[u8]) -> io::Result<()> {
    Ok(fs::mknodat(parent, name, FileType::CharacterDevice, Mode::empty(), 0)?)
}

/// Calls `visit` on each name in `directory`, until that returns false. A directory that has been deleted is empty.
// If this were inlined, the buffer would take stack space in every frame of a recursive caller.
#[inline(never)]
pub fn each_name(directory: BorrowedFd, visit: &mut dyn FnMut(&[u8]) -> bool) -> io::Result<()> {
    let mut buffer = [MaybeUninit::uninit(); 8 << 10];
    // A handle may be listed twice, but never by two threads at once.
    fs::seek(directory, fs::SeekFrom::Start(0))?;
    let mut entries = RawDir::new(directory, &mut buffer);
    while let Some(entry) = entries.next().filter(|entry| !matches!(entry, Err(Errno::NOENT))) {
        if !visit(entry?.file_name().to_bytes()) {
            break;
        }
    }
    Ok(())
}

/// The id of the mount that holds `name`. `None` before Linux 5.8.
pub fn mount_id(parent: impl AsFd, name: &[u8]) -> Option<u64> {
    let found =
        fs::statx(parent, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT, StatxFlags::MNT_ID)
            .ok()?;
    (found.stx_mask & StatxFlags::MNT_ID.bits() != 0).then_some(found.stx_mnt_id)
}

/// The extended attributes of `file` whose names are `wanted`, with their values.
pub fn attributes(file: BorrowedFd, wanted: fn(&[u8]) -> bool) -> io::Result<Vec<(BString, BString)>> {
    if matches!(fs::flistxattr_query(file), Ok(0) | Err(Errno::OPNOTSUPP)) {
        return Ok(Vec::new());
    }
    let (mut buffer, mut all) = (Vec::with_capacity(MAX_ATTRIBUTE), Vec::new());
    fs::flistxattr(file, spare_capacity(&mut buffer))?;
    for name in buffer.clone().split_str("\0").filter(|name| wanted(name)) {
        buffer.clear();
        fs::fgetxattr(file, name, spare_capacity(&mut buffer))?;
        all.push((name.into(), buffer.as_slice().into()));
    }
    Ok(all)
}

/// Sets an extended attribute, or removes it. Fails with `OPNOTSUPP` where there can be no such attribute.
pub fn set_attribute(file: BorrowedFd, name: &[u8], value: Option<&[u8]>) -> Result<()> {
    match value {
        Some(value) => fs::fsetxattr(file, name, value, XattrFlags::empty()),
        None => fs::fremovexattr(file, name),
    }
}

/// Calls `with` on a path to `directory` that is short enough for a socket's address, which has room for 107 bytes.
pub fn with_short_path<T>(directory: &Path, with: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let open = std::fs::File::open(directory)?;
    with(&super::path_of(&open))
}
