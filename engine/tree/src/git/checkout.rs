//! Reads a live git repository on disk: which worktree a directory is in, and what a commit holds.

use std::cell::{OnceCell, RefCell};
use std::collections::hash_map::{Entry, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};

use belay_base::path::{host_path, path_bytes};
use bstr::{BStr, BString, ByteSlice};
use gix_hash::ObjectId;
use gix_object::FindExt;

use super::{DOT_GIT, WorktreeName};
use crate::units::is_git_directory;

const MAX_POINTER_BYTES: u64 = 8 << 10;

/// A directory that has a `.git`.
#[derive(Clone, Debug, PartialEq)]
pub struct Checkout {
    pub root: PathBuf,
    /// The git directory that all worktrees of its repository share.
    pub repository: PathBuf,
    pub name: WorktreeName,
}

impl Checkout {
    /// Finds the nearest checkout at or above `directory`.
    pub fn holding(directory: &Path) -> Option<Self> {
        directory.ancestors().find_map(Self::at)
    }

    pub fn at(root: &Path) -> Option<Self> {
        let own = root.join(DOT_GIT);
        if own.symlink_metadata().ok()?.is_dir() {
            return Some(Self { root: root.to_owned(), repository: own, name: None });
        }
        let own = root
            .join(host_path(read_line(&own)?.strip_prefix(b"gitdir:")?.trim_ascii()))
            .canonicalize()
            .ok()?;
        let (repository, name) = match read_line(&own.join("commondir")) {
            Some(common) => (
                own.join(host_path(&common)).canonicalize().ok()?,
                Some(path_bytes(own.file_name()?.as_ref()).into()),
            ),
            None => (own, None),
        };
        is_git_directory(|name| repository.join(name).exists()).then(|| Self {
            root: root.to_owned(),
            repository,
            name,
        })
    }
}

fn read_line(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    path.symlink_metadata().ok().filter(std::fs::Metadata::is_file)?;
    std::fs::File::open(path).ok()?.take(MAX_POINTER_BYTES).read_to_end(&mut bytes).ok()?;
    Some(bytes.trim_ascii().to_vec())
}

/// Reads a live repository's commits. Commits never change, so the answers hold for any version of the repository.
pub struct Commits {
    repository: PathBuf,
    objects: OnceCell<Option<gix_odb::Handle>>,
    trees: RefCell<HashMap<ObjectId, HashMap<BString, ObjectId>>>,
}

impl Commits {
    pub fn new(repository: PathBuf) -> Self {
        Self { repository, objects: OnceCell::new(), trees: RefCell::default() }
    }

    /// The object id at `path` in `commit`. `Some(None)` if the commit lacks the path, and `None` if it cannot be read.
    pub fn find(&self, commit: ObjectId, path: &BStr) -> Option<Option<ObjectId>> {
        let open = || gix_odb::at(self.repository.join("objects"), commit.kind()).ok();
        let (objects, mut buffer) = (self.objects.get_or_init(open).as_ref()?, Vec::new());
        let mut id = objects.find_commit_iter(&commit, &mut buffer).ok()?.tree_id().ok()?;
        let mut trees = self.trees.borrow_mut();
        for name in path.split_str("/") {
            if let Entry::Vacant(unread) = trees.entry(id) {
                let tree = objects.find_tree(&id, &mut buffer).ok()?;
                unread.insert(
                    tree.entries.iter().map(|entry| (entry.filename.into(), entry.oid.into())).collect(),
                );
            }
            let Some(child) = trees[&id].get(name.as_bstr()) else { return Some(None) };
            id = *child;
        }
        Some(Some(id))
    }
}
