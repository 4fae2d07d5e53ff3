//! A sandbox's kept terminals, whose programs keep running while no viewer is attached.
//!
//! In a machine, the guest agent holds the terminals, and they are rewound with the machine. For a folder, a keeper
//! process on the host holds them.

use std::io;

use belay_backends::kinds::runner_of;
use belay_backends::program::{Exec, NewTerminal};
use belay_backends::stream::{Stream, StreamInput};
use belay_base::error::{Error, Result};
use belay_history::sandbox::Sandbox;
use belay_undo::recovery::lock_settled;
use belay_wire::{Input, Output, Task, TerminalSize};

/// One viewer's end of a kept terminal. Dropping it leaves the program running.
pub struct TerminalView(Stream);

/// A handle with which another thread can send input to a [`TerminalView`].
#[derive(Clone)]
pub struct TerminalInput(StreamInput);

pub enum Shown {
    /// The screen's size, and how many rows it is scrolled back. After a change of size, the screen starts empty.
    Screen {
        size: TerminalSize,
        scrolled: u32,
    },
    /// Escape sequences that draw the screen. They come from the sandbox, and must not reach a real terminal.
    Drawing(Vec<u8>),
    Notice(String),
    /// The program has ended with this code.
    Ended(i32),
    /// There is no such terminal.
    Absent,
    /// The view was disconnected, for example by a rewind. The terminal may still exist.
    Lost,
}

/// Starts a program on a kept terminal called `name`, unless a terminal of that name is running. No checkpoint is
/// taken. In a folder, `exec.env` is the program's whole environment.
pub fn start_terminal(
    sandbox: &Sandbox,
    name: &str,
    exec: &Exec,
    size: TerminalSize,
    background: Option<[u8; 3]>,
) -> Result<()> {
    let terminal = NewTerminal { name, exec, size, background };
    let stream = runner_of(sandbox)?.start_terminal(&lock_settled(sandbox)?, &terminal)?;
    let started = stream.finish(&mut io::sink(), &mut io::sink(), &|_| ());
    started.map(drop).map_err(|error| Error::new(belay_base::error::ErrorKind::Io, error.to_string()))
}

/// Opens a view of the terminal called `name` or, without a name, of the terminal that was started or viewed last.
/// Returns `None` if the machine or keeper is not running. Waits for any rewind in progress.
pub fn view_terminal(
    sandbox: &Sandbox,
    name: Option<&str>,
    size: TerminalSize,
) -> Result<Option<TerminalView>> {
    let task = Task::View { name: name.map(str::to_owned), size };
    Ok(runner_of(sandbox)?.view_terminal(sandbox, task)?.map(TerminalView))
}

impl TerminalView {
    pub fn input(&self) -> TerminalInput {
        TerminalInput(self.0.input())
    }

    /// Waits for the next change.
    pub fn receive(&mut self) -> Shown {
        match self.0.next_output() {
            Some(Output::Screen { size, scrolled }) => Shown::Screen { size, scrolled },
            Some(Output::Stdout(data)) => Shown::Drawing(data.into_vec()),
            Some(Output::Notice(text)) => Shown::Notice(text),
            Some(Output::Exited(code)) => Shown::Ended(code),
            Some(Output::NoTerminal) => Shown::Absent,
            _ => Shown::Lost,
        }
    }
}

impl TerminalInput {
    pub fn write(&self, bytes: &[u8]) {
        bytes.chunks(belay_wire::CHUNK).for_each(|piece| self.0.send(&Input::Data(piece.to_vec().into())));
    }

    pub fn resize(&self, size: TerminalSize) {
        self.0.send(&Input::Resize(size));
    }

    /// Scrolls back by `rows`, or forwards if `rows` is negative. Writing input returns to the newest rows.
    pub fn scroll(&self, rows: i32) {
        self.0.send(&Input::Scroll(rows));
    }

    /// Closes the view. The program keeps running.
    pub fn close(&self) {
        self.0.close();
    }
}
