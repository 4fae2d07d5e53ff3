//! Coding agents, which report each step to belay through a [`hook`].
//!
//! [`known`] has the facts about each agent, [`event`] and [`answer`] implement the hook protocols, and [`settings`]
//! edits the files that list hooks. A [`session`] is one conversation, with a [`binding`] to a sandbox. A session
//! consists of [`runs`], and a [`notice`] tells its agent about a rewind. [`launch`] prepares an agent to start, and
//! uses [`provision`] in a machine.

mod answer;
mod binding;
mod event;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod gemini;
mod hook;
mod known;
mod launch;
mod notice;
mod outcome;
mod provision;
mod runs;
mod session;
mod settings;
mod silence;
mod trace;

pub use answer::HookAnswer;
pub use event::HookEvent;
pub(crate) use event::without_lone_surrogates;
pub use hook::Caller;
pub use known::{Agent, Profile};
pub use launch::{PROJECT_MOUNT, SANDBOX_VARIABLE};
pub(crate) use notice::{News, Notice, restored};
pub(crate) use outcome::Outcome;
pub use runs::{Run, RunStep};
pub(crate) use session::{Call, Session, SessionId};
pub use settings::{HookState, Installed};
pub(crate) use settings::{MAX_SETTINGS, is_hooked_settings};

/// A short excerpt with credentials masked. Masking comes before the final cut, since a credential that is cut may not
/// be recognised.
pub(crate) fn excerpt(text: &str) -> String {
    head(&belay_base::masking::mask(&head(text.trim(), 4 << 10)), 300)
}

/// Up to `limit` bytes from the start of `text`, followed by an ellipsis if the text was longer.
pub(crate) fn head(text: &str, limit: usize) -> String {
    let end = text.floor_char_boundary(limit);
    format!("{}{}", &text[..end], if end < text.len() { "…" } else { "" })
}
