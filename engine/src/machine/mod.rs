//! Machine sandboxes: a microVM's disk, memory and processes.
//!
//! Each running machine has a [`supervisor`] process, which commands reach through [`control`]. The supervisor owns the
//! [`live`] machine: a [`vm`], its [`mount`]s, its [`network`] and the requests from [`inside`]. The vm consists of a
//! [`driver`] that runs the guest, the [`disk`] served from the store, and the [`channel`] to the guest agent. Reading
//! a checkpoint needs none of these parts: [`ext4`] reads files straight from the saved blocks.

mod account;
mod certificates;
mod channel;
mod control;
mod create;
mod disk;
mod driver;
pub(crate) mod ext4;
mod fallback;
mod image;
mod inside;
mod kvm;
mod layer;
mod live;
mod logins;
pub(crate) mod mount;
pub(crate) mod network;
mod portable;
mod protocol;
mod qemu;
mod replace;
mod stream;
mod supervisor;
mod throwaway;
mod tools;
mod vm;

pub(crate) use account::Account;
use belay_base::error::Result;
use belay_store::{Blocks, Hash, Live, Store};
use belay_tree::snapshot::Snapshot;
use belay_wire::Process;
pub(crate) use control::{
    checkpoint, checkpoint_running, ensure_running, kill, look, open, open_if_running, recover, rewind,
    save_anew, settled_state, start_new, state, unsaved_host_edits,
};
pub use create::MachineOptions;
pub use image::Image;
pub(crate) use image::{GUEST, mark as mark_images};
pub use inside::Inside;
pub(crate) use inside::answer;
pub(crate) use logins::Logins;
pub use mount::Mount;
pub(crate) use mount::{MachineTree, MountSpec};
pub(crate) use network::Policy;
pub use network::{Contact, Proxies, Publish, Rule};
pub(crate) use protocol::Launch;
pub(crate) use replace::replace;
use serde::{Deserialize, Serialize};
pub(crate) use stream::{Stream, StreamInput};
pub(crate) use supervisor::supervise;
pub(crate) use throwaway::{Throwaway, ThrowawaySettings};
pub use tools::{PackageManager, Readiness, Requirement};

use self::driver::Accelerator;
pub use self::driver::DriverKind;
use self::image::Template;
use self::mount::MountState;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Hardware {
    pub memory_bytes: u64,
    pub cpus: u32,
    pub disk_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct MachineSpec {
    pub(crate) hardware: Hardware,
    /// The whole template, kept for its kernel and because presets must be read from files that no guest has written.
    pub(crate) image: Template,
    pub(crate) mounts: Vec<MountSpec>,
    pub(crate) policy: Policy,
    pub(crate) published: Vec<Publish>,
    /// For a fork or an import: the name of the directory in the store that holds the copies of the mounts.
    pub(crate) copies: Option<String>,
    pub(crate) loan: Option<ThrowawaySettings>,
}

impl MachineSpec {
    pub(crate) fn policy_in_force(&self) -> &Policy {
        self.loan.as_ref().map_or(&self.policy, |loan| &loan.policy)
    }

    /// The user and group ids that the machine's programs run as.
    pub(crate) fn owner(&self) -> (u32, u32) {
        let user = &self.image.defaults.account.user;
        (user.uid, user.gid)
    }

    pub(crate) fn mark(&self, store: &Store, live: &mut Live) -> Result<()> {
        self.image.kernel.mark(store, live)?;
        self.image.state.mark(store, live)
    }
}

/// Everything that a machine's checkpoint holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct MachineState {
    pub(crate) disk: Blocks,
    memory: Blocks,
    /// The processor and device state, in the driver's format. Zero if the machine was exported without
    /// memory.
    devices: Hash,
    /// A stored list of [`Process`]. `None` if the guest did not answer.
    processes: Option<Hash>,
    accelerator: Accelerator,
    /// The name and version of the program that ran the machine.
    monitor: String,
    pub(crate) mounts: Vec<MountState>,
}

impl MachineState {
    pub(crate) fn driver(&self) -> &'static str {
        self.accelerator.driver().name()
    }

    pub(crate) fn is_emulated(&self) -> bool {
        self.accelerator == Accelerator::Emulation
    }

    pub(crate) fn with_snapshots(&self, snapshots: &[Hash]) -> Self {
        let nodes = self.mounts.iter().map(|mount| mount.nodes).chain(std::iter::repeat(None));
        let mounts =
            snapshots.iter().zip(nodes).map(|(&snapshot, nodes)| MountState { snapshot, nodes }).collect();
        Self { mounts, ..self.clone() }
    }

    pub(crate) fn processes(&self, store: &Store) -> Result<Option<Vec<Process>>> {
        self.processes.map(|list| store.get_value(list)).transpose()
    }

    pub(crate) fn mark(&self, store: &Store, live: &mut Live) -> Result<()> {
        self.mounts.iter().try_for_each(|mount| Snapshot::mark(mount.snapshot, store, live))?;
        self.disk.mark(store, live)?;
        self.mark_memory(store, live)
    }
}
