//! Forwards programs' requests to the host. This module never resends a request: after a restore, each pending request
//! is completed with the reason for the restore.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use belay_wire::inside::{Answer, MAX_REQUESTS, Request, RequestId, RestoreCause, Restored};
use belay_wire::{ToHost, frame};
use rustix::process::Signal;

use crate::agents::Agents;
use crate::link::Link;
use crate::sessions::Surroundings;
use crate::{lock, report};

/// What a client receives: the host's answer, or the news that the machine was restored first.
pub(crate) type Completion = Result<Answer, Restored>;

pub(crate) struct Requests {
    link: Link,
    pending: Mutex<HashMap<RequestId, Sender<Completion>>>,
    has_room: Condvar,
    agents: Arc<Agents>,
    proc: File,
    surroundings: Arc<dyn Surroundings>,
}

/// The address that clients connect to. It is an abstract socket with no path, so no command can delete it.
pub(crate) fn address() -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name("belay")
}

impl Requests {
    pub(crate) fn start(
        link: Link,
        proc: File,
        agents: Arc<Agents>,
        surroundings: Arc<dyn Surroundings>,
    ) -> io::Result<Arc<Self>> {
        let listener = UnixListener::bind_addr(&address()?)?;
        let requests = Arc::new(Self {
            link,
            pending: Mutex::default(),
            has_room: Condvar::new(),
            agents,
            proc,
            surroundings,
        });
        let own = Arc::clone(&requests);
        std::thread::spawn(move || {
            for (id, client) in (0..).map(RequestId).zip(listener.incoming().flatten()) {
                let requests = Arc::clone(&own);
                let spawned = std::thread::Builder::new().spawn(move || requests.serve(id, &client));
                report("serve a request", spawned.map(drop));
            }
        });
        Ok(requests)
    }

    fn serve(&self, id: RequestId, client: &UnixStream) -> Option<()> {
        let request: Request = frame::Reader::new(client).read().ok()??;
        let command = request.arguments.first().cloned().unwrap_or_default();
        let caller = rustix::net::sockopt::socket_peercred(client).ok()?.pid;
        if command == "hook" || command == "mcp" {
            self.agents.note(&self.proc, caller);
        }
        let (sender, completion) = channel();
        let waited = self.has_room.wait_while(lock(&self.pending), |pending| pending.len() >= MAX_REQUESTS);
        let mut pending = waited.unwrap_or_else(PoisonError::into_inner);
        pending.insert(id, sender);
        self.link.send(&ToHost::Request { id, request });
        drop(pending);
        let completion = completion.recv().ok()?;
        report("finish a request", self.surroundings.after_request(&command, caller));
        frame::write(client, &completion).ok()
    }

    pub(crate) fn answer(&self, id: RequestId, answer: Answer) {
        lock(&self.pending).remove(&id).and_then(|client| client.send(Ok(answer)).ok());
        self.has_room.notify_one();
    }

    /// Completes every pending request with `restored`, then calls `rejoin`. The host receives only what is sent after
    /// `rejoin`, so the lock keeps a new request from being sent between the two.
    pub(crate) fn complete_all(&self, restored: &Restored, rejoin: impl FnOnce()) {
        match restored.cause {
            RestoreCause::Check => self.agents.signal(&self.proc, Signal::STOP),
            RestoreCause::Rejection => self.agents.signal(&self.proc, Signal::KILL),
            _ => {}
        }
        let mut pending = lock(&self.pending);
        pending.drain().for_each(|(_, client)| drop(client.send(Err(restored.clone()))));
        rejoin();
        self.has_room.notify_all();
    }
}
