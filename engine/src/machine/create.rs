//! A new machine is a fork of a booted template.

use std::time::{Duration, Instant};

use bytesize::ByteSize;

use super::driver::Accelerator;
use super::{Hardware, MachineSpec, control, image};
use crate::engine::{Engine, traced};
use crate::error::{Error, Result};
use crate::names::SandboxName;
use crate::sandbox::{Sandbox, Spec, check_name_is_free, insert_sandbox};
use crate::timeline::{Capture, Cause, Draft, State, insert_checkpoint};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const MAX_CPUS: u32 = 64;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MachineOptions {
    /// Debian packages to add to the default image.
    pub packages: Vec<String>,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    /// By default two, or one under emulation, where more only take turns.
    pub cpus: Option<u32>,
}

impl Default for MachineOptions {
    fn default() -> Self {
        Self { packages: Vec::new(), memory_bytes: 2 * GIB, disk_bytes: 32 * GIB, cpus: None }
    }
}

impl MachineOptions {
    fn hardware(&self, accelerator: Accelerator) -> Result<Hardware> {
        let size = |what: &str, bytes: u64, least: u64, most: u64| match bytes {
            bytes if (least..=most).contains(&bytes) => Ok(bytes.next_multiple_of(2 * MIB)),
            _ => Err(Error::usage(format!("a machine cannot have {} of {what}", ByteSize(bytes))).with_hint(
                format!("give from {} to {}, with a unit such as M or G", ByteSize(least), ByteSize(most)),
            )),
        };
        let cpus = self.cpus.unwrap_or(if accelerator == Accelerator::Kvm { 2 } else { 1 });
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

impl Engine {
    /// Builds what [`create_machine`](Self::create_machine) would have to, so that it is quick.
    pub fn prepare_machine(&self, options: &MachineOptions) -> Result<()> {
        let accelerator = Accelerator::best();
        image::template(self, &options.packages, options.hardware(accelerator)?, accelerator).map(drop)
    }

    pub fn has_image(&self, options: &MachineOptions) -> Result<bool> {
        image::exists(&self.store, &options.packages)
    }

    /// Creates a machine and starts it, building its image first if there is none.
    pub fn create_machine(&self, name: &SandboxName, options: &MachineOptions) -> Result<Sandbox> {
        self.store.read(|db| check_name_is_free(db, name))?;
        let accelerator = Accelerator::best();
        let hardware = options.hardware(accelerator)?;
        let (kernel, state) = image::template(self, &options.packages, hardware, accelerator)?;
        let started = Instant::now();
        let draft = Draft::new(Cause::Create, &self.host.actor);
        let span = self.continuing(draft.span(name));
        traced(span.clone(), || {
            let capture = Capture {
                state: State::Machine(state),
                started,
                pause: Duration::ZERO,
                warnings: Vec::new(),
                is_forced: false,
                span,
            };
            let sandbox = self.sandbox_by_id(self.store.write(|db| {
                let id = insert_sandbox(db, name, &Spec::Machine(MachineSpec { hardware, kernel }))?;
                insert_checkpoint(db, id, &draft, &capture, 0).map(|_| id)
            })?)?;
            let lock = sandbox.lock()?;
            match control::ensure_running(&sandbox, false) {
                Ok(()) => Ok(sandbox),
                Err(error) => sandbox.unregister(lock).and(Err(error)),
            }
        })
    }
}
