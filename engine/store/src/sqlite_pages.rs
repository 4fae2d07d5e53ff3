//! Recognises SQLite files, so that they can be split into pages and a small write stores little data.

use std::fs::File;
use std::os::unix::fs::FileExt;

pub const MAGIC: &[u8; 16] = b"SQLite format 3\0";
const WAL_HEADER: u64 = 32;
const FRAME_HEADER: u64 = 24;

/// The first bytes of a file. They identify an SQLite database or WAL, and change when the database
/// commits or the WAL restarts.
pub fn header(file: &File) -> Option<[u8; WAL_HEADER as usize]> {
    let mut header = [0; _];
    file.read_exact_at(&mut header, 0).ok().map(|()| header)
}

pub fn is_database(file: &File) -> bool {
    header(file).is_some_and(|header| header.starts_with(MAGIC))
}

/// Where the pages lie in a database or its WAL. See <https://www.sqlite.org/fileformat2.html>.
#[derive(Clone, Copy)]
pub struct Layout {
    pub(crate) page_size: u64,
    is_wal: bool,
}

impl Layout {
    pub fn of(file: &File) -> Option<Self> {
        let (page_size, is_wal) = match header(file)? {
            [0x37, 0x7f, 0x06, 0x82 | 0x83, _, _, _, _, a, b, c, d, ..] => {
                (u32::from_be_bytes([a, b, c, d]), true)
            }
            header if header.starts_with(MAGIC) => match u16::from_be_bytes([header[16], header[17]]) {
                1 => (1 << 16, false),
                size => (size.into(), false),
            },
            _ => return None,
        };
        let is_valid = page_size.is_power_of_two() && (512..=1 << 16).contains(&page_size);
        is_valid.then_some(Self { page_size: page_size.into(), is_wal })
    }

    /// An endless sequence of the lengths of the file's pages, and of the headers between them.
    pub(crate) fn lengths(self) -> impl Iterator<Item = u64> {
        let frame = [self.is_wal.then_some(FRAME_HEADER), Some(self.page_size)];
        self.is_wal.then_some(WAL_HEADER).into_iter().chain(frame.into_iter().flatten().cycle())
    }
}
