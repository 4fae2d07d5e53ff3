//! A supervised sandbox's network, which blocks every connection that its rules do not allow.
//!
//! The guest asks for `name:port`. The [`gateway`] checks the rules, resolves the name and connects, through the host's
//! proxy if there is one. It reads the host names in the outgoing data, and records each contact.

pub(crate) mod gateway;
pub mod keyring;
mod otlp;
pub(crate) mod presets;
mod ssh_agent;
