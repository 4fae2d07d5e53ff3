//! What this host is made of, for bug reports. POSIX tells none of it, beyond what `uname` does.

use std::path::Path;

pub fn processor() -> Option<String> {
    None
}

pub fn memory() -> Option<String> {
    None
}

pub fn distribution() -> Option<String> {
    None
}

pub fn filesystem_of(_: &Path) -> Option<String> {
    None
}
