//! A reviewer's comments on lines of files, and which agents have been given them.

use belay_base::error::Result;
use belay_base::ids::{CheckpointNumber, CommentNumber, RunNumber, SessionId};
use belay_base::path::TreePath;
use belay_store::{Json, Time};
use jiff::Timestamp;
use rusqlite::{Params, Row};
use serde::{Deserialize, Serialize};

use crate::rows::Rows;
use crate::sql;

#[derive(Clone, Debug, PartialEq)]
pub struct Comment {
    pub number: CommentNumber,
    /// The file's path when the comment was written.
    pub path: TreePath,
    pub text: String,
    pub actor: String,
    pub created_at: Timestamp,
    pub anchor: Anchor,
    /// The session that wrote the lines.
    pub session: Option<SessionId>,
    pub run: Option<RunNumber>,
    /// Whether an agent has been given the comment.
    pub is_delivered: bool,
}

/// The lines that a comment was written on. They can be found again even after their checkpoint is removed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Anchor {
    /// The indices of the lines, counted from 0.
    pub lines: std::ops::Range<u32>,
    /// The text of those lines, with credentials masked.
    pub code: String,
    /// A short hash of each line of the whole file.
    pub hashes: Vec<u32>,
    /// The checkpoint from which to look for a rename of the file.
    pub checkpoint: CheckpointNumber,
}

/// Which comments a session is given, besides those on its own lines and those on lines that no session wrote.
#[derive(Clone, Copy, PartialEq)]
pub enum Strays {
    /// It also gets the comments that another session has not come back for.
    Included,
    Excluded,
}

const IS_DELIVERED: &str = "EXISTS (SELECT 1 FROM deliveries WHERE comment = id)";

impl Rows<'_> {
    /// The comments, oldest first.
    pub fn comments(&self) -> Result<Vec<Comment>> {
        self.select_comments("TRUE", [self.id])
    }

    /// The comments that `session` should be given now.
    pub fn comments_for(&self, session: SessionId, strays: Strays) -> Result<Vec<Comment>> {
        let condition = format!(
            "iif(session IS ?2, NOT EXISTS (SELECT 1 FROM deliveries WHERE (comment, deliveries.session) = (id, ?2)),
                (session IS NULL OR ?3) AND NOT {IS_DELIVERED})"
        );
        self.select_comments(&condition, (self.id, session, strays == Strays::Included))
    }

    fn select_comments(&self, condition: &str, values: impl Params) -> Result<Vec<Comment>> {
        let query = format!(
            "SELECT number, path, text, actor, created_at, anchor, session, run, {IS_DELIVERED} FROM comments
            WHERE sandbox = ?1 AND {condition} ORDER BY id"
        );
        let read = |row: &Row| {
            Ok(Comment {
                number: row.get(0)?,
                path: sql::json(row, 1)?,
                text: row.get(2)?,
                actor: row.get(3)?,
                created_at: row.get::<_, Time>(4)?.0,
                anchor: sql::json(row, 5)?,
                session: row.get(6)?,
                run: row.get(7)?,
                is_delivered: row.get(8)?,
            })
        };
        sql::all(self.db, &query, values, read)
    }

    /// Adds a comment, and returns the number that it is given in place of its own.
    pub fn add_comment(&self, new: &Comment) -> Result<CommentNumber> {
        let number = CommentNumber(self.column::<u64>("last_comment")? + 1);
        self.set_column("last_comment", number)?;
        let insert =
            "INSERT INTO comments (sandbox, number, path, text, actor, created_at, anchor, session, run)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)";
        let Comment { path, text, actor, created_at, anchor, session, run, .. } = new;
        let values =
            (self.id, number, Json(path), text, actor, Time(*created_at), Json(anchor), session, run);
        sql::change(self.db, insert, values).map(|()| number)
    }

    /// Changes a comment's text, so that it is delivered again. Returns false if there is no such comment.
    pub fn reword_comment(&self, number: CommentNumber, text: &str) -> Result<bool> {
        let forget = "DELETE FROM deliveries WHERE comment IN (SELECT id FROM comments WHERE sandbox = ? AND number = ?)";
        sql::change(self.db, forget, (self.id, number))?;
        let update = "UPDATE comments SET text = ? WHERE sandbox = ? AND number = ?";
        Ok(sql::count_changed(self.db, update, (text, self.id, number))? > 0)
    }

    /// Returns false if there is no such comment.
    pub fn remove_comment(&self, number: CommentNumber) -> Result<bool> {
        Ok(sql::count_changed(
            self.db,
            "DELETE FROM comments WHERE sandbox = ? AND number = ?",
            (self.id, number),
        )? > 0)
    }

    /// Records that `session` is given the comment. Returns false if another hook has just done so.
    pub fn deliver_comment(&self, number: CommentNumber, session: SessionId) -> Result<bool> {
        let insert =
            "INSERT OR IGNORE INTO deliveries SELECT id, ?, ? FROM comments WHERE sandbox = ? AND number = ?";
        Ok(sql::count_changed(self.db, insert, (session, Time::now(), self.id, number))? > 0)
    }

    /// Has the comments on a run's lines delivered again.
    pub(crate) fn repeat_comments_on(&self, run: RunNumber) -> Result<()> {
        let forget =
            "DELETE FROM deliveries WHERE comment IN (SELECT id FROM comments WHERE sandbox = ? AND run = ?)";
        sql::change(self.db, forget, (self.id, run))
    }
}
