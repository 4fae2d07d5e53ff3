//! The files that processes have open, from `fuser`.
//!
//! It does not say what a file is open for, so each counts as open for writing, and as mapped.

use std::collections::HashSet;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::path::{TreePath, path_bytes};
use crate::sys::writers::{OpenForWriting, Writers};

/// How many paths one command is given.
const BATCH: usize = 500;

/// A file's path and inode.
type Listed = (PathBuf, u64);

/// Calls `visit` on all that is below `root` and on its filesystem.
pub(super) fn walk(root: &Path, visit: &mut dyn FnMut(&Path, &Metadata)) {
    let device = root.metadata().ok().map(|found| found.dev());
    let mut pending = vec![root.to_owned()];
    while let Some(directory) = pending.pop() {
        for entry in directory.read_dir().into_iter().flatten().flatten() {
            let (path, Ok(found)) = (entry.path(), entry.metadata()) else { continue };
            visit(&path, &found);
            pending.extend((found.is_dir() && Some(found.dev()) == device).then_some(path));
        }
    }
}

/// Adds each of `files` that is open to `found`, with its process. POSIX fixes only the form of the process ids that
/// `fuser` prints, so the list is halved until they belong to one file. `None` if `fuser` cannot be run.
fn find_users<'a>(files: &'a [Listed], found: &mut Vec<(&'a Listed, u32)>) -> Option<()> {
    let output =
        Command::new("fuser").args(files.iter().map(|(path, _)| path)).stdin(Stdio::null()).output().ok()?;
    output.status.code().filter(|code| *code <= 1)?;
    let printed = String::from_utf8_lossy(&output.stdout);
    let pids = HashSet::<u32>::from_iter(printed.split_whitespace().filter_map(|pid| pid.parse().ok()));
    match files {
        _ if pids.is_empty() => {}
        [file] => found.extend(pids.into_iter().map(|pid| (file, pid))),
        _ => files.chunks(files.len().div_ceil(2)).try_for_each(|half| find_users(half, found))?,
    }
    Some(())
}

pub fn survey(root: &Path, _idle: Option<&Path>) -> Writers {
    let (mut files, mut users) = (Vec::new(), Vec::new());
    walk(root, &mut |path, found| files.extend(found.is_file().then(|| (path.to_owned(), found.ino()))));
    let is_unknown = files.chunks(BATCH).try_for_each(|batch| find_users(batch, &mut users)).is_none();
    let open = |&((path, _), pid): &(&Listed, u32)| {
        let path = TreePath::default().resolve(path_bytes(path.strip_prefix(root).ok()?))?;
        Some(OpenForWriting { path, pid, is_stream: false, appends: false })
    };
    let mapped = users.iter().map(|((_, inode), _)| *inode).collect();
    Writers { open: users.iter().filter_map(open).collect(), deleted: Vec::new(), mapped, is_unknown }
}

/// All processes see the same files here.
pub fn survey_among(pids: Vec<u32>, _root: &Path, on_host: &Path) -> Writers {
    let mut writers = survey(on_host, None);
    writers.open.retain(|file| pids.contains(&file.pid));
    writers
}

pub fn mapped_inodes(root: &Path, idle: Option<&Path>) -> Option<HashSet<u64>> {
    Some(survey(root, idle)).filter(|writers| !writers.is_unknown).map(|writers| writers.mapped)
}
