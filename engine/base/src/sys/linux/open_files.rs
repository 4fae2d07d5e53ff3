//! The files that one process has open, from `/proc`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use rustix::fs::OFlags;

use crate::path::host_path;
use crate::sys::by_process::Written;

pub(crate) fn can_tell() -> bool {
    Path::new("/proc/self/fd").exists()
}

/// A program in a container's fork, or in a check's copy, has other files at the same paths.
pub(crate) fn sees_same_files(pid: u32, root: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    identity(&Path::new(&format!("/proc/{pid}/root")).join(root.strip_prefix("/").unwrap_or(root)))
        .is_none_or(|own| Some(own) == identity(root))
}

pub(in crate::sys) fn written_files(pid: u32, root: &Path) -> Vec<Written> {
    let written = |fd: fs::DirEntry| {
        let path = fs::read_link(fd.path()).ok().filter(|path| path.starts_with(root))?;
        let info = fs::read_to_string(format!("/proc/{pid}/fdinfo/{}", fd.file_name().display())).ok()?;
        let octal = info.lines().find_map(|line| line.strip_prefix("flags:"))?;
        let flags = OFlags::from_bits_retain(u32::from_str_radix(octal.trim(), 8).ok()?);
        let is_output = flags.contains(OFlags::WRONLY) && ["1", "2"].iter().any(|own| fd.file_name() == *own);
        flags.intersects(OFlags::WRONLY | OFlags::RDWR).then_some(Written {
            path,
            is_output,
            appends: flags.contains(OFlags::APPEND),
        })
    };
    fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().filter_map(written).collect()
}

pub(crate) fn writable_mappings(pid: u32) -> Vec<(u64, PathBuf)> {
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let mapping = |line: &[u8]| {
        let mut fields = line.splitn_str(6, " ").skip(1);
        matches!(fields.next()?, [_, b'w', _, b's']).then_some(())?;
        let inode = fields.nth(2)?.to_str().ok()?.parse().ok()?;
        Some((inode, host_path(fields.next()?.trim_ascii_start()).to_owned()))
    };
    maps.lines().filter_map(mapping).collect()
}

/// The nanoseconds that all threads of `pid` have run. The kernel is asked directly, since `faketime` would answer too.
pub(crate) fn processor_time(pid: u32) -> Option<u64> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes only to the value that it is given.
    let failed = unsafe {
        libc::clock_getcpuclockid(pid as i32, &mut clock) != 0
            || libc::syscall(libc::SYS_clock_gettime, clock, &raw mut time) != 0
    };
    (!failed).then(|| time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}
