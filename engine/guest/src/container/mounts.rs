//! Builds a container's mounts, and keeps its overlays up to date with the directories below them.
//!
//! Each mount is created detached, by a thread that sees the host's files, and is then attached inside. So the host's own
//! mounts are never in the container's namespace.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use belay_wire::container::{Layout, Mount, Source, Startup};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, fstat, mkdirat, mknodat, openat2};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, FsPickFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
    fsconfig_create, fsconfig_reconfigure, fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, fspick,
    move_mount, open_tree, unmount,
};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use super::{Failure, path, unshare};
use crate::lock;

const NO_DEVICES: u64 = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;

pub(super) struct Mounts {
    /// The mount namespace in which the host's files are visible.
    host: OwnedFd,
    home: PathBuf,
    attached: Mutex<Vec<Mount>>,
    /// Each overlay, and whether it is read-only.
    overlays: Mutex<Vec<(OwnedFd, bool)>>,
}

impl Mounts {
    /// Mounts everything, and makes it this process's root. Also returns why each skipped mount failed.
    pub(super) fn enter(host: OwnedFd, layout: Layout, mask: &Path) -> Result<(Self, Vec<String>), Failure> {
        let mounts = Self {
            host,
            home: path(&layout.home).into(),
            attached: layout.mounts.clone().into(),
            overlays: Mutex::default(),
        };
        let root = create(&Source::ReadOnly(mask.as_os_str().as_bytes().to_vec().into()))?;
        attach(&root, &open(mask)?)?;
        let skipped = mounts.mount_all(&root, &layout.mounts)?;
        for directory in &layout.directories {
            open_or_create(&root, path(directory), FileType::Directory)?;
        }
        rustix::process::fchdir(&root)?;
        rustix::process::pivot_root(".", ".")?;
        unmount(".", UnmountFlags::DETACH)?;
        std::env::set_current_dir("/")?;
        Ok((mounts, skipped))
    }

    /// An overlay keeps what it has looked up, even if the directories below it change. Remounting drops that.
    pub(super) fn refresh(&self) -> io::Result<()> {
        let flags = FsPickFlags::FSPICK_CLOEXEC | FsPickFlags::FSPICK_EMPTY_PATH;
        for (overlay, is_read_only) in &*lock(&self.overlays) {
            let context = fspick(overlay, "", flags)?;
            is_read_only.then(|| fsconfig_set_flag(&context, "ro")).transpose()?;
            fsconfig_reconfigure(context)?;
        }
        Ok(())
    }

    pub(super) fn mount_home_again(&self) -> io::Result<()> {
        let mut in_home = lock(&self.attached).clone();
        in_home.retain(|mount| path(&mount.at).starts_with(&self.home));
        self.mount_inside(&in_home)
    }

    pub(super) fn add(&self, mounts: Vec<Mount>) -> io::Result<()> {
        self.refresh()?;
        self.mount_inside(&mounts)?;
        let mut attached = lock(&self.attached);
        attached.retain(|old| !mounts.iter().any(|new| path(&old.at).starts_with(path(&new.at))));
        attached.extend(mounts);
        Ok(())
    }

    fn mount_inside(&self, mounts: &[Mount]) -> io::Result<()> {
        self.mount_all(&open(Path::new("/"))?, mounts).map(drop).map_err(|Failure(why)| match why {
            Startup::NoOverlay(why) | Startup::Failed(why) => io::Error::other(why),
            _ => io::ErrorKind::Other.into(),
        })
    }

    fn mount_all(&self, root: &OwnedFd, mounts: &[Mount]) -> Result<Vec<String>, Failure> {
        let create_all = || {
            unshare(UnshareFlags::FS)?;
            move_into_link_name_space(std::os::fd::AsFd::as_fd(&self.host), Some(LinkNameSpaceType::Mount))?;
            io::Result::Ok(Vec::from_iter(mounts.iter().map(|mount| create(&mount.source))))
        };
        let created = std::thread::scope(|scope| scope.spawn(create_all).join())
            .map_err(|_| io::ErrorKind::Other)??;
        let mut skipped = Vec::new();
        for (Mount { at, source, is_optional }, created) in mounts.iter().zip(created) {
            let mounted = created.and_then(|created| {
                let kind = FileType::from_raw_mode(fstat(&created)?.st_mode);
                attach(&created, &open_or_create(root, path(at), kind)?).map(|()| created)
            });
            let is_overlay = matches!(source, Source::Overlay { .. });
            match mounted.map_err(|error| format!("{}: {error}", path(at).display())) {
                Ok(mounted) => lock(&self.overlays).extend(
                    is_overlay.then_some((mounted, matches!(source, Source::Overlay { upper: None, .. }))),
                ),
                Err(why) if *is_optional => skipped.push(why),
                Err(why) if is_overlay => return Err(Failure(Startup::NoOverlay(why))),
                Err(why) => return Err(Failure(Startup::Failed(format!("cannot mount {why}")))),
            }
        }
        Ok(skipped)
    }
}

fn open(path: &Path) -> io::Result<OwnedFd> {
    Ok(openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

/// Opens `path` below `root`. If it is missing, creates it as a directory or an empty file, as `kind` asks.
fn open_or_create(root: &OwnedFd, path: &Path, kind: FileType) -> io::Result<OwnedFd> {
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
    let open = || openat2(root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve);
    if let (Err(rustix::io::Errno::NOENT), Some((parent, name))) =
        (open(), path.parent().zip(path.file_name()))
    {
        let parent = open_or_create(root, parent, FileType::Directory)?;
        match kind {
            FileType::Directory => mkdirat(parent, name, Mode::RWXU),
            _ => mknodat(parent, name, FileType::RegularFile, Mode::RUSR, 0),
        }?;
    }
    Ok(open()?)
}

fn attach(mount: &OwnedFd, point: &OwnedFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(mount, "", point, "", flags)?)
}

fn create(source: &Source) -> io::Result<OwnedFd> {
    match source {
        Source::ReadOnly(from) => bind(path(from), NO_DEVICES | libc::MOUNT_ATTR_RDONLY),
        Source::Writable(from) => bind(path(from), NO_DEVICES),
        // Read-only stops a change of the device's owner or mode, and not its use.
        Source::Device(from) => bind(path(from), libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_RDONLY),
        Source::New(kind, options) => new_filesystem(kind, options),
        Source::Overlay { lower, upper } => {
            // Directories are named by descriptor, since an option cannot hold every path.
            let mut all = lower.iter().map(|layer| open(path(layer))).collect::<io::Result<Vec<_>>>()?;
            if let Some([upper, work]) = upper {
                all.extend([open(path(upper))?, new_work_directory(path(work))?]);
            }
            let names =
                Vec::from_iter(all.iter().map(|layer| format!("/proc/self/fd/{}", layer.as_raw_fd())));
            let (lower, upper) = names.split_at(lower.len());
            let mut options =
                vec![("lowerdir".to_owned(), lower.join(":")), ("userxattr".to_owned(), String::new())];
            options.extend(["upperdir", "workdir"].map(str::to_owned).into_iter().zip(upper.iter().cloned()));
            new_filesystem("overlay", &options)
        }
    }
}

/// Mounting an overlay empties its work directory, so no two may have the same one.
fn new_work_directory(parent: &Path) -> io::Result<OwnedFd> {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let name = format!("/{}", NEXT.fetch_add(1, Ordering::Relaxed));
    open_or_create(&open(parent)?, name.as_ref(), FileType::Directory)
}

fn new_filesystem(kind: &str, options: &[(String, String)]) -> io::Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, "source", kind)?;
    for (name, value) in options {
        if value.is_empty() {
            fsconfig_set_flag(&context, name)
        } else {
            fsconfig_set_string(&context, name, value)
        }?;
    }
    fsconfig_create(&context)?;
    let restrictions = match kind {
        "devpts" => MountAttrFlags::MOUNT_ATTR_NOEXEC,
        "proc" => MountAttrFlags::MOUNT_ATTR_NOEXEC | MountAttrFlags::MOUNT_ATTR_NODEV,
        _ => MountAttrFlags::MOUNT_ATTR_NODEV,
    };
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, restrictions | MountAttrFlags::MOUNT_ATTR_NOSUID)?)
}

fn bind(from: &Path, attr_set: u64) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_EMPTY_PATH;
    let tree = open_tree(open(from)?, "", flags)?;
    let (change, reach) = (
        libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd: 0 },
        libc::AT_RECURSIVE | libc::AT_EMPTY_PATH,
    );
    // SAFETY: the kernel reads a C string, and one `mount_attr` of the given size.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            reach,
            &change,
            size_of_val(&change),
        )
    };
    if result == 0 { Ok(tree) } else { Err(io::Error::last_os_error()) }
}
