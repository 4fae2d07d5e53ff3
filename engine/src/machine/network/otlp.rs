//! The OTLP receiver as programs in a machine reach it. It is part of the supervisor, and has no port on the host.

use std::convert::Infallible;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;

use belay_tracing::Receiver;
use belay_wire::tcp::Connection;

use super::target::{Destination, Host};
use crate::sandbox::Sandbox;

const NAME: &str = "belay.internal";
/// Either takes HTTP and gRPC.
const PORTS: [u16; 2] = [4317, 4318];
/// Points every OpenTelemetry SDK there.
pub(in crate::machine) const VARIABLE: (&str, &str) =
    ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://belay.internal:4318");

/// It starts with the first connection.
#[derive(Default)]
pub(super) struct Inlet(OnceLock<Option<Receiver>>);

impl Inlet {
    pub(super) fn is_at(Destination { host, port }: &Destination) -> bool {
        matches!(host, Host::Name(name) if name == NAME) && PORTS.contains(port)
    }

    /// A connection that cannot be served is dropped, which refuses it.
    pub(super) fn serve(&self, sandbox: &Sandbox, connection: Connection) {
        let receiver =
            self.0.get_or_init(|| sandbox.receiver(drop).inspect_err(|error| eprintln!("{error}")).ok());
        let (Some(receiver), Ok(ends)) = (receiver, UnixStream::pair()) else { return };
        // Both sides only read, write and shut down, which any stream socket does.
        let [theirs, ours] = <[_; 2]>::from(ends).map(|end| TcpStream::from(OwnedFd::from(end)));
        receiver.serve(theirs);
        connection.confirm();
        let Ok(()) = connection.carry(ours, Ok::<_, Infallible>);
    }
}
