//! Writes snapshots back to host directories.
//!
//! A [`transition`] leads from a directory's live snapshot to a target. [`put_back`] carries transitions out, all or
//! none, and spares the files that are [`in_use`]. [`write_copy`] fills a new directory instead.

pub mod in_use;
mod live_databases;
pub mod put_back;
pub mod transition;
pub mod write_copy;
