//! How an evaluation starts its agent and its verifier in a guest.

/// The guest agent's first argument for running the evaluated agent. That agent's command follows.
pub const RUN_AGENT: &str = "__agent";
/// Like [`RUN_AGENT`], for the verifier. Standard input is a tar archive to unpack in [`TESTS`].
pub const RUN_VERIFIER: &str = "__verifier";
/// The variable that names the verifier's user: its id, its group's, and those of its other groups, with commas.
pub const VERIFIER_USER: &str = "BELAY_VERIFIER_USER";
pub const TESTS: &str = "/tests";
pub const LOGS: &str = "/logs/verifier";
/// Begins the last line of the verifier's output. The reward file in hex follows, or [`NO_REWARD`] or [`DISTURBED`].
pub const REPORT: &str = "\nbelay-reward: ";
pub const NO_REWARD: &str = "none";
pub const DISTURBED: &str = "disturbed";
