//! Tracks the coding agents in the machine. A process counts as an agent once it has called a hook or an MCP tool.

use std::collections::HashSet;
use std::fs::File;
use std::sync::Mutex;

use rustix::process::{Pid, Signal, kill_process};

use crate::{lock, processes};

/// A process id and the process's start time. The id alone is not enough, since ids are reused.
type Identity = (Pid, u64);

#[derive(Default)]
pub(crate) struct Agents(Mutex<HashSet<Identity>>);

impl Agents {
    /// Records `caller` and all its ancestors but init as agents, since there is no telling which one is the agent.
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

    pub(crate) fn has(&self, process: &belay_wire::Process) -> bool {
        Pid::from_raw(process.pid as i32).is_some_and(|pid| lock(&self.0).contains(&(pid, process.started)))
    }

    /// Sends `signal` to the recorded agents. Programs that they have started, such as a server, keep running.
    pub(crate) fn signal(&self, proc: &File, signal: Signal) {
        for &(pid, _) in lock(&self.0).iter().filter(|&&identity| is_alive(proc, identity)) {
            // This fails if the process has just exited.
            let _ = kill_process(pid, signal);
        }
    }
}

fn is_alive(proc: &File, (pid, started): Identity) -> bool {
    describe(proc, pid).is_some_and(|(_, own)| own == started)
}

/// Returns the process's parent and its start time.
fn describe(proc: &File, pid: Pid) -> Option<(Option<Pid>, u64)> {
    let stat = processes::read(proc, &format!("{}/stat", pid.as_raw_pid()), 4096)?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((Pid::from_raw(fields.nth(1)?.parse().ok()?), fields.nth(17)?.parse().ok()?))
}
