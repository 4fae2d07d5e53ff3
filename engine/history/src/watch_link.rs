//! How other processes reach a sandbox's watcher: its locks, its socket, and whether it is wanted.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::Duration;

use belay_base::error::Result;
use belay_directory::increment::Base;
use belay_directory::ledger::{Clock, Report};
use belay_directory::root::Identity;
use belay_store::lock::{Access, Lock};
use belay_store::{Hash, decode, encode};
use serde::{Deserialize, Serialize};

use crate::helper::Job;
use crate::sandbox::{Sandbox, SandboxState};
use crate::socket::Socket;

/// Held by a folder's watcher for as long as it lives.
pub const ALIVE_LOCK: &str = "watcher.lock";

/// Held while a watcher starts or exits, so that an exiting watcher is not mistaken for a running one.
pub const START_STOP_LOCK: &str = "watcher-door.lock";

/// Held by a process that wants the sandbox watched for as long as that process lives. Only one holds it at a time.
pub const WANTED_LOCK: &str = "watcher-wanted.lock";

pub(crate) const PROBLEM_FILE: &str = "watcher-problem";

/// How long a scan waits for the watcher's answer before it walks the whole directory.
const PATIENCE: Duration = Duration::from_secs(3);

/// Which parts of a sandbox get a checkpoint automatically after writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Watched {
    Nothing,
    /// A machine's mounts, and not its disk.
    Mounts,
    Everything,
}

#[derive(Serialize, Deserialize)]
pub struct Question {
    pub index: usize,
    pub root: Identity,
    pub since: Option<Clock>,
    /// The last scan's list of hard links, and the inodes that are mapped for writing now.
    pub links: Option<Hash>,
    pub mapped: Vec<u64>,
}

/// A scan's connection to the watcher.
pub struct Line(UnixStream);

impl Line {
    pub fn open(sandbox: &Sandbox) -> Option<Self> {
        let socket = Socket::Watcher.connect(sandbox).ok()?;
        socket.set_read_timeout(Some(PATIENCE)).ok().map(|()| Self(socket))
    }

    /// Asks what was written since the scan `base`. The answer has every write that was complete before this call.
    pub fn ask(
        mut self,
        index: usize,
        root: &OwnedFd,
        base: Option<Base>,
        mapped: &HashSet<u64>,
    ) -> Option<Report> {
        let (since, links) = (base.map(|own| own.clock), base.and_then(|own| Some(own.linked?.names)));
        let (root, mut answer) = (rustix::fs::fstat(root).ok()?, Vec::new());
        self.0
            .write_all(&encode(&Question {
                index,
                root: (belay_base::sys::files::device_of(&root), root.st_ino),
                since,
                links,
                mapped: mapped.iter().copied().collect(),
            }))
            .ok()?;
        self.0.shutdown(Shutdown::Write).and_then(|()| self.0.read_to_end(&mut answer)).ok()?;
        decode(&answer).ok()
    }
}

/// What is being watched, and any problem with the watching.
pub fn watch_state(sandbox: &Sandbox, state: SandboxState) -> Result<(Watched, Option<String>)> {
    let is_alive = match sandbox.capabilities().has_supervisor {
        true => state == SandboxState::Running,
        false => Socket::Watcher.connect(sandbox).is_ok(),
    };
    Ok(match wanted_watch(sandbox)? {
        Watched::Nothing => (Watched::Nothing, None),
        wanted if is_alive => (wanted, watch_problem(sandbox)),
        _ if sandbox.capabilities().has_supervisor => (Watched::Nothing, None),
        _ => (
            Watched::Nothing,
            Some("the watcher has ended, and the next checkpoint starts it again".to_owned()),
        ),
    })
}

pub fn watch_problem(sandbox: &Sandbox) -> Option<String> {
    std::fs::read_to_string(sandbox.directory().join(PROBLEM_FILE)).ok()
}

/// Starts a folder's watcher if it should be running and is not. Does not wait for the watcher to be ready.
pub fn revive_watcher(sandbox: &Sandbox) -> Result<()> {
    if !sandbox.capabilities().has_supervisor
        && wanted_watch(sandbox)? == Watched::Everything
        && Socket::Watcher.connect(sandbox).is_err()
    {
        sandbox.engine.spawn_helper(&Job::Watch(sandbox.id), Stdio::null())?;
    }
    Ok(())
}

pub fn wanted_watch(sandbox: &Sandbox) -> Result<Watched> {
    let path = sandbox.directory().join(WANTED_LOCK);
    let is_followed = path.exists() && Lock::try_take(&path, Access::Shared)?.is_none();
    Ok(match sandbox.read(|rows| rows.is_watched())? {
        _ if is_followed => Watched::Everything,
        Some(true) => Watched::Everything,
        None if sandbox.capabilities().has_supervisor && !sandbox.folders().is_empty() => Watched::Mounts,
        _ => Watched::Nothing,
    })
}
