//! The header of an entry in a tar stream that belay writes.

use tar::{EntryType, Header};

/// A header for an entry that root owns, and that was modified just now.
pub fn header(kind: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(jiff::Timestamp::now().as_second() as u64);
    header
}
