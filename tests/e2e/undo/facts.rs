//! A project as a set of facts, read without belay's help: lines of files, refs, index entries and rows.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use belay_tests::{Application, Outcome, World};

/// A worktree's directory, below the scratch home.
pub(super) type Worktree = String;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    /// A file's name, and the index of a line in it.
    Line(Worktree, String, usize),
    Head(Worktree),
    Staged(Worktree, String),
    Ref(String),
    /// By its commit.
    Stashed(String),
    Row(String),
}

impl Key {
    pub(super) fn worktree(&self) -> Option<&Worktree> {
        match self {
            Self::Line(worktree, ..) | Self::Head(worktree) | Self::Staged(worktree, _) => Some(worktree),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Facts {
    values: BTreeMap<Key, String>,
    /// What the index would have, if it were just as its worktree's HEAD.
    committed: BTreeMap<Key, String>,
}

impl Facts {
    pub(super) fn read(world: &World, application: &mut Application) -> Self {
        let mut facts = Self::default();
        let git = |worktree: &str, arguments: &str| {
            let mut git = world.command("git");
            Outcome::of(git.args(arguments.split(' ')).current_dir(world.path(worktree))).succeeded(arguments)
        };
        let nested = fs::read_dir(world.path("project/trees")).into_iter().flatten().map(Result::unwrap);
        let nested = nested.map(|entry| format!("project/trees/{}", entry.file_name().display()));
        for worktree in ["project".to_owned(), "side".to_owned()].into_iter().chain(nested) {
            facts.read_files(world, &worktree);
            let directory = match fs::read_to_string(world.path(&worktree).join(".git")) {
                Ok(pointer) => pointer.trim().trim_start_matches("gitdir: ").to_owned(),
                Err(_) if worktree == "project" => "project/.git".to_owned(),
                Err(_) => continue,
            };
            facts.values.insert(Key::Head(worktree.clone()), world.read(&format!("{directory}/HEAD")));
            let entry = |line: &str| {
                let (id, name) = line.split_once(':').unwrap();
                (Key::Staged(worktree.clone(), name.to_owned()), id.to_owned())
            };
            facts.values.extend(git(&worktree, "ls-files --format=%(objectname):%(path)").lines().map(entry));
            facts
                .committed
                .extend(git(&worktree, "ls-tree --format=%(objectname):%(path) HEAD").lines().map(entry));
        }
        for line in
            git("project", "for-each-ref --format=%(refname):%(objectname) refs/heads refs/tags").lines()
        {
            let (name, id) = line.split_once(':').unwrap();
            facts.values.insert(Key::Ref(name.to_owned()), id.to_owned());
        }
        for line in fs::read_to_string(world.path("project/.git/logs/refs/stash")).unwrap_or_default().lines()
        {
            facts.values.insert(Key::Stashed(line.split(' ').nth(1).unwrap().to_owned()), String::new());
        }
        for row in application.sql("SELECT id, note FROM orders").split_whitespace() {
            let (id, note) = row.split_once('|').unwrap();
            facts.values.insert(Key::Row(id.to_owned()), note.to_owned());
        }
        facts
    }

    fn read_files(&mut self, world: &World, worktree: &Worktree) {
        for entry in fs::read_dir(world.path(worktree)).unwrap().map(Result::unwrap) {
            let name = entry.file_name().into_string().unwrap();
            assert!(!name.starts_with(".belay-"), "{name} was left in {worktree}");
            if name.ends_with(".txt") {
                let text = fs::read_to_string(entry.path()).unwrap();
                let line = |(index, line): (usize, &str)| {
                    (Key::Line(worktree.clone(), name.clone(), index), line.to_owned())
                };
                self.values.extend(text.lines().enumerate().map(line));
            }
        }
    }

    pub(super) fn get(&self, key: &Key) -> Option<&String> {
        self.values.get(key)
    }

    /// The keys whose values differ in `other`.
    pub(super) fn differences(&self, other: &Self) -> BTreeSet<Key> {
        let all = self.values.keys().chain(other.values.keys());
        all.filter(|key| self.get(key) != other.get(key)).cloned().collect()
    }

    /// Whether an entry of an index is just as its worktree's HEAD has it.
    pub(super) fn is_committed(&self, key: &Key) -> bool {
        matches!(key, Key::Staged(..)) && self.get(key) == self.committed.get(key)
    }

    /// The worktrees below the project that git knows.
    pub(super) fn nested_worktrees(&self) -> Vec<Worktree> {
        let heads = self.values.keys().filter(|key| matches!(key, Key::Head(_)));
        heads.filter_map(Key::worktree).filter(|own| own.starts_with("project/")).cloned().collect()
    }
}
