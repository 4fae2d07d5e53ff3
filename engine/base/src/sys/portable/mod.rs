//! Any POSIX system. What POSIX cannot tell is reported as unknown.

#[cfg(sys = "portable")]
pub mod alarm;
pub(super) mod files;
pub mod hardware;
pub mod hold;
#[cfg(sys = "portable")]
mod open_files;
#[cfg(sys = "portable")]
pub(super) mod processes;

use std::io;
use std::path::Path;
use std::process::Command;

#[cfg(sys = "portable")]
pub use self::open_files::{mapped_inodes, survey, survey_among};
use super::abilities::Ability;
use super::copies::Reach;

/// POSIX does not tell one start of the host from another.
#[cfg(sys = "portable")]
pub fn boot_id() -> Option<String> {
    None
}

/// Always fails, since POSIX cannot show one program other files than the rest.
pub fn enclose(_: &mut Command, _: [&Path; 3], _: Reach) -> io::Result<()> {
    Err(Ability::FolderCopies.refusal().into())
}
