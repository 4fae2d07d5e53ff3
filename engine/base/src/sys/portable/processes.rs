//! The host's processes, from `ps`. It tells nothing of their directories, variables and ports.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::sys::processes::exists;

/// `ps` gives a process's age in whole seconds. So the start that follows from it varies by one, and is up to two off.
pub(crate) const TICK: Duration = Duration::from_secs(3);
pub(crate) const PROGRAM_IF_REMOVED: &str = "belay";
/// How long one answer of `ps` is used.
const FRESH_FOR: Duration = Duration::from_millis(50);

#[derive(Clone)]
struct Listed {
    parent: u32,
    /// A Unix time that is not after the start.
    started: u64,
    line: String,
}

type Table = BTreeMap<u32, Listed>;

/// Reads an age of the form `[[DAYS-]HOURS:]MINUTES:SECONDS`.
fn seconds_in(age: &str) -> Option<u64> {
    age.rsplit(['-', ':'])
        .zip([1, 60, 3600, 86_400])
        .map(|(count, unit)| Some(count.parse::<u64>().ok()? * unit))
        .sum()
}

fn ask_ps() -> Option<Table> {
    let (now, columns) = (
        Timestamp::now().as_second() as u64,
        ["pid=", "ppid=", "etime=", "args="].into_iter().flat_map(|name| ["-o", name]),
    );
    let output = Command::new("ps")
        .env_remove("COLUMNS")
        .arg("-A")
        .args(columns)
        .stdin(Stdio::null())
        .output()
        .ok()?;
    let row = |line: &str| {
        let mut words = line.split_whitespace();
        let (pid, parent, age) =
            (words.next()?.parse().ok()?, words.next()?.parse().ok()?, seconds_in(words.next()?)?);
        let line = Vec::from_iter(words).join(" ");
        (!line.ends_with("<defunct>"))
            .then_some((pid, Listed { parent, started: now.saturating_sub(age + 1), line }))
    };
    Some(String::from_utf8_lossy(&output.stdout).lines().filter_map(row).collect())
}

/// `ps` is asked again if its last answer is old, or lacks the process `wanted`.
fn with_table<T>(wanted: Option<u32>, look: impl FnOnce(&Table) -> T) -> T {
    static LAST: Mutex<Option<(Instant, Table)>> = Mutex::new(None);
    let mut last = LAST.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    last.take_if(|(time, table)| {
        time.elapsed() > FRESH_FOR || wanted.is_some_and(|pid| !table.contains_key(&pid))
    });
    let ask = || {
        let table = ask_ps().unwrap_or_default();
        (Instant::now(), table)
    };
    look(&last.get_or_insert_with(ask).1)
}

fn find(pid: u32) -> Option<Listed> {
    exists(pid).then(|| with_table(Some(pid), |table| table.get(&pid).cloned()))?
}

pub fn all() -> Vec<u32> {
    with_table(None, |table| table.keys().copied().collect())
}

pub(crate) fn start_of(pid: u32) -> Option<u64> {
    find(pid).map(|own| own.started)
}

pub(crate) fn parent_of(pid: u32) -> Option<u32> {
    find(pid).map(|own| own.parent)
}

/// POSIX has priorities only for whole processes, so the thread keeps its own.
pub fn lower_thread_priority() {}

pub(crate) fn is_same_start(one: u64, other: u64) -> bool {
    one.abs_diff(other) <= TICK.as_secs()
}

pub(crate) fn start_time(seconds: u64) -> Timestamp {
    Timestamp::from_second(seconds as i64).unwrap_or_default()
}

pub(crate) fn children_of(pid: u32) -> Vec<u32> {
    with_table(None, |table| table.iter().filter(|(_, own)| own.parent == pid).map(|(pid, _)| *pid).collect())
}

pub(crate) fn has_threads_left(_: u32) -> bool {
    false
}

pub fn ids_of(pid: u32) -> Vec<u32> {
    vec![pid]
}

/// An argument with spaces comes apart.
pub fn arguments_of(pid: u32) -> Option<Vec<OsString>> {
    Some(find(pid)?.line.split(' ').map(OsString::from).collect())
}

pub(crate) fn executable_of(pid: u32) -> Option<PathBuf> {
    Path::new(arguments_of(pid)?.first()?).canonicalize().ok()
}

pub fn program_of(pid: u32) -> String {
    let line = find(pid).map(|own| own.line).unwrap_or_default();
    line.split(' ').next().and_then(|path| path.rsplit('/').next()).unwrap_or_default().to_owned()
}

pub fn directory_of(_: u32) -> Option<PathBuf> {
    None
}

pub fn variable_of(_: u32, _: &str) -> Option<String> {
    None
}

pub fn listening_ports(_: u32) -> Vec<u16> {
    Vec::new()
}

#[test]
fn an_age_may_have_hours_and_days() {
    assert_eq!(
        ["00:07", "01:00:00", "2-00:01:00", "-"].map(seconds_in),
        [Some(7), Some(3600), Some(172_860), None]
    );
}
