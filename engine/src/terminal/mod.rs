//! A sandbox's kept terminals, which go on while nobody looks.
//!
//! A machine's belong to its guest agent, and are rewound with it. A folder's belong to a [`keeper`] on the host.

mod keeper;

use std::io;
use std::os::unix::ffi::OsStringExt;

use belay_base::error::{Error, Result};
use belay_wire::{Attachment, Input, Output, Program, Task, TerminalSize};
pub(crate) use keeper::keep;

use crate::exec::{Exec, program_in_machine};
use crate::machine::{
    Stream, StreamInput, {self},
};
use crate::sandbox::Sandbox;

/// One viewer's end of a kept terminal. Dropping it leaves the program running.
pub struct TerminalView(Stream);

/// Reaches a [`TerminalView`] from another thread.
#[derive(Clone)]
pub struct TerminalInput(StreamInput);

#[non_exhaustive]
pub enum Shown {
    /// From here on the screen has this size, and is this far back in the scrollback. A new size begins empty.
    Screen {
        size: TerminalSize,
        scrolled: u32,
    },
    /// Escape sequences for that screen. They are the sandbox's own, and must not reach a real terminal.
    Drawing(Vec<u8>),
    Notice(String),
    /// The program has ended with this code.
    Ended(i32),
    /// There is no such terminal.
    Absent,
    /// The view has ended, as by a rewind. The terminal may still be there.
    Lost,
}

impl Sandbox {
    /// Starts a program on a kept terminal called `name`, unless one of that name is running. Nothing is saved
    /// for it. In a folder its whole environment is that of `exec`.
    pub fn start_terminal(
        &self,
        name: &str,
        exec: &Exec,
        size: TerminalSize,
        background: Option<[u8; 3]>,
    ) -> Result<()> {
        let (name, attachment) = (name.to_owned(), Attachment::Terminal(size));
        let stream = match self.folder() {
            None => {
                let program = program_in_machine(self, exec, exec.env.clone(), attachment)?;
                machine::open(self, Task::Keep { name, program, background }, false)?
            }
            Some(root) => {
                let bytes = |text: std::ffi::OsString| text.into_vec().into();
                let program = Program {
                    argv: exec.argv.iter().cloned().map(bytes).collect(),
                    env: exec.env.iter().cloned().map(|(name, value)| (bytes(name), bytes(value))).collect(),
                    home: bytes(root.into()),
                    workdir: exec.workdir.clone().map(|workdir| bytes(workdir.into())),
                    attachment,
                    user: Default::default(),
                };
                keeper::start_and_open(self, &Task::Keep { name, program, background })?
            }
        };
        let started = stream.finish(&mut io::sink(), &mut io::sink(), &|_| ());
        started.map(drop).map_err(|error| Error::new(belay_base::error::ErrorKind::Io, error.to_string()))
    }

    /// Of the terminal called `name`, else of the one that was started or viewed last. `None` if nothing runs
    /// that could have one. Waits out a rewind.
    pub fn view_terminal(&self, name: Option<&str>, size: TerminalSize) -> Result<Option<TerminalView>> {
        let task = Task::View { name: name.map(str::to_owned), size };
        let stream = if self.folder().is_some() {
            keeper::open(self, &task)
        } else {
            machine::open_if_running(self, task)
        };
        Ok(stream?.map(TerminalView))
    }
}

impl TerminalView {
    pub fn input(&self) -> TerminalInput {
        TerminalInput(self.0.input())
    }

    /// Waits for the next change.
    pub fn receive(&mut self) -> Shown {
        match self.0.next() {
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

    /// Back into the scrollback, or forwards if negative. Writing returns to the newest rows.
    pub fn scroll(&self, rows: i32) {
        self.0.send(&Input::Scroll(rows));
    }

    /// Ends the view, and not the program.
    pub fn close(&self) {
        self.0.close();
    }
}
