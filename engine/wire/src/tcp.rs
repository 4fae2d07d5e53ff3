//! TCP connections over the channel. The host and the guest each hold a real socket, and both run this code.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{CHUNK, WINDOW, Window, weight};

/// The end that opens a connection picks its id at random, so that ids from before a rewind are not reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ConnectionId(pub u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Segment {
    /// The end that was asked to connect has connected.
    Opened,
    Data(ByteBuf),
    /// No more data in this direction.
    End,
    Credit(u32),
    Reset,
}

/// The open connections at one end of the channel.
pub struct Connections {
    send: Box<dyn Fn(ConnectionId, Segment) + Send + Sync>,
    open: Mutex<HashMap<ConnectionId, Arc<Shared>>>,
}

struct Shared {
    events: Sender<Event>,
    window: Window,
    /// The total [`weight`] of the segments that have arrived and are not yet written to the socket.
    queued: AtomicUsize,
    socket: OnceLock<TcpStream>,
    is_cut: AtomicBool,
}

enum Event {
    Arrived(Segment),
    ReadEnded { cleanly: bool },
}

/// One open connection. Dropping it sends a reset to the other end, unless both directions were closed cleanly.
pub struct Connection {
    table: Arc<Connections>,
    id: ConnectionId,
    shared: Arc<Shared>,
    events: Receiver<Event>,
    is_settled: bool,
}

impl Connections {
    pub fn new(send: impl Fn(ConnectionId, Segment) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { send: Box::new(send), open: Mutex::default() })
    }

    /// Registers a connection. Returns `None` if `id` is in use, or if `limit` connections are already open.
    pub fn add(self: &Arc<Self>, id: ConnectionId, limit: usize) -> Option<Connection> {
        let (sender, events) = channel();
        let shared = Arc::new(Shared {
            events: sender,
            window: Window::default(),
            queued: AtomicUsize::new(0),
            socket: OnceLock::new(),
            is_cut: AtomicBool::new(false),
        });
        let mut open = self.lock();
        if open.len() >= limit || open.contains_key(&id) {
            return None;
        }
        open.insert(id, Arc::clone(&shared));
        Some(Connection { table: Arc::clone(self), id, shared, events, is_settled: false })
    }

    /// Passes a segment from the other end to its connection. Never blocks.
    pub fn receive(&self, id: ConnectionId, segment: Segment) {
        let shared = self.lock().get(&id).cloned();
        match (shared, segment) {
            (Some(shared), Segment::Credit(bytes)) => shared.window.grant(bytes),
            (Some(shared), segment) => {
                if shared.queued.fetch_add(cost(&segment), Ordering::Relaxed) > 2 * WINDOW {
                    return shared.cut();
                }
                if segment == Segment::Reset {
                    shared.window.close();
                }
                // Sending fails if the connection is just ending.
                let _ = shared.events.send(Event::Arrived(segment));
            }
            (None, Segment::Opened) => (self.send)(id, Segment::Reset),
            (None, _) => {}
        }
    }

    /// Resets a connection at once, even if it is blocked.
    pub fn cut(&self, id: ConnectionId) {
        self.lock().get(&id).into_iter().for_each(|shared| shared.cut());
    }

    pub fn cut_all(&self) {
        self.lock().values().for_each(|shared| shared.cut());
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<ConnectionId, Arc<Shared>>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn cost(segment: &Segment) -> usize {
    weight(if let Segment::Data(data) = segment { data } else { &[] })
}

impl Shared {
    fn cut(&self) {
        if !self.is_cut.swap(true, Ordering::SeqCst) {
            self.window.close();
            self.socket.get().into_iter().for_each(abort);
            let _ = self.events.send(Event::ReadEnded { cleanly: false });
        }
    }

    fn is_cut(&self) -> bool {
        self.is_cut.load(Ordering::SeqCst)
    }
}

/// Resets the socket's connection and wakes the threads that wait on the socket. Errors are ignored, because these
/// calls fail only on a socket that is already dead.
pub fn abort(socket: &TcpStream) {
    let _ = rustix::net::sockopt::set_socket_linger(socket, Some(Duration::ZERO));
    #[cfg(target_os = "linux")]
    let _ = rustix::net::connect_unspec(socket);
    let _ = socket.shutdown(Shutdown::Both);
}

impl Connection {
    pub fn confirm(&self) {
        self.send(Segment::Opened);
    }

    /// Waits for the other end to connect. Returns false if connecting failed or was not allowed.
    pub fn is_confirmed(&self) -> bool {
        matches!(self.events.recv(), Ok(Event::Arrived(Segment::Opened)))
    }

    /// Relays data between `socket` and the other end until both directions have ended. Data from the other end goes
    /// through `filter`, and an error from `filter` resets the connection.
    pub fn carry<E>(
        mut self,
        socket: TcpStream,
        mut filter: impl FnMut(Vec<u8>) -> Result<Vec<u8>, E>,
    ) -> Result<(), E> {
        // The sender has already batched the data into whole writes. A failure here affects only speed.
        let _ = socket.set_nodelay(true);
        let shared = Arc::clone(&self.shared);
        let socket = shared.socket.get_or_init(|| socket);
        let (table, id) = (&*self.table, self.id);
        let outcome = std::thread::scope(|scope| {
            let read = || {
                let cleanly = forward(socket, &shared, |segment| (table.send)(id, segment));
                let _ = shared.events.send(Event::ReadEnded { cleanly });
            };
            let is_reading =
                !shared.is_cut() && std::thread::Builder::new().spawn_scoped(scope, read).is_ok();
            let outcome = if is_reading { self.deliver(socket, &mut filter) } else { Ok(false) };
            if !matches!(outcome, Ok(true)) {
                shared.window.close();
                abort(socket);
            }
            outcome
        });
        self.is_settled = outcome?;
        Ok(())
    }

    /// Writes the data from the other end to `socket`. Returns true if both directions were closed cleanly.
    fn deliver<E>(
        &self,
        mut socket: &TcpStream,
        filter: &mut impl FnMut(Vec<u8>) -> Result<Vec<u8>, E>,
    ) -> Result<bool, E> {
        let (mut is_reading, mut is_writing, mut has_failed) = (true, true, false);
        while is_reading || is_writing {
            match self.events.recv() {
                Ok(Event::Arrived(Segment::Data(data))) if is_writing => {
                    let weight = weight(&data);
                    // After a failed write, keep reading: the socket may have sent a response before the failure.
                    has_failed = socket.write_all(&filter(data.into_vec())?).is_err();
                    is_writing = !has_failed;
                    self.shared.queued.fetch_sub(weight, Ordering::Relaxed);
                    self.send(Segment::Credit(weight as u32));
                }
                Ok(Event::Arrived(Segment::End)) => {
                    is_writing = false;
                    has_failed |= socket.shutdown(Shutdown::Write).is_err() && is_reading;
                }
                Ok(Event::ReadEnded { cleanly: true }) => is_reading = false,
                Ok(Event::Arrived(Segment::Reset) | Event::ReadEnded { cleanly: false }) | Err(_) => {
                    return Ok(false);
                }
                Ok(Event::Arrived(_)) => {}
            }
        }
        Ok(!has_failed)
    }

    fn send(&self, segment: Segment) {
        (self.table.send)(self.id, segment);
    }
}

/// Sends the data read from `socket` to the other end. Returns true if the socket reached its end cleanly.
fn forward(mut socket: &TcpStream, shared: &Shared, send: impl Fn(Segment)) -> bool {
    let mut buffer = vec![0; CHUNK];
    loop {
        match socket.read(&mut buffer) {
            Ok(0) if shared.window.is_open() => {
                send(Segment::End);
                return true;
            }
            Ok(length @ 1..) if shared.window.take(weight(&buffer[..length])) => {
                send(Segment::Data(buffer[..length].to_vec().into()));
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            _ => return false,
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.table.lock().remove(&self.id);
        if !self.is_settled {
            self.send(Segment::Reset);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::net::TcpListener;

    use super::*;

    const ID: ConnectionId = ConnectionId(7);

    /// Returns two sockets that reach each other through a pair of [`Connections`], and the first of that pair.
    fn joined() -> (TcpStream, TcpStream, Arc<Connections>) {
        let tables: Arc<[OnceLock<Arc<Connections>>; 2]> = Arc::default();
        let ends = [0, 1].map(|side| {
            let all = Arc::clone(&tables);
            let table = Connections::new(move |id, segment| all[1 - side].wait().receive(id, segment));
            tables[side].get_or_init(|| table).add(ID, 1).unwrap()
        });
        let [near, far] = ends.map(|connection| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let outer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let inner = listener.accept().unwrap().0;
            std::thread::spawn(move || connection.carry(inner, Ok::<_, Infallible>));
            outer
        });
        (near, far, Arc::clone(tables[0].wait()))
    }

    #[test]
    fn several_windows_pass_and_an_answer_follows_a_half_close() {
        let (mut near, mut far, _) = joined();
        let sent: Vec<u8> = (0..5 * WINDOW).map(|index| (index % 251) as u8).collect();
        let echo = std::thread::spawn(move || {
            let mut received = Vec::new();
            far.read_to_end(&mut received).unwrap();
            far.write_all(&received).unwrap();
        });
        near.write_all(&sent).unwrap();
        near.shutdown(Shutdown::Write).unwrap();
        let mut echoed = Vec::new();
        near.read_to_end(&mut echoed).unwrap();
        echo.join().unwrap();
        assert!(echoed == sent);
    }

    #[test]
    fn a_cut_is_a_reset_at_both_ends_and_never_a_clean_end() {
        let (mut near, mut far, table) = joined();
        near.write_all(b"x").unwrap();
        far.read_exact(&mut [0]).unwrap();
        table.cut_all();
        for mut socket in [near, far] {
            assert_eq!(socket.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
        }
    }
}
