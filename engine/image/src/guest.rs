//! The guest agent, which runs inside containers and machines.

use belay_base::error::Result;

/// Its static executable.
#[cfg(sys = "linux")]
pub const GUEST: &[u8] = include_bytes!(env!("BELAY_GUEST"));

/// Like `GUEST`, for code that is built on every system.
pub fn guest_program() -> Result<&'static [u8]> {
    cfg_select! {
        sys = "linux" => { Ok(GUEST) }
        _ => { Err(belay_base::sys::abilities::Ability::Containers.refusal()) }
    }
}
