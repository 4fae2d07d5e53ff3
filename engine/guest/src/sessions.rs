//! The open streams. Each task that the host sends gets a [`Session`], and a thread of its own.

use std::collections::HashMap;
use std::io;
use std::io::Write;
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex, OnceLock};

use belay_wire::container::Chore;
use belay_wire::terminal::Terminals;
use belay_wire::{Input, Output, StreamId, Task, Window};
use rustix::process::Pid;

use crate::children::Children;
use crate::link::Link;
use crate::session::{InputReader, Session};
use crate::{lock, program, unpack};

/// What differs between a machine and a container, once programs run.
pub(crate) trait Surroundings: Send + Sync {
    /// Brings the files up to date with the host, on the thread that is about to perform a task.
    fn prepare(&self) -> io::Result<()>;

    /// Called before a program gets the host's answer to `belay COMMAND`.
    fn after_request(&self, command: &str, caller: Pid) -> io::Result<()>;

    fn do_chore(&self, chore: Chore, output: &mut dyn Write) -> io::Result<()>;
}

pub(crate) struct Sessions {
    link: Link,
    children: Arc<Children>,
    surroundings: Arc<dyn Surroundings>,
    terminals: Arc<Terminals>,
    open: Mutex<HashMap<StreamId, Arc<Session>>>,
}

impl Sessions {
    pub(crate) fn new(link: Link, children: Arc<Children>, surroundings: Arc<dyn Surroundings>) -> Self {
        Self { link, children, surroundings, terminals: Arc::default(), open: Mutex::default() }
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
        if !matches!(task, Task::Chore(_)) {
            self.surroundings.prepare()?;
        }
        match task {
            Task::Chore(chore) => {
                let mut output = Vec::new();
                self.surroundings.do_chore(chore, &mut output)?;
                output
                    .chunks(belay_wire::CHUNK)
                    .for_each(|piece| session.send(Output::Stdout(piece.to_vec().into())));
                Ok(())
            }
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
