//! The interface between a machine and the driver that runs it. The guest, disk, channel and store are the same under
//! any driver.

#[cfg(machines)]
use std::os::unix::net::UnixStream;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::sys::abilities::Ability;
use belay_history::host::DriverKind;
#[cfg(machines)]
use belay_image::boot::BootFiles;
#[cfg(machines)]
use belay_store::{Hash, Store};
use serde::{Deserialize, Serialize};

#[cfg(machines)]
use super::layer::Layer;

/// A driver and its way of running the guest. Memory saved under one accelerator cannot be loaded under another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Accelerator {
    /// belay's monitor, on KVM.
    Own,
    /// QEMU, on KVM.
    Kvm,
    Emulation,
}

/// Whether KVM works. The error says why it does not.
pub(super) fn probe_kvm() -> Result<(), String> {
    cfg_select! {
        machines => { belay_vmm::probe().map_err(|why| why.to_string()) }
        _ => { Err(Ability::Machines.refusal().to_string()) }
    }
}

impl Accelerator {
    /// Chooses the accelerator for a new machine. If `driver` is `None`, picks the best that works on this host.
    pub fn choose(driver: Option<DriverKind>) -> Result<Self> {
        Ability::Machines.check()?;
        match (driver, probe_kvm()) {
            (Some(DriverKind::Qemu), Ok(())) => Ok(Self::Kvm),
            (_, Ok(())) => Ok(Self::Own),
            (Some(DriverKind::Kvm), Err(why)) => {
                Err(Error::machine(format!("the kvm driver does not work here: {why}"))
                    .with_flag_hint("use `--driver qemu`", "use the qemu driver"))
            }
            (_, Err(_)) => Ok(Self::Emulation),
        }
    }

    /// The accelerator to use on this host for booting a disk that last ran under `self`, perhaps on another host.
    pub(crate) fn successor(self) -> Self {
        Self::choose(Some(self.driver())).unwrap_or(Self::Emulation)
    }

    pub fn driver(self) -> DriverKind {
        if self == Self::Own { DriverKind::Kvm } else { DriverKind::Qemu }
    }

    /// Fails if this accelerator does not work on this host.
    pub fn check(self) -> Result<()> {
        let probed = if self == Self::Emulation { Ok(()) } else { probe_kvm() };
        probed.map_err(|why| Error::new(ErrorKind::Incompatible, why))
    }
}

#[cfg(machines)]
pub trait Driver {
    /// Starts a halted machine with empty memory. Returns the host's end of the channel.
    fn boot(&mut self, files: &BootFiles, accelerator: Accelerator) -> Result<UnixStream>;
    /// Says that a [`load`](Self::load) is about to follow, so that the driver can get ready beside other work.
    fn expect_load(&mut self, accelerator: Accelerator);

    /// Starts a halted machine from its memory and `devices`, and pauses it. Returns the host's end of the channel.
    fn load(&mut self, devices: &[u8], accelerator: Accelerator) -> Result<UnixStream>;
    fn pause(&mut self) -> Result<()>;
    fn resume(&mut self) -> Result<()>;
    /// Copies a paused machine's pages that differ from the baseline into `changed`, and returns the device state. The
    /// baseline is the memory as it was last saved or restored.
    fn capture(&mut self, changed: &Layer) -> Result<Vec<u8>>;
    /// Makes the last capture the new baseline. Call this once that capture has been saved.
    fn accept_capture(&mut self);
    /// Resets the baseline to all zeros, without changing the memory.
    fn forget_baseline(&mut self) -> Result<()>;
    /// Stops the machine and keeps its memory.
    fn halt(&mut self);
    /// Overwrites pages in a halted machine's memory and in the baseline. `pages` must be sorted by index.
    fn overwrite(&mut self, store: &Store, pages: &[(u64, Hash)]) -> Result<()>;
    /// Resets a halted machine's memory and the baseline to all zeros.
    fn clear_memory(&mut self) -> Result<()>;
    /// The program that runs the machine, with its version.
    fn monitor(&self) -> String;
    /// The most recent output of the machine and its monitor.
    fn console(&self) -> String;
}
