//! Machine sandboxes: a microVM's disk, memory and processes.
//!
//! A running machine is [`supervised`](crate::supervised). Its supervisor owns the [`live`] machine: a [`vm`] and its
//! [`mount`]s. The vm consists of a [`driver`] that runs the guest, and the [`disk`] served from the store. Reading a
//! checkpoint needs none of these parts: [`ext4`](belay_image::ext4) reads files straight from the saved blocks.

pub mod artifacts;
pub mod backend;
pub mod create;
#[cfg(machines)]
pub mod disk;
pub mod driver;
pub(crate) mod fallback;
pub mod images;
#[cfg(machines)]
pub mod kvm;
#[cfg(machines)]
pub(crate) mod layer;
#[cfg(machines)]
pub mod live;
pub mod logins;
pub mod options;
pub mod portable;
#[cfg(machines)]
pub mod qemu;
pub mod readiness;
pub mod replace;
mod requests;
pub mod runner;
#[cfg(machines)]
pub(crate) mod served;
pub mod spec;
pub mod state;
#[cfg_attr(not(machines), path = "no_template.rs")]
pub mod template;
#[cfg(machines)]
pub mod vm;

pub use belay_mount as mount;
