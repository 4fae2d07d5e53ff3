//! Archives: a sandbox's history, log and spans in one file.
//!
//! The [`format`] is a checksummed stream of records: a [`Header`], the rows of the sandbox's [`tables`], spans, and
//! objects.

mod export;
mod format;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod import;
mod tables;

pub use export::Exported;
use serde::{Deserialize, Serialize};

use crate::log::ExportedLogHead;
use crate::sandbox::Spec;
use crate::timeline::Retention;

#[derive(Serialize, Deserialize)]
struct Header {
    name: String,
    spec: Spec,
    head: u64,
    next_number: u32,
    /// Archives of format 1 lack this field.
    #[serde(default)]
    last_step: u32,
    retention: Retention,
    log: ExportedLogHead,
}
