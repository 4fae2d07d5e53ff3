//! The coding agents in the machine. They are known by having called a hook or belay's tools.

use std::collections::HashSet;
use std::fs::File;
use std::sync::Mutex;

use rustix::process::{Pid, Signal, kill_process};

use crate::{lock, processes};

/// A process id, and when that process began. Ids are used again.
type Identity = (Pid, u64);

#[derive(Default)]
pub(crate) struct Agents(Mutex<HashSet<Identity>>);

impl Agents {
    /// Which of the caller's ancestors is the agent cannot be told, so all count.
    pub(crate) fn note(&self, proc: &File, caller: Pid) {
        let mut known = lock(&self.0);
        known.retain(|&identity| is_alive(proc, identity));
        let mut next = Some(caller);
        while let Some(pid) = next.filter(|pid| !pid.is_init())
            && let Some((parent, started)) = describe(proc, pid)
            && known.insert((pid, started))
        {
            next = parent;
        }
    }

    /// What they have started, such as a server, runs on.
    pub(crate) fn signal(&self, proc: &File, signal: Signal) {
        for &(pid, _) in lock(&self.0).iter().filter(|&&identity| is_alive(proc, identity)) {
            // It may be ending.
            let _ = kill_process(pid, signal);
        }
    }
}

fn is_alive(proc: &File, (pid, started): Identity) -> bool {
    describe(proc, pid).is_some_and(|(_, own)| own == started)
}

/// Its parent, and when it began.
fn describe(proc: &File, pid: Pid) -> Option<(Option<Pid>, u64)> {
    let stat = processes::read(proc, &format!("{}/stat", pid.as_raw_pid()), 4096)?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((Pid::from_raw(fields.nth(1)?.parse().ok()?), fields.nth(17)?.parse().ok()?))
}
