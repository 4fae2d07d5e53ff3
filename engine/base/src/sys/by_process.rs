//! Finds the files that are being written by asking about each process, on a system that answers such questions.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::idle::Idle;
use super::processes;
use super::system::open_files::{
    can_tell, processor_time, sees_same_files, writable_mappings, written_files,
};
use super::writers::{OpenForWriting, Writers};
use crate::path::{TreePath, path_bytes};

/// Reading this many processes again takes no longer than noting that they were read.
const MAX_UNREMEMBERED: usize = 12;

/// What Linux adds to the path of a file that has been deleted.
pub(super) const DELETED: &str = " (deleted)";

/// A descriptor that is open for writing.
pub(super) struct Written {
    pub path: PathBuf,
    /// It is the standard output or error, and is not open for reading too.
    pub is_output: bool,
    pub appends: bool,
}

/// The inodes that some process has mapped shared and writable, including those below `_root`. A write through a mapping
/// may not update the file's times. `None` if the system would not tell.
///
/// Device numbers are ignored, because btrfs and overlayfs report different ones in `/proc` and in `stat`.
pub fn mapped_inodes(_root: &Path, idle: Option<&Path>) -> Option<HashSet<u64>> {
    let of_process = |pid| (Vec::new(), writable_mappings(pid).into_iter().map(|(inode, _)| inode).collect());
    can_tell().then(|| each_process(processes::all(), idle, of_process).1)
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

/// Finds the files under `root` that processes have open or mapped for writing.
///
/// The file `idle` keeps what need not be read again. A file that another program has since moved into `root` is then
/// only among the mapped inodes.
pub fn survey(root: &Path, idle: Option<&Path>) -> Writers {
    let mut writers = survey_of(processes::all(), root, root, idle);
    [&mut writers.open, &mut writers.deleted]
        .into_iter()
        .for_each(|files| files.retain(|file| sees_same_files(file.pid, root)));
    writers
}

/// Like [`survey`], for the processes `pids`, which see the host's directory `on_host` at `root`.
pub fn survey_among(pids: Vec<u32>, root: &Path, on_host: &Path) -> Writers {
    survey_of(pids, root, on_host, None)
}

fn survey_of(pids: Vec<u32>, root: &Path, on_host: &Path, idle: Option<&Path>) -> Writers {
    let of_process = |pid: u32| {
        let written = written_files(pid, root)
            .into_iter()
            .map(|own| (own.path, own.is_output || own.appends, own.appends));
        let (inodes, mapped): (Vec<u64>, Vec<PathBuf>) = writable_mappings(pid).into_iter().unzip();
        let paths = written.chain(mapped.into_iter().map(|path| (path, false, false)));
        let found = paths.filter_map(|(path, is_stream, appends)| {
            let path = TreePath::default().resolve(path_bytes(path.strip_prefix(root).ok()?))?;
            Some(OpenForWriting { path, pid, is_stream, appends })
        });
        (found.collect::<Vec<_>>(), inodes)
    };
    let (open, mapped) = each_process(pids, idle, of_process);
    let mut writers = Writers { open: Vec::new(), deleted: Vec::new(), mapped, is_unknown: !can_tell() };
    for file in open {
        let is_there = || on_host.join(file.path.relative()).symlink_metadata().is_ok();
        match file.path.name().strip_suffix(DELETED.as_bytes()).filter(|_| !is_there()) {
            Some(name) => {
                let path = file.path.parent().unwrap_or_default().join(name);
                writers.deleted.push(OpenForWriting { path, ..file });
            }
            None => writers.open.push(file),
        }
    }
    writers
}
