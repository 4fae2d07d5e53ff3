//! Errands, which store a reviewer's comments and marks. They run in order, and never wait for an operation to end.

use std::sync::Arc;

use belay_base::error::Result;
use belay_base::ids::{CheckpointNumber, CommentNumber};
use belay_base::path::TreePath;
use belay_engine::comments::{self, Lines};
use belay_engine::viewed;
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_tree::diff::Diff;

pub(crate) enum Errand {
    AddComment(Lines, String),
    /// Changes a comment's text. Empty text removes the comment.
    RewordComment(CommentNumber, String),
    /// Marks files of a diff, whose new side is at the given moment.
    MarkViewed(Arc<Diff>, Vec<usize>, Moment),
    UnmarkViewed(Vec<TreePath>),
    Looked(CheckpointNumber),
}

impl Errand {
    pub(crate) fn run(self, sandbox: &Sandbox) -> Result<()> {
        let unsaved = |text: &str| format!("the comment \"{text}\" is not saved");
        match self {
            Self::AddComment(lines, text) => {
                comments::add(sandbox, &lines, &text).map(drop).map_err(|error| error.within(unsaved(&text)))
            }
            Self::RewordComment(number, text) if text.is_empty() => comments::remove(sandbox, number),
            Self::RewordComment(number, text) => {
                comments::reword(sandbox, number, &text).map_err(|error| error.within(unsaved(&text)))
            }
            Self::MarkViewed(diff, files, to) => viewed::mark(sandbox, &diff, &files, to),
            Self::UnmarkViewed(paths) => viewed::unmark(sandbox, &paths),
            Self::Looked(number) => sandbox.write(|rows| rows.set_last_look(number)),
        }
    }
}
