//! One version of a git directory, and the items in which two versions differ.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use belay_base::error::Result;
use belay_base::path::TreePath;
use bstr::{BString, ByteSlice};
use gix_hash::ObjectId;
use gix_ref::log::Line;
use gix_ref::{FullName, Target};

use super::index::Index;
use super::{Item, Role, WORKTREES, in_worktree, objects, reflog, split_worktree};
use crate::snapshot::{Body, Entry};
use crate::view::FolderView;

/// The name of a linked worktree, or `None` for the main worktree.
pub type WorktreeName = Option<BString>;

pub(super) const STASH: &str = "refs/stash";
const MAX_SYMBOLIC_DEPTH: usize = 5;

pub struct Repository {
    pub(super) view: Arc<FolderView>,
    pub(super) root: Entry,
    pub(super) hash: gix_hash::Kind,
    /// All refs, loose and packed, keyed by the path that the loose file has or would have.
    pub(super) refs: BTreeMap<TreePath, Target>,
    /// The indexes and reflogs.
    files: BTreeMap<TreePath, Entry>,
    pub linked: BTreeSet<BString>,
}

impl Repository {
    /// Reads the git directory `root`. `None` if the repository is damaged or has an unsupported format.
    pub fn read(view: &Arc<FolderView>, root: &Entry) -> Result<Option<Self>> {
        let mut repository = Self {
            view: Arc::clone(view),
            root: root.clone(),
            hash: gix_hash::Kind::Sha1,
            refs: BTreeMap::new(),
            files: BTreeMap::new(),
            linked: BTreeSet::new(),
        };
        let config = repository.bytes(&in_worktree(&None, "config"))?.to_ascii_lowercase();
        let is_set = |name: &str, value: &str| {
            config.lines().filter_map(|line| line.split_once_str("=")).any(|(own, given)| {
                own.trim_ascii() == name.as_bytes() && given.trim_ascii() == value.as_bytes()
            })
        };
        if is_set("objectformat", "sha256") {
            repository.hash = gix_hash::Kind::Sha256;
        }
        let is_readable = !is_set("refstorage", "reftable")
            && repository.read_packed_refs()?
            && repository.read_directory(&TreePath::default(), root)?
            && repository.refs.contains_key(&in_worktree(&None, "HEAD"));
        Ok(is_readable.then_some(repository))
    }

    fn read_packed_refs(&mut self) -> Result<bool> {
        let text = self.bytes(&in_worktree(&None, "packed-refs"))?;
        let Ok(packed) = gix_ref::packed::Iter::new(&text, self.hash) else { return Ok(false) };
        for reference in packed {
            let Ok(reference) = reference else { return Ok(false) };
            let Some(path) = path_of(reference.name.as_bstr()) else { return Ok(false) };
            self.refs.insert(path, Target::Object(reference.target()));
        }
        Ok(true)
    }

    fn read_directory(&mut self, path: &TreePath, directory: &Entry) -> Result<bool> {
        for child in self.view.entries(&directory.body)?.iter() {
            let path = path.join(&child.name);
            let (worktree, own) = split_worktree(&path);
            let leads_to_worktrees =
                child.is_dir() && (own.is_root() || path.as_bytes() == WORKTREES.as_bytes());
            self.linked.extend(worktree.filter(|_| leads_to_worktrees));
            let is_readable = match (Role::of(&path), &child.body) {
                (Role::File, _) if leads_to_worktrees => self.read_directory(&path, child)?,
                (Role::Refs | Role::Reflogs, Body::Dir { .. }) => self.read_directory(&path, child)?,
                (Role::Refs, Body::File { .. }) if own.as_bytes() == b"packed-refs" => true,
                (Role::Refs, Body::File { .. }) => self.read_loose_ref(path, &own, child)?,
                (Role::Reflogs | Role::Index, Body::File { .. }) => {
                    self.files.insert(path, child.clone()).is_none()
                }
                (Role::Refs | Role::Index, _) | (Role::Objects, Body::LeftOut(_)) => false,
                _ => true,
            };
            if !is_readable {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn read_loose_ref(&mut self, path: TreePath, name: &TreePath, file: &Entry) -> Result<bool> {
        // Ignore a file whose name is not a valid ref name, such as `.DS_Store`. Git does the same.
        let Ok(name) = FullName::try_from(name.as_bytes().as_bstr()) else { return Ok(true) };
        let parsed = gix_ref::file::loose::Reference::try_from_path(name, &self.view.read(file)?, self.hash);
        Ok(parsed.map(|reference| self.refs.insert(path, reference.target)).is_ok())
    }

    pub(super) fn entry(&self, path: &TreePath) -> Result<Option<Entry>> {
        self.view.entry_below(&self.root, path)
    }

    /// Reads a file in the git directory. Empty if there is no such file.
    pub(super) fn bytes(&self, path: &TreePath) -> Result<Vec<u8>> {
        let file = self.entry(path)?.filter(|entry| matches!(entry.body, Body::File { .. }));
        file.map_or(Ok(Vec::new()), |file| self.view.read(&file))
    }

    pub fn worktrees(&self) -> impl Iterator<Item = WorktreeName> {
        std::iter::once(None).chain(self.linked.iter().cloned().map(Some))
    }

    /// The path of a linked worktree's `.git` file, as git recorded it.
    pub fn pointer_of(&self, name: &BString) -> Result<BString> {
        Ok(self.bytes(&in_worktree(&Some(name.clone()), "gitdir"))?.trim_ascii().into())
    }

    pub(super) fn head(&self, worktree: &WorktreeName) -> Option<&Target> {
        self.refs.get(&in_worktree(worktree, "HEAD"))
    }

    /// The branch that a worktree has checked out.
    pub fn branch(&self, worktree: &WorktreeName) -> Option<TreePath> {
        path_of(self.head(worktree)?.try_name()?.as_bstr())
    }

    /// The object that a ref points to, following symbolic refs.
    pub(super) fn resolve(&self, path: &TreePath) -> Option<ObjectId> {
        let follow = |target: &&Target| self.refs.get(&path_of(target.try_name()?.as_bstr())?);
        let mut way = std::iter::successors(self.refs.get(path), follow).take(MAX_SYMBOLIC_DEPTH);
        way.find_map(|target| target.try_id().map(ToOwned::to_owned))
    }

    /// Whether git ran in `worktree` between this version and `later`, judging by its HEAD, HEAD's reflog and index.
    pub fn was_used(&self, later: &Self, worktree: &WorktreeName) -> bool {
        let differs = |name| !self.has_same_file(later, &in_worktree(worktree, name));
        self.head(worktree) != later.head(worktree) || ["logs/HEAD", "index"].into_iter().any(differs)
    }

    /// Whether the reflogs show that `item` was changed from `worktree` between this version and `later`.
    pub fn has_logged(&self, later: &Self, worktree: &WorktreeName, item: &Item) -> Result<bool> {
        let differing = |log: &TreePath| {
            let [old, new] = [self.bytes(log)?, later.bytes(log)?].map(|bytes| reflog::parse(&bytes));
            let only_in = |own: &[Line], other: &[Line]| {
                let is_alike = |a: &Line, b: &Line| {
                    a.new_oid == b.new_oid && a.signature == b.signature && a.message == b.message
                };
                Vec::from_iter(
                    own.iter().filter(|line| !other.iter().rev().any(|known| is_alike(known, line))).cloned(),
                )
            };
            Ok::<_, belay_base::error::Error>(match new.starts_with(&old) {
                true => new[old.len()..].to_vec(),
                false => [only_in(&new, &old), only_in(&old, &new)].concat(),
            })
        };
        let short = |path: &TreePath| path.as_bytes().strip_prefix(b"refs/heads/").map(<[u8]>::to_vec);
        Ok(match item {
            // Git begins a stash entry's message with "WIP on BRANCH:" or "On BRANCH:".
            Item::Stash => {
                let branches =
                    Vec::from_iter([self, later].iter().filter_map(|own| short(&own.branch(worktree)?)));
                let is_on_branch = |line: &Line| {
                    let place = line.message.split_str(":").next().and_then(|start| start.fields().last());
                    branches.iter().any(|branch| place == Some(branch))
                };
                let kept = reflog::parse(&self.bytes(&reflog::path_of(&in_worktree(&None, STASH)))?);
                let is_new = |line: &&Line| kept.iter().all(|known| known.new_oid != line.new_oid);
                differing(&reflog::path_of(&in_worktree(&None, STASH)))?
                    .iter()
                    .filter(is_new)
                    .any(is_on_branch)
            }
            Item::Ref(path) => {
                let is_visit = |line: &Line| {
                    let ends = line.message.strip_prefix(b"checkout: moving from ").unwrap_or_default();
                    ends.split_str(" to ").any(|end| short(path).as_deref() == Some(end))
                };
                differing(&reflog::path_of(&in_worktree(worktree, "HEAD")))?.iter().any(is_visit)
            }
            _ => false,
        })
    }

    fn has_same_file(&self, other: &Self, path: &TreePath) -> bool {
        match (self.files.get(path), other.files.get(path)) {
            (Some(a), Some(b)) => a.has_same_content(b),
            (a, b) => a.is_none() && b.is_none(),
        }
    }

    /// What differs between this version and `later`.
    pub fn changed_items(&self, later: &Self) -> Result<BTreeSet<Item>> {
        let mut items: BTreeSet<Item> =
            self.linked.symmetric_difference(&later.linked).cloned().map(Item::Worktree).collect();
        let is_in_both = |path: &&TreePath| {
            split_worktree(path)
                .0
                .is_none_or(|name| self.linked.contains(&name) && later.linked.contains(&name))
        };
        let (stash, stash_log) = (in_worktree(&None, STASH), reflog::path_of(&in_worktree(&None, STASH)));
        for path in self.refs.keys().chain(later.refs.keys()).filter(is_in_both) {
            if self.refs.get(path) != later.refs.get(path) {
                items.insert(if *path == stash { Item::Stash } else { Item::Ref(path.clone()) });
            }
        }
        for path in BTreeSet::from_iter(self.files.keys().chain(later.files.keys()).filter(is_in_both)) {
            if self.has_same_file(later, path) {
                continue;
            }
            if Role::of(path) == Role::Index {
                let [old, new] = [self, later].map(|version| Index::read(version, path));
                items.extend(
                    old?.zip(new?)
                        .is_none_or(|(old, new)| old.differs(&new))
                        .then(|| Item::Index(path.clone())),
                );
            } else if *path == stash_log {
                items.insert(Item::Stash);
            } else if later.refs.contains_key(&reflog::ref_of(path))
                && !later.bytes(path)?.starts_with(&self.bytes(path)?)
            {
                items.insert(Item::Reflog(path.clone()));
            }
        }
        items.extend((!objects::lacking(self, later)?.is_empty()).then_some(Item::Objects));
        Ok(items)
    }
}

pub(super) fn path_of(name: &[u8]) -> Option<TreePath> {
    TreePath::default().resolve(name)
}
