//! How an evaluation starts its agent and its verifier in a guest.

/// The first argument of the guest's program, before the agent's command.
pub const RUN_AGENT: &str = "__agent";
/// The same for the verifier. Its input is a tar archive of [`TESTS`].
pub const RUN_VERIFIER: &str = "__verifier";
pub const TESTS: &str = "/tests";
pub const LOGS: &str = "/logs/verifier";
/// Begins the last line of the verifier's output. What follows is the reward file in hex, or one of the words below.
pub const REPORT: &str = "\nbelay-reward: ";
pub const NO_REWARD: &str = "none";
pub const DISTURBED: &str = "disturbed";
