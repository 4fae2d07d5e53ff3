//! SQLite databases in a sandbox. A database and its side files (journal, write-ahead log or WAL, and WAL index) are
//! saved and restored together.
//!
//! A scan holds a [`ReadLock`] while it reads those files. To reverse a change, [`mod@reverse`] compares the [`schema`]
//! and the [`rows`] of a [`struct@Copy`] of each version.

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
/// The suffixes of a database's file names, in the order in which the files must be read.
pub const SUFFIXES: [&str; 4] = ["", JOURNAL, WAL, WAL_INDEX];

pub fn part_name(database: &[u8], suffix: &str) -> BString {
    [database, suffix.as_bytes()].concat().into()
}

/// If `name` has the suffix of a side file, returns the name of its database.
pub fn database_of(name: &[u8]) -> Option<&BStr> {
    let database = SUFFIXES[1..].iter().find_map(|suffix| name.strip_suffix(suffix.as_bytes()));
    database.filter(|database| !database.is_empty()).map(BStr::new)
}
