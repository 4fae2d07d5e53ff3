//! The messages that start a container, and the chores that its guest agent does afterwards.
//!
//! The host starts the guest agent under the name [`INIT`], with the channel as its standard input. The guest agent
//! mounts an empty filesystem for the *mask* and sends [`Startup::Ready`]. The host fills the mask and sends a
//! [`Layout`]. After [`Startup::Started`], the channel carries the same messages as a machine's.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::Process;

/// The guest agent's name as a container's init. Its arguments are a lock file, and the directory for the mask.
pub const INIT: &str = "belay-container";

/// A file that exists only inside a container.
pub const MARKER: &str = "/run/belay/container";

/// Holds a step's number. The guest agent marks the program and all its descendants as started by that step.
pub const STEP_VARIABLE: &str = "BELAY_STEP";

#[derive(Debug, Serialize, Deserialize)]
pub enum Startup {
    Ready,
    Started {
        /// The init's process id on the host.
        pid: u32,
        /// Why the container has no way out to the network.
        offline: Option<String>,
        /// The optional mounts that failed, each with the reason.
        skipped: Vec<String>,
    },
    /// This user may not create the namespaces.
    Forbidden(String),
    /// The kernel refused an overlay.
    NoOverlay(String),
    Failed(String),
}

/// What the container's files are made of. The mask is its root directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layout {
    /// In the order in which they are mounted. Missing mount points are created.
    pub mounts: Vec<Mount>,
    /// The directories to create afterwards.
    pub directories: Vec<ByteBuf>,
    pub home: ByteBuf,
    pub hostname: String,
    /// Process ids start above this one, so that a lock file from an earlier start names no running process.
    pub last_pid: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub at: ByteBuf,
    pub source: Source,
    /// Whether the container starts even if this cannot be mounted.
    pub is_optional: bool,
}

/// Paths are the host's, and must not lead through a symbolic link.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Source {
    /// A file, or a directory with the mounts below it.
    ReadOnly(ByteBuf),
    Writable(ByteBuf),
    Device(ByteBuf),
    Overlay {
        /// The topmost first.
        lower: Vec<ByteBuf>,
        /// The upper directory and a directory for work directories. Without them the overlay is read-only.
        upper: Option<[ByteBuf; 2]>,
    },
    /// A new filesystem of this type, such as `proc`, with these options.
    New(String, Vec<(String, String)>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Chore {
    /// Prints one frame for each [`Resident`].
    List,
    /// Makes the overlays forget the names that no program is using.
    Refresh,
    /// Mounts the home directory again over the old mount, so that even the names in use are looked up anew.
    MountHomeAgain,
    /// Adds mounts, for what has appeared on the host since the start.
    Mount(Vec<Mount>),
}

/// A process in a container.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resident {
    pub process: Process,
    pub parent: u32,
    /// The number in the [`STEP_VARIABLE`] of the program that this process descends from.
    pub step: Option<u64>,
    /// Whether it is a coding agent or a recorded shell, has started one, or was started outside any step.
    pub is_agent: bool,
}
