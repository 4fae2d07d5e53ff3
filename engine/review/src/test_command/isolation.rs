//! Runs a check in a copy of a folder.
//!
//! Scripts, links and Python environments hold absolute paths, which would lead a check to the live files. So the check
//! runs in its own namespaces, in which the copy is mounted over the folder.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use belay_base::error::{Context, Error, ErrorKind, Result, reason};
use belay_base::ids::CheckpointNumber;
use belay_base::names::random;
use belay_base::path::path_bytes;
use belay_engine::collect_output;
use belay_engine::collect_output::{KEPT_BYTES, Printed};
use belay_history::restore::write_copy::write_copy;
use belay_history::sandbox::Sandbox;
use belay_store::lock::{Access, Lock};
use belay_store::{Store, at, private_directory};
use belay_tracing::TraceContext;
use belay_tree::handles;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{chdir, getegid, geteuid};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::Check;

/// The error that stands for any failure to set up the namespaces. Starting a program never gives this error.
const NOT_ISOLATED: Errno = Errno::NOLINK;

/// Runs `check` in a copy of checkpoint `number`. Notices about the copy are shown only if `is_first` is true.
pub(super) fn check(
    sandbox: &Sandbox,
    number: CheckpointNumber,
    check: &Check,
    workdir: &Path,
    is_first: bool,
) -> Result<(i32, Printed)> {
    let (engine, folder) = (&sandbox.engine, sandbox.current()?.folders().remove(0));
    let (copy, root) = (Scratch::new(&engine.store)?, folder.spec.root.path());
    let lease = engine.store.lease(&*engine.reporter)?;
    let notes =
        write_copy(engine, &folder, &folder.view(&engine.store, &sandbox.state(number)?)?, &copy.files())?;
    drop(lease);
    let mut command = Command::new(&check.argv[0]);
    let trace = TraceContext::of(&tracing::Span::current()).map(|trace| trace.environment());
    command.args(&check.argv[1..]).envs(trace.unwrap_or_default()).env("PWD", root.join(workdir));
    Namespaces::new([&copy.files(), root, &root.join(workdir)], check.network)
        .doing("isolate the check")?
        .apply_to(&mut command);
    let outcome = collect_output::on_host(engine, command, &[], check.time_limit, KEPT_BYTES);
    if outcome.as_ref().is_err_and(|error| Errno::from_io_error(error) == Some(NOT_ISOLATED)) {
        return Err(not_isolated().within("the check was not run"));
    }
    notes.iter().filter(|_| is_first).for_each(|note| engine.reporter.notice(note));
    Ok(outcome.unwrap_or_else(|error| {
        let code = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
        (
            code,
            Printed {
                stderr: format!("{}: {}", check.argv[0].display(), reason(&error)),
                ..Printed::default()
            },
        )
    }))
}

/// Whether AppArmor denies user namespaces to programs without a profile, as on Ubuntu 24.04.
pub(crate) fn needs_apparmor_profile() -> bool {
    std::fs::read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
        .is_ok_and(|value| value.starts_with(b"1"))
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
    Namespaces::new([&root; 3].map(PathBuf::as_path), false).doing("isolate a check")?.apply_to(&mut command);
    command.args(["-c", ":"]).status().map(drop).map_err(|_| not_isolated())
}

fn not_isolated() -> Error {
    let hint = match needs_apparmor_profile() {
        true => "AppArmor denies them; `belay setup --apparmor` installs a profile for belay",
        false => {
            "allow this user to make user namespaces (sysctl user.max_user_namespaces), or use a machine"
        }
    };
    Error::new(ErrorKind::Check, "there are no user namespaces here to keep a check from the live folder")
        .with_hint(hint)
}

struct Namespaces {
    /// The copy, the live folder, and the check's working directory.
    paths: [CString; 3],
    maps: [String; 2],
    has_network: bool,
}

impl Namespaces {
    fn new(paths: [&Path; 3], has_network: bool) -> io::Result<Self> {
        let [copy, root, workdir] = paths.map(|path| CString::new(path_bytes(path)));
        let maps = [geteuid().as_raw(), getegid().as_raw()].map(|id| format!("{id} {id} 1"));
        Ok(Self { paths: [copy?, root?, workdir?], maps, has_network })
    }

    fn apply_to(self, command: &mut Command) {
        // SAFETY: `enter` makes only system calls, on strings that exist already.
        unsafe { command.pre_exec(move || self.enter().map_err(|_| NOT_ISOLATED.into())) };
    }

    fn enter(&self) -> rustix::io::Result<()> {
        let wanted =
            UnshareFlags::NEWNS | if self.has_network { UnshareFlags::empty() } else { UnshareFlags::NEWNET };
        // SAFETY: the flags do not unshare the file descriptor table.
        let unshare = |flags| unsafe { unshare_unsafe(flags) };
        if unshare(wanted).is_err() {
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
        chdir(&**workdir)?;
        if self.has_network { Ok(()) } else { raise_loopback() }
    }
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
