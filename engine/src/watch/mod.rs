//! Takes a checkpoint after each burst of writes, and tracks the written paths so that every checkpoint is quick.
//!
//! A folder's watcher is a separate process, and a machine's watcher is part of its supervisor. For each host
//! directory, the watcher keeps a [`Tree`](belay_directory::inotify::Tree) of inotify watches, whose events go into a
//! [`Ledger`](belay_directory::ledger::Ledger). The [`service`] tells scans what is in the ledgers, and the [`saver`]
//! takes a checkpoint after each burst.

mod saver;
mod service;

use std::io::{Read, Write};
use std::process::Stdio;

use belay_base::error::{Context, Result};
use belay_base::progress::Silent;
use belay_store::lock::{Access, Lock};
use serde::Serialize;
pub(crate) use service::Line;

use self::saver::Saver;
use self::service::Service;
use crate::helper::Job;
use crate::sandbox::{Sandbox, SandboxState};
use crate::socket::Socket;
use crate::timeline::{Cause, Checkpoint, Draft};

/// Held by a folder's watcher for as long as it lives.
const ALIVE_LOCK: &str = "watcher.lock";
/// Held while a watcher starts or exits, so that an exiting watcher is not mistaken for a running one.
const START_STOP_LOCK: &str = "watcher-door.lock";
/// Held by a process that wants the sandbox watched for as long as that process lives. Only one holds it at a time.
const WANTED_LOCK: &str = "watcher-wanted.lock";
const PROBLEM_FILE: &str = "watcher-problem";

/// Which parts of a sandbox get a checkpoint automatically after writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Watched {
    Nothing,
    /// A machine's mounts, and not its disk.
    Mounts,
    Everything,
}

/// Keeps a sandbox watched until this value is dropped, or its process ends.
pub struct Watching {
    sandbox: Sandbox,
    /// The first checkpoint number that [`news`](Self::news) has not yet seen.
    next: u64,
    /// The [`WANTED_LOCK`], or `None` while another process holds it.
    wanted: Option<Lock>,
}

impl Watching {
    /// The checkpoints that the watcher has taken since the last call.
    pub fn news(&mut self) -> Result<Vec<Checkpoint>> {
        if self.wanted.is_none() {
            self.wanted = Lock::try_take(&self.sandbox.directory().join(WANTED_LOCK), Access::Exclusive)?;
        }
        self.sandbox.revive_watcher()?;
        let mut news = self.sandbox.checkpoints_from(self.next)?;
        self.next = news.last().map_or(self.next, |last| last.id.number() + 1);
        news.retain(|checkpoint| checkpoint.cause == Cause::Watch);
        Ok(news)
    }

    /// Why watching is slow, or is not being done.
    pub fn problem(&self) -> Option<String> {
        self.sandbox.watch_problem()
    }
}

impl Sandbox {
    /// Turns on a checkpoint after each burst of writes. After a reboot, any checkpoint restarts the watcher.
    pub fn watch(&self) -> Result<()> {
        self.start_watcher(|| self.set_watched(true))
    }

    /// Like [`watch`](Self::watch), but only until the returned [`Watching`] is dropped.
    pub fn watch_meanwhile(&self) -> Result<Watching> {
        let next = self.column("next_number")?;
        let wanted = self.start_watcher(|| Lock::claim(&self.directory().join(WANTED_LOCK)))?;
        Ok(Watching { sandbox: self.clone(), next, wanted })
    }

    /// Turns off [`watch`](Self::watch), and also the default watching of a machine's mounts.
    pub fn unwatch(&self) -> Result<()> {
        self.set_watched(false)?;
        if self.wanted_watch()? == Watched::Nothing {
            // Wait for the watcher to finish any checkpoint that it has begun, and then to exit.
            drop(self.lock()?);
            drop(self.watch_lock(ALIVE_LOCK, Access::Shared)?);
        }
        Ok(())
    }

    /// What is being watched, and any problem with the watching.
    pub(crate) fn watch_state(&self, state: SandboxState) -> Result<(Watched, Option<String>)> {
        let is_alive = match self.folder() {
            Some(_) => Socket::Watcher.connect(self).is_ok(),
            None => state == SandboxState::Running,
        };
        Ok(match self.wanted_watch()? {
            Watched::Nothing => (Watched::Nothing, None),
            wanted if is_alive => (wanted, self.watch_problem()),
            _ if self.folder().is_none() => (Watched::Nothing, None),
            _ => (
                Watched::Nothing,
                Some("the watcher has ended, and the next checkpoint starts it again".to_owned()),
            ),
        })
    }

    fn watch_problem(&self) -> Option<String> {
        std::fs::read_to_string(self.directory().join(PROBLEM_FILE)).ok()
    }

    /// Starts a folder's watcher if it should be running and is not. Does not wait for the watcher to be ready.
    pub(crate) fn revive_watcher(&self) -> Result<()> {
        if self.folder().is_some()
            && self.wanted_watch()? == Watched::Everything
            && Socket::Watcher.connect(self).is_err()
        {
            self.engine.spawn_helper(&Job::Watch(self.id), Stdio::null())?;
        }
        Ok(())
    }

    fn start_watcher<T>(&self, want: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.folder().is_none() {
            return self.start(false).and_then(|()| want());
        }
        self.folder_spec()?.require_root(&self.name)?;
        let door = self.watch_lock(START_STOP_LOCK, Access::Exclusive)?;
        let wanted = want()?;
        if Socket::Watcher.connect(self).is_err() {
            let (_, mut ready) = self.engine.spawn_helper(&Job::Watch(self.id), Stdio::null())?;
            // The new watcher writes a byte when it is ready, or nothing if another watcher started first.
            let _ = ready.read_exact(&mut [0]);
            Socket::Watcher.connect(self).doing("start a watcher")?;
        }
        drop(door);
        // Also save what was written before watching began. If that fails, the watcher retries and records the reason.
        if let Err(error) = self.save(&Draft::new(Cause::Watch, &self.engine.host.actor)) {
            self.engine.reporter.check_cancelled()?;
            self.engine.reporter.notice(&format!("{} is watched, and not saved yet: {error}", self.name));
        }
        Ok(wanted)
    }

    fn wanted_watch(&self) -> Result<Watched> {
        let path = self.directory().join(WANTED_LOCK);
        let is_followed = path.exists() && Lock::try_take(&path, Access::Shared)?.is_none();
        Ok(match self.column("is_watched")? {
            _ if is_followed => Watched::Everything,
            Some(true) => Watched::Everything,
            None if self.folder().is_none() && !self.spec.folders().is_empty() => Watched::Mounts,
            _ => Watched::Nothing,
        })
    }

    fn set_watched(&self, is_watched: bool) -> Result<()> {
        let sql = "UPDATE sandboxes SET is_watched = ? WHERE id = ?";
        self.engine.store.write(|db| Ok(db.execute(sql, (is_watched, self.id)).map(drop)?))
    }

    fn watch_lock(&self, name: &str, access: Access) -> Result<Lock> {
        Lock::take(&self.directory().join(name), access, &*self.engine.reporter)
    }
}

/// The main loop of a folder's watcher process.
pub(crate) fn folder(sandbox: &Sandbox) -> Result<()> {
    let Some(alive) = Lock::claim(&sandbox.directory().join(ALIVE_LOCK))? else { return Ok(()) };
    let mut saver = Saver::new(sandbox, Service::start(sandbox)?, || 0);
    // Signal readiness. The write may fail, because `revive_watcher` does not listen.
    let _ = std::io::stdout().write_all(b"\n");
    loop {
        saver.run_while(|wanted| wanted == Watched::Everything)?;
        let door = Lock::take(&sandbox.directory().join(START_STOP_LOCK), Access::Exclusive, &Silent)?;
        if sandbox.wanted_watch()? != Watched::Everything {
            Socket::Watcher.withdraw(sandbox).doing("close the watcher's socket")?;
            // Hold both locks until the process has ended.
            std::mem::forget((door, alive));
            return sandbox.engine.store.write(|db| crate::folder::set_watch_bases(db, sandbox.id, &[]));
        }
    }
}

/// Watches a machine for as long as this process lives.
/// `disk_writes` counts the disk writes that are not yet in a checkpoint.
pub(crate) fn beside_machine(sandbox: &Sandbox, disk_writes: impl Fn() -> u64 + Send + 'static) {
    let (sandbox, service) = (sandbox.clone(), Service::start(sandbox));
    std::thread::spawn(move || {
        let ended =
            service.and_then(|service| Saver::new(&sandbox, service, disk_writes).run_while(|_| true));
        ended.unwrap_or_else(|error| saver::tell(&sandbox, Some(&format!("the watcher has ended: {error}"))));
    });
}
