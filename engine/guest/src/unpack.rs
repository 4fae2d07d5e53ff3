//! Unpacks a tar archive: a root filesystem, or what `belay cp` sends.

use std::error::Error;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub(crate) fn unpack(mut input: impl Read, into: &[u8]) -> io::Result<()> {
    let into = Path::new(OsStr::from_bytes(into));
    std::fs::create_dir_all(into)?;
    let mut archive = tar::Archive::new(&mut input);
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(true);
    archive.set_unpack_xattrs(true);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let kind = entry.header().entry_type();
        // Devices come from the kernel at each boot.
        if !(kind.is_character_special() || kind.is_block_special() || kind.is_fifo()) {
            entry.unpack_in(into).map_err(with_cause)?;
        }
    }
    io::copy(&mut input, &mut io::sink()).map(drop)
}

/// The tar crate's errors name the file, and keep the reason in their source.
fn with_cause(error: io::Error) -> io::Error {
    match std::iter::successors(error.source(), |&cause| cause.source()).last() {
        Some(cause) => io::Error::other(format!("{error}: {cause}")),
        None => error,
    }
}
