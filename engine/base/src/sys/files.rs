//! The operations on files that systems do in different ways.

use rustix::fs::{Mode, Stat};

pub use super::system::files::*;

/// A rename that destroys nothing.
#[derive(Clone, Copy)]
pub enum Rename {
    Exchange,
    NoReplace,
}

#[allow(clippy::unnecessary_cast, reason = "the type differs by system")]
pub fn device_of(stat: &Stat) -> u64 {
    stat.st_dev as u64
}

/// The permissions, with the set-id bits and the sticky bit.
#[allow(clippy::unnecessary_cast, reason = "the type differs by system")]
pub fn permissions_of(stat: &Stat) -> u32 {
    stat.st_mode as u32 & 0o7777
}

pub fn mode_from(permissions: u32) -> Mode {
    Mode::from_raw_mode(permissions as _)
}
