//! Reads a mount's directories. A position in a listing is the hash of a name. A position therefore needs no open
//! handle, stays valid while entries are added and removed, and means the same after a rewind.

use std::num::NonZeroUsize;
use std::sync::Arc;

use belay_tree::handles;
use belay_wire::fuse::{Dirent, EntryOut};
use bstr::{BString, ByteSlice};
use lru::LruCache;
use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use super::nodes::NodeId;
use super::share::Share;

const KEPT: NonZeroUsize = NonZeroUsize::new(32).unwrap();

type Listing = Arc<[(u64, BString)]>;

/// The listings of the directories that the guest is reading, each sorted by position.
pub(super) struct Listings(LruCache<NodeId, Listing>);

impl Default for Listings {
    fn default() -> Self {
        Self(LruCache::new(KEPT))
    }
}

impl Share {
    /// Returns the entries after position `place` with their attributes, as many as fit in `room` bytes.
    pub(super) fn list(&mut self, directory: NodeId, place: u64, room: usize) -> Result<Vec<u8>> {
        let listing = match self.listings.0.get(&directory) {
            Some(listing) if place > 0 => Arc::clone(listing),
            _ => self.read_listing(directory)?,
        };
        let mut reply = Vec::new();
        for (next, name) in &listing[listing.partition_point(|(own, _)| *own <= place)..] {
            let end = reply.len() + (size_of::<(EntryOut, Dirent)>() + name.len()).next_multiple_of(8);
            if end > room {
                return Ok(reply);
            }
            let above = self.nodes.by_id.get(&directory).and_then(|node| node.names.first());
            let bare = |id: NodeId| (EntryOut::default(), id.0, FileType::Directory.as_raw_mode());
            let (entry, inode, mode) = match name.as_slice() {
                b"." => bare(directory),
                b".." => bare(above.map_or(directory, |(parent, _)| *parent)),
                _ => match self.look_up(directory, name.as_bstr()) {
                    Ok(entry) => (entry, entry.node, entry.attr.mode),
                    Err(Errno::NOENT) => continue,
                    // List the entry anyway. The guest gets the error when it uses the entry.
                    Err(_) => (EntryOut::default(), *next, 0),
                },
            };
            let dirent = Dirent { inode, next: *next, name_length: name.len() as u32, kind: mode >> 12 };
            reply.extend([entry.as_bytes(), dirent.as_bytes(), name].concat());
            reply.resize(end, 0);
        }
        if reply.is_empty() {
            self.forget_absent(directory, &listing);
        }
        Ok(reply)
    }

    fn read_listing(&mut self, directory: NodeId) -> Result<Listing> {
        self.watch(directory);
        let opened = self.file(directory, false)?;
        let names = self.folder.insist_on(&opened, || {
            handles::names(&opened).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
        })?;
        let mut listing: Vec<_> = names.into_iter().map(|name| (place_of(&name), name)).collect();
        listing.extend([(1, ".".into()), (2, "..".into())]);
        listing.sort_unstable();
        let listing = Listing::from(listing);
        self.listings.0.put(directory, Arc::clone(&listing));
        Ok(listing)
    }

    /// Forgets the names that are missing from `listing`. Files that the host deletes would otherwise stay for ever.
    fn forget_absent(&mut self, directory: NodeId, listing: &Listing) {
        let is_absent =
            |name: &&BString| listing.binary_search_by_key(&place_of(name), |(place, _)| *place).is_err();
        for name in self.nodes.names_in(directory).filter(is_absent).cloned().collect::<Vec<_>>() {
            // A lookup that does not find the name removes it from the nodes.
            let _ = self.look_up(directory, name.as_bstr());
        }
    }
}

/// A name's position in a listing. The value is positive as a file offset, and comes after `.` and `..`.
fn place_of(name: &[u8]) -> u64 {
    (twox_hash::XxHash3_128::oneshot(name) as u64 >> 2) + 3
}
