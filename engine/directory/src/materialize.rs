//! Writes saved entries to disk.

use std::collections::HashMap;
use std::fmt::Display;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use belay_base::error::{Context, Result};
use belay_base::fault;
use belay_base::path::TreePath;
use belay_base::progress::Reporter;
use belay_base::sys::files;
use belay_store::{Content, Hash, Store};
use belay_tree::handles;
use belay_tree::snapshot::{Body, Entry, Meta};
use bstr::{BStr, ByteSlice};
use parking_lot::Mutex;
use rayon::prelude::*;
use rustix::fs::{
    AtFlags, Mode, Timespec, Timestamps, {self as sys},
};

use crate::attributes::{self, if_permitted, owner};
use crate::plan::Plan;

/// Up to this many paths are synced one by one. With more, it is cheaper to sync the whole filesystem.
const FEW: u64 = 32;

pub struct Materializer<'a> {
    pub store: &'a Store,
    pub root: &'a OwnedFd,
    pub plan: &'a Plan,
    /// The live folder, used to make hard links to files that are not replaced.
    pub live: &'a Entry,
    pub exact_times: bool,
    pub reporter: &'a dyn Reporter,
    pub total: u64,
    pub done: AtomicU64,
    /// The path where each group of hard links was first written. The key includes the content, so a name that was
    /// saved with different bytes gets a separate file.
    pub linked: Mutex<HashMap<(TreePath, Content), TreePath>>,
}

impl Materializer<'_> {
    /// Creates `entry` at `path`, which must not exist. `parent` is the open directory that will hold it.
    pub fn create(&self, parent: &OwnedFd, path: &TreePath, entry: &Entry) -> Result<()> {
        self.reporter.step("restoring files", self.done.fetch_add(1, Ordering::Relaxed), Some(self.total))?;
        let explain = |error: io::Error| match error.kind() {
            io::ErrorKind::AlreadyExists => io::Error::other(
                "the name is taken, or this filesystem takes it for another in the same directory, such as one in another case",
            ),
            _ => error,
        };
        self.try_create(parent, path, entry).map_err(explain).doing(format_args!("restore {}", entry.name))
    }

    pub fn sync_one(&self, handle: impl AsFd) -> io::Result<()> {
        fault::point("file.sync")?;
        if self.syncs_each() { Ok(sys::fsync(handle)?) } else { Ok(()) }
    }

    pub fn sync_rest(&self) -> io::Result<()> {
        fault::point("folder.sync")?;
        files::finish_syncing(self.root.as_fd(), self.syncs_each())
    }

    fn syncs_each(&self) -> bool {
        self.total <= FEW || !files::SYNCS_WHOLE_FILESYSTEM
    }

    fn try_create(&self, parent: &OwnedFd, path: &TreePath, entry: &Entry) -> io::Result<()> {
        let name = path.name();
        fault::point("file.create")?;
        match &entry.body {
            Body::File { size, content, link: None } => self.write_file(parent, name, *content, *size, entry),
            Body::File { size, content, link: Some(first) } => {
                // Start no parallel work while this lock is held. Rayon could give this thread another link to the same
                // file, which would deadlock.
                let (mut linked, group) = (self.linked.lock(), (first.clone(), *content));
                let existing = match linked.get(&group) {
                    Some(written) => Some(written),
                    None => self.stays(first, &entry.body)?.then_some(first),
                };
                if let Some(existing) = existing {
                    let source = handles::open_below(self.root, &existing.parent().unwrap_or_default())?;
                    return Ok(sys::linkat(
                        source,
                        existing.name().as_bytes(),
                        parent,
                        name.as_bytes(),
                        AtFlags::empty(),
                    )?);
                }
                linked.insert(group, path.clone());
                self.write_file(parent, name, *content, *size, entry)
            }
            Body::Dir { .. } => {
                sys::mkdirat(parent, name.as_bytes(), Mode::RWXU)?;
                let directory = handles::open_dir(parent, name)?;
                let children = entry.children(self.store)?;
                children
                    .par_iter()
                    .try_for_each(|child| self.create(&directory, &path.join(&child.name), child))?;
                self.set_meta(&directory, &entry.name, &entry.meta)?;
                self.sync_one(directory)
            }
            Body::Symlink(target) => {
                sys::symlinkat(target.as_bytes(), parent, name.as_bytes())?;
                self.set_meta_by_name(parent, name, &entry.meta)
            }
            Body::Fifo => {
                files::make_fifo(parent.as_fd(), name)?;
                self.set_meta(handles::open_file(parent, name)?, &entry.name, &entry.meta)
            }
            Body::Whiteout => files::make_whiteout(parent.as_fd(), name),
            Body::LeftOut(_) | Body::Unread { .. } => Ok(()),
        }
    }

    fn stays(&self, path: &TreePath, body: &Body) -> Result<bool> {
        Ok(!self.plan.replaces(path)
            && self.live.descendant(self.store, path)?.is_some_and(|entry| entry.body == *body))
    }

    fn write_file(
        &self,
        parent: &OwnedFd,
        name: &BStr,
        content: Content,
        size: u64,
        entry: &Entry,
    ) -> io::Result<()> {
        let file = handles::create_file(parent, name)?;
        let mut offset = 0;
        for piece in content.pieces(self.store, size)? {
            self.reporter.check_cancelled()?;
            fault::point("file.write")?;
            match piece.hash {
                Hash::ZERO => file.set_len(offset + piece.length)?,
                hash => file.write_all_at(&self.store.get(hash)?, offset)?,
            }
            offset += piece.length;
        }
        self.set_meta(&file, &entry.name, &entry.meta)?;
        self.sync_one(file)
    }

    /// Sets the metadata that differs from `meta`. `name` is used only in a notice.
    pub fn set_meta(&self, handle: impl AsFd, name: impl Display, meta: &Meta) -> io::Result<()> {
        fault::point("file.attributes")?;
        if let Some(rights) = attributes::write(&handle, meta)? {
            self.reporter.notice(&format!("{name} is without its {rights}, which the system refused to set"));
        }
        if self.exact_times {
            sys::futimens(&handle, &times(meta))?;
        }
        Ok(())
    }

    fn set_meta_by_name(&self, parent: &OwnedFd, name: &BStr, meta: &Meta) -> io::Result<()> {
        let (user, group) = owner(meta);
        if_permitted(sys::chownat(parent, name.as_bytes(), user, group, AtFlags::SYMLINK_NOFOLLOW))?;
        if self.exact_times {
            sys::utimensat(parent, name.as_bytes(), &times(meta), AtFlags::SYMLINK_NOFOLLOW)?;
        }
        Ok(())
    }
}

fn times(meta: &Meta) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: sys::UTIME_OMIT },
        last_modification: Timespec { tv_sec: meta.mtime.seconds, tv_nsec: meta.mtime.nanoseconds.into() },
    }
}
