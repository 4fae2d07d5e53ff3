//! belay's use of KVM. It knows nothing of the store.

mod probe;

pub use probe::{Unusable, probe};
