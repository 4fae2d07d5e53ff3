//! What an export leaves out of a machine, and how an import checks a machine that it cannot trust.

use belay_base::error::{Error, Result};
use belay_store::BLOCK;

use super::mount::MountSpec;
use super::options::MachineOptions;
use super::spec::MachineSpec;
use super::state::MachineState;

impl MachineSpec {
    pub fn drop_memory(&mut self) {
        self.image.state.drop_memory();
    }

    /// Removes an imported machine's network rules, published ports and other ties to the host, and validates the rest.
    /// The caller must still give the mounts new roots.
    pub fn confine(&mut self) -> Result<()> {
        (self.access, self.copies, self.git_settings) = Default::default();
        let asked = MachineOptions {
            memory_bytes: self.hardware.memory_bytes,
            disk_bytes: self.hardware.disk_bytes,
            cpus: Some(self.hardware.cpus),
            ..MachineOptions::default()
        };
        let is_sound = asked.hardware(self.image.state.accelerator)? == self.hardware
            && self.has_size_of(&self.image.state)
            && self.image.state.mounts.is_empty()
            && self
                .mounts
                .iter()
                .all(|mount| mount.guest.is_clean_below(&belay_base::path::TreePath::machine_root()));
        if is_sound {
            MountSpec::check(&self.mounts)
        } else {
            Err(Error::archive("its machine cannot exist"))
        }
    }

    pub fn fits(&self, state: &MachineState) -> bool {
        self.has_size_of(state) && state.mounts.len() == self.mounts.len()
    }

    fn has_size_of(&self, state: &MachineState) -> bool {
        [state.memory.count, state.disk.count]
            == [self.hardware.memory_bytes, self.hardware.disk_bytes].map(|bytes| bytes / BLOCK as u64)
    }
}
