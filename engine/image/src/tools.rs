//! The programs that machines need from the host.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use belay_base::error::{Error, ErrorKind, Result};
use belay_history::host::Host;

/// The directories with administrators' tools, which are often missing from a user's `PATH`.
const SYSTEM_DIRECTORIES: [&str; 2] = ["/usr/sbin", "/sbin"];

pub(crate) const KERNEL_PACKAGE: &str =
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
pub struct Tool {
    name: &'static str,
    /// The name of the tool's package for each [`PackageManager`].
    packages: [&'static str; 3],
    purpose: &'static str,
}

pub const QEMU: Tool = Tool {
    name: "qemu-system-x86_64",
    packages: ["qemu-system-x86", "qemu-system-x86-core", "qemu-system-x86"],
    purpose: "runs machines",
};
pub const MKE2FS: Tool = Tool { name: "mke2fs", packages: ["e2fsprogs"; 3], purpose: "formats their disks" };
pub const MMDEBSTRAP: Tool =
    Tool { name: "mmdebstrap", packages: ["mmdebstrap"; 3], purpose: "builds the Debian image" };
pub(crate) const SUDO: Tool =
    Tool { name: "sudo", packages: ["sudo"; 3], purpose: "builds the image as root" };
pub const UIDMAP: Tool = Tool {
    name: "newuidmap",
    packages: ["uidmap", "shadow-utils", "shadow"],
    purpose: "builds the image without root",
};
pub const GPGV: Tool =
    Tool { name: "gpgv", packages: ["gpgv", "gnupg2", "gnupg"], purpose: "verifies the kernel for machines" };

impl Tool {
    fn package(&self, host: &Host) -> &'static str {
        self.packages[package_manager(host).unwrap_or(PackageManager::Apt) as usize]
    }

    pub fn requirement(&self, host: &Host) -> Requirement {
        Requirement {
            package: self.package(host),
            purpose: self.purpose,
            only_for_debian: [MMDEBSTRAP, UIDMAP].contains(self),
            found: self.find(host).ok(),
        }
    }

    pub fn find(&self, host: &Host) -> Result<PathBuf> {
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
                    "`belay setup` installs it (the package {}); a folder sandbox needs nothing",
                    self.package(host)
                ))
            })
    }
}

/// Something that machines need from the host.
#[derive(Clone, Debug)]
pub struct Requirement {
    /// The package's name on this host, or on Debian if belay does not know this host's package manager.
    pub package: &'static str,
    pub purpose: &'static str,
    /// Whether this is needed only to build belay's own Debian image.
    pub only_for_debian: bool,
    pub found: Option<PathBuf>,
}

pub fn package_manager(host: &Host) -> Option<PackageManager> {
    let is_there = |manager: &PackageManager| {
        std::env::split_paths(&host.search_path).any(|directory| directory.join(manager.program()).is_file())
    };
    [PackageManager::Dnf, PackageManager::Pacman, PackageManager::Apt].into_iter().find(is_there)
}

/// Whether the program that builds belay's own image is installed, or can be.
pub fn can_have_mmdebstrap(host: &Host) -> bool {
    package_manager(host) == Some(PackageManager::Apt) || MMDEBSTRAP.find(host).is_ok()
}

/// Whether this user can build an image without sudo. That takes root, or user namespaces and subordinate ids.
pub fn can_build_images(host: &Host) -> bool {
    let in_namespace = |program| {
        let mut probe = Command::new(program);
        probe
            .args(["--unshare-helper", "true"])
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        probe.status().is_ok_and(|status| status.success())
    };
    rustix::process::geteuid().is_root() || MMDEBSTRAP.find(host).is_ok_and(in_namespace)
}
