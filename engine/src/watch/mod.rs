//! Checkpoints that follow writes, and the knowledge of what was written that makes every checkpoint quick.
//!
//! A watcher is a process of its own for a folder, and a part of a machine's supervisor. For each host directory it
//! keeps a [`tree`] of inotify watches, whose events go into a [`ledger`]. The [`service`] tells scans what is in
//! the ledgers, and the [`saver`] takes a checkpoint after each burst.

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
/// Held while a watcher is started, and by one that is ending, so that none is taken for running while it ends.
const DOOR_LOCK: &str = "watcher-door.lock";
/// Held by one of those who want a watcher for as long as they live.
const WANTED_LOCK: &str = "watcher-wanted.lock";
const PROBLEM_FILE: &str = "watcher-problem";

/// What takes checkpoints by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Watched {
    Nothing,
    /// A machine's mounts, and not its disk.
    Mounts,
    Everything,
}

/// Keeps a sandbox watched until it is dropped, or its process ends.
pub struct Watching {
    sandbox: Sandbox,
    /// The first number that has not been told of.
    next: u64,
    /// `None` while another has it.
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
    /// From now on each burst of writes is followed by a checkpoint. After a reboot, any checkpoint resumes that.
    pub fn watch(&self) -> Result<()> {
        self.start_watcher(|| self.set_watched(true))
    }

    /// Like [`watch`](Self::watch), for a while.
    pub fn watch_meanwhile(&self) -> Result<Watching> {
        let next = self.column("next_number")?;
        let wanted = self.start_watcher(|| Lock::claim(&self.directory().join(WANTED_LOCK)))?;
        Ok(Watching { sandbox: self.clone(), next, wanted })
    }

    /// Takes back [`watch`](Self::watch), and the watching of a machine's mounts.
    pub fn unwatch(&self) -> Result<()> {
        self.set_watched(false)?;
        if self.wanted_watch()? == Watched::Nothing {
            // These wait out a checkpoint that it has begun, and its end.
            drop(self.lock()?);
            drop(self.watch_lock(ALIVE_LOCK, Access::Shared)?);
        }
        Ok(())
    }

    /// What is watched right now, and what goes wrong with that.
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

    /// Starts a folder's watcher if it is wanted and gone, and does not wait for it.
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
        let door = self.watch_lock(DOOR_LOCK, Access::Exclusive)?;
        let wanted = want()?;
        if Socket::Watcher.connect(self).is_err() {
            let (_, mut ready) = self.engine.spawn_helper(&Job::Watch(self.id), Stdio::null())?;
            // It says nothing if another has come first.
            let _ = ready.read_exact(&mut [0]);
            Socket::Watcher.connect(self).doing("start a watcher")?;
        }
        drop(door);
        // What was written before now is a version too. The watcher tries again, and keeps the reason.
        if let Err(error) = self.save(&Draft::new(Cause::Watch, &self.engine.host.actor)) {
            self.engine.reporter.go_on()?;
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

/// The life of a folder's watcher.
pub(crate) fn folder(sandbox: &Sandbox) -> Result<()> {
    let Some(alive) = Lock::claim(&sandbox.directory().join(ALIVE_LOCK))? else { return Ok(()) };
    let mut saver = Saver::new(sandbox, Service::start(sandbox)?, || 0);
    // Whoever revives a watcher does not listen.
    let _ = std::io::stdout().write_all(b"\n");
    loop {
        saver.run_while(|wanted| wanted == Watched::Everything)?;
        let door = Lock::take(&sandbox.directory().join(DOOR_LOCK), Access::Exclusive, &Silent)?;
        if sandbox.wanted_watch()? != Watched::Everything {
            Socket::Watcher.withdraw(sandbox).doing("close the watcher's socket")?;
            // Both are released when the process has ended.
            std::mem::forget((door, alive));
            return sandbox.engine.store.write(|db| crate::folder::set_watch_bases(db, sandbox.id, &[]));
        }
    }
}

/// Watches a machine for as long as this process lives. `disk_writes` counts those that no checkpoint has.
pub(crate) fn beside_machine(sandbox: &Sandbox, disk_writes: impl Fn() -> u64 + Send + 'static) {
    let (sandbox, service) = (sandbox.clone(), Service::start(sandbox));
    std::thread::spawn(move || {
        let ended =
            service.and_then(|service| Saver::new(&sandbox, service, disk_writes).run_while(|_| true));
        ended.unwrap_or_else(|error| saver::tell(&sandbox, Some(&format!("the watcher has ended: {error}"))));
    });
}
