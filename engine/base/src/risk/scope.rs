//! Guesses generously where a line may act, to choose the folders that are saved before it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::Place;
use super::shell::Walk;
use crate::path::resolved;

/// No more words of a line than this are looked up on the disk.
const MAX_WORDS: usize = 1000;

pub struct Scope {
    /// The paths that the line changes, with all that is below them.
    changed: BTreeSet<PathBuf>,
    /// Where programs that are not understood run, and each of their words as a path.
    mentioned: BTreeSet<PathBuf>,
}

impl Scope {
    pub fn of(line: &str, place: Place) -> Self {
        let mut walk = Walk::new(place);
        walk.line(line);
        let (targets, outline) = (walk.targets, walk.outline);
        let (mut changed, mut mentioned) = (BTreeSet::new(), BTreeSet::new());
        for target in &targets.paths {
            changed.extend(target.names.is_empty().then(|| resolved(&target.path)));
            changed.extend(target.names.iter().map(|name| resolved(&target.path.join(name))));
        }
        for directory in targets.directories.iter().filter(|_| !targets.is_complete) {
            let locate = |word: &String| resolved(&place.follow(directory, word));
            // A program that is not understood is listed as touching `.`.
            changed.extend(outline.touched.iter().filter(|word| *word != ".").take(MAX_WORDS).map(locate));
            mentioned.insert(resolved(directory));
            mentioned.extend(outline.programs.iter().flatten().take(MAX_WORDS).map(locate));
        }
        Self { changed, mentioned }
    }

    pub fn meets(&self, root: &Path) -> bool {
        let overlaps = |path: &PathBuf| path.iter().zip(root).all(|(part, own)| part == own || part == "*");
        self.changed.iter().any(overlaps) || self.mentioned.iter().any(|path| path.starts_with(root))
    }
}

#[test]
fn a_line_meets_the_folders_that_it_enters_names_or_removes() {
    let place = Place { directory: "/code".as_ref(), home: Some("/code".as_ref()), ..Place::anywhere() };
    let meets = |line| Scope::of(line, place).meets("/code/app".as_ref());
    for line in [
        "cd app && rm -rf data",
        "(cd ~/app/src; make)",
        "make -C app clean",
        "git -C app reset --hard",
        "rm app/*.log",
        "rm -rf *",
        "rm -rf /code",
        "mv notes app/",
        "echo > app/a",
    ] {
        assert!(meets(line), "{line}");
    }
    for line in ["make", "cd app", "cat app/a > b", "cp app/a .", "rm *.log", "rm -r apple", "tool ."] {
        assert!(!meets(line), "{line}");
    }
}
