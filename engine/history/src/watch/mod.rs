//! Takes a checkpoint after each burst of writes, and tracks the written paths so that every checkpoint is quick.
//!
//! A folder's watcher is a separate process, and a machine's watcher is part of its supervisor. For each host
//! directory, the watcher keeps a [`Tree`](belay_directory::inotify::Tree) of inotify watches, whose events go into a
//! [`Ledger`](belay_directory::ledger::Ledger). The [`service`] tells scans what is in the ledgers, and the [`saver`]
//! takes a checkpoint after each burst. Other systems have no inotify. There the service only tells the saver when to
//! scan, and every scan walks.

use std::io::Write;

use belay_base::error::{Context, Result};
use belay_base::progress::Silent;
use belay_store::lock::{Access, Lock};

use self::saver::Saver;
use self::service::Service;
use crate::sandbox::Sandbox;
use crate::socket::Socket;
use crate::watch_link::{ALIVE_LOCK, START_STOP_LOCK, Watched, wanted_watch};

mod saver;
mod schedule;
#[cfg_attr(not(sys = "linux"), path = "alarms.rs")]
mod service;

/// The main loop of a folder's watcher process.
pub fn run_watcher(sandbox: &Sandbox) -> Result<()> {
    let Some(alive) = Lock::claim(&sandbox.directory().join(ALIVE_LOCK))? else { return Ok(()) };
    let mut saver = Saver::new(sandbox, Service::start(sandbox)?, || 0);
    // Signal readiness. The write may fail, because `revive_watcher` does not listen.
    let _ = std::io::stdout().write_all(b"\n");
    loop {
        saver.run_while(|wanted| wanted == Watched::Everything)?;
        let door = Lock::take(&sandbox.directory().join(START_STOP_LOCK), Access::Exclusive, &Silent)?;
        if wanted_watch(sandbox)? != Watched::Everything {
            Socket::Watcher.withdraw(sandbox).doing("close the watcher's socket")?;
            // Hold both locks until the process has ended.
            std::mem::forget((door, alive));
            return sandbox.engine.store.write(|db| sandbox.rows(db).set_watch_bases(&[]));
        }
    }
}

/// Watches a machine for as long as this process lives.
/// `disk_writes` counts the disk writes that are not yet in a checkpoint.
pub fn watch_in_supervisor(sandbox: &Sandbox, disk_writes: impl Fn() -> u64 + Send + 'static) {
    let (sandbox, service) = (sandbox.clone(), Service::start(sandbox));
    std::thread::spawn(move || {
        let ended =
            service.and_then(|service| Saver::new(&sandbox, service, disk_writes).run_while(|_| true));
        ended.unwrap_or_else(|error| saver::tell(&sandbox, Some(&format!("the watcher has ended: {error}"))));
    });
}
