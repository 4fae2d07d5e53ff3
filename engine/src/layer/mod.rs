//! How a container's layer stands to the real home: what it has to apply, and what it no longer needs to cover.

mod follow;
pub(crate) mod pending;

pub use follow::uncover_host_edits;
