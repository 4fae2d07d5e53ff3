//! Formats results as styled [`Row`]s, for both the command line and the dashboard. Nothing here does I/O.

pub mod changes;
mod code;
pub mod document;
pub mod findings;
pub mod log;
pub mod outcome;
pub mod preview;
pub mod printed;
pub mod real_home;
mod row;
pub mod syntax;
mod tables;
mod text;
pub mod versions;
pub mod waterfall;
pub mod words;

pub use row::Row;
pub use text::{Needle, visible, width};
