//! Swaps two entries of a directory, on any filesystem, and never overwrites a file that another process has created.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use belay_base::fault;
use belay_base::sys::files::{self, Rename};
use belay_tree::handles;
use bstr::BString;
use rustix::fs::{AtFlags, FileType, Mode, linkat, mkdirat, renameat, unlinkat};
use rustix::io::Errno;

use crate::attributes;

/// A directory, and a name in it.
type Place<'a> = (&'a OwnedFd, &'a [u8]);

/// Swaps the entries `name` and `spare`. Either may be missing. Calling this again reverses the swap.
pub(crate) fn exchange(directory: &OwnedFd, name: &[u8], spare: &[u8]) -> io::Result<()> {
    let rename = |from: &[u8], to: &[u8], flags| {
        files::rename((directory.as_fd(), from), (directory.as_fd(), to), flags)
    };
    fault::point("file.swap")?;
    let exists = |name: &[u8]| handles::stat(directory, name).is_ok();
    loop {
        let outcome = match (exists(name), exists(spare)) {
            (false, false) => Ok(()),
            (true, true) => rename(name, spare, Rename::Exchange),
            (true, false) => rename(name, spare, Rename::NoReplace),
            (false, true) => rename(spare, name, Rename::NoReplace),
        };
        match outcome {
            // Another process has just created or deleted one of the entries, so try again.
            Err(Errno::EXIST | Errno::NOENT) => {}
            // The filesystem supports no rename flags, or is an overlay that cannot move this directory.
            Err(Errno::INVAL | Errno::OPNOTSUPP | Errno::XDEV) => {
                let third = halfway(spare);
                let steps = [(name, &third[..]), (spare, name), (&third[..], spare)];
                let mut present = steps.into_iter().filter(|(from, _)| exists(from));
                return present.try_for_each(|(from, to)| move_to_free((directory, from), (directory, to)));
            }
            outcome => return Ok(outcome?),
        }
    }
}

/// The temporary name for an exchange that takes several renames. If the name exists, such an exchange failed halfway.
pub(crate) fn halfway(spare: &[u8]) -> BString {
    [spare, b"~"].concat().into()
}

/// Renames a file to another spelling of its name, such as another case. It goes by way of `spare`, because a
/// filesystem that treats both spellings as one name may ignore a direct rename.
pub(crate) fn respell(directory: &OwnedFd, [from, spare, to]: [&[u8]; 3]) -> io::Result<()> {
    let rename = |from, to| move_to_free((directory, from), (directory, to));
    rename(from, spare).and_then(|()| rename(spare, to).or_else(|error| rename(spare, from).and(Err(error))))
}

/// Renames `from` to `to`. Fails if `to` exists.
fn move_to_free(from: Place, to: Place) -> io::Result<()> {
    let outcome = match files::rename((from.0.as_fd(), from.1), (to.0.as_fd(), to.1), Rename::NoReplace) {
        Err(Errno::INVAL | Errno::OPNOTSUPP) => rename_over_placeholder(from, to),
        outcome => outcome.map_err(io::Error::from),
    };
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => move_in_pieces(from, to),
        outcome => outcome,
    }
}

/// Renames without overwriting, on a filesystem that lacks `RENAME_NOREPLACE`. It creates `to` first, which on every
/// filesystem fails if the name exists.
fn rename_over_placeholder(from: Place, to: Place) -> io::Result<()> {
    let is_directory = handles::kind(&handles::stat(from.0, from.1)?) == FileType::Directory;
    if is_directory {
        mkdirat(to.0, to.1, Mode::RWXU)?;
    } else {
        match linkat(from.0, from.1, to.0, to.1, AtFlags::empty()) {
            Ok(()) => return Ok(unlinkat(from.0, from.1, AtFlags::empty())?),
            // The filesystem has no hard links, or `to` exists.
            Err(_) => drop(handles::create_file(to.0, to.1)?),
        }
    }
    let flags = if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
    Ok(renameat(from.0, from.1, to.0, to.1).inspect_err(|_| _ = unlinkat(to.0, to.1, flags))?)
}

/// Moves a directory one entry at a time. overlayfs cannot rename a directory that exists in a lower layer, but it can
/// rename the files in the directory.
fn move_in_pieces(from: Place, to: Place) -> io::Result<()> {
    let source = handles::open_dir(from.0, from.1)?;
    let meta = handles::meta(&rustix::fs::fstat(&source)?, attributes::read(&source)?);
    handles::make_writable(&source)?;
    mkdirat(to.0, to.1, Mode::RWXU)?;
    let copy = handles::open_dir(to.0, to.1)?;
    handles::names(&source)?.iter().try_for_each(|name| move_to_free((&source, name), (&copy, name)))?;
    attributes::write(&copy, &meta)?;
    Ok(unlinkat(from.0, from.1, AtFlags::REMOVEDIR)?)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_plain_rename_replaces_nothing() {
        let scratch = tempfile::tempdir().unwrap();
        let (path, directory) =
            (|name| scratch.path().join(name), fs::File::open(scratch.path()).unwrap().into());
        fs::write(path("staged"), "old").and(fs::write(path("just made"), "mine")).unwrap();
        fs::create_dir(path("staged directory")).and(fs::create_dir(path("empty"))).unwrap();
        let rename = |from: &str, to: &str| {
            rename_over_placeholder((&directory, from.as_bytes()), (&directory, to.as_bytes()))
                .map_err(|error| error.kind())
        };
        assert_eq!(rename("staged", "just made"), Err(io::ErrorKind::AlreadyExists));
        assert_eq!(rename("staged directory", "empty"), Err(io::ErrorKind::AlreadyExists));
        assert_eq!(rename("staged", "free").and(rename("staged directory", "free too")), Ok(()));
        assert_eq!(
            ["just made", "free"].map(|name| fs::read_to_string(path(name)).unwrap()),
            ["mine", "old"]
        );
        assert_eq!(handles::names(&directory).unwrap(), ["empty", "free", "free too", "just made"]);
    }
}
