//! The steps of creating a sandbox that all kinds share.

use belay_base::error::Result;
use belay_history::removal::unregister;
use belay_history::sandbox::Sandbox;
use belay_net::publish::Publish;

/// Starts a sandbox that has just been registered, if it has a supervisor. If it does not start, it is removed again.
pub fn start_new(sandbox: &Sandbox) -> Result<()> {
    let locked = sandbox.lock()?;
    locked
        .with_supervisor(|supervisor| supervisor.start())
        .or_else(|error| unregister(locked).and(Err(error)))
}

pub(crate) fn check_ports_are_free(ports: &[Publish]) -> Result<()> {
    let listeners = ports.iter().map(|port| port.listen()).collect::<Result<Vec<_>>>();
    listeners.map(drop).map_err(|error| error.with_hint("choose another HOSTPORT"))
}
