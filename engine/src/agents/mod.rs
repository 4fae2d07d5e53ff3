//! Coding agents, which tell belay of each step through a [`hook`].
//!
//! [`known`] has the facts about each agent, [`event`] and [`answer`] its protocol, and [`settings`] the files that
//! name its hooks. A [`session`] is one conversation, with a [`binding`] to a sandbox. It is made of [`runs`], and a
//! [`notice`] tells it of a rewind. [`launch`] makes an agent ready to start, with [`provision`] in a machine.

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

/// Short and masked. It is masked before the last cut, which could hide the shape of a credential.
pub(crate) fn excerpt(text: &str) -> String {
    head(&belay_base::masking::mask(&head(text.trim(), 4 << 10)), 300)
}

/// The first `limit` bytes or so, marked if there were more.
pub(crate) fn head(text: &str, limit: usize) -> String {
    let end = text.floor_char_boundary(limit);
    format!("{}{}", &text[..end], if end < text.len() { "…" } else { "" })
}
