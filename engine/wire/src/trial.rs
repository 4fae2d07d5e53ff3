//! How an evaluation starts its agent and its verifier in a guest.

/// The guest agent's first argument for running the evaluated agent. That agent's command follows.
pub const RUN_AGENT: &str = "__agent";
/// Like [`RUN_AGENT`], for the verifier. Standard input is a tar archive to unpack in [`TESTS`].
pub const RUN_VERIFIER: &str = "__verifier";
pub const TESTS: &str = "/tests";
pub const LOGS: &str = "/logs/verifier";
/// Begins the last line of the verifier's output. The reward file in hex follows, or [`NO_REWARD`] or [`DISTURBED`].
pub const REPORT: &str = "\nbelay-reward: ";
pub const NO_REWARD: &str = "none";
pub const DISTURBED: &str = "disturbed";
