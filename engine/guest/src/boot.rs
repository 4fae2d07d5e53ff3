//! Boots the guest, from the initramfs to a mounted disk.

use std::ffi::CStr;
use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use belay_wire::inside::{AGENTS, BASHRC, PROGRAM};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount, mount_move, mount_remount};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::modules;

/// Handles opened once, which keep working after a program deletes or unmounts their paths.
pub(crate) struct System {
    pub(crate) channel: File,
    pub(crate) root: File,
    pub(crate) proc: File,
    pub(crate) random: File,
    pub(crate) cgroup_members: File,
    pub(crate) cgroup_freeze: File,
}

pub(crate) fn start() -> io::Result<System> {
    mount_kernel_filesystems()?;
    let mut modules: Vec<PathBuf> = fs::read_dir("/modules")?.flatten().map(|entry| entry.path()).collect();
    modules.sort();
    for module in modules {
        rustix::system::finit_module(File::open(&module)?, c"", 0)?;
        fs::remove_file(module)?;
    }
    let channel = when_present("the channel", || {
        let port = fs::read_dir("/sys/class/virtio-ports")?.next().ok_or(io::ErrorKind::NotFound)??;
        OpenOptions::new().read(true).write(true).open(PathBuf::from("/dev").join(port.file_name()))
    })?;
    when_present("the disk", || mount_at("/dev/vda", "/disk", "ext4", MountFlags::NOATIME, c""))?;
    let (cgroup_members, cgroup_freeze) = make_cgroup()?;
    fs::write("/proc/sys/kernel/modprobe", modules::PROGRAM)?;
    // The guest agent holds a socket for each connection, and programs inherit this limit.
    setrlimit(Resource::Nofile, Rlimit { current: Some(1 << 16), maximum: Some(1 << 20) })?;
    Ok(System {
        channel,
        root: File::open("/disk")?,
        proc: File::open("/proc")?,
        random: OpenOptions::new().write(true).open("/dev/urandom")?,
        cgroup_members,
        cgroup_freeze,
    })
}

/// Creates the cgroup for programs. Returns the control files that add a process to it and that freeze it.
///
/// Programs see the `programs` cgroup as the root, so the cgroups that container runtimes create are frozen with it.
/// Programs run one level down, in `main`, because a cgroup with members cannot delegate controllers.
fn make_cgroup() -> io::Result<(File, File)> {
    let control = |path: &str| OpenOptions::new().write(true).open(format!("/sys/fs/cgroup/{path}"));
    fs::create_dir_all("/sys/fs/cgroup/programs/main")?;
    for controller in fs::read_to_string("/sys/fs/cgroup/cgroup.controllers")?.split_whitespace() {
        control("cgroup.subtree_control")?.write_all(format!("+{controller}").as_bytes())?;
    }
    let mut outside = control("cgroup.procs")?;
    let files = (control("programs/main/cgroup.procs")?, control("programs/cgroup.freeze")?);
    control("programs/cgroup.procs")?.write_all(b"0")?;
    // SAFETY: a new cgroup namespace changes no descriptor and no memory.
    unsafe { unshare_unsafe(UnshareFlags::NEWCGROUP) }?;
    outside.write_all(b"0")?;
    Ok(files)
}

pub(crate) fn enter_disk() -> io::Result<()> {
    // Moving the mount, unlike a plain chroot, lets container runtimes pivot their root later.
    std::env::set_current_dir("/disk")?;
    mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    std::env::set_current_dir("/")?;
    if std::env::var_os(belay_wire::BARE_BOOT).is_none() {
        mount_kernel_filesystems()?;
        mount_runtime_filesystems()?;
    }
    Ok(())
}

fn mount_kernel_filesystems() -> io::Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NOEXEC;
    mount_at("proc", "/proc", "proc", flags, c"")?;
    mount_at("sysfs", "/sys", "sysfs", flags, c"")?;
    mount_at("cgroup2", "/sys/fs/cgroup", "cgroup2", flags, c"")?;
    mount_at("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"mode=755")
}

/// Sets up the mounts and device files that programs expect of a running Linux.
fn mount_runtime_filesystems() -> io::Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    mount_at("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, c"gid=5,mode=620,ptmxmode=666")?;
    mount_at("tmpfs", "/dev/shm", "tmpfs", flags, c"mode=1777")?;
    mount_at("mqueue", "/dev/mqueue", "mqueue", flags, c"")?;
    let shipped = directories_below(Path::new("/run"));
    mount_at("tmpfs", "/run", "tmpfs", flags, c"mode=755")?;
    // Recreate the image's directories under /run. A service that does not run as root could not create them.
    for (path, found) in shipped {
        fs::create_dir(&path)?;
        chown(&path, Some(found.uid()), Some(found.gid()))?;
        fs::set_permissions(&path, found.permissions())?;
    }
    mount_at("tmpfs", "/run/lock", "tmpfs", flags, c"mode=1777")?;
    offer_client()?;
    symlink("/proc/self/fd", "/dev/fd")?;
    for (number, name) in ["stdin", "stdout", "stderr"].into_iter().enumerate() {
        symlink(format!("/proc/self/fd/{number}"), format!("/dev/{name}"))?;
    }
    // The kernel creates these devices for root only. On a usual system, udev makes them accessible to everyone.
    ["/dev/fuse", "/dev/net/tun"]
        .iter()
        .try_for_each(|path| fs::set_permissions(path, Permissions::from_mode(0o666)))
}

/// Installs the `belay` command on a read-only mount. If a program could delete it, hooks would save nothing.
fn offer_client() -> io::Result<()> {
    let directory = PROGRAM.trim_end_matches("/belay");
    fs::create_dir_all(AGENTS)?;
    mount_at("tmpfs", directory, "tmpfs", MountFlags::NODEV, c"mode=755")?;
    fs::copy("/proc/self/exe", PROGRAM)?;
    fs::write(BASHRC, format!("[ -r ~/.bashrc ] && . ~/.bashrc\neval \"$({PROGRAM} shell-init bash)\"\n"))?;
    Ok(mount_remount(directory, MountFlags::RDONLY | MountFlags::NODEV, "")?)
}

/// Lists the directories under `top` recursively, each parent before its children.
fn directories_below(top: &Path) -> Vec<(PathBuf, Metadata)> {
    let entries = fs::read_dir(top).into_iter().flatten().flatten();
    let own =
        entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok().filter(Metadata::is_dir)?)));
    own.flat_map(|(path, found)| [vec![(path.clone(), found)], directories_below(&path)].concat()).collect()
}

fn mount_at(source: &str, target: &str, kind: &str, flags: MountFlags, options: &CStr) -> io::Result<()> {
    fs::create_dir_all(target)?;
    Ok(mount(source, target, kind, flags, options)?)
}

/// Retries `attempt` until a device is ready. A device appears shortly after its module loads, and its file appears
/// shortly before it can be opened.
fn when_present<T>(what: &str, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + Duration::from_secs(30);
    let is_early = |error: &io::Error| {
        error.kind() == io::ErrorKind::NotFound
            || Errno::from_io_error(error).is_some_and(|code| [Errno::NXIO, Errno::NODEV].contains(&code))
    };
    loop {
        match attempt() {
            Err(error) if is_early(&error) && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(2));
            }
            result => return result.map_err(|error| io::Error::other(format!("{what}: {error}"))),
        }
    }
}
