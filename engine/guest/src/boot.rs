//! From the initramfs to a mounted disk.

use std::ffi::CStr;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::mount::{MountFlags, mount, mount_move};

use crate::kernel;

const CGROUP: &str = "/sys/fs/cgroup/programs";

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
    fs::create_dir(CGROUP)?;
    let control = |name| OpenOptions::new().write(true).open(format!("{CGROUP}/{name}"));
    let system = System {
        channel,
        root: File::open("/disk")?,
        proc: File::open("/proc")?,
        random: OpenOptions::new().write(true).open("/dev/urandom")?,
        cgroup_members: control("cgroup.procs")?,
        cgroup_freeze: control("cgroup.freeze")?,
    };

    // Moving the mount, unlike a plain chroot, lets container runtimes pivot their root later.
    std::env::set_current_dir("/disk")?;
    mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    std::env::set_current_dir("/")?;
    if std::env::var_os(belay_wire::BARE_BOOT).is_none() {
        mount_kernel_filesystems()?;
        furnish()?;
    }
    Ok(system)
}

fn mount_kernel_filesystems() -> io::Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NOEXEC;
    mount_at("proc", "/proc", "proc", flags, c"")?;
    mount_at("sysfs", "/sys", "sysfs", flags, c"")?;
    mount_at("cgroup2", "/sys/fs/cgroup", "cgroup2", flags, c"")?;
    mount_at("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"mode=755")
}

/// What programs expect of a running Linux.
fn furnish() -> io::Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    mount_at("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, c"gid=5,mode=620,ptmxmode=666")?;
    mount_at("tmpfs", "/dev/shm", "tmpfs", flags, c"mode=1777")?;
    mount_at("tmpfs", "/run", "tmpfs", flags, c"mode=755")?;
    mount_at("tmpfs", "/run/lock", "tmpfs", flags, c"mode=1777")?;
    symlink("/proc/self/fd", "/dev/fd")?;
    for (number, name) in ["stdin", "stdout", "stderr"].into_iter().enumerate() {
        symlink(format!("/proc/self/fd/{number}"), format!("/dev/{name}"))?;
    }
    kernel::raise_loopback()
}

fn mount_at(source: &str, target: &str, kind: &str, flags: MountFlags, options: &CStr) -> io::Result<()> {
    fs::create_dir_all(target)?;
    Ok(mount(source, target, kind, flags, options)?)
}

/// Devices appear a moment after their modules load.
fn when_present<T>(what: &str, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::NotFound && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(2));
            }
            result => return result.map_err(|error| io::Error::other(format!("{what}: {error}"))),
        }
    }
}
