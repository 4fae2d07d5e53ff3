//! The programs that machines need from the host.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use belay_base::error::{Error, ErrorKind, Result};

use super::driver::Accelerator;
use super::image::Outstanding;
use super::{DriverKind, MachineOptions, image};
use crate::engine::{Engine, Host};

/// The directories with administrators' tools, which are often missing from a user's `PATH`.
const SYSTEM_DIRECTORIES: [&str; 2] = ["/usr/sbin", "/sbin"];

pub(super) const KERNEL_PACKAGE: &str =
    "the .deb of Debian 13's cloud kernel, linux-image-VERSION-cloud-amd64";

/// The program that installs packages on this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PackageManager {
    Apt,
    Dnf,
    Pacman,
}

impl PackageManager {
    pub fn program(self) -> &'static str {
        match self {
            Self::Apt => "apt-get",
            Self::Dnf => "dnf",
            Self::Pacman => "pacman",
        }
    }
}

#[derive(PartialEq)]
pub(super) struct Tool {
    name: &'static str,
    /// The name of the tool's package for each [`PackageManager`].
    packages: [&'static str; 3],
    purpose: &'static str,
}

pub(super) const QEMU: Tool = Tool {
    name: "qemu-system-x86_64",
    packages: ["qemu-system-x86", "qemu-system-x86-core", "qemu-system-x86"],
    purpose: "runs machines",
};
pub(super) const MKE2FS: Tool =
    Tool { name: "mke2fs", packages: ["e2fsprogs"; 3], purpose: "formats their disks" };
pub(super) const MMDEBSTRAP: Tool =
    Tool { name: "mmdebstrap", packages: ["mmdebstrap"; 3], purpose: "builds the Debian image" };
pub(super) const SUDO: Tool =
    Tool { name: "sudo", packages: ["sudo"; 3], purpose: "builds the image as root" };
const UIDMAP: Tool = Tool {
    name: "newuidmap",
    packages: ["uidmap", "shadow-utils", "shadow"],
    purpose: "builds the image without root",
};
pub(super) const GPGV: Tool =
    Tool { name: "gpgv", packages: ["gpgv", "gnupg2", "gnupg"], purpose: "verifies the kernel for machines" };

impl Tool {
    fn package(&self, host: &Host) -> &'static str {
        self.packages[host.package_manager().unwrap_or(PackageManager::Apt) as usize]
    }

    fn requirement(&self, host: &Host) -> Requirement {
        Requirement {
            package: self.package(host),
            purpose: self.purpose,
            only_for_debian: [MMDEBSTRAP, UIDMAP].contains(self),
            found: self.find(host).ok(),
        }
    }

    pub(super) fn find(&self, host: &Host) -> Result<PathBuf> {
        let is_usable = |path: &PathBuf| {
            path.metadata().is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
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
                    "`belay setup` installs it (the package {}); a --folder sandbox needs nothing",
                    self.package(host)
                ))
            })
    }
}

/// Something that machines need from the host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Requirement {
    /// The package's name on this host, or on Debian if belay does not know this host's package manager.
    pub package: &'static str,
    pub purpose: &'static str,
    /// Whether this is needed only to build belay's own Debian image.
    pub only_for_debian: bool,
    pub found: Option<PathBuf>,
}

/// How ready this host is to run machines.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Readiness {
    pub requirements: Vec<Requirement>,
    /// Whether KVM works. The error says why machines are emulated instead.
    pub kvm: Result<(), String>,
    /// The driver that a new machine gets if none is named.
    pub driver: DriverKind,
    /// Whether the kernel has Landlock, which keeps QEMU from accessing the user's files.
    pub has_landlock: bool,
}

impl Host {
    pub fn package_manager(&self) -> Option<PackageManager> {
        let is_there = |manager: &PackageManager| {
            std::env::split_paths(&self.search_path)
                .any(|directory| directory.join(manager.program()).is_file())
        };
        [PackageManager::Dnf, PackageManager::Pacman, PackageManager::Apt].into_iter().find(is_there)
    }

    /// Whether the program that builds belay's own image is installed, or can be.
    pub fn can_have_mmdebstrap(&self) -> bool {
        self.package_manager() == Some(PackageManager::Apt) || MMDEBSTRAP.find(self).is_ok()
    }

    fn requirements(&self, driver: DriverKind, outstanding: &Outstanding) -> Vec<Requirement> {
        let tools = [
            (QEMU, driver == DriverKind::Qemu),
            (MKE2FS, outstanding.formats_disk),
            (MMDEBSTRAP, outstanding.builds_debian),
            (UIDMAP, outstanding.builds_debian && !rustix::process::geteuid().is_root()),
            (GPGV, outstanding.fetches_kernel),
        ];
        tools.iter().filter(|(_, is_needed)| *is_needed).map(|(tool, _)| tool.requirement(self)).collect()
    }

    pub fn readiness(&self) -> Readiness {
        let driver = Accelerator::choose(self.driver).map_or(DriverKind::Kvm, Accelerator::driver);
        let builds_debian = self.can_have_mmdebstrap();
        let everything = Outstanding { formats_disk: true, builds_debian, fetches_kernel: !builds_debian };
        Readiness {
            requirements: self.requirements(driver, &everything),
            has_landlock: super::qemu::has_landlock(),
            kvm: belay_vmm::probe().map_err(|why| why.to_string()),
            driver,
        }
    }

    /// Whether this user can build an image without sudo. That takes root, or user namespaces and subordinate ids.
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
    /// The tools needed to create a machine with `options`, given what the store already has.
    pub fn requirements(&self, options: &MachineOptions) -> Result<Vec<Requirement>> {
        Ok(self
            .host
            .requirements(self.accelerator_for(options)?.driver(), &image::outstanding(self, options)?))
    }

    /// A string that changes when QEMU is upgraded. Computing it does not start QEMU.
    pub(super) fn qemu_identity(&self) -> Result<String> {
        let program = QEMU.find(self.host())?;
        Ok(format!("{:?}", program.metadata().ok().map(|found| (found.len(), found.modified().ok()))))
    }
}
