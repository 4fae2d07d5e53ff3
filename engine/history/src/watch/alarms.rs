//! The watcher's service on a system without inotify. It knows that something was written, and not what.

use std::path::PathBuf;
use std::sync::Arc;

use belay_base::error::{Context, Result, reason};
use belay_base::path::TreePath;
use belay_base::sys::alarm::Alarm;
use belay_directory::ledger::{Clock, Depth, Ledger};
use belay_directory::root::{Identity, identity};
use parking_lot::Mutex;

use crate::sandbox::Sandbox;
use crate::socket::Socket;

/// The watcher's state for one host directory.
#[derive(Default)]
pub(super) struct Directory {
    root: (PathBuf, Option<Identity>),
    /// `None` while the root is missing or cannot be watched.
    alarm: Option<Alarm>,
    /// Only its clock is used.
    ledger: Ledger,
    /// Why the directory cannot be watched.
    pub inability: Option<String>,
}

impl Directory {
    /// An alarm may ring late, so any directory that exists may have writes that the last scan lacks.
    pub(super) fn is_unsaved(&self) -> bool {
        self.root.1.is_some()
    }

    pub(super) fn is_watched(&self) -> bool {
        self.alarm.is_some()
    }

    /// Sets a new alarm if the root has been moved, deleted or replaced.
    fn follow(&mut self, path: PathBuf) {
        let found = identity(&path);
        if std::mem::replace(&mut self.root, (path, found)) != self.root {
            let alarm = found.map(|_| Alarm::new(&self.root.0)).transpose();
            self.inability =
                alarm.as_ref().err().map(|error| format!("it cannot be watched: {}", reason(error)));
            self.alarm = alarm.ok().flatten();
            self.ledger.lose_track(None);
        }
    }

    fn clock(&mut self) -> Clock {
        if self.alarm.as_ref().is_some_and(Alarm::has_rung) {
            self.ledger.note(TreePath::default(), Depth::AllBelow);
        }
        self.ledger.now()
    }
}

#[derive(Clone)]
pub(super) struct Service {
    sandbox: Sandbox,
    directories: Arc<Mutex<Vec<Directory>>>,
}

impl Service {
    pub(super) fn start(sandbox: &Sandbox) -> Result<Self> {
        let directories = Vec::from_iter(sandbox.folders().iter().map(|_| Directory::default()));
        let service = Self { sandbox: sandbox.clone(), directories: Arc::new(directories.into()) };
        service.with_directories(|_| ())?;
        // Others connect only to learn that the watcher is alive.
        let listener = Socket::Watcher.listen(sandbox).doing("listen on the watcher's socket")?;
        std::thread::spawn(move || listener.incoming().for_each(drop));
        Ok(service)
    }

    /// Brings the directories up to date, then passes them to `look`.
    pub(super) fn with_directories<T>(&self, look: impl FnOnce(&mut [Directory]) -> T) -> Result<T> {
        let (folders, mut directories) = (self.sandbox.current()?.folders(), self.directories.lock());
        directories
            .iter_mut()
            .zip(folders)
            .for_each(|(own, folder)| own.follow(folder.spec.root.path().to_owned()));
        Ok(look(&mut directories))
    }

    pub(super) fn clocks(&self) -> Vec<Clock> {
        self.directories.lock().iter_mut().map(Directory::clock).collect()
    }
}
