//! Which host processes are writing to which files, from `/proc`. Other users' processes are not visible.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use jiff::Timestamp;
use rayon::prelude::*;
use rustix::fs::OFlags;

use crate::path::{TreePath, host_path, path_bytes};
use crate::processes::{self, Process};
use crate::sandbox::Sandbox;

pub(super) struct OpenForWriting {
    pub(super) path: TreePath,
    pub(super) pid: u32,
    /// It appends, or prints to the file.
    pub(super) is_stream: bool,
}

/// Inodes that some process has mapped shared and writable. Such writes need not change any time.
///
/// Devices are not compared: btrfs and overlayfs report another one here than to `stat`.
pub(super) fn mapped_inodes() -> HashSet<u64> {
    processes::all()
        .into_par_iter()
        .flat_map_iter(|pid| writable_mappings(pid).into_iter().map(|(inode, _)| inode))
        .collect()
}

pub(super) struct Writers {
    pub(super) open: Vec<OpenForWriting>,
    /// Files that have been deleted, by the paths that they had.
    pub(super) deleted: Vec<OpenForWriting>,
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
            let is_output =
                flags.contains(OFlags::WRONLY) && ["1", "2"].iter().any(|own| fd.file_name() == *own);
            let is_stream = is_output || flags.contains(OFlags::APPEND);
            flags.intersects(OFlags::WRONLY | OFlags::RDWR).then_some((target, is_stream))
        });
        let (inodes, mapped): (Vec<u64>, Vec<PathBuf>) = writable_mappings(pid).into_iter().unzip();
        let paths = written.chain(mapped.into_iter().map(|path| (path, false)));
        let found = paths.filter_map(|(path, is_stream)| {
            let path = TreePath::default().resolve(path_bytes(path.strip_prefix(root).ok()?))?;
            Some(OpenForWriting { path, pid, is_stream })
        });
        (found.collect::<Vec<_>>(), inodes)
    };
    let (open, mapped): (Vec<_>, Vec<_>) = processes::all().into_par_iter().map(of_process).unzip();
    let mut writers =
        Writers { open: Vec::new(), deleted: Vec::new(), mapped: mapped.into_iter().flatten().collect() };
    for file in open.into_iter().flatten() {
        let is_there = || root.join(file.path.relative()).symlink_metadata().is_ok();
        match file.path.name().strip_suffix(b" (deleted)").filter(|_| !is_there()) {
            Some(name) => {
                let path = file.path.parent().unwrap_or_default().join(name);
                writers.deleted.push(OpenForWriting { path, ..file });
            }
            None => writers.open.push(file),
        }
    }
    writers
}

impl Sandbox {
    /// The files that are open for writing in processes which were there at `time`.
    pub(crate) fn written_since_before(&self, time: Timestamp) -> Vec<TreePath> {
        let is_older =
            |open: &OpenForWriting| Process::find(open.pid).is_some_and(|own| own.started_before(time));
        let mut paths = BTreeSet::new();
        for folder in self.spec.folders() {
            let open = survey(folder.spec.root.path()).open;
            paths.extend(open.into_iter().filter(is_older).map(|open| folder.place.below(&open.path)));
        }
        paths.into_iter().collect()
    }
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
