//! Estimates what a command line will do, from its text alone. Checkpoints are taken around the command
//! whatever the estimate is.
//!
//! [`shell`] finds the programs that a line runs, [`programs`] rates the risk of each program, and [`targets`] finds
//! the paths that the programs change.

mod programs;
mod scope;
mod shell;
mod targets;
#[cfg(test)]
mod tests;

use std::path::{Component, Path, PathBuf};

pub use scope::Scope;
use serde::{Deserialize, Serialize};
use targets::Target;
pub use targets::Targets;

use crate::path::spelling_of;

/// How much harm a command may do. Each field is ordered, and a line gets the worst value among its programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Risk {
    pub effect: Effect,
    pub reach: Reach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    /// The command only reads, or is belay itself, which records its own changes.
    ReadOnly,
    Unknown,
    Destructive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    /// Files under the sandbox's root, as far as the text shows.
    Files,
    /// Files outside the sandbox's root, or the packages or processes of the system that the command runs on.
    System,
    /// Another host.
    World,
}

/// The directories that give the paths in a command line their meaning.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub root: &'a Path,
    pub directory: &'a Path,
    /// What `~` means, if that is known.
    pub home: Option<&'a Path>,
}

/// The structure of a command line: its programs, the paths that it changes, and how its commands are joined.
#[derive(Debug, Default)]
pub struct Outline {
    /// The name and arguments of each program. A program that a wrapper such as `sudo` runs comes after the wrapper.
    pub programs: Vec<Vec<String>>,
    /// The paths that the line changes, as they are written in the line.
    pub touched: Vec<String>,
    pub has_pipe: bool,
    /// The line continues after a command fails, as with `;` or `||`.
    pub ignores_status: bool,
    pub is_read_only: bool,
}

impl Outline {
    pub fn of(line: &str) -> Self {
        let mut walk = shell::Walk::new(Place::anywhere());
        Self { is_read_only: walk.line(line).effect == Effect::ReadOnly, ..walk.outline }
    }
}

impl Risk {
    pub const UNKNOWN: Self = Self { effect: Effect::Unknown, reach: Reach::Files };
    pub const NONE: Self = Self { effect: Effect::ReadOnly, reach: Reach::Files };

    pub fn of(line: &str, place: Place) -> (Self, Targets) {
        // If the line sets `HOME`, the meaning of `~` is unknown.
        let mut walk =
            shell::Walk::new(Place { home: place.home.filter(|_| !line.contains("HOME=")), ..place });
        (walk.line(line), walk.targets)
    }

    /// Whether `line`, whose risk is `self`, is read-only and has `belay` as a word. Such a line is taken to run belay,
    /// which records its own changes and may move head.
    pub fn is_belay(self, line: &str) -> bool {
        self.effect == Effect::ReadOnly
            && line.split_whitespace().any(|word| word.rsplit('/').next() == Some("belay"))
    }

    /// The risk and targets of a tool call that edits or deletes the files at `paths`.
    pub fn of_editing(paths: &[String], deletes: bool, place: Place) -> (Self, Targets) {
        let reached = Vec::from_iter(paths.iter().map(|path| place.follow(place.directory, path)));
        let effect = if deletes { Effect::Destructive } else { Effect::Unknown };
        let reach = reached.iter().map(|path| place.reach(path)).max().unwrap_or(Reach::Files);
        let is_complete =
            !paths.is_empty() && paths.iter().all(|path| place.home.is_some() || below_home(path).is_none());
        let paths = reached.into_iter().map(Target::new).collect();
        let directories = vec![place.directory.to_owned()];
        (Self { effect, reach }, Targets { paths, is_complete, directories, ..Targets::default() })
    }

    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self { effect: self.effect.max(other.effect), reach: self.reach.max(other.reach) }
    }
}

/// The rest of `word`, if it begins with `~`, `$HOME` or `${HOME}`.
fn below_home(word: &str) -> Option<&str> {
    let rest = ["~", "$HOME", "${HOME}"].iter().find_map(|home| word.strip_prefix(home))?;
    (rest.is_empty() || rest.starts_with('/')).then(|| rest.trim_start_matches('/'))
}

impl Place<'_> {
    pub fn anywhere() -> Self {
        Self { root: Path::new("/"), directory: Path::new("/"), home: None }
    }

    /// Resolves `path` against the directory `from`, without reading the disk.
    fn follow(&self, from: &Path, path: &str) -> PathBuf {
        // An unknown home directory, such as another user's, counts as outside the sandbox.
        let unknown = Path::new("/~");
        let whole = match below_home(path) {
            Some(rest) => self.home.unwrap_or(unknown).join(rest),
            None if path.starts_with('~') => unknown.join(path),
            None => from.join(path),
        };
        let mut reached = PathBuf::new();
        for part in whole.components() {
            match part {
                Component::ParentDir => _ = reached.pop(),
                part => reached.push(part),
            }
        }
        reached
    }

    fn reach(&self, path: &Path) -> Reach {
        let is_inside = path.starts_with(self.root)
            || path.parent().is_some_and(|own| spelling_of(self.root, own).is_some());
        if is_inside { Reach::Files } else { Reach::System }
    }
}
