//! Saved trees of files: reading them, comparing them and editing them. It knows nothing of sandboxes or of steps.
//!
//! A [`snapshot::Snapshot`] is a host directory as the store has it, and a [`view::FolderView`] reads one. That and a
//! machine's disk each implement [`files::Tree`], and [`files::Files`] reads either by path. [`changes`] walks two trees,
//! and a [`diff::Diff`] adds [`packages`] and the changed lines or rows. An [`editor::Editor`] builds a new snapshot from
//! an old one. [`git`] and [`sqlite`] take a change to a repository or a database back without corrupting it.

pub mod changes;
pub mod diff;
pub mod editor;
pub mod files;
mod foreign_sqlite;
pub mod git;
pub mod handles;
pub mod left_out;
mod masked;
pub mod packages;
pub mod snapshot;
pub mod sqlite;
pub mod units;
pub mod view;
