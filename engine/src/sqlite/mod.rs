//! SQLite databases in a sandbox. A database and its side files are saved and put back as one.
//!
//! A scan holds a [`ReadLock`] while it reads them, and stores them by their [`Layout`]. To take a change back,
//! [`mod@reverse`] compares the [`schema`] and the [`rows`] of a [`Copy`] of each version.

mod copy;
mod lock;
mod migration;
mod reverse;
mod rows;
mod schema;
mod soundness;

use std::fs::File;
use std::os::unix::fs::FileExt;

use bstr::{BStr, BString};
pub(crate) use copy::{Copy, Parts, is_saved_database};
pub(crate) use lock::ReadLock;
pub(crate) use reverse::{Additions, Pending, Rules, have_same_contents, reverse};
pub(crate) use schema::{Kind, Schema};

pub(crate) const MAGIC: &[u8; 16] = b"SQLite format 3\0";
pub(crate) const JOURNAL: &str = "-journal";
pub(crate) const WAL: &str = "-wal";
pub(crate) const WAL_INDEX: &str = "-shm";
/// What follows a database's name in the names of its files, in the order in which they must be read.
pub(crate) const SUFFIXES: [&str; 4] = ["", JOURNAL, WAL, WAL_INDEX];
const WAL_HEADER: u64 = 32;
const FRAME_HEADER: u64 = 24;

pub(crate) fn part_name(database: &[u8], suffix: &str) -> BString {
    [database, suffix.as_bytes()].concat().into()
}

/// The name of the database that a file of this name would be a side file of.
pub(crate) fn database_of(name: &[u8]) -> Option<&BStr> {
    let database = SUFFIXES[1..].iter().find_map(|suffix| name.strip_suffix(suffix.as_bytes()));
    database.filter(|database| !database.is_empty()).map(BStr::new)
}

/// The first bytes of a file. They tell its kind, and change when a database commits or its WAL starts again.
pub(crate) fn header(file: &File) -> Option<[u8; WAL_HEADER as usize]> {
    let mut header = [0; _];
    file.read_exact_at(&mut header, 0).ok().map(|()| header)
}

pub(crate) fn is_database(file: &File) -> bool {
    header(file).is_some_and(|header| header.starts_with(MAGIC))
}

/// Where the pages lie in a database or its WAL. See <https://www.sqlite.org/fileformat2.html>.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) page_size: u64,
    is_wal: bool,
}

impl Layout {
    pub(crate) fn of(file: &File) -> Option<Self> {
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

    /// The lengths of the file's pages, and of the headers between them, without end.
    pub(crate) fn lengths(self) -> impl Iterator<Item = u64> {
        let frame = [self.is_wal.then_some(FRAME_HEADER), Some(self.page_size)];
        self.is_wal.then_some(WAL_HEADER).into_iter().chain(frame.into_iter().flatten().cycle())
    }
}
