//! Reads and writes coding agents' login files, which the host preserves across a rewind.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;
use std::time::{Duration, SystemTime};

use belay_wire::inside::{AGENTS, Login, MAX_LOGIN};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

/// Reads the login files at `paths`, and skips those that are missing.
pub(crate) fn read(paths: Vec<String>) -> Vec<Login> {
    let read = |path: String| {
        let (file, mut content) = (open(&path, OFlags::RDONLY).ok()?, Vec::new());
        let found =
            file.metadata().ok().filter(|found| found.is_file() && found.len() <= MAX_LOGIN as u64)?;
        file.take(found.len()).read_to_end(&mut content).ok()?;
        Some(Login { path, content: content.into(), modified: found.mtime() as u64 })
    };
    paths.into_iter().filter_map(read).collect()
}

/// Writes a login file. If its directory is missing, the coding agent is not set up yet, and the file is skipped:
/// setting the agent up provides the login.
pub(crate) fn write(login: &Login) -> io::Result<()> {
    let parent = login.path.rsplit_once('/').map_or("", |(parent, _)| parent);
    let Ok(owner) = open(parent, OFlags::DIRECTORY).and_then(|parent| parent.metadata()) else {
        return Ok(());
    };
    let mut file = open(&login.path, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
    fchown(&file, Some(owner.uid()), Some(owner.gid()))?;
    file.write_all(&login.content)?;
    file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(login.modified))
}

/// Opens `path` under [`AGENTS`] without following symlinks. A link could lead to the frozen disk or mounts.
fn open(path: &str, flags: OFlags) -> io::Result<File> {
    let mode = if flags.contains(OFlags::CREATE) { Mode::RUSR | Mode::WUSR } else { Mode::empty() };
    let flags = flags | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(openat2(CWD, Path::new(AGENTS).join(path), flags, mode, ResolveFlags::NO_SYMLINKS)?.into())
}
