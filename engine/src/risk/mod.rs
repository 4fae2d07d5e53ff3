//! What a command line is likely to do, from its text alone. That marks commands, and saving never depends on it.
//!
//! [`shell`] finds the programs that a line runs, [`programs`] judges each, and [`secrets`] masks what should
//! not be kept.

mod programs;
mod secrets;
mod shell;
#[cfg(test)]
mod tests;

use std::path::{Component, Path, PathBuf};

pub(crate) use secrets::mask;
use serde::{Deserialize, Serialize};

/// Both parts are ordered, and a line has the worst of its programs'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Risk {
    pub(crate) effect: Effect,
    pub(crate) reach: Reach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Effect {
    /// It only reads, or is belay itself, which records its own work.
    ReadOnly,
    Unknown,
    Destructive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reach {
    /// Files under the sandbox's root, as far as the text shows.
    Files,
    /// Other files, packages or processes of the system that it runs on.
    System,
    /// Another host.
    World,
}

/// Where a line runs.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub(crate) root: &'a Path,
    pub(crate) directory: &'a Path,
}

impl Risk {
    pub(crate) const UNKNOWN: Self = Self { effect: Effect::Unknown, reach: Reach::Files };
    const NONE: Self = Self { effect: Effect::ReadOnly, reach: Reach::Files };

    pub(crate) fn of(line: &str, place: Place) -> Self {
        shell::Walk::new(place).line(line)
    }

    #[must_use]
    pub(crate) fn and(self, other: Self) -> Self {
        Self { effect: self.effect.max(other.effect), reach: self.reach.max(other.reach) }
    }
}

impl Place<'_> {
    /// Where `path` leads, by its text.
    fn follow(&self, from: &Path, path: &str) -> PathBuf {
        let mut reached = PathBuf::new();
        // No home is known here, so anything that begins in one counts as outside.
        let is_home = ["~", "$HOME", "${HOME}"].iter().any(|home| path.starts_with(home));
        for part in if is_home { Path::new("/~") } else { from }.join(path).components() {
            match part {
                Component::ParentDir => _ = reached.pop(),
                part => reached.push(part),
            }
        }
        reached
    }

    fn reach(&self, path: &Path) -> Reach {
        if path.starts_with(self.root) { Reach::Files } else { Reach::System }
    }
}
