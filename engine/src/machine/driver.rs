//! The seam between a machine and what runs it. Guest, disk, channel and store are the same under any driver.

use std::fs::File;
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};

use super::layer::Layer;
use crate::error::Result;
use crate::store::{Hash, Store};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Accelerator {
    Kvm,
    Emulation,
}

impl Accelerator {
    pub(super) fn best() -> Self {
        if belay_vmm::probe().is_ok() { Self::Kvm } else { Self::Emulation }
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
