//! Container sandboxes: the user's own tools in namespaces of their own, with a home that is copied on write.
//!
//! A running container is [`supervised`](crate::supervised), and the guest agent is its [`init`]. Its [`layout`] says what
//! is mounted where, and which paths are [`hidden`] by the [`mask`]. A checkpoint holds the project and the
//! [layer](belay_tree::view::layer), both read by the folder code, and the list of processes.

pub mod apparmor;
mod backend;
mod chores;
pub mod create;
mod hidden;
#[cfg_attr(not(sys = "linux"), path = "no_init.rs")]
mod init;
#[cfg(sys = "linux")]
mod layout;
#[cfg(sys = "linux")]
pub(crate) mod live;
#[cfg(sys = "linux")]
mod mask;
pub mod readiness;
mod runner;
pub mod spec;
mod stale;
mod stand_ins;
mod state;
#[cfg(sys = "linux")]
mod system_files;
mod variables;
