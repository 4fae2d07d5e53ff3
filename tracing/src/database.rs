//! Opens SQLite databases for processes that run for only a few milliseconds.

use std::path::Path;
use std::time::Duration;

use rusqlite::Connection;

const MAX_LOG_BYTES: u64 = 512 << 10;

/// Opens a database, and empties its write-ahead log if that has grown.
///
/// Closing the connection would also empty the log, but costs three syncs, so hooks and span writers exit without
/// closing. SQLite's own limit on the log does not help them: each new process reads the whole log and only appends.
pub fn open_database(path: &Path) -> rusqlite::Result<Connection> {
    let (connection, mut log) = (Connection::open(path)?, path.as_os_str().to_owned());
    log.push("-wal");
    if std::fs::metadata(log).is_ok_and(|found| found.len() > MAX_LOG_BYTES) {
        connection.busy_timeout(Duration::ZERO)?;
        // If other processes are using the database, a later process empties the log.
        let _ = connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()));
    }
    Ok(connection)
}
