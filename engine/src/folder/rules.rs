//! What a folder's checkpoints leave out by choice.

use std::fs::File;
use std::io::Read;
use std::os::fd::BorrowedFd;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rustix::fs::{AtFlags, Mode, OFlags, openat, statat};

use crate::error::{Error, Result};
use crate::path::TreePath;

pub(super) const IGNORE_FILE: &str = ".belayignore";
pub(super) const CACHE_TAG: &str = "CACHEDIR.TAG";
const CACHE_SIGNATURE: &[u8] = b"Signature: 8a477f597d28d172789f06886806bc55";
const PYTHON_MARKERS: [&str; 2] = ["pyvenv.cfg", "conda-meta"];
const MAX_IGNORE_BYTES: u64 = 1 << 20;

/// Patterns in the syntax of `.gitignore`.
pub(super) struct Patterns(Gitignore);

impl Patterns {
    pub(super) fn new(patterns: &[String]) -> Result<Self> {
        let (patterns, problems) = Self::lenient(&TreePath::default(), patterns.iter().map(String::as_str));
        match problems.into_iter().next() {
            Some((_, problem)) => {
                Err(Error::usage(problem).with_hint("patterns follow the rules of .gitignore"))
            }
            None => Ok(patterns),
        }
    }

    /// Reads the `.belayignore` of the directory at `path`, and says which lines are not patterns.
    pub(super) fn read(directory: BorrowedFd, path: &TreePath) -> (Self, Vec<String>) {
        let file = path.join(IGNORE_FILE);
        let Some(bytes) = read_start(directory, IGNORE_FILE, MAX_IGNORE_BYTES) else {
            return (
                Self(Gitignore::empty()),
                vec![format!("{file} cannot be read, so it excludes nothing")],
            );
        };
        let text = crate::diff::decode_text(&bytes).map(|(text, _)| text).unwrap_or_default();
        let (patterns, problems) = Self::lenient(path, text.lines());
        (patterns, problems.into_iter().map(|(line, problem)| format!("{file}:{line}: {problem}")).collect())
    }

    fn lenient<'a>(base: &TreePath, lines: impl Iterator<Item = &'a str>) -> (Self, Vec<(usize, String)>) {
        let mut builder = GitignoreBuilder::new(std::path::Path::new("/").join(base.relative()));
        let mut problems: Vec<_> = (1..)
            .zip(lines)
            .filter_map(|(number, line)| Some((number, builder.add_line(None, line).err()?.to_string())))
            .collect();
        let built = builder.build().unwrap_or_else(|error| {
            problems.push((1, error.to_string()));
            Gitignore::empty()
        });
        (Self(built), problems)
    }

    /// `None` if no pattern speaks of the path; false if the last that does is a `!` pattern.
    pub(super) fn names(&self, path: &TreePath, is_dir: bool) -> Option<bool> {
        if self.0.is_empty() {
            return None;
        }
        let verdict = self.0.matched(std::path::Path::new("/").join(path.relative()), is_dir);
        (!verdict.is_none()).then(|| verdict.is_ignore())
    }
}

/// The `.belayignore` files from a directory up to the root. The nearest has the last word.
#[derive(Clone, Copy)]
pub(super) struct IgnoreChain<'a> {
    pub(super) patterns: &'a Patterns,
    pub(super) outer: Option<&'a IgnoreChain<'a>>,
}

impl IgnoreChain<'_> {
    pub(super) fn excludes(&self, path: &TreePath, is_dir: bool) -> bool {
        self.patterns
            .names(path, is_dir)
            .unwrap_or_else(|| self.outer.is_some_and(|outer| outer.excludes(path, is_dir)))
    }
}

/// Whether a file of this name has a say in what is left out.
pub(super) fn is_rule_file(name: &[u8]) -> bool {
    [IGNORE_FILE, CACHE_TAG].iter().chain(&PYTHON_MARKERS).any(|known| known.as_bytes() == name)
}

/// Virtual environments carry the tag too, but what is installed in them is worth undoing.
pub(super) fn is_disposable_cache(directory: BorrowedFd) -> bool {
    read_start(directory, CACHE_TAG, CACHE_SIGNATURE.len() as u64)
        .is_some_and(|start| start == CACHE_SIGNATURE)
        && PYTHON_MARKERS.iter().all(|&marker| statat(directory, marker, AtFlags::SYMLINK_NOFOLLOW).is_err())
}

fn read_start(directory: BorrowedFd, name: &str, limit: u64) -> Option<Vec<u8>> {
    let file = File::from(
        openat(directory, name, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).ok()?,
    );
    let mut bytes = Vec::new();
    file.take(limit).read_to_end(&mut bytes).ok().map(|_| bytes)
}
