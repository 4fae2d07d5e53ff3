//! The messages between belay and the agent inside a machine.
//!
//! [`ToGuest`] and [`ToHost`] travel over one byte link, the channel, cut into frames by [`frame`].
//! Many streams and [`tcp`] connections share it, each with its own [`Window`] in both directions.
//!
//! Saved machines hold an agent that speaks the protocol of its day, so variants are only ever
//! appended and never changed, and [`PROTOCOL`] says which ones an agent knows.

pub mod frame;
pub mod inside;
#[cfg(test)]
mod released;
pub mod replace;
pub mod tcp;
pub mod terminal;
pub mod trial;
mod window;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
pub use window::{CHUNK, WINDOW, Window, weight};

use crate::inside::{Answer, Login, Request, RequestId, Restored};
use crate::tcp::{ConnectionId, Segment};

pub const PROTOCOL: u32 = 1;

/// The most FUSE requests that a guest has unanswered.
pub const MAX_FUSE_REQUESTS: usize = 64;
/// The most data in one FUSE read or write.
pub const MAX_FUSE_DATA: u32 = 256 << 10;

/// What the guest's `resolv.conf` names. The agent answers for it.
pub const NAME_SERVER: std::net::Ipv4Addr = std::net::Ipv4Addr::new(198, 18, 0, 2);

/// Set on the kernel command line while an image is built: the disk is mounted and nothing else.
pub const BARE_BOOT: &str = "BELAY_BARE";

/// Chosen at random by the host, so that ids from different branches of history never meet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StreamId(pub u64);

/// Tells the answer to one request from stale answers that were in flight at a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marker(pub [u8; 16]);

/// Nanoseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WallClock(pub u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToGuest {
    /// The first message after a boot or a restore. Every stream has lost its other end.
    Resume {
        marker: Marker,
        now: WallClock,
        seed: [u8; 32],
        hostname: String,
        /// Those that are not mounted yet are mounted before any program runs.
        mounts: Vec<MountPoint>,
        /// What completes the requests that are pending.
        restored: Restored,
        /// These replace older copies before any program runs.
        logins: Vec<Login>,
    },
    Freeze {
        marker: Marker,
        /// The files to report, below [`inside::AGENTS`].
        logins: Vec<String>,
    },
    Thaw {
        now: WallClock,
    },
    /// Starts `task`, or joins the terminal that already has this id.
    Open {
        stream: StreamId,
        task: Task,
    },
    Input {
        stream: StreamId,
        input: Input,
    },
    /// The answer to a [`ToHost::Fuse`].
    Fuse {
        mount: MountIndex,
        reply: ByteBuf,
    },
    /// FUSE notifications, to be given to the kernel before the next program starts or thaws.
    Stale {
        mount: MountIndex,
        notifications: Vec<ByteBuf>,
    },
    /// Someone has connected to a published port.
    Accept {
        connection: ConnectionId,
        port: u16,
    },
    Tcp {
        connection: ConnectionId,
        segment: Segment,
    },
    Answer {
        id: RequestId,
        answer: Answer,
    },
}

/// A place in the list of mounts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MountIndex(pub usize);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MountPoint {
    pub path: ByteBuf,
    pub is_read_only: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToHost {
    Booted,
    Resumed {
        marker: Marker,
        protocol: u32,
    },
    /// `flushed` is false when the filesystem could not be frozen.
    Frozen {
        marker: Marker,
        flushed: bool,
        processes: Vec<Process>,
        logins: Vec<Login>,
    },
    Output {
        stream: StreamId,
        output: Output,
    },
    /// A request as the kernel wrote it.
    Fuse {
        mount: MountIndex,
        request: ByteBuf,
    },
    /// A program is connecting to `host`, a name or an address.
    Connect {
        connection: ConnectionId,
        host: String,
        port: u16,
    },
    Tcp {
        connection: ConnectionId,
        segment: Segment,
    },
    Request {
        id: RequestId,
        request: Request,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Task {
    Run(Program),
    /// Unpacks the tar archive that arrives as input.
    Unpack {
        into: ByteBuf,
    },
    /// Applies the OCI layer that arrives as input to the root.
    Layer,
    /// Starts a program on a [`terminal`] that outlives the stream, unless one of this name is running.
    Keep {
        name: String,
        program: Program,
        /// What the program is told of the colour behind its text.
        background: Option<[u8; 3]>,
    },
    /// Shows the kept terminal of this name, else the one that was shown last. It ends as its program does.
    View {
        name: Option<String>,
        size: TerminalSize,
    },
    /// Goes on with the output of this stream after a rewind, and starts nothing.
    Rejoin,
    /// Carries out the steps, with the tar archive that arrives as input.
    Replace(Vec<replace::Step>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<ByteBuf>,
    pub env: Vec<(ByteBuf, ByteBuf)>,
    /// Where it starts. If that is gone, in the root.
    pub home: ByteBuf,
    /// Somewhere else to start, which must exist. It may be relative to `home`.
    pub workdir: Option<ByteBuf>,
    pub attachment: Attachment,
    pub user: User,
}

/// By default root.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Attachment {
    Pipes,
    Detached,
    Terminal(TerminalSize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Input {
    Data(ByteBuf),
    End,
    /// Output of this weight was consumed.
    Credit(u32),
    Resize(TerminalSize),
    Signal(i32),
    /// The reader went away.
    HangUp,
    /// Moves a view this many rows back into the scrollback.
    Scroll(i32),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Output {
    Started {
        pid: u32,
    },
    Stdout(ByteBuf),
    Stderr(ByteBuf),
    /// Input of this weight was consumed.
    Credit(u32),
    /// The shell's convention: 128 plus the number of a fatal signal.
    Exited(i32),
    Failed(String),
    /// From the host and never from the guest: something that whoever waits for the stream should know.
    Notice(String),
    /// From here on a view's output draws on a screen of this size. A new size begins with an empty screen.
    Screen {
        size: TerminalSize,
        scrolled: u32,
    },
    /// There is no such terminal to view.
    NoTerminal,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    /// Clock ticks since boot. With the pid it identifies a process, since pids are reused.
    pub started: u64,
    pub command: String,
    /// Listening TCP ports.
    pub ports: Vec<u16>,
}

impl Output {
    /// The bytes that count against the stream's window.
    pub fn weight(&self) -> usize {
        match self {
            Self::Stdout(data) | Self::Stderr(data) => weight(data),
            _ => 0,
        }
    }

    pub fn is_last(&self) -> bool {
        matches!(self, Self::Exited(_) | Self::Failed(_) | Self::NoTerminal)
    }
}
