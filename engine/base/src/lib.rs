//! What every other part of the engine builds on. It knows nothing of sandboxes or of the store.
//!
//! A function that can fail returns an [`error::Error`], which has a message and a remedy for the user. A slow function
//! takes a [`progress::Reporter`], through which it shows progress and is cancelled. A [`path::TreePath`] names a file
//! inside a sandbox. [`risk`] reads a shell command to tell what it may change, and [`masking`] hides credentials.

pub mod error;
pub mod escapes;
pub mod fault;
pub mod fuzzing;
pub mod ids;
pub mod masking;
pub mod names;
pub mod path;
pub mod progress;
pub mod quoting;
pub mod risk;
pub mod sys;
pub mod text;
pub mod words;
