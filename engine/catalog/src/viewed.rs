//! What a reviewer has seen: versions of files, and the sandbox as a whole. Also the check that the reviewer uses.

use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_store::Json;

use crate::rows::Rows;
use crate::sql;

/// A version of a file that has been viewed.
#[derive(Clone, Debug, PartialEq)]
pub struct ViewedMark {
    pub path: TreePath,
    /// Identifies what the path held.
    pub content: String,
    /// A checkpoint that has this version.
    pub checkpoint: CheckpointNumber,
}

impl Rows<'_> {
    /// The marks, in the order of their checkpoints.
    pub fn viewed_marks(&self) -> Result<Vec<ViewedMark>> {
        let query = "SELECT path, content, checkpoint FROM viewed WHERE sandbox = ? ORDER BY checkpoint";
        sql::all(self.db, query, [self.id], |row| {
            Ok(ViewedMark { path: sql::json(row, 0)?, content: row.get(1)?, checkpoint: row.get(2)? })
        })
    }

    pub fn mark_viewed(&self, mark: &ViewedMark) -> Result<()> {
        let values = (self.id, Json(&mark.path), &mark.content, mark.checkpoint);
        sql::change(self.db, "INSERT OR REPLACE INTO viewed VALUES (?, ?, ?, ?)", values)
    }

    /// Removes the marks of all versions of `path`.
    pub fn unmark_viewed(&self, path: &TreePath) -> Result<()> {
        sql::change(self.db, "DELETE FROM viewed WHERE sandbox = ? AND path = ?", (self.id, Json(path)))
    }

    /// The checkpoint up to which a reviewer has seen the changes. If that was removed, the one before it.
    pub fn last_look(&self) -> Result<CheckpointNumber> {
        let query = "SELECT coalesce(max(number), 0) FROM checkpoints
            WHERE sandbox = ?1 AND number <= (SELECT last_look FROM sandboxes WHERE id = ?1)";
        Ok(self.db.query_row(query, [self.id], |row| row.get(0))?)
    }

    pub fn set_last_look(&self, number: CheckpointNumber) -> Result<()> {
        self.set_column("last_look", number)
    }

    /// The shell line that was last run as a check from the dashboard.
    pub fn check_line(&self) -> Result<Option<String>> {
        self.column("check_line")
    }

    pub fn set_check_line(&self, line: &str) -> Result<()> {
        self.set_column("check_line", line)
    }
}
