//! The keeper: the process that holds a folder's terminals. It exits when no terminal is left or the sandbox is gone.

use std::ffi::OsStr;
use std::io;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use belay_base::error::{Context, Result};
use belay_base::sys::processes::exit_code;
use belay_history::helper::Job;
use belay_history::sandbox::Sandbox;
use belay_history::socket::Socket;
use belay_store::is_upgrade_wanted;
use belay_store::lock::{Access, Lock};
use belay_wire::terminal::Terminals;
use belay_wire::{Attachment, Input, Output, Program, Task, frame};

use crate::stream::Stream;

const IDLE_CHECK: Duration = Duration::from_millis(500);
/// How long the final screen of a program that has ended is kept for a viewer.
const LAST_LOOK: Duration = Duration::from_secs(24 * 3600);

/// Sends `task` to the sandbox's keeper. Returns `None` if no keeper is running.
pub fn open(sandbox: &Sandbox, task: &Task) -> Result<Option<Stream>> {
    let socket =
        Socket::Main.connect(sandbox).and_then(|socket| frame::write(&socket, task).map(|()| socket));
    socket.ok().map(Stream::new).transpose()
}

pub(crate) fn start_and_open(sandbox: &Sandbox, task: &Task) -> Result<Stream> {
    let _lock = door(sandbox)?;
    let socket = Socket::Main.connect(sandbox).or_else(|_| {
        let (_, mut ready) = sandbox.engine.spawn_helper(&Job::KeepTerminals(sandbox.id), Stdio::null())?;
        ready.read_exact(&mut [0])?;
        Socket::Main.connect(sandbox)
    });
    let send = |mut socket: UnixStream| {
        frame::write(&socket, task)?;
        // Hold the lock until the first byte of the reply. By then the keeper has started the terminal, or has failed.
        socket.read_exact(&mut [0]).map(|()| socket)
    };
    Stream::new(socket.and_then(send).doing("start a terminal")?)
}

/// Takes the lock that is held while a terminal is started, and by the keeper while it exits. This prevents a terminal
/// from being started in a keeper that is exiting.
fn door(sandbox: &Sandbox) -> Result<Lock> {
    Lock::take(&sandbox.directory().join("terminals.lock"), Access::Exclusive, &*sandbox.engine.reporter)
}

pub fn keep(sandbox: &Sandbox) -> Result<()> {
    let (listener, terminals) =
        (Socket::Main.listen(sandbox).doing("listen for viewers")?, Arc::<Terminals>::default());
    let served = Arc::clone(&terminals);
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let terminals = Arc::clone(&served);
            std::thread::spawn(move || serve(&terminals, &client));
        }
    });
    io::stdout().write_all(b"\n").doing("say that the keeper is ready")?;
    let mut busy = Instant::now();
    while sandbox.directory().exists() {
        std::thread::sleep(IDLE_CHECK);
        if terminals.any_running() {
            busy = Instant::now();
        } else if terminals.is_empty()
            || busy.elapsed() > LAST_LOOK
            || is_upgrade_wanted(sandbox.engine.store.directory())
        {
            let door = door(sandbox)?;
            if !terminals.any_running() {
                // Keep the lock until the process has exited, which also closes its socket.
                std::mem::forget(door);
                break;
            }
        }
    }
    Ok(())
}

fn serve(terminals: &Arc<Terminals>, client: &UnixStream) -> Option<()> {
    let mut inputs = frame::Reader::new(client);
    // Write errors are ignored. The thread that reads the viewer's input notices when the viewer disconnects.
    let send = |output: Output| drop(frame::write(client, &output));
    match inputs.read().ok()?? {
        Task::Keep { name, program, background } => {
            let Attachment::Terminal(size) = program.attachment else { return None };
            let kept = terminals.keep(&name, size, background, |terminal| start(&program, terminal));
            send(kept.map_or_else(|error| Output::Failed(error.to_string()), |()| Output::Exited(0)));
        }
        Task::View { name, size } => match terminals.view(name.as_deref(), size) {
            None => send(Output::NoTerminal),
            Some(view) => std::thread::scope(|scope| {
                scope.spawn(|| view.show(send).map(Output::Exited).map(send));
                std::iter::from_fn(|| inputs.read().ok()?)
                    .chain([Input::HangUp])
                    .for_each(|input| view.receive(input));
            }),
        },
        _ => {}
    }
    Some(())
}

fn start(program: &Program, terminal: OwnedFd) -> io::Result<impl FnOnce() -> i32 + use<>> {
    let (name, arguments) = program.argv.split_first().ok_or_else(|| io::Error::other("no command given"))?;
    let workdir = program.workdir.as_ref().map_or(&[][..], |workdir| workdir);
    let directory = Path::new(OsStr::from_bytes(&program.home)).join(OsStr::from_bytes(workdir));
    let mut command = Command::new(OsStr::from_bytes(name));
    command
        .args(arguments.iter().map(|word| OsStr::from_bytes(word)))
        .envs(program.env.iter().map(|(name, value)| (OsStr::from_bytes(name), OsStr::from_bytes(value))))
        .env("PWD", directory.components().as_path())
        .current_dir(&directory)
        .stdin(terminal.try_clone()?)
        .stdout(terminal.try_clone()?)
        .stderr(terminal);
    let take_terminal = || {
        rustix::process::setsid()?;
        Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
    };
    // SAFETY: `take_terminal` makes raw system calls only, so it is safe between fork and exec.
    unsafe { command.pre_exec(take_terminal) };
    let failed = |error: io::Error| {
        io::Error::other(format!(
            "cannot start {}: {}",
            OsStr::from_bytes(name).display(),
            belay_base::error::reason(&error)
        ))
    };
    let mut child = command.spawn().map_err(failed)?;
    Ok(move || child.wait().map_or(255, exit_code))
}
