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

pub(crate) use secrets::{MASK, is_for_credentials, mask, mask_lines, mask_named};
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

/// What a line is made of.
#[derive(Debug, Default)]
pub(crate) struct Outline {
    /// The words of each program. One that another runs, as with `sudo`, follows that one.
    pub(crate) programs: Vec<Vec<String>>,
    /// The paths that it changes, as they are written.
    pub(crate) touched: Vec<String>,
    pub(crate) has_pipe: bool,
    /// It goes on after a failure, as with `;` or `||`.
    pub(crate) ignores_status: bool,
    pub(crate) is_read_only: bool,
}

impl Outline {
    pub(crate) fn of(line: &str) -> Self {
        let mut walk = shell::Walk::new(Place { root: Path::new("/"), directory: Path::new("/") });
        Self { is_read_only: walk.line(line).effect == Effect::ReadOnly, ..walk.outline }
    }
}

impl Risk {
    pub(crate) const UNKNOWN: Self = Self { effect: Effect::Unknown, reach: Reach::Files };
    pub(crate) const NONE: Self = Self { effect: Effect::ReadOnly, reach: Reach::Files };

    pub(crate) fn of(line: &str, place: Place) -> Self {
        shell::Walk::new(place).line(line)
    }

    /// Whether the line that has this risk only runs belay, which records its own work and may move head.
    pub(crate) fn is_belay(self, line: &str) -> bool {
        self.effect == Effect::ReadOnly
            && line.split_whitespace().any(|word| word.rsplit('/').next() == Some("belay"))
    }

    /// Of a tool that changes these files.
    pub(crate) fn of_editing(paths: &[String], deletes: bool, place: Place) -> Self {
        let reach = paths.iter().map(|path| place.reach(&place.follow(place.directory, path)));
        let effect = if deletes { Effect::Destructive } else { Effect::Unknown };
        Self { effect, reach: reach.max().unwrap_or(Reach::Files) }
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
