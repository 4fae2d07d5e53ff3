//! What commands say to a machine's supervisor, in the frames of the channel.

use belay_tracing::TraceContext;
use belay_wire::{Process, Task};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::path::TreePath;
use crate::sandbox::SandboxId;
use crate::store::Blocks;
use crate::timeline::{Draft, Move, Outcome};
use crate::tree::LeftOutReason;

/// Held by the supervisor for as long as it lives.
pub(super) const ALIVE_LOCK: &str = "supervisor.lock";
pub(super) const LOG: &str = "supervisor.log";
/// Keeps an answer within one frame.
const MAX_NAMED: usize = 10_000;

/// How a supervisor begins. It answers on its standard output with one [`Answer`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Launch {
    pub(super) sandbox: SandboxId,
    /// Start from this move's target, and not from head.
    pub(super) rewind: Option<Move>,
    pub(super) boot: bool,
    pub(super) trace: Option<TraceContext>,
}

/// The first frame on a connection.
#[derive(Serialize, Deserialize)]
pub(super) struct Envelope {
    pub(super) request: Request,
    pub(super) trace: Option<TraceContext>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Checkpoint(Draft),
    /// A checkpoint that takes no memory from earlier ones, since those may be damaged.
    SaveAnew,
    Rewind(Move),
    Look,
    Ping,
    /// The rules of the network have changed.
    Enforce,
    Stop(Draft),
    Kill,
    /// The rest of the connection is the stream.
    Open {
        task: Task,
        follows_rewinds: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Saved(u64),
    /// An [`Outcome`]. What is left alone is spelled out, because the JSON form of that type is for users.
    Moved(u64, Vec<(TreePath, LeftOutReason)>, Vec<String>),
    Live(Blocks, Option<Vec<Process>>),
    Pong,
}

impl From<Outcome> for Reply {
    fn from(Outcome { saved, left_alone, warnings }: Outcome) -> Self {
        Self::Moved(
            saved,
            left_alone.into_iter().take(MAX_NAMED).map(|left| (left.path, left.reason)).collect(),
            warnings,
        )
    }
}

pub(super) type Answer = Result<Reply>;
