//! Runs a program so that it finds a copy at the path of a folder.

use rustix::io::Errno;

pub use super::system::enclose;

/// The error that stands for any failure to set up the namespaces. Starting a program never gives this error.
pub const NOT_ISOLATED: Errno = Errno::NOLINK;

/// What a program in a copy can reach besides the copy.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    FilesAndNetwork,
    Files,
    /// It can read the host's other files, and cannot change them.
    Sealed,
}
