//! What programs in a machine ask of the host. They run the guest agent as `belay`, and it passes its command on.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub const PROGRAM: &str = "/run/belay/bin/belay";
/// Makes bash record its commands.
pub const BASHRC: &str = "/run/belay/bin/bashrc";
/// In memory and not on the disk: the directories in which coding agents keep their logins.
pub const AGENTS: &str = "/run/belay/agents";

/// The most requests that a guest has unanswered.
pub const MAX_REQUESTS: usize = 32;
pub const MAX_LOGIN: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub arguments: Vec<String>,
    pub directory: ByteBuf,
    pub input: ByteBuf,
    /// Set if a restore has completed this request. The host then says so in the asker's own format.
    pub restored: Option<Restored>,
    /// The asker's `TRACEPARENT` and `TRACESTATE`.
    pub trace: [Option<String>; 2],
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub output: ByteBuf,
    pub errors: String,
    pub code: u8,
}

/// Why a machine runs from a checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Restored {
    pub cause: RestoreCause,
    /// For a coding agent to read.
    pub text: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum RestoreCause {
    /// It goes on from where it stopped, and nothing was lost.
    #[default]
    Start,
    Rewind,
    Redo,
    Fork,
    Recovery,
    /// A fork in which a check runs. Its agents stay frozen.
    Check,
    /// A rewind to the start of a run whose agent has ended since. Its agents are ended again.
    Rejection,
}

/// A file of credentials. Tokens are replaced as they are used, so an older copy may be worthless.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Login {
    /// Below [`AGENTS`].
    pub path: String,
    pub content: ByteBuf,
    /// Seconds since the Unix epoch.
    pub modified: u64,
}

impl Answer {
    pub fn failure(reason: impl std::fmt::Display) -> Self {
        Self { errors: format!("belay: {reason}\n"), code: 1, ..Self::default() }
    }
}
