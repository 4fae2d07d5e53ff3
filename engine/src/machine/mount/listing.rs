//! Reads a mount's directories. A place in a listing is the hash of a name, so it needs no open handle, holds
//! while entries come and go, and means the same after a rewind.

use std::num::NonZeroUsize;
use std::sync::Arc;

use belay_tree::handles;
use bstr::{BString, ByteSlice};
use lru::LruCache;
use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use super::abi::{Dirent, EntryOut};
use super::nodes::NodeId;
use super::share::Share;

const KEPT: NonZeroUsize = NonZeroUsize::new(32).unwrap();

type Listing = Arc<[(u64, BString)]>;

/// The directories that are being read, each sorted by place.
pub(super) struct Listings(LruCache<NodeId, Listing>);

impl Default for Listings {
    fn default() -> Self {
        Self(LruCache::new(KEPT))
    }
}

impl Share {
    /// The entries behind `place` with their attributes, as many as fit.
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
                    // It is listed, and using it gives the error.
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

    /// What the host deletes would otherwise be remembered for ever.
    fn forget_absent(&mut self, directory: NodeId, listing: &Listing) {
        let is_absent =
            |name: &&BString| listing.binary_search_by_key(&place_of(name), |(place, _)| *place).is_err();
        for name in self.nodes.names_in(directory).filter(is_absent).cloned().collect::<Vec<_>>() {
            // Failing to find it is what forgets it.
            let _ = self.look_up(directory, name.as_bstr());
        }
    }
}

/// Positive as a file offset, and behind `.` and `..`.
fn place_of(name: &[u8]) -> u64 {
    (twox_hash::XxHash3_128::oneshot(name) as u64 >> 2) + 3
}
