//! Throwaway sandboxes whose owner has died.

use belay_base::error::{ErrorKind, Result};
use belay_base::sys::processes;
use belay_history::removal::remove_sandbox;
use belay_history::sandbox::{Engine, Sandbox};

pub(crate) fn is_abandoned(sandbox: &Sandbox) -> bool {
    let settings = sandbox.backend.access().and_then(|access| access.throwaway.as_ref());
    settings.is_some_and(|settings| !processes::exists(settings.owner))
}

pub fn remove_abandoned(engine: &Engine) -> Result<()> {
    for machine in engine.sandboxes()?.into_iter().filter(is_abandoned) {
        match remove_sandbox(&machine) {
            Err(error) if error.kind() == ErrorKind::UnknownSandbox => {}
            removed => removed?,
        }
    }
    Ok(())
}
