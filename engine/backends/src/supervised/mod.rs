//! What machines and containers share: a guest agent inside, and a process on the host that keeps it running.
//!
//! Commands reach that process, the [`supervisor`], through [`control`]. It carries their [`streams`] over the
//! [`channel`] to the guest agent, and serves the guest's [`network`] and its requests from [`inside`].

pub mod abandoned;
pub mod channel;
pub mod control;
pub mod inside;
pub mod network;
pub mod programs;
pub mod protocol;
pub mod streams;
pub mod supervisor;
pub(crate) mod supply;
