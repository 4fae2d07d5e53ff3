//! The log of what happened in a sandbox. It only grows, and a rewind does not change it.
//!
//! Each [`LogEntry`] holds the hash of the entry before it, and the [`chain`] ends in a head that is sealed with a key.
//! An entry is written in the same transaction as the change that it records, so a kill loses both or neither.

mod chain;
mod entry;

pub(crate) use chain::begin;
pub use chain::{ExportedLogHead, Verdict, read_log, verify_log};
pub use entry::{Event, LogEntry, LogKind};
