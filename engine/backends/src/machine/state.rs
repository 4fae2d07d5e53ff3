//! A machine's size, and what its checkpoints hold.

use std::any::Any;
use std::sync::Arc;

use belay_base::error::{Error, Result};
use belay_base::ids::CheckpointNumber;
use belay_history::sandbox::Sandbox;
use belay_history::state::{SavedMemory, SavedState, State};
use belay_store::{Blocks, Hash, Live, Store};
use belay_tree::snapshot::Snapshot;
use belay_wire::Process;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::driver::Accelerator;
use super::mount::MountState;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hardware {
    pub memory_bytes: u64,
    pub cpus: u32,
    pub disk_bytes: u64,
}

/// Everything that a machine's checkpoint holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MachineState {
    pub disk: Blocks,
    pub memory: Blocks,
    /// The processor and device state, in the driver's format. Zero if the machine was exported without
    /// memory.
    pub devices: Hash,
    /// A stored list of [`Process`]. `None` if the guest did not answer.
    pub processes: Option<Hash>,
    pub accelerator: Accelerator,
    /// The name and version of the program that ran the machine.
    pub monitor: String,
    pub mounts: Vec<MountState>,
}

impl MachineState {
    pub fn driver(&self) -> &'static str {
        self.accelerator.driver().name()
    }

    pub fn is_emulated(&self) -> bool {
        self.accelerator == Accelerator::Emulation
    }

    pub fn processes(&self, store: &Store) -> Result<Option<Vec<Process>>> {
        self.processes.map(|list| store.get_value(list)).transpose()
    }

    /// Whether the checkpoint has the machine's memory. A checkpoint without memory can only be booted.
    pub(crate) fn has_memory(&self) -> bool {
        self.devices != Hash::ZERO
    }

    pub fn drop_memory(&mut self) {
        (self.memory, self.devices) = (Blocks::zeros(self.memory.count), Hash::ZERO);
        self.mounts.iter_mut().for_each(|mount| *mount = MountState { nodes: None, ..*mount });
    }

    pub fn of(state: &State) -> Result<&Self> {
        (&**state as &dyn Any)
            .downcast_ref()
            .ok_or_else(|| Error::damaged("a machine has a folder's checkpoint"))
    }

    /// The state of one of a machine's checkpoints.
    pub fn at(sandbox: &Sandbox, number: CheckpointNumber) -> Result<Self> {
        Self::of(&sandbox.state(number)?).cloned()
    }
}

impl SavedState for MachineState {
    fn to_json(&self) -> String {
        json!({"machine": self}).to_string()
    }

    fn snapshots(&self) -> Vec<Hash> {
        self.mounts.iter().map(|mount| mount.snapshot).collect()
    }

    fn with_snapshots(&self, snapshots: &[Hash]) -> State {
        let nodes = self.mounts.iter().map(|mount| mount.nodes).chain(std::iter::repeat(None));
        let mounts =
            snapshots.iter().zip(nodes).map(|(&snapshot, nodes)| MountState { snapshot, nodes }).collect();
        Arc::new(Self { mounts, ..self.clone() })
    }

    fn mark(&self, store: &Store, live: &mut Live) -> Result<()> {
        self.mounts.iter().try_for_each(|mount| Snapshot::mark(mount.snapshot, store, live))?;
        self.disk.mark(store, live)?;
        self.mark_memory(store, live)
    }

    fn memory(&self) -> Option<&dyn SavedMemory> {
        self.has_memory().then_some(self)
    }

    fn for_archive(&self, with_memory: bool) -> State {
        let mut state = self.clone();
        if !with_memory {
            state.drop_memory();
        }
        Arc::new(state)
    }
}

impl SavedMemory for MachineState {
    fn mark_memory(&self, store: &Store, live: &mut Live) -> Result<()> {
        self.processes.into_iter().chain([self.devices]).for_each(|hash| live.keep(hash));
        self.mounts.iter().try_for_each(|mount| mount.mark_nodes(store, live))?;
        self.memory.mark(store, live)
    }

    fn without_memory(&self) -> State {
        Self { processes: None, ..self.clone() }.for_archive(false)
    }
}
