//! Looks for an agent's failures that destroy no data, such as a false claim of success or a weakened test.
//!
//! A [`recorded`] run or a [`transcript`] becomes an [`episode`]. A [`review`] takes its [`findings`] from three sources:
//! the fixed rules in [`signs`], a [`test_command`] that [`verify`] runs at earlier checkpoints, and a model as [`judge`].
//! A [`report`] describes one run's whole [`course`]. [`eval`] runs an agent on a task, and scores it.

mod course;
pub mod episode;
pub mod explore;
pub mod findings;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod judge;
pub mod recorded;
pub mod report;
pub mod review;
pub mod signs;
pub mod test_command;
pub mod transcript;
pub mod verify;
