//! Questions about all of a sandbox's checkpoints at once.

mod deleted;
mod search;
mod versions;

pub use deleted::Deleted;
pub use search::{Hit, Query, Scope};
pub use versions::Version;
