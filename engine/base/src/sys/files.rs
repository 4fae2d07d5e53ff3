//! The operations on files that systems do in different ways.

use std::fs::File;
use std::io;

use rustix::fs::{Mode, Stat};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use super::system::files::*;

/// Makes a file or a directory durable.
pub fn sync(file: &File) -> io::Result<()> {
    or_plain_sync(file, file.sync_all())
}

/// Like [`sync`], without the file's times.
pub fn sync_data(file: &File) -> io::Result<()> {
    or_plain_sync(file, file.sync_data())
}

/// On macOS, Rust syncs with `F_FULLFSYNC`, which network shares refuse.
fn or_plain_sync(file: &File, outcome: io::Result<()>) -> io::Result<()> {
    match outcome.as_ref().err().and_then(Errno::from_io_error) {
        Some(Errno::NOTSUP | Errno::NOTTY | Errno::INVAL) => Ok(rustix::fs::fsync(file)?),
        _ => outcome,
    }
}

/// Lets this process open many files. macOS starts with room for 256, and a scan holds one for each level of each thread.
pub fn allow_many_open() {
    /// The most that macOS grants.
    const ENOUGH: u64 = 10_240;
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < 1024) {
        // Without it, only large projects fail, and say why.
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit { current: Some(limit.maximum.map_or(ENOUGH, |most| most.min(ENOUGH))), ..limit },
        );
    }
}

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
