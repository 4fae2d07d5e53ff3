//! Serves a running machine's mounts, each on a thread of its own.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_base::sys::writers::mapped_inodes;
use belay_history::host_edits::Written;
use belay_store::{Hash, Sink, Store, encode};
use belay_wire::fuse::{MAX_REQUEST, MAX_STREAMED};
use belay_wire::{Generation, MAX_FUSE_REQUESTS, MountIndex, ToGuest, frame};
use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::cache::News;
use super::confined::Confined;
use super::persist::Loaded;
use super::saved::Saved;
use super::share::Share;
use super::{MountSpec, MountState};

/// The most notifications in one message, so that the message fits well within a frame.
const NOTIFICATIONS_AT_ONCE: usize = 1024;
/// How long the host's changes are gathered, so that one save by an editor is one event.
const GATHERING: Duration = Duration::from_millis(20);
/// A longer reply is sent without being encoded.
const MAX_ENCODED: usize = 2048;
const MAX_DESCRIPTORS: u64 = 1 << 18;

/// The channel to the guest agent.
pub trait Guest: Send + Sync {
    fn generation(&self) -> Generation;
    fn send(&self, message: &ToGuest);
    /// Sends `bytes` even while the guest freezes, but only if `generation` is still the current connection.
    fn send_bytes_in(&self, generation: Generation, bytes: Vec<u8>);
    /// Tells the users of the commands that are running.
    fn announce(&self, text: &str);
}

pub struct Server {
    /// The file that keeps what need not be read again of the host's processes.
    idle: PathBuf,
    mounts: Vec<(Arc<Served>, SyncSender<Work>)>,
}

enum Work {
    /// A FUSE request, with the connection that it arrived on.
    Request(Generation, Vec<u8>),
    /// The watches have events.
    Look,
}

/// Whether the guest raises inotify events for what differs from a checkpoint's files. After an exact rewind it must
/// not, or a server that reloads would lose the state that was just brought back.
#[derive(Clone, Copy, PartialEq)]
pub enum HostEdits {
    Announce,
    Quiet,
}

struct Served {
    /// The share, and the number of [`Hold`]s on it.
    share: Mutex<(Share, usize)>,
    released: Condvar,
    /// The mount's path in the guest.
    place: TreePath,
    index: MountIndex,
    channel: Arc<dyn Guest>,
}

/// Blocks the guest's FUSE requests until it is dropped.
#[must_use]
pub struct Hold(Vec<Arc<Served>>);

/// The mounts' part of a checkpoint that is not yet committed.
pub struct Captured {
    shares: Vec<(Hash, Saved)>,
    /// The paths that the guest has written since the previous checkpoint.
    pub written: Written,
}

impl Captured {
    pub fn nodes(&self) -> impl Iterator<Item = Hash> {
        self.shares.iter().map(|(hash, _)| *hash)
    }
}

impl Server {
    pub fn start(specs: &[MountSpec], owner: (u32, u32), channel: &Arc<dyn Guest>, idle: PathBuf) -> Self {
        let max_open = raise_descriptor_limit() / 2 / specs.len().max(1);
        let serve = |(index, spec): (usize, &MountSpec)| {
            let folder = Confined {
                root: spec.folder.root.path().to_owned(),
                is_read_only: spec.is_read_only,
                hidden: spec.folder.hidden.clone(),
            };
            let share = Share::new(folder, owner, max_open);
            let events = share.cache.watch.events.clone();
            let (index, channel, place) = (MountIndex(index), Arc::clone(channel), spec.guest.clone());
            let served = Arc::new(Served {
                share: Mutex::new((share, 0)),
                released: Condvar::new(),
                place,
                index,
                channel,
            });
            // There is room for all that a guest may send, and for one `Look`.
            let (sender, queue) = sync_channel((MAX_FUSE_REQUESTS + 1) * (MAX_STREAMED + 1));
            let (own, waker) = (Arc::clone(&served), sender.clone());
            std::thread::spawn(move || own.work(&queue));
            if let Some(events) = events {
                let served = Arc::clone(&served);
                std::thread::spawn(move || served.wake_at_events(&events, &waker));
            }
            (served, sender)
        };
        Self { idle, mounts: specs.iter().enumerate().map(serve).collect() }
    }

    pub fn request(&self, mount: MountIndex, generation: Generation, request: Vec<u8>) {
        // Drop the request if the guest has exceeded its limits.
        let queue = self.mounts.get(mount.0).filter(|_| request.len() <= MAX_REQUEST);
        let _ = queue.map(|(_, queue)| queue.try_send(Work::Request(generation, request)));
    }

    /// Sets whether the guest is running, and follows the host's changes as they are sent.
    pub fn follow(&self, is_followed: bool) {
        for served in self.each() {
            let share = &mut served.share.lock().0;
            share.cache.is_followed = is_followed;
            // A program may watch the root without asking the host anything.
            share.watch(super::nodes::ROOT);
        }
    }

    /// Blocks further requests, after waiting for any request that is being served.
    pub fn hold(&self) -> Hold {
        self.each().for_each(|served| served.share.lock().1 += 1);
        Hold(self.each().cloned().collect())
    }

    pub fn capture(&self, sink: &dyn Sink) -> Result<Captured> {
        let capture = |served: &Arc<Served>| {
            let saved = served.share.lock().0.save(sink)?;
            Ok((sink.put_node(&encode(&saved))?, saved))
        };
        Ok(Captured { shares: self.each().map(capture).collect::<Result<_>>()?, written: self.written() })
    }

    /// The paths that the guest has written since the last checkpoint.
    pub fn written(&self) -> Written {
        let mut all = Written::default();
        for served in self.each() {
            let share = &served.share.lock().0;
            [&share.written, &share.written_before_capture]
                .into_iter()
                .for_each(|own| all.add_all(own, &served.place));
        }
        all
    }

    /// Counts every path as written by the guest. After a crash, the guest's last writes are not known.
    pub fn count_all_as_written(&self) {
        self.each().for_each(|served| served.share.lock().0.written.add_tree(TreePath::default()));
    }

    pub fn accept(&self, captured: &Captured) {
        self.each()
            .zip(&captured.shares)
            .for_each(|(served, (_, saved))| served.share.lock().0.accept(saved));
    }

    /// Makes the next capture read every deleted file that is still open again.
    pub fn forget_saved(&self) {
        self.each()
            .for_each(|served| served.share.lock().0.open.values_mut().for_each(|open| open.saved = None));
    }

    /// Reads the mounts' saved nodes. A guest that is to `boot` can do without them.
    pub fn read(store: &Store, states: &[MountState], boot: bool) -> Result<Vec<Loaded>> {
        let read = |state: &MountState| match state.nodes.map(|hash| Loaded::read(store, hash)) {
            Some(loaded) if boot => Ok(loaded.map(Loaded::for_boot).unwrap_or_default()),
            loaded => loaded.unwrap_or_else(|| Ok(Loaded::default())),
        };
        states.iter().map(read).collect()
    }

    /// Continues from a checkpoint, and tells the guest which of its cached copies are out of date.
    pub fn load(&self, loaded: Vec<Loaded>, edits: HostEdits) {
        for (served, loaded) in self.each().zip(loaded) {
            let share = &mut served.share.lock().0;
            share.load(loaded);
            let mut news = share.all_news();
            news.changes.retain(|_| edits == HostEdits::Announce);
            served.send(news);
        }
    }

    /// Tells the guest to drop cached copies of what the host has changed, before it next starts or thaws a
    /// program.
    pub fn refresh(&self) {
        let mapped = LazyCell::new(|| mapped_inodes("/".as_ref(), Some(&self.idle)).unwrap_or_default());
        for served in self.each() {
            let mapped = HashSet::clone(&mapped);
            let share = &mut served.share.lock().0;
            share.cache.mapped = mapped;
            served.send(share.all_news());
        }
    }

    fn each(&self) -> impl Iterator<Item = &Arc<Served>> {
        self.mounts.iter().map(|(served, _)| served)
    }
}

impl Served {
    fn work(&self, queue: &Receiver<Work>) {
        let mut due: Option<Instant> = None;
        loop {
            let work = match due {
                Some(due) => queue.recv_timeout(due.saturating_duration_since(Instant::now())),
                None => queue.recv().map_err(Into::into),
            };
            let mut share = self.share.lock();
            self.released.wait_while(&mut share, |(_, holds)| *holds > 0);
            let share = &mut share.0;
            match work {
                Ok(Work::Request(generation, request)) => self.answer(share, generation, &request),
                Ok(Work::Look) | Err(RecvTimeoutError::Timeout) => share.collect_events(),
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if due.take_if(|due| *due <= Instant::now()).is_some() && share.cache.is_followed {
                self.send(share.news());
            }
            due = due.or_else(|| share.cache.has_news().then(|| Instant::now() + GATHERING));
        }
    }

    fn wake_at_events(&self, events: &OwnedFd, queue: &SyncSender<Work>) {
        loop {
            // An interrupted wait only costs a look.
            let _ = poll(&mut [PollFd::new(events, PollFlags::IN)], None);
            // No look is taken during a hold, so none is queued.
            self.released.wait_while(&mut self.share.lock(), |(_, holds)| *holds > 0);
            if queue.send(Work::Look).is_err() {
                return;
            }
            std::thread::sleep(GATHERING);
        }
    }

    fn answer(&self, share: &mut Share, generation: Generation, request: &[u8]) {
        let (channel, mount) = (&self.channel, self.index);
        // A request from before a rewind must not touch the files that were restored.
        if channel.generation() != generation {
            return;
        }
        match share.serve(request) {
            Ok(Some(reply)) if reply.len() > MAX_ENCODED && share.cache.is_followed => {
                let message = ToGuest::FuseData { mount, length: reply.len() as u32 };
                channel.send_bytes_in(generation, frame::with_data(&message, &reply).unwrap_or_default());
            }
            Ok(Some(reply)) => {
                let message = ToGuest::Fuse { mount, reply: reply.into() };
                channel.send_bytes_in(generation, frame::encode(&message).unwrap_or_default());
            }
            // The host has removed or replaced the file meanwhile.
            Ok(None) | Err(Errno::STALE) => {}
            Err(error) => channel.announce(&format!(
                "the mode or times of a new file in {} were not set: {error}",
                self.place
            )),
        }
    }

    /// The caller holds the share's lock, so that no reply overtakes the news.
    fn send(&self, News { notifications, changes }: News) {
        let mount = self.index;
        for some in notifications.chunks(NOTIFICATIONS_AT_ONCE) {
            self.channel.send(&ToGuest::Stale {
                mount,
                notifications: some.iter().cloned().map(Into::into).collect(),
            });
        }
        let none = (changes.is_empty() && !notifications.is_empty()).then_some(&[][..]);
        for some in changes.chunks(NOTIFICATIONS_AT_ONCE).chain(none) {
            self.channel.send(&ToGuest::Changed { mount, changes: some.to_vec() });
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        for served in &self.0 {
            served.share.lock().1 -= 1;
            served.released.notify_all();
        }
    }
}

/// Raises the limit on open file descriptors, and returns the limit that is in force.
fn raise_descriptor_limit() -> usize {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(MAX_DESCRIPTORS);
    match setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit }) {
        Ok(()) => wanted as usize,
        Err(_) => limit.current.unwrap_or(wanted) as usize,
    }
}
