//! Remotes: S3 buckets and directories that hold sandboxes, encrypted. docs/store-format.md describes the layout.
//!
//! [`Remotes`] is the store's list of them, and opens a [`Remote`]. That has a [`bucket`] for the bytes, a [`key`] that
//! seals them, and a local cache of what it has seen. Each sandbox there has a [`manifest`], which names the [`packs`] that
//! hold its objects and its [`history`]. [`push`] writes packs and then the manifest, and [`pull`] makes a mirror of them.
//! Sandboxes may use each other's packs, and [`upkeep`] erases what none of them needs.

mod bucket;
mod follow;
mod history;
mod key;
mod manifest;
mod open;
mod packs;
mod pull;
mod push;
mod settings;
mod upkeep;

pub use bucket::Variables;
pub use follow::{follow_pulls, follow_pushes};
pub use key::Key;
pub use manifest::Listed;
pub use open::{Remote, Transferred};
pub use pull::pull;
pub use push::{PushOptions, push};
pub use settings::{Address, Remotes};
pub use upkeep::erase;
