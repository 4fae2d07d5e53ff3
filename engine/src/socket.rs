//! The sockets on which a sandbox's helper processes listen.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use crate::sandbox::Sandbox;

#[derive(Clone, Copy)]
pub(crate) enum Socket {
    /// A machine's supervisor, or the keeper of a folder's terminals.
    Main,
    Watcher,
}

impl Socket {
    pub(crate) fn connect(self, sandbox: &Sandbox) -> io::Result<UnixStream> {
        self.with_address(sandbox, |address| UnixStream::connect(address))
    }

    /// The caller knows that nobody else listens there.
    pub(crate) fn listen(self, sandbox: &Sandbox) -> io::Result<UnixListener> {
        self.with_address(sandbox, |address| {
            // One that is there was left by a process that is gone.
            let _ = std::fs::remove_file(address);
            UnixListener::bind(address)
        })
    }

    /// For a listener that is about to end. Its locks may be released before its socket is closed.
    pub(crate) fn withdraw(self, sandbox: &Sandbox) -> io::Result<()> {
        self.with_address(sandbox, |address| std::fs::remove_file(address))
    }

    /// An address has room for only 107 bytes, so it goes through a descriptor of the sandbox's directory, which only
    /// the store's owner can open.
    fn with_address<T>(self, sandbox: &Sandbox, with: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        let name = match self {
            Self::Main => "socket",
            Self::Watcher => "watcher.socket",
        };
        let directory = File::open(sandbox.directory())?;
        with(format!("/proc/self/fd/{}/{name}", directory.as_raw_fd()).as_ref())
    }
}
