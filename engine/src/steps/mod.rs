//! Records steps. A step is something that runs in a sandbox, with a checkpoint before it and one after it.
//!
//! A [`beginning`] describes a step, and an [`open`] step is one that has not ended. At both ends belay [`observe`]s
//! the evidence by which an undo tells the step's changes from others. Most of that is the step's [`footprint`].

pub mod beginning;
pub mod footprint;
pub mod observe;
pub mod open;
pub mod typed;
