//! Coding agents, which report each step to belay through a [`hook`]. [`known`] has the facts about each agent.
//!
//! [`event`] and [`answer`] implement the hook protocols, and [`settings`] edits the files that list hooks. A [`session`]
//! is one conversation, with a [`binding`] to a sandbox, and consists of [`runs`]. [`placement`] chooses the sandbox for an agent.
//! [`launch`] prepares the agent to start there, and uses [`provision`] in a machine and
//! [`admit`] in a container, which both [`sign_in`] with placeholders.
//! [`shell_recording`] records a person's shell in the same way.

use belay_history::sandbox::AgentRules;
mod admit;
pub mod answer;
mod binding;
mod comments;
pub mod event;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod gemini;
pub mod hook;
pub mod json;
pub mod known;
pub mod launch;
pub mod outcome;
pub mod placement;
mod provision;
pub mod runs;
pub mod scripted;
pub mod session;
pub mod settings;
pub mod shell_recording;
pub mod sign_in;
pub mod silence;
pub mod transcript_end;

/// The files of agents that a rewind must not take back.
pub const RULES: AgentRules = AgentRules {
    has_hooks: settings::is_hooked_settings,
    login_paths: || known::Agent::ALL.iter().flat_map(|agent| agent.login_paths()).collect(),
    files_in_home: |home| {
        let profile = known::Profile { home: home.to_owned(), variables: std::env::vars_os().collect() };
        known::Agent::ALL.iter().map(|agent| agent.files(&profile)).collect()
    },
};
