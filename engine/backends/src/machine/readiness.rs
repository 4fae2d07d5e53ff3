//! Tells what this host still needs before it can run machines.

use belay_base::error::Result;
use belay_history::host::{DriverKind, Host};
use belay_history::sandbox::Engine;
use belay_image::tools::{GPGV, MKE2FS, MMDEBSTRAP, QEMU, Requirement, UIDMAP, can_have_mmdebstrap};

use super::artifacts;
use super::artifacts::Outstanding;
use super::driver::Accelerator;
use super::fallback::accelerator_for;
use super::options::MachineOptions;

/// How ready this host is to run machines.
#[derive(Clone, Debug)]
pub struct Readiness {
    pub requirements: Vec<Requirement>,
    /// Whether KVM works. The error says why machines are emulated instead.
    pub kvm: Result<(), String>,
    /// The driver that a new machine gets if none is named.
    pub driver: DriverKind,
    /// Whether the kernel has Landlock, which keeps QEMU from accessing the user's files.
    pub has_landlock: bool,
}

pub fn readiness(host: &Host) -> Readiness {
    let driver = Accelerator::choose(host.driver).map_or(DriverKind::Kvm, Accelerator::driver);
    let builds_debian = can_have_mmdebstrap(host);
    let everything = Outstanding { formats_disk: true, builds_debian, fetches_kernel: !builds_debian };
    Readiness {
        requirements: tools_for(host, driver, &everything),
        has_landlock: cfg_select! { machines => { super::qemu::has_landlock() } _ => { false } },
        kvm: super::driver::probe_kvm(),
        driver,
    }
}
fn tools_for(host: &Host, driver: DriverKind, outstanding: &Outstanding) -> Vec<Requirement> {
    let tools = [
        (QEMU, driver == DriverKind::Qemu),
        (MKE2FS, outstanding.formats_disk),
        (MMDEBSTRAP, outstanding.builds_debian),
        (UIDMAP, outstanding.builds_debian && !rustix::process::geteuid().is_root()),
        (GPGV, outstanding.fetches_kernel),
    ];
    tools.iter().filter(|(_, is_needed)| *is_needed).map(|(tool, _)| tool.requirement(host)).collect()
}

/// The tools needed to create a machine with `options`, given what the store already has.
pub fn requirements(engine: &Engine, options: &MachineOptions) -> Result<Vec<Requirement>> {
    Ok(tools_for(
        &engine.host,
        accelerator_for(engine, options)?.driver(),
        &artifacts::outstanding(engine, options)?,
    ))
}
