//! What a user can ask for in a new machine.

use belay_base::error::{Error, Result};
use belay_history::host::DriverKind;
use belay_history::tracked::FolderOptions;
use belay_net::publish::Publish;
use bytesize::ByteSize;

use super::driver::Accelerator;
use super::mount::Mount;
use super::state::Hardware;

const MIB: u64 = 1 << 20;

const GIB: u64 = 1 << 30;

const MAX_CPUS: u32 = 64;

#[derive(Clone, Debug)]
pub struct MachineOptions {
    /// An OCI reference, or the path of an OCI layout, a `docker save` archive or a root filesystem's tar.
    pub image: Option<String>,
    /// Debian packages to add to belay's own image.
    pub packages: Vec<String>,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    /// The default is two. It is one where CPUs cannot run in parallel: under emulation, and on a host with one CPU.
    pub cpus: Option<u32>,
    /// The driver that runs the machine. The default comes from the host's settings.
    pub driver: Option<DriverKind>,
    pub mounts: Vec<Mount>,
    /// What checkpoints leave out of the mounts.
    pub filters: FolderOptions,
    /// The hosts that the machine may reach, each written as for `belay sandbox allow`.
    pub allow: Vec<String>,
    pub publish: Vec<Publish>,
}

impl Default for MachineOptions {
    fn default() -> Self {
        Self {
            image: None,
            packages: Vec::new(),
            memory_bytes: 2 * GIB,
            disk_bytes: 32 * GIB,
            cpus: None,
            driver: None,
            mounts: Vec::new(),
            filters: FolderOptions::default(),
            allow: Vec::new(),
            publish: Vec::new(),
        }
    }
}

impl MachineOptions {
    pub fn hardware(&self, accelerator: Accelerator) -> Result<Hardware> {
        let size = |what: &str, bytes: u64, least: u64, most: u64| match bytes {
            bytes if (least..=most).contains(&bytes) => Ok(bytes.next_multiple_of(2 * MIB)),
            _ => Err(Error::usage(format!("a machine cannot have {} of {what}", ByteSize(bytes))).with_hint(
                format!("give from {} to {}, with a unit such as M or G", ByteSize(least), ByteSize(most)),
            )),
        };
        let is_parallel = accelerator != Accelerator::Emulation
            && std::thread::available_parallelism().is_ok_and(|count| count.get() > 1);
        let cpus = self.cpus.unwrap_or(if is_parallel { 2 } else { 1 });
        if !(1..=MAX_CPUS).contains(&cpus) {
            return Err(Error::usage(format!("a machine cannot have {cpus} CPUs"))
                .with_hint(format!("give from 1 to {MAX_CPUS}")));
        }
        Ok(Hardware {
            memory_bytes: size("memory", self.memory_bytes, 256 * MIB, 256 * GIB)?,
            disk_bytes: size("disk", self.disk_bytes, GIB, 2048 * GIB)?,
            cpus,
        })
    }
}
