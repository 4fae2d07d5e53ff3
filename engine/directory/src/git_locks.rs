//! Git's own lock files, held while belay replaces refs, indexes and settings.

use std::io::{ErrorKind as IoKind, Write};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::fault;
use belay_base::path::{TreePath, host_path};
use belay_tree::handles;
use bstr::BString;
use rustix::fs::{AtFlags, unlinkat};

/// The contents of belay's lock files. They tell a lock that a killed belay left from a lock of git's.
const MARK: &[u8] = b"belay\n";
const PATIENCE: Duration = Duration::from_secs(2);

/// The git lock files that belay holds. They are deleted when this value is dropped.
#[derive(Default)]
pub struct GitLocks<'a>(Vec<(&'a OwnedFd, TreePath)>);

impl<'a> GitLocks<'a> {
    /// Creates the lock file at `path`, relative to `root`. `place` is the path of `root` in the sandbox, for messages.
    pub fn take(&mut self, (root, place): (&'a OwnedFd, &TreePath), path: &TreePath) -> Result<()> {
        let (shown, deadline) = (place.below(path), Instant::now() + PATIENCE);
        let action = format!("create {shown}");
        let parent = handles::open_below(root, &path.parent().unwrap_or_default()).doing(&action)?;
        fault::point("git.lock").doing(&action)?;
        loop {
            match handles::create_file(&parent, path.name()) {
                Ok(mut file) => {
                    self.0.push((root, path.clone()));
                    return file.write_all(MARK).doing(&action);
                }
                Err(error) if error.kind() != IoKind::AlreadyExists => return Err(error).doing(&action),
                Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(5)),
                Err(_) => {
                    return Err(Error::new(ErrorKind::FileInUse, format!("git is at work: {shown} exists"))
                        .with_hint("wait for it to end; if no git is running, delete that file"));
                }
            }
        }
    }
}

impl Drop for GitLocks<'_> {
    fn drop(&mut self) {
        for (root, path) in &self.0 {
            let parent = handles::open_below(root, &path.parent().unwrap_or_default());
            // Ignore errors. If the lock file stays, git's error message tells the user its path.
            let _ = parent.map(|parent| unlinkat(parent, &**path.name(), AtFlags::empty()));
        }
    }
}

/// Deletes the lock files among `paths` that a killed belay left. After a power cut they may be empty or hold zeros.
pub fn remove_stale(paths: &[BString]) {
    for path in paths.iter().map(|path| host_path(path)) {
        let is_small =
            path.symlink_metadata().is_ok_and(|found| found.is_file() && found.len() <= MARK.len() as u64);
        if is_small
            && std::fs::read(path).is_ok_and(|bytes| bytes == MARK || bytes.iter().all(|&byte| byte == 0))
        {
            // Ignore errors. If the lock file stays, the next attempt to take the lock reports it.
            let _ = std::fs::remove_file(path);
        }
    }
}
