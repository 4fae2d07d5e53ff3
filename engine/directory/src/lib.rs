//! Reads a directory of the host into a snapshot, and writes a snapshot back. Every kind of sandbox uses it.
//!
//! A [`scanner::Scanner`] walks a [`root::Root`] under its ignore [`rules`], and gives a [`scan::Scan`]. If [`inotify`]
//! watches the directory, a [`ledger::Ledger`] lists what was written, and the scan reads only that [`increment`].
//!
//! For a rewind or an undo, a [`plan::Plan`] lists what differs between the live snapshot and the target, and a
//! [`restore::Restore`] carries the plan out in steps that can be reversed.

pub mod attributes;
mod exchange;
pub mod found;
pub mod git_locks;
pub mod increment;
#[cfg(sys = "linux")]
pub mod inotify;
pub mod ledger;
#[cfg(sys = "linux")]
pub mod links;
pub mod materialize;
pub mod mend;
pub mod partial;
pub mod plan;
pub mod restore;
pub mod root;
pub mod rules;
pub mod sanitize;
pub mod scan;
pub mod scanner;
pub mod spare;
pub mod underlay;
