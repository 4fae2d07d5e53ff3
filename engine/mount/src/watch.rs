//! Watches the directories and files of a mount that the guest knows, so that the guest may cache them for long.

use std::collections::HashMap;
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use belay_directory::inotify::{ENTRY_EVENTS, is_local, max_watches};
use bstr::BString;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::confined::link;
use super::nodes::NodeId;

/// The flag of a directory whose names ignore case. An event there does not name the spelling that the guest has cached.
const IGNORES_CASE: u32 = 0x4000_0000;

#[derive(Default)]
pub(super) struct Watch {
    /// `None` if the user has no inotify instance left.
    pub events: Option<Arc<OwnedFd>>,
    by_watch: HashMap<i32, NodeId>,
    by_node: HashMap<NodeId, i32>,
    /// A quarter of the user's limit, so that editors and belay's own watcher have enough.
    max_watches: usize,
}

pub(super) enum Event {
    /// The name is empty for a change of the watched directory or file itself.
    Changed { directory: NodeId, name: BString, what: ReadFlags },
    /// The kernel has dropped events.
    Overflow,
}

impl Watch {
    pub(super) fn new() -> Self {
        Self {
            events: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok().map(Arc::new),
            by_watch: HashMap::new(),
            by_node: HashMap::new(),
            max_watches: max_watches() / 4,
        }
    }

    pub(super) fn has(&self, directory: NodeId) -> bool {
        self.by_node.contains_key(&directory)
    }

    /// Watches the directory that `handle` names, in place of the one that `id` stood for. Returns whether that worked.
    pub(super) fn add(&mut self, id: NodeId, handle: &File) -> bool {
        let tells_all = || {
            let flags = File::open(link(handle)).ok().and_then(|own| rustix::fs::ioctl_getflags(own).ok());
            is_local(handle) && flags.is_none_or(|flags| flags.bits() & IGNORES_CASE == 0)
        };
        let events = (self.has_room(id, self.max_watches) && tells_all()).then_some(ENTRY_EVENTS);
        self.replace(id, handle, events)
    }

    /// Like [`add`](Self::add), for a file. Only its own watch tells that it has got another name, through which it can be
    /// written unseen. Some watches are left for directories.
    pub(super) fn add_file(&mut self, id: NodeId, handle: &File) -> bool {
        self.replace(id, handle, self.has_room(id, self.max_watches / 8 * 7).then_some(WatchFlags::ATTRIB))
    }

    fn has_room(&self, id: NodeId, most: usize) -> bool {
        self.has(id) || self.by_node.len() < most
    }

    fn replace(&mut self, id: NodeId, handle: &File, wanted: Option<WatchFlags>) -> bool {
        let watch = self
            .events
            .as_ref()
            .zip(wanted)
            .and_then(|(events, wanted)| inotify::add_watch(events, link(handle), wanted).ok());
        if watch != self.by_node.get(&id).copied() {
            self.remove(id);
        }
        let Some(watch) = watch else { return false };
        self.by_watch.insert(watch, id).filter(|other| *other != id).map(|other| self.by_node.remove(&other));
        self.by_node.insert(id, watch);
        true
    }

    pub(super) fn remove(&mut self, id: NodeId) {
        if let Some((watch, events)) = self.by_node.remove(&id).zip(self.events.as_ref()) {
            self.by_watch.remove(&watch);
            // This fails if the directory is gone, and the watch with it.
            let _ = inotify::remove_watch(events, watch);
        }
    }

    pub(super) fn retain(&mut self, is_wanted: impl Fn(&NodeId) -> bool) {
        Vec::from_iter(self.by_node.keys().copied().filter(|id| !is_wanted(id)))
            .into_iter()
            .for_each(|id| self.remove(id));
    }

    /// All events so far. The kernel queues an event before the call that causes it returns.
    pub(super) fn take(&mut self) -> Vec<Event> {
        let (Some(events), mut buffer, mut all) = (&self.events, [MaybeUninit::uninit(); 4096], Vec::new())
        else {
            return Vec::new();
        };
        let mut reader = inotify::Reader::new(events, &mut buffer);
        while let Ok(event) = reader.next() {
            let (what, name) = (event.events(), event.file_name().map_or(&[][..], |name| name.to_bytes()));
            if what.intersects(ReadFlags::QUEUE_OVERFLOW | ReadFlags::UNMOUNT) {
                all.push(Event::Overflow);
            } else if what.contains(ReadFlags::IGNORED) {
                self.by_watch.remove(&event.wd()).map(|id| self.by_node.remove(&id));
            } else if let Some(&directory) = self.by_watch.get(&event.wd()) {
                all.push(Event::Changed { directory, name: name.into(), what });
            }
        }
        all
    }
}
