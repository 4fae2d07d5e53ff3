//! How `belay restore` has the guest put paths back on its disk.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// The archive's last entry. Without it the archive was cut short, and nothing is changed.
pub const IS_WHOLE: &str = "whole";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub path: ByteBuf,
    pub action: Action,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// What the archive has under this step's index takes its place.
    Put,
    Remove,
    /// Where nothing is, an empty directory is made first.
    Own {
        mode: u32,
        uid: u32,
        gid: u32,
    },
}

/// In an entry's pax header: all the extended attributes that it is to have, as `NAME=VALUE` in hex with spaces between.
/// The usual keys cannot say that there are no others, and the tar crate misreads a value that has a line break.
pub const ATTRIBUTES: &str = "BELAY.xattrs";
