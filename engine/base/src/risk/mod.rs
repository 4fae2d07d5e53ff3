//! What a command line is likely to do, from its text alone. The sandbox is saved around it whatever that is.
//!
//! [`shell`] finds the programs that a line runs, [`programs`] judges each, and [`targets`] finds the paths that they
//! change.

mod programs;
mod shell;
mod targets;
#[cfg(test)]
mod tests;

use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};
use targets::Target;
pub use targets::Targets;

/// Both parts are ordered, and a line has the worst of its programs'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Risk {
    pub effect: Effect,
    pub reach: Reach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    /// It only reads, or is belay itself, which records its own work.
    ReadOnly,
    Unknown,
    Destructive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    /// Files under the sandbox's root, as far as the text shows.
    Files,
    /// Other files, packages or processes of the system that it runs on.
    System,
    /// Another host.
    World,
}

/// Where a line runs.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub root: &'a Path,
    pub directory: &'a Path,
    /// What `~` means, if that is known.
    pub home: Option<&'a Path>,
}

/// What a line is made of.
#[derive(Debug, Default)]
pub struct Outline {
    /// The words of each program. One that another runs, as with `sudo`, follows that one.
    pub programs: Vec<Vec<String>>,
    /// The paths that it changes, as they are written.
    pub touched: Vec<String>,
    pub has_pipe: bool,
    /// It goes on after a failure, as with `;` or `||`.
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
        // The line may set another home.
        let mut walk =
            shell::Walk::new(Place { home: place.home.filter(|_| !line.contains("HOME=")), ..place });
        (walk.line(line), walk.targets)
    }

    /// Whether the line that has this risk only runs belay, which records its own work and may move head.
    pub fn is_belay(self, line: &str) -> bool {
        self.effect == Effect::ReadOnly
            && line.split_whitespace().any(|word| word.rsplit('/').next() == Some("belay"))
    }

    /// Of a tool that changes these files.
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

/// The rest of a word that begins with the home directory.
fn below_home(word: &str) -> Option<&str> {
    let rest = ["~", "$HOME", "${HOME}"].iter().find_map(|home| word.strip_prefix(home))?;
    (rest.is_empty() || rest.starts_with('/')).then(|| rest.trim_start_matches('/'))
}

impl Place<'_> {
    pub fn anywhere() -> Self {
        Self { root: Path::new("/"), directory: Path::new("/"), home: None }
    }

    /// Where `path` leads, by its text.
    fn follow(&self, from: &Path, path: &str) -> PathBuf {
        // A home that is not known, such as another user's, counts as outside.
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
        if path.starts_with(self.root) { Reach::Files } else { Reach::System }
    }
}
