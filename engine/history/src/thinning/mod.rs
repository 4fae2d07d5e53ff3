//! Keeps a store from growing without end.
//!
//! Each checkpoint has a [`fate`], which follows from its age and from what relies on it. [`prune`] removes those that
//! have expired, and [`room`] removes more when the store is full.

mod fate;
pub mod prune;
pub mod room;
mod traces;
