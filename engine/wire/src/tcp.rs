//! TCP connections over the channel. Each end holds a real socket, and both ends run this code.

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

/// Drawn at random by the end that opens it, so that ids from before a rewind are not met again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ConnectionId(pub u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Segment {
    /// The end that was asked to connect has done so.
    Opened,
    Data(ByteBuf),
    /// No more data in this direction.
    End,
    Credit(u32),
    Reset,
}

/// One end's open connections.
pub struct Connections {
    send: Box<dyn Fn(ConnectionId, Segment) + Send + Sync>,
    open: Mutex<HashMap<ConnectionId, Arc<Shared>>>,
}

struct Shared {
    events: Sender<Event>,
    window: Window,
    /// The weight of what has arrived and is not yet written.
    queued: AtomicUsize,
    socket: OnceLock<TcpStream>,
    is_cut: AtomicBool,
}

enum Event {
    Arrived(Segment),
    ReadEnded { cleanly: bool },
}

/// Resets the other end when dropped, unless both directions ended in order.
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

    /// `None` if the id is in use, or if `limit` connections are.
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

    /// Never blocks.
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
                // The connection may be ending just now.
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

/// Sends a reset, and wakes the threads that wait on the socket. Each call fails only on one that is dead already.
pub fn abort(socket: &TcpStream) {
    let _ = rustix::net::sockopt::set_socket_linger(socket, Some(Duration::ZERO));
    let _ = rustix::net::connect_unspec(socket);
    let _ = socket.shutdown(Shutdown::Both);
}

impl Connection {
    pub fn confirm(&self) {
        self.send(Segment::Opened);
    }

    /// Waits for the other end to connect. False if it could not, or may not.
    pub fn is_confirmed(&self) -> bool {
        matches!(self.events.recv(), Ok(Event::Arrived(Segment::Opened)))
    }

    /// Passes data both ways until both have ended. What arrives goes through `filter`, whose error ends it all.
    pub fn carry<E>(
        mut self,
        socket: TcpStream,
        mut filter: impl FnMut(Vec<u8>) -> Result<Vec<u8>, E>,
    ) -> Result<(), E> {
        // The data is in whole writes already, and only speed depends on this.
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

    /// Writes what arrives. True if both directions ended in order.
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
                    // An answer that came before the failure is still passed on.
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

/// Sends what `socket` yields. True if it ended in order.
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

    /// Two sockets that reach each other through two tables, and the first of those.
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
