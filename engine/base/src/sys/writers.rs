//! Which host processes are writing to which files. Other users' processes are not visible.

use std::collections::HashSet;

pub use super::system::{mapped_inodes, survey, survey_among};
use crate::path::TreePath;

pub struct OpenForWriting {
    pub path: TreePath,
    pub pid: u32,
    /// The process appends to the file, or has the file as its standard output or standard error.
    pub is_stream: bool,
    /// The kernel puts each of its writes at the file's end.
    pub appends: bool,
}

#[derive(Default)]
pub struct Writers {
    pub open: Vec<OpenForWriting>,
    /// Deleted files that are still open for writing, with the paths that they had.
    pub deleted: Vec<OpenForWriting>,
    /// The same inodes that [`mapped_inodes`] returns.
    pub mapped: HashSet<u64>,
    /// The system would not tell, so any file may be open for writing.
    pub is_unknown: bool,
}
