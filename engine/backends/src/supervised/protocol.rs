//! The messages between commands and a machine's supervisor. They use the same framing as the channel.
//!
//! A supervisor may be older or newer than the command. Any version can ping, stop and kill a supervisor, so those
//! requests, their replies and the format of errors never change. All other requests need the same [`PROTOCOL`].

use belay_base::error::{Error, Remedy, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_catalog::moves::{HeadMove, Outcome};
use belay_history::draft::Draft;
use belay_history::host_edits::Written;
use belay_net::secrets::Value;
use belay_store::Blocks;
use belay_tracing::TraceContext;
use belay_tree::left_out::LeftOutReason;
use belay_wire::{Process, Task};
use serde::{Deserialize, Serialize};

use super::network::keyring::{Lacking, Supply};

pub(crate) const PROTOCOL: u32 = 2;
/// The lock file that the supervisor holds for as long as it runs.
pub const ALIVE_LOCK: &str = "supervisor.lock";
pub(crate) const LOG: &str = "supervisor.log";
/// The most paths that a reply lists as left alone, so that the reply fits in one frame.
const MAX_NAMED: usize = 10_000;

/// The first frame on a connection.
#[derive(Serialize, Deserialize)]
pub struct Envelope {
    pub request: Request,
    pub trace: Option<TraceContext>,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    Ping,
    /// Saves and stops the machine. The string is the actor.
    Stop(String),
    Kill,
    Checkpoint(Draft),
    /// Takes a checkpoint that reuses no memory from earlier checkpoints, since those may be damaged.
    SaveAnew,
    Rewind(Box<HeadMove>),
    Look,
    /// Checks the open connections again, because the network rules have changed.
    Enforce,
    /// Starts a task in the guest. The rest of the connection carries the task's stream.
    Open {
        task: Task,
        follows_rewinds: bool,
    },
    /// Asks which paths the guest has written in its mounts since head.
    Written,
    /// Hands over the values of secrets, which may also have been added or removed.
    Supply(Supply),
    /// Asks for the value behind a placeholder, for a fork.
    Lend(String),
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// The answer to a ping, with the supervisor's [`PROTOCOL`].
    Pong(u32),
    Saved(CheckpointNumber),
    /// The fields of an [`Outcome`]. Paths that were left alone are sent as pairs, because their own type serializes as
    /// JSON for users.
    Moved(CheckpointNumber, Vec<(TreePath, LeftOutReason)>, Vec<String>),
    Live(Blocks, Option<Vec<Process>>),
    Written(Written),
    /// A failure whose remedy each front end words itself. An [`Error`] alone carries its remedy only as text.
    Refused(Error, Remedy),
    Lacking(Lacking),
    Lent(Option<Value>),
}

impl Reply {
    /// Turns an error with a typed remedy into [`Reply::Refused`].
    pub(crate) fn keeping_remedy(answer: Answer) -> Answer {
        answer.or_else(|error| match error.remedy().cloned() {
            None | Some(Remedy::Advice(_)) => Err(error),
            Some(remedy) => Ok(Self::Refused(error, remedy)),
        })
    }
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

pub type Answer = Result<Reply>;

/// The error for a request that is meant for another kind of sandbox.
pub(crate) fn unserved() -> Error {
    Error::usage("this kind of sandbox does not serve that request")
}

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
        let answers: [Answer; 3] = [
            Ok(Reply::Pong(7)),
            Ok(Reply::Saved(CheckpointNumber(7))),
            Err(Error::new(ErrorKind::StoreFull, "a")),
        ];
        assert_eq!(answers.map(|answer| encode(&answer)), [&[0, 0, 7][..], &[0, 1, 7], &[1, 14, 1, b'a', 0]]);
    }

    /// Detects a change of format by measuring each variant's length, decoded from its number followed by bytes of 1.
    #[test]
    fn any_other_change_has_a_new_number() {
        let length = |number| {
            let bytes = [&[number][..], &[1; 400]].concat();
            postcard::take_from_bytes::<Request>(&bytes).ok().map(|(_, rest)| bytes.len() - rest.len())
        };
        assert_eq!(
            (PROTOCOL, Vec::from_iter((0..100).filter_map(length))),
            (2, vec![1, 3, 1, 11, 1, 125, 1, 1, 5, 1, 13, 3])
        );
    }
}
