//! Puts paths back on the disk, for `belay restore`. Everything is unpacked and checked before any path changes.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use belay_wire::replace::{Action, IS_WHOLE, Step};

use crate::unpack::{remove, unpack};

const SPARE: &str = "/.belay-restore";

pub(crate) fn replace(input: impl Read, steps: &[Step]) -> io::Result<()> {
    let spare = Path::new(SPARE);
    let run = || {
        unpack(input, SPARE.as_bytes())?;
        fs::remove_file(spare.join(IS_WHOLE))?;
        check_mounts(steps)?;
        steps.iter().enumerate().try_for_each(|(index, step)| {
            take(step, &spare.join(index.to_string())).map_err(|error| {
                io::Error::other(format!("cannot restore {}: {error}", path(step).display()))
            })
        })
    };
    remove(spare)?;
    run().and(remove(spare))
}

fn path(step: &Step) -> &Path {
    Path::new(OsStr::from_bytes(&step.path))
}

fn take(step: &Step, unpacked: &Path) -> io::Result<()> {
    match step.action {
        Action::Put => fs::rename(unpacked, path(step)),
        Action::Remove => remove(path(step)),
        Action::Own { mode, uid, gid } => {
            path(step).symlink_metadata().map(drop).or_else(|_| fs::create_dir(path(step)))?;
            chown(path(step), Some(uid), Some(gid))?;
            fs::set_permissions(path(step), Permissions::from_mode(mode))
        }
    }
}

/// Fails if a step would touch a mounted filesystem. The host sees only the disk, so files mounted over the disk appear
/// in no diff, and must not be deleted along with a directory.
fn check_mounts(steps: &[Step]) -> io::Result<()> {
    let table = fs::read("/proc/self/mounts")?;
    let points =
        table.split(|&byte| byte == b'\n').filter_map(|line| line.split(|&byte| byte == b' ').nth(1));
    for point in points.filter(|point| *point != b"/").map(unescape) {
        let collides = |step: &&Step| {
            path(step).starts_with(&point) || (step.action == Action::Remove && point.starts_with(path(step)))
        };
        if let Some(step) = steps.iter().find(collides) {
            let (path, point) = (path(step).display(), point.display());
            return Err(io::Error::other(format!(
                "{path} is not restored, since a filesystem is mounted at {point}"
            )));
        }
    }
    Ok(())
}

/// Decodes a path from the mount table, which writes some bytes as a backslash and three octal digits.
fn unescape(text: &[u8]) -> PathBuf {
    let mut parts = text.split(|&byte| byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsStr::from_bytes(&bytes).into()
}
