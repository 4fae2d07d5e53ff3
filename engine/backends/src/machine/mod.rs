//! Machine sandboxes: a microVM's disk, memory and processes.
//!
//! Each running machine has a [`supervisor`] process, which commands reach through [`control`]. The supervisor owns the
//! [`live`] machine: a [`vm`], its [`mount`]s, its [`network`] and the requests from [`inside`]. The vm consists of a
//! [`driver`] that runs the guest, the [`disk`] served from the store, and the [`channel`] to the guest agent. Reading
//! a checkpoint needs none of these parts: [`ext4`](belay_image::ext4) reads files straight from the saved blocks.

pub mod abandoned;
pub mod backend;
pub mod channel;
pub mod control;
pub mod create;
pub mod disk;
pub mod driver;
pub(crate) mod fallback;
pub mod images;
pub mod inside;
pub mod kvm;
pub(crate) mod layer;
pub mod live;
pub mod logins;
pub mod mount;
pub mod network;
pub mod options;
pub mod portable;
pub mod protocol;
pub mod qemu;
pub mod readiness;
pub mod replace;
pub mod runner;
pub mod spec;
pub mod state;
pub mod streams;
pub mod supervisor;
pub mod template;
pub mod vm;
