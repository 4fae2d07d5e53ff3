//! Every way to return a sandbox to an earlier state: rewind, undo, reject, restore and redo.
//!
//! A front end describes what it wants as a [`Request`](request::Request). [`plan`](plan::plan) previews the request.
//! [`apply`](apply::apply) computes the plan again under the lock, and carries it out.
//!
//! [`intent`] finds the steps or the checkpoint that a request refers to. A rewind then moves the whole sandbox. Every
//! other request works in the same way: [`ownership`] finds the changes that belong to the steps, grouped by
//! [`subject`], and the [`planner`] reverses them in a copy of the live snapshot. The result is saved as a checkpoint,
//! and the live files are changed to match it.

mod applied;
pub mod apply;
mod change;
pub mod checks;
pub mod database;
pub mod files;
mod fork_changes;
pub mod history;
mod intent;
pub mod lines;
pub mod merge;
pub mod notice;
mod own_lines;
mod ownership;
pub mod plan;
mod planner;
pub mod preview;
pub mod processes;
pub mod recovery;
pub mod request;
mod restore_paths;
pub mod route;
mod served;
mod shared_repository;
pub mod steps;
pub mod subject;
pub mod target;
pub mod transitions;
pub mod whole_system;
pub mod worktrees;
