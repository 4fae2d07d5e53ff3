//! The sockets on which a sandbox's helper processes listen.

use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use belay_base::sys;

use crate::sandbox::Sandbox;

#[derive(Clone, Copy)]
pub enum Socket {
    /// The socket of a machine's supervisor, or of the keeper of a folder's terminals.
    Main,
    Watcher,
}

impl Socket {
    pub fn connect(self, sandbox: &Sandbox) -> io::Result<UnixStream> {
        self.with_address(sandbox, |address| UnixStream::connect(address))
    }

    /// Binds the socket. The caller must make sure that no other process is listening on it.
    pub fn listen(self, sandbox: &Sandbox) -> io::Result<UnixListener> {
        self.with_address(sandbox, |address| {
            // An existing socket file was left by a process that has ended.
            let _ = std::fs::remove_file(address);
            UnixListener::bind(address)
        })
    }

    /// Removes the socket file. A listener calls this before it exits, since its locks may be released before its
    /// socket is closed.
    pub fn withdraw(self, sandbox: &Sandbox) -> io::Result<()> {
        self.with_address(sandbox, |address| std::fs::remove_file(address))
    }

    /// Calls `with` on the socket's address. The sandbox's directory may have too long a path for one.
    fn with_address<T>(self, sandbox: &Sandbox, with: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        let name = match self {
            Self::Main => "socket",
            Self::Watcher => "watcher.socket",
        };
        sys::files::with_short_path(&sandbox.directory(), |directory| with(&directory.join(name)))
    }
}
