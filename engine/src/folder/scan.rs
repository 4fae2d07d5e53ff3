//! A parallel walk that reads only the files whose stamps have changed.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use bstr::{BStr, BString, ByteSlice};
use jiff::Timestamp;
use parking_lot::Mutex;
use rayon::prelude::*;
use rustix::fs::{FileType, Stat, fstat, readlinkat};
use rustix::io::Errno;

use super::found::{Cache, Found, FoundFile, Stamp, What};
use super::restore::is_spare;
use super::rules::{CACHE_TAG, IGNORE_FILE, IgnoreChain, Patterns, is_disposable_cache};
use super::snapshot::{FileTime, Meta, Snapshot};
use super::{FolderSpec, handles, writers};
use crate::engine::Engine;
use crate::error::{Context, Error, Result};
use crate::path::TreePath;
use crate::report::Reporter;
use crate::store::{Content, Hash, Sink, encode};
use crate::tree::{LeftOutReason, MAX_DEPTH};

const ATTEMPTS: usize = 3;
const NAMED_PER_REASON: usize = 5;

/// The sandbox's own rules. Without them `.belayignore` is not read either.
pub(super) struct Filters {
    pub(super) exclude: Patterns,
    pub(super) include: Patterns,
    pub(super) hidden: Vec<TreePath>,
}

pub(super) struct Scanner<'a> {
    sink: &'a dyn Sink,
    reporter: &'a dyn Reporter,
    filters: Option<Filters>,
    discard: &'a [TreePath],
    device: u64,
    /// The device and inode of the store's directory.
    store: (u64, u64),
    mapped: HashSet<u64>,
    started: Timestamp,
    seen: AtomicU64,
    notes: Mutex<Notes>,
}

#[derive(Default)]
pub(super) struct Notes {
    pub(super) warnings: Vec<String>,
    /// The files that had to be read, with their contents.
    pub(super) read: Vec<(Content, TreePath)>,
}

/// A directory being scanned.
#[derive(Clone, Copy)]
struct Place<'a> {
    handle: &'a OwnedFd,
    path: &'a TreePath,
    depth: usize,
    ignore: Option<&'a IgnoreChain<'a>>,
}

/// One reading of a whole directory.
pub(super) struct Scan {
    pub(super) found: Found,
    pub(super) snapshot: Snapshot,
    pub(super) hash: Hash,
    pub(super) notes: Notes,
}

impl Scan {
    /// `root` is `None` if the folder was deleted.
    pub(super) fn run(
        engine: &Engine,
        spec: &FolderSpec,
        root: Option<&OwnedFd>,
        cache: Option<&Cache>,
        discard: &[TreePath],
        sink: &dyn Sink,
    ) -> Result<Self> {
        let Some(root) = root else {
            let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
            let meta = Meta { mode: 0o755, uid, gid, ..Meta::default() };
            return Self::of(
                Found { name: "".into(), meta, what: What::Dir(Vec::new()) },
                false,
                Notes::default(),
                sink,
            );
        };
        let plain = Scanner::new(root, engine.store.directory(), discard, sink, &*engine.reporter)?;
        let scanner = Scanner { filters: Some(spec.filters()?), mapped: writers::mapped_inodes(), ..plain };
        let place = Place { handle: root, path: &TreePath::default(), depth: 0, ignore: None };
        let found = scanner
            .directory(place, BStr::new(""), cache.map(|cache| &cache.root))
            .doing("read the folder")?;
        let notes = scanner.notes.into_inner();
        // Most hooks find nothing new, and need no snapshot made to tell.
        match cache.filter(|cache| cache.may_stand && notes.read.is_empty() && cache.root.is_like(&found)) {
            Some(Cache { vouched_by: (_, hash), .. }) => {
                Ok(Self { found, snapshot: engine.store.get_value(*hash)?, hash: *hash, notes })
            }
            None => Self::of(found, true, notes, sink),
        }
    }

    /// Of a directory that cannot be reached, for the reason in `warning`.
    pub(super) fn unknown(warning: String, sink: &dyn Sink) -> Result<Self> {
        let notes = Notes { warnings: vec![warning], read: Vec::new() };
        Self::of(Found::left_out(BStr::new(""), LeftOutReason::Unreadable), true, notes, sink)
    }

    fn of(found: Found, exists: bool, notes: Notes, sink: &dyn Sink) -> Result<Self> {
        let snapshot = found.snapshot(exists, sink)?;
        Ok(Self { hash: sink.put_node(&encode(&snapshot))?, found, snapshot, notes })
    }

    /// `place` is where the sandbox has the directory.
    pub(super) fn warnings(&self, place: &TreePath) -> Vec<String> {
        let mut by_reason: BTreeMap<LeftOutReason, Vec<String>> = BTreeMap::new();
        for (path, reason) in &self.snapshot.left_out {
            by_reason.entry(*reason).or_default().push(place.below(path).to_string());
        }
        let left_out = by_reason.into_iter().map(|(reason, paths)| {
            let named = paths[..paths.len().min(NAMED_PER_REASON)].join(", ");
            match paths.len().saturating_sub(NAMED_PER_REASON) {
                0 => format!("left out ({reason}): {named}"),
                more => format!("left out ({reason}): {named} and {more} more"),
            }
        });
        let own =
            |warning: &String| if place.is_root() { warning.clone() } else { format!("{place}: {warning}") };
        left_out.chain(self.notes.warnings.iter().map(own)).collect()
    }
}

impl<'a> Scanner<'a> {
    /// It takes everything, whatever the rules say.
    pub(super) fn new(
        root: &OwnedFd,
        store: &std::path::Path,
        discard: &'a [TreePath],
        sink: &'a dyn Sink,
        reporter: &'a dyn Reporter,
    ) -> Result<Self> {
        let store = rustix::fs::stat(store).map_err(crate::store::at(store))?;
        Ok(Self {
            sink,
            reporter,
            filters: None,
            discard,
            device: fstat(root).doing("read the folder")?.st_dev,
            store: (store.st_dev, store.st_ino),
            started: Timestamp::now(),
            mapped: HashSet::new(),
            seen: AtomicU64::new(0),
            notes: Mutex::default(),
        })
    }

    /// Scans what is now called `name` in `parent`, and belongs at `path`.
    pub(super) fn one(&self, parent: &OwnedFd, name: &BStr, path: &TreePath) -> Result<Option<Found>> {
        let place =
            Place { handle: parent, path, depth: path.parts().count().saturating_sub(1), ignore: None };
        self.entry(place, name, path, None)
    }

    fn directory(&self, place: Place, name: &BStr, cached: Option<&Found>) -> io::Result<Found> {
        let stat = fstat(place.handle)?;
        let names = handles::names(place.handle)?;
        let has = |name: &str| names.binary_search(&BString::from(name)).is_ok();
        let mut own_patterns = None;
        if let Some(filters) = &self.filters {
            let is_included =
                || place.path.ancestors().any(|path| filters.include.names(&path, true) == Some(true));
            if place.depth > 0
                && has(CACHE_TAG)
                && is_disposable_cache(place.handle.as_fd())
                && !is_included()
                && !is_spare(place.path)
            {
                return Ok(Found::left_out(name, LeftOutReason::Cache));
            }
            if has(IGNORE_FILE) {
                let (patterns, problems) = Patterns::read(place.handle.as_fd(), place.path);
                self.notes.lock().warnings.extend(problems);
                own_patterns = Some(patterns);
            }
        }
        let own_chain = own_patterns.as_ref().map(|patterns| IgnoreChain { patterns, outer: place.ignore });
        let place = Place { ignore: own_chain.as_ref().or(place.ignore), ..place };

        let seen = self.seen.fetch_add(names.len() as u64, Ordering::Relaxed);
        self.reporter.step("scanning files", seen, None)?;
        let scan = |name: &BString| {
            self.entry(
                place,
                name.as_bstr(),
                &place.path.join(name),
                cached.and_then(|dir| dir.child(name.as_bstr())),
            )
        };
        let children: Result<Vec<Found>> =
            names.par_iter().filter_map(|name| scan(name).transpose()).collect();
        let meta = handles::meta(&stat, handles::user_xattrs(place.handle)?);
        Ok(Found { name: name.into(), meta, what: What::Dir(children?) })
    }

    /// `None` if it has vanished.
    fn entry(
        &self,
        parent: Place,
        name: &BStr,
        path: &TreePath,
        cached: Option<&Found>,
    ) -> Result<Option<Found>> {
        for _ in 0..ATTEMPTS {
            let error = match self.try_entry(parent, name, path, cached).map_err(io::Error::downcast::<Error>)
            {
                Ok(found) => return Ok(Some(found)),
                Err(Ok(ours)) => return Err(ours),
                Err(Err(error)) => error,
            };
            match Errno::from_io_error(&error) {
                Some(Errno::NOENT) => return Ok(None),
                // It was replaced by something of another kind while it was looked at.
                Some(
                    Errno::LOOP | Errno::NOTDIR | Errno::ISDIR | Errno::INVAL | Errno::NXIO | Errno::RANGE,
                ) => {}
                Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => {
                    return Err(error).doing(format_args!("read {path}"));
                }
                _ => break,
            }
        }
        Ok(Some(Found::left_out(name, LeftOutReason::Unreadable)))
    }

    fn try_entry(
        &self,
        parent: Place,
        name: &BStr,
        path: &TreePath,
        cached: Option<&Found>,
    ) -> io::Result<Found> {
        let stat = handles::stat(parent.handle, name)?;
        if let Some(reason) = self.reason_to_leave_out(parent, path, &stat) {
            return Ok(Found::left_out(name, reason));
        }
        let plain = |what| Found { name: name.into(), meta: handles::meta(&stat, Vec::new()), what };
        match handles::kind(&stat) {
            FileType::Directory => {
                let handle = &handles::open_dir(parent.handle, name)?;
                self.directory(Place { handle, path, depth: parent.depth + 1, ..parent }, name, cached)
            }
            FileType::RegularFile => match cached {
                Some(Found { what: What::File(file), meta, .. })
                    if file.is_settled
                        && file.stamp == Stamp::of(&stat)
                        && !self.mapped.contains(&stat.st_ino) =>
                {
                    let file = FoundFile { has_other_names: stat.st_nlink > 1, ..file.clone() };
                    Ok(Found { meta: handles::meta(&stat, meta.xattrs.clone()), ..plain(What::File(file)) })
                }
                _ => self.read_file(parent.handle, name, path),
            },
            FileType::Symlink => Ok(plain(What::Symlink(
                readlinkat(parent.handle, name.as_bytes(), Vec::new())?.into_bytes().into(),
            ))),
            FileType::Fifo => Ok(plain(What::Fifo)),
            _ => Ok(Found::left_out(name, LeftOutReason::Special)),
        }
    }

    fn reason_to_leave_out(&self, parent: Place, path: &TreePath, stat: &Stat) -> Option<LeftOutReason> {
        let is_dir = handles::kind(stat) == FileType::Directory;
        let is_excluded = || {
            self.filters.as_ref().is_some_and(|filters| filters.exclude.names(path, is_dir) == Some(true))
                || parent.ignore.is_some_and(|chain| chain.excludes(path, is_dir))
        };
        // Only directories are compared by device: overlayfs gives files the device of their layer.
        let reason = if (stat.st_dev, stat.st_ino) == self.store {
            LeftOutReason::Store
        } else if self.filters.as_ref().is_some_and(|filters| filters.hidden.contains(path)) {
            LeftOutReason::Settings
        } else if is_dir && stat.st_dev != self.device {
            LeftOutReason::OtherFilesystem
        } else if is_excluded() && !is_spare(path) {
            LeftOutReason::Excluded
        } else if handles::kind(stat) == FileType::RegularFile
            && self.discard.iter().any(|base| path.starts_with(base))
        {
            // Directories are walked all the same, since what is unknown inside them must stay.
            LeftOutReason::Discarded
        } else if is_dir && parent.depth >= MAX_DEPTH {
            LeftOutReason::TooDeep
        } else {
            return None;
        };
        Some(reason)
    }

    fn read_file(&self, parent: &OwnedFd, name: &BStr, path: &TreePath) -> io::Result<Found> {
        self.reporter.go_on()?;
        let file = handles::open_file(parent, name)?;
        let mut attempts_left = ATTEMPTS;
        loop {
            let stat = fstat(&file)?;
            if handles::kind(&stat) != FileType::RegularFile {
                return Err(Errno::INVAL.into());
            }
            let (content, size) = Content::save(&file, &file.metadata()?, self.sink, self.reporter)?;
            let stamp = Stamp::of(&stat);
            let held_still = stamp == Stamp::of(&fstat(&file)?);
            attempts_left -= 1;
            if !held_still && attempts_left > 0 {
                continue;
            }
            let meta = handles::meta(&stat, handles::user_xattrs(&file)?);
            let mut notes = self.notes.lock();
            notes.read.push((content, path.clone()));
            if !held_still {
                notes
                    .warnings
                    .push(format!("{path} kept changing while it was read, so its copy may be mixed"));
            }
            let is_recent = self.is_recent(stamp.mtime) || self.is_recent(stamp.ctime);
            let is_settled = held_still && !is_recent && !self.mapped.contains(&stamp.inode);
            let what = What::File(FoundFile {
                size,
                content,
                stamp,
                is_settled,
                has_other_names: stat.st_nlink > 1,
            });
            return Ok(Found { name: name.into(), meta, what });
        }
    }

    /// Whether a later write could still be given this same time.
    fn is_recent(&self, time: FileTime) -> bool {
        // Whole seconds suggest a coarse filesystem. Otherwise the step is one timer tick.
        let step_ms = if time.nanoseconds == 0 { 2500 } else { 30 };
        let ms = time.seconds.saturating_mul(1000).saturating_add(i64::from(time.nanoseconds / 1_000_000));
        (self.started.as_millisecond() - step_ms..=Timestamp::now().as_millisecond() + step_ms).contains(&ms)
    }
}
