//! What an export leaves out of a machine, and how an import checks a machine that it cannot trust.

use belay_base::error::{Error, Result};
use belay_store::{BLOCK, Blocks, Hash, Live, Store};

use super::{MachineOptions, MachineSpec, MachineState, MountSpec, MountState};

impl MachineState {
    /// Whether the checkpoint has the machine's memory. A checkpoint without memory can only be booted.
    pub(crate) fn has_memory(&self) -> bool {
        self.devices != Hash::ZERO
    }

    /// Marks as in use the objects that [`lose_memory`](Self::lose_memory) would drop.
    pub(crate) fn mark_memory(&self, store: &Store, live: &mut Live) -> Result<()> {
        self.processes.into_iter().chain([self.devices]).for_each(|hash| live.keep(hash));
        self.mounts.iter().try_for_each(|mount| mount.mark_nodes(store, live))?;
        self.memory.mark(store, live)
    }

    pub(crate) fn lose_memory(&mut self) {
        self.drop_memory();
        self.processes = None;
    }

    pub(crate) fn drop_memory(&mut self) {
        (self.memory, self.devices) = (Blocks::zeros(self.memory.count), Hash::ZERO);
        self.mounts.iter_mut().for_each(|mount| *mount = MountState { nodes: None, ..*mount });
    }
}

impl MachineSpec {
    pub(crate) fn drop_memory(&mut self) {
        self.image.state.drop_memory();
    }

    /// Removes an imported machine's network rules, published ports and other ties to the host, and validates the rest.
    /// The caller must still give the mounts new roots.
    pub(crate) fn confine(&mut self) -> Result<()> {
        (self.policy, self.published, self.copies, self.loan) = Default::default();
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

    pub(crate) fn fits(&self, state: &MachineState) -> bool {
        self.has_size_of(state) && state.mounts.len() == self.mounts.len()
    }

    fn has_size_of(&self, state: &MachineState) -> bool {
        [state.memory.count, state.disk.count]
            == [self.hardware.memory_bytes, self.hardware.disk_bytes].map(|bytes| bytes / BLOCK as u64)
    }
}
