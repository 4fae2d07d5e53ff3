//! Serves a running machine's mounts, each on a thread of its own.

use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_history::host_edits::Written;
use belay_store::{Hash, Sink, Store, encode};
use belay_wire::{MAX_FUSE_REQUESTS, MountIndex, ToGuest};
use parking_lot::{Condvar, Mutex};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::confined::Confined;
use super::persist::{Loaded, Saved};
use super::share::Share;
use super::{MountSpec, MountState};
use crate::supervised::channel::{Channel, Generation};

/// The most notifications in one message, so that the message fits well within a frame.
const NOTIFICATIONS_AT_ONCE: usize = 4096;
const MAX_DESCRIPTORS: u64 = 1 << 18;

pub struct Server {
    channel: Arc<Channel>,
    mounts: Vec<(Arc<Served>, SyncSender<Request>)>,
}

/// A FUSE request, with the connection that it arrived on.
type Request = (Generation, Vec<u8>);

struct Served {
    /// The share, and the number of [`Hold`]s on it.
    share: Mutex<(Share, usize)>,
    released: Condvar,
    /// The mount's path in the guest.
    place: TreePath,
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
    pub fn start(specs: &[MountSpec], owner: (u32, u32), channel: &Arc<Channel>) -> Self {
        let max_open = raise_descriptor_limit() / 2 / specs.len().max(1);
        let serve = |(index, spec): (usize, &MountSpec)| {
            let folder = Confined {
                root: spec.folder.root.path().to_owned(),
                is_read_only: spec.is_read_only,
                hidden: spec.folder.hidden.clone(),
            };
            let share = Mutex::new((Share::new(folder, owner, max_open), 0));
            let served = Arc::new(Served { share, released: Condvar::new(), place: spec.guest.clone() });
            let (sender, requests) = sync_channel(MAX_FUSE_REQUESTS);
            let (own, channel) = (Arc::clone(&served), Arc::clone(channel));
            std::thread::spawn(move || {
                requests.iter().for_each(|request| own.answer(MountIndex(index), request, &channel))
            });
            (served, sender)
        };
        Self { channel: Arc::clone(channel), mounts: specs.iter().enumerate().map(serve).collect() }
    }

    pub fn request(&self, mount: MountIndex, generation: Generation, request: Vec<u8>) {
        // Drop the request if the queue is full, which means the guest has exceeded its limit of pending requests.
        let _ = self.mounts.get(mount.0).map(|(_, queue)| queue.try_send((generation, request)));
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
    pub(crate) fn count_all_as_written(&self) {
        self.each().for_each(|served| served.share.lock().0.written.add_tree(TreePath::default()));
    }

    pub fn accept(&self, captured: &Captured) {
        self.each()
            .zip(&captured.shares)
            .for_each(|(served, (_, saved))| served.share.lock().0.accept(saved));
    }

    /// Makes the next capture read every deleted file that is still open again.
    pub(crate) fn forget_saved(&self) {
        self.each()
            .for_each(|served| served.share.lock().0.open.values_mut().for_each(|open| open.saved = None));
    }

    /// Reads the mounts' saved nodes. With `boot`, returns empty tables, because a newly booted guest knows no nodes.
    pub fn read(store: &Store, states: &[MountState], boot: bool) -> Result<Vec<Loaded>> {
        let read = |state: &MountState| {
            state
                .nodes
                .filter(|_| !boot)
                .map_or_else(|| Ok(Loaded::default()), |hash| Loaded::read(store, hash))
        };
        states.iter().map(read).collect()
    }

    pub fn load(&self, loaded: Vec<Loaded>) {
        self.each().zip(loaded).for_each(|(served, loaded)| served.share.lock().0.load(loaded));
    }

    /// Tells the guest to drop cached copies of what the host has changed, before it next starts or thaws a
    /// program.
    pub(crate) fn refresh(&self) {
        for (index, served) in self.each().enumerate() {
            let stale = served.share.lock().0.stale();
            for some in stale.chunks(NOTIFICATIONS_AT_ONCE) {
                let notifications = some.iter().cloned().map(Into::into).collect();
                self.channel.send(&ToGuest::Stale { mount: MountIndex(index), notifications });
            }
        }
    }

    fn each(&self) -> impl Iterator<Item = &Arc<Served>> {
        self.mounts.iter().map(|(served, _)| served)
    }
}

impl Served {
    fn answer(&self, mount: MountIndex, (generation, request): Request, channel: &Channel) {
        let mut share = self.share.lock();
        self.released.wait_while(&mut share, |(_, holds)| *holds > 0);
        // A request from before a rewind must not touch the files that were restored.
        if channel.generation() == generation
            && let Some(reply) = share.0.serve(&request)
        {
            channel.send_in(generation, &ToGuest::Fuse { mount, reply: reply.into() });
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
