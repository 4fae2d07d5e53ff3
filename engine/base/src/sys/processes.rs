//! The host's processes.

use std::collections::HashSet;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::Duration;

use jiff::Timestamp;
use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};

use super::system::processes as system;
pub use super::system::processes::{
    all, arguments_of, directory_of, ids_of, listening_ports, lower_thread_priority, program_of, variable_of,
};

/// A process, identified by its id and start time, so that a later process with the same id is not mistaken for it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Process {
    pid: u32,
    /// The start time, in the system's own unit.
    started: u64,
}

impl PartialEq for Process {
    fn eq(&self, other: &Self) -> bool {
        self.pid == other.pid && system::is_same_start(self.started, other.started)
    }
}

impl Process {
    /// `None` if the process has ended.
    pub fn find(pid: u32) -> Option<Self> {
        system::start_of(pid).map(|started| Self { pid, started })
    }

    pub fn pid(self) -> u32 {
        self.pid
    }

    pub fn is_alive(self) -> bool {
        Self::find(self.pid) == Some(self)
    }

    /// Does nothing if the process has ended.
    pub fn signal(self, signal: rustix::process::Signal) {
        if let Some(pid) = Pid::from_raw(self.pid as i32).filter(|_| self.is_alive()) {
            let _ = rustix::process::kill_process(pid, signal);
        }
    }

    /// When the process started, rounded down to a tick.
    pub fn started_at(self) -> Timestamp {
        system::start_time(self.started)
    }

    /// Whether the process certainly started before `time`. False if it started within a tick of `time`, because
    /// the order is then unknown.
    pub fn started_before(self, time: Timestamp) -> bool {
        self.started_at() + system::TICK <= time
    }
}

/// `None` if the process has ended.
pub fn parent_of(pid: u32) -> Option<u32> {
    system::parent_of(pid)
}

/// The children of `pid`, their children, and so on.
pub fn descendants(pid: u32) -> Vec<u32> {
    system::children_of(pid)
        .into_iter()
        .flat_map(|child| [vec![child], descendants(child)].concat())
        .collect()
}

/// `pid`, its parent, its grandparent and so on, stopping before init.
pub fn ancestry(pid: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(pid), |&pid| parent_of(pid).filter(|&parent| parent > 1))
}

/// Kills `processes` and their descendants, and waits a while for them to be gone.
pub fn kill_all(processes: &[Process]) {
    // Each is stopped before its children are listed, so that no new child gets away.
    let (mut all, mut found) =
        (Vec::new(), Vec::from_iter(processes.iter().copied().filter(|own| own.is_alive())));
    while !found.is_empty() {
        found.iter().for_each(|process| process.signal(rustix::process::Signal::STOP));
        all.append(&mut found);
        let children =
            std::collections::BTreeSet::from_iter(all.iter().flat_map(|own: &Process| descendants(own.pid)));
        found.extend(children.into_iter().filter_map(Process::find).filter(|own| !all.contains(own)));
    }
    all.iter().for_each(|process| process.signal(rustix::process::Signal::KILL));
    // A process whose first thread has ended counts as gone, though its other threads may still hold its ports.
    let is_there = |process: &Process| process.is_alive() || system::has_threads_left(process.pid);
    let deadline = std::time::Instant::now() + Duration::from_secs(10);
    while all.iter().any(is_there) && std::time::Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Whether this user has a process with this id. It may be a later process than the one that was meant.
pub fn exists(pid: u32) -> bool {
    Pid::from_raw(pid as i32).is_some_and(|pid| test_kill_process(pid).is_ok())
}

/// Converts `status` as a shell does: a fatal signal gives 128 plus the signal's number.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(255)
}

/// The processes that started at `since` or later, and that descend from `parent` or have their working directory in
/// one of `roots`. Leaves out this process, its ancestors, and any process that runs the program `belay`.
pub fn started_since(since: Timestamp, parent: u32, roots: &[PathBuf], belay: &Path) -> Vec<Process> {
    let (own, belay) = (HashSet::<u32>::from_iter(ancestry(std::process::id())), belay.canonicalize().ok());
    let is_wanted = |&Process { pid, .. }: &Process| {
        let is_in_root =
            directory_of(pid).is_some_and(|directory| roots.iter().any(|root| directory.starts_with(root)));
        !own.contains(&pid)
            && (is_in_root || ancestry(pid).any(|ancestor| ancestor == parent))
            && system::executable_of(pid) != belay
    };
    all()
        .into_iter()
        .filter_map(Process::find)
        .filter(|process| !process.started_before(since))
        .filter(is_wanted)
        .collect()
}

/// Whether this process ignores `signal`, as it ignores SIGHUP under `nohup`.
pub fn ignores_signal(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only writes to that value.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Returns a path to this executable. On Linux it works even after an upgrade has removed the file.
pub fn own_program() -> PathBuf {
    std::env::current_exe()
        .ok()
        .filter(|path| path.exists())
        .unwrap_or_else(|| system::PROGRAM_IF_REMOVED.into())
}
