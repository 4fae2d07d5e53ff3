//! Groups of files that are only valid together: a git repository, or a database.

/// Whether a directory is a git directory, such as `.git`. `has` says whether the directory contains a name.
pub fn is_git_directory(has: impl Fn(&str) -> bool) -> bool {
    ["HEAD", "objects", "refs"].into_iter().all(has)
}

/// The database system whose data directory contains these file names, if any.
pub fn database_system<'a>(names: impl Iterator<Item = &'a [u8]> + Clone) -> Option<&'static str> {
    let has = |wanted: &str| names.clone().any(|name| name == wanted.as_bytes());
    names.clone().find_map(|name| match name {
        b"PG_VERSION" if has("global") || has("base") || has("pg_wal") => Some("PostgreSQL"),
        b"ibdata1" | b"mysql.ibd" | b"aria_log_control" => Some("MySQL"),
        b"WiredTiger.turtle" => Some("MongoDB"),
        b"data.mdb" => Some("LMDB"),
        _ if name.starts_with(b"MANIFEST-") && has("CURRENT") => Some("LevelDB or RocksDB"),
        _ if name.ends_with(b".aof.manifest") => Some("Redis"),
        _ => None,
    })
}

/// The outcome of reversing a change to a repository or a database, as messages for the user.
#[derive(Default)]
pub struct Reversal {
    pub changes: Vec<String>,
    /// Later changes that the reversal would lose. If there are any, nothing is changed unless overwriting is on.
    pub conflicts: Vec<String>,
    /// What cannot be reversed even if later work is overwritten.
    pub missed: Vec<String>,
}
