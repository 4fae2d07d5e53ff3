//! The seam between a machine and what runs it. Guest, disk, channel and store are the same under any driver.

use std::fs::File;
use std::os::unix::net::UnixStream;

use belay_base::error::{Error, ErrorKind, Result};
use belay_store::{Hash, Store};
use serde::{Deserialize, Serialize};

use super::layer::Layer;

/// What runs a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DriverKind {
    /// belay's own monitor.
    Kvm,
    /// QEMU, on KVM where that works.
    Qemu,
}

/// Memory that one of these has saved loads under no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Accelerator {
    /// belay's monitor, on KVM.
    Own,
    /// QEMU, on KVM.
    Kvm,
    Emulation,
}

impl DriverKind {
    pub(super) fn name(self) -> &'static str {
        if self == Self::Kvm { "kvm" } else { "qemu" }
    }
}

impl Accelerator {
    /// For a new machine. Without a wish for a driver, the best that works here.
    pub(super) fn choose(driver: Option<DriverKind>) -> Result<Self> {
        match (driver, belay_vmm::probe()) {
            (Some(DriverKind::Qemu), Ok(())) => Ok(Self::Kvm),
            (_, Ok(())) => Ok(Self::Own),
            (Some(DriverKind::Kvm), Err(why)) => {
                Err(Error::machine(format!("the kvm driver does not work here: {why}"))
                    .with_hint("use `--driver qemu`"))
            }
            (_, Err(_)) => Ok(Self::Emulation),
        }
    }

    /// For booting a disk that this one ran, on whatever host it is now.
    pub(super) fn successor(self) -> Self {
        Self::choose(Some(self.driver())).unwrap_or(Self::Emulation)
    }

    pub(super) fn driver(self) -> DriverKind {
        if self == Self::Own { DriverKind::Kvm } else { DriverKind::Qemu }
    }

    /// Whether this host has it.
    pub(super) fn check(self) -> Result<()> {
        let probed = if self == Self::Emulation { Ok(()) } else { belay_vmm::probe() };
        probed.map_err(|why| Error::new(ErrorKind::Incompatible, why.to_string()))
    }
}

pub(super) struct BootFiles {
    /// An uncompressed ELF.
    pub(super) kernel: File,
    pub(super) initramfs: File,
    pub(super) command_line: String,
}

pub(super) trait Driver {
    /// Starts a halted machine with empty memory. Returns the host's end of the channel.
    fn boot(&mut self, files: &BootFiles, accelerator: Accelerator) -> Result<UnixStream>;
    /// Starts a halted machine from its memory and `devices`, paused. Returns the host's end of the channel.
    fn load(&mut self, devices: &[u8], accelerator: Accelerator) -> Result<UnixStream>;
    fn pause(&mut self) -> Result<()>;
    fn resume(&mut self) -> Result<()>;
    /// Copies a paused machine's pages that differ from the baseline, and returns its device state.
    fn capture(&mut self, changed: &Layer) -> Result<Vec<u8>>;
    /// The last capture is saved, and is the baseline from here on.
    fn accept_capture(&mut self);
    /// The baseline becomes all zeros, and the memory stays as it is.
    fn forget_baseline(&mut self) -> Result<()>;
    /// Stops the machine and keeps its memory.
    fn halt(&mut self);
    /// Changes pages of a halted machine's memory, and of the baseline. They are sorted by index.
    fn overwrite(&mut self, store: &Store, pages: &[(u64, Hash)]) -> Result<()>;
    /// Empties a halted machine's memory, and the baseline.
    fn clear_memory(&mut self) -> Result<()>;
    /// The program that runs the machine, with its version.
    fn monitor(&self) -> String;
    /// The end of what the machine and its monitor have printed.
    fn console(&self) -> String;
}
