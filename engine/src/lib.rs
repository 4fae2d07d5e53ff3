//! What a front end can do with a sandbox, built from the layers below. Undo is the exception, and is in `belay_undo`.
//!
//! [`wiring::open`] opens the store, and [`lookup`] finds the sandbox for a directory. Each other module is one job: taking
//! a [`checkpoint`], running a command with [`exec`] as one of the [`steps`], making a [`fork`], and so on. The engine does
//! not look at the terminal, environment variables or the home directory: a [`Host`](belay_history::host::Host) supplies the
//! settings, and a [`Reporter`](belay_base::progress::Reporter) receives messages and progress.

pub mod checkpoint;
pub mod collect_output;
pub mod comments;
mod detached;
pub mod diff_drivers;
pub mod exec;
pub mod file_history;
pub mod forget;
pub mod fork;
pub mod fork_folders;
pub mod helper;
pub mod integrity;
pub mod isolation;
pub mod layer;
pub mod lookup;
pub mod output;
pub mod processes;
pub mod real_home;
pub mod steps;
pub mod terminal;
pub mod throwaway;
pub mod transfer;
pub mod viewed;
pub mod watching;
pub mod wiring;

#[cfg(test)]
mod tests;
