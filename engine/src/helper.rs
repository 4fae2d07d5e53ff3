//! Work that outlives the command that began it runs in another process of the same program.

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
    /// One request from a program in a machine.
    Answer(SandboxId, Request),
    KeepTerminals(SandboxId),
    /// Of the spans that end from this time on.
    Export(Collector, Timestamp),
    /// Of the run with this number.
    Review(SandboxId, u64),
    RemoveAbandoned,
}

/// The whole life of a helper process. Its job comes on standard input, since other users can read arguments,
/// and a proxy's address may hold a password. `answer` serves `belay` as programs in a machine run it.
pub fn run_helper(answer: impl FnOnce(Inside) -> Answer) -> Result<()> {
    // The input stays open for as long as an answer is wanted.
    let mut input = serde_json::Deserializer::from_reader(std::io::stdin().lock());
    let (job, host) =
        <(Job, Host)>::deserialize(&mut input).map_err(|_| Error::usage("this command is belay's own"))?;
    drop(input);
    // A keeper's programs are the user's to end.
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
        // The store may have been deleted since, and opening would create it again.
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
    /// The helper gets a session of its own, so closing the terminal does not end it.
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
        // A helper that has ended already is noticed by whoever reads its answer.
        let _ = std::io::Write::write_all(&mut input, &description);
        std::thread::spawn(move || child.wait());
        Ok((input, output))
    }

    /// Merging saves time and thinning saves space, so a checkpoint does not fail for want of either.
    pub(crate) fn tidy_when_due(&self) {
        for (job, is_due) in [(Job::MergePacks, self.store.wants_merge()), (Job::Thin, self.claim_thinning())]
        {
            if is_due == Ok(true) {
                let _ = self.spawn_helper(&job, Stdio::null());
            }
        }
    }
}
