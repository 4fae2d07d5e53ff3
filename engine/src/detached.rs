//! Runs a program in the background. A helper process starts the program, and keeps what it prints for as long as it runs.

use std::io::Write;
use std::process::Stdio;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use belay_backends::info::info;
use belay_backends::kinds::runner_of;
use belay_backends::output::Relay;
use belay_backends::program::{Exec, Streams};
use belay_base::error::{Error, ErrorKind, Result};
use belay_base::progress::Silent;
use belay_catalog::steps::Step;
use belay_history::helper::{Detached, Job};
use belay_history::sandbox::{Engine, Sandbox};
use belay_undo::recovery::lock_settled;
use belay_wire::frame;
use serde::{Deserialize, Serialize};

use crate::output::{LiveOutput, Secrets};

/// How long a program must run before it counts as started. One that fails sooner is reported as failed.
const GRACE: Duration = Duration::from_millis(500);
const EMULATED_GRACE: Duration = Duration::from_secs(3);

/// The helper's reply.
#[derive(Serialize, Deserialize)]
enum Reply {
    Launched(Launched),
    Refused(Error),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Launched {
    pub(crate) pid: Option<u32>,
    /// The exit code of a program that failed at once. What it printed is then in the catalog.
    pub(crate) failure: Option<i32>,
}

/// Starts `exec` through a helper, and waits to see whether it fails at once.
pub(crate) fn launch(sandbox: &Sandbox, step: &Step, exec: Exec, given: String) -> Result<Launched> {
    // A helper has an empty environment.
    let inherited = runner_of(sandbox)?.inherited_variables().into_iter();
    let Exec { argv, env, workdir, user, .. } = exec;
    let (env, workdir) = (inherited.chain(env).collect(), workdir.map(Into::into));
    // The job is stored, and its program gets a placeholder for each secret anyway.
    let secrets = Vec::from_iter(sandbox.access().into_iter().flat_map(|access| access.secrets.variables()));
    let mut env: Vec<(std::ffi::OsString, _)> = env;
    env.retain(|(name, _)| secrets.iter().all(|own| *name != *own.variable));
    let job = Detached { sandbox: sandbox.id, step: step.id, argv, env, workdir, user, given };
    if sandbox.backend.container().is_some() {
        belay_history::detached::remember(sandbox, step.step, &job)?;
    }
    let job = Job::RunDetached(Box::new(job));
    // Start a stopped machine here, where its progress and its notices are seen.
    lock_settled(sandbox)?.with_supervisor(|supervisor| supervisor.start())?;
    let (_, replies) = sandbox.engine.spawn_helper(&job, Stdio::null())?;
    match frame::Reader::new(replies).read().ok().flatten() {
        Some(Reply::Launched(launched)) => Ok(launched),
        Some(Reply::Refused(error)) => Err(error),
        None => Err(Error::new(ErrorKind::Io, "the process that starts the command ended without an answer")),
    }
}

/// The helper's work. It has the store open only at the start and at the end, so that it never holds up an upgrade.
pub(crate) fn run(job: Detached, open: impl Fn() -> Result<Engine> + Sync) -> Result<()> {
    let (id, step) = (job.sandbox, job.step);
    let open = || open()?.sandbox_by_id(id);
    let (report, events) = channel();
    let sandbox = open();
    let is_emulated =
        sandbox.as_ref().is_ok_and(|sandbox| info(sandbox).is_ok_and(|info| info.emulated == Some(true)));
    std::thread::scope(|scope| {
        let replying = scope.spawn(move || {
            let (reply, is_running) = await_start(&events, if is_emulated { EMULATED_GRACE } else { GRACE });
            // The command that asked may have been interrupted. The program runs on all the same.
            let _ = frame::write(std::io::stdout(), &reply).and_then(|()| std::io::stdout().flush());
            is_running
        });
        let started = |pid| _ = report.send(Event::Started(pid));
        let ended = sandbox.and_then(|sandbox| keep(sandbox, job, &started, open));
        let _ = report.send(Event::Ended(ended.clone()));
        match (replying.join(), ended) {
            (Ok(true), Ok(code)) => open()?.write(|rows| rows.note_exit(step, code)),
            _ => Ok(()),
        }
    })
}

enum Event {
    Started(u32),
    Ended(Result<i32>),
}

/// Returns the reply, and whether the program is still running.
fn await_start(events: &Receiver<Event>, grace: Duration) -> (Reply, bool) {
    let (pid, last) = match events.recv().ok() {
        Some(Event::Started(pid)) => (Some(pid), events.recv_timeout(grace).ok()),
        other => (None, other),
    };
    match last {
        Some(Event::Ended(Err(error))) => (Reply::Refused(error), false),
        // A daemon succeeds at once, and leaves a child running.
        Some(Event::Ended(Ok(code))) => {
            (Reply::Launched(Launched { pid, failure: (code != 0).then_some(code) }), false)
        }
        _ => (Reply::Launched(Launched { pid, failure: None }), true),
    }
}

/// Runs the program to its end, stores what it printed, and returns its exit code.
fn keep(
    sandbox: Sandbox,
    job: Detached,
    started: &dyn Fn(u32),
    open: impl FnOnce() -> Result<Sandbox>,
) -> Result<i32> {
    let Detached { step, argv, env, workdir, user, given, .. } = job;
    let exec = Exec {
        env,
        workdir: workdir.map(Into::into),
        user,
        detach: true,
        follow_rewinds: true,
        ..Exec::new(argv)
    };
    let (mut relay, line) = (Relay::default(), sandbox.read(|rows| rows.step(step))?.line);
    let process =
        runner_of(&sandbox)?.spawn(&lock_settled(&sandbox)?, &exec, Streams::null()?, &mut relay)?;
    let output = LiveOutput::start(&sandbox, step, Secrets { line, given }, relay.excerpt());
    drop(sandbox);
    let outcome = process.wait(&relay, &Silent, started);
    output.finish(relay.finish().0, open);
    outcome.map(|(_, code)| code)
}
