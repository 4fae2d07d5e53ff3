//! Gives an agent the comments that a reviewer has written on lines of its work.

use belay_base::error::Result;
use belay_catalog::comments::Strays;
use belay_engine::comments::{PlacedComment, place};

use crate::session::Session;

/// Agents cut a hook's text at about 10,000 characters. The comments that do not fit come with the next event.
const MAX_BYTES: usize = 7000;

impl Session {
    /// Returns the comments that this session has yet to be given, as text for the model, and marks them as given.
    pub(crate) fn take_comments(&self, strays: Strays) -> Result<Option<String>> {
        let pending = self.sandbox.read(|rows| rows.comments_for(self.id, strays))?;
        // A subagent has a narrow task, and its parent would never hear of the comment.
        if pending.is_empty() || self.subagent.is_some() {
            return Ok(None);
        }
        let (placed, mut text) = (place(&self.sandbox, pending)?, String::new());
        self.write(|rows| {
            for (comment, words) in placed.iter().map(|comment| (comment, describe(comment))) {
                if (text.is_empty() || text.len() + words.len() <= MAX_BYTES)
                    && rows.deliver_comment(comment.id, self.id)?
                {
                    text += &words;
                }
            }
            Ok(())
        })?;
        let lead = "The user has reviewed the code in belay, and left these comments. Address them.";
        Ok((!text.is_empty()).then(|| format!("{lead}{text}")))
    }
}

fn describe(comment: &PlacedComment) -> String {
    let code: String = comment.code.lines().map(|line| format!("| {line}\n")).collect();
    let remark = if comment.outdated { " (this code has been changed or removed since)" } else { "" };
    format!("\n\n{}{remark}\n{code}{}", comment.place(), comment.text)
}
