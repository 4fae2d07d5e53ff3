//! Formats results as styled [`Row`]s, for both the command line and the dashboard. Nothing here does I/O.

pub(crate) mod changes;
mod code;
pub(crate) mod document;
pub(crate) mod findings;
pub(crate) mod log;
pub(crate) mod outcome;
pub(crate) mod preview;
mod row;
pub(crate) mod syntax;
mod tables;
mod text;
pub(crate) mod versions;
pub(crate) mod waterfall;
pub(crate) mod words;

pub(crate) use row::Row;
pub(crate) use text::{Needle, visible, width};
