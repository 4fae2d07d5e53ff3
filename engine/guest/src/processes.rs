//! The running programs and the ports that they listen on, from `/proc`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};

use belay_wire::Process;
use belay_wire::inside::PROGRAM;
use rustix::fs::{Dir, Mode, OFlags, openat, readlinkat};

use crate::network::LISTENER;

const KERNEL_THREAD: u64 = 0x0020_0000;
const EXITING: u64 = 0x4;
const KILL_PENDING: u64 = 1 << (libc::SIGKILL - 1);
const LISTEN: &str = "0A";
// Together these two limits keep the process list within one frame.
const MAX_COMMAND: u64 = 1024;
const MAX_PROCESSES: usize = 2048;

pub(crate) fn list(proc: &File) -> Vec<Process> {
    with_parents(proc).into_iter().map(|(process, _)| process).collect()
}

/// Like [`list`], with the pid of each process's parent.
pub(crate) fn with_parents(proc: &File) -> Vec<(Process, u32)> {
    let listening = listening_ports(proc);
    // Reading the list of kernel threads costs less than opening each of them.
    let has_them = read(proc, "2/stat", 64).is_some_and(|stat| stat.starts_with("2 (kthreadd)"));
    let kernel_threads =
        has_them.then(|| read(proc, "2/task/2/children", u64::MAX)).flatten().unwrap_or_default();
    let kernel_threads: Vec<&str> = kernel_threads.split(' ').collect();
    let all: Vec<(Process, u32)> = names(proc, ".")
        .filter(|name| !kernel_threads.contains(&name.as_str()))
        .filter_map(|name| name.parse().ok().filter(|&pid| pid != 1))
        .filter_map(|pid| describe(proc, pid, &listening))
        .take(MAX_PROCESSES)
        .collect();
    let hooks = hooks(&all);
    all.into_iter().filter(|(process, _)| !hooks.contains(&process.pid)).collect()
}

/// Returns the pids of the `belay` calls that are only waiting for this checkpoint, and of the shells that were started
/// or forked to run those calls.
fn hooks(all: &[(Process, u32)]) -> Vec<u32> {
    let find = |pid: u32| all.iter().find(|(process, _)| process.pid == pid);
    let mut hooks = Vec::new();
    for (process, parent) in all {
        let call = process.command.strip_prefix(PROGRAM).or(process.command.strip_prefix("belay"));
        if !call.is_some_and(|call| {
            [" hook ", " __record ", " checkpoint"].iter().any(|own| call.starts_with(own))
        }) {
            continue;
        }
        let is_wrapper = |(shell, above): &&(Process, u32)| {
            shell.command.contains(&format!("c {}", process.command))
                || find(*above).is_some_and(|(above, _)| above.command == shell.command)
        };
        hooks.push(process.pid);
        hooks.extend(find(*parent).filter(is_wrapper).map(|(shell, _)| shell.pid));
    }
    hooks
}

/// Describes a running process, and returns its parent's pid too.
fn describe(proc: &File, pid: u32, listening: &HashMap<String, u16>) -> Option<(Process, u32)> {
    let stat = read(proc, &format!("{pid}/stat"), 4096)?;
    let (head, tail) = stat.rsplit_once(") ")?;
    let fields: Vec<&str> = tail.split(' ').collect();
    let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
    // A process that has just been killed counts as gone, even if the kernel has not ended it yet.
    if fields.first() == Some(&"Z")
        || number(6)? & (KERNEL_THREAD | EXITING) != 0
        || number(28)? & KILL_PENDING != 0
    {
        return None;
    }
    let arguments = read(proc, &format!("{pid}/cmdline"), MAX_COMMAND)?.replace('\0', " ");
    let command = match arguments.trim() {
        "" => format!("[{}]", head.split_once('(')?.1),
        arguments => arguments.to_owned(),
    };
    let mut ports = Vec::new();
    if !listening.is_empty() {
        for fd in names(proc, &format!("{pid}/fd")) {
            let target = readlinkat(proc, format!("{pid}/fd/{fd}"), Vec::new()).unwrap_or_default();
            ports.extend(listening.get(&*target.to_string_lossy()));
        }
        ports.sort_unstable();
        ports.dedup();
    }
    Some((Process { pid, started: number(19)?, command, ports }, number(1)? as u32))
}

/// Returns the listening TCP ports, keyed by their socket's link target in `/proc/PID/fd`: `socket:[INODE]`.
fn listening_ports(proc: &File) -> HashMap<String, u16> {
    let row = |line: &str| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let port = u16::from_str_radix(fields.get(1)?.rsplit_once(':')?.1, 16).ok()?;
        (*fields.get(3)? == LISTEN).then_some((format!("socket:[{}]", fields.get(9)?), port))
    };
    ["1/net/tcp", "1/net/tcp6"]
        .into_iter()
        .filter_map(|table| open(proc, table))
        // The kernel lists listening sockets first, so stop at the first other row.
        .flat_map(|table| BufReader::new(table).lines().skip(1).map_while(|line| row(&line.ok()?)))
        .filter(|(_, port)| *port != LISTENER.port())
        .collect()
}

fn open(proc: &File, path: &str) -> Option<File> {
    openat(proc, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok().map(File::from)
}

pub(crate) fn read(proc: &File, path: &str, limit: u64) -> Option<String> {
    let mut bytes = Vec::with_capacity(1024);
    open(proc, path)?.take(limit).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn names(proc: &File, path: &str) -> impl Iterator<Item = String> + use<> {
    let entries = open(proc, path).and_then(|dir| Dir::new(dir).ok()).into_iter().flatten();
    entries
        .map_while(Result::ok)
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .filter(|name| name.starts_with(|c: char| c.is_ascii_digit()))
}
