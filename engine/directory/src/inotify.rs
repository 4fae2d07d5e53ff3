//! An inotify watch on every directory below a root.
//!
//! This module does not know the rules for leaving paths out. It skips the paths that the last scan left out, and each
//! scan checks those paths again.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belay_base::error::reason;
use belay_base::path::TreePath;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use crate::ledger::{Depth, Ledger};
use crate::root::{Identity, identity};

/// All that can happen to the entries of a directory.
pub const ENTRY_EVENTS: WatchFlags = WatchFlags::MODIFY
    .union(WatchFlags::ATTRIB)
    // This event is the only sign of a write through a memory mapping.
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::CREATE)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::ONLYDIR)
    .union(WatchFlags::EXCL_UNLINK);
const EVENTS: WatchFlags = ENTRY_EVENTS.union(WatchFlags::MOVE_SELF).union(WatchFlags::DONT_FOLLOW);
pub const ARRIVED: ReadFlags = ReadFlags::CREATE.union(ReadFlags::MOVED_TO);
pub const LEFT: ReadFlags = ReadFlags::DELETE.union(ReadFlags::MOVED_FROM);
const SMALLEST_EVENT: u64 = 16;
/// ext4, XFS, btrfs, tmpfs, overlayfs, ZFS, F2FS and bcachefs. Other filesystems may get writes that inotify does not
/// see, such as from another host.
const LOCAL_FILESYSTEMS: [u32; 8] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994, 0x794c_7630, 0x2fc1_2fc1, 0xf2f5_2010, 0xca45_1a4e];

/// Whether inotify sees all writes on the filesystem of `directory`.
pub fn is_local(directory: impl AsFd) -> bool {
    rustix::fs::fstatfs(directory).is_ok_and(|found| LOCAL_FILESYSTEMS.contains(&(found.f_type as u32)))
}

/// How many watches the user may have.
pub fn max_watches() -> usize {
    std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches")
        .ok()
        .and_then(|limit| limit.trim().parse().ok())
        .unwrap_or(0)
}

/// Why a [`Tree`] cannot continue watching.
pub enum Broken {
    /// The root directory was moved, deleted or replaced. A new [`Tree`] may work.
    RootChanged,
    Overflow,
    /// Watching is not possible, even with a new [`Tree`]. The text tells the user why.
    Unable(String),
}

pub struct Tree {
    pub events: Arc<OwnedFd>,
    root: PathBuf,
    pub identity: Identity,
    paths: HashMap<i32, TreePath>,
    /// The key is the path with a trailing slash, so that a subtree is one range of keys.
    watches: BTreeMap<Vec<u8>, i32>,
    skipped: HashSet<TreePath>,
    /// Directories that could not be read.
    refused: HashSet<TreePath>,
}

fn key(path: &TreePath) -> Vec<u8> {
    [path.as_bytes(), if path.is_root() { b"" } else { b"/" }].concat()
}

impl Tree {
    pub fn new(root: &Path, skipped: HashSet<TreePath>) -> Result<Self, Broken> {
        let identity = identity(root).ok_or(Broken::RootChanged)?;
        if !std::fs::File::open(root).is_ok_and(is_local) {
            return Err(Broken::Unable("its filesystem may not report every write".to_owned()));
        }
        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_err(|error| {
            Broken::Unable(format!(
                "inotify is refused ({}); raise fs.inotify.max_user_instances",
                reason(&error.into())
            ))
        })?;
        let mut tree = Self {
            events: Arc::new(events),
            root: root.to_owned(),
            identity,
            paths: HashMap::new(),
            watches: BTreeMap::new(),
            skipped,
            refused: HashSet::new(),
        };
        tree.add(TreePath::default(), &mut Ledger::default()).map(|()| tree)
    }

    /// Records in `ledger` every event that was queued before this call.
    pub fn drain(&mut self, ledger: &mut Ledger) -> Result<(), Broken> {
        let (events, mut buffer) = (Arc::clone(&self.events), [MaybeUninit::uninit(); 16 << 10]);
        let mut queued = rustix::io::ioctl_fionread(&events).map_err(|_| Broken::Overflow)? / SMALLEST_EVENT;
        let mut reader = inotify::Reader::new(events, &mut buffer);
        while queued > 0 || !reader.is_buffer_empty() {
            queued = queued.saturating_sub(1);
            match reader.next() {
                Ok(event) => self.apply(&event, ledger)?,
                Err(Errno::AGAIN) => break,
                Err(_) => return Err(Broken::Overflow),
            }
        }
        Ok(())
    }

    /// Replaces the set of skipped paths. A path that leaves the set has not been watched, so it counts as changed.
    pub fn skip(&mut self, skipped: &HashSet<TreePath>, ledger: &mut Ledger) -> Result<(), Broken> {
        let before = std::mem::replace(&mut self.skipped, skipped.clone());
        skipped.difference(&before).for_each(|path| self.remove(path));
        before.difference(skipped).try_for_each(|path| self.begin(path.clone(), ledger))
    }

    /// Tries again to watch the unreadable directories. Each counts as changed until a scan has left it out.
    pub fn retry(&mut self, ledger: &mut Ledger) -> Result<(), Broken> {
        std::mem::take(&mut self.refused).into_iter().try_for_each(|path| self.begin(path, ledger))
    }

    fn apply(&mut self, event: &inotify::Event, ledger: &mut Ledger) -> Result<(), Broken> {
        let kind = event.events();
        if kind.contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(Broken::Overflow);
        }
        let Some(directory) = self.paths.get(&event.wd()) else { return Ok(()) };
        let Some(name) = event.file_name() else {
            // Only the root needs handling. For any other directory, the parent's watch reports the same event.
            match directory.is_root() {
                true if !kind.contains(ReadFlags::ATTRIB) => return Err(Broken::RootChanged),
                true => ledger.note(TreePath::default(), Depth::Itself),
                false => {}
            }
            return Ok(());
        };
        let path = directory.join(name.to_bytes());
        let is_skipped = self.skipped.contains(&path);
        // Ignore writes to a skipped path. Any other event may remove the reason why the path was left out.
        if is_skipped && !kind.intersects(ARRIVED | LEFT | ReadFlags::ATTRIB) {
            return Ok(());
        }
        if is_skipped || !kind.contains(ReadFlags::ISDIR) || !kind.intersects(ARRIVED | LEFT) {
            ledger.note(path, if kind == ReadFlags::MODIFY { Depth::Written } else { Depth::Itself });
            return Ok(());
        }
        // Watch the path again even if the event says that it left. When two names are exchanged, a name can be
        // reported as leaving after its replacement has arrived.
        self.remove(&path);
        self.begin(path, ledger)
    }

    fn begin(&mut self, path: TreePath, ledger: &mut Ledger) -> Result<(), Broken> {
        if !self.skipped.contains(&path) {
            ledger.note(path.clone(), Depth::AllBelow);
        }
        self.add(path, ledger)
    }

    /// Watches `top` and the directories below it. Each directory is watched before it is listed, so a new entry shows
    /// up either in the listing or as an event.
    fn add(&mut self, top: TreePath, ledger: &mut Ledger) -> Result<(), Broken> {
        let mut pending = vec![top];
        while let Some(path) = pending.pop() {
            if self.skipped.contains(&path) {
                continue;
            }
            let place = self.root.join(path.relative());
            let listed = match inotify::add_watch(&self.events, &place, EVENTS) {
                Ok(watch) => self.keep(watch, &path, ledger).map(|()| subdirectories(&place, &path))?,
                Err(error) => Err(error.into()),
            };
            match listed.map_err(|error| (Errno::from_io_error(&error), error)) {
                Ok(children) => pending.extend(children),
                Err((Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP), _)) => {}
                Err((Some(Errno::ACCESS), _)) if !path.is_root() => drop(self.refused.insert(path)),
                Err((Some(Errno::NOSPC), _)) => {
                    let why = "there are too few inotify watches; raise fs.inotify.max_user_watches";
                    return Err(Broken::Unable(why.to_owned()));
                }
                Err((_, error)) => {
                    return Err(Broken::Unable(format!("{path} cannot be watched: {}", reason(&error))));
                }
            }
        }
        Ok(())
    }

    /// Records that `watch` is for `path`. A directory keeps its watch when it is renamed, so the watch may still be
    /// recorded under an old path if the rename's event has not been read yet.
    fn keep(&mut self, watch: i32, path: &TreePath, ledger: &mut Ledger) -> Result<(), Broken> {
        if let Some(earlier) = self.paths.insert(watch, path.clone()).filter(|earlier| earlier != path) {
            let [old, new] = [&earlier, path].map(|path| identity(&self.root.join(path.relative())));
            if old.is_some() && old == new {
                return Err(Broken::Unable(format!("{earlier} is also mounted at {path}")));
            }
            self.watches.remove(&key(&earlier));
            ledger.note(earlier, Depth::AllBelow);
        }
        if let Some(other) = self.watches.insert(key(path), watch).filter(|other| *other != watch) {
            self.end(other);
        }
        Ok(())
    }

    fn remove(&mut self, top: &TreePath) {
        let top = key(top);
        let below = self.watches.range(top.clone()..).take_while(|(path, _)| path.starts_with(&top));
        for (path, watch) in below.map(|(path, watch)| (path.clone(), *watch)).collect::<Vec<_>>() {
            self.watches.remove(&path);
            self.end(watch);
        }
    }

    fn end(&mut self, watch: i32) {
        self.paths.remove(&watch);
        // A deleted directory has lost its watch already.
        let _ = inotify::remove_watch(&self.events, watch);
    }
}

/// Removes the watches at once. The inotify descriptor may stay open a while longer, and these watches could keep the
/// next [`Tree`] from fitting under the system's limit.
impl Drop for Tree {
    fn drop(&mut self) {
        self.remove(&TreePath::default());
    }
}

fn subdirectories(place: &Path, path: &TreePath) -> io::Result<Vec<TreePath>> {
    let mut found = Vec::new();
    for entry in std::fs::read_dir(place)? {
        let entry = entry?;
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            found.push(path.join(entry.file_name().as_encoded_bytes()));
        }
    }
    Ok(found)
}
