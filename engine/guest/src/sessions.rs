//! The open streams. Each task that the host sends gets a [`Session`], and a thread of its own.

use std::collections::HashMap;
use std::io;
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex, OnceLock};

use belay_wire::terminal::Terminals;
use belay_wire::{Input, Output, StreamId, Task, Window};

use crate::children::Children;
use crate::link::Link;
use crate::mounts::Mounts;
use crate::session::{InputReader, Session};
use crate::{lock, program, unpack};

pub(crate) struct Sessions {
    link: Link,
    children: Arc<Children>,
    mounts: Arc<Mounts>,
    terminals: Arc<Terminals>,
    open: Mutex<HashMap<StreamId, Arc<Session>>>,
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
