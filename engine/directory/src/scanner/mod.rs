//! Scans a directory in parallel, and reads only the files whose [`Stamp`] has changed.

mod databases;
mod files;
mod members;

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::path::TreePath;
use belay_base::progress::Reporter;
use belay_base::sys::files::device_of;
use belay_store::{Content, Sink, Store};
use belay_tree::files::MAX_DEPTH;
use belay_tree::left_out::LeftOutReason;
use belay_tree::snapshot::{Body, Entry, FileTime};
use belay_tree::view::unsaved::Source;
use belay_tree::{handles, sqlite, units};
use bstr::{BStr, BString, ByteSlice};
use jiff::Timestamp;
use parking_lot::Mutex;
use rayon::prelude::*;
use rustix::fs::{FileType, Stat, fstat, readlinkat};
use rustix::io::Errno;

use self::databases::Database;
use self::members::{Member, has_respelled_name};
use crate::attributes;
use crate::found::{Found, FoundDir, FoundFile, Stamp, What};
use crate::increment::Dirty;
use crate::rules::{CACHE_TAG, IGNORE_FILE, IgnoreChain, Patterns, is_disposable_cache};
use crate::scan::{Notes, Scan};
use crate::spare::is_spare;

const MANY_READS: u64 = 1000;
const ATTEMPTS: usize = 3;

/// The sandbox's rules for leaving paths out. A scanner without filters does not read `.belayignore` either.
pub struct Filters {
    pub exclude: Patterns,
    pub include: Patterns,
    pub hidden: Vec<TreePath>,
    /// In a container's layer: where agents keep their own state.
    pub agent_state: Patterns,
    pub skips_credentials: bool,
}

pub struct Scanner<'a> {
    sink: &'a dyn Sink,
    pub reporter: &'a dyn Reporter,
    filters: Option<Filters>,
    discard: &'a [TreePath],
    device: u64,
    pub store: &'a Store,
    /// The device and inode of the store's directory.
    store_identity: (u64, u64),
    mapped: HashSet<u64>,
    /// The files that have only been appended to since the last scan, if it found them open.
    appended: HashSet<TreePath>,
    started: Timestamp,
    /// A file with this change time, or a later one, may have been written during the scan.
    began: FileTime,
    seen: AtomicU64,
    read: AtomicU64,
    max_paths: u64,
    is_for_going_back: bool,
    notes: Mutex<Notes>,
}

/// What an earlier scan knows about a path.
#[derive(Clone, Copy)]
pub enum Known<'a> {
    /// What an earlier walk found at the path, if anything.
    Cached(Option<&'a Found>),
    /// A saved directory that is unchanged except for the dirty paths.
    Patch(&'a Entry, &'a Dirty),
    /// A file that had this content in the last snapshot.
    Saved(Content),
}

/// A directory being scanned.
#[derive(Clone, Copy)]
struct Place<'a> {
    handle: &'a OwnedFd,
    path: &'a TreePath,
    depth: usize,
    ignore: Option<&'a IgnoreChain<'a>>,
    /// The repository or database directory that contains this directory, if any.
    unit: Option<&'a TreePath>,
    /// Collects the SQLite databases in this directory that must be read. If `None`, their files are read one by one.
    databases: Option<&'a Mutex<BTreeSet<BString>>>,
}

impl<'a> Place<'a> {
    fn new(handle: &'a OwnedFd, path: &'a TreePath, depth: usize) -> Self {
        Self { handle, path, depth, ignore: None, unit: None, databases: None }
    }
}

impl<'a> Scanner<'a> {
    /// Creates a scanner that applies no ignore rules.
    pub fn new(
        root: &OwnedFd,
        store: &'a Store,
        discard: &'a [TreePath],
        sink: &'a dyn Sink,
        reporter: &'a dyn Reporter,
    ) -> Result<Self> {
        let own = rustix::fs::stat(store.directory()).map_err(belay_store::at(store.directory()))?;
        Ok(Self {
            sink,
            reporter,
            filters: None,
            discard,
            device: device_of(&fstat(root).doing("read the folder")?),
            store,
            store_identity: (device_of(&own), own.st_ino),
            started: Timestamp::now(),
            began: FileTime::now(),
            mapped: HashSet::new(),
            appended: HashSet::new(),
            seen: AtomicU64::new(0),
            read: AtomicU64::new(0),
            max_paths: u64::MAX,
            is_for_going_back: false,
            notes: Mutex::default(),
        })
    }

    /// Makes the scan apply a folder's rules, and reread the memory-mapped inodes in `mapped`
    /// whatever their stamps say.
    pub fn with_rules(self, filters: Filters, mapped: HashSet<u64>, began: FileTime) -> Self {
        Self { filters: Some(filters), mapped, began, ..self }
    }

    pub fn with_appended(self, appended: HashSet<TreePath>) -> Self {
        Self { appended, ..self }
    }

    /// Makes the scan fail if it finds more than `max_paths` paths. Discarded paths do not count.
    pub fn with_max_paths(self, max_paths: u64) -> Self {
        Self { max_paths, ..self }
    }

    /// Marks the scan as part of an undo or a rewind, which must not be blocked by an ignore
    /// file that cannot be decoded.
    pub fn for_going_back(self, is_for_going_back: bool) -> Self {
        Self { is_for_going_back, ..self }
    }

    /// Makes the scan skip credential files. Used for paths outside the folder, which the user has
    /// not asked belay to save.
    pub fn without_credentials(self) -> Result<Self> {
        let (exclude, include) = (Patterns::new(&[])?, Patterns::new(&[])?);
        Ok(Self {
            filters: Some(Filters {
                exclude,
                include,
                hidden: Vec::new(),
                agent_state: Patterns::new(&[])?,
                skips_credentials: true,
            }),
            ..self
        })
    }

    pub fn into_read_files(self) -> Vec<(Content, Source)> {
        self.notes.into_inner().read
    }

    fn count(&self, paths: u64, directory: &TreePath) -> Result<()> {
        let paths = if self.discard.iter().any(|base| directory.starts_with(base)) { 0 } else { paths };
        let before = self.seen.fetch_add(paths, Ordering::Relaxed);
        if before + paths > self.max_paths {
            let message = format!(
                "there are more than {} paths to save; the count ran out in {directory}",
                self.max_paths
            );
            return Err(Error::new(ErrorKind::Limit, message)
                .with_hint("leave some out in a .belayignore, or raise store.max_paths in config.toml"));
        }
        self.show_progress()
    }

    /// Shows the number of files read once there are many. A directory's paths are counted all at once, so that count
    /// would stand still while its files are read.
    fn show_progress(&self) -> Result<()> {
        let [seen, read] = [&self.seen, &self.read].map(|count| count.load(Ordering::Relaxed));
        if read < MANY_READS {
            self.reporter.step("scanning files", seen, None)
        } else {
            self.reporter.step("reading files", read, None)
        }
    }

    pub fn run(self, root: &OwnedFd, known: Known) -> Result<Scan> {
        let top = TreePath::default();
        let found =
            self.directory(Place::new(root, &top, 0), BStr::new(""), known).doing("read the folder")?;
        let notes = Notes { seen: self.seen.into_inner(), ..self.notes.into_inner() };
        Ok(Scan { is_walk: matches!(known, Known::Cached(_)), ..Scan::of(found, true, notes, self.sink)? })
    }

    /// Scans the entry `name` in `parent` as if it were at `path`.
    pub fn one(&self, parent: &OwnedFd, name: &BStr, path: &TreePath) -> Result<Option<Found>> {
        let place = Place::new(parent, path, path.parts().count().saturating_sub(1));
        self.entry(place, name, path, Known::Cached(None))
    }

    fn directory(&self, place: Place, name: &BStr, known: Known) -> io::Result<Found> {
        let stat = fstat(place.handle)?;
        let stamp = Stamp::of(&stat);
        let cached = if let Known::Cached(Some(Found { what: What::Dir(cached), .. })) = known {
            Some(cached)
        } else {
            None
        };
        let earlier = cached.map_or(&[][..], |cached| &cached.children);
        let listed;
        let saved = if let Known::Patch(entry, _) = known { entry.children(self.store)? } else { Vec::new() };
        let members: Vec<Member> = match known {
            Known::Patch(_, dirty) if !has_respelled_name(&saved, dirty) => Member::of_patch(&saved, dirty),
            _ if cached.is_some_and(|cached| cached.stamp == Some(stamp)) => earlier
                .iter()
                .map(|child| Member::Look(child.name.as_bstr(), Known::Cached(Some(child))))
                .collect(),
            _ => {
                listed = handles::names(place.handle)?;
                let find =
                    |name| earlier.binary_search_by(|child| child.name.cmp(name)).ok().map(|at| &earlier[at]);
                listed.iter().map(|name| Member::Look(name.as_bstr(), Known::Cached(find(name)))).collect()
            }
        };
        let has = |name: &str| members.binary_search_by_key(&BStr::new(name), Member::name).is_ok();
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
                let (patterns, problems) =
                    Patterns::read(place.handle.as_fd(), place.path, self.is_for_going_back)?;
                self.notes.lock().warnings.extend(problems);
                own_patterns = Some(patterns);
            }
        }
        let own_chain = own_patterns.as_ref().map(|patterns| IgnoreChain { patterns, outer: place.ignore });
        let is_unit = || {
            let names = members.iter().map(|member| &**member.name());
            units::is_git_directory(has) || (place.depth > 0 && units::database_system(names).is_some())
        };
        let databases = Mutex::default();
        let place = Place {
            ignore: own_chain.as_ref().or(place.ignore),
            unit: place.unit.or_else(|| is_unit().then_some(place.path)),
            databases: self.filters.as_ref().map(|_| &databases),
            ..place
        };
        if place.unit.is_some() {
            self.check_settled(place, Some(&fstat(place.handle)?));
        }

        let looked_at = members.iter().filter(|member| matches!(member, Member::Look(..))).count();
        self.count(looked_at as u64, place.path)?;
        let scan = |member: &Member| match *member {
            Member::Look(name, known) => self.entry(place, name, &place.path.join(name), known).transpose(),
            Member::Keep(Entry { name, meta, body }) => {
                Some(Ok(Found { name: name.clone(), meta: meta.clone(), what: What::Kept(body.clone()) }))
            }
        };
        let mut children: Vec<Found> = match looked_at {
            0 | 1 => members.iter().filter_map(scan).collect::<Result<_>>(),
            _ => members.par_iter().filter_map(scan).collect(),
        }?;
        for database in std::mem::take(&mut *databases.lock()) {
            self.add_database(place, database.as_bstr(), &mut children)?;
        }
        let is_same =
            children.len() == earlier.len() && children.iter().zip(earlier).all(|(a, b)| a.is_like(b));
        let directory = FoundDir {
            stamp: self.is_settled(stamp).then_some(stamp),
            body: cached.filter(|_| is_same).and_then(|cached| cached.body.clone()),
            children,
        };
        let meta = handles::meta(&stat, attributes::read(place.handle)?);
        Ok(Found { name: name.into(), meta, what: What::Dir(directory) })
    }

    /// Replaces the database's files among `children` with versions that are consistent with each other.
    fn add_database(&self, place: Place, database: &BStr, children: &mut Vec<Found>) -> io::Result<()> {
        let is_part = |name: &BString| name == database || sqlite::database_of(name) == Some(database);
        let is_excluded = |name: &BString| {
            handles::stat(place.handle, name)
                .is_ok_and(|stat| self.reason_to_leave_out(place, &place.path.join(name), &stat).is_some())
        };
        let is_file = |child: &Found| {
            matches!(
                child.what,
                What::File(_) | What::Kept(Body::File { .. }) | What::LeftOut(LeftOutReason::Unreadable)
            )
        };
        let (parent, directory) = (place.handle, place.path);
        let wanted =
            Database { parent, directory, name: database, known: children, is_excluded: &is_excluded };
        let parts = match self.read_database(&wanted) {
            Ok(parts) => parts,
            Err(error) if error.get_ref().is_some_and(|inner| inner.is::<Error>()) => return Err(error),
            // The database's files stay marked as unreadable.
            Err(_) => return Ok(()),
        };
        let is_replaced = |child: &Found| is_file(child) || parts.iter().any(|part| part.name == child.name);
        children.retain(|child| !is_part(&child.name) || !is_replaced(child));
        children.extend(parts);
        children.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(())
    }

    /// Marks the repository or database directory around `place` as unsettled, if `stat` shows a write during the scan.
    /// `stat` is `None` for a path that vanished, which also counts as a write.
    fn check_settled(&self, place: Place, stat: Option<&Stat>) {
        let is_new = |stat| (self.began..=FileTime::after_next_tick()).contains(&Stamp::of(stat).ctime);
        if let Some(unit) = place.unit.filter(|_| stat.is_none_or(is_new)) {
            self.notes.lock().unsettled.insert(unit.clone());
        }
    }

    /// Scans one entry of a directory. `None` if the entry has vanished.
    fn entry(&self, parent: Place, name: &BStr, path: &TreePath, known: Known) -> Result<Option<Found>> {
        for _ in 0..ATTEMPTS {
            let error = match self.try_entry(parent, name, path, known).map_err(io::Error::downcast::<Error>)
            {
                Ok(found) => return Ok(Some(found)),
                Err(Ok(ours)) => return Err(ours),
                Err(Err(error)) => error,
            };
            match Errno::from_io_error(&error) {
                Some(Errno::NOENT) => {
                    self.check_settled(parent, None);
                    // SQLite copies a WAL into its database before deleting the WAL, so read the database again.
                    if let Some((databases, database)) = parent.databases.zip(sqlite::database_of(name)) {
                        databases.lock().insert(database.into());
                    }
                    return Ok(None);
                }
                // The entry was replaced by another type of file during the scan, so try again.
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

    fn try_entry(&self, parent: Place, name: &BStr, path: &TreePath, known: Known) -> io::Result<Found> {
        let stat = handles::stat(parent.handle, name)?;
        if let Some(reason) = self.reason_to_leave_out(parent, path, &stat) {
            return Ok(Found::left_out(name, reason));
        }
        self.check_settled(parent, Some(&stat));
        let plain = |what| Found { name: name.into(), meta: handles::meta(&stat, Vec::new()), what };
        match handles::kind(&stat) {
            FileType::Directory => {
                let handle = &handles::open_dir(parent.handle, name)?;
                self.directory(Place { handle, path, depth: parent.depth + 1, ..parent }, name, known)
            }
            FileType::RegularFile => match known {
                Known::Cached(Some(Found { what: What::File(file), meta, .. }))
                    if file.is_settled
                        && file.stamp == Stamp::of(&stat)
                        && !self.mapped.contains(&stat.st_ino) =>
                {
                    let file = FoundFile {
                        has_other_names: stat.st_nlink > 1,
                        device: device_of(&stat),
                        ..file.clone()
                    };
                    Ok(Found { meta: handles::meta(&stat, meta.xattrs.clone()), ..plain(What::File(file)) })
                }
                Known::Cached(Some(Found { what: What::File(file), .. })) => {
                    let is_appended = file.stamp.inode == stat.st_ino && self.appended.contains(path);
                    self.read_file(parent, name, path, Some((file.content, is_appended)))
                }
                Known::Saved(content) => self.read_file(parent, name, path, Some((content, false))),
                _ => self.read_file(parent, name, path, None),
            },
            FileType::Symlink => Ok(plain(What::Symlink(
                readlinkat(parent.handle, name.as_bytes(), Vec::new())?.into_bytes().into(),
            ))),
            FileType::Fifo => Ok(plain(What::Fifo)),
            FileType::CharacterDevice if stat.st_rdev == 0 => {
                Ok(Found { meta: Default::default(), ..plain(What::Whiteout) })
            }
            _ => Ok(Found::left_out(name, LeftOutReason::Special)),
        }
    }

    fn reason_to_leave_out(&self, parent: Place, path: &TreePath, stat: &Stat) -> Option<LeftOutReason> {
        let is_dir = handles::kind(stat) == FileType::Directory;
        let is_excluded = || {
            self.filters.as_ref().is_some_and(|filters| {
                filters.exclude.names(path, is_dir) == Some(true)
                    || (filters.skips_credentials && belay_base::masking::holds_credentials(path))
            }) || parent.ignore.is_some_and(|chain| chain.excludes(path, is_dir))
        };
        // Only directories are compared by device: overlayfs gives files the device of their layer.
        let reason = if (device_of(stat), stat.st_ino) == self.store_identity {
            LeftOutReason::Store
        } else if self.filters.as_ref().is_some_and(|filters| filters.hidden.contains(path)) {
            LeftOutReason::Settings
        } else if self
            .filters
            .as_ref()
            .is_some_and(|filters| filters.agent_state.names(path, is_dir) == Some(true))
        {
            LeftOutReason::AgentState
        } else if is_dir
            && device_of(stat) != self.device
            && handles::is_mount_point(parent.handle, path.name()).unwrap_or(false)
        {
            LeftOutReason::OtherFilesystem
        } else if is_excluded() && !is_spare(path) {
            LeftOutReason::Excluded
        } else if handles::kind(stat) == FileType::RegularFile
            && self.discard.iter().any(|base| path.starts_with(base))
        {
            // Directories are still walked, because a rewind must keep the left-out paths inside them.
            LeftOutReason::Discarded
        } else if is_dir && parent.depth >= MAX_DEPTH {
            LeftOutReason::TooDeep
        } else {
            return None;
        };
        Some(reason)
    }

    fn is_settled(&self, stamp: Stamp) -> bool {
        !is_recent(stamp.mtime, self.started) && !is_recent(stamp.ctime, self.started)
    }
}

/// Whether the file was written so recently that another write might not change its times.
pub(crate) fn is_being_written(stat: &Stat) -> bool {
    is_recent(Stamp::of(stat).mtime, Timestamp::now())
}

/// Whether a write after `since` could still get the timestamp `time`.
fn is_recent(time: FileTime, since: Timestamp) -> bool {
    // Whole seconds suggest a filesystem with coarse timestamps. Otherwise the resolution is one timer tick.
    let step_ms = if time.nanoseconds == 0 { 2500 } else { 30 };
    let ms = time.seconds.saturating_mul(1000).saturating_add(i64::from(time.nanoseconds / 1_000_000));
    (since.as_millisecond() - step_ms..=Timestamp::now().as_millisecond() + step_ms).contains(&ms)
}
