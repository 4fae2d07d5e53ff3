//! Starts programs through a guest agent. The sandbox is started first, if it is stopped.

use std::fs::File;
use std::io;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_history::sandbox::{Locked, Sandbox};
use belay_wire::{Attachment, Program, Task};

use super::control;
use super::supply::supply;
use crate::program::{Exec, NewTerminal, Process, Streams};
use crate::stream::Stream;

pub(crate) fn attachment(exec: &Exec) -> Attachment {
    match exec.terminal {
        _ if exec.detach => Attachment::Detached,
        Some(size) => Attachment::Terminal(size),
        None => Attachment::Pipes,
    }
}

pub(crate) fn spawn(sandbox: &Locked, program: Program, exec: &Exec, streams: Streams) -> Result<Process> {
    control::ensure_running(sandbox, false)?;
    supply(sandbox, true)?;
    let stream = control::open_running(sandbox, Task::Run(program), exec.follow_rewinds)?;
    if !exec.detach {
        stream.feed(File::from(streams.input))?;
    }
    Ok(Process::Guest { stream, output: streams.output, errors: streams.errors })
}

pub(crate) fn start_terminal(
    sandbox: &Locked,
    program: Program,
    &NewTerminal { name, background, .. }: &NewTerminal,
) -> Result<Stream> {
    control::ensure_running(sandbox, false)?;
    supply(sandbox, true)?;
    control::open_running(sandbox, Task::Keep { name: name.to_owned(), program, background }, false)
}

/// Unpacks a tar stream into a directory of the sandbox.
pub fn unpack(sandbox: &Sandbox, archive: File, into: &TreePath) -> io::Result<()> {
    control::open(sandbox, Task::Unpack { into: into.as_bytes().to_vec().into() }, false)?.consume(archive)
}
