//! Every way to return a sandbox to an earlier state: rewind, undo, reject, restore and redo.
//!
//! A front end describes what it wants as a [`Request`]. [`Sandbox::plan`](crate::Sandbox::plan) previews the request.
//! [`Sandbox::apply`](crate::Sandbox::apply) computes the plan again under the lock, and carries it out.
//!
//! [`intent`] finds the steps or the checkpoint that a request refers to. A rewind then moves the whole sandbox. Every
//! other request works in the same way: [`ownership`] finds the changes that belong to the steps, grouped by
//! [`subject`], and the [`planner`] reverses them in a copy of the live snapshot. The result is saved as a checkpoint,
//! and the live files are changed to match it.

mod apply;
mod database;
mod files;
mod history;
mod intent;
mod machine;
mod merge;
mod ownership;
mod plan;
mod planner;
mod request;
mod restore;
mod steps;
mod subject;
mod worktrees;

pub use apply::Applied;
pub(crate) use history::StepStatuses;
pub use plan::Plan;
pub use request::{Choice, Conflict, Detail as UnitChange, Goal, Kept, Only, Request};
pub(crate) use steps::DiffOf;
pub use steps::{SessionInfo, StepInfo};
