//! Watches the files of a directory that have other names, as pnpm's have in its store.
//!
//! A write through another name raises no event in the directory. So a scan must look at each such file, unless a watch
//! on the file itself has shown that none was touched.

use std::collections::{BTreeMap, HashSet};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;

use belay_base::path::TreePath;
use belay_store::{Hash, Store};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::increment::LinkNames;
use crate::inotify::max_watches;
use crate::ledger::{Clock, Depth, Ledger};

/// `ATTRIB` also tells of a name that was added or removed anywhere.
const EVENTS: WatchFlags = WatchFlags::MODIFY
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::DONT_FOLLOW);

#[derive(Default)]
pub struct Links {
    /// The stored [`LinkNames`] that are followed.
    names: Option<Hash>,
    /// `None` if they cannot all be watched.
    events: Option<OwnedFd>,
    by_path: BTreeMap<Vec<u8>, u64>,
    inodes: HashSet<u64>,
    /// How many watches were added to `events`, including those for files that have left the list.
    added: usize,
    /// A scan that began at this clock or later has seen all that happened to the files.
    disturbed: Option<Clock>,
}

impl Links {
    /// Watches the files in `names`, and notes in `ledger` if any may have changed since the last call.
    pub fn follow(&mut self, store: &Store, root: &Path, names: Option<Hash>, ledger: &mut Ledger) {
        let is_new = std::mem::replace(&mut self.names, names) != names;
        if is_new {
            let list: LinkNames = names.and_then(|hash| store.get_value(hash).ok()).unwrap_or_default();
            self.watch(root, list);
        }
        let Some(events) = &self.events else { return };
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(events, &mut buffer);
        if std::iter::from_fn(|| reader.next().ok().map(drop)).count() > 0 || is_new {
            ledger.note(TreePath::default(), Depth::Itself);
            self.disturbed = Some(ledger.now());
        }
    }

    fn watch(&mut self, root: &Path, list: LinkNames) {
        // Half of the user's watches are left for other programs.
        if list.is_empty() || list.len() > max_watches() / 2 {
            return *self = Self { names: self.names, ..Self::default() };
        }
        if self.events.is_none() || self.added > (2 * list.len()).min(max_watches() / 2) {
            let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
            *self = Self { names: self.names, events, ..Self::default() };
        }
        for (path, _) in list.iter().filter(|(path, inode)| self.by_path.get(path.as_bytes()) != Some(inode))
        {
            self.events
                .take_if(|events| inotify::add_watch(events, root.join(path.relative()), EVENTS).is_err());
            self.added += 1;
        }
        self.inodes = list.iter().map(|(_, inode)| *inode).collect();
        self.by_path = list.into_iter().map(|(path, inode)| (path.as_bytes().to_vec(), inode)).collect();
    }

    /// Whether the files in `names` are as the scan at `since` found them, given the directory's own `changes` and the
    /// inodes that are `mapped` for writing.
    pub fn are_quiet(
        &self,
        names: Hash,
        since: Clock,
        changes: &[(TreePath, Depth)],
        mapped: &[u64],
    ) -> bool {
        let has_link = |(path, depth): &(TreePath, Depth)| {
            let below = [path.as_bytes(), if path.is_root() { b"" } else { b"/" }].concat();
            let is_below =
                || self.by_path.range(below.clone()..).next().is_some_and(|(own, _)| own.starts_with(&below));
            self.by_path.contains_key(path.as_bytes()) || (*depth == Depth::AllBelow && is_below())
        };
        self.events.is_some()
            && self.names == Some(names)
            && self.disturbed.is_some_and(|disturbed| !since.is_before(disturbed))
            && !changes.iter().any(has_link)
            && !mapped.iter().any(|inode| self.inodes.contains(inode))
    }
}
