//! Moves a sandbox's history out of one store and into another.
//!
//! History travels as [`records`]: a header, the sandbox's rows from the catalog, and its spans. The objects that those
//! refer to travel beside them. Whatever arrives is untrusted, and passes through [`intake`].
//!
//! [`export`] writes all of that to an archive, which is one file in a checksummed [`mod@format`], and [`import`] reads
//! one. A [`remote`] holds the same in encrypted packs, so that a push or a pull moves only what the other side lacks.

pub mod export;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod import;
mod intake;
mod records;
pub mod remote;
