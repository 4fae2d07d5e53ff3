//! The programs that machines need from the host.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::driver::Accelerator;
use super::{DriverKind, MachineOptions, image};
use crate::engine::{Engine, Host};
use crate::error::{Error, ErrorKind, Result};

/// Where administrators' tools are, which users often lack in their path.
const SYSTEM_DIRECTORIES: [&str; 2] = ["/usr/sbin", "/sbin"];

pub(super) const KERNEL_PACKAGE: &str =
    "the .deb of Debian 13's cloud kernel, linux-image-VERSION-cloud-amd64";

pub(super) struct Tool {
    /// A program's name, or a file's absolute path.
    name: &'static str,
    package: &'static str,
    purpose: &'static str,
}

pub(super) const QEMU: Tool =
    Tool { name: "qemu-system-x86_64", package: "qemu-system-x86", purpose: "runs machines" };
pub(super) const MKE2FS: Tool = Tool { name: "mke2fs", package: "e2fsprogs", purpose: "formats their disks" };
pub(super) const MMDEBSTRAP: Tool =
    Tool { name: "mmdebstrap", package: "mmdebstrap", purpose: "builds the Debian image" };
pub(super) const SUDO: Tool = Tool { name: "sudo", package: "sudo", purpose: "builds the image as root" };
const UIDMAP: Tool = Tool { name: "newuidmap", package: "uidmap", purpose: "builds the image without root" };
const KEYRING: Tool = Tool {
    name: "/usr/share/keyrings/debian-archive-keyring.gpg",
    package: "debian-archive-keyring",
    purpose: "verifies the image's packages",
};

impl Tool {
    pub(super) fn find(&self, host: &Host) -> Result<PathBuf> {
        let is_file = Path::new(self.name).is_absolute();
        let is_usable = |path: &PathBuf| {
            path.metadata()
                .is_ok_and(|found| found.is_file() && (is_file || found.permissions().mode() & 0o111 != 0))
        };
        let directories =
            std::env::split_paths(&host.search_path).chain(SYSTEM_DIRECTORIES.map(PathBuf::from));
        directories
            .filter(|directory| directory.is_absolute())
            .map(|directory| directory.join(self.name))
            .find(is_usable)
            .ok_or_else(|| {
                Error::new(
                    ErrorKind::MissingTool,
                    format!("{} is not installed; it {}", self.name, self.purpose),
                )
                .with_hint(format!(
                    "`belay setup` installs it (Debian's {}); a --folder sandbox needs nothing",
                    self.package
                ))
            })
    }
}

/// Something that machines need from the host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Requirement {
    /// Its package on Debian and Ubuntu.
    pub package: &'static str,
    pub purpose: &'static str,
    /// Only belay's own image needs it.
    pub only_for_debian: bool,
    pub found: Option<PathBuf>,
}

/// How ready this host is to run machines.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Readiness {
    pub requirements: Vec<Requirement>,
    /// Why machines are emulated, if they are.
    pub kvm: Result<(), String>,
    /// What runs a new machine that names no driver.
    pub driver: DriverKind,
}

impl Host {
    fn requirements(&self, driver: DriverKind) -> Vec<Requirement> {
        let for_user = (!rustix::process::geteuid().is_root()).then_some(UIDMAP);
        let describe = |tool: Tool| Requirement {
            package: tool.package,
            purpose: tool.purpose,
            only_for_debian: ![QEMU.name, MKE2FS.name].contains(&tool.name),
            found: tool.find(self).ok(),
        };
        let monitor = (driver == DriverKind::Qemu).then_some(QEMU);
        monitor.into_iter().chain([MKE2FS, MMDEBSTRAP, KEYRING]).chain(for_user).map(describe).collect()
    }

    pub fn readiness(&self) -> Readiness {
        let driver = Accelerator::choose(self.driver).map_or(DriverKind::Kvm, Accelerator::driver);
        Readiness {
            requirements: self.requirements(driver),
            kvm: belay_vmm::probe().map_err(|why| why.to_string()),
            driver,
        }
    }

    /// Whether this user can build an image by themselves. That takes root, or user namespaces and subordinate ids.
    pub fn can_build_images(&self) -> bool {
        let in_namespace = |program| {
            let mut probe = Command::new(program);
            probe
                .args(["--unshare-helper", "true"])
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null());
            probe.status().is_ok_and(|status| status.success())
        };
        rustix::process::geteuid().is_root() || MMDEBSTRAP.find(self).is_ok_and(in_namespace)
    }
}

impl Engine {
    /// What making a machine of this kind needs, given what the store already has.
    pub fn requirements(&self, options: &MachineOptions) -> Result<Vec<Requirement>> {
        let outstanding = image::outstanding(self, options)?;
        let mut all = self.host.requirements(self.accelerator_for(options)?.driver());
        all.retain(|needed| match needed.only_for_debian {
            true => outstanding.builds_debian,
            false => needed.package == QEMU.package || outstanding.formats_disk,
        });
        Ok(all)
    }

    /// Differs after QEMU is upgraded, and costs no start of it.
    pub(super) fn qemu_identity(&self) -> Result<String> {
        let program = QEMU.find(self.host())?;
        Ok(format!("{:?}", program.metadata().ok().map(|found| (found.len(), found.modified().ok()))))
    }
}
