//! The messages between belay and the guest agent inside a machine or a container.
//!
//! [`ToGuest`] and [`ToHost`] travel over one byte stream, called the channel, which [`frame`] splits into frames. Many
//! streams and [`tcp`] connections share the channel, each with its own [`Window`] in both directions.
//!
//! A saved machine contains the guest agent that it was booted with, which may speak an older protocol. So variants are
//! only ever appended and never changed, and [`PROTOCOL`] says which variants a guest agent knows.

pub mod container;
pub mod frame;
pub mod fuse;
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

pub const PROTOCOL: u32 = 2;
/// From this protocol on, a guest agent knows [`ToGuest::Changed`] and [`ToGuest::FuseData`].
pub const FOLLOWS_CHANGES: u32 = 2;

/// The most FUSE requests that a guest may have waiting for a reply.
pub const MAX_FUSE_REQUESTS: usize = 64;
/// The most data in one FUSE read or write.
pub const MAX_FUSE_DATA: u32 = 256 << 10;

/// The name server in the guest's `resolv.conf`. The guest agent answers the queries sent to this address.
pub const NAME_SERVER: std::net::Ipv4Addr = std::net::Ipv4Addr::new(198, 18, 0, 2);
/// The host name of the supervisor's own services.
pub const OWN_HOST: &str = "belay.internal";
/// The port of [`OWN_HOST`] at which the user's SSH agent is, and the socket by which programs reach that.
pub const SSH_AGENT_PORT: u16 = 22;
pub const SSH_AGENT_SOCKET: &str = "/run/belay-ssh-agent";

/// Set on the kernel command line while an image is built. The guest then mounts only the disk.
pub const BARE_BOOT: &str = "BELAY_BARE";

/// Identifies a stream. The host picks ids at random, so that ids from different branches of history never collide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StreamId(pub u64);

/// Matches an answer to its request, so that stale answers that were in flight at a checkpoint are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marker(pub [u8; 16]);

/// Numbers the host's connections to the guest, so that messages from an old connection can be recognised.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Generation(pub u64);

/// Nanoseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WallClock(pub u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToGuest {
    /// The first message after a boot or a restore. The host's end of every open stream is gone.
    Resume {
        marker: Marker,
        now: WallClock,
        seed: [u8; 32],
        hostname: String,
        /// The guest mounts any of these that are not mounted yet, before any program runs.
        mounts: Vec<MountPoint>,
        /// The guest gives this to every program whose request is pending, in place of an answer.
        restored: Restored,
        /// The newest logins, which replace the guest's copies before any program runs.
        logins: Vec<Login>,
    },
    Freeze {
        marker: Marker,
        /// The login files to report, relative to [`inside::AGENTS`].
        logins: Vec<String>,
    },
    Thaw {
        now: WallClock,
    },
    /// Starts `task`, or reconnects to the stream that already has this id.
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
    /// A client on the host has connected to a published port.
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
    /// The guest applies the notifications that it has got, and then raises inotify events for `changes`.
    Changed {
        mount: MountIndex,
        changes: Vec<fuse::Change>,
    },
    /// A long answer to a [`ToHost::Fuse`], which follows this frame [as it is](frame::with_data).
    FuseData {
        mount: MountIndex,
        length: u32,
    },
    /// The text of [`inside::GIT_SETTINGS`].
    GitSettings(String),
}

/// An index into the list of mounts.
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
    /// A FUSE request, exactly as the guest's kernel wrote it.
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
    /// Starts a program on a [`terminal`] that outlives the stream, unless a terminal of this name is running.
    Keep {
        name: String,
        program: Program,
        /// The background colour to report when the program asks the terminal for it.
        background: Option<[u8; 3]>,
    },
    /// Shows the terminal of this name, or without a name the one that was started or shown last. The stream ends when
    /// the terminal's program does.
    View {
        name: Option<String>,
        size: TerminalSize,
    },
    /// Resumes this stream's output after a rewind, and starts nothing.
    Rejoin,
    /// Carries out the steps of a `belay restore`. The files come from the tar archive that arrives as input.
    Replace(Vec<replace::Step>),
    /// Only a container's guest agent knows this task.
    Chore(container::Chore),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<ByteBuf>,
    pub env: Vec<(ByteBuf, ByteBuf)>,
    /// The default working directory. If it does not exist, the program starts in `/`.
    pub home: ByteBuf,
    /// A working directory to use instead of `home`, which must exist. It may be relative to `home`.
    pub workdir: Option<ByteBuf>,
    pub attachment: Attachment,
    pub user: User,
}

/// The user that a program runs as. The default is root.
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
    /// The host has consumed output of this [`weight`], so the guest may send that much more.
    Credit(u32),
    Resize(TerminalSize),
    Signal(i32),
    /// The reader of the stream's output has disconnected.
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
    /// The guest has consumed input of this [`weight`], so the host may send that much more.
    Credit(u32),
    /// The exit code. As in a shell, a fatal signal gives 128 plus the signal's number.
    Exited(i32),
    Failed(String),
    /// A message for the client that waits on the stream. Only the host produces it, never the guest.
    Notice(String),
    /// The view's following output draws on a screen of this size. When the size changes, the screen starts empty.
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
