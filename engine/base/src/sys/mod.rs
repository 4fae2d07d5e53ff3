//! All that differs between operating systems. The rest of belay calls the modules here, which call one `system`.
//!
//! `portable` uses only POSIX, and the Cargo feature of that name builds Linux with it. `macos` is that with a few calls of its
//! own. `linux` has in addition what [containers and machines](abilities) are made of.

pub mod abilities;
#[cfg(not(sys = "portable"))]
mod by_process;
pub mod copies;
pub mod files;
pub mod heap;
#[cfg(not(sys = "portable"))]
mod idle;
#[cfg(sys = "linux")]
pub mod linux;
#[cfg(sys = "macos")]
mod macos;
#[cfg(not(sys = "linux"))]
mod portable;
pub mod processes;
#[cfg(any(test, sys = "macos"))]
mod start_strings;
pub mod writers;

#[cfg(sys = "linux")]
use linux as system;
#[cfg(sys = "macos")]
use macos as system;
#[cfg(sys = "portable")]
use portable as system;
#[cfg(not(sys = "linux"))]
pub use system::alarm;
pub use system::{boot_id, hardware, hold};
