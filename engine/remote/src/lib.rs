//! Moves a sandbox's history out of one store and into another.
//!
//! [`export`] writes an archive, which is one file, and [`import`] reads one as untrusted input. The [`mod@format`] is a
//! checksummed stream of records: a [`header`], the sandbox's rows from the catalog, its spans, and its objects.

pub mod export;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod header;
pub mod import;
