//! Helper processes: further instances of the same program, for work that outlives the command that started it.

use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, ChildStdout, Command, Stdio};

use belay_base::error::{Context, Error, Result};
use belay_tracing::{Collector, Recorder};
use belay_wire::inside::{Answer, Request};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::engine::{Engine, Host};
use crate::machine::{
    Inside, Launch, {self},
};
use crate::sandbox::SandboxId;

/// The one argument of a helper process.
pub const HELPER_COMMAND: &str = "__helper";

#[derive(Serialize, Deserialize)]
pub(crate) enum Job {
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
    Review(SandboxId, u64),
    RemoveAbandoned,
}

/// The main function of a helper process. `answer` handles the `belay` commands that programs in a machine run.
///
/// The job arrives on standard input, because other users can read a process's arguments, and a proxy's address may
/// contain a password.
pub fn run_helper(answer: impl FnOnce(Inside) -> Answer) -> Result<()> {
    // Read one value and do not wait for the end of the input, which stays open while an answer is wanted.
    let mut input = serde_json::Deserializer::from_reader(std::io::stdin().lock());
    let (job, host) =
        <(Job, Host)>::deserialize(&mut input).map_err(|_| Error::usage("this command is belay's own"))?;
    drop(input);
    // A terminal keeper does not exit for a store upgrade, because only the user may end the programs in it.
    if !matches!(job, Job::KeepTerminals(_)) {
        belay_store::make_way_for_upgrades(host.store.clone());
    }
    match job {
        Job::Answer(sandbox, request) => {
            let recorder = Recorder::install(host.span_database());
            machine::answer(&Engine::join(host)?, sandbox, request, &recorder, answer)
        }
        Job::KeepTerminals(sandbox) => crate::terminal::keep(&Engine::join(host)?.sandbox_by_id(sandbox)?),
        Job::Supervise(launch) => {
            let recorder = Recorder::install(host.span_database());
            machine::supervise(&Engine::join(host)?, *launch, &recorder)
        }
        // The store may have been deleted since the job was sent, and opening it would create it again.
        _ if !host.store.exists() => Ok(()),
        Job::MergePacks => Engine::join(host)?.store.merge(),
        Job::Export(collector, since) => Engine::join(host)?.export(&collector, since),
        Job::Review(sandbox, run) => Engine::join(host)?.sandbox_by_id(sandbox)?.review_ended(run),
        Job::RemoveAbandoned => Engine::join(host)?.remove_abandoned(),
        Job::Thin => Engine::join(host)?.thin(),
        Job::Watch(sandbox) => crate::watch::folder(&Engine::join(host)?.sandbox_by_id(sandbox)?),
    }
}

impl Engine {
    /// Starts a helper process in its own session, so that closing the terminal does not end it.
    pub(crate) fn spawn_helper(&self, job: &Job, log: Stdio) -> Result<(ChildStdin, ChildStdout)> {
        let host = Host { trace_parent: None, ..Host::clone(&self.host) };
        let mut command = Command::new(&host.program);
        let description = serde_json::to_vec(&(job, &host)).doing("describe a helper's job")?;
        command
            .arg(HELPER_COMMAND)
            .env_clear()
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(log);
        // SAFETY: `setsid` is one raw system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        let mut child = command.spawn().doing(format_args!("start {}", host.program.display()))?;
        let (mut input, output) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        // A failed write means that the helper has already ended. The code that reads its answer will notice.
        let _ = std::io::Write::write_all(&mut input, &description);
        std::thread::spawn(move || child.wait());
        Ok((input, output))
    }

    /// Starts helpers to merge packs and to thin checkpoints, if either is due. These jobs only save time and space, so
    /// errors are ignored and cannot make a checkpoint fail.
    pub(crate) fn tidy_when_due(&self) {
        for (job, is_due) in [(Job::MergePacks, self.store.wants_merge()), (Job::Thin, self.claim_thinning())]
        {
            if is_due == Ok(true) {
                let _ = self.spawn_helper(&job, Stdio::null());
            }
        }
    }
}
