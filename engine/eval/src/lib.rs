//! Tries an agent on tasks in Harbor's layout.
//!
//! A [`task`] is read from its directory. [`prepare`] makes one machine for it, from an image or a [`dockerfile`], and each
//! [`trial`] runs in a fork of that machine: one after another on this host, or side by side on [`kubernetes`].

mod contamination;
pub mod dockerfile;
pub mod kubernetes;
pub mod prepare;
pub mod task;
pub mod trial;
