//! The `exec` and `shell` commands, which pass this process's terminal and signals on to a command.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::io::{IsTerminal, Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use belay_backends::program::{Exec, Remote, Streams};
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_environment as environment;
use belay_environment::shell;
use belay_history::sandbox::Sandbox;
use belay_themes::Role;
use belay_view::Row;
use belay_wire::TerminalSize;
use bstr::ByteSlice;
use crossterm::terminal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH};
use signal_hook::iterator::Signals;

use super::console::is_interactive;
use super::{Session, args, secret};

/// The exit code that `timeout` has for that too.
const TIMED_OUT: u8 = 124;
const GRACE: Duration = Duration::from_secs(5);

pub(super) fn exec(session: &Session, args: args::Exec) -> Result<u8> {
    let (sandbox, mut exec) =
        prepare(session, &args.sandbox.name, args.start, |_| Ok(Exec::new(args.command)))?;
    (exec.user, exec.checkpoint, exec.detach) = (args.user, !args.no_checkpoint, args.detach);
    // Only a group of its own lets the timeout reach a host command's children, and such a group cannot read a terminal.
    exec.own_group = args.timeout.is_some() && !io::stdin().is_terminal();
    run_within(session, &sandbox, exec, args.timeout)
}

pub(super) fn shell(session: &Session, name: &str, start: args::Start) -> Result<u8> {
    let (sandbox, exec) =
        prepare(session, name, start, |sandbox| shell::command(sandbox, &session.engine.host().store))?;
    run(session, &sandbox, Exec { follow_rewinds: true, ..exec })
}

fn prepare(
    session: &Session,
    name: &str,
    start: args::Start,
    command: impl FnOnce(&Sandbox) -> Result<Exec>,
) -> Result<(Sandbox, Exec)> {
    let env = variables(&start.env)?;
    let sandbox = secret::add_all(session.find(name)?, &start.secrets.read()?)?;
    belay_backends::secrets::warn_of_credentials(&sandbox, &env)?;
    let mut exec = command(&sandbox)?;
    exec.env.extend(env);
    let here = || {
        sandbox.access().ok().filter(|access| access.startup.workdir.is_none())?;
        sandbox.place_of(&environment::current_directory().ok()?)
    };
    exec.workdir = [here(), start.workdir].into_iter().flatten().reduce(|here, wanted| here.join(wanted));
    Ok((sandbox, exec))
}

pub(super) fn variables(settings: &[OsString]) -> Result<Vec<(OsString, OsString)>> {
    settings.iter().filter_map(|setting| variable(setting).transpose()).collect()
}

/// Parses `K=V`, or a bare `K`, which takes its value from belay's environment. `None` if `K` is not set there.
fn variable(setting: &OsStr) -> Result<Option<(OsString, OsString)>> {
    let text = |bytes| OsStr::from_bytes(bytes).to_owned();
    match setting.as_bytes().split_once_str("=") {
        Some((b"", _)) => Err(Error::new(ErrorKind::Usage, format!("{setting:?} names no variable"))
            .with_hint("write --env NAME=VALUE")),
        Some((name, value)) => Ok(Some((text(name), text(value)))),
        None => Ok(std::env::var_os(setting).map(|value| (setting.to_owned(), value))),
    }
}

pub(super) fn run(session: &Session, sandbox: &Sandbox, exec: Exec) -> Result<u8> {
    run_within(session, sandbox, exec, None)
}

/// Asks the command to end once `limit` has passed, and kills it if it does not. `ended` closes when it has ended.
/// Returns whether the limit passed.
fn end_after(limit: Duration, remote: &Remote, ended: &Receiver<()>) -> bool {
    let is_late = |limit| ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout);
    if !is_late(limit) {
        return false;
    }
    remote.signal(SIGTERM);
    is_late(GRACE).then(|| remote.signal(signal_hook::consts::SIGKILL));
    true
}

fn run_within(session: &Session, sandbox: &Sandbox, mut exec: Exec, limit: Option<Duration>) -> Result<u8> {
    let console = &session.console;
    let is_isolated = sandbox.capabilities().isolates_programs;
    if is_isolated && is_interactive() && !console.is_json() && !exec.detach && io::stderr().is_terminal() {
        exec.terminal = Some(terminal_size());
        let is_dumb = environment::terminal_type() == "dumb";
        exec.env.insert(0, ("TERM".into(), if is_dumb { "dumb" } else { shell::TERMINAL_TYPE }.into()));
    }
    // Capture into files, because a child that stays in the background would keep a pipe open.
    let capture = || tempfile::tempfile_in(&session.engine.host().store);
    let mut captured = console
        .is_json()
        .then(|| Ok::<_, io::Error>([capture()?, capture()?]))
        .transpose()
        .doing("capture the output")?;
    let streams = streams(captured.as_ref()).doing("pass on the standard streams")?;

    let remote = Arc::new(OnceLock::new());
    forward_signals(session, Arc::clone(&remote), is_isolated || exec.own_group).doing("handle signals")?;
    let running = belay_engine::exec::exec(sandbox, &exec, streams)?;
    console.clear_progress();
    remote.get_or_init(|| running.remote());
    let is_raw = exec.terminal.is_some() && terminal::enable_raw_mode().is_ok();
    let ((alive, ended), own) = (channel(), running.remote());
    let guard = limit.map(|limit| std::thread::spawn(move || end_after(limit, &own, &ended)));
    // Ignore a failure to leave raw mode: a closed terminal has no mode to restore.
    let finished = running.wait(|| drop((alive, is_raw.then(terminal::disable_raw_mode))))?;
    let timed_out = guard.is_some_and(|guard| guard.join().unwrap_or(false));
    let mut result = serde_json::json!(finished);
    limit.into_iter().for_each(|_| result["timed_out"] = timed_out.into());
    for (key, file) in ["stdout", "stderr"].into_iter().zip(captured.iter_mut().flatten()) {
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).doing("read the output")?;
        result[key] = bytes.to_str_lossy().into();
    }
    console.result(&result, || match (finished.exit_code, finished.pid) {
        _ if !exec.detach => {}
        (Some(code), _) => console.tell(
            Row::of("error: ", console.palette[Role::Error])
                .text(format!("the command failed at once, with exit code {code}")),
        ),
        (None, pid) => {
            console.say(format!("started in {} as pid {}", sandbox.name(), pid.unwrap_or_default()))
        }
    });
    if timed_out {
        console.warn("the command ran out of time, and was ended");
        return Ok(TIMED_OUT);
    }
    // A guest can report any exit code. One outside 0 to 255 must not wrap round to 0 and look like success.
    Ok(finished.exit_code.map_or(0, |code| u8::try_from(code).unwrap_or(u8::MAX)))
}

fn streams(captured: Option<&[File; 2]>) -> io::Result<Streams> {
    let [output, errors]: [OwnedFd; 2] = match captured {
        Some([output, errors]) => [output.try_clone()?.into(), errors.try_clone()?.into()],
        None => [io::stdout().as_fd().try_clone_to_owned()?, io::stderr().as_fd().try_clone_to_owned()?],
    };
    Ok(Streams { input: io::stdin().as_fd().try_clone_to_owned()?, output, errors })
}

/// Forwards signals to the command. Before the command has started, a signal cancels it instead. The third signal ends
/// belay, in case the command ignores signals.
fn forward_signals(session: &Session, remote: Arc<OnceLock<Remote>>, is_apart: bool) -> io::Result<()> {
    let hang_up = (!belay_base::sys::processes::ignores_signal(SIGHUP)).then_some(SIGHUP);
    let mut signals = Signals::new([SIGINT, SIGQUIT, SIGTERM, SIGWINCH].into_iter().chain(hang_up))?;
    let console = Arc::clone(&session.console);
    // A host command in the terminal's foreground gets Ctrl-C and Ctrl-\ directly, so they are not forwarded.
    let hears_keyboard = !is_apart
        && File::open("/dev/tty")
            .is_ok_and(|tty| rustix::termios::tcgetpgrp(tty) == Ok(rustix::process::getpgrp()));
    std::thread::spawn(move || {
        let mut forwarded = 0;
        for signal in signals.forever() {
            match (signal, remote.get()) {
                (SIGWINCH, remote) => remote.into_iter().for_each(|remote| remote.resize(terminal_size())),
                (_, None) => console.cancel(),
                (SIGINT | SIGQUIT, _) if hears_keyboard => {}
                (_, Some(_)) if forwarded == 2 => {
                    let _ = terminal::disable_raw_mode();
                    std::process::exit(128 + signal);
                }
                (_, Some(remote)) => {
                    forwarded += 1;
                    remote.signal(signal);
                }
            }
        }
    });
    Ok(())
}

fn terminal_size() -> TerminalSize {
    let (columns, rows) = terminal::size().unwrap_or((80, 24));
    TerminalSize { rows, columns }
}
