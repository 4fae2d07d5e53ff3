//! The steps of creating a sandbox that all kinds share.

use belay_base::error::Result;
use belay_history::removal::unregister;
use belay_history::sandbox::Sandbox;

/// Starts a sandbox that has just been registered, if it has a supervisor. If it does not start, it is removed again.
pub fn start_new(sandbox: &Sandbox) -> Result<()> {
    let locked = sandbox.lock()?;
    locked
        .with_supervisor(|supervisor| supervisor.start())
        .or_else(|error| unregister(locked).and(Err(error)))
}
