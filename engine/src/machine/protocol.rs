//! What commands say to a machine's supervisor, in the frames of the channel.
//!
//! A supervisor may be older or newer than its command. Any version can ping, stop and kill it, so those requests,
//! their replies and an error's form never change. For all else the two must have the same [`PROTOCOL`].

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_store::Blocks;
use belay_tracing::TraceContext;
use belay_tree::left_out::LeftOutReason;
use belay_wire::{Process, Task};
use serde::{Deserialize, Serialize};

use crate::folder::Written;
use crate::sandbox::SandboxId;
use crate::timeline::{Draft, HeadMove, Outcome};

pub(super) const PROTOCOL: u32 = 2;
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
    pub(super) rewind: Option<HeadMove>,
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
    Ping,
    /// By this actor.
    Stop(String),
    Kill,
    Checkpoint(Draft),
    /// A checkpoint that takes no memory from earlier ones, since those may be damaged.
    SaveAnew,
    Rewind(Box<HeadMove>),
    Look,
    /// The rules of the network have changed.
    Enforce,
    /// The rest of the connection is the stream.
    Open {
        task: Task,
        follows_rewinds: bool,
    },
    /// What the guest has written in its mounts since head.
    Written,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    /// With its [`PROTOCOL`].
    Pong(u32),
    Saved(u64),
    /// An [`Outcome`]. What is left alone is spelled out, because the JSON form of that type is for users.
    Moved(u64, Vec<(TreePath, LeftOutReason)>, Vec<String>),
    Live(Blocks, Option<Vec<Process>>),
    Written(Written),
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

#[cfg(test)]
mod tests {
    use belay_base::error::{Error, ErrorKind};
    use belay_store::encode;

    use super::*;

    #[test]
    fn what_every_version_shares_stays_as_it_is() {
        let requests = [Request::Ping, Request::Stop("a".to_owned()), Request::Kill];
        assert_eq!(
            requests.map(|request| encode(&Envelope { request, trace: None })),
            [&[0, 0][..], &[1, 1, b'a', 0], &[2, 0]]
        );
        let answers: [Answer; 3] =
            [Ok(Reply::Pong(7)), Ok(Reply::Saved(7)), Err(Error::new(ErrorKind::StoreFull, "a"))];
        assert_eq!(answers.map(|answer| encode(&answer)), [&[0, 0, 7][..], &[0, 1, 7], &[1, 14, 1, b'a', 0]]);
    }

    /// How many bytes each variant takes, as decoded from its number and then ones.
    #[test]
    fn any_other_change_has_a_new_number() {
        let length = |number| {
            let bytes = [&[number][..], &[1; 400]].concat();
            postcard::take_from_bytes::<Request>(&bytes).ok().map(|(_, rest)| bytes.len() - rest.len())
        };
        assert_eq!(
            (PROTOCOL, Vec::from_iter((0..100).filter_map(length))),
            (2, vec![1, 3, 1, 11, 1, 121, 1, 1, 5, 1])
        );
    }
}
