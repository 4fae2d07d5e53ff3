//! Tracks outgoing TCP connections. Each is assigned a port at the made-up address [`PEER`], as in NAT.

use std::collections::HashMap;
use std::net::{SocketAddr, SocketAddrV4, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};

use super::packets::Tcp;
use super::{LISTENER, PEER};

#[derive(Default)]
pub(super) struct Flows {
    by_port: HashMap<u16, Flow>,
    ports: HashMap<(SocketAddrV4, SocketAddrV4), u16>,
    last_port: u16,
}

struct Flow {
    first: Tcp,
    stage: Stage,
    socket: Option<Sender<TcpStream>>,
}

#[derive(PartialEq)]
enum Stage {
    Asking,
    Open,
    /// The connection has ended. Its last packets may still be in flight, so the flow stays until its port is reused.
    Retired,
}

pub(super) enum Route {
    /// Send the packet back into the kernel, with this source and this destination.
    Turn(SocketAddrV4, SocketAddrV4),
    /// The packet opens a new connection, which is assigned this port. The receiver yields the socket that the listener
    /// accepts for the connection.
    New(u16, Receiver<TcpStream>),
    Drop,
}

impl Flows {
    pub(super) fn route(&mut self, packet: &Tcp) -> Route {
        if packet.from == LISTENER {
            let flow = self.by_port.get(&packet.to.port());
            return flow.map_or(Route::Drop, |flow| Route::Turn(flow.first.to, flow.first.from));
        }
        let port = self.ports.get(&(packet.from, packet.to));
        let known = port.and_then(|&port| Some((port, self.by_port.get(&port)?))).filter(|(_, flow)| {
            !packet.is_first || (flow.first.sequence == packet.sequence && flow.stage != Stage::Retired)
        });
        match known {
            Some((_, flow)) if flow.stage == Stage::Asking => Route::Drop,
            Some((port, _)) => Route::Turn(SocketAddrV4::new(PEER, port), LISTENER),
            None if packet.is_first => self.add(packet),
            None => Route::Drop,
        }
    }

    pub(super) fn open(&mut self, port: u16) {
        self.by_port.entry(port).and_modify(|flow| flow.stage = Stage::Open);
    }

    pub(super) fn retire(&mut self, port: u16) {
        self.by_port.entry(port).and_modify(|flow| (flow.stage, flow.socket) = (Stage::Retired, None));
    }

    pub(super) fn hand_over(&mut self, peer: SocketAddr, socket: TcpStream) {
        let flow = self.by_port.get_mut(&peer.port()).filter(|_| peer.ip() == PEER);
        // If no flow is waiting for the socket, dropping it closes it.
        let _ = flow.and_then(|flow| flow.socket.take()).map(|taker| taker.send(socket));
    }

    fn add(&mut self, first: &Tcp) -> Route {
        let is_free = |port: &u16| self.by_port.get(port).is_none_or(|flow| flow.stage == Stage::Retired);
        let later = (1..=u16::MAX).map(|step| self.last_port.wrapping_add(step));
        let Some(port) = later.filter(|&port| port != 0).find(is_free) else { return Route::Drop };
        let (sender, socket) = channel();
        self.last_port = port;
        let flow = Flow { first: *first, stage: Stage::Asking, socket: Some(sender) };
        if let Some(Flow { first: old, .. }) = self.by_port.insert(port, flow)
            && self.ports.get(&(old.from, old.to)) == Some(&port)
        {
            self.ports.remove(&(old.from, old.to));
        }
        self.ports.insert((first.from, first.to), port);
        Route::New(port, socket)
    }
}
