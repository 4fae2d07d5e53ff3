//! SQLite for processes that live a few milliseconds.

use std::path::Path;
use std::time::Duration;

use rusqlite::Connection;

const MAX_LOG_BYTES: u64 = 512 << 10;

/// Opens a database, and empties its write-ahead log if that has grown.
///
/// Closing would empty it too, at the cost of three syncs, so hooks and span writers exit without. SQLite's own
/// limit does not help them: the next process reads the whole log, and only ever adds to it.
pub fn open_database(path: &Path) -> rusqlite::Result<Connection> {
    let (connection, mut log) = (Connection::open(path)?, path.as_os_str().to_owned());
    log.push("-wal");
    if std::fs::metadata(log).is_ok_and(|found| found.len() > MAX_LOG_BYTES) {
        connection.busy_timeout(Duration::ZERO)?;
        // If others are using it, a later process does this.
        let _ = connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()));
    }
    Ok(connection)
}
