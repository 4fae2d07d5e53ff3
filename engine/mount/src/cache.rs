//! What the guest's kernel may have cached of a mount, and how it is told that some of that is out of date.
//!
//! In a directory that is being [watched](super::watch), names, missing names and attributes are valid for [`LONG`], and
//! each change by the host is sent to the guest. Elsewhere they are valid for [`SHORT`], and are compared with the host's
//! files before each command.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::{Duration, Instant};

use belay_directory::inotify::{ARRIVED, LEFT};
use belay_tree::handles;
use belay_wire::fuse::{self, Change, ChangeKind, LONG, SHORT};
use bstr::{BStr, BString};
use rustix::fs::inotify::ReadFlags;
use rustix::fs::{FileType, Statx};

use super::confined::stat;
use super::nodes::{NodeId, ROOT};
use super::share::{Share, Stamp};
use super::watch::{Event, Watch};

/// How long the host remembers attributes that were valid for [`SHORT`]. This is longer, because the guest's clock stands
/// still while the machine is paused.
const REMEMBERED: Duration = Duration::from_secs(3);

pub(super) struct Cache {
    pub watch: Watch,
    /// Whether the guest is running, and applies notifications as they arrive. An older guest agent does not.
    pub is_followed: bool,
    /// The attributes that were sent to the guest recently, or that belong to a file which the guest has open.
    pub told: HashMap<NodeId, (Instant, Stamp)>,
    /// The attributes that the guest may keep for long.
    pub lasting: BTreeMap<NodeId, Stamp>,
    /// The nodes that the guest was told to drop since the last capture. A checkpoint may lack those notifications.
    pub doubtful: HashSet<NodeId>,
    /// The host's changes that the guest has not been told of, each with the node that had the name before.
    pending: BTreeMap<(NodeId, BString), (ReadFlags, Option<NodeId>)>,
    /// The nodes to compare with the host's files, with all that is below them.
    suspect: BTreeSet<NodeId>,
    /// The nodes that have lost their watch, though the guest counts on it.
    blind: BTreeSet<NodeId>,
    /// The names that the request being served has changed itself.
    pub touched: Vec<(NodeId, BString)>,
    /// Notifications to send once more. A reply that was on its way may have renewed what the first ones dropped.
    repeats: Vec<Vec<u8>>,
    /// When opening each file was last refused, to make the guest look it up again.
    bounced: HashMap<NodeId, Instant>,
    /// The inodes that the host's programs had mapped for writing when the last command started. Such a write may change
    /// no time, and raises no event.
    pub mapped: HashSet<u64>,
    /// The inode number of the mount's root when it was last looked at.
    root: Option<u64>,
}

/// What to send to the guest.
#[derive(Default)]
pub(super) struct News {
    pub notifications: Vec<Vec<u8>>,
    pub changes: Vec<Change>,
}

impl Cache {
    pub(super) fn new(watch: Watch) -> Self {
        let (told, lasting, doubtful, pending, suspect, blind, touched, repeats, bounced) =
            Default::default();
        Self {
            watch,
            is_followed: false,
            told,
            lasting,
            doubtful,
            pending,
            suspect,
            blind,
            touched,
            repeats,
            bounced,
            mapped: HashSet::new(),
            root: None,
        }
    }

    pub(super) fn has_news(&self) -> bool {
        self.is_followed && !(self.pending.is_empty() && self.suspect.is_empty() && self.repeats.is_empty())
    }

    /// How many seconds the guest may keep a name in `directory`, or the absence of one.
    pub(super) fn validity_in(&self, directory: NodeId) -> u64 {
        if self.is_followed && self.watch.has(directory) { LONG } else { SHORT }
    }
}

impl Share {
    /// Call this before reading a node's attributes or names for the guest. Returns whether its watch is new.
    pub(super) fn watch(&mut self, id: NodeId) -> bool {
        let Some(node) =
            self.nodes.by_id.get(&id).filter(|_| self.cache.is_followed && !self.cache.watch.has(id))
        else {
            return false;
        };
        let is_file = node.is(FileType::RegularFile)
            && node.names.iter().any(|(parent, _)| self.cache.watch.has(*parent));
        let add = if is_file { Watch::add_file } else { Watch::add };
        let reached =
            (is_file || node.is(FileType::Directory)).then(|| self.reach_by_name(id).ok()).flatten();
        let Some((handle, _)) = reached.filter(|(handle, _)| add(&mut self.cache.watch, id, handle)) else {
            return false;
        };
        self.cache
            .lasting
            .entry(id)
            .or_insert(stat(&handle).map(|found| Stamp::of(&found)).unwrap_or_default());
        true
    }

    /// Records the attributes that the guest is about to get, and returns how many seconds it may keep them.
    pub(super) fn remember(&mut self, id: NodeId, found: &Statx) -> u64 {
        // Drop expired entries only when the map is about to grow, which keeps the cost per entry low.
        if self.cache.told.len() == self.cache.told.capacity() {
            self.forget_expired();
            self.cache.told.reserve(self.cache.told.len().max(4096));
        }
        let (cache, node) = (&mut self.cache, self.nodes.by_id.get(&id));
        let names = node.map_or(&[][..], |node| &node.names);
        let is_name_lasting = names.iter().any(|(parent, _)| cache.validity_in(*parent) == LONG);
        let validity = match names {
            _ if node.is_some_and(|node| node.is(FileType::Directory)) => cache.validity_in(id),
            // A write through another hard link raises no event here.
            _ if node.is_some_and(|node| node.is(FileType::RegularFile)) && !cache.watch.has(id) => SHORT,
            [(parent, _)] if found.stx_nlink == 1 => cache.validity_in(*parent),
            _ => SHORT,
        };
        cache.told.insert(id, (Instant::now(), Stamp::of(found)));
        if validity == LONG || is_name_lasting || cache.lasting.contains_key(&id) {
            cache.lasting.insert(id, Stamp::of(found));
        }
        validity
    }

    /// Whether the guest must look the file up again before it opens it, since it has older attributes. It tries again
    /// only once, so a file that keeps changing is not refused twice.
    pub(super) fn must_look_again(&mut self, id: NodeId) -> bool {
        let Some(known) = self.cache.lasting.get(&id).copied() else { return false };
        if self.reach(id).map_or(true, |(_, found)| Stamp::of(&found) == known) {
            return false;
        }
        self.cache.bounced.retain(|_, when| when.elapsed() < 10 * REMEMBERED);
        self.cache.bounced.insert(id, Instant::now()).is_none()
    }

    /// Takes the events so far as the host's changes.
    pub(super) fn collect_events(&mut self) {
        self.cache.touched.clear();
        self.collect_events_after(false);
    }

    /// Takes the events so far, apart from those for the names that the last request touched. With `has_written`, the
    /// guest's kernel has dropped the attributes of those files by itself.
    pub(super) fn collect_events_after(&mut self, has_written: bool) {
        let mut own = BTreeSet::new();
        for event in self.cache.watch.take() {
            let Event::Changed { directory, name, what } = event else {
                self.cache.suspect.insert(ROOT);
                continue;
            };
            let node = self.nodes.child(directory, name.as_ref());
            if name.is_empty() && directory != ROOT {
                // For a directory, the one above has an event too. A file may have got or lost a name elsewhere.
                let is_file =
                    self.nodes.by_id.get(&directory).is_some_and(|node| node.is(FileType::RegularFile));
                self.cache.suspect.extend(is_file.then_some(directory));
            } else if self.cache.touched.iter().any(|(parent, own)| (*parent, own) == (directory, &name)) {
                own.extend(node);
            } else {
                self.cache.pending.entry((directory, name)).or_insert((ReadFlags::empty(), node)).0 |= what;
            }
        }
        // The host may have changed the same file at the same moment.
        for id in own {
            let now = self.reach(id).ok().map(|(_, found)| Stamp::of(&found));
            match (self.cache.lasting.get_mut(&id), now) {
                (Some(known), Some(now)) if has_written || *known == now => *known = now,
                (Some(_), _) if !self.nodes.by_id[&id].is(FileType::Directory) => {
                    _ = self.cache.suspect.insert(id)
                }
                _ => {}
            }
        }
    }

    /// What has changed on the host, as far as the watches tell.
    pub(super) fn news(&mut self) -> News {
        self.collect_events();
        let mut news = News { notifications: std::mem::take(&mut self.cache.repeats), ..News::default() };
        let mut directories = BTreeSet::new();
        for ((directory, name), (what, before)) in std::mem::take(&mut self.cache.pending) {
            if !self.nodes.by_id.contains_key(&directory) {
                self.cache.watch.remove(directory);
                continue;
            }
            directories.extend((name.is_empty() || what.intersects(ARRIVED | LEFT)).then_some(directory));
            if !name.is_empty() {
                self.follow(directory, name.as_ref(), what, before, &mut news);
            }
        }
        directories.into_iter().for_each(|directory| self.drop_node(directory, &[], &mut news));
        std::mem::take(&mut self.cache.suspect).into_iter().for_each(|id| self.compare_below(id, &mut news));
        news
    }

    /// Like [`news`](Self::news), and also compares what no watch covers. The guest is up to date once it has these.
    pub(super) fn all_news(&mut self) -> News {
        let root = self.reach_by_name(ROOT).ok().map(|(_, found)| found.stx_ino);
        if std::mem::replace(&mut self.cache.root, root) != root {
            self.cache.suspect.insert(ROOT);
        }
        let mut news = self.news();
        std::mem::take(&mut self.cache.blind).into_iter().for_each(|id| self.compare_below(id, &mut news));
        let is_watched = |id: &NodeId| {
            let node = self.nodes.by_id.get(id).filter(|_| self.cache.lasting.contains_key(id));
            node.is_some_and(|node| node.is(FileType::Directory)) && self.cache.watch.has(*id)
        };
        for (id, (_, told)) in
            Vec::from_iter(self.cache.told.clone().into_iter().filter(|(id, _)| !is_watched(id)))
        {
            let Some(names) = self.nodes.by_id.get(&id).map(|node| node.names.clone()) else { continue };
            let found = self.reach(id).ok().map(|(_, found)| found);
            // The watch tells of a file that has one name.
            let is_covered = found.is_some_and(|own| own.stx_nlink == 1) && self.cache.watch.has(id);
            let is_mapped = found.is_some_and(|own| self.cache.mapped.contains(&own.stx_ino));
            let now = found.as_ref().map(Stamp::of);
            if (now != Some(told) && !is_covered) || is_mapped {
                self.drop_node(id, &names, &mut news);
                self.cache.told.entry(id).and_modify(|(_, told)| *told = now.unwrap_or(*told));
            }
        }
        self.forget_expired();
        news
    }

    /// Handles the events `what` of one name, which node `before` had at the first of them.
    fn follow(
        &mut self,
        directory: NodeId,
        name: &BStr,
        what: ReadFlags,
        before: Option<NodeId>,
        news: &mut News,
    ) {
        let (is_moved, current) = (what.intersects(ARRIVED | LEFT), self.nodes.child(directory, name));
        let place = [(directory, name.to_owned())];
        let nodes = BTreeSet::from_iter(before.into_iter().chain(current));
        nodes.iter().for_each(|&id| self.drop_node(id, &place, news));
        if nodes.is_empty() && is_moved {
            news.notifications.push(fuse::expiry(directory.0, name));
        }
        if is_moved && what.contains(ReadFlags::ISDIR) {
            self.cache.suspect.extend(nodes);
        } else {
            nodes.iter().for_each(|id| _ = self.cache.suspect.remove(id));
        }
        let Ok(path) = self.path(directory, name) else { return };
        let mode = self.folder.find(&path).and_then(stat).ok().map(|found| u32::from(found.stx_mode));
        if is_moved && before.is_some_and(|id| current == Some(id) && self.is_out_of_reach(id)) {
            self.nodes.unlink(directory, name);
        }
        let is_gone = before.is_some_and(|id| !self.nodes.by_id.contains_key(&id));
        let mut add =
            |kind| news.changes.push(Change::new(directory.0, before.map(|id| id.0), path.as_bytes(), kind));
        if (is_moved && before.is_some())
            || (what.intersects(LEFT) && mode.is_none() && !what.intersects(ARRIVED))
        {
            add(ChangeKind::Removed { is_directory: what.contains(ReadFlags::ISDIR), is_gone });
        }
        let Some(mode) = mode else { return };
        if what.intersects(ARRIVED) {
            add(ChangeKind::Created { mode });
        }
        if FileType::from_raw_mode(mode) == FileType::RegularFile && what != ReadFlags::ATTRIB {
            add(ChangeKind::Written { mode });
        } else if !is_moved {
            add(ChangeKind::Touched);
        }
    }

    /// Whether `id` is a file that the guest does not have open, and that none of its names leads to.
    fn is_out_of_reach(&mut self, id: NodeId) -> bool {
        self.nodes.by_id.get(&id).is_some_and(|node| node.opens == 0 && node.is(FileType::RegularFile))
            && self.reach_by_name(id).is_err()
    }

    /// Makes the guest drop a node's attributes and pages, and look up its `names` again.
    fn drop_node(&mut self, id: NodeId, names: &[(NodeId, BString)], news: &mut News) {
        // The kernel takes a name's notification only after a lookup of that name that is under way, so those come first.
        let expiries = names.iter().map(|(parent, name)| fuse::expiry(parent.0, name));
        let all = Vec::from_iter(expiries.chain([fuse::invalidation(id.0)]));
        let is_recent = self.cache.told.get(&id).is_some_and(|(when, _)| when.elapsed().as_secs() < SHORT);
        if self.cache.is_followed && is_recent {
            self.cache.repeats.extend(all.iter().cloned());
        }
        self.cache.doubtful.insert(id);
        news.notifications.extend(all);
    }

    /// Compares all that the guest may have cached of `top`, and below it, with the host's files. Watches are renewed.
    fn compare_below(&mut self, top: NodeId, news: &mut News) {
        let (mut waiting, mut seen) = (vec![top], HashSet::new());
        while let Some(id) = waiting.pop() {
            let Some(node) = self.nodes.by_id.get(&id).filter(|_| seen.insert(id)) else { continue };
            let (names, is_directory) = (node.names.clone(), node.is(FileType::Directory));
            waiting.extend(self.nodes.children_of(id));
            let Some(known) = self.cache.lasting.get(&id).copied() else { continue };
            let mut reached = self.reach_by_name(id).ok();
            if let Some((handle, found)) = &mut reached {
                let is_watched = match FileType::from_raw_mode(found.stx_mode.into()) {
                    FileType::Directory => self.cache.watch.add(id, handle),
                    FileType::RegularFile => self.cache.watch.add_file(id, handle),
                    _ => true,
                };
                self.cache.blind.extend((!is_watched).then_some(id));
                *found = stat(&*handle).unwrap_or(*found);
            }
            let found = reached.map(|(_, found)| found);
            if found.as_ref().map(Stamp::of) == Some(known) {
                continue;
            }
            self.drop_node(id, if is_directory && found.is_some() { &[] } else { &names }, news);
            let Some(found) = found else {
                self.cache.lasting.insert(id, Stamp::default());
                self.describe(&names, Some(id), ChangeKind::Removed { is_directory, is_gone: false }, news);
                continue;
            };
            self.cache.lasting.insert(id, Stamp::of(&found));
            if is_directory {
                self.drop_absences(id, known, news);
            } else if known.has_other_content(Stamp::of(&found)) {
                self.describe(&names, Some(id), ChangeKind::Written { mode: found.stx_mode.into() }, news);
            }
        }
    }

    /// The guest may have cached that a name is missing which `directory` has gained since it had the stamp `known`.
    fn drop_absences(&mut self, directory: NodeId, known: Stamp, news: &mut News) {
        let names = self.file(directory, false).ok().and_then(|opened| handles::names(&opened).ok());
        for name in names.into_iter().flatten() {
            let child = self.nodes.child(directory, name.as_ref());
            // A node whose file was missing at the last comparison has the default stamp.
            if child.is_some_and(|id| self.cache.lasting.get(&id).is_some_and(|own| *own != Stamp::default()))
            {
                continue;
            }
            news.notifications.push(fuse::expiry(directory.0, &name));
            let found =
                self.path(directory, name.as_ref()).and_then(|path| self.folder.find(&path)).and_then(stat);
            if let Some(found) = found.ok().filter(|found| Stamp::of(found).is_newer_than(known)) {
                self.describe(
                    &[(directory, name)],
                    None,
                    ChangeKind::Created { mode: found.stx_mode.into() },
                    news,
                );
            }
        }
    }

    fn describe(&self, names: &[(NodeId, BString)], node: Option<NodeId>, kind: ChangeKind, news: &mut News) {
        for (directory, name) in names {
            let path = self.path(*directory, name.as_ref()).ok();
            news.changes.extend(
                path.map(|path| Change::new(directory.0, node.map(|id| id.0), path.as_bytes(), kind)),
            );
        }
    }

    /// Starts again with a guest that has cached these attributes. The next news compare them all.
    pub(super) fn reset_cache(&mut self, told: Vec<(NodeId, Stamp)>, lasting: BTreeMap<NodeId, Stamp>) {
        // Closing an inotify instance takes longer than a rewind should, so its watches are kept where they are needed.
        let (mut watch, root) = (std::mem::take(&mut self.cache.watch), self.cache.root);
        watch.retain(|id| lasting.contains_key(id));
        watch.take();
        let told = told.into_iter().map(|(id, stamp)| (id, (Instant::now(), stamp))).collect();
        self.cache = Cache { told, lasting, suspect: [ROOT].into(), root, ..Cache::new(watch) };
    }

    /// What a checkpoint must know of the lasting attributes. Those that may be out of date have the default stamp.
    pub(super) fn lasting_to_save(&mut self) -> Vec<(NodeId, Stamp)> {
        self.collect_events();
        let Cache { lasting, doubtful, pending, watch, .. } = &mut self.cache;
        watch.retain(|id| self.nodes.by_id.contains_key(id));
        lasting.retain(|id, _| self.nodes.by_id.contains_key(id));
        let mut doubtful = std::mem::take(doubtful);
        doubtful.extend(
            pending.iter().flat_map(|((directory, _), (_, node))| node.iter().copied().chain([*directory])),
        );
        lasting
            .iter()
            .map(|(id, stamp)| (*id, if doubtful.contains(id) { stamp.in_doubt() } else { *stamp }))
            .collect()
    }

    pub(super) fn forget_expired(&mut self) {
        let nodes = &self.nodes.by_id;
        self.cache.told.retain(|id, (when, _)| {
            nodes.get(id).is_some_and(|node| node.opens > 0 || when.elapsed() < REMEMBERED)
        });
        self.pages.retain(|id, _| nodes.contains_key(id));
    }
}
