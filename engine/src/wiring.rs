//! Opens a store with all the kinds of sandbox plugged in.

use belay_backends::kinds::load_backend;
use belay_backends::machine::artifacts::mark_images;
use belay_base::error::Result;
use belay_history::host::Host;
use belay_history::sandbox::{AgentRules, Engine, Wiring};

/// Opens the store, and creates it if it does not exist.
pub fn open(host: Host, agents: AgentRules) -> Result<Engine> {
    Engine::open(host, wiring(agents))
}

pub(crate) fn wiring(agents: AgentRules) -> Wiring {
    Wiring { load_backend, mark_images, agents }
}
