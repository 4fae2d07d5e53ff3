//! Starts a program in namespaces of its own, in which a copy is mounted over a folder.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{chdir, getegid, geteuid};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::path::path_bytes;
use crate::sys::copies::{NOT_ISOLATED, Reach};

/// The user that root appears as in a sealed copy. Some programs refuse to run as root, and root could lift the seal.
const NOBODY: u32 = 65_534;

struct Namespaces {
    /// The copy, the live folder, and the check's working directory.
    paths: [CString; 3],
    maps: [String; 2],
    reach: Reach,
}

impl Namespaces {
    fn new(paths: [&Path; 3], reach: Reach) -> io::Result<Self> {
        let [copy, root, workdir] = paths.map(|path| CString::new(path_bytes(path)));
        let inner = |id| if id == 0 && reach == Reach::Sealed { NOBODY } else { id };
        let maps = [geteuid().as_raw(), getegid().as_raw()].map(|id| format!("{} {id} 1", inner(id)));
        Ok(Self { paths: [copy?, root?, workdir?], maps, reach })
    }

    fn apply_to(self, command: &mut Command) {
        // SAFETY: `enter` makes only system calls, on strings that exist already.
        unsafe { command.pre_exec(move || self.enter().map_err(|_| NOT_ISOLATED.into())) };
    }

    fn enter(&self) -> rustix::io::Result<()> {
        let wanted = match self.reach {
            Reach::FilesAndNetwork => UnshareFlags::NEWNS,
            Reach::Files => UnshareFlags::NEWNS | UnshareFlags::NEWNET,
            Reach::Sealed => UnshareFlags::NEWNS | UnshareFlags::NEWNET | UnshareFlags::NEWIPC,
        };
        // SAFETY: the flags do not unshare the file descriptor table.
        let unshare = |flags| unsafe { unshare_unsafe(flags) };
        if self.reach == Reach::Sealed || unshare(wanted).is_err() {
            unshare(wanted | UnshareFlags::NEWUSER)?;
            let write = |path: &CStr, text: &str| {
                rustix::io::write(rustix::fs::open(path, OFlags::WRONLY, Mode::empty())?, text.as_bytes())
            };
            write(c"/proc/self/setgroups", "deny")?;
            write(c"/proc/self/uid_map", &self.maps[0])?;
            write(c"/proc/self/gid_map", &self.maps[1])?;
        }
        let [copy, root, workdir] = &self.paths;
        mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        mount_bind(&**copy, &**root)?;
        if self.reach == Reach::Sealed {
            set_read_only(c"/", true)?;
            set_read_only(root, false)?;
        }
        chdir(&**workdir)?;
        if self.reach == Reach::FilesAndNetwork { Ok(()) } else { raise_loopback() }
    }
}

/// Makes the mount at `path`, and all mounts below it, read-only or writable.
fn set_read_only(path: &CStr, is_read_only: bool) -> rustix::io::Result<()> {
    let (attr_set, attr_clr) =
        if is_read_only { (libc::MOUNT_ATTR_RDONLY, 0) } else { (0, libc::MOUNT_ATTR_RDONLY) };
    let change = libc::mount_attr { attr_set, attr_clr, propagation: 0, userns_fd: 0 };
    // SAFETY: the kernel reads a C string, and one `mount_attr` of the given size.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            libc::AT_FDCWD,
            path.as_ptr(),
            libc::AT_RECURSIVE,
            &change,
            size_of_val(&change),
        )
    };
    if result == 0 { Ok(()) } else { Err(Errno::PERM) }
}

/// Brings the loopback interface up, since a check may start its own server.
fn raise_loopback() -> rustix::io::Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as i16 },
    };
    request.ifr_name[..2].copy_from_slice(&[b'l', b'o'].map(|letter| letter as libc::c_char));
    // SAFETY: the kernel reads one `ifreq`, which this is.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) } == 0 {
        Ok(())
    } else {
        Err(Errno::PERM)
    }
}

/// Makes `command` run in `workdir`, with `copy` mounted over `folder`. Starting it may then fail with [`NOT_ISOLATED`].
pub fn enclose(command: &mut Command, [copy, folder, workdir]: [&Path; 3], reach: Reach) -> io::Result<()> {
    Namespaces::new([copy, folder, workdir], reach).map(|namespaces| namespaces.apply_to(command))
}
