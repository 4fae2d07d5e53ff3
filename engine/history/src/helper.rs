//! Starts helper processes: further instances of the same program, for work that outlives the command that started it.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, ChildStdout, Command, Stdio};

use belay_base::error::{Context, Result};
use belay_base::ids::{RunNumber, SandboxId, StepId};
use belay_base::sys::processes::Process;
use belay_catalog::moves::HeadMove;
use belay_tracing::{Collector, TraceContext};
use belay_wire::inside::Request;
use jiff::Timestamp;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use crate::host::Host;
use crate::sandbox::Engine;

/// The one argument of a helper process.
pub const HELPER_COMMAND: &str = "__helper";

#[derive(Serialize, Deserialize)]
pub enum Job {
    Supervise(Box<Launch>),
    MergePacks,
    Thin,
    Watch(SandboxId),
    /// Answers one request from a program in a machine.
    Answer(SandboxId, Request),
    KeepTerminals(SandboxId),
    /// Sends a collector the spans that end from this time on.
    Export(Collector, Timestamp),
    /// Reviews the run with this number.
    Review(SandboxId, RunNumber),
    RemoveAbandoned,
    /// Starts a program in the background, and keeps what it prints.
    RunDetached(Box<Detached>),
    /// Ends a typed step if its shell ends first.
    Outlast(Process, (SandboxId, StepId)),
}

/// The arguments for starting a supervisor, which replies on its standard output with one answer.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub sandbox: SandboxId,
    /// If set, the machine starts from this move's target instead of head.
    pub rewind: Option<HeadMove>,
    pub boot: bool,
    pub trace: Option<TraceContext>,
}

/// A program to start in the background, as part of a step that has begun.
#[derive(Serialize, Deserialize)]
pub struct Detached {
    pub sandbox: SandboxId,
    pub step: StepId,
    pub argv: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub workdir: Option<OsString>,
    pub user: Option<String>,
    /// The variables and arguments that the user gave, with credentials not masked.
    pub given: String,
}

/// A helper process that waits for its job. It ends if this is dropped.
pub struct IdleHelper {
    input: ChildStdin,
    output: ChildStdout,
}

impl IdleHelper {
    pub fn assign(mut self, engine: &Engine, job: &Job) -> Result<(ChildStdin, ChildStdout)> {
        let host = Host { trace_parent: None, ..Host::clone(&engine.host) };
        let description = serde_json::to_vec(&(job, &host)).doing("describe a helper's job")?;
        // A failed write means that the helper has already ended. The code that reads its answer will notice.
        let _ = std::io::Write::write_all(&mut self.input, &description);
        Ok((self.input, self.output))
    }

    pub fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(&self.output, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }
}

impl Engine {
    pub fn spawn_helper(&self, job: &Job, log: Stdio) -> Result<(ChildStdin, ChildStdout)> {
        self.idle_helper(log)?.assign(self, job)
    }

    /// Starts a helper process in its own session, so that closing the terminal does not end it.
    pub fn idle_helper(&self, log: Stdio) -> Result<IdleHelper> {
        let mut command = Command::new(&self.host.program);
        command
            .arg(HELPER_COMMAND)
            .env_clear()
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(log);
        // SAFETY: `setsid` is one raw system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        let mut child = command.spawn().doing(format_args!("start {}", self.host.program.display()))?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        std::thread::spawn(move || child.wait());
        Ok(IdleHelper { input, output })
    }
}
