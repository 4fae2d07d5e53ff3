//! Opens the allowed connections that a running sandbox asks for, and forwards connections to its published ports.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use belay_base::error::{Result, reason};
use belay_base::ids::CheckpointNumber;
use belay_base::names::random;
use belay_history::run_trace::trace_inside;
use belay_history::sandbox::Sandbox;
use belay_net::inspect::{Claim, Forwarding, Inspector};
use belay_net::policy::{Policy, Refusal};
use belay_net::proxy;
use belay_net::publish::Publish;
use belay_net::secrets::relay::relay;
use belay_net::target::{Destination, HTTP_PORT, HTTPS_PORT, Host};
use belay_tracing::mark_failed;
use belay_wire::tcp::{Connection, ConnectionId, Connections, Segment};
use belay_wire::{ToGuest, tcp};
use parking_lot::Mutex;
use rustix::net::sockopt::{set_socket_keepalive, set_tcp_keepidle};
use rustix::net::{Shutdown, shutdown};
use tracing::field::Empty;

use super::keyring::{ForHost, Keyring};
use super::otlp::GuestOtlpReceiver;
use super::ssh_agent;
use crate::supervised::channel::Channel;

/// The most open connections. Each takes two threads, and a flow control window of memory in each direction.
const MAX_CONNECTIONS: usize = 512;
/// The most refusals that are recorded between two checkpoints. Further connections are refused without a record, so
/// that a guest cannot fill the catalog.
const MAX_REFUSALS: u64 = 1000;
const KEEPALIVE: Duration = Duration::from_secs(60);

pub struct Gateway {
    pub(super) sandbox: Sandbox,
    pub(super) channel: Arc<Channel>,
    pub(crate) keyring: Keyring,
    connections: Arc<Connections>,
    /// The destination of each outgoing connection, so that a new rule can end the connection.
    outgoing: Mutex<HashMap<ConnectionId, (Destination, Option<IpAddr>)>>,
    /// The number of the most recently started checkpoint.
    checkpoint: AtomicU64,
    /// The number of connections refused since the last checkpoint was started.
    refusals: AtomicU64,
    inlet: GuestOtlpReceiver,
    /// The ports that are published now.
    listeners: Mutex<Vec<(Publish, Arc<TcpListener>)>>,
}

enum Failure {
    Refused(Refusal),
    Unreachable(io::Error),
}

struct Dialled {
    socket: TcpStream,
    /// The server's address, or `None` if the connection goes through a proxy.
    address: Option<IpAddr>,
    forwarding: Option<Forwarding>,
}

impl Gateway {
    pub fn new(sandbox: &Sandbox, channel: &Arc<Channel>) -> Arc<Self> {
        let sender = Arc::clone(channel);
        Arc::new(Self {
            sandbox: sandbox.clone(),
            channel: Arc::clone(channel),
            connections: Connections::new(move |connection, segment| {
                sender.send(&ToGuest::Tcp { connection, segment })
            }),
            keyring: Keyring::new(sandbox),
            outgoing: Mutex::default(),
            checkpoint: AtomicU64::new(0),
            refusals: AtomicU64::new(0),
            inlet: GuestOtlpReceiver::default(),
            listeners: Mutex::default(),
        })
    }

    /// Publishes `ports`, and returns a warning for each one that could not be opened.
    pub fn publish_all(self: &Arc<Self>, ports: &[Publish]) -> Vec<String> {
        let failures = ports.iter().filter_map(|&port| self.publish(port).err());
        failures
            .map(|error| format!("{error}; stop and start the {} to try again", self.sandbox.kind()))
            .collect()
    }

    /// Opens and closes ports, so that they are those of the sandbox's settings.
    pub fn follow_published(self: &Arc<Self>) {
        let Ok(wanted) = self.sandbox.current().and_then(|now| Ok(now.access()?.published.clone())) else {
            return;
        };
        let mut listeners = self.listeners.lock();
        // This frees the port, and ends the thread that accepts on it.
        listeners
            .extract_if(.., |(own, _)| !wanted.contains(own))
            .for_each(|(_, listener)| _ = shutdown(listener, Shutdown::Both));
        let missing =
            Vec::from_iter(wanted.into_iter().filter(|port| listeners.iter().all(|(own, _)| own != port)));
        drop(listeners);
        self.publish_all(&missing).iter().for_each(|warning| eprintln!("{warning}"));
    }

    /// Forwards a host port to the sandbox. The listener is on the host, so a rewind does not affect it.
    fn publish(self: &Arc<Self>, published: Publish) -> Result<()> {
        let (listener, gateway) = (Arc::new(published.listen()?), Arc::clone(self));
        self.listeners.lock().push((published, Arc::clone(&listener)));
        std::thread::spawn(move || {
            let is_open = |accepted: &io::Result<_>| {
                !accepted.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput)
            };
            for socket in listener.incoming().take_while(is_open).flatten() {
                let gateway = Arc::clone(&gateway);
                // If no thread can be started, the socket is closed, and so the client sees the failure.
                let _ = std::thread::Builder::new().spawn(move || gateway.pass_in(socket, published.port));
            }
        });
        Ok(())
    }

    pub fn connect(self: &Arc<Self>, id: ConnectionId, host: &str, port: u16) {
        let (Some(host), Some(connection)) = (Host::parse(host), self.connections.add(id, MAX_CONNECTIONS))
        else {
            return self.channel.send(&ToGuest::Tcp { connection: id, segment: Segment::Reset });
        };
        let gateway = Arc::clone(self);
        // If no thread can be started, the connection is dropped, and the guest sees it as refused.
        let _ = std::thread::Builder::new().spawn(move || {
            gateway.pass_out(id, connection, &Destination { host, port });
            gateway.outgoing.lock().remove(&id);
        });
    }

    pub fn receive(&self, id: ConnectionId, segment: Segment) {
        self.connections.receive(id, segment);
    }

    pub fn reset(&self) {
        self.connections.cut_all();
    }

    /// Notes that checkpoint `number` has started, so that later traffic is recorded as coming after it.
    pub fn saving(&self, CheckpointNumber(number): CheckpointNumber) {
        self.checkpoint.store(number, Ordering::Relaxed);
        self.refusals.store(0, Ordering::Relaxed);
    }

    /// Ends the connections that the current rules forbid.
    pub fn enforce(&self) {
        let policy = self.policy();
        for (&id, (destination, address)) in &*self.outgoing.lock() {
            if !may_go_on(&policy, destination, *address) {
                self.connections.cut(id);
            }
        }
    }

    /// Reads the rules from the catalog each time, so that a change applies at once. On an error, nothing is allowed.
    fn policy(&self) -> Policy {
        self.sandbox.current().and_then(|now| Ok(now.access()?.policy_in_force().clone())).unwrap_or_default()
    }

    fn pass_in(&self, socket: TcpStream, port: u16) {
        let id = ConnectionId(u64::from_le_bytes(random()));
        let connection =
            self.channel.await_guest().then(|| self.connections.add(id, MAX_CONNECTIONS)).flatten();
        let Some(connection) = connection else { return tcp::abort(&socket) };
        self.channel.send(&ToGuest::Accept { connection: id, port });
        if connection.is_confirmed() {
            let Ok(()) = connection.carry(socket, Ok::<_, Infallible>);
        } else {
            tcp::abort(&socket);
        }
    }

    fn pass_out(self: &Arc<Self>, id: ConnectionId, connection: Connection, destination: &Destination) {
        if GuestOtlpReceiver::is_at(destination) {
            return self.inlet.serve(&self.sandbox, connection);
        } else if ssh_agent::is_at(destination) {
            return ssh_agent::serve(self, connection);
        }
        if self.refusals.load(Ordering::Relaxed) >= MAX_REFUSALS && self.policy().check(destination).is_err()
        {
            let notice = format!(
                "over {MAX_REFUSALS} connections were refused; until the next checkpoint no more are recorded"
            );
            return self.channel.announce(&notice);
        }
        let (span, mut recorded) =
            (self.span(destination), CheckpointNumber(self.checkpoint.load(Ordering::Relaxed)));
        let Dialled { socket, address, forwarding } = match self.dial(destination) {
            Ok(dialled) => dialled,
            Err(Failure::Refused(refusal)) => return self.refuse(&span, destination, &refusal),
            Err(Failure::Unreachable(error)) => {
                mark_failed(&span, reason(&error));
                return self.channel.announce(&format!("cannot reach {destination}: {}", reason(&error)));
            }
        };
        span.record("network.peer.address", address.map(|address| address.to_string()));
        drop(span);
        self.outgoing.lock().insert(id, (destination.clone(), address));
        // The rules may have changed while the connection was being made.
        if !may_go_on(&self.policy(), destination, address) {
            return;
        }
        // A program's TCP keepalives do not leave the guest, so the host sends its own. If that cannot be set up, the
        // connection still works, but may not notice a dead server.
        let _ = set_socket_keepalive(&socket, true).and_then(|()| set_tcp_keepidle(&socket, KEEPALIVE));
        let socket = match self.keyring.has_secret_for(destination) {
            true => self.through_relay(socket, destination),
            false => Ok(socket),
        };
        let Ok(socket) = socket else { return };
        connection.confirm();
        let mut inspector = Inspector::new(forwarding, |claim| self.check_claim(destination, address, claim));
        // Report the refusal to the user before the program sees it, because the program may then exit.
        let refuse = |refusal| self.refuse(&self.span(destination), destination, &refusal);
        let _ = connection.carry(socket, |data| {
            let data = inspector.pass(data).map_err(refuse)?;
            // Record the contact again after each checkpoint. A connection that stays open can send data that a rewind
            // to that checkpoint cannot undo.
            let now = CheckpointNumber(self.checkpoint.load(Ordering::Relaxed));
            if std::mem::replace(&mut recorded, now) != now {
                self.record(destination, None, false).map_err(|error| eprintln!("{error}"))?;
            }
            Ok::<_, ()>(data)
        });
    }

    /// Returns a socket that leads to `server` through the relay, which adds the secrets.
    fn through_relay(
        self: &Arc<Self>,
        server: TcpStream,
        destination: &Destination,
    ) -> io::Result<TcpStream> {
        let ((near, far), keyring) = (socket_pair()?, ForHost(Arc::clone(self), destination.clone()));
        // The program sees a failure as the end of its connection.
        std::thread::Builder::new().spawn(move || relay(far, server, keyring.1.clone(), keyring))?;
        Ok(near)
    }

    fn dial(&self, destination: &Destination) -> Result<Dialled, Failure> {
        let (policy, host, port) = (self.policy(), destination.host.to_string(), destination.port);
        policy.check(destination).map_err(Failure::Refused)?;
        let resolved = (&*host, port).to_socket_addrs().map(Vec::from_iter);
        let verdicts = resolved.iter().flatten().map(|to| policy.check_resolved(to.ip(), port).map(|()| *to));
        let (allowed, refused): (Vec<_>, Vec<_>) = verdicts.partition(Result::is_ok);
        let proxy = self.sandbox.engine.host.proxies.route(&host, port, port == HTTP_PORT);
        // A proxy picks any of the addresses itself, so with a proxy every address must be allowed.
        if let Some(Err(refusal)) =
            refused.into_iter().next().filter(|_| allowed.is_empty() || matches!(proxy, Ok(Some(_))))
        {
            return Err(Failure::Refused(refusal));
        }
        // Make no connection that could not be recorded.
        self.record(destination, None, true).map_err(|error| Failure::Unreachable(error.into()))?;

        let allowed: Vec<SocketAddr> = allowed.into_iter().flatten().collect();
        let directly = || {
            let socket = resolved.and_then(|_| proxy::connect(allowed))?;
            Ok(Dialled { address: Some(socket.peer_addr()?.ip()), socket, forwarding: None })
        };
        match proxy {
            Ok(None) => directly(),
            Ok(Some(proxy)) if port == HTTP_PORT => proxy.connect().map(|socket| {
                let authority = destination.to_string().trim_end_matches(":80").to_owned();
                Dialled {
                    socket,
                    address: None,
                    forwarding: Some(Forwarding { authority, headers: proxy.headers }),
                }
            }),
            Ok(Some(proxy)) => match proxy.tunnel(destination) {
                Ok(socket) => Ok(Dialled { socket, address: None, forwarding: None }),
                // Proxies often carry only web traffic, and the host's own programs then connect directly.
                Err(error) if port != HTTPS_PORT => directly().map_err(|_| error),
                Err(error) => Err(error),
            },
            Err(error) => Err(error),
        }
        .map_err(Failure::Unreachable)
    }

    fn check_claim(
        &self,
        destination: &Destination,
        address: Option<IpAddr>,
        claim: Claim,
    ) -> Result<(), Refusal> {
        let port = destination.port;
        match (claim, &destination.host) {
            (Claim::Host(host), own) if host == *own => Ok(()),
            (Claim::Host(host), _) => self.policy().check_named(destination, &Destination { host, port }),
            (Claim::Hidden, Host::Address(_)) => Ok(()),
            (Claim::Hidden, Host::Name(_)) => {
                let could_go_by_address = |address| {
                    self.policy().check(&Destination { host: Host::Address(address), port }).is_ok()
                };
                if address.is_some_and(could_go_by_address) { Ok(()) } else { Err(Refusal::Unreadable) }
            }
        }
    }

    fn span(&self, destination: &Destination) -> tracing::Span {
        let span = tracing::info_span!(
            "connect",
            otel.name = format!("connect {destination}"),
            otel.kind = "client",
            belay.sandbox = %self.sandbox.name,
            belay.refusal = Empty,
            server.address = %destination.host,
            server.port = i64::from(destination.port),
            network.transport = "tcp",
            network.peer.address = Empty,
        );
        self.adopt(&span);
        span
    }

    /// Makes `span` a child of the running command that was started last, or of the agent's run if the agent is between commands.
    pub(super) fn adopt(&self, span: &tracing::Span) {
        let inner = trace_inside(&self.sandbox).ok().flatten();
        inner.or_else(|| self.channel.newest_trace()).into_iter().for_each(|trace| trace.adopt(span));
        span.in_scope(|| ());
    }

    fn record(&self, destination: &Destination, refusal: Option<&Refusal>, is_new: bool) -> Result<()> {
        self.sandbox.write(|rows| {
            rows.record_contact(
                destination,
                refusal,
                CheckpointNumber(self.checkpoint.load(Ordering::Relaxed)),
                is_new,
            )
        })
    }

    fn refuse(&self, span: &tracing::Span, destination: &Destination, refusal: &Refusal) {
        self.refusals.fetch_add(1, Ordering::Relaxed);
        span.record("belay.refusal", refusal.to_string());
        mark_failed(span, format_args!("refused: {refusal}"));
        if let Err(error) = self.record(destination, Some(refusal), true) {
            eprintln!("{error}");
        }
        let remedy = refusal.remedy(destination).map(|target| {
            let target = belay_base::quoting::quote(target.to_string().as_bytes());
            format!("; allow it with `belay sandbox allow {} {target}`", self.sandbox.name)
        });
        let why = if *refusal == Refusal::NotAllowed { String::new() } else { format!(": {refusal}") };
        self.channel
            .announce(&format!("refused a connection to {destination}{why}{}", remedy.unwrap_or_default()));
    }
}

/// Two connected Unix sockets. One can pose as a `TcpStream`, because a connection only reads, writes and shuts it down.
pub(super) fn socket_pair() -> io::Result<(TcpStream, UnixStream)> {
    UnixStream::pair().map(|(near, far)| (OwnedFd::from(near).into(), far))
}

fn may_go_on(policy: &Policy, destination: &Destination, address: Option<IpAddr>) -> bool {
    policy.check(destination).is_ok()
        && address.is_none_or(|address| policy.check_resolved(address, destination.port).is_ok())
}
