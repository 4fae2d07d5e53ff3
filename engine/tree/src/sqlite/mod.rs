//! SQLite databases in a sandbox. A database and its side files are saved and put back as one.
//!
//! A scan holds a [`ReadLock`] while it reads them. To take a change back,
//! [`mod@reverse`] compares the [`schema`] and the [`rows`] of a [`Copy`] of each version.

mod copy;
mod lock;
mod migration;
mod reverse;
mod rows;
mod schema;
mod soundness;

use bstr::{BStr, BString};
pub use copy::{Copy, Parts, is_saved_database};
pub use lock::ReadLock;
pub use reverse::{Additions, Pending, Rules, have_same_contents, reverse};
pub use schema::Kind;
pub(crate) use schema::Schema;

pub(crate) const JOURNAL: &str = "-journal";
pub const WAL: &str = "-wal";
pub const WAL_INDEX: &str = "-shm";
/// What follows a database's name in the names of its files, in the order in which they must be read.
pub const SUFFIXES: [&str; 4] = ["", JOURNAL, WAL, WAL_INDEX];

pub fn part_name(database: &[u8], suffix: &str) -> BString {
    [database, suffix.as_bytes()].concat().into()
}

/// The name of the database that a file of this name would be a side file of.
pub fn database_of(name: &[u8]) -> Option<&BStr> {
    let database = SUFFIXES[1..].iter().find_map(|suffix| name.strip_suffix(suffix.as_bytes()));
    database.filter(|database| !database.is_empty()).map(BStr::new)
}
