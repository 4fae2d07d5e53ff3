//! Sandboxes and their history. This crate works with any kind of sandbox, and plans no undo.
//!
//! An [`Engine`](sandbox::Engine) is an open store, and finds each [`Sandbox`](sandbox::Sandbox) in it. A sandbox's
//! [`Backend`](sandbox::Backend) hides its kind. What all kinds share is here: every kind saves [`tracked`] host
//! directories, which [`scan`] reads, [`capture`] turns into checkpoints, and [`restore`] writes back. A [`view`] reads a
//! sandbox at one moment. [`watch`] takes checkpoints after writes, and [`thinning`] and [`garbage`] free space.

pub mod access;
pub mod capture;
pub mod detached;
pub mod draft;
pub mod garbage;
pub mod helper;
pub mod host;
pub mod host_edits;
pub mod outside;
pub mod reference;
pub mod removal;
pub mod residents;
pub mod restore;
pub mod run_trace;
pub mod sandbox;
pub mod scan;
pub mod socket;
pub mod spans;
pub mod state;
pub mod telemetry;
pub mod thinning;
pub mod tracked;
pub mod unfinished_folder;
pub mod view;
pub mod watch;
pub mod watch_link;
