//! The OTLP receiver for programs in a machine. It is part of the supervisor, and has no port on the host.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use belay_history::sandbox::Sandbox;
use belay_history::telemetry::start_receiver;
use belay_net::target::{Destination, Host};
use belay_tracing::Receiver;
use belay_wire::tcp::Connection;

use super::gateway::socket_pair;

/// The standard OTLP ports. Each accepts both HTTP and gRPC.
const PORTS: [u16; 2] = [4317, 4318];

/// The OTLP receiver, which is started by the first connection to it.
#[derive(Default)]
pub(super) struct GuestOtlpReceiver(OnceLock<Option<Receiver>>);

impl GuestOtlpReceiver {
    pub(super) fn is_at(Destination { host, port }: &Destination) -> bool {
        matches!(host, Host::Name(name) if name == belay_wire::OWN_HOST) && PORTS.contains(port)
    }

    /// Passes `connection` to the receiver. If that fails, the connection is dropped, and the guest sees it as refused.
    pub(super) fn serve(&self, sandbox: &Sandbox, connection: Connection) {
        let receiver = self
            .0
            .get_or_init(|| start_receiver(sandbox, drop).inspect_err(|error| eprintln!("{error}")).ok());
        let (Some(receiver), Ok((ours, theirs))) = (receiver, socket_pair()) else { return };
        receiver.serve(OwnedFd::from(theirs).into());
        connection.confirm();
        let Ok(()) = connection.carry(ours, Ok::<_, Infallible>);
    }
}
