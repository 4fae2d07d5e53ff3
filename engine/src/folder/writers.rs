//! Which host processes are writing to which files, from `/proc`. Other users' processes are not visible.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use rayon::prelude::*;
use rustix::fs::OFlags;

use crate::path::{TreePath, host_path, path_bytes};

pub(super) struct OpenForWriting {
    pub(super) path: TreePath,
    pub(super) pid: u32,
    pub(super) program: String,
}

/// Inodes that some process has mapped shared and writable. Such writes need not change any time.
///
/// Devices are not compared: btrfs and overlayfs report another one here than to `stat`.
pub(super) fn mapped_inodes() -> HashSet<u64> {
    pids()
        .into_par_iter()
        .flat_map_iter(|pid| writable_mappings(pid).into_iter().map(|(inode, _)| inode))
        .collect()
}

pub(super) struct Writers {
    /// Files whose writers would not notice them being replaced. Appending to a log is let be.
    pub(super) open: Vec<OpenForWriting>,
    /// As from [`mapped_inodes`].
    pub(super) mapped: HashSet<u64>,
}

/// Of the files under `root`.
pub(super) fn survey(root: &Path) -> Writers {
    let of_process = |pid: u32| {
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        let written = descriptors.filter_map(|fd| {
            let target = fs::read_link(fd.path()).ok().filter(|target| target.starts_with(root))?;
            let info = fs::read_to_string(format!("/proc/{pid}/fdinfo/{}", fd.file_name().display())).ok()?;
            let octal = info.lines().find_map(|line| line.strip_prefix("flags:"))?;
            let flags = OFlags::from_bits_retain(u32::from_str_radix(octal.trim(), 8).ok()?);
            (flags.intersects(OFlags::WRONLY | OFlags::RDWR) && !flags.contains(OFlags::APPEND))
                .then_some(target)
        });
        let (inodes, mapped): (Vec<u64>, Vec<PathBuf>) = writable_mappings(pid).into_iter().unzip();
        let paths = written.chain(mapped);
        let found = paths.filter_map(|path| {
            let path = TreePath::default().resolve(path_bytes(path.strip_prefix(root).ok()?))?;
            let program =
                fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default().trim().to_owned();
            Some(OpenForWriting { path, pid, program })
        });
        (found.collect::<Vec<_>>(), inodes)
    };
    let (open, mapped): (Vec<_>, Vec<_>) = pids().into_par_iter().map(of_process).unzip();
    Writers { open: open.into_iter().flatten().collect(), mapped: mapped.into_iter().flatten().collect() }
}

/// Without the kernel's threads, which on an idle host are most of them.
fn pids() -> Vec<u32> {
    let is_kernel = fs::read("/proc/2/stat")
        .is_ok_and(|stat| stat.starts_with(b"2 (kthreadd) ") && stat.split_str(" ").nth(3) == Some(b"0"));
    let threads =
        is_kernel.then(|| fs::read_to_string("/proc/2/task/2/children").ok()).flatten().unwrap_or_default();
    let threads: HashSet<u32> = threads.split(' ').filter_map(|pid| pid.parse().ok()).collect();
    let all = fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    all.filter(|pid| !threads.contains(pid)).collect()
}

fn writable_mappings(pid: u32) -> Vec<(u64, PathBuf)> {
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let mapping = |line: &[u8]| {
        let mut fields = line.splitn_str(6, " ").skip(1);
        matches!(fields.next()?, [_, b'w', _, b's']).then_some(())?;
        let inode = fields.nth(2)?.to_str().ok()?.parse().ok()?;
        Some((inode, host_path(fields.next()?.trim_ascii_start()).to_owned()))
    };
    maps.lines().filter_map(mapping).collect()
}
