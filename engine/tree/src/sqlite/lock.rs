//! Takes the locks of an SQLite reader without using SQLite, which would write files beside the database.
//!
//! These are open file description locks. They conflict with SQLite's POSIX locks, and are not released when this
//! process closes another descriptor of the file. See <https://www.sqlite.org/walformat.html>.

use std::fs::File;
use std::os::fd::AsRawFd;

type Bytes = (i64, i64);

/// A writer holds this while it waits for the readers to finish, and no new reader may start.
const PENDING: Bytes = (0x4000_0000, 1);
const SHARED: Bytes = (0x4000_0002, 510);
/// In the WAL index. While the first read mark is held, no page is copied from the WAL into the database.
const FIRST_READ_MARK: Bytes = (123, 1);
/// While any other read mark is held, the WAL does not start again from its beginning.
const LAST_READ_MARK: Bytes = (127, 1);

/// While this lock is held, the database file does not change and its WAL only grows.
pub struct ReadLock<'a>(Vec<(&'a File, Bytes)>);

impl<'a> ReadLock<'a> {
    /// Takes the lock without waiting. `None` if a writer holds a conflicting lock.
    pub fn try_take(database: &'a File, wal_index: Option<&'a File>) -> Option<Self> {
        let marks =
            wal_index.into_iter().flat_map(|index| [(index, FIRST_READ_MARK), (index, LAST_READ_MARK)]);
        let lock = Self([(database, PENDING), (database, SHARED)].into_iter().chain(marks).collect());
        let is_taken = lock.0.iter().all(|&(file, bytes)| set(file, bytes, libc::F_RDLCK as _));
        set(database, PENDING, libc::F_UNLCK as _);
        is_taken.then_some(lock)
    }
}

impl Drop for ReadLock<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|&(file, bytes)| _ = set(file, bytes, libc::F_UNLCK as _));
    }
}

fn set(file: &File, (l_start, l_len): Bytes, l_type: libc::c_short) -> bool {
    let range = libc::flock { l_type, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 };
    // SAFETY: the descriptor is open, and the kernel only reads `range`.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const range) == 0 }
}
