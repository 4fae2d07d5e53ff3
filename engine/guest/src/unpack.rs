//! Unpacks a tar archive: a layer of an image, or what `belay cp` or `belay restore` sends.

use std::collections::HashSet;
use std::error::Error;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use belay_wire::replace::ATTRIBUTES;
use rustix::fs::{CWD, FileType, Mode, XattrFlags};
use tar::{Archive, Entry};

const WHITEOUT: &[u8] = b".wh.";
/// After the whiteout prefix, this name deletes everything that earlier layers put in the directory.
const OPAQUE: &[u8] = b".wh..opq";

pub(crate) fn unpack(input: impl Read, into: &[u8]) -> io::Result<()> {
    let into = Path::new(OsStr::from_bytes(into));
    fs::create_dir_all(into)?;
    each_entry(input, |entry| write(entry, into))
}

/// Applies an OCI layer to the root. A whiteout deletes only files from earlier layers, wherever it comes in this
/// layer's archive.
pub(crate) fn apply_layer(input: impl Read) -> io::Result<()> {
    let mut written: HashSet<PathBuf> = HashSet::new();
    each_entry(input, |entry| {
        let path = place(entry, Path::new("/"))?;
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
        match name.as_bytes().strip_prefix(WHITEOUT) {
            Some(OPAQUE) => empty(parent, &written),
            Some(b"" | b"." | b"..") => Ok(()),
            Some(name) => hide(&parent.join(OsStr::from_bytes(name)), &written),
            None => {
                let is_directory = entry.header().entry_type().is_dir();
                if path.symlink_metadata().is_ok_and(|old| !(old.is_dir() && is_directory)) {
                    remove(&path)?;
                }
                path.ancestors().take_while(|&above| written.insert(above.to_owned())).for_each(drop);
                write(entry, Path::new("/"))
            }
        }
    })
}

fn each_entry<R: Read>(input: R, mut visit: impl FnMut(&mut Entry<R>) -> io::Result<()>) -> io::Result<()> {
    let mut archive = Archive::new(input);
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(rustix::process::geteuid().is_root());
    archive.entries()?.try_for_each(|entry| visit(&mut entry?))?;
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)
}

fn place(entry: &Entry<impl Read>, into: &Path) -> io::Result<PathBuf> {
    let path = entry.path()?;
    if path.components().any(|part| part == Component::ParentDir) {
        return Err(io::Error::other(format!("{} climbs out of the archive", path.display())));
    }
    Ok(into
        .components()
        .chain(path.components().filter(|part| matches!(part, Component::Normal(_))))
        .collect())
}

fn write(entry: &mut Entry<impl Read>, into: &Path) -> io::Result<()> {
    let (kind, path) = (entry.header().entry_type(), place(entry, into)?);
    // Skip device files. The kernel creates them at each boot.
    if kind.is_character_special() || kind.is_block_special() {
        return Ok(());
    }
    if kind.is_fifo() {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        return Ok(rustix::fs::mknodat(
            CWD,
            &path,
            FileType::Fifo,
            Mode::from_raw_mode(entry.header().mode()?),
            0,
        )?);
    }
    entry.unpack_in(into).map_err(with_cause)?;
    for extension in entry.pax_extensions()?.into_iter().flatten().flatten() {
        if extension.key() == Ok(ATTRIBUTES) {
            return set_attributes(&path, extension.value().unwrap_or_default());
        }
        if let Some(name) = extension.key_bytes().strip_prefix(b"SCHILY.xattr.") {
            // Ignore errors: archives can carry attributes from other systems, which Linux does not support.
            let _ = rustix::fs::lsetxattr(&path, name, extension.value_bytes(), XattrFlags::empty());
        }
    }
    Ok(())
}

/// Replaces all extended attributes of `path` with `listed`, which has the format described at [`ATTRIBUTES`].
fn set_attributes(path: &Path, listed: &str) -> io::Result<()> {
    let mut names = vec![0_u8; 64 << 10];
    let length = rustix::fs::llistxattr(path, &mut names[..])?;
    for name in names[..length].split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        rustix::fs::lremovexattr(path, name)?;
    }
    for (name, value) in listed.split(' ').filter_map(|pair| pair.split_once('=')) {
        let [name, value] = [name, value].map(|text| hex::decode(text).map_err(io::Error::other));
        rustix::fs::lsetxattr(path, name?, &value?, XattrFlags::empty())?;
    }
    Ok(())
}

fn hide(path: &Path, written: &HashSet<PathBuf>) -> io::Result<()> {
    if written.contains(path) { empty(path, written) } else { remove(path) }
}

fn empty(directory: &Path, written: &HashSet<PathBuf>) -> io::Result<()> {
    if !directory.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        return Ok(());
    }
    fs::read_dir(directory)?.try_for_each(|entry| hide(&entry?.path(), written))
}

pub(crate) fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

/// Adds the root cause to an error's message. The tar crate's errors name the file, and keep the reason in `source`.
fn with_cause(error: io::Error) -> io::Error {
    match std::iter::successors(error.source(), |&cause| cause.source()).last() {
        Some(cause) => io::Error::other(format!("{error}: {cause}")),
        None => error,
    }
}
