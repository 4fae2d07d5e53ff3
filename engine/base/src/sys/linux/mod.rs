//! Linux.

pub mod files;
pub mod hardware;
pub mod hold;
pub mod mounts;
mod namespaces;
pub(super) mod open_files;
pub mod processes;

use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

pub use self::namespaces::enclose;
pub use super::by_process::{mapped_inodes, survey, survey_among};

/// The file that lists the mounts. Polling it for priority data tells when they change.
pub const MOUNT_TABLE: &str = "/proc/self/mountinfo";

/// A text that is the same until the host restarts. `None` if it is not known.
pub fn boot_id() -> Option<String> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

/// A short path that leads to an open file or directory, for as long as it stays open.
pub fn path_of(open: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", open.as_fd().as_raw_fd()).into()
}

/// Like [`path_of`], but other processes of the same user can open the path too.
pub fn path_for_others(open: impl AsFd) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), open.as_fd().as_raw_fd()).into()
}

/// Whether the kernel is at least this version.
pub fn has_kernel(major: u32, minor: u32) -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    (numbers.next(), numbers.next()) >= (Some(major), Some(minor))
}
