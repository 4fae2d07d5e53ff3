//! Which host processes are writing to which files, from `/proc`. Other users' processes are not visible.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use rayon::prelude::*;
use rustix::fs::OFlags;

use super::idle::{Idle, processor_time};
use crate::path::{TreePath, host_path, path_bytes};
use crate::sys::processes;

/// Reading this many processes again takes no longer than noting that they were read.
const MAX_UNREMEMBERED: usize = 12;

pub struct OpenForWriting {
    pub path: TreePath,
    pub pid: u32,
    /// The process appends to the file, or has the file as its standard output or standard error.
    pub is_stream: bool,
    /// The kernel puts each of its writes at the file's end.
    pub appends: bool,
}

/// The inodes that some process has mapped shared and writable. A write through a mapping may not
/// update the file's times.
///
/// Device numbers are ignored, because btrfs and overlayfs report different ones in `/proc` and in `stat`.
pub fn mapped_inodes(idle: Option<&Path>) -> HashSet<u64> {
    let of_process = |pid| (Vec::new(), writable_mappings(pid).into_iter().map(|(inode, _)| inode).collect());
    each_process(processes::all(), idle, of_process).1
}

/// Gathers the open files and the mapped inodes that `read` finds of each process. The file `idle` keeps the inodes of
/// those that had no open file, and they are read again only once they have run.
fn each_process(
    pids: Vec<u32>,
    idle: Option<&Path>,
    read: impl Fn(u32) -> (Vec<OpenForWriting>, Vec<u64>) + Sync,
) -> (Vec<OpenForWriting>, HashSet<u64>) {
    let (mut before, mut now, mut active) =
        (idle.map(Idle::read).unwrap_or_default(), Idle::default(), Vec::new());
    for pid in pids {
        let time = idle.and_then(|_| processor_time(pid));
        match before.0.remove(&pid).filter(|(then, _)| Some(*then) == time) {
            Some(known) => drop(now.0.insert(pid, known)),
            None => active.push((pid, time)),
        }
    }
    let (mut open, mut mapped) =
        (Vec::new(), HashSet::from_iter(now.0.values().flat_map(|(_, inodes)| inodes.clone())));
    let is_due = active.len() > MAX_UNREMEMBERED;
    for (pid, time, (files, inodes)) in
        active.into_par_iter().map(|(pid, time)| (pid, time, read(pid))).collect::<Vec<_>>()
    {
        mapped.extend(&inodes);
        now.0.extend(time.filter(|_| files.is_empty()).map(|time| (pid, (time, inodes))));
        open.extend(files);
    }
    idle.filter(|_| is_due).into_iter().for_each(|file| now.write(file));
    (open, mapped)
}

#[derive(Default)]
pub struct Writers {
    pub open: Vec<OpenForWriting>,
    /// Deleted files that are still open for writing, with the paths that they had.
    pub deleted: Vec<OpenForWriting>,
    /// The same inodes that [`mapped_inodes`] returns.
    pub mapped: HashSet<u64>,
}

/// Finds the files under `root` that processes have open or mapped for writing.
pub fn survey(root: &Path) -> Writers {
    survey_remembering(root, None)
}

/// The file `idle` keeps what need not be read again. A file that another program has since moved into `root` is then
/// only among the mapped inodes.
pub fn survey_remembering(root: &Path, idle: Option<&Path>) -> Writers {
    // A program in a container's fork, or in a check's copy, has other files at the same paths.
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    let is_ours = |pid: u32| {
        identity(&Path::new(&format!("/proc/{pid}/root")).join(root.strip_prefix("/").unwrap_or(root)))
            .is_none_or(|own| Some(own) == identity(root))
    };
    let mut writers = survey_of(processes::all(), root, root, idle);
    [&mut writers.open, &mut writers.deleted]
        .into_iter()
        .for_each(|files| files.retain(|file| is_ours(file.pid)));
    writers
}

/// Like [`survey`], for the processes `pids`, which see the host's directory `on_host` at `root`.
pub fn survey_among(pids: Vec<u32>, root: &Path, on_host: &Path) -> Writers {
    survey_of(pids, root, on_host, None)
}

fn survey_of(pids: Vec<u32>, root: &Path, on_host: &Path, idle: Option<&Path>) -> Writers {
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
            flags.intersects(OFlags::WRONLY | OFlags::RDWR).then_some((
                target,
                is_stream,
                flags.contains(OFlags::APPEND),
            ))
        });
        let (inodes, mapped): (Vec<u64>, Vec<PathBuf>) = writable_mappings(pid).into_iter().unzip();
        let paths = written.chain(mapped.into_iter().map(|path| (path, false, false)));
        let found = paths.filter_map(|(path, is_stream, appends)| {
            let path = TreePath::default().resolve(path_bytes(path.strip_prefix(root).ok()?))?;
            Some(OpenForWriting { path, pid, is_stream, appends })
        });
        (found.collect::<Vec<_>>(), inodes)
    };
    let (open, mapped) = each_process(pids, idle, of_process);
    let mut writers = Writers { open: Vec::new(), deleted: Vec::new(), mapped };
    for file in open {
        let is_there = || on_host.join(file.path.relative()).symlink_metadata().is_ok();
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
