//! The client side of a supervised sandbox: starts its supervisor, and sends requests to it.

use std::fs::File;
use std::io::Read;
use std::os::unix::net::UnixStream;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::progress::Silent;
use belay_base::sys::abilities::Ability;
use belay_catalog::moves::{HeadMove, Outcome};
use belay_history::helper::{Job, Launch};
use belay_history::sandbox::{Sandbox, SandboxState, Supervisor};
use belay_history::socket::Socket;
use belay_history::spans::traced;
use belay_store::at;
use belay_store::lock::{Access, Lock};
use belay_tracing::TraceContext;
use belay_tree::files::LeftOut;
use belay_undo::recovery::lock_settled;
use belay_wire::{Task, frame};

use super::protocol::{ALIVE_LOCK, Answer, Envelope, LOG, PROTOCOL, Reply, Request};
use super::supply::supply;
use crate::stream::{Stream, lost_contact};

/// Resumes a stopped sandbox with its processes. With `boot`, boots the sandbox from its disk instead.
pub fn start(sandbox: &Sandbox, boot: bool) -> Result<()> {
    sandbox.access()?;
    let _lock = lock_settled(sandbox)?;
    if boot && !sandbox.capabilities().saves_processes {
        return Err(Error::usage(format!(
            "{} is a {}, and only a machine can boot",
            sandbox.name,
            sandbox.kind()
        ))
        .with_hint("leave that flag out"));
    }
    if boot && settled_state(sandbox)? == SandboxState::Running {
        let hint = format!("save it first with `belay sandbox stop {}`", sandbox.name);
        return Err(Error::usage(format!("{} is running", sandbox.name)).with_hint(hint));
    }
    ensure_running(sandbox, boot)
}

/// Saves a sandbox, and ends its supervisor.
pub fn stop(sandbox: &Sandbox) -> Result<()> {
    sandbox.access()?;
    save_and_stop(&*lock_settled(sandbox)?)
}

/// Like [`stop`], for a caller that holds the lock.
pub(crate) fn save_and_stop(sandbox: &Sandbox) -> Result<()> {
    match settled_state(sandbox)? {
        SandboxState::Running => {
            ask(sandbox, Request::Stop(sandbox.engine.host.actor.clone()))?;
            await_exit(sandbox)
        }
        SandboxState::Crashed => {
            report_crash(sandbox, "it stays at")?;
            sandbox.write(|rows| rows.set_running(false))
        }
        _ => Ok(()),
    }
}

pub fn state(sandbox: &Sandbox) -> Result<SandboxState> {
    let should_run = || sandbox.read(|rows| rows.is_running());
    Ok(match should_run()? {
        true if is_alive(sandbox)? => SandboxState::Running,
        // Read the flag again, because the sandbox may have stopped cleanly between the two checks.
        true if should_run()? => SandboxState::Crashed,
        _ => SandboxState::Stopped,
    })
}

/// Returns the sandbox's state, after waiting for a supervisor that is still starting or exiting.
pub(crate) fn settled_state(sandbox: &Sandbox) -> Result<SandboxState> {
    while is_alive(sandbox)? {
        if ask(sandbox, Request::Ping).is_ok() {
            return Ok(SandboxState::Running);
        }
        sandbox.engine.reporter.step(&format!("waiting for the {}", sandbox.kind()), 0, None)?;
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    state(sandbox)
}

pub(crate) fn is_running(sandbox: &Sandbox) -> Result<bool> {
    Ok(settled_state(sandbox)? == SandboxState::Running)
}

pub fn open(sandbox: &Sandbox, task: Task, follows_rewinds: bool) -> Result<Stream> {
    let _lock = lock_settled(sandbox)?;
    ensure_running(sandbox, false)?;
    open_running(sandbox, task, follows_rewinds)
}

/// Opens a stream to a running sandbox. The caller must hold the sandbox's lock.
pub(crate) fn open_running(sandbox: &Sandbox, task: Task, follows_rewinds: bool) -> Result<Stream> {
    Stream::new(connect(sandbox, Request::Open { task, follows_rewinds })?)
}

/// Opens a stream once any checkpoint or rewind has ended. Returns `None` if the sandbox is not running.
pub(crate) fn open_if_running(sandbox: &Sandbox, task: Task) -> Result<Option<Stream>> {
    let _lock = lock_settled(sandbox)?;
    let open = || open_running(sandbox, task, false);
    is_running(sandbox)?.then(open).transpose()
}

/// Tells a running sandbox's supervisor to check the open connections against the network rules.
pub fn enforce(sandbox: &Sandbox) -> Result<()> {
    tell_if_running(sandbox, Request::Enforce)
}

pub(crate) fn tell_if_running(sandbox: &Sandbox, request: Request) -> Result<()> {
    if is_running(sandbox)? { ask(sandbox, request).map(drop) } else { Ok(()) }
}

/// Ends the sandbox without saving it. The caller must hold the sandbox's lock.
pub fn kill(sandbox: &Sandbox) -> Result<()> {
    // The supervisor does not answer this request, and may already be exiting.
    let _connection = connect(sandbox, Request::Kill);
    await_exit(sandbox)
}

/// Starts the sandbox unless it is already running. The caller must hold the sandbox's lock.
pub(crate) fn ensure_running(sandbox: &Sandbox, boot: bool) -> Result<()> {
    match settled_state(sandbox)? {
        SandboxState::Running => return Ok(()),
        SandboxState::Crashed => report_crash(sandbox, "it resumes from")?,
        _ => {}
    }
    let span = tracing::info_span!("start", belay.sandbox = %sandbox.name);
    let started = saved(traced(sandbox.engine.continuing(span), || launch(sandbox, None, boot))?)?;
    started.warnings.iter().for_each(|warning| sandbox.engine.reporter.notice(warning));
    Ok(())
}

/// What a system must have for the sandbox's programs to run.
fn ability_for(sandbox: &Sandbox) -> Ability {
    if sandbox.capabilities().saves_system_files { Ability::Machines } else { Ability::Containers }
}

pub(crate) fn report_crash(sandbox: &Sandbox, then: &str) -> Result<()> {
    if !sandbox.capabilities().saves_processes {
        sandbox.engine.reporter.notice(&format!(
            "{} ended unexpectedly; its files are kept, and its processes are gone",
            sandbox.name
        ));
        return Ok(());
    }
    let head = sandbox.checkpoint_at(sandbox.head_number()?)?;
    let age = jiff::Timestamp::now().duration_since(head.created_at).as_secs().max(1);
    sandbox.engine.reporter.notice(&format!(
        "{} ended without being saved; {then} {}, from {:#} ago, and what it did after that is lost",
        sandbox.name,
        head.id,
        jiff::SignedDuration::from_secs(age),
    ));
    Ok(())
}

pub(crate) fn launch(sandbox: &Sandbox, rewind: Option<HeadMove>, boot: bool) -> Result<Reply> {
    ability_for(sandbox).check()?;
    let engine = &sandbox.engine;
    engine.reporter.step(&format!("starting the {}", sandbox.kind()), 0, None)?;
    let log = sandbox.directory().join(LOG);
    let job =
        Job::Supervise(Box::new(Launch { sandbox: sandbox.id, rewind, boot, trace: current_trace(sandbox) }));
    let answer = read_answer(engine.spawn_helper(&job, File::create(&log).map_err(at(&log))?.into())?.1);
    match answer {
        // The programs of a machine that resumes have their placeholders already.
        Ok(_) => supply(sandbox, false).unwrap_or_else(|error| engine.reporter.notice(&error.to_string())),
        Err(_) => await_exit(sandbox)?,
    }
    answer
}

pub(crate) fn ask(sandbox: &Sandbox, request: Request) -> Result<Reply> {
    read_answer(connect(sandbox, request)?)
}

fn connect(sandbox: &Sandbox, request: Request) -> Result<UnixStream> {
    let is_shared = matches!(request, Request::Ping | Request::Stop(_) | Request::Kill);
    if !is_shared && !matches!(ask(sandbox, Request::Ping)?, Reply::Pong(PROTOCOL)) {
        let name = &sandbox.name;
        return Err(Error::new(
            ErrorKind::Incompatible,
            format!("{name} was started by another version of belay"),
        )
        .with_hint(format!("`belay sandbox stop {name}` saves it, and the next command resumes it")));
    }
    let socket = Socket::Main.connect(sandbox).map_err(|_| lost_contact())?;
    let envelope = Envelope { request, trace: current_trace(sandbox) };
    frame::write(&socket, &envelope).map_err(|_| lost_contact())?;
    Ok(socket)
}

fn read_answer(source: impl Read) -> Answer {
    match frame::Reader::new(source).read().ok().flatten().unwrap_or_else(|| Err(lost_contact())) {
        Ok(Reply::Refused(error, remedy)) => Err(error.with_remedy(remedy)),
        answer => answer,
    }
}

pub(crate) fn saved(reply: Reply) -> Result<Outcome> {
    match reply {
        Reply::Saved(saved) => Ok(Outcome { saved, left_alone: Vec::new(), warnings: Vec::new() }),
        Reply::Moved(saved, left_alone, warnings) => Ok(Outcome {
            saved,
            left_alone: left_alone.into_iter().map(|(path, reason)| LeftOut { path, reason }).collect(),
            warnings,
        }),
        _ => Err(lost_contact()),
    }
}

fn current_trace(sandbox: &Sandbox) -> Option<TraceContext> {
    TraceContext::of(&tracing::Span::current()).or_else(|| sandbox.engine.host.trace_parent.clone())
}

fn is_alive(sandbox: &Sandbox) -> Result<bool> {
    let lock = sandbox.directory().join(ALIVE_LOCK);
    Ok(lock.exists() && Lock::try_take(&lock, Access::Shared)?.is_none())
}

fn await_exit(sandbox: &Sandbox) -> Result<()> {
    Lock::take(&sandbox.directory().join(ALIVE_LOCK), Access::Shared, &Silent).map(drop)
}

/// The supervisor of a sandbox whose lock this process holds.
pub(crate) struct Control<'a>(pub(crate) &'a Sandbox);

impl Supervisor for Control<'_> {
    fn start(&self) -> Result<()> {
        ensure_running(self.0, false)
    }

    fn stop(&self) -> Result<()> {
        save_and_stop(self.0)
    }

    fn settle(&self) -> Result<()> {
        settled_state(self.0).map(drop)
    }

    fn save_anew(&self) -> Result<()> {
        tell_if_running(self.0, Request::SaveAnew)
    }

    fn kill(&self) -> Result<()> {
        kill(self.0)
    }
}
