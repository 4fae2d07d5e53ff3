//! Starts programs in their cgroup. As init, the guest agent also reaps every process that exits.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use belay_wire::Program;
use rustix::io::Errno;
use rustix::process::{
    Gid, Pid, Resource, Uid, WaitId, WaitIdOptions, WaitOptions, setrlimit, setsid, wait, waitid,
};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use crate::lock;
use crate::step_mark::mark_for;

pub(crate) struct Children {
    /// The file that adds a process to the cgroup for programs. `None` in a container.
    cgroup_members: Option<Arc<File>>,
    /// The pipe for each child's exit code. Locked during each spawn, so that no child is reaped before it is listed.
    waiting: Mutex<HashMap<Pid, PipeWriter>>,
    spawned: Condvar,
}

pub(crate) struct Child {
    pub(crate) pid: Pid,
    /// Yields one byte, the exit code. This is a pipe so that it can be polled together with the child's output.
    pub(crate) exit: PipeReader,
}

impl Child {
    pub(crate) fn wait(mut self) -> io::Result<i32> {
        let mut code = [0];
        self.exit.read_exact(&mut code).map(|()| code[0].into())
    }
}

impl Children {
    pub(crate) fn start(cgroup_members: Option<File>) -> Arc<Self> {
        let children = Arc::new(Self {
            cgroup_members: cgroup_members.map(Arc::new),
            waiting: Mutex::default(),
            spawned: Condvar::new(),
        });
        let reaper = Arc::clone(&children);
        std::thread::spawn(move || reaper.reap());
        children
    }

    /// Starts `command` in a new session. With `terminal`, its standard input becomes the controlling terminal.
    pub(crate) fn spawn(&self, mut command: Command, program: &Program, terminal: bool) -> io::Result<Child> {
        let (members, user, mark) = (self.cgroup_members.clone(), &program.user, mark_for(program));
        let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
        let groups: Vec<Gid> = user.groups.iter().copied().map(Gid::from_raw).collect();
        let enter = move || {
            setsid()?;
            if terminal {
                rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
            }
            // A container has only one user.
            let Some(members) = &members else { return Ok(setrlimit(Resource::Locks, mark)?) };
            rustix::io::write(members, b"0")?;
            set_thread_groups(&groups)?;
            set_thread_gid(gid)?;
            Ok(set_thread_uid(uid)?)
        };
        // SAFETY: `enter` makes raw system calls only, so it is safe between fork and exec.
        unsafe { command.pre_exec(enter) };
        let (exit, notify) = io::pipe()?;
        let mut waiting = lock(&self.waiting);
        let pid = Pid::from_child(&command.spawn()?);
        waiting.insert(pid, notify);
        self.spawned.notify_one();
        Ok(Child { pid, exit })
    }

    /// Whether `pid` is a program that the host has asked for, and not a descendant of one.
    pub(crate) fn has(&self, pid: u32) -> bool {
        Pid::from_raw(pid as i32).is_some_and(|pid| lock(&self.waiting).contains_key(&pid))
    }

    fn reap(&self) {
        loop {
            let peeked = waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
            let mut waiting = lock(&self.waiting);
            if matches!(peeked, Err(Errno::CHILD)) && waiting.is_empty() {
                waiting = self.spawned.wait(waiting).unwrap_or_else(PoisonError::into_inner);
            }
            while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                if let Some(mut notify) = waiting.remove(&pid) {
                    // The write fails for a detached program, since nothing waits for its exit code.
                    let _ = notify.write_all(&[code.unwrap_or(255) as u8]);
                }
            }
        }
    }
}
