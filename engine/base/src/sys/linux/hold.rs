//! Holds processes still for a moment.
//!
//! This uses `ptrace`, because a shell would notice `SIGSTOP` and put its job in the background. The kernel also lets
//! traced processes go on if their tracer is killed.

use std::collections::HashSet;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use super::processes;

/// How long to wait for threads that are inside a system call which cannot be interrupted.
const PATIENCE: Duration = Duration::from_secs(1);

/// The processes go on when this is dropped.
pub struct Held(Option<(Sender<()>, JoinHandle<()>)>);

/// Stops every descendant of `ancestor`. One that a debugger is tracing is not stopped.
pub fn hold_descendants(ancestor: u32) -> Held {
    let ((release, released), (report, stopped)) = (channel(), channel());
    // The thread that traces lets go of all by ending.
    let tracer = std::thread::spawn(move || {
        let (deadline, mut known) = (Instant::now() + PATIENCE, HashSet::new());
        // A thread may have started another one before it stopped, so look again until there is no new one.
        while Instant::now() < deadline {
            let threads =
                crate::sys::processes::descendants(ancestor).into_iter().flat_map(processes::threads_of);
            let mut running =
                Vec::from_iter(threads.filter(|&thread| known.insert(thread) && interrupt(thread)));
            if running.is_empty() {
                break;
            }
            while !running.is_empty() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_micros(100));
                running.retain(|&thread| is_running(thread));
            }
        }
        drop::<Sender<()>>(report);
        let _ = released.recv();
    });
    let _ = stopped.recv();
    Held(Some((release, tracer)))
}

fn interrupt(thread: u32) -> bool {
    // SAFETY: these two requests take no address and no data.
    [libc::PTRACE_SEIZE, libc::PTRACE_INTERRUPT]
        .into_iter()
        .all(|request| unsafe { libc::ptrace(request, thread, 0_usize, 0_usize) } == 0)
}

/// Leaves the thread's status in place, since taking it would swallow a signal that has just arrived.
fn is_running(thread: u32) -> bool {
    let options =
        WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    Pid::from_raw(thread as i32).is_some_and(|pid| matches!(waitid(WaitId::Pid(pid), options), Ok(None)))
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Some((release, tracer)) = self.0.take() {
            drop(release);
            let _ = tracer.join();
        }
    }
}
