//! Keeps a sandbox's inotify watches and ledgers up to date, and answers the scans that ask what has changed.

use std::collections::HashSet;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use belay_base::error::{Context, Result};
use belay_base::path::{TreePath, path_bytes};
use belay_base::sys;
use belay_directory::increment::Base;
use belay_directory::inotify::{Broken, Tree};
use belay_directory::ledger::{Clock, Ledger, Report};
use belay_directory::links::Links;
use belay_directory::root::identity;
use belay_store::{Hash, decode, encode};
use belay_tree::snapshot::Snapshot;
use bstr::ByteSlice;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::sandbox::Sandbox;
use crate::socket::Socket;
use crate::tracked::Tracked;
use crate::watch_link::Question;

const TICK: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
const RETRY_AFTER: Duration = Duration::from_secs(60);
const OVERFLOW: &str = "more was written at once than inotify's queue holds";

/// The watcher's state for one host directory.
pub(super) struct Directory {
    root: PathBuf,
    /// The inotify watches. `None` while the root is missing or cannot be watched.
    tree: Option<Tree>,
    ledger: Ledger,
    links: Links,
    /// Why the directory cannot be watched.
    pub inability: Option<String>,
    built: Instant,
    /// The snapshot whose left-out paths are not watched, and those paths.
    followed: (Hash, HashSet<TreePath>),
    saved: Option<Clock>,
    /// The lines of the mount table for mount points above, at or below the root.
    mounts: Vec<u8>,
}

impl Directory {
    /// Whether the directory may have writes that the last scan lacks. A missing root has none.
    pub(super) fn is_unsaved(&self) -> bool {
        self.inability.is_some() || (self.tree.is_some() && self.saved != Some(self.ledger.now()))
    }

    pub(super) fn is_watched(&self) -> bool {
        self.tree.is_some()
    }

    fn rebuild(&mut self, problem: Option<String>) {
        self.tree = None;
        (self.tree, self.inability) = match Tree::new(&self.root, self.followed.1.clone()) {
            Ok(tree) => (Some(tree), None),
            Err(Broken::Unable(why)) => (None, Some(why)),
            Err(_) => (None, None),
        };
        self.built = Instant::now();
        self.links = Links::default();
        self.ledger.lose_track(problem);
    }

    fn with_tree(&mut self, work: impl FnOnce(&mut Tree, &mut Ledger) -> Result<(), Broken>) {
        match self.tree.as_mut().map(|tree| work(tree, &mut self.ledger)) {
            Some(Err(Broken::RootChanged)) => self.rebuild(None),
            Some(Err(Broken::Overflow)) => self.rebuild(Some(OVERFLOW.to_owned())),
            Some(Err(Broken::Unable(why))) => (self.tree, self.inability) = (None, Some(why)),
            _ => {}
        }
    }

    /// Updates the directory's state from the catalog, and reads its pending inotify events.
    fn catch_up(&mut self, sandbox: &Sandbox, root: PathBuf, base: Option<Base>, head: Hash) -> Result<()> {
        let snapshot = base.map_or(head, |base| base.snapshot);
        let mut skips_other_paths = false;
        if snapshot != self.followed.0 {
            let left_out = sandbox.engine.store.get_value::<Snapshot>(snapshot)?.left_out;
            let skipped: HashSet<_> =
                left_out.into_iter().map(|(path, _)| path).filter(|path| !path.is_root()).collect();
            skips_other_paths = skipped != self.followed.1;
            self.with_tree(|tree, ledger| tree.skip(&skipped, ledger));
            self.followed = (snapshot, skipped);
        }
        let is_stale = match &self.tree {
            Some(tree) => identity(&root) != Some(tree.identity),
            None if self.inability.is_some() => skips_other_paths || self.built.elapsed() > RETRY_AFTER,
            None => identity(&root).is_some(),
        };
        if std::mem::replace(&mut self.root, root) != self.root || is_stale {
            self.rebuild(None);
        }
        self.saved = base.map(|base| base.clock);
        self.saved.into_iter().for_each(|saved| self.ledger.forget_until(saved));
        self.with_tree(|tree, ledger| tree.drain(ledger).and_then(|()| tree.retry(ledger)));
        let links = base.and_then(|base| Some(base.linked?.names)).filter(|_| self.tree.is_some());
        self.links.follow(&sandbox.engine.store, &self.root, links, &mut self.ledger);
        Ok(())
    }

    /// Rebuilds the watches if the mounts changed. Mounting raises no event, and hides the watched directories.
    fn check_mounts(&mut self, table: &[u8]) {
        let concerns = |line: &&[u8]| {
            // The table escapes some characters, so compare a mount point only up to its first escape.
            let point = line.fields().nth(4).unwrap_or_default();
            let (point, root) = (point.split_str("\\").next().unwrap_or_default(), path_bytes(&self.root));
            point.starts_with(root) || root.starts_with(point)
        };
        let mounts = table.lines_with_terminator().filter(concerns).collect::<Vec<_>>().concat();
        let before = std::mem::replace(&mut self.mounts, mounts);
        if !before.is_empty() && before != self.mounts {
            self.rebuild(None);
        }
    }

    fn answer(&mut self, question: &Question) -> Report {
        if self.tree.as_ref().is_none_or(|tree| tree.identity != question.root) {
            self.ledger.lose_track(self.inability.clone());
            let report = self.ledger.since(None);
            // Reset the ledger again, so that the next scan does not rely on the unwatched time after this one.
            self.ledger.lose_track(None);
            return report;
        }
        let report = self.ledger.since(question.since);
        let known = question.links.zip(question.since).zip(report.changes.as_ref());
        let are_links_quiet = known.is_some_and(|((names, since), changes)| {
            self.links.are_quiet(names, since, changes, &question.mapped)
        });
        Report { are_links_quiet, ..report }
    }
}

#[derive(Clone)]
pub(super) struct Service(Arc<Mutex<Watches>>);

struct Watches {
    sandbox: Sandbox,
    directories: Vec<Directory>,
    mount_table: File,
}

impl Service {
    pub(super) fn start(sandbox: &Sandbox) -> Result<Self> {
        let directory = |folder: &Tracked| Directory {
            root: folder.spec.root.path().to_owned(),
            tree: None,
            ledger: Ledger::default(),
            links: Links::default(),
            inability: None,
            built: Instant::now(),
            followed: Default::default(),
            saved: None,
            mounts: Vec::new(),
        };
        let directories: Vec<_> = sandbox.folders().iter().map(directory).collect();
        let mount_table = File::open(sys::linux::MOUNT_TABLE).doing("read the table of mounts")?;
        let listener = (!directories.is_empty()).then(|| Socket::Watcher.listen(sandbox));
        let service =
            Self(Arc::new(Mutex::new(Watches { sandbox: sandbox.clone(), directories, mount_table })));
        if let Some(listener) = listener.transpose().doing("listen on the watcher's socket")? {
            let (answering, draining) = (service.clone(), service.clone());
            std::thread::spawn(move || answering.answer_all(&listener));
            std::thread::spawn(move || draining.drain_forever());
        }
        Ok(service)
    }

    /// Brings the directories up to date, then passes them to `look`.
    pub(super) fn with_directories<T>(&self, look: impl FnOnce(&mut [Directory]) -> T) -> Result<T> {
        let mut watches = self.0.lock();
        watches.catch_up().map(|()| look(&mut watches.directories))
    }

    /// The clock of each ledger.
    /// Cheaper than [`with_directories`](Self::with_directories), but does not learn what other scans have saved.
    pub(super) fn clocks(&self) -> Vec<Clock> {
        self.0.lock().directories.iter().map(|directory| directory.ledger.now()).collect()
    }

    /// Answers each scan in a separate thread, so that a stopped scan cannot hold up the next.
    fn answer_all(&self, listener: &UnixListener) {
        for mut client in listener.incoming().flatten() {
            let service = self.clone();
            std::thread::spawn(move || {
                let mut bytes = Vec::new();
                client.read_to_end(&mut bytes).ok()?;
                let question: Question = decode(&bytes).ok()?;
                let report =
                    service.with_directories(|all| Some(all.get_mut(question.index)?.answer(&question)));
                client.write_all(&encode(&report.ok()??)).ok()
            });
        }
    }

    fn drain_forever(&self) {
        loop {
            let queues: Vec<Arc<OwnedFd>> = {
                let directories = &mut self.0.lock().directories;
                directories.iter_mut().for_each(|directory| directory.with_tree(Tree::drain));
                directories
                    .iter()
                    .filter_map(|directory| Some(Arc::clone(&directory.tree.as_ref()?.events)))
                    .collect()
            };
            let mut ready: Vec<_> = queues.iter().map(|queue| PollFd::new(queue, PollFlags::IN)).collect();
            // If polling fails, the next iteration reads the events anyway.
            let _ = poll(&mut ready, Some(&TICK));
            // Pause briefly, because inotify merges identical events while they wait in its queue.
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Watches {
    fn catch_up(&mut self) -> Result<()> {
        if self.directories.is_empty() {
            return Ok(());
        }
        let sandbox = self.sandbox.current()?;
        let (bases, head) =
            (sandbox.read(|rows| rows.watch_bases())?, sandbox.state(sandbox.head_number()?)?);
        let mut changed = [PollFd::new(&self.mount_table, PollFlags::PRI)];
        let is_new =
            self.directories[0].mounts.is_empty() || poll(&mut changed, Some(&Timespec::default())) != Ok(0);
        if is_new {
            let mut table = Vec::new();
            self.mount_table
                .rewind()
                .and_then(|()| self.mount_table.read_to_end(&mut table))
                .doing("read the table of mounts")?;
            self.directories.iter_mut().for_each(|directory| directory.check_mounts(&table));
        }
        for (directory, folder) in self.directories.iter_mut().zip(sandbox.folders()) {
            let (root, base) =
                (folder.spec.root.path().to_owned(), bases.get(folder.index).copied().flatten());
            directory.catch_up(&sandbox, root, base, head.snapshot(folder.index)?)?;
        }
        Ok(())
    }
}
