//! Requests from programs in a machine to the host. A program runs the guest agent under the name `belay`, which
//! forwards the command line.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub const PROGRAM: &str = "/run/belay/bin/belay";
/// A startup file that makes bash record its commands.
pub const BASHRC: &str = "/run/belay/bin/bashrc";
/// Git's name and email address for the user. The image's `/etc/gitconfig` includes this file.
pub const GIT_SETTINGS: &str = "/run/belay/gitconfig";
/// Holds the directories in which coding agents keep their logins. It is in memory, not on the disk.
pub const AGENTS: &str = "/run/belay/agents";

/// The most requests that a guest may have waiting for an answer.
pub const MAX_REQUESTS: usize = 32;
pub const MAX_LOGIN: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub arguments: Vec<String>,
    pub directory: ByteBuf,
    pub input: ByteBuf,
    /// Set if the machine was restored while this request was pending. The host then reports the restore in the format
    /// that the calling program expects.
    pub restored: Option<Restored>,
    /// The calling program's `TRACEPARENT` and `TRACESTATE`.
    pub trace: [Option<String>; 2],
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub output: ByteBuf,
    pub errors: String,
    pub code: u8,
}

/// Why a machine was restored from a checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Restored {
    pub cause: RestoreCause,
    /// The explanation that a coding agent is given.
    pub text: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum RestoreCause {
    /// The machine continues from where it stopped, and nothing was lost.
    #[default]
    Start,
    Rewind,
    Redo,
    Fork,
    Recovery,
    /// A fork in which a check runs. The coding agents in the fork stay stopped.
    Check,
    /// A rewind to the start of a run whose coding agent has since ended. The restored coding agents are killed.
    Rejection,
}

/// A coding agent's credentials file. Tokens are replaced as they are used, so an older copy may not work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Login {
    /// Relative to [`AGENTS`].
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

/// A bash startup file that reads the user's own, and then records commands with `$BELAY_PROGRAM`.
pub const BASHRC_TEXT: &str = r#"[ -r ~/.bashrc ] && . ~/.bashrc
eval "$("$BELAY_PROGRAM" shell-init bash)"
"#;
/// belay's `.zshenv`. It restores the user's `ZDOTDIR`, from which zsh then reads its other startup files.
pub const ZSHENV_TEXT: &str = r#"if [[ -n $BELAY_ZDOTDIR ]]; then ZDOTDIR=$BELAY_ZDOTDIR; else unset ZDOTDIR; fi
unset BELAY_ZDOTDIR
[[ -r ${ZDOTDIR:-~}/.zshenv ]] && source ${ZDOTDIR:-~}/.zshenv
if [[ -o interactive ]]; then eval "$("$BELAY_PROGRAM" shell-init zsh)"; fi
"#;
