//! Reads, compares and edits saved trees of files. This crate knows nothing of sandboxes or steps.
//!
//! A [`snapshot::Snapshot`] is a host directory as saved in the store, and a [`view::FolderView`] reads a snapshot. A
//! `FolderView` and a machine's disk both implement [`files::Tree`], and [`files::Files`] reads any tree by path.
//! [`changes`] finds the paths that differ between two trees, and a [`diff::Diff`] adds [`packages`] and the changed
//! lines or rows. An [`editor::Editor`] builds a new snapshot from an old one. [`git`] and [`sqlite`] reverse a change
//! to a repository or a database without corrupting it.

pub mod changes;
pub mod diff;
pub mod editor;
pub mod files;
mod foreign_sqlite;
pub mod git;
pub mod handles;
pub mod left_out;
pub mod mounted;
pub mod packages;
pub mod python_environment;
mod read_text;
pub mod snapshot;
pub mod sqlite;
pub mod units;
pub mod view;
