//! Carries out a [`Plan`](crate::plan::Plan), in steps that lose nothing if they fail or are killed.
//!
//! 1. **Stage.** Write everything new under spare names beside where it belongs.
//! 2. **Swap.** Exchange names. What was there now has the spare name.
//! 3. **Inspect.** Scan what was moved aside, so that the caller can save whatever changed since the guard.
//! 4. **Finish.** Delete what was inspected, and set modes and times.
//!
//! Until the last step, [`Restore::roll_back`] returns to the old state.

use std::collections::HashSet;
use std::io;
use std::os::fd::OwnedFd;

use belay_base::error::{Context, Result, reason};
use belay_base::fault;
use belay_base::path::TreePath;
use belay_store::Store;
use belay_tree::handles;
use belay_tree::left_out::LeftOutReason;
use belay_tree::snapshot::{Body, Entry};
use belay_tree::view::FolderView;
use bstr::{BStr, ByteSlice};
use rayon::prelude::*;
use rustix::fs::{AtFlags, Mode, fchmod, renameat, unlinkat};
use rustix::io::Errno;

use crate::exchange::{exchange, halfway, respell};
use crate::found::{Found, FoundDir, What};
use crate::materialize::Materializer;
use crate::plan::{DirectoryPlan, Phase, Swap};
use crate::scanner::Scanner;
use crate::spare::{is_spare, spare};

pub struct Restore<'a> {
    writer: Materializer<'a>,
    /// The progress in each directory of the plan, in the same order.
    progress: Vec<Progress>,
    token: String,
}

/// The failures of [`Restore::finish`].
#[derive(Default)]
pub struct Problems {
    pub warnings: Vec<String>,
    /// The disk is full or gave an I/O error. The files may not be durable, and trying again may succeed.
    pub is_disk_failing: bool,
    /// The files whose attributes or name could not be restored.
    pub failed: Vec<TreePath>,
}

#[derive(Default)]
struct Progress {
    /// The directory's original mode, if the directory had to be made writable.
    locked_mode: Option<Mode>,
    /// The indexes of the swaps that were made.
    swapped: HashSet<usize>,
    aside: Vec<Found>,
}

impl<'a> Restore<'a> {
    pub fn new(writer: Materializer<'a>) -> Self {
        let progress = writer.plan.directories.iter().map(|_| Progress::default()).collect();
        Self { writer, progress, token: hex::encode(belay_base::names::random::<4>()) }
    }

    pub fn stage(&mut self) -> Result<()> {
        let (writer, token) = (&self.writer, &self.token);
        writer.plan.directories.par_iter().zip(&mut self.progress).try_for_each(
            |(directory, progress)| {
                if directory.swaps.is_empty() {
                    return Ok(());
                }
                let handle = open(writer, directory)?;
                let action = format!("write to {}", directory.path);
                progress.locked_mode = handles::make_writable(&handle).doing(&action)?;
                rustix::fs::accessat(&handle, ".", rustix::fs::Access::WRITE_OK, AtFlags::empty())
                    .doing(&action)?;
                directory.swaps.par_iter().enumerate().try_for_each(|(index, swap)| match &swap.new {
                    Some(new) => writer.create(&handle, &directory.path.join(spare(token, index)), new),
                    None => Ok(()),
                })
            },
        )?;
        // Sync before the swap, so that git cannot find an empty ref or object after a power cut.
        let writes_git = writer.plan.swaps().any(|swap| swap.phase != Phase::Files);
        if writes_git { writer.sync_rest().doing("sync the folder") } else { Ok(()) }
    }

    pub fn swap(&mut self) -> Result<()> {
        let directories = &self.writer.plan.directories;
        let mut order = Vec::new();
        for (place, directory) in directories.iter().enumerate() {
            order.extend(directory.swaps.iter().enumerate().map(|(index, swap)| (swap.phase, place, index)));
        }
        order.sort();
        for group in order.chunk_by(|a, b| a.1 == b.1) {
            let (directory, progress) = (&directories[group[0].1], &mut self.progress[group[0].1]);
            let handle = open(&self.writer, directory)?;
            for &(.., index) in group {
                let name = &directory.swaps[index].name;
                exchange(&handle, name, &spare(&self.token, index))
                    .doing(format_args!("replace {}", directory.path.join(name)))?;
                progress.swapped.insert(index);
            }
        }
        Ok(())
    }

    /// Scans the entries that were moved aside. Returns each entry that differs from the guard, with its original path.
    pub fn inspect(
        &mut self,
        scanner: &Scanner,
        sink: &dyn belay_store::Sink,
    ) -> Result<Vec<(TreePath, Entry)>> {
        let mut late = Vec::new();
        for (directory, progress) in self.writer.plan.directories.iter().zip(&mut self.progress) {
            if directory.swaps.is_empty() {
                continue;
            }
            let handle = open(&self.writer, directory)?;
            for (index, Swap { name, old, .. }) in directory.swaps.iter().enumerate() {
                let path = directory.path.join(name);
                let Some(mut found) = scanner.one(&handle, spare(&self.token, index).as_bstr(), &path)?
                else {
                    continue;
                };
                if !old
                    .as_ref()
                    .map_or(Ok(false), |old| matches_saved(&found, old, self.writer.store, true))?
                {
                    late.push((path, found.entry(sink)?));
                }
                progress.aside.push(found);
            }
        }
        Ok(late)
    }

    /// Deletes the replaced files and sets attributes. Failures are added to `problems` and do not stop the work,
    /// because the new files are already in place.
    pub fn finish(self, problems: &mut Problems) {
        let mut failed = Vec::new();
        let mut note = |action: String, outcome: io::Result<()>| {
            if let Err(error) = outcome {
                problems.is_disk_failing |=
                    matches!(Errno::from_io_error(&error), Some(Errno::IO | Errno::NOSPC));
                problems.warnings.push(format!("could not {action}: {}", reason(&error)));
            }
        };
        // Children first: deleting changes a directory's time, and its mode may forbid deleting.
        for (directory, progress) in self.writer.plan.directories.iter().zip(&self.progress).rev() {
            let path = &directory.path;
            let handle = match handles::open_below(self.writer.root, path) {
                Ok(handle) => handle,
                Err(error) => {
                    note(format!("open {path}"), Err(error));
                    continue;
                }
            };
            for found in &progress.aside {
                note(
                    format!("delete {}, which holds replaced files", path.join(&found.name)),
                    delete(&handle, found),
                );
            }
            for entry in &directory.adjustments {
                let adjusted = self.adjust(&handle, path, entry);
                failed.extend(adjusted.is_err().then(|| path.join(&entry.name)));
                note(format!("restore the attributes of {}", path.join(&entry.name)), adjusted);
            }
            for [from, to] in &directory.respellings {
                let renamed =
                    respell(&handle, [from, &spare(&self.token, usize::MAX), to].map(|name| name.as_slice()));
                failed.extend(renamed.is_err().then(|| path.join(to)));
                note(format!("rename {} to {to}", path.join(from)), renamed);
            }
            note(
                format!("restore the attributes of {path}"),
                self.writer.set_meta(&handle, path, &directory.meta),
            );
            if !directory.swaps.is_empty() || !directory.respellings.is_empty() {
                note(format!("sync {path}"), self.writer.sync_one(&handle));
            }
        }
        note("sync the folder".to_owned(), self.writer.sync_rest());
        problems.failed = failed;
    }

    /// Sets a file's attributes. A file with a hard link outside the folder, as in pnpm's store, is replaced by a copy,
    /// because belay must not change the file outside.
    fn adjust(&self, parent: &OwnedFd, path: &TreePath, entry: &Entry) -> io::Result<()> {
        let file = handles::open_file(parent, &entry.name)?;
        if rustix::fs::fstat(&file)?.st_nlink == 1 || !matches!(entry.body, Body::File { link: None, .. }) {
            return self.writer.set_meta(file, &entry.name, &entry.meta);
        }
        let copy = spare(&self.token, usize::MAX);
        let replaced = self.writer.create(parent, &path.join(&copy), entry).map_err(io::Error::from);
        let replaced =
            replaced.and_then(|()| Ok(renameat(parent, copy.as_bytes(), parent, entry.name.as_bytes())?));
        replaced.and(handles::remove_all(parent, copy.as_bstr()))
    }

    /// Reverses the swaps and deletes the staged files. If another process has written to an entry that was swapped in,
    /// this fails and does not delete that entry.
    pub fn roll_back(self, scanner: &Scanner) -> Result<()> {
        for (directory, progress) in self.writer.plan.directories.iter().zip(&self.progress).rev() {
            if directory.swaps.is_empty() {
                continue;
            }
            let handle = open(&self.writer, directory)?;
            for (index, swap) in directory.swaps.iter().enumerate() {
                let spare = spare(&self.token, index);
                let action = format!("put back {}", directory.path.join(&swap.name));
                if handles::stat(&handle, &halfway(&spare)).is_ok() {
                    return Err(io::Error::other("it was moved in part")).doing(&action);
                }
                if progress.swapped.contains(&index) {
                    exchange(&handle, &swap.name, &spare).doing(&action)?;
                    let is_ours = |found| {
                        swap.new
                            .as_ref()
                            .map_or(Ok(false), |new| matches_saved(&found, new, self.writer.store, false))
                    };
                    if !scanner
                        .one(&handle, spare.as_bstr(), &directory.path.join(&swap.name))?
                        .map_or(Ok(true), is_ours)?
                    {
                        return Err(io::Error::other("it was written to meanwhile")).doing(&action);
                    }
                }
                if handles::stat(&handle, &spare).is_ok() {
                    handles::remove_all(&handle, spare.as_bstr()).doing(&action)?;
                }
            }
            if let Some(mode) = progress.locked_mode {
                fchmod(&handle, mode).doing(format_args!("restore the mode of {}", directory.path))?;
            }
        }
        Ok(())
    }
}

fn open(writer: &Materializer, directory: &DirectoryPlan) -> Result<OwnedFd> {
    handles::open_below(writer.root, &directory.path).doing(format_args!("open {}", directory.path))
}

/// The entries with spare names that killed rewinds have left. Searches only directories where
/// `live` and `target` differ.
pub fn spares(live: &FolderView, target: &FolderView) -> Result<Vec<TreePath>> {
    let (mut found, mut pending) = (Vec::new(), vec![(TreePath::default(), live.snapshot.root.clone())]);
    while let Some((path, entry)) = pending.pop() {
        if is_spare(&path) {
            found.push(path);
        } else if entry.is_dir()
            && target.entry(&path)?.is_none_or(|then| !then.differs_only_in_times(&entry))
        {
            pending.extend(
                live.entries(&entry.body)?.iter().map(|child| (path.join(&child.name), child.clone())),
            );
        }
    }
    Ok(found)
}

fn matches_saved(found: &Found, saved: &Entry, store: &Store, with_meta: bool) -> Result<bool> {
    let same_body = match (&found.what, &saved.body) {
        (What::File(file), Body::File { content, .. }) => file.content == *content,
        (What::Symlink(a), Body::Symlink(b)) => a == b,
        (What::Fifo, Body::Fifo)
        | (What::Whiteout, Body::Whiteout)
        | (What::LeftOut(_), Body::LeftOut(_)) => true,
        (What::Dir(FoundDir { children, .. }), Body::Dir { .. }) => {
            let saved = saved.children(store)?;
            children.iter().try_fold(true, |all, child| {
                match saved.binary_search_by(|entry| entry.name.cmp(&child.name)) {
                    Ok(index) if all => matches_saved(child, &saved[index], store, with_meta),
                    _ => Ok(false),
                }
            })?
        }
        _ => false,
    };
    Ok(same_body && (!with_meta || found.meta.timeless() == saved.meta.timeless()))
}

/// Deletes exactly what the scan saved or was told to discard.
fn delete(parent: &OwnedFd, found: &Found) -> io::Result<()> {
    let name = BStr::new(&found.name);
    fault::point("file.delete")?;
    match &found.what {
        What::LeftOut(reason) if *reason != LeftOutReason::Discarded => {
            Err(io::Error::other(format!("{name} is {reason}")))
        }
        What::Dir(FoundDir { children, .. }) => {
            let directory = handles::open_dir(parent, name)?;
            handles::make_writable(&directory)?;
            children.par_iter().map(|child| delete(&directory, child)).reduce(|| Ok(()), Result::and)?;
            Ok(unlinkat(parent, name.as_bytes(), AtFlags::REMOVEDIR)?)
        }
        _ => Ok(unlinkat(parent, name.as_bytes(), AtFlags::empty())?),
    }
}
