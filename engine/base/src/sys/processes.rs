//! The host's processes, from `/proc`.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::Duration;

use bstr::ByteSlice;
use jiff::Timestamp;
use rustix::process::{Pid, test_kill_process};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// The unit of the times in `/proc`. It does not depend on the kernel's timer frequency.
const TICK: Duration = Duration::from_millis(10);

/// A process, identified by its id and start time, so that a later process with the same id is not mistaken for it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pid: u32,
    /// The start time, in ticks since boot.
    started: u64,
}

impl Process {
    /// `None` if the process has ended.
    pub fn find(pid: u32) -> Option<Self> {
        read_stat(pid).map(|(process, _)| process)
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
        let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
        Timestamp::now()
            - uptime.saturating_sub(TICK.saturating_mul(self.started.try_into().unwrap_or(u32::MAX)))
    }

    /// Whether the process certainly started before `time`. False if it started within a tick of `time`, because
    /// the order is then unknown.
    pub fn started_before(self, time: Timestamp) -> bool {
        self.started_at() + TICK <= time
    }
}

/// The process and its parent's id. `None` if the process has ended.
fn read_stat(pid: u32) -> Option<(Process, u32)> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let fields = Vec::from_iter(stat.rsplit_once_str(") ")?.1.to_str().ok()?.split(' '));
    let process = Process { pid, started: fields.get(19)?.parse().ok()? };
    (!matches!(fields[0], "Z" | "X")).then_some((process, fields[1].parse().ok()?))
}

/// `None` if the process has ended.
pub fn parent_of(pid: u32) -> Option<u32> {
    read_stat(pid).map(|(_, parent)| parent)
}

/// `pid`, its parent, its grandparent and so on, stopping before init.
pub fn ancestry(pid: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(pid), |&pid| parent_of(pid).filter(|&parent| parent > 1))
}

pub(super) fn threads_of(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.filter_map(|thread| thread.file_name().to_str()?.parse().ok()).collect()
}

/// The children of `pid`, their children, and so on. The cost does not depend on the host's other processes.
pub fn descendants(pid: u32) -> Vec<u32> {
    let list = |thread| fs::read_to_string(format!("/proc/{pid}/task/{thread}/children")).unwrap_or_default();
    let children = String::from_iter(threads_of(pid).into_iter().map(list));
    children
        .split(' ')
        .filter_map(|child| child.parse().ok())
        .flat_map(|child| [vec![child], descendants(child)].concat())
        .collect()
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
    let is_there = |process: &Process| process.is_alive() || threads_of(process.pid).len() > 1;
    let deadline = std::time::Instant::now() + Duration::from_secs(10);
    while all.iter().any(is_there) && std::time::Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The process's id in each pid namespace that it is in, from this process's own inwards.
pub fn ids_of(pid: u32) -> Vec<u32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let ids = status.lines().find_map(|line| line.strip_prefix("NSpid:")).unwrap_or_default();
    ids.split_whitespace().filter_map(|id| id.parse().ok()).collect()
}

/// Whether this user has a process with this id. It may be a later process than the one that was meant.
pub fn exists(pid: u32) -> bool {
    Pid::from_raw(pid as i32).is_some_and(|pid| test_kill_process(pid).is_ok())
}

/// The words of the process's command line.
pub fn arguments_of(pid: u32) -> Option<Vec<OsString>> {
    let line = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    Some(line.split(|&byte| byte == 0).map(|word| OsString::from_vec(word.to_vec())).collect())
}

/// Converts `status` as a shell does: a fatal signal gives 128 plus the signal's number.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(255)
}

pub fn directory_of(pid: u32) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/cwd")).ok()
}

/// The TCP ports that the process listens on.
pub fn listening_ports(pid: u32) -> Vec<u16> {
    const LISTEN: &str = "0A";
    let links = fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten()
        .filter_map(|fd| fd.ok()?.path().read_link().ok());
    let sockets = HashSet::<String>::from_iter(
        links.filter_map(|link| Some(link.to_str()?.strip_prefix("socket:[")?.replace(']', ""))),
    );
    let port = |row: &str| match Vec::from_iter(row.split_whitespace())[..] {
        [_, address, _, LISTEN, _, _, _, _, _, socket, ..] if sockets.contains(socket) => {
            u16::from_str_radix(address.rsplit_once(':')?.1, 16).ok()
        }
        _ => None,
    };
    let tables = ["tcp", "tcp6"]
        .iter()
        .filter(|_| !sockets.is_empty())
        .filter_map(|name| fs::read_to_string(format!("/proc/{pid}/net/{name}")).ok());
    std::collections::BTreeSet::from_iter(tables.collect::<String>().lines().filter_map(port))
        .into_iter()
        .collect()
}

/// The value of a variable in the environment that the process was started with.
pub fn variable_of(pid: u32, name: &str) -> Option<String> {
    let all = fs::read(format!("/proc/{pid}/environ")).ok()?;
    all.split_str(b"\0")
        .find_map(|pair| Some(pair.to_str().ok()?.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
}

pub fn program_of(pid: u32) -> String {
    fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default().trim().to_owned()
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
            && fs::read_link(format!("/proc/{pid}/exe")).ok() != belay
    };
    all()
        .into_iter()
        .filter_map(Process::find)
        .filter(|process| !process.started_before(since))
        .filter(is_wanted)
        .collect()
}

/// The ids of all processes except kernel threads, which are the majority on an idle host.
pub fn all() -> Vec<u32> {
    let is_kernel = fs::read("/proc/2/stat")
        .is_ok_and(|stat| stat.starts_with(b"2 (kthreadd) ") && stat.split_str(" ").nth(3) == Some(b"0"));
    let threads =
        is_kernel.then(|| fs::read_to_string("/proc/2/task/2/children").ok()).flatten().unwrap_or_default();
    let threads: HashSet<u32> = threads.split(' ').filter_map(|pid| pid.parse().ok()).collect();
    let all = fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    all.filter(|pid| !threads.contains(pid)).collect()
}

/// Whether this process ignores `signal`, as it ignores SIGHUP under `nohup`.
pub fn ignores_signal(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

/// Returns a path to this executable that works even after an upgrade has replaced its file.
pub fn own_program() -> PathBuf {
    std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or_else(|| "/proc/self/exe".into())
}
