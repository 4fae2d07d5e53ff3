//! Raises inotify events in the guest for the host's changes.
//!
//! The kernel raises such an event only for a call that a program makes. So a thread makes the call that would have had
//! the same effect, and its FUSE requests are answered here or turned into ones that only read. Nothing changes on the
//! host.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;

use belay_wire::fuse::{self, Attr, Change, ChangeKind, EntryOut, Header, opcode};
use rustix::fs::{self as sys, AtFlags, FileType, Mode, OFlags, ResolveFlags, Timespec, Timestamps};
use zerocopy::IntoBytes;

use crate::lock;

/// The host never gives out this node id, nor the one below.
const NO_NODE: u64 = u64::MAX >> 1;

/// The call that the echoing thread is making.
pub(super) struct Pretence {
    pub thread: u32,
    kind: ChangeKind,
    node: u64,
    /// Whether the kernel has taken the made-up file for the name.
    has_looked_up: bool,
}

pub(super) enum Handling {
    Answer(Result<Vec<u8>, i32>),
    /// The host gets this opcode and this body.
    Ask(u32, Vec<u8>),
}

impl Pretence {
    pub(super) fn handle(&mut self, header: &Header, body: &[u8]) -> Handling {
        let name_at = |offset: usize| {
            let name = body.get(offset..).unwrap_or_default().split_inclusive(|&byte| byte == 0).next();
            Handling::Ask(opcode::LOOKUP, name.unwrap_or_default().to_vec())
        };
        match (header.opcode, self.kind) {
            (opcode::LOOKUP, ChangeKind::Created { .. }) => Handling::Answer(Err(libc::ENOENT)),
            (opcode::LOOKUP, ChangeKind::Removed { is_directory, is_gone }) => {
                self.has_looked_up = true;
                // The kernel would cut a real file to this made-up size, and never again use a real directory.
                let node =
                    if is_gone && !is_directory { self.node } else { NO_NODE - u64::from(is_directory) };
                let kind = if is_directory { libc::S_IFDIR } else { libc::S_IFREG };
                let attr = Attr { inode: node, mode: kind | 0o700, links: 1, ..Attr::default() };
                Handling::Answer(Ok(EntryOut { node, attr, ..EntryOut::default() }.as_bytes().to_vec()))
            }
            (opcode::UNLINK | opcode::RMDIR, _) if self.has_looked_up => Handling::Answer(Ok(Vec::new())),
            (opcode::MKNOD, _) => name_at(size_of::<fuse::MknodIn>()),
            (opcode::MKDIR, _) => name_at(size_of::<fuse::MkdirIn>()),
            (opcode::SYMLINK, _) => name_at(0),
            (opcode::SETATTR, _) => Handling::Ask(opcode::GETATTR, Vec::new()),
            (opcode::OPEN, _) => Handling::Ask(opcode::OPEN, [0_u32; 2].as_bytes().to_vec()),
            (opcode::LOOKUP | opcode::GETATTR, _) => Handling::Ask(header.opcode, body.to_vec()),
            (opcode::GETXATTR, _) => Handling::Answer(Err(libc::EOPNOTSUPP)),
            (opcode::FLUSH, _) => Handling::Answer(Ok(Vec::new())),
            _ => Handling::Answer(Err(libc::EPERM)),
        }
    }
}

/// The inode numbers on the filesystem of `root` that any program watches.
pub(super) fn watched(root: &File) -> HashSet<u64> {
    let device = root.metadata().map(|found| found.dev()).unwrap_or_default();
    let device = format!("sdev:{:x}", sys::major(device) << 20 | sys::minor(device));
    let entries = |path: &Path| fs::read_dir(path).into_iter().flatten().flatten();
    let processes = entries(Path::new("/proc")).filter(|own| own.file_name().as_bytes()[0].is_ascii_digit());
    let mut all = HashSet::new();
    // Only a kernel's thread has no program.
    for process in processes.map(|own| own.path()).filter(|own| own.join("exe").read_link().is_ok()) {
        let is_inotify = |own: &fs::DirEntry| {
            own.path().read_link().is_ok_and(|to| to.as_os_str() == "anon_inode:inotify")
        };
        for descriptor in entries(&process.join("fd")).filter(is_inotify) {
            let text =
                fs::read_to_string(process.join("fdinfo").join(descriptor.file_name())).unwrap_or_default();
            let lines = text.lines().filter(|line| line.split(' ').any(|field| field == device));
            let numbers =
                lines.filter_map(|line| line.split(' ').find_map(|field| field.strip_prefix("ino:")));
            all.extend(numbers.filter_map(|number| u64::from_str_radix(number, 16).ok()));
        }
    }
    all
}

/// Makes the call for one change. If it fails, the host has changed the path again, and that has its own event.
pub(super) fn raise(
    root: &File,
    mut device: &File,
    pretence: &Mutex<Option<Pretence>>,
    change: &Change,
) -> rustix::io::Result<()> {
    let path = Path::new(OsStr::from_bytes(&change.path));
    let (name, above) = (path.file_name().unwrap_or_default(), Path::new(".").join(path.with_file_name("")));
    // A link or another mount could lead to a filesystem on which the call has its real effect.
    let inside = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    let open = |parent: &dyn std::os::fd::AsFd, path: &Path, flags| {
        sys::openat2(parent, path, flags | OFlags::CLOEXEC, Mode::empty(), inside)
    };
    let parent = open(root, &above, OFlags::PATH | OFlags::DIRECTORY)?;
    let file = || open(&parent, Path::new(name), OFlags::PATH | OFlags::NOFOLLOW);
    let touch = |file: &OwnedFd, last_access| {
        let times = Timestamps {
            last_access: Timespec { tv_sec: 0, tv_nsec: last_access },
            last_modification: Timespec { tv_sec: 0, tv_nsec: sys::UTIME_NOW },
        };
        sys::utimensat(file, "", &times, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW)
    };
    let call = || match change.kind {
        ChangeKind::Removed { is_directory, .. } => {
            sys::unlinkat(&parent, name, if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() })
        }
        ChangeKind::Created { mode } => match FileType::from_raw_mode(mode) {
            FileType::Directory => sys::mkdirat(&parent, name, Mode::RWXU),
            FileType::Symlink => sys::symlinkat(".", &parent, name),
            kind => sys::mknodat(&parent, name, kind, Mode::RWXU, 0),
        },
        // Setting only the modification time raises the event of a write.
        ChangeKind::Written { mode } => touch(&file()?, sys::UTIME_OMIT).and_then(|()| match mode & 0o111 {
            0 => open(&parent, Path::new(name), OFlags::WRONLY | OFlags::NONBLOCK).map(drop),
            // No program could run a file while it is open for writing.
            _ => Ok(()),
        }),
        ChangeKind::Touched => touch(&file()?, sys::UTIME_NOW),
    };
    if matches!(change.kind, ChangeKind::Created { .. } | ChangeKind::Removed { .. }) {
        // The write fails if the kernel has not cached the name.
        let _ = device.write(&fuse::expiry(change.directory, name.as_bytes()));
    }
    let (thread, node) = (rustix::thread::gettid().as_raw_pid() as u32, change.node.unwrap_or(NO_NODE));
    *lock(pretence) = Some(Pretence { thread, kind: change.kind, node, has_looked_up: false });
    let outcome = call();
    *lock(pretence) = None;
    outcome
}
