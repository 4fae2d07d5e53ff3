//! The host folder of a mount. Every path is opened whole by the kernel, which is told to follow no link.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

use belay_base::path::TreePath;
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags, {self as sys},
};
use rustix::io::{Errno, Result};

pub(super) const SET_ID: u32 = 0o6000;

pub(super) struct Confined {
    /// It has no links in it.
    pub(super) root: PathBuf,
    pub(super) is_read_only: bool,
    /// belay's own store and settings.
    pub(super) hidden: Vec<TreePath>,
}

impl Confined {
    /// A handle that only names what is at `path`, so that getting it opens no device and waits on no pipe.
    pub(super) fn find(&self, path: &TreePath) -> Result<File> {
        let open = || self.open(path);
        self.insist(&[&path.parent().unwrap_or_default()], open)
    }

    /// Does something to the entries of directories. `paths` are those entries.
    pub(super) fn change<const N: usize, T>(
        &self,
        paths: [&TreePath; N],
        change: impl Fn([(&File, &[u8]); N]) -> Result<T>,
    ) -> Result<T> {
        self.check_writable()?;
        if paths.iter().any(|path| self.is_hidden(path)) {
            return Err(Errno::PERM);
        }
        self.insist(&paths, || {
            let parents = paths.iter().map(|path| self.open(&path.parent().ok_or(Errno::INVAL)?));
            let parents = parents.collect::<Result<Vec<File>>>()?;
            change(std::array::from_fn(|index| (&parents[index], &**paths[index].name())))
        })
    }

    /// The way to what is hidden can only be made of new directories, and cannot be moved or removed.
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
        // The kernel does this at the first write, but not for root.
        if writable && mode & SET_ID != 0 {
            sys::fchmod(&file, Mode::from_raw_mode(mode & !SET_ID))?;
        }
        Ok(file)
    }

    /// Like [`insist`](Self::insist), for one open file.
    pub(super) fn insist_on<T>(&self, handle: &File, attempt: impl Fn() -> Result<T>) -> Result<T> {
        match attempt() {
            Err(Errno::ACCESS) if !self.is_read_only => {
                let _loan = handle.try_clone().ok().and_then(Loan::take);
                attempt()
            }
            outcome => outcome,
        }
    }

    /// Modes do not bind root in the guest. Where the owner's own bits are in the way, which the guest could
    /// change anyway, they are lifted for one more attempt.
    fn insist<T>(&self, paths: &[&TreePath], attempt: impl Fn() -> Result<T>) -> Result<T> {
        match attempt() {
            Err(Errno::ACCESS) if !self.is_read_only => {
                let mut way: Vec<TreePath> = paths.iter().flat_map(|path| path.ancestors()).collect();
                way.sort();
                let _loans: Vec<Loan> =
                    way.iter().filter_map(|path| Loan::take(self.open(path).ok()?)).collect();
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
            // The directory that was on the way is there no more.
            Err(Errno::LOOP | Errno::NOTDIR) => Err(Errno::NOENT),
            Err(error) => Err(error),
        }
    }
}

/// Permission that the owner has until this is dropped.
struct Loan(File, u32);

impl Loan {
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

impl Drop for Loan {
    fn drop(&mut self) {
        // It worked a moment ago, and there is nobody to tell.
        let _ = set_mode(&self.0, self.1);
    }
}

/// A path to the very thing that `handle` names. If that is a link, it is not followed.
pub(super) fn link(handle: &File) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}

pub(super) fn stat(handle: impl AsFd) -> Result<Statx> {
    sys::statx(handle, "", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS | StatxFlags::BTIME)
}

pub(super) fn set_mode(handle: &File, mode: u32) -> Result<()> {
    sys::chmod(link(handle), Mode::from_raw_mode(mode))
}
