//! belay's themes and their loader.
//!
//! A [`Theme`] is a TOML file that gives each [`Role`] a style. Fitted to a [`Terminal`] it becomes a
//! [`Palette`], which drawing code indexes by role. [`Source`] reads a settings file as editors save them.

mod colour;
mod role;
mod source;
mod theme;

pub use colour::{Depth, Rgb};
pub use role::Role;
pub use source::{Error, Setting, Source};
pub use theme::{Palette, Terminal, Theme};
