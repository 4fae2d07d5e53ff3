//! The dashboard's I/O. A [`Query`] reads, an [`Operation`] changes the sandbox, and an [`Errand`] keeps a reviewer's
//! notes. An [`Outing`] gives the terminal to another program. All of them report back with events.

mod errands;
mod files;
mod operations;
mod outing;
mod output;
mod queries;

pub(crate) use errands::Errand;
pub(crate) use files::{Source, Wanted};
pub(crate) use operations::{Done, Operation, Trial};
pub(crate) use outing::Outing;
pub(crate) use output::lacks_exit_code;
pub(crate) use queries::Query;
