//! The open streams. Each stream has its own thread, a queue for input and a flow control window for output.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};

use belay_wire::terminal::{Terminals, View};
use belay_wire::{Attachment, Input, Output, StreamId, Task, TerminalSize, ToHost, Window};
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::termios::tcgetpgrp;

use crate::children::Children;
use crate::link::Link;
use crate::mounts::Mounts;
use crate::{lock, program, unpack};

pub(crate) struct Sessions {
    link: Link,
    children: Arc<Children>,
    mounts: Arc<Mounts>,
    terminals: Arc<Terminals>,
    open: Mutex<HashMap<StreamId, Arc<Session>>>,
}

pub(crate) struct Session {
    id: StreamId,
    link: Link,
    window: Window,
    input: Mutex<Option<Sender<Vec<u8>>>>,
    pub(crate) leader: OnceLock<Pid>,
    pub(crate) terminal: OnceLock<Arc<File>>,
    view: Option<View>,
}

impl Sessions {
    pub(crate) fn new(link: Link, children: Arc<Children>, mounts: Arc<Mounts>) -> Self {
        Self { link, children, mounts, terminals: Arc::default(), open: Mutex::default() }
    }

    pub(crate) fn open(self: &Arc<Self>, stream: StreamId, task: Task) {
        match self.find(stream) {
            Some(session) => session.rejoin(&task),
            None => self.start(stream, task),
        }
    }

    pub(crate) fn input(&self, stream: StreamId, input: Input) {
        if let Some(session) = self.find(stream) {
            session.receive(input);
        }
    }

    fn find(&self, stream: StreamId) -> Option<Arc<Session>> {
        lock(&self.open).get(&stream).cloned()
    }

    /// Disconnects every stream after a restore. Programs keep running and their output is dropped. A stream with a
    /// terminal keeps its input open, since the host can reconnect to it.
    pub(crate) fn detach_all(&self) {
        for session in lock(&self.open).values() {
            session.window.close();
            session.view.iter().for_each(|view| view.receive(Input::HangUp));
            if session.terminal.get().is_none() {
                session.end_input();
            }
        }
    }

    fn start(self: &Arc<Self>, id: StreamId, task: Task) {
        let (sender, queue) = channel();
        let view = match &task {
            Task::View { name, size } => self.terminals.view(name.as_deref(), *size),
            _ => None,
        };
        let session = Arc::new(Session {
            id,
            link: self.link.clone(),
            window: Window::default(),
            input: Mutex::new(Some(sender)),
            leader: OnceLock::new(),
            terminal: OnceLock::new(),
            view,
        });
        lock(&self.open).insert(id, Arc::clone(&session));
        let input = InputReader { session: Arc::clone(&session), queue, chunk: io::Cursor::default() };
        let (sessions, own) = (Arc::clone(self), Arc::clone(&session));
        let spawned = std::thread::Builder::new().spawn(move || {
            let last = match task {
                Task::View { .. } => {
                    let code = own.view.as_ref().and_then(|view| view.show(|output| own.send(output)));
                    Ok(code.map_or(Output::NoTerminal, Output::Exited))
                }
                task => sessions.perform(task, &own, input).map(Output::Exited),
            };
            sessions.finish(&own, last);
        });
        if let Err(error) = spawned {
            self.finish(&session, Err(error));
        }
    }

    fn perform(&self, task: Task, session: &Session, input: InputReader) -> io::Result<i32> {
        self.mounts.settle()?;
        match task {
            Task::Run(program) => return program::run(&program, session, input, &self.children),
            Task::Unpack { into } => unpack::unpack(input, &into),
            Task::Layer => unpack::apply_layer(input),
            Task::Replace(steps) => crate::replace::replace(input, &steps),
            Task::Keep { name, program, background } => {
                program::keep(&name, &program, background, &self.terminals, &self.children)
            }
            Task::View { .. } => Ok(()),
            Task::Rejoin => Err(io::Error::other("the machine was rewound to before this started")),
        }
        .map(|()| 0)
    }

    fn finish(&self, session: &Session, last: io::Result<Output>) {
        lock(&self.open).remove(&session.id);
        session.end_input();
        session.send(last.unwrap_or_else(|error| Output::Failed(error.to_string())));
    }
}

impl Session {
    /// Sends `output`, and waits first if the reader is behind. If the stream has no reader, the output is dropped.
    pub(crate) fn send(&self, output: Output) {
        if self.window.take(output.weight()) {
            self.link.send(&ToHost::Output { stream: self.id, output });
        }
    }

    fn resize(&self, size: TerminalSize) {
        self.terminal.get().into_iter().for_each(|terminal| size.apply(terminal));
    }

    fn receive(&self, input: Input) {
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

    fn rejoin(&self, task: &Task) {
        self.window.reopen();
        if let Task::Run(belay_wire::Program { attachment: Attachment::Terminal(size), .. }) = task {
            self.resize(*size);
        }
        // SIGWINCH makes the foreground program redraw its screen.
        if let Some(foreground) = self.terminal.get().and_then(|terminal| tcgetpgrp(terminal).ok()) {
            let _ = kill_process_group(foreground, Signal::WINCH);
        }
    }

    fn signal(&self, signal: Signal) {
        if let Some(&leader) = self.leader.get() {
            // This fails if the process group has just ended.
            let _ = kill_process_group(leader, signal);
        }
    }

    fn end_input(&self) {
        lock(&self.input).take();
    }
}

/// A stream's input. Reading from it grants the host credit to send more.
pub(crate) struct InputReader {
    session: Arc<Session>,
    queue: Receiver<Vec<u8>>,
    chunk: io::Cursor<Vec<u8>>,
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
