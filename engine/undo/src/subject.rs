//! Splits the differences between two snapshots into subjects, the units that an undo takes back.

use std::collections::BTreeSet;
use std::sync::Arc;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_tree::files::pair_by_name;
use belay_tree::git::{DOT_GIT, Item, Repository, Role};
use belay_tree::left_out::LeftOutReason;
use belay_tree::snapshot::{Body, Entry};
use belay_tree::sqlite::Parts;
use belay_tree::view::FolderView;
use belay_tree::{git, sqlite, units};

pub const GIT: &str = "git";

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Subject {
    /// A file, a link, or a directory without its contents.
    Path(TreePath),
    /// An SQLite database with its side files, such as its write-ahead log.
    Database(TreePath),
    /// A directory that is restored whole or not at all, and the name of the program that manages it.
    Whole(TreePath, &'static str),
    /// An item of the repository at this path.
    Git(TreePath, Item),
    /// A file in the repository at the first path, such as its `config`.
    GitFile(TreePath, TreePath),
}

impl Subject {
    /// The path that identifies the subject.
    pub fn path(&self) -> &TreePath {
        match self {
            Self::Path(path)
            | Self::Database(path)
            | Self::Whole(path, _)
            | Self::Git(path, _)
            | Self::GitFile(_, path) => path,
        }
    }

    /// The git repository that the subject is, or is part of.
    pub fn repository(&self) -> Option<&TreePath> {
        match self {
            Self::Whole(path, GIT) | Self::Git(path, _) | Self::GitFile(path, _) => Some(path),
            _ => None,
        }
    }

    /// Whether this is a repository's objects. An undo only ever adds objects, so it cannot lose anyone's work there.
    pub(crate) fn is_git_objects(&self) -> bool {
        matches!(self, Self::Git(_, Item::Objects))
    }

    /// The files or directories that store the subject.
    pub fn files(&self) -> Vec<TreePath> {
        match self {
            Self::Path(path) | Self::GitFile(_, path) | Self::Whole(path, _) => vec![path.clone()],
            Self::Database(path) => Parts::paths(path).into(),
            Self::Git(repository, item) => item.paths().iter().map(|path| repository.below(path)).collect(),
        }
    }

    /// Whether a change to one subject also changes the other.
    /// Two refs do not overlap, even if `packed-refs` holds both.
    pub fn overlaps(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Git(..), Self::Git(..)) => self == other && !self.is_git_objects(),
            _ => self.files().iter().any(|path| other.lies_in(path)),
        }
    }

    /// Whether some or all of the subject is stored at or below `top`.
    pub(crate) fn lies_in(&self, top: &TreePath) -> bool {
        match self {
            Self::Path(path) | Self::GitFile(_, path) => path.starts_with(top),
            _ => self.files().iter().any(|path| path.starts_with(top) || top.starts_with(path)),
        }
    }
}

/// The subjects that differ between two snapshots, each directory before its contents. If `with_times` is set, also
/// lists the files that differ only in their times.
pub(crate) fn differences(
    old: &Arc<FolderView>,
    new: &Arc<FolderView>,
    with_times: bool,
) -> Result<Vec<Subject>> {
    let mut walk = Walk { old, new, with_times, found: Vec::new() };
    walk.compare(&TreePath::default(), [Some(&old.snapshot.root), Some(&new.snapshot.root)], None)?;
    Ok(walk.found)
}

struct Walk<'a> {
    old: &'a Arc<FolderView>,
    new: &'a Arc<FolderView>,
    with_times: bool,
    found: Vec<Subject>,
}

/// The repository that a walk is in, and the items in which its two versions differ.
type InGit<'a> = Option<(&'a TreePath, &'a BTreeSet<Item>)>;

impl Walk<'_> {
    fn is_same(&self, sides: [Option<&Entry>; 2]) -> bool {
        match sides {
            [Some(a), Some(b)] if self.with_times => a == b,
            [Some(a), Some(b)] => a.differs_only_in_times(b),
            [a, b] => a.is_none() && b.is_none(),
        }
    }

    fn compare(&mut self, path: &TreePath, sides: [Option<&Entry>; 2], git: InGit) -> Result<()> {
        let unknown =
            sides.map(|side| side.and_then(Entry::left_out).filter(|why| *why != LeftOutReason::Discarded));
        let own = git.map_or_else(
            || Subject::Path(path.clone()),
            |(top, _)| Subject::GitFile(top.clone(), path.clone()),
        );
        match (unknown, sides) {
            _ if self.is_same(sides) => return Ok(()),
            // The old contents were left out, but it is still known that the path was deleted.
            ([Some(why), _], [_, None]) if why != LeftOutReason::Special => self.found.push(own),
            ([None, None], _) => return self.compare_known(path, sides, git, own),
            _ => {}
        }
        Ok(())
    }

    fn compare_known(
        &mut self,
        path: &TreePath,
        sides: [Option<&Entry>; 2],
        git: InGit,
        own: Subject,
    ) -> Result<()> {
        let list =
            |view: &FolderView, side: Option<&Entry>| side.map(|entry| view.entries(&entry.body)).transpose();
        let children =
            [list(self.old, sides[0])?.unwrap_or_default(), list(self.new, sides[1])?.unwrap_or_default()];
        let has = |side: &[Entry], name: &str| {
            side.binary_search_by(|entry| entry.name.as_slice().cmp(name.as_bytes())).is_ok()
        };
        let is_git = children.iter().any(|side| {
            units::is_git_directory(|name| has(side, name)) || (path.name() == DOT_GIT && !side.is_empty())
        });
        let system =
            children.iter().find_map(|side| units::database_system(side.iter().map(|entry| &**entry.name)));

        let items = if is_git { self.git_items(sides)? } else { None };
        if let Some(system) =
            (is_git && items.is_none()).then_some(GIT).or(system.filter(|_| !path.is_root()))
        {
            self.found.push(Subject::Whole(path.clone(), system));
            return Ok(());
        }
        if !matches!(sides, [Some(a), Some(b)] if a.is_dir() && b.is_dir() && a.meta.timeless() == b.meta.timeless())
        {
            self.found.push(own);
        }
        self.found.extend(items.iter().flatten().map(|item| Subject::Git(path.clone(), item.clone())));
        let git = items.as_ref().map(|items| (path, items)).or(git);
        let mut databases = BTreeSet::new();
        for (a, b) in
            pair_by_name(Vec::from_iter(&*children[0]), Vec::from_iter(&*children[1]), |entry| &entry.name)
        {
            let Some(name) = a.or(b).map(|entry| &entry.name).filter(|_| !self.is_same([a, b])) else {
                continue;
            };
            let child = path.join(name);
            if git.is_some_and(|git| !is_plain_file(git, &child, a.is_none())) {
                continue;
            }
            match self.database_of(&child)? {
                Some(database) if databases.insert(database.clone()) => self.database(database)?,
                Some(_) => {}
                None => self.compare(&child, [a, b], git)?,
            }
        }
        Ok(())
    }

    /// The items that differ between two versions of a repository. `None` unless both versions can be read.
    fn git_items(&self, sides: [Option<&Entry>; 2]) -> Result<Option<BTreeSet<Item>>> {
        let [Some(old), Some(new)] = sides else { return Ok(None) };
        let versions = Repository::read(self.old, old)?.zip(Repository::read(self.new, new)?);
        versions.map(|(old, new)| old.changed_items(&new)).transpose()
    }

    /// The database that `path` is, or is a side file of.
    fn database_of(&self, path: &TreePath) -> Result<Option<TreePath>> {
        let beside =
            sqlite::database_of(path.name()).map(|name| path.parent().unwrap_or_default().join(name));
        for candidate in beside.into_iter().chain([path.clone()]) {
            let entries = [self.old.entry(&candidate)?, self.new.entry(&candidate)?];
            if entries.iter().flatten().any(|entry| !matches!(entry.body, Body::File { .. })) {
                continue;
            }
            for (view, entry) in [self.old, self.new].into_iter().zip(entries) {
                if entry.map_or(Ok(false), |entry| sqlite::is_saved_database(view, &entry))? {
                    return Ok(Some(candidate));
                }
            }
        }
        Ok(None)
    }

    fn database(&mut self, path: TreePath) -> Result<()> {
        let [old, new] = [self.old, self.new].map(|view| Parts::find(&path, |part| view.entry(part)));
        let (old, new) = (old?, new?);
        if !old.has_same_bytes(&new) {
            self.found.push(Subject::Database(path));
        } else if !self.is_same([old.main(), new.main()]) {
            self.found.push(Subject::Path(path));
        }
        Ok(())
    }
}

/// Whether a path in a git directory is restored like any other file.
fn is_plain_file((repository, items): (&TreePath, &BTreeSet<Item>), path: &TreePath, is_new: bool) -> bool {
    let own = path.strip_prefix(repository).unwrap_or_default();
    let is_in_whole_worktree =
        git::split_worktree(&own).0.is_some_and(|name| items.contains(&Item::Worktree(name)));
    // Keep new git-lfs and git-annex objects: like git's own objects, later commits may need them.
    let is_added_object = is_new && own.parts().next().is_some_and(|top| top == "lfs" || top == "annex");
    Role::of(&own) == Role::File && !is_in_whole_worktree && !is_added_object
}
