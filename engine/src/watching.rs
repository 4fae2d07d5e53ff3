//! Turns watching on and off.

use std::io::Read;
use std::path::Path;
use std::process::Stdio;

use belay_backends::folder::create_folder;
use belay_base::error::{Context, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::names::SandboxName;
use belay_catalog::checkpoints::{Cause, Checkpoint};
use belay_history::draft::Draft;
use belay_history::helper::Job;
use belay_history::sandbox::{Engine, Sandbox};
use belay_history::socket::Socket;
use belay_history::tracked::FolderOptions;
use belay_history::watch_link::{
    ALIVE_LOCK, START_STOP_LOCK, WANTED_LOCK, Watched, revive_watcher, wanted_watch, watch_problem,
};
use belay_store::lock::{Access, Lock};
use belay_undo::recovery::lock_settled;

use crate::checkpoint::save;
use crate::lookup::sandbox_of;

/// Keeps a sandbox watched until this value is dropped, or its process ends.
pub struct Watching {
    sandbox: Sandbox,
    /// The first checkpoint number that [`news`](Self::news) has not yet seen.
    next: CheckpointNumber,
    /// The [`WANTED_LOCK`], or `None` while another process holds it.
    wanted: Option<Lock>,
}

impl Watching {
    /// The checkpoints that the watcher has taken since the last call.
    pub fn news(&mut self) -> Result<Vec<Checkpoint>> {
        if self.wanted.is_none() {
            self.wanted = Lock::try_take(&self.sandbox.directory().join(WANTED_LOCK), Access::Exclusive)?;
        }
        revive_watcher(&self.sandbox)?;
        let mut news = self.sandbox.read(|rows| rows.checkpoints_from(self.next))?;
        self.next = news.last().map_or(self.next, |last| last.id.number().next());
        news.retain(|checkpoint| checkpoint.cause == Cause::Watch);
        Ok(news)
    }

    /// Why watching is slow, or is not being done.
    pub fn problem(&self) -> Option<String> {
        watch_problem(&self.sandbox)
    }
}

/// Starts to protect `directory`: makes it a sandbox called `name`, unless it is that one already, and watches it.
/// If watching fails, that is only reported, since steps are saved without it.
pub fn track(engine: &Engine, name: &SandboxName, directory: &Path) -> Result<Sandbox> {
    let sandbox = match sandbox_of(engine, directory)?.filter(|known| known.name() == name) {
        Some(known) => known,
        None => create_folder(engine, name, directory, &FolderOptions::default())?,
    };
    watch(&sandbox)
        .unwrap_or_else(|error| engine.reporter.notice(&format!("{name} is not watched: {error}")));
    Ok(sandbox)
}

/// Turns on a checkpoint after each burst of writes. After a reboot, any checkpoint restarts the watcher.
pub fn watch(sandbox: &Sandbox) -> Result<()> {
    start_watcher(sandbox, || sandbox.write(|rows| rows.set_watched(true)))
}

/// Like [`watch`], but only until the returned [`Watching`] is dropped.
pub fn watch_meanwhile(sandbox: &Sandbox) -> Result<Watching> {
    let next = sandbox.read(|rows| rows.next_checkpoint())?;
    let wanted = start_watcher(sandbox, || Lock::claim(&sandbox.directory().join(WANTED_LOCK)))?;
    Ok(Watching { sandbox: sandbox.clone(), next, wanted })
}

/// Turns off [`watch`], and also the default watching of a machine's mounts.
pub fn unwatch(sandbox: &Sandbox) -> Result<()> {
    sandbox.write(|rows| rows.set_watched(false))?;
    if wanted_watch(sandbox)? == Watched::Nothing {
        // Wait for the watcher to finish any checkpoint that it has begun, and then to exit.
        drop(sandbox.lock()?);
        drop(watch_lock(sandbox, ALIVE_LOCK, Access::Shared)?);
    }
    Ok(())
}

fn start_watcher<T>(sandbox: &Sandbox, want: impl FnOnce() -> Result<T>) -> Result<T> {
    sandbox.check_owned()?;
    if sandbox.capabilities().has_supervisor {
        return lock_settled(sandbox)?.with_supervisor(|supervisor| supervisor.start()).and_then(|()| want());
    }
    sandbox.check_root()?;
    let door = watch_lock(sandbox, START_STOP_LOCK, Access::Exclusive)?;
    let wanted = want()?;
    if Socket::Watcher.connect(sandbox).is_err() {
        let (_, mut ready) = sandbox.engine.spawn_helper(&Job::Watch(sandbox.id), Stdio::null())?;
        // The new watcher writes a byte when it is ready, or nothing if another watcher started first.
        let _ = ready.read_exact(&mut [0]);
        Socket::Watcher.connect(sandbox).doing("start a watcher")?;
    }
    drop(door);
    // Also save what was written before watching began. If that fails, the watcher retries and records the reason.
    if let Err(error) = save(sandbox, &Draft::new(Cause::Watch, &sandbox.engine.host.actor)) {
        sandbox.engine.reporter.check_cancelled()?;
        sandbox.engine.reporter.notice(&format!("{} is watched, and not saved yet: {error}", sandbox.name));
    }
    Ok(wanted)
}

fn watch_lock(sandbox: &Sandbox, name: &str, access: Access) -> Result<Lock> {
    Lock::take(&sandbox.directory().join(name), access, &*sandbox.engine.reporter)
}
