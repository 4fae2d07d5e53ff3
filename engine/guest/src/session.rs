//! One open stream, with a queue for input and a flow control window for output.

use std::fs::File;
use std::io::{self, Read};
use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock};

use belay_wire::terminal::View;
use belay_wire::{Attachment, Input, Output, StreamId, Task, TerminalSize, ToHost, Window};
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::termios::tcgetpgrp;

use crate::link::Link;
use crate::lock;

pub(crate) struct Session {
    pub(crate) id: StreamId,
    pub(crate) link: Link,
    pub(crate) window: Window,
    pub(crate) input: Mutex<Option<Sender<Vec<u8>>>>,
    pub(crate) leader: OnceLock<Pid>,
    pub(crate) terminal: OnceLock<Arc<File>>,
    pub(crate) view: Option<View>,
}

impl Session {
    /// Sends `output`, and waits first if the reader is behind. If the stream has no reader, the output is dropped.
    pub(crate) fn send(&self, output: Output) {
        if self.window.take(output.weight()) {
            self.link.send(&ToHost::Output { stream: self.id, output });
        }
    }

    pub(crate) fn resize(&self, size: TerminalSize) {
        self.terminal.get().into_iter().for_each(|terminal| size.apply(terminal));
    }

    pub(crate) fn receive(&self, input: Input) {
        self.view.iter().for_each(|view| view.receive(input.clone()));
        match input {
            Input::Data(_) if self.view.is_some() => {}
            // The queue is gone once the program has closed its input.
            Input::Data(data) => drop(lock(&self.input).as_ref().map(|queue| queue.send(data.into_vec()))),
            Input::End => self.end_input(),
            Input::Scroll(_) => {}
            Input::Credit(bytes) => self.window.grant(bytes),
            Input::Resize(size) => self.resize(size),
            Input::Signal(number) => Signal::from_named_raw(number).into_iter().for_each(|s| self.signal(s)),
            Input::HangUp => {
                self.window.close();
                self.end_input();
                self.signal(Signal::HUP);
            }
        }
    }

    pub(crate) fn rejoin(&self, task: &Task) {
        self.window.reopen();
        if let Task::Run(belay_wire::Program { attachment: Attachment::Terminal(size), .. }) = task {
            self.resize(*size);
        }
        // SIGWINCH makes the foreground program redraw its screen.
        if let Some(foreground) = self.terminal.get().and_then(|terminal| tcgetpgrp(terminal).ok()) {
            let _ = kill_process_group(foreground, Signal::WINCH);
        }
    }

    pub(crate) fn signal(&self, signal: Signal) {
        if let Some(&leader) = self.leader.get() {
            // This fails if the process group has just ended.
            let _ = kill_process_group(leader, signal);
        }
    }

    pub(crate) fn end_input(&self) {
        lock(&self.input).take();
    }
}

/// A stream's input. Reading from it grants the host credit to send more.
pub(crate) struct InputReader {
    pub(crate) session: Arc<Session>,
    pub(crate) queue: Receiver<Vec<u8>>,
    pub(crate) chunk: io::Cursor<Vec<u8>>,
}

impl Read for InputReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.position() == self.chunk.get_ref().len() as u64 {
            let Ok(chunk) = self.queue.recv() else { return Ok(0) };
            self.session.send(Output::Credit(belay_wire::weight(&chunk) as u32));
            self.chunk = io::Cursor::new(chunk);
        }
        self.chunk.read(buffer)
    }
}
