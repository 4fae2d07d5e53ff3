//! belay's themes and their loader.
//!
//! A [`Theme`] is a TOML file that gives each [`Role`] a style. Converting a theme for a [`Terminal`] gives a
//! [`Palette`], which drawing code indexes by role. [`Source`] reads a settings file, however an editor saved it.

mod colour;
mod role;
mod source;
mod theme;

pub use colour::{Depth, Rgb};
pub use role::Role;
pub use source::{Error, Setting, Source};
pub use theme::{Palette, Terminal, Theme};
