//! Mounts host directories with FUSE. The kernel's requests go to the host, apart from some [`shortcuts`], and the
//! host's replies go back. The host's own changes get an [`echo`].

mod echo;
mod shortcuts;

use std::collections::HashSet;
use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use belay_wire::container::Chore;
use belay_wire::fuse::{self, Change, Header, opcode};
use belay_wire::{MAX_FUSE_DATA, MAX_FUSE_REQUESTS, MountIndex, MountPoint, ToHost};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount, mount_bind, mount_remount};
use rustix::process::Pid;
use zerocopy::{FromBytes, IntoBytes};

use self::echo::{Handling, Pretence};
use self::shortcuts::{Route, Shortcuts};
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
    pretence: Mutex<Option<Pretence>>,
    changes: Sender<(MountIndex, Vec<Change>)>,
}

#[derive(Default)]
struct State {
    wanted: Vec<MountPoint>,
    /// The FUSE device of each entry of `wanted` that is mounted so far, in the same order.
    devices: Vec<Arc<File>>,
    /// A writable handle on each, even if programs see it as read-only.
    roots: Vec<Arc<File>>,
    shortcuts: Vec<Shortcuts>,
    notifications: Vec<(MountIndex, Vec<u8>)>,
    /// The requests that await a reply, by mount and by the kernel's request id.
    unanswered: HashSet<(MountIndex, u64)>,
    is_held: bool,
    /// Whether `hold` is waiting for replies.
    is_draining: bool,
}

impl Mounts {
    pub(crate) fn new(link: Link) -> Arc<Self> {
        let ((changes, news), (state, settling, pretence)) = (channel(), Default::default());
        let mounts = Arc::new(Self { link, state, changed: Condvar::new(), settling, pretence, changes });
        // Raising many events takes long, and must not hold up the notifications that come later.
        let (own, (sender, to_raise)) = (Arc::clone(&mounts), channel());
        std::thread::spawn(move || {
            for changes in news {
                own.apply_notifications();
                // The other thread never ends.
                let _ = sender.send(changes);
            }
        });
        let own = Arc::clone(&mounts);
        std::thread::spawn(move || {
            while let Ok(first) = to_raise.recv() {
                own.raise_events(&Vec::from_iter([first].into_iter().chain(to_raise.try_iter())));
            }
        });
        mounts
    }

    /// Fails the unanswered requests with `EIO`, and records which mounts are wanted. Only a forced checkpoint leaves
    /// requests unanswered, and after a restore the host will never answer them.
    pub(crate) fn resume(&self, wanted: Vec<MountPoint>) {
        let unanswered: Vec<_> = lock(&self.state).unanswered.iter().copied().collect();
        for (mount, number) in unanswered {
            self.reply(mount, &fuse::reply(number, Err(libc::EIO)));
        }
        let mut state = lock(&self.state);
        state.wanted = wanted;
        state.shortcuts.iter_mut().for_each(Shortcuts::forget);
    }

    pub(crate) fn reply(&self, mount: MountIndex, reply: &[u8]) {
        let mut state = lock(&self.state);
        let Some(device) = state.devices.get(mount.0).cloned() else { return };
        state.shortcuts[mount.0].learn(number(reply), reply.get(16..).unwrap_or_default());
        drop(state);
        // The write fails if the program that made the request has been killed.
        let _ = (&*device).write(reply);
        let mut state = lock(&self.state);
        let is_awaited = state.is_draining || state.unanswered.len() >= MAX_FUSE_REQUESTS;
        state.unanswered.remove(&(mount, number(reply)));
        is_awaited.then(|| self.changed.notify_all());
    }

    /// Applies the notifications so far, and raises events for `changes`, on other threads.
    pub(crate) fn follow(&self, mount: MountIndex, changes: Vec<Change>) {
        report("follow the host", self.changes.send((mount, changes)).map_err(io::Error::other));
    }

    fn raise_events(&self, all: &[(MountIndex, Vec<Change>)]) {
        let state = lock(&self.state);
        let mounted = Vec::from_iter(state.roots.iter().cloned().zip(state.devices.iter().cloned()));
        drop(state);
        for (index, (root, device)) in mounted.iter().enumerate() {
            let mut changes =
                all.iter().filter(|(mount, _)| mount.0 == index).flat_map(|(_, changes)| changes).peekable();
            let watched = changes.peek().map(|_| echo::watched(root)).unwrap_or_default();
            let is_watched = |change: &&Change| {
                change.node.iter().chain([&change.directory]).any(|id| watched.contains(id))
            };
            changes
                .filter(is_watched)
                .for_each(|change| _ = echo::raise(root, device, &self.pretence, change));
        }
    }

    pub(crate) fn notify(&self, mount: MountIndex, notifications: impl Iterator<Item = Vec<u8>>) {
        let mut state = lock(&self.state);
        state.shortcuts.get_mut(mount.0).map(Shortcuts::forget);
        state.notifications.extend(notifications.map(|notification| (mount, notification)));
    }

    /// Mounts any missing mounts, and drops from the kernel's caches what the host has reported as stale. Do not call
    /// this on the main thread, which must deliver the host's replies meanwhile.
    pub(crate) fn settle(self: &Arc<Self>) -> io::Result<()> {
        self.apply_notifications();
        let (_alone, state) = (lock(&self.settling), lock(&self.state));
        let missing: Vec<MountPoint> = state.wanted.iter().skip(state.devices.len()).cloned().collect();
        drop(state);
        missing.iter().try_for_each(|point| {
            let path = Path::new(OsStr::from_bytes(&point.path));
            self.attach(path, point.is_read_only)
                .map_err(|error| io::Error::other(format!("cannot mount {}: {error}", path.display())))
        })
    }

    fn apply_notifications(&self) {
        let (_alone, mut state) = (lock(&self.settling), lock(&self.state));
        let (notifications, devices) = (std::mem::take(&mut state.notifications), state.devices.clone());
        drop(state);
        for (mount, notification) in notifications {
            // The write fails if the kernel has already dropped the file from its cache.
            let _ = devices.get(mount.0).map(|device| (&**device).write(&notification));
        }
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
        state.is_draining = true;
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
        // The host answers in order, so once it has answered this it has also served the streamed requests.
        for mount in (0..state.shortcuts.len()).map(MountIndex) {
            if std::mem::take(&mut state.shortcuts[mount.0].streamed) > 0 {
                let request = Header { opcode: opcode::DESTROY, unique: u64::MAX, ..Header::default() };
                state.unanswered.insert((mount, request.unique));
                self.link.send(&ToHost::Fuse { mount, request: request.as_bytes().to_vec().into() });
            }
        }
        let waited = self.changed.wait_while(state, |state| !state.unanswered.is_empty());
        waited.unwrap_or_else(PoisonError::into_inner).is_draining = false;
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
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOATIME;
        mount("belay", path, "fuse.belay", flags, &*options)?;
        let mut state = lock(&self.state);
        let (mounts, index) = (Arc::clone(self), MountIndex(state.devices.len()));
        state.devices.push(Arc::clone(&device));
        state.shortcuts.push(Shortcuts::default());
        drop(state);
        std::thread::Builder::new().spawn(move || mounts.forward(index, &device))?;
        let root = Arc::new(File::open(path)?);
        if is_read_only {
            // The mount below stays writable, for the calls that raise events. The host refuses every write anyway.
            mount_bind(path, path)?;
            mount_remount(path, flags | MountFlags::BIND | MountFlags::RDONLY, "")?;
        }
        lock(&self.state).roots.push(root);
        Ok(())
    }

    fn forward(&self, mount: MountIndex, mut device: &File) {
        let mut buffer = vec![0; fuse::MAX_REQUEST];
        loop {
            let request = match device.read(&mut buffer) {
                Ok(length) => &buffer[..length],
                Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::INTR | Errno::NOENT)) => {
                    continue;
                }
                // The filesystem was unmounted.
                Err(_) => return,
            };
            let Some((mut header, body)) =
                Header::read_from_prefix(request).ok().filter(|(own, _)| !UNANSWERED.contains(&own.opcode))
            else {
                continue;
            };
            let mut answer = |outcome| {
                // The write fails if the program that made the request has been killed.
                let _ = device.write(&fuse::reply(number(request), outcome));
            };
            let pretended = lock(&self.pretence)
                .as_mut()
                .filter(|own| own.thread == header.thread)
                .map(|own| own.handle(&header, body));
            let must_wait = |state: &mut State| state.is_held || state.unanswered.len() >= MAX_FUSE_REQUESTS;
            let waited = self.changed.wait_while(lock(&self.state), must_wait);
            let mut state = waited.unwrap_or_else(PoisonError::into_inner);
            let (route, body) = match &pretended {
                Some(Handling::Answer(outcome)) => (Route::Local(outcome.clone()), body),
                Some(Handling::Ask(code, body)) => {
                    header.opcode = *code;
                    (Route::Host, &body[..])
                }
                None => (state.shortcuts[mount.0].route(&header, body), body),
            };
            let message =
                |header: Header| ToHost::Fuse { mount, request: [header.as_bytes(), body].concat().into() };
            match route {
                Route::Local(outcome) => {
                    drop(state);
                    answer(outcome);
                }
                Route::Streamed(reply) => {
                    // This is sent under the lock, so that it comes before what `hold` sends.
                    self.link.send_soon(&message(Header { unique: fuse::STREAMED, ..header }));
                    drop(state);
                    answer(Ok(reply));
                }
                Route::Host => {
                    state.unanswered.insert((mount, header.unique));
                    drop(state);
                    self.link.send_now(&message(header));
                }
            }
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
        self.apply_notifications();
        Ok(())
    }

    fn do_chore(&self, _: Chore, _: &mut dyn io::Write) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
