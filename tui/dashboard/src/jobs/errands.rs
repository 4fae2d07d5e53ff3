//! Errands, which store a reviewer's comments and marks. They run in order, and never wait for an operation to end.

use belay_base::error::Result;
use belay_engine::comments::{self};
use belay_engine::viewed;
use belay_history::sandbox::Sandbox;

use crate::state::Errand;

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
            Self::Looked(number) => sandbox.write_for_reader(|rows| rows.set_last_look(number)),
        }
    }
}
