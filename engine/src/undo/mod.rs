//! Every way to change a sandbox back: rewind, undo, reject, restore and redo.
//!
//! A front end describes what it wants as a [`Request`]. [`Sandbox::plan`](crate::Sandbox::plan) says what that would
//! do, and [`Sandbox::apply`](crate::Sandbox::apply) does it, after working the plan out again under the lock.
//!
//! [`intent`] finds the steps or the checkpoint that a request means. A rewind then moves the whole sandbox. All else
//! is one operation: [`ownership`] finds the changes that belong to the steps, by [`subject`], and the [`planner`]
//! reverses those in a copy of the live snapshot. The result is saved as a checkpoint, and the files are made like it.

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
pub(crate) use history::Standing;
pub use plan::Plan;
pub use request::{Choice, Conflict, Detail as UnitChange, Goal, Kept, Only, Request};
pub(crate) use steps::DiffOf;
pub use steps::{SessionInfo, StepInfo};
