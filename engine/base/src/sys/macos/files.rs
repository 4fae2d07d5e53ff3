//! Exchanging names, extended attributes and flags.
//!
//! An attribute `NAME` is saved as `user.NAME`, which is what Linux would call it.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use bstr::{BString, ByteSlice};
use rustix::fs::{self, RenameFlags, XattrFlags};
use rustix::io::{Errno, Result};

use super::access_list;
use crate::sys::files::Rename;
pub use crate::sys::portable::files::*;

const PREFIX: &[u8] = b"user.";
/// The attribute under which a file's flags are saved, as a decimal number.
const FLAGS: &[u8] = b"user.belay.flags";
/// Not the flags that lock a file, since a locked file could not be moved into its place.
const SAVED_FLAGS: u32 = libc::UF_HIDDEN | libc::UF_NODUMP;
/// The attribute under which a file's access list is saved, as text.
const ACCESS_LIST: &[u8] = b"user.belay.acl";
/// How the names of the attributes begin that the system sets by itself, or lets no program set.
const OF_THE_SYSTEM: [&str; 7] = [
    "com.apple.provenance",
    "com.apple.macl",
    "com.apple.rootless",
    "com.apple.system.",
    "com.apple.lastuseddate",
    "com.apple.decmpfs",
    "com.apple.metadata:kMDLabel_",
];

/// macOS has two numbers for what Linux calls `OPNOTSUPP`.
fn as_on_linux(error: Errno) -> Errno {
    if error == Errno::NOTSUP { Errno::OPNOTSUPP } else { error }
}

/// rustix makes this `renameatx_np`, with `RENAME_SWAP` or `RENAME_EXCL`.
pub fn rename(from: (BorrowedFd, &[u8]), to: (BorrowedFd, &[u8]), how: Rename) -> Result<()> {
    let flags = match how {
        // The driver for FAT takes this flag, and then overwrites.
        Rename::Exchange
            if fs::fstatfs(from.0)?.f_fstypename[..5] != b"apfs\0".map(|letter| letter as libc::c_char) =>
        {
            return Err(Errno::OPNOTSUPP);
        }
        Rename::Exchange => RenameFlags::EXCHANGE,
        Rename::NoReplace => RenameFlags::NOREPLACE,
    };
    fs::renameat_with(from.0, from.1, to.0, to.1, flags).map_err(as_on_linux)
}

/// Asks for the size first, since a resource fork can have any size, and is cut to the buffer's without an error.
fn read_whole(read: impl Fn(*mut libc::c_void, usize) -> isize) -> io::Result<Vec<u8>> {
    let length = |outcome: isize| usize::try_from(outcome).map_err(|_| io::Error::last_os_error());
    let mut bytes = vec![0; length(read(std::ptr::null_mut(), 0))?];
    if !bytes.is_empty() {
        let filled = length(read(bytes.as_mut_ptr().cast(), bytes.len()))?;
        bytes.truncate(filled);
    }
    Ok(bytes)
}

pub fn attributes(file: BorrowedFd, wanted: fn(&[u8]) -> bool) -> io::Result<Vec<(BString, BString)>> {
    let (descriptor, flags) = (file.as_raw_fd(), fs::fstat(file)?.st_flags & SAVED_FLAGS);
    let mut all = Vec::from_iter((flags != 0).then(|| (FLAGS.into(), flags.to_string().into())));
    all.extend(access_list::read(file).map(|text| (ACCESS_LIST.into(), text.into())));
    // SAFETY: the kernel writes at most `size` bytes.
    let names =
        match read_whole(|buffer, size| unsafe { libc::flistxattr(descriptor, buffer.cast(), size, 0) }) {
            // The filesystem has none, or this kind of file cannot have any.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOTSUP | libc::EPERM)) => Vec::new(),
            names => names?,
        };
    for name in names
        .split_inclusive(|byte| *byte == 0)
        .filter(|name| OF_THE_SYSTEM.iter().all(|own| !name.starts_with_str(own)))
    {
        let name = std::ffi::CStr::from_bytes_with_nul(name).map_err(io::Error::other)?;
        let saved_as = [PREFIX, name.to_bytes()].concat();
        if wanted(&saved_as) {
            // SAFETY: the name is a C string, and the kernel writes at most `size` bytes.
            let value = read_whole(|buffer, size| unsafe {
                libc::fgetxattr(descriptor, name.as_ptr(), buffer, size, 0, 0)
            })?;
            all.push((saved_as.into(), value.into()));
        }
    }
    Ok(all)
}

pub fn set_attribute(file: BorrowedFd, name: &[u8], value: Option<&[u8]>) -> Result<()> {
    if name == ACCESS_LIST {
        return access_list::write(file, value);
    }
    if name == FLAGS {
        let wanted: u32 = value.and_then(|digits| digits.to_str().ok()?.parse().ok()).unwrap_or(0);
        let flags = fs::fstat(file)?.st_flags & !SAVED_FLAGS | wanted & SAVED_FLAGS;
        // SAFETY: the descriptor is open.
        return if unsafe { libc::fchflags(file.as_raw_fd(), flags) } == 0 {
            Ok(())
        } else {
            Err(Errno::OPNOTSUPP)
        };
    }
    let name = name.strip_prefix(PREFIX).ok_or(Errno::OPNOTSUPP)?;
    match value {
        Some(value) => fs::fsetxattr(file, name, value, XattrFlags::empty()),
        None => fs::fremovexattr(file, name),
    }
    // A name from Linux may be too long, or not be UTF-8.
    .map_err(|error| {
        if matches!(error, Errno::NAMETOOLONG | Errno::INVAL) { Errno::OPNOTSUPP } else { as_on_linux(error) }
    })
}
