//! Container sandboxes: the user's own tools in namespaces of their own, with a home that is copied on write.
//!
//! A running container is [`supervised`](crate::supervised), and the guest agent is its [`init`]. Its [`layout`] says what
//! is mounted where, and which paths are [`hidden`] by the [`mask`]. A checkpoint holds the project and the
//! [layer](belay_tree::view::layer), both read by the folder code, and the list of processes.

mod backend;
mod chores;
pub mod create;
mod hidden;
mod init;
mod layout;
pub(crate) mod live;
mod mask;
pub mod readiness;
mod runner;
pub mod spec;
mod stale;
mod stand_ins;
mod state;
mod system_files;
mod variables;
