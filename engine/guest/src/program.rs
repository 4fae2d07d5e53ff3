//! Runs one program on pipes or on a terminal, and relays what it prints.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use belay_wire::terminal::{self, Terminals};
use belay_wire::{Attachment, CHUNK, Output, Program};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::Uid;

use crate::children::{Child, Children};
use crate::kernel::is_readable;
use crate::session::{InputReader, Session};

/// The largest size that a program can give a pipe, and so the most output that can be unread when it exits.
const PIPE_CAPACITY: usize = 1 << 20;

struct Source {
    file: Arc<File>,
    is_stderr: bool,
}

/// Runs `program`. Returns the exit code as soon as the program ends, even if its children keep running.
pub(crate) fn run(
    program: &Program,
    session: &Session,
    mut input: InputReader,
    children: &Children,
) -> io::Result<i32> {
    let mut command = prepare(program)?;
    let name = command.get_program().to_string_lossy().into_owned();
    let (sink, sources) = attach(&mut command, program, session)?;
    let child = match children.spawn(command, program, matches!(program.attachment, Attachment::Terminal(_)))
    {
        Ok(child) => child,
        Err(error) => {
            let (code, reason) = match error.kind() {
                io::ErrorKind::NotFound => (127, "command not found".to_owned()),
                _ => (126, error.to_string()),
            };
            session.send(Output::Stderr(format!("belay: {name}: {reason}\n").into_bytes().into()));
            return Ok(code);
        }
    };
    // A detached program gets no signals from its stream, so it outlives a host that hangs up.
    if !matches!(program.attachment, Attachment::Detached) {
        session.leader.get_or_init(|| child.pid);
    }
    session.send(Output::Started { pid: child.pid.as_raw_pid() as u32 });
    if let Some(sink) = sink {
        std::thread::Builder::new().spawn(move || io::copy(&mut input, &mut &*sink))?;
    }
    relay(child, sources, session)
}

/// Starts `program` on a terminal that outlives the stream, and returns without waiting for the program.
pub(crate) fn keep(
    name: &str,
    program: &Program,
    background: Option<[u8; 3]>,
    terminals: &Terminals,
    children: &Children,
) -> io::Result<()> {
    let Attachment::Terminal(size) = program.attachment else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    terminals.keep(name, size, background, |slave| {
        let mut command = prepare(program)?;
        let action = format!("cannot start {}", command.get_program().display());
        connect(&mut command, program, slave)?;
        let child = children.spawn(command, program, true);
        let child = child.map_err(|error| io::Error::other(format!("{action}: {}", error.kind())))?;
        Ok(move || child.wait().unwrap_or(255))
    })
}

fn prepare(program: &Program) -> io::Result<Command> {
    let (name, arguments) = program.argv.split_first().ok_or_else(|| io::Error::other("no command given"))?;
    let home = Path::new(OsStr::from_bytes(&program.home));
    let workdir = match &program.workdir {
        Some(workdir) => home.join(OsStr::from_bytes(workdir)),
        None => if home.is_dir() { home } else { Path::new("/") }.into(),
    };
    if !workdir.is_dir() {
        return Err(io::Error::other(format!("{} is not a directory in the sandbox", workdir.display())));
    }
    let mut command = Command::new(OsStr::from_bytes(name));
    command.args(arguments.iter().map(|argument| OsStr::from_bytes(argument))).current_dir(workdir);
    command.env_clear();
    command.envs(program.env.iter().map(|(key, value)| (OsStr::from_bytes(key), OsStr::from_bytes(value))));
    Ok(command)
}

/// Connects the command's standard streams. Returns the guest agent's ends: the input, then the outputs.
fn attach(
    command: &mut Command,
    program: &Program,
    session: &Session,
) -> io::Result<(Option<Arc<File>>, Vec<Source>)> {
    let shared = |end: OwnedFd| Arc::new(File::from(end));
    match program.attachment {
        Attachment::Detached => {
            let (source, sink) = io::pipe()?;
            give(program, sink.as_fd())?;
            command.stdin(Stdio::null()).stdout(sink.try_clone()?).stderr(sink);
            Ok((None, vec![Source { file: shared(source.into()), is_stderr: false }]))
        }
        Attachment::Pipes => {
            let (stdin, stdout, stderr) = (io::pipe()?, io::pipe()?, io::pipe()?);
            [stdin.0.as_fd(), stdout.1.as_fd(), stderr.1.as_fd()]
                .into_iter()
                .try_for_each(|end| give(program, end))?;
            command.stdin(stdin.0).stdout(stdout.1).stderr(stderr.1);
            let outputs = [(stdout.0, false), (stderr.0, true)];
            let sources = outputs.map(|(end, is_stderr)| Source { file: shared(end.into()), is_stderr });
            Ok((Some(shared(stdin.1.into())), sources.into()))
        }
        Attachment::Terminal(size) => {
            let (master, slave) = terminal::open(size)?;
            connect(command, program, slave)?;
            let master = session.terminal.get_or_init(|| Arc::new(master));
            Ok((Some(Arc::clone(master)), vec![Source { file: Arc::clone(master), is_stderr: false }]))
        }
    }
}

fn connect(command: &mut Command, program: &Program, terminal: OwnedFd) -> io::Result<()> {
    give(program, terminal.as_fd())?;
    command.stdin(terminal.try_clone()?).stdout(terminal.try_clone()?).stderr(terminal);
    Ok(())
}

/// Makes the program's user the owner of a pipe or terminal. Otherwise a program that is not root could not open
/// `/dev/stdout` or its terminal by name.
fn give(program: &Program, end: BorrowedFd) -> io::Result<()> {
    Ok(rustix::fs::fchown(end, Some(Uid::from_raw(program.user.uid)), None)?)
}

fn relay(child: Child, mut sources: Vec<Source>, session: &Session) -> io::Result<i32> {
    let mut buffer = vec![0; CHUNK];
    let mut forward = |source: &Source| {
        let length = (&*source.file).read(&mut buffer).unwrap_or(0);
        if length > 0 {
            let data = buffer[..length].to_vec().into();
            session.send(if source.is_stderr { Output::Stderr(data) } else { Output::Stdout(data) });
        }
        length
    };
    loop {
        let mut watched: Vec<PollFd> =
            sources.iter().map(|source| PollFd::new(&source.file, PollFlags::IN)).collect();
        watched.push(PollFd::new(&child.exit, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        let mut ready = watched.iter().map(|fd| !fd.revents().is_empty()).collect::<Vec<_>>().into_iter();
        sources.retain(|source| ready.next() == Some(false) || forward(source) > 0);
        if ready.next() == Some(true) {
            break;
        }
    }
    for source in sources {
        let mut left = PIPE_CAPACITY;
        let mut open = true;
        while open && left > 0 && is_readable(&source.file) {
            let length = forward(&source);
            open = length > 0;
            left = left.saturating_sub(length);
        }
        // A server left in the background would die of SIGPIPE if nobody read its output.
        if open {
            std::thread::Builder::new().spawn(move || io::copy(&mut &*source.file, &mut io::sink()))?;
        }
    }
    child.wait()
}
