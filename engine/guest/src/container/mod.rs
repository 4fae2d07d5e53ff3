//! The guest agent as the init of a container.
//!
//! The process that the host starts creates a user namespace, and stays in a copy of the host's mounts. Its child is the
//! init, with all the other namespaces, and with a root that is built from the host's [`Layout`]. The init keeps its
//! privileges in the user namespace, which is why no program can trace it. Programs get none.

mod mounts;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use belay_wire::container::{Chore, Layout, Resident, Startup};
use belay_wire::{PROTOCOL, ToGuest, ToHost, frame};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{Pid, Signal, WaitOptions, getegid, geteuid, set_parent_process_death_signal, waitpid};
use rustix::thread::{CapabilitiesSecureBits, CapabilitySet, UnshareFlags, unshare_unsafe};

use self::mounts::Mounts;
use crate::agents::Agents;
use crate::children::Children;
use crate::link::Link;
use crate::network::Network;
use crate::requests::Requests;
use crate::sessions::{Sessions, Surroundings};
use crate::{processes, step_mark};

struct Container {
    mounts: Mounts,
    agents: Arc<Agents>,
    children: Arc<Children>,
    proc: File,
}

pub(crate) fn run(lock: &Path, mask: &Path) -> io::Result<ExitCode> {
    let channel = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    if let Err(failure) = start(&channel, lock, mask) {
        frame::write(&channel, &failure.0)?;
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}

/// Why the container did not start.
struct Failure(Startup);

impl<E: Into<io::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(Startup::Failed(error.into().to_string()))
    }
}

fn start(channel: &File, lock: &Path, mask: &Path) -> Result<(), Failure> {
    // After a killed supervisor, the earlier container may still be ending. Two must never use one layer.
    let lock = File::create(lock)?;
    lock.lock()?;
    enter_user_namespace(mask).map_err(|error| Failure(Startup::Forbidden(error.to_string())))?;
    frame::write(channel, &Startup::Ready)?;
    let mut messages = frame::Reader::new(channel);
    let Some(layout) = messages.read::<Layout>()? else { return Ok(()) };

    let others = UnshareFlags::NEWNET | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS | UnshareFlags::NEWPID;
    // Listing the ports walks the whole table of TCP sockets, and the host's takes milliseconds. A namespace gets a table
    // of its own only if its parent says so, which needs Linux 6.1.
    if unshare(UnshareFlags::NEWNET).is_ok() {
        let _ = fs::write("/proc/sys/net/ipv4/tcp_child_ehash_entries", "4096");
    }
    unshare(others).map_err(|error| Failure(Startup::Forbidden(error.to_string())))?;
    // SAFETY: this process has only one thread.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error().into()),
        0 => serve(channel, messages, layout, mask),
        // The kernel reports the init's end only when every process of the container is gone.
        init => {
            Ok(rustix::io::retry_on_intr(|| waitpid(Pid::from_raw(init), WaitOptions::empty())).map(drop)?)
        }
    }
}

fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: no caller unshares the table of file descriptors.
    Ok(unsafe { unshare_unsafe(flags) }?)
}

fn enter_user_namespace(mask: &Path) -> io::Result<()> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    // What the host mounts later would be writable, so it must not appear here.
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    Ok(mount("belay", mask, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=755")?)
}

/// The init's work. Returns when the host closes the channel, which ends every process.
fn serve(
    channel: &File,
    mut messages: frame::Reader<&File>,
    layout: Layout,
    mask: &Path,
) -> Result<(), Failure> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let pid = fs::read_link("/proc/self")?.to_str().and_then(|pid| pid.parse().ok());
    let host_mounts = OwnedFd::from(File::open("/proc/self/ns/mnt")?);
    unshare(UnshareFlags::NEWNS)?;
    withhold_privileges()?;
    rustix::system::sethostname(layout.hostname.as_bytes())?;
    // The container works without this setting, so a read-only `/proc/sys` is no error.
    let _ = fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    let _ = fs::write("/proc/sys/kernel/ns_last_pid", layout.last_pid.to_string());

    let link = Link::new(channel.try_clone()?);
    let (network, offline) = Network::start_if_possible(link.clone())?;
    let (mounts, skipped) = Mounts::enter(host_mounts, layout, mask)?;
    Arc::clone(&network).offer_ssh_agent()?;
    let (agents, children, proc) = (Arc::default(), Children::start(None), File::open("/proc")?);
    let container = Arc::new(Container {
        mounts,
        agents: Arc::clone(&agents),
        children: Arc::clone(&children),
        proc: proc.try_clone()?,
    });
    let requests = Requests::start(link.clone(), proc, agents, Arc::<Container>::clone(&container))?;
    let sessions = Arc::new(Sessions::new(link.clone(), children, container));
    frame::write(
        channel,
        &Startup::Started { pid: pid.ok_or(io::ErrorKind::InvalidData)?, offline, skipped },
    )?;

    while let Ok(Some(message)) = messages.read() {
        match message {
            ToGuest::Resume { marker, .. } => link.send(&ToHost::Resumed { marker, protocol: PROTOCOL }),
            ToGuest::Open { stream, task } => sessions.open(stream, task),
            ToGuest::Input { stream, input } => sessions.input(stream, input),
            ToGuest::Accept { connection, port } => network.accept(connection, port),
            ToGuest::Tcp { connection, segment } => network.receive(connection, segment),
            ToGuest::Answer { id, answer } => requests.answer(id, answer),
            // The other messages are for machines.
            _ => {}
        }
    }
    Ok(())
}

/// Makes sure that no program gains privileges, even if the user is root, and that none has the user's kernel keys.
/// Call this before the first thread starts, since threads inherit these settings.
fn withhold_privileges() -> io::Result<()> {
    rustix::thread::set_capabilities_secure_bits(
        CapabilitiesSecureBits::NO_ROOT | CapabilitiesSecureBits::NO_ROOT_LOCKED,
    )?;
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: without a name, this request reads no memory. It fails only where there are no keyrings to leave.
    unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, 0) };
    Ok(())
}

impl Surroundings for Container {
    fn prepare(&self) -> io::Result<()> {
        self.mounts.refresh()?;
        // This thread is about to use paths that programs control, so it must have no more rights than they have.
        let held = rustix::thread::capabilities(None)?;
        Ok(rustix::thread::set_capabilities(
            None,
            rustix::thread::CapabilitySets { effective: CapabilitySet::empty(), ..held },
        )?)
    }

    fn after_request(&self, command: &str, caller: Pid) -> io::Result<()> {
        if command == "__record" {
            self.agents.note(&self.proc, caller);
        }
        self.mounts.refresh()
    }

    fn do_chore(&self, chore: Chore, output: &mut dyn Write) -> io::Result<()> {
        match chore {
            Chore::Refresh => self.mounts.refresh(),
            Chore::Mount(mounts) => self.mounts.add(mounts),
            Chore::MountHomeAgain => self.mounts.mount_home_again(),
            Chore::List => {
                processes::with_parents(&self.proc).into_iter().try_for_each(|(process, parent)| {
                    let step = step_mark::read(&self.proc, process.pid);
                    let is_agent =
                        self.agents.has(&process) || (step.is_none() && self.children.has(process.pid));
                    frame::write(&mut *output, &Resident { process, parent, step, is_agent })
                })
            }
        }
    }
}

fn path(bytes: &[u8]) -> &Path {
    Path::new(<OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(bytes))
}
