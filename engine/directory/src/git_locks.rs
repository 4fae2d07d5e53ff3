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

/// What each one holds, so that one which a kill left behind is not taken for git's.
const MARK: &[u8] = b"belay\n";
const PATIENCE: Duration = Duration::from_secs(2);

/// They are removed when this is dropped.
#[derive(Default)]
pub struct GitLocks<'a>(Vec<(&'a OwnedFd, TreePath)>);

impl<'a> GitLocks<'a> {
    /// `path` is the lock's own, from `root`, which the sandbox has at `place`.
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
            // If this fails, git names the file.
            let _ = parent.map(|parent| unlinkat(parent, &**path.name(), AtFlags::empty()));
        }
    }
}

/// Removes the locks that a belay which was killed had meant to take. After a power cut they may be empty.
pub fn remove_stale(paths: &[BString]) {
    for path in paths.iter().map(|path| host_path(path)) {
        let is_small =
            path.symlink_metadata().is_ok_and(|found| found.is_file() && found.len() <= MARK.len() as u64);
        if is_small
            && std::fs::read(path).is_ok_and(|bytes| bytes == MARK || bytes.iter().all(|&byte| byte == 0))
        {
            // Taking it again says what is wrong.
            let _ = std::fs::remove_file(path);
        }
    }
}
