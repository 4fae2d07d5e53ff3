//! Creates machines. A new machine is a fork of a template, which is an image that has already been booted.

use belay_base::error::{Error, Result};
use belay_base::names::SandboxName;
use bytesize::ByteSize;

use super::driver::{Accelerator, DriverKind};
use super::network::Wanted;
use super::{Hardware, MachineSpec, Mount, MountSpec, Publish, ThrowawaySettings, control, image};
use crate::engine::{Engine, traced};
use crate::folder::FolderOptions;
use crate::sandbox::{Sandbox, Spec, check_name_is_free};
use crate::timeline::State;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const MAX_CPUS: u32 = 64;

#[derive(Clone, Debug)]
#[non_exhaustive]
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
    /// The hosts that the machine may reach, each written as for [`Sandbox::allow`].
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
    pub(super) fn hardware(&self, accelerator: Accelerator) -> Result<Hardware> {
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

impl Engine {
    fn template(&self, options: &MachineOptions) -> Result<(image::Template, Hardware)> {
        self.with_accelerator(options, |accelerator| {
            let hardware = options.hardware(accelerator)?;
            Ok((image::template(self, options, hardware, accelerator)?, hardware))
        })
    }

    /// Boots the default image as for a new machine, then discards it. Returns the monitor's name and version.
    pub fn try_booting(&self) -> Result<String> {
        let options = MachineOptions::default();
        self.with_accelerator(&options, |accelerator| image::try_booting(self, &options, accelerator))
    }

    /// Builds the image and template in advance, so that [`create_machine`](Self::create_machine) is quick. Returns the
    /// image's name.
    pub fn prepare_machine(&self, options: &MachineOptions) -> Result<String> {
        Ok(self.template(options)?.0.name)
    }

    /// Creates a machine and starts it, getting its image first if that is not in the store.
    pub fn create_machine(&self, name: &SandboxName, options: &MachineOptions) -> Result<Sandbox> {
        self.create_lent(name, options, None)
    }

    pub(super) fn create_lent(
        &self,
        name: &SandboxName,
        options: &MachineOptions,
        loan: Option<ThrowawaySettings>,
    ) -> Result<Sandbox> {
        // Validate the whole request before any slow work begins.
        self.store.read(|db| check_name_is_free(db, name))?;
        options.hardware(self.accelerator_for(options)?)?;
        let mounts = MountSpec::all(self, &options.mounts, &options.filters)?;
        let wanted = options.allow.iter().map(|text| text.parse()).collect::<Result<Vec<Wanted>>>()?;
        let listeners = options.publish.iter().map(|port| port.listen()).collect::<Result<Vec<_>>>();
        drop(listeners.map_err(|error| error.with_hint("choose another HOSTPORT"))?);

        let (image, hardware) = self.template(options)?;
        // Another process may remove the image meanwhile. The lease keeps its objects from being collected.
        let _lease = self.store.lease(&*self.reporter)?;
        if !mounts.is_empty() {
            let files = image::files(self, image.state.disk)?;
            mounts.iter().try_for_each(|mount| mount.check_place(&files))?;
        }
        let state = State::Machine(image.state.clone());
        let mut spec = MachineSpec {
            hardware,
            image,
            mounts,
            policy: Default::default(),
            published: options.publish.clone(),
            copies: None,
            loan,
        };
        for wanted in wanted {
            let rules = wanted.rules(self, &spec, true)?;
            spec.policy.extend(rules);
        }
        traced(self.continuing(tracing::info_span!("create", belay.sandbox = %name)), || {
            let sandbox = self.register(name, &Spec::Machine(Box::new(spec)), &state, None)?;
            control::start_new(&sandbox).map(|()| sandbox)
        })
    }
}
