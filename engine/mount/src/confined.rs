//! Confines access to a mount's host folder. Each path is opened by one system call that follows no symlink.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;

use belay_base::path::TreePath;
use belay_wire::fuse::SET_ID;
use rustix::fs as sys;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags};
use rustix::io::{Errno, Result};

pub(super) struct Confined {
    /// The folder's path, which contains no symlinks.
    pub root: PathBuf,
    pub is_read_only: bool,
    /// The paths that the guest must not see: belay's own store and settings.
    pub hidden: Vec<TreePath>,
}

impl Confined {
    /// Returns an `O_PATH` handle for `path`. Getting such a handle opens no device and does not block on a pipe.
    pub(super) fn find(&self, path: &TreePath) -> Result<File> {
        let open = || self.open(path);
        self.retry_with_owner_access(&[&path.parent().unwrap_or_default()], open)
    }

    /// Creates, removes or renames directory entries: calls `change` with the parent and the name of each of `paths`.
    pub(super) fn change<const N: usize, T>(
        &self,
        paths: [&TreePath; N],
        change: impl Fn([(&File, &[u8]); N]) -> Result<T>,
    ) -> Result<T> {
        self.check_writable()?;
        if paths.iter().any(|path| self.is_hidden(path)) {
            return Err(Errno::PERM);
        }
        self.retry_with_owner_access(&paths, || {
            let parents = paths.iter().map(|path| self.open(&path.parent().ok_or(Errno::INVAL)?));
            let parents = parents.collect::<Result<Vec<File>>>()?;
            change(std::array::from_fn(|index| (&parents[index], &**paths[index].name())))
        })
    }

    /// Fails if `path` is hidden or lies above a hidden path. The guest may create a path above a hidden path only as a
    /// directory, and may not move or remove it.
    pub(super) fn check_movable(&self, path: &TreePath) -> Result<()> {
        if self.hidden.iter().any(|hidden| hidden.starts_with(path)) { Err(Errno::PERM) } else { Ok(()) }
    }

    pub(super) fn check_writable(&self) -> Result<()> {
        if self.is_read_only { Err(Errno::ROFS) } else { Ok(()) }
    }

    pub(super) fn is_gone(&self) -> bool {
        self.open(&TreePath::default()).is_err()
    }

    fn is_hidden(&self, path: &TreePath) -> bool {
        self.hidden.iter().any(|hidden| path.starts_with(hidden))
    }

    /// Opens the file or directory that `handle` names, even if it has been deleted.
    pub(super) fn reopen(&self, handle: &File, writable: bool) -> Result<File> {
        let mode = u32::from(stat(handle)?.stx_mode);
        if !matches!(FileType::from_raw_mode(mode), FileType::RegularFile | FileType::Directory) {
            return Err(Errno::PERM);
        }
        if writable {
            self.check_writable()?;
        }
        let access = if writable { OFlags::RDWR } else { OFlags::RDONLY };
        let flags = access | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let file = File::from(self.insist_on(handle, || sys::open(link(handle), flags, Mode::empty()))?);
        // Clear the set-id bits. The kernel clears them at the first write, but not for root.
        if writable && mode & SET_ID != 0 {
            sys::fchmod(&file, Mode::from_raw_mode(mode & !SET_ID))?;
        }
        Ok(file)
    }

    /// Like [`retry_with_owner_access`](Self::retry_with_owner_access), for one open file.
    pub(super) fn insist_on<T>(&self, handle: &File, attempt: impl Fn() -> Result<T>) -> Result<T> {
        match attempt() {
            Err(Errno::ACCESS) if !self.is_read_only => {
                let _loan = handle.try_clone().ok().and_then(TemporaryPermissions::take);
                attempt()
            }
            outcome => outcome,
        }
    }

    /// Runs `attempt`, and retries once if access is denied, because file modes do not restrict root in the guest. For
    /// the retry, the owner gets full access to `paths` and their ancestors. The guest could change those modes anyway.
    fn retry_with_owner_access<T>(&self, paths: &[&TreePath], attempt: impl Fn() -> Result<T>) -> Result<T> {
        match attempt() {
            Err(Errno::ACCESS) if !self.is_read_only => {
                let mut way: Vec<TreePath> = paths.iter().flat_map(|path| path.ancestors()).collect();
                way.sort();
                let _loans: Vec<TemporaryPermissions> =
                    way.iter().filter_map(|path| TemporaryPermissions::take(self.open(path).ok()?)).collect();
                attempt()
            }
            outcome => outcome,
        }
    }

    fn open(&self, path: &TreePath) -> Result<File> {
        if self.is_hidden(path) {
            return Err(Errno::NOENT);
        }
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        match sys::openat2(
            CWD,
            self.root.join(path.relative()),
            flags,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        ) {
            Ok(handle) => Ok(handle.into()),
            // A directory along the path has been replaced by a symlink or a file.
            Err(Errno::LOOP | Errno::NOTDIR) => Err(Errno::NOENT),
            Err(error) => Err(error),
        }
    }
}

/// Gives a file's owner extra permissions, and restores the old mode when dropped.
struct TemporaryPermissions(File, u32);

impl TemporaryPermissions {
    fn take(handle: File) -> Option<Self> {
        let mode = u32::from(stat(&handle).ok()?.stx_mode);
        let needed = match FileType::from_raw_mode(mode) {
            FileType::Directory => 0o700,
            FileType::RegularFile => 0o600,
            _ => return None,
        };
        (mode & needed != needed && set_mode(&handle, mode | needed).is_ok()).then_some(Self(handle, mode))
    }
}

impl Drop for TemporaryPermissions {
    fn drop(&mut self) {
        // Ignore errors: changing the mode worked a moment ago, and there is no caller to report to.
        let _ = set_mode(&self.0, self.1);
    }
}

/// A path in `/proc` for exactly the file that `handle` names. If that file is a symlink, it is not followed.
pub(super) fn link(handle: &File) -> String {
    belay_base::sys::linux::path_of(handle).display().to_string()
}

pub(super) fn stat(handle: impl AsFd) -> Result<Statx> {
    sys::statx(handle, "", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS | StatxFlags::BTIME)
}

pub(super) fn set_mode(handle: &File, mode: u32) -> Result<()> {
    sys::chmod(link(handle), Mode::from_raw_mode(mode))
}
