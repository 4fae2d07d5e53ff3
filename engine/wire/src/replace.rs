//! The steps with which `belay restore` tells the guest to put paths back on its disk.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// The name of the archive's last entry. If it is missing, the archive was cut short and the guest changes nothing.
pub const IS_WHOLE: &str = "whole";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub path: ByteBuf,
    pub action: Action,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// Replaces the path with the archive entry whose name is this step's index.
    Put,
    Remove,
    /// Sets the path's mode and owner. If the path does not exist, an empty directory is created first.
    Own {
        mode: u32,
        uid: u32,
        gid: u32,
    },
}

/// The pax header key that lists all of an entry's extended attributes, as space-separated `NAME=VALUE` pairs in hex.
/// The usual keys cannot say that a file has no other attributes, and the tar crate misreads values with line breaks.
pub const ATTRIBUTES: &str = "BELAY.xattrs";
