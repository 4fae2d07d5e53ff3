//! Runs a program in a throwaway copy of a folder: a check, a diff driver, or a shell in the past.
//!
//! Scripts, links and Python environments hold absolute paths, which would lead the program to the live files. So it runs
//! in its own namespaces, in which the copy is mounted over the folder.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use belay_backends::container::readiness::advice_on_namespaces;
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::names::random;
use belay_base::path::path_bytes;
use belay_history::restore::write_copy::write_copy;
use belay_history::sandbox::Sandbox;
use belay_store::lock::{Access, Lock};
use belay_store::{Store, at, private_directory};
use belay_tree::handles;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{chdir, getegid, geteuid};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// The error that stands for any failure to set up the namespaces. Starting a program never gives this error.
const NOT_ISOLATED: Errno = Errno::NOLINK;

/// The user that root appears as in a sealed copy. Some programs refuse to run as root, and root could lift the seal.
const NOBODY: u32 = 65_534;

/// What a program in a copy can reach besides the copy.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    FilesAndNetwork,
    Files,
    /// It can read the host's other files, and cannot change them.
    Sealed,
}

/// A directory that stands in for a folder, and is deleted on drop.
pub struct FolderCopy {
    scratch: Scratch,
    root: PathBuf,
}

impl FolderCopy {
    pub fn empty(sandbox: &Sandbox) -> Result<Self> {
        let root = sandbox.current()?.folders()[0].spec.root.path().to_owned();
        Ok(Self { scratch: Scratch::new(&sandbox.engine.store)?, root })
    }

    /// Copies checkpoint `number`. Also returns notes for the user on what was not copied.
    pub fn of(sandbox: &Sandbox, number: CheckpointNumber) -> Result<(Self, Vec<String>)> {
        let (engine, folder, copy) =
            (&sandbox.engine, sandbox.current()?.folders().remove(0), Self::empty(sandbox)?);
        let _lease = engine.store.lease(&*engine.reporter)?;
        let notes = write_copy(
            engine,
            &folder,
            &folder.view(&engine.store, &sandbox.state(number)?)?,
            &copy.files(),
        )?;
        Ok((copy, notes))
    }

    /// Where the copy is, as seen from outside.
    pub fn files(&self) -> PathBuf {
        self.scratch.files()
    }

    /// Where the copy is, as its programs see it.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Makes `command` run in the copy, in `workdir`. Pass any error from starting it to [`check_isolated`].
    pub fn enclose(&self, command: &mut Command, workdir: &Path, reach: Reach) -> Result<()> {
        // A belay in there, such as a shell's recorder, would take the copy for the live folder. So it finds no store.
        command.env("PWD", self.root.join(workdir)).env("BELAY_HOME", self.scratch.path.join("store"));
        Namespaces::new([&self.files(), &self.root, &self.root.join(workdir)], reach)
            .doing("isolate the copy")?
            .apply_to(command);
        Ok(())
    }
}

/// Fails if `outcome` is the error of a program that could not be isolated, and so was not started.
pub fn check_isolated<T>(outcome: io::Result<T>) -> Result<io::Result<T>> {
    match outcome {
        Err(error) if Errno::from_io_error(&error) == Some(NOT_ISOLATED) => Err(not_isolated()),
        outcome => Ok(outcome),
    }
}

/// An AppArmor profile that lets `program` create user namespaces, and changes nothing else for it.
pub fn apparmor_profile(program: &Path) -> String {
    let path = program.display().to_string().replace('\\', r"\\").replace('"', "\\\"");
    format!(
        "abi <abi/4.0>,\ninclude <tunables/global>\n\nprofile belay \"{path}\" flags=(unconfined) {{\n  userns,\n}}\n"
    )
}

/// Tests whether this host can isolate a check from the live folder.
pub fn probe_isolation() -> Result<()> {
    let (root, mut command) = (std::env::temp_dir(), Command::new("/bin/sh"));
    Namespaces::new([&root; 3].map(PathBuf::as_path), Reach::Files)
        .doing("isolate a check")?
        .apply_to(&mut command);
    command.args(["-c", ":"]).status().map(drop).map_err(|_| not_isolated())
}

fn not_isolated() -> Error {
    Error::new(
        ErrorKind::Check,
        "there are no user namespaces here to keep a copy apart from the live folder",
    )
    .with_hint(advice_on_namespaces())
}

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

/// A directory in the store that is deleted on drop. If its process is killed, the next `Scratch::new` deletes it.
struct Scratch {
    path: PathBuf,
    _lock: Lock,
}

impl Scratch {
    fn new(store: &Store) -> Result<Self> {
        let parent = store.directory().join("checks");
        private_directory(&parent)?;
        let _alone =
            Lock::take(&store.lock_path("checks"), Access::Exclusive, &belay_base::progress::Silent)?;
        for path in std::fs::read_dir(&parent).map_err(at(&parent))?.flatten().map(|entry| entry.path()) {
            // An error is ignored, since the directory's owner may be deleting it at this moment.
            if let Ok(Some(lock)) = Lock::try_take(&path.join("lock"), Access::Exclusive) {
                drop(Self { path, _lock: lock });
            }
        }
        let path = parent.join(hex::encode(random::<8>()));
        private_directory(&path.join("files"))?;
        Ok(Self {
            _lock: Lock::take(&path.join("lock"), Access::Exclusive, &belay_base::progress::Silent)?,
            path,
        })
    }

    fn files(&self) -> PathBuf {
        self.path.join("files")
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = handles::remove_tree(&self.path);
    }
}
