//! The catalog: the SQLite database that lists sandboxes and their history. All of its SQL is in this crate.
//!
//! [`Rows`] reads and writes the rows of one sandbox inside a transaction. Each module adds the methods for one table,
//! next to the typed row that they take and give. A [`Timeline`](timeline::Timeline) holds all the rows that describe a
//! sandbox's past. Values that only a backend understands, such as a checkpoint's state, pass through as JSON text.

pub mod archive;
pub mod checkpoints;
pub mod comments;
pub mod contacts;
pub mod evidence;
mod format_2;
pub mod images;
pub mod kinship;
pub mod log;
pub mod moves;
pub mod notices;
mod outputs;
mod removal;
pub mod retention;
mod rows;
pub mod runs;
pub mod sandboxes;
pub mod sessions;
mod sql;
pub mod steps;
pub mod timeline;
pub mod viewed;

use belay_store::Schema;
pub use outputs::PackedOutput;
pub use rows::{Rows, removed};
/// An open transaction, as the store hands it out.
pub use rusqlite::Connection as Transaction;

pub const SCHEMA: Schema = Schema { tables: include_str!("schema.sql"), upgrades: &[format_2::upgrade] };
/// The format of the stores that this version writes.
pub const FORMAT: usize = SCHEMA.format();
