//! The sandbox's end of the user's SSH agent.

use std::convert::Infallible;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use belay_net::secrets::ssh;
use belay_net::secrets::ssh::{Signature, forward};
use belay_net::target::{Destination, Host};
use belay_wire::tcp::Connection;
use belay_wire::{OWN_HOST, SSH_AGENT_PORT};

use super::gateway::{Gateway, socket_pair};

pub(super) fn is_at(Destination { host, port }: &Destination) -> bool {
    matches!(host, Host::Name(name) if name == OWN_HOST) && *port == SSH_AGENT_PORT
}

/// If the agent cannot be had, the connection is dropped, and the user is told why.
pub(super) fn serve(gateway: &Arc<Gateway>, connection: Connection) {
    let name = &gateway.sandbox.name;
    let agent = gateway.keyring.ssh_agent(&gateway.sandbox).and_then(|path| {
        UnixStream::connect(path).map_err(|error| {
            format!(
                "the SSH agent does not answer ({error}); run a command in {name} from a shell that has one"
            )
        })
    });
    let (Ok(agent), Ok((near, far))) =
        (agent.inspect_err(|why| gateway.channel.announce(why)), socket_pair())
    else {
        return;
    };
    let gateway = Arc::clone(gateway);
    let signing = move |Signature { key, purpose }| gateway.record_use(ssh::VARIABLE, &key, None, &purpose);
    if std::thread::Builder::new().spawn(move || forward(far, agent, signing)).is_ok() {
        connection.confirm();
        let Ok(()) = connection.carry(near, Ok::<_, Infallible>);
    }
}
