//! Starts and ends the guest agent that is a container's first process.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::path::{host_path, path_bytes};
use belay_base::sys;
use belay_base::sys::processes::Process;
use belay_tree::handles;
use belay_wire::container::{INIT, Layout, Mount, Source, Startup};
use belay_wire::frame;
use rustix::fs::{MemfdFlags, memfd_create};
use serde_bytes::ByteBuf;

use super::apparmor::advice_on_namespaces;
use super::layout::{MASK, Plan, WORK};
use super::mask::Mask;
use super::spec::ContainerSpec;

/// The file with the init's identity, by which commands find the container's processes.
const IDENTITY: &str = ".init";

/// Held by the guest agent until all the container's processes are gone.
const LOCK: &str = ".lock";

pub(super) struct Init {
    /// The init's parent, which stays among the host's mounts and has the mask mounted.
    parent: Child,
    hostname: String,
    mask: Mask,
    mounts: Vec<Mount>,
    /// The inode of each real directory that has an overlay of its own.
    covered: BTreeMap<ByteBuf, u64>,
    pub(super) channel: UnixStream,
    /// Why the container has no way out to the network.
    pub(super) offline: Option<String>,
    pub(super) skipped: Vec<String>,
}

/// `None` unless the container is running.
pub(super) fn find(spec: &ContainerSpec) -> Option<Process> {
    let (boot, init): (String, Process) =
        serde_json::from_slice(&fs::read(spec.own_file(IDENTITY)).ok()?).ok()?;
    (Some(boot) == sys::boot_id() && init.is_alive()).then_some(init)
}

/// Makes the directories that are mounted from the layer, which belong in every checkpoint.
pub(super) fn prepare_layer(spec: &ContainerSpec, hostname: &str) -> Result<()> {
    Plan::new(spec, hostname).map(drop).doing("prepare the container's layer")
}

/// Starts the container and ends it again. Returns why it has no network, if it has none.
pub(super) fn try_starting(spec: &ContainerSpec) -> Result<Option<String>> {
    let offline = Init::start(spec, "belay", 0).map(|init| init.offline.as_deref().map(no_network));
    // The layer can be deleted only once an overlay's work directory can be entered.
    clear_work(spec).and(offline)
}

impl Init {
    pub(super) fn start(spec: &ContainerSpec, hostname: &str, last_pid: u32) -> Result<Self> {
        let (channel, theirs) = UnixStream::pair().doing("create the channel")?;
        let parent = spawn(spec, theirs).doing("start the container")?;
        let (hostname, mask) = (hostname.to_owned(), Mask::default());
        let mut init = Self {
            parent,
            hostname,
            mask,
            mounts: Vec::new(),
            covered: BTreeMap::new(),
            channel,
            offline: None,
            skipped: Vec::new(),
        };
        init.receive()?;
        clear_work(spec)?;
        let (mounts, directories) = init.update(spec)?;
        let layout = Layout {
            mounts,
            directories,
            home: spec.home.as_bytes().to_vec().into(),
            hostname: init.hostname.clone(),
            last_pid,
        };
        frame::write(&init.channel, &layout).doing("start the container")?;
        if let Startup::Started { pid, offline, skipped } = init.receive()? {
            let (identity, path) =
                (serde_json::json!([sys::boot_id(), Process::find(pid)]), spec.own_file(IDENTITY));
            fs::write(&path, identity.to_string()).map_err(belay_store::at(&path))?;
            (init.offline, init.skipped) = (offline, skipped);
        }
        Ok(init)
    }

    /// Brings the mask up to date with the host. Returns the mounts that the container does not have yet, and the
    /// directories that it should have.
    pub(super) fn update(&mut self, spec: &ContainerSpec) -> Result<(Vec<Mount>, Vec<ByteBuf>)> {
        let plan = Plan::new(spec, &self.hostname).doing("prepare the container's layer")?;
        let mut root = format!("/proc/{}/root", self.parent.id()).into_bytes();
        root.extend(path_bytes(&spec.own_file(MASK)));
        plan.mask
            .write(host_path(&root), &self.mask, spec.home_path())
            .doing("prepare the container's files")?;
        // An overlay on a directory that the host has deleted or replaced is of no use, and only a new home is rid of it.
        let inode = |mount: &Mount| match &mount.source {
            Source::Overlay { lower, upper: Some(_) } => {
                Some((mount.at.clone(), host_path(lower.get(1)?).metadata().ok()?.ino()))
            }
            _ => None,
        };
        let covered = std::mem::replace(&mut self.covered, plan.mounts().iter().filter_map(inode).collect());
        if covered.iter().any(|(at, inode)| self.covered.get(at) != Some(inode)) {
            self.mounts.retain(|known| !host_path(&known.at).starts_with(spec.home_path()));
        }

        // A mount that is in place stays as it is, except that one which is new covers those below it.
        let mut new: Vec<Mount> = Vec::new();
        for mount in plan.mounts() {
            let is_covered = new.iter().any(|above| host_path(&mount.at).starts_with(host_path(&above.at)));
            if is_covered
                || self.mounts.iter().all(|known| {
                    known.at != mount.at || (known.source != mount.source && mount.at.starts_with(b"/etc/"))
                })
            {
                new.push(mount);
            }
        }
        self.mounts.extend_from_slice(&new);
        self.mask = plan.mask;
        Ok((new, plan.directories))
    }

    fn receive(&self) -> Result<Startup> {
        match frame::Reader::new(&self.channel).read().ok().flatten() {
            Some(Startup::Forbidden(why)) => Err(no_namespaces(&why)),
            Some(Startup::NoOverlay(why)) => Err(no_overlay(&why)),
            Some(Startup::Failed(why)) => Err(failed(&why)),
            Some(progress) => Ok(progress),
            None => Err(failed("its first process ended")),
        }
    }

    /// Ends every process of the container, and waits until they are gone.
    pub(super) fn end(&mut self) {
        // Both calls fail only if the container has ended already.
        let _ = self.channel.shutdown(std::net::Shutdown::Both);
        let _ = self.parent.wait();
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        self.end();
    }
}

/// Empties the directory that holds the overlays' work directories.
pub(super) fn clear_work(spec: &ContainerSpec) -> Result<()> {
    let work = spec.own_file(WORK);
    handles::remove_tree(&work).and_then(|()| fs::create_dir(&work)).map_err(belay_store::at(&work))
}

fn failed(why: &str) -> Error {
    Error::machine(format!("the container did not start: {why}"))
        .with_hint("`belay doctor` checks what containers need")
}

fn spawn(spec: &ContainerSpec, channel: UnixStream) -> std::io::Result<Child> {
    fs::create_dir_all(spec.own_file(MASK))?;
    let mut program = File::from(memfd_create(INIT, MemfdFlags::CLOEXEC)?);
    program.write_all(belay_image::guest::GUEST)?;
    let mut command = Command::new(sys::linux::path_of(&program));
    command
        .arg0(INIT)
        .args([LOCK, MASK].map(|name| spec.own_file(name)))
        .env_clear()
        .current_dir("/")
        .process_group(0);
    command.stdin(OwnedFd::from(channel)).stdout(Stdio::null()).spawn()
}

fn no_namespaces(why: &str) -> Error {
    Error::new(
        ErrorKind::Incompatible,
        format!("a container needs user namespaces, and there are none here: {why}"),
    )
    .with_hint(advice_on_namespaces())
}

fn no_overlay(why: &str) -> Error {
    Error::new(ErrorKind::Incompatible, format!("a container needs an overlay, and the kernel refuses one on {why}"))
        .with_hint("that takes Linux 5.13, and a store on a local filesystem such as ext4, XFS or btrfs; BELAY_HOME moves the store")
}

pub(super) fn no_network(why: &str) -> String {
    format!("containers reach no host, since /dev/net/tun cannot be used: {why}")
}
