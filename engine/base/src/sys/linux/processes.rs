//! The host's processes, from `/proc`.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;

use bstr::ByteSlice;
use jiff::Timestamp;
use rustix::time::{ClockId, clock_gettime};

/// The unit of the times in `/proc`. It does not depend on the kernel's timer frequency.
pub(crate) const TICK: Duration = Duration::from_millis(10);

pub(crate) const PROGRAM_IF_REMOVED: &str = "/proc/self/exe";

/// The start in ticks since boot, and the parent's id. `None` if the process has ended.
fn start_and_parent(pid: u32) -> Option<(u64, u32)> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let fields = Vec::from_iter(stat.rsplit_once_str(") ")?.1.to_str().ok()?.split(' '));
    let started = fields.get(19)?.parse().ok()?;
    (!matches!(fields[0], "Z" | "X")).then_some((started, fields[1].parse().ok()?))
}

pub(crate) fn start_of(pid: u32) -> Option<u64> {
    start_and_parent(pid).map(|(started, _)| started)
}

pub(crate) fn parent_of(pid: u32) -> Option<u32> {
    start_and_parent(pid).map(|(_, parent)| parent)
}

/// Lets other threads have the processor before this one.
pub fn lower_thread_priority() {
    let _ = rustix::process::nice(15);
}

pub(crate) fn is_same_start(one: u64, other: u64) -> bool {
    one == other
}

pub(crate) fn start_time(ticks: u64) -> Timestamp {
    let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
    Timestamp::now() - uptime.saturating_sub(TICK.saturating_mul(ticks.try_into().unwrap_or(u32::MAX)))
}

pub(super) fn threads_of(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.filter_map(|thread| thread.file_name().to_str()?.parse().ok()).collect()
}

/// Whether a process whose first thread has ended still has others.
pub(crate) fn has_threads_left(pid: u32) -> bool {
    threads_of(pid).len() > 1
}

/// The cost does not depend on the host's other processes.
pub(crate) fn children_of(pid: u32) -> Vec<u32> {
    let list = |thread| fs::read_to_string(format!("/proc/{pid}/task/{thread}/children")).unwrap_or_default();
    let children = String::from_iter(threads_of(pid).into_iter().map(list));
    children.split(' ').filter_map(|child| child.parse().ok()).collect()
}

pub(crate) fn executable_of(pid: u32) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/exe")).ok()
}

/// The process's id in each pid namespace that it is in, from this process's own inwards.
pub fn ids_of(pid: u32) -> Vec<u32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let ids = status.lines().find_map(|line| line.strip_prefix("NSpid:")).unwrap_or_default();
    ids.split_whitespace().filter_map(|id| id.parse().ok()).collect()
}

/// The words of the process's command line.
pub fn arguments_of(pid: u32) -> Option<Vec<OsString>> {
    let line = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    Some(line.split(|&byte| byte == 0).map(|word| OsString::from_vec(word.to_vec())).collect())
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
