//! belay's own virtual machine monitor, on KVM. It knows nothing of the store.
//!
//! A [`Monitor`] is a [`Memory`] with processors, a serial port and two [`virtio`] devices: a [`Disk`], and the console
//! port that carries the channel. A monitor can pause, report which pages were written, and load an earlier state in
//! place. The threads that handle guest-controlled data run under [`seccomp`].

mod acpi;
mod boot;
mod bus;
mod counter;
mod cpuid;
mod gate;
mod interrupt;
mod layout;
mod memory;
mod monitor;
mod probe;
mod processor;
mod registers;
mod seccomp;
mod serial;
mod virtio;

pub use boot::Boot;
pub use cpuid::processor_features;
pub use memory::{Memory, PAGE};
pub use monitor::{Monitor, Saved};
pub use probe::{Unusable, probe};
pub use virtio::{BLOCK, Disk};

type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot {action}: {reason}")]
    Failed { action: &'static str, reason: String },
    /// A saved state cannot be loaded on this host.
    #[error("{0}")]
    Incompatible(String),
}

trait Context<T> {
    /// Turns an error into "cannot ACTION: REASON".
    fn doing(self, action: &'static str) -> Result<T>;
}

impl<T, E: std::fmt::Display> Context<T> for Result<T, E> {
    fn doing(self, action: &'static str) -> Result<T> {
        self.map_err(|error| Error::Failed { action, reason: error.to_string() })
    }
}
