//! Files that only make sense together: a git repository, or a database.

/// A repository's own directory, such as `.git`.
pub fn is_git_directory(has: impl Fn(&str) -> bool) -> bool {
    ["HEAD", "objects", "refs"].into_iter().all(has)
}

/// The database system that keeps its data in a directory with these names, if any.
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

/// What taking a change to a repository or a database back comes to, in words.
#[derive(Default)]
pub struct Reversal {
    pub changes: Vec<String>,
    /// What has changed again. Unless that is to be overwritten, nothing is changed if there is any.
    pub conflicts: Vec<String>,
    /// What cannot go back even if later work is overwritten.
    pub missed: Vec<String>,
}
