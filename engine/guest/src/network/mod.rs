//! The sandbox's only network access. There is no network card: the default route leads to a tunnel device.
//!
//! [`names`] gives each host name a made-up address, without any real lookup. A connection's first packet is held while
//! the host is asked to connect to `name:port`. If the host connects, [`flows`] redirects the packets to a listener in
//! the guest agent, so the guest's kernel handles TCP at both ends.

mod device;
mod flows;
mod names;
mod packets;

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use belay_wire::tcp::{Connection, ConnectionId, Connections, Segment};
use belay_wire::{Marker, NAME_SERVER, OWN_HOST, SSH_AGENT_PORT, SSH_AGENT_SOCKET, ToHost};

use self::flows::{Flows, Route};
use self::names::Names;
use self::packets::{Packet, Tcp};
use crate::link::Link;
use crate::{lock, report};

/// Where the guest agent listens: the machine's own address, and a port that no program is expected to use.
pub(crate) const LISTENER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(198, 18, 0, 1), 1);
/// The source address that redirected connections have when they reach the listener.
const PEER: Ipv4Addr = NAME_SERVER;
const DNS_PORT: u16 = 53;
/// How long to wait for the TCP handshake. The program may have given up while the host was connecting.
const HANDSHAKE: Duration = Duration::from_secs(10);

pub(crate) struct Network {
    link: Link,
    /// `None` in a container that may not have a tunnel device.
    device: Option<File>,
    connections: Arc<Connections>,
    flows: Mutex<Flows>,
    next_id: AtomicU64,
}

impl Network {
    pub(crate) fn start(link: Link) -> io::Result<Arc<Self>> {
        Self::on(link, Some(device::create(*LISTENER.ip())?))
    }

    /// Without a tunnel device, only the loopback and the published ports work. Then the reason is returned too.
    pub(crate) fn start_if_possible(link: Link) -> io::Result<(Arc<Self>, Option<String>)> {
        let (device, problem) = match device::create(*LISTENER.ip()) {
            Ok(device) => (Some(device), None),
            Err(error) => device::raise_loopback().map(|()| (None, Some(error.to_string())))?,
        };
        Ok((Self::on(link, device)?, problem))
    }

    fn on(link: Link, device: Option<File>) -> io::Result<Arc<Self>> {
        let sender = link.clone();
        let network = Arc::new(Self {
            link,
            device,
            connections: Connections::new(move |connection, segment| {
                sender.send(&ToHost::Tcp { connection, segment })
            }),
            flows: Mutex::default(),
            next_id: AtomicU64::new(0),
        });

        if network.device.is_none() {
            return Ok(network);
        }
        let listener = TcpListener::bind(LISTENER)?;
        let (routing, accepting) = (Arc::clone(&network), Arc::clone(&network));
        std::thread::spawn(move || routing.route());
        std::thread::spawn(move || {
            for (socket, peer) in std::iter::repeat_with(|| listener.accept()).flatten() {
                lock(&accepting.flows).hand_over(peer, socket);
            }
        });
        Ok(network)
    }

    /// Resets every connection, since a restore has lost the host's ends. New ids start from the random `marker`.
    pub(crate) fn reset(&self, marker: Marker) {
        self.next_id.store(u128::from_le_bytes(marker.0) as u64, Ordering::Relaxed);
        self.connections.cut_all();
    }

    pub(crate) fn receive(&self, connection: ConnectionId, segment: Segment) {
        self.connections.receive(connection, segment);
    }

    /// Connects a connection from the host to the program that listens on `port`.
    pub(crate) fn accept(&self, id: ConnectionId, port: u16) {
        let Some(connection) = self.connections.add(id, usize::MAX) else { return };
        let own: [IpAddr; 3] =
            [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into(), (*LISTENER.ip()).into()];
        spawn(move || {
            if let Ok(socket) = TcpStream::connect(&own.map(|address| SocketAddr::new(address, port))[..]) {
                connection.confirm();
                carry(connection, socket);
            }
        });
    }

    /// Call this once the sandbox has its own `/run`. The socket is always there, and the host decides whether it leads
    /// anywhere.
    pub(crate) fn offer_ssh_agent(self: Arc<Self>) -> io::Result<()> {
        let listener = UnixListener::bind(SSH_AGENT_SOCKET)?;
        std::fs::set_permissions(SSH_AGENT_SOCKET, PermissionsExt::from_mode(0o666))?;
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let network = Arc::clone(&self);
                spawn(move || {
                    if let Some(connection) = network.ask_for(OWN_HOST.to_owned(), SSH_AGENT_PORT) {
                        // A Unix socket can pose as a `TcpStream` here, because it is only read, written and shut down.
                        carry(connection, OwnedFd::from(socket).into());
                    }
                });
            }
        });
        Ok(())
    }

    /// Asks the host to connect, and waits for its answer.
    fn ask_for(&self, host: String, port: u16) -> Option<Connection> {
        let id = ConnectionId(self.next_id.fetch_add(1, Ordering::Relaxed));
        let connection = self.connections.add(id, usize::MAX);
        self.link.send(&ToHost::Connect { connection: id, host, port });
        connection.filter(Connection::is_confirmed)
    }

    fn route(self: Arc<Self>) {
        let (mut buffer, mut names) = (vec![0; device::MTU], Names::default());
        while let Some(length) = self.device.as_ref().and_then(|mut device| device.read(&mut buffer).ok()) {
            let bytes = &mut buffer[..length];
            match Packet::read(bytes) {
                Some(Packet::Tcp(tcp)) => {
                    let route = lock(&self.flows).route(&tcp);
                    match route {
                        Route::Turn(from, to) => self.inject(packets::readdress(bytes, from, to)),
                        Route::New(port, socket) => {
                            let (network, first) = (Arc::clone(&self), bytes.to_vec());
                            let host = names.host_at(*tcp.to.ip());
                            spawn(move || network.connect(host, &tcp, first, port, &socket));
                        }
                        Route::Drop => {}
                    }
                }
                Some(Packet::Udp { from, to, payload }) if to.port() == DNS_PORT => {
                    if let Some(answer) = names.answer(payload) {
                        self.inject(&packets::datagram(to, from, &answer));
                    }
                }
                // Only TCP leaves the machine. Reject UDP and ping, so that a program that tries them fails at once.
                Some(Packet::Udp { .. } | Packet::Echo) => self.inject(&packets::prohibited(bytes)),
                None => {}
            }
        }
    }

    fn connect(&self, host: String, tcp: &Tcp, mut first: Vec<u8>, port: u16, socket: &Receiver<TcpStream>) {
        match self.ask_for(host, tcp.to.port()) {
            Some(connection) => {
                lock(&self.flows).open(port);
                self.inject(packets::readdress(&mut first, SocketAddrV4::new(PEER, port), LISTENER));
                if let Ok(socket) = socket.recv_timeout(HANDSHAKE) {
                    carry(connection, socket);
                }
            }
            None => self.inject(&packets::refusal(tcp)),
        }
        lock(&self.flows).retire(port);
    }

    fn inject(&self, packet: &[u8]) {
        // As on any network, a packet may be lost.
        let _ = self.device.as_ref().map(|mut device| device.write(packet));
    }
}

fn carry(connection: Connection, socket: TcpStream) {
    let Ok(()) = connection.carry(socket, Ok::<_, Infallible>);
}

fn spawn(work: impl FnOnce() + Send + 'static) {
    report("serve a connection", std::thread::Builder::new().spawn(work).map(drop));
}
