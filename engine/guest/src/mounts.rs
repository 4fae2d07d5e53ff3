//! Mounts host directories with FUSE. The kernel's requests go to the host unchanged, and the host's replies go back.

use std::collections::HashSet;
use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use belay_wire::container::Chore;
use belay_wire::{MAX_FUSE_DATA, MAX_FUSE_REQUESTS, MountIndex, MountPoint, ToHost};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount};
use rustix::process::Pid;

use crate::kernel::is_readable;
use crate::link::Link;
use crate::sessions::Surroundings;
use crate::{lock, report};

/// The opcodes `FORGET`, `INTERRUPT` and `BATCH_FORGET`. They need no reply, and are not sent to the host.
const UNANSWERED: [u32; 3] = [2, 36, 42];
/// How long `hold` waits for pages that are being written out. The limit is needed because a frozen program in the
/// middle of a huge write keeps making requests for longer.
const DRAIN: Duration = Duration::from_secs(5);

pub(crate) struct Mounts {
    link: Link,
    state: Mutex<State>,
    changed: Condvar,
    /// Held while mounting and while notifying the kernel. Both wait for the host.
    settling: Mutex<()>,
}

#[derive(Default)]
struct State {
    wanted: Vec<MountPoint>,
    /// The FUSE device of each entry of `wanted` that is mounted so far, in the same order.
    devices: Vec<Arc<File>>,
    roots: Vec<Arc<File>>,
    notifications: Vec<(MountIndex, Vec<u8>)>,
    /// The requests that await a reply, by mount and by the kernel's request id.
    unanswered: HashSet<(MountIndex, u64)>,
    is_held: bool,
}

impl Mounts {
    pub(crate) fn new(link: Link) -> Arc<Self> {
        Arc::new(Self { link, state: Mutex::default(), changed: Condvar::new(), settling: Mutex::default() })
    }

    /// Fails the unanswered requests with `EIO`, and records which mounts are wanted. Only a forced checkpoint leaves
    /// requests unanswered, and after a restore the host will never answer them.
    pub(crate) fn resume(&self, wanted: Vec<MountPoint>) {
        let unanswered: Vec<_> = lock(&self.state).unanswered.iter().copied().collect();
        for (mount, number) in unanswered {
            let header = [&16_u32.to_le_bytes()[..], &(-libc::EIO).to_le_bytes(), &number.to_le_bytes()];
            self.reply(mount, &header.concat());
        }
        lock(&self.state).wanted = wanted;
    }

    pub(crate) fn reply(&self, mount: MountIndex, reply: &[u8]) {
        let device = lock(&self.state).devices.get(mount.0).cloned();
        // The write fails if the program that made the request has been killed.
        let _ = device.map(|device| (&*device).write(reply));
        lock(&self.state).unanswered.remove(&(mount, number(reply)));
        self.changed.notify_all();
    }

    pub(crate) fn notify(&self, mount: MountIndex, notifications: impl Iterator<Item = Vec<u8>>) {
        lock(&self.state).notifications.extend(notifications.map(|notification| (mount, notification)));
    }

    /// Mounts any missing mounts, and drops from the kernel's caches what the host has reported as stale. Do not call
    /// this on the main thread, which must deliver the host's replies meanwhile.
    pub(crate) fn settle(self: &Arc<Self>) -> io::Result<()> {
        let _alone = lock(&self.settling);
        let mut state = lock(&self.state);
        let (notifications, devices) = (std::mem::take(&mut state.notifications), state.devices.clone());
        let missing: Vec<MountPoint> = state.wanted.iter().skip(devices.len()).cloned().collect();
        drop(state);
        for (mount, notification) in notifications {
            // The write fails if the kernel has already dropped the file from its cache.
            let _ = devices.get(mount.0).map(|device| (&**device).write(&notification));
        }
        missing.iter().try_for_each(|point| {
            let path = Path::new(OsStr::from_bytes(&point.path));
            self.attach(path, point.is_read_only)
                .map_err(|error| io::Error::other(format!("cannot mount {}: {error}", path.display())))
        })
    }

    /// Writes out pages that programs changed through memory mappings.
    pub(crate) fn flush(&self) {
        let roots = lock(&self.state).roots.clone();
        roots.iter().for_each(|root| report("flush a mount", rustix::fs::syncfs(root).map_err(Into::into)));
    }

    /// Waits until every request has its reply. Later requests wait in memory until [`release`](Self::release).
    pub(crate) fn hold(&self) {
        let deadline = Instant::now() + DRAIN;
        let mut state = lock(&self.state);
        let mut was_busy = false;
        while Instant::now() < deadline {
            let is_busy =
                !state.unanswered.is_empty() || state.devices.iter().any(|device| is_readable(device));
            // After being busy, require two idle checks in a row. A request that has just been read is neither in the
            // device nor in `unanswered`.
            if !std::mem::replace(&mut was_busy, is_busy) && !is_busy {
                break;
            }
            let waited = self.changed.wait_timeout(state, Duration::from_millis(1));
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        state.is_held = true;
        drop(self.changed.wait_while(state, |state| !state.unanswered.is_empty()));
    }

    pub(crate) fn release(&self) {
        lock(&self.state).is_held = false;
        self.changed.notify_all();
    }

    fn attach(self: &Arc<Self>, path: &Path, is_read_only: bool) -> io::Result<()> {
        fs::create_dir_all(path)?;
        let device = Arc::new(File::options().read(true).write(true).open("/dev/fuse")?);
        let options = CString::new(format!(
            "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,max_read={MAX_FUSE_DATA}",
            device.as_raw_fd()
        ))?;
        let mut flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOATIME;
        flags.set(MountFlags::RDONLY, is_read_only);
        mount("belay", path, "fuse.belay", flags, &*options)?;
        let mut state = lock(&self.state);
        let (mounts, index) = (Arc::clone(self), MountIndex(state.devices.len()));
        state.devices.push(Arc::clone(&device));
        drop(state);
        std::thread::Builder::new().spawn(move || mounts.forward(index, &device))?;
        let root = Arc::new(File::open(path)?);
        lock(&self.state).roots.push(root);
        Ok(())
    }

    fn forward(&self, mount: MountIndex, mut device: &File) {
        let mut buffer = vec![0; MAX_FUSE_DATA as usize + 8192];
        loop {
            let request = match device.read(&mut buffer) {
                Ok(length) => &buffer[..length],
                Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::INTR | Errno::NOENT)) => {
                    continue;
                }
                // The filesystem was unmounted.
                Err(_) => return,
            };
            if UNANSWERED.iter().any(|opcode| request[4..8] == opcode.to_le_bytes()) {
                continue;
            }
            let must_wait = |state: &mut State| state.is_held || state.unanswered.len() >= MAX_FUSE_REQUESTS;
            let waited = self.changed.wait_while(lock(&self.state), must_wait);
            let mut state = waited.unwrap_or_else(PoisonError::into_inner);
            state.unanswered.insert((mount, number(request)));
            self.link.send(&ToHost::Fuse { mount, request: request.to_vec().into() });
        }
    }
}

/// Returns the request id of a FUSE message. Requests and replies have it at the same offset.
fn number(message: &[u8]) -> u64 {
    message.get(8..).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u64::from_le_bytes(*bytes))
}

impl Surroundings for Arc<Mounts> {
    fn prepare(&self) -> io::Result<()> {
        self.settle()
    }

    fn after_request(&self, _: &str, _: Pid) -> io::Result<()> {
        Ok(())
    }

    fn do_chore(&self, _: Chore, _: &mut dyn io::Write) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
