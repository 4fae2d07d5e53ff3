//! The one place that lists the kinds of sandbox. A new kind is a module beside [`folder`](crate::folder), and a variant
//! of the enum here.

use std::any::Any;
use std::sync::Arc;

use belay_base::error::{Error, Result};
use belay_history::access::{Access, ThrowawaySettings};
use belay_history::helper::Launch;
use belay_history::sandbox::{Backend, Engine, Sandbox, SandboxKind};
use belay_history::state::State;
use belay_history::tracked::FolderSpec;
use belay_net::secrets::Secrets;
use belay_tracing::Recorder;
use serde::{Deserialize, Serialize};

use crate::container::spec::ContainerSpec;
use crate::folder::Folder;
use crate::machine::spec::MachineSpec;
use crate::machine::state::MachineState;
use crate::program::Runner;
#[cfg(sys = "linux")]
use crate::supervised::supervisor::supervise;

/// A sandbox's settings, of whatever kind. Forks and archives carry them from one sandbox to a new one.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Spec(Kind);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Folder(Folder),
    Container(Box<ContainerSpec>),
    Machine(Box<MachineSpec>),
}

/// Makes the backend for a spec that the catalog keeps.
pub fn load_backend(json: &str) -> Result<Arc<dyn Backend>> {
    Ok(match Spec::parse(json)?.0 {
        Kind::Folder(folder) => Arc::new(folder),
        Kind::Container(container) => Arc::new(*container),
        Kind::Machine(machine) => Arc::new(*machine),
    })
}

pub fn runner_of(sandbox: &Sandbox) -> Result<&dyn Runner> {
    let backend = &*sandbox.backend as &dyn Any;
    let runner = match sandbox.kind() {
        SandboxKind::Folder => backend.downcast_ref::<Folder>().map(|folder| folder as &dyn Runner),
        SandboxKind::Container => {
            backend.downcast_ref::<ContainerSpec>().map(|container| container as &dyn Runner)
        }
        SandboxKind::Machine => backend.downcast_ref::<MachineSpec>().map(|machine| machine as &dyn Runner),
    };
    runner.ok_or_else(|| Error::usage(format!("{} runs no programs", sandbox.name)))
}

/// The main function of a supervisor process.
#[cfg(sys = "linux")]
pub fn run_supervisor(engine: &Engine, launch: Launch, recorder: &Recorder) -> Result<()> {
    let sandbox = engine.sandbox_by_id(launch.sandbox)?;
    match sandbox.kind() {
        #[cfg(machines)]
        SandboxKind::Machine => supervise::<crate::machine::live::Live>(sandbox, launch, recorder),
        _ => supervise::<crate::container::live::Live>(sandbox, launch, recorder),
    }
}

#[cfg(not(sys = "linux"))]
pub fn run_supervisor(_: &Engine, _: Launch, _: &Recorder) -> Result<()> {
    Err(belay_base::sys::abilities::Ability::Containers.refusal())
}

impl Spec {
    pub fn parse(json: &str) -> Result<Self> {
        serde_json::from_str(json).map_err(Error::store)
    }

    /// The sandbox's current settings, which may be newer than its handle.
    pub fn of(sandbox: &Sandbox) -> Result<Self> {
        Self::parse(&sandbox.read(|rows| rows.spec())?)
    }

    pub fn backend(&self) -> &dyn Backend {
        match &self.0 {
            Kind::Folder(folder) => folder,
            Kind::Container(container) => &**container,
            Kind::Machine(machine) => &**machine,
        }
    }

    /// Replaces one of the [`folders`](trait@Backend#method.folders).
    pub fn set_folder(&mut self, index: usize, folder: FolderSpec) {
        match &mut self.0 {
            Kind::Folder(own) => own.0 = folder,
            Kind::Container(container) => container.set_directory(index, folder),
            Kind::Machine(machine) => machine.mounts[index].folder = folder,
        }
    }

    /// Drops the settings that a fork cannot share with its original.
    pub fn detach_fork(&mut self, throwaway: Option<ThrowawaySettings>) {
        if let Some(access) = self.access_mut() {
            (access.published, access.throwaway) = (Vec::new(), throwaway);
        }
    }

    fn access_mut(&mut self) -> Option<&mut Access> {
        match &mut self.0 {
            Kind::Folder(_) => None,
            Kind::Container(container) => Some(&mut container.access),
            Kind::Machine(machine) => Some(&mut machine.access),
        }
    }

    /// Records the directory in the store that holds the copies of the host directories.
    pub fn set_private_copies(&mut self, name: Option<String>) {
        match &mut self.0 {
            Kind::Folder(_) => {}
            Kind::Container(container) => container.copies = name,
            Kind::Machine(machine) => machine.copies = name,
        }
    }

    /// Even without their values, secrets do not belong in an archive: they have a key, and commands of the host.
    pub fn drop_secrets(&mut self) {
        if let Some(access) = self.access_mut() {
            access.secrets = Secrets::default();
            access.startup.env.retain(|name, value| belay_base::masking::mask_named(name, value) == *value);
        }
    }

    pub fn drop_memory(&mut self) {
        if let Kind::Machine(machine) = &mut self.0 {
            machine.drop_memory();
        }
    }

    /// Removes an imported spec's ties to the host, and validates the rest. Its directories still need new roots.
    pub fn confine(&mut self, engine: &Engine) -> Result<()> {
        match &mut self.0 {
            Kind::Folder(folder) => folder.0.confine(),
            Kind::Container(container) => container.confine(engine),
            Kind::Machine(machine) => {
                machine.confine()?;
                machine.mounts.iter_mut().try_for_each(|mount| mount.folder.confine())
            }
        }
    }

    /// Parses an imported checkpoint's state. `None` unless a sandbox with these settings could have saved it.
    pub fn imported_state(&self, json: &str) -> Option<State> {
        self.backend().read_state(json).ok().filter(|state| match &self.0 {
            Kind::Folder(_) | Kind::Container(_) => state.snapshots().len() == self.backend().folders().len(),
            Kind::Machine(machine) => MachineState::of(state).is_ok_and(|state| machine.fits(state)),
        })
    }
}
