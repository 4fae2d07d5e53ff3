//! Git repositories in snapshots, read and merged with the `gix` crates. belay runs no git.
//!
//! A [`Repository`] is one version of a git directory. The differences between two versions are [`Item`]s, and
//! [`reverse()`] reverses them in a third version. Files with no special [`Role`], such as `config`, are left to the
//! caller.

mod checkout;
mod index;
mod objects;
mod reflog;
mod refs;
mod repository;
mod reverse;

use belay_base::path::TreePath;
use bstr::{BString, ByteSlice};
pub use checkout::{Checkout, Commits};
pub use index::stage_the_same;
pub use repository::{Repository, WorktreeName};
pub use reverse::{Context, reverse};

pub const DOT_GIT: &str = ".git";
const WORKTREES: &str = "worktrees";
/// Files that git writes for its own convenience and does not need.
const SCRATCH: [&str; 9] = [
    "ORIG_HEAD",
    "FETCH_HEAD",
    "AUTO_MERGE",
    "COMMIT_EDITMSG",
    "TAG_EDITMSG",
    "gc.pid",
    "gc.log",
    "info/refs",
    "lfs/tmp",
];

/// The paths that all worktrees of a repository share. See gitrepository-layout(5).
const SHARED: [&str; 17] = [
    "annex",
    "branches",
    "common",
    "config",
    "description",
    "hooks",
    "info",
    "lfs",
    "logs",
    "modules",
    "objects",
    "packed-refs",
    "refs",
    "remotes",
    "rr-cache",
    "shallow",
    WORKTREES,
];

/// A part of a repository that a step can change, and that is reversed separately from the other parts.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Item {
    /// The directory that git keeps for a linked worktree that was added or removed.
    Worktree(BString),
    /// A ref, named by the path of its loose file, such as `refs/heads/main` or `worktrees/fix/HEAD`.
    Ref(TreePath),
    Stash,
    Index(TreePath),
    /// A reflog that lost entries.
    Reflog(TreePath),
    /// Objects that were lost.
    Objects,
}

impl Item {
    /// The files and directories that store this item, relative to the git directory.
    pub fn paths(&self) -> Vec<TreePath> {
        let shared = |path| in_worktree(&None, path);
        match self {
            Self::Worktree(name) => vec![in_worktree(&Some(name.clone()), "")],
            Self::Ref(path) if private_to(path).is_none() => vec![path.clone(), shared("packed-refs")],
            Self::Ref(path) | Self::Index(path) | Self::Reflog(path) => vec![path.clone()],
            Self::Stash => ["refs/stash", "logs/refs/stash", "packed-refs"].map(shared).into(),
            Self::Objects => vec![shared("objects")],
        }
    }
}

/// The worktree that a path in the git directory belongs to. `None` if all worktrees share the path.
pub fn private_to(path: &TreePath) -> Option<WorktreeName> {
    let (worktree, own) = split_worktree(path);
    let is_shared = match Vec::from_iter(own.parts().map(|part| part.as_bytes()))[..] {
        [b"logs", b"HEAD"] | [b"refs", b"bisect" | b"worktree" | b"rewritten", ..] => false,
        [top, ..] => SHARED.iter().any(|name| name.as_bytes() == top),
        [] => true,
    };
    (worktree.is_some() || !is_shared).then_some(worktree)
}

/// What a path in a git directory is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// A ref, `packed-refs`, or a directory of refs.
    Refs,
    Index,
    Reflogs,
    Objects,
    Scratch,
    File,
}

impl Role {
    /// Returns the role of `path`, which is relative to the git directory.
    pub fn of(path: &TreePath) -> Self {
        let own = split_worktree(path).1;
        let is_below = |top: &str| own.starts_with(&TreePath::default().join(top));
        match own.as_bytes() {
            _ if own.name().ends_with(b".lock") || SCRATCH.into_iter().any(is_below) => Self::Scratch,
            b"HEAD" | b"packed-refs" => Self::Refs,
            b"index" => Self::Index,
            b"objects/info/alternates" => Self::File,
            _ if is_below("refs") => Self::Refs,
            _ if is_below("logs") => Self::Reflogs,
            _ if is_below("objects") => Self::Objects,
            _ => Self::File,
        }
    }
}

/// Splits `path` into the linked worktree whose directory holds it, and the path relative to that directory.
pub fn split_worktree(path: &TreePath) -> (WorktreeName, TreePath) {
    let mut parts = path.parts();
    match (parts.next(), parts.next()) {
        (Some(top), Some(name)) if top == WORKTREES => {
            (Some(name.into()), parts.fold(TreePath::default(), |path, name| path.join(name)))
        }
        _ => (None, path.clone()),
    }
}

/// The inverse of [`split_worktree`].
fn in_worktree(name: &WorktreeName, path: &str) -> TreePath {
    let top = name.as_ref().map(|name| TreePath::default().join(WORKTREES).join(name));
    top.unwrap_or_default().below(&TreePath::default().resolve(path.as_bytes()).unwrap_or_default())
}

/// Describes a ref for the user, as in "branch main", "tag v1" or "HEAD of worktree fix".
fn describe_ref(path: &TreePath) -> String {
    let (worktree, own) = split_worktree(path);
    let kinds = [("refs/heads/", "branch "), ("refs/tags/", "tag "), ("refs/remotes/", "")];
    let short =
        kinds.iter().find_map(|(prefix, kind)| Some((kind, own.as_bytes().strip_prefix(prefix.as_bytes())?)));
    let name = short.map_or_else(|| own.to_string(), |(kind, name)| format!("{kind}{}", name.as_bstr()));
    worktree.map_or_else(|| name.clone(), |worktree| format!("{name} of worktree {worktree}"))
}
