//! Reverses, in the live repository, the changes between two versions of that repository.

use std::collections::BTreeSet;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_base::words::{count, first_few};
use bstr::{BStr, BString, ByteSlice};
use gix_hash::ObjectId;
use jiff::Timestamp;

use super::index::Index;
use super::{Item, Repository, in_worktree, objects, reflog, split_worktree};
use crate::editor::Editor;
use crate::snapshot::{Entry, Meta};
use crate::units::Reversal;

const LISTED: usize = 5;
/// The standard directories of a repository. Git requires the first two to recognise a repository, and expects the
/// rest.
const SKELETON: [&str; 6] = ["objects", "refs", "objects/info", "objects/pack", "refs/heads", "refs/tags"];

/// What a reversal needs besides the old, new and live versions.
pub struct Context<'a> {
    /// Also reverse the items that have changed again since.
    pub overwrite: bool,
    /// The time to put in new reflog entries. `reason` is their message.
    pub time: Timestamp,
    pub reason: &'a str,
    /// Looks up the object id at a path in a commit. The outer `None` means that the commit cannot be read.
    pub committed: &'a dyn Fn(ObjectId, &BStr) -> Option<Option<ObjectId>>,
    /// Whether the worktree whose `.git` file is at the given path will still exist after the reversal.
    pub checkout_stays: &'a dyn Fn(&BStr) -> bool,
}

/// Reverses `items` by editing the git directory at `place`, whose current state is `live`. If there is a conflict, the
/// edits are kept only with `context.overwrite`.
pub fn reverse(
    (editor, place): (&mut Editor, &TreePath),
    [old, new]: [&Repository; 2],
    live: Repository,
    items: &BTreeSet<Item>,
    context: &Context,
) -> Result<Reversal> {
    let untouched = live.root.clone();
    let mut reverser = Reverser { editor, place, old, new, live, context, done: Reversal::default() };
    reverser.run(items)?;
    let Reverser { editor, done, .. } = reverser;
    if !done.conflicts.is_empty() && !context.overwrite {
        editor.put(place, untouched, &old.view)?;
    }
    Ok(done)
}

pub(super) struct Reverser<'a> {
    editor: &'a mut Editor,
    place: &'a TreePath,
    pub(super) old: &'a Repository,
    pub(super) new: &'a Repository,
    /// The live repository. Its refs are updated as the reversal proceeds, but its files do not show the edits.
    pub(super) live: Repository,
    pub(super) context: &'a Context<'a>,
    pub(super) done: Reversal,
}

impl Reverser<'_> {
    fn run(&mut self, items: &BTreeSet<Item>) -> Result<()> {
        let mut refs = Vec::new();
        for item in items {
            match item {
                Item::Worktree(name) => self.worktree(name)?,
                Item::Ref(path) if self.has_worktree_of(path) => refs.push(path),
                Item::Reflog(path) if self.live.refs.contains_key(&reflog::ref_of(path)) => {
                    self.reflog(path)?
                }
                _ => {}
            }
        }
        self.refs(&refs)?;
        for item in items {
            match item {
                Item::Stash => self.stash()?,
                Item::Index(path) if self.has_worktree_of(path) => self.index(path)?,
                _ => {}
            }
        }
        if self.done.changes.is_empty() && !items.contains(&Item::Objects) { Ok(()) } else { self.objects() }
    }

    /// Records a conflict. Returns true if the caller should overwrite the later change anyway.
    pub(super) fn conflict(&mut self, what: String) -> bool {
        self.done.conflicts.push(what);
        self.context.overwrite
    }

    fn has_worktree_of(&self, path: &TreePath) -> bool {
        split_worktree(path).0.is_none_or(|name| self.live.linked.contains(&name))
    }

    /// Restores all objects of `old` that the live repository lacks. Anything restored from `old` may need any of them.
    fn objects(&mut self) -> Result<()> {
        for path in SKELETON.map(|path| in_worktree(&None, path)) {
            if let (Some(Entry { meta, .. }), None) =
                (self.old.entry(&path)?, self.editor.get(&self.place.below(&path))?)
            {
                self.editor.put_directory(&self.place.below(&path), meta, &self.old.view)?;
            }
        }
        let files = objects::lacking(self.old, &self.live)?;
        self.done
            .changes
            .extend((!files.is_empty()).then(|| "restores objects that git has lost".to_owned()));
        files
            .into_iter()
            .try_for_each(|(path, file)| self.editor.put(&self.place.below(&path), file, &self.old.view))
    }

    fn reflog(&mut self, path: &TreePath) -> Result<()> {
        let live = self.current(path)?;
        let whole = reflog::union(&self.old.bytes(path)?, &live);
        if whole != live {
            self.done
                .changes
                .push(format!("restores the reflog of {}", super::describe_ref(&reflog::ref_of(path))));
            self.write(path, whole)?;
        }
        Ok(())
    }

    fn worktree(&mut self, name: &BString) -> Result<()> {
        let (worktree, is_live) = (Some(name.clone()), self.live.linked.contains(name));
        let directory = in_worktree(&worktree, "");
        let is_own = |path: &TreePath| path.starts_with(&directory);
        if let Some(entry) = self.old.entry(&directory)? {
            let is_back = is_live && self.live.pointer_of(name)? == self.old.pointer_of(name)?;
            if !is_back && (!is_live || self.conflict(format!("another worktree is named {name} now"))) {
                self.editor.put(&self.place.below(&directory), entry, &self.old.view)?;
                self.live.linked.insert(name.clone());
                self.live.refs.extend(self.old.refs.clone().into_iter().filter(|(path, _)| is_own(path)));
                self.done.changes.push(format!("restores worktree {name}"));
            }
        } else if is_live {
            let (pointer, index) = (self.live.pointer_of(name)?, in_worktree(&worktree, "index"));
            let indexes = Index::read(self.new, &index)?.zip(Index::read(&self.live, &index)?);
            let is_used = self.new.head(&worktree) != self.live.head(&worktree)
                || indexes.is_some_and(|(new, live)| new.differs(&live));
            let goes = match (self.context.checkout_stays)(pointer.as_bstr()) {
                true => self.conflict(format!(
                    "worktree {name} has files that would be left without their repository"
                )),
                false => !is_used || self.conflict(format!("worktree {name} has been used since")),
            };
            if goes {
                self.remove(&directory)?;
                self.live.linked.remove(name);
                self.live.refs.retain(|path, _| !is_own(path));
                self.done.changes.push(format!("removes worktree {name}"));
            }
        }
        Ok(())
    }

    fn index(&mut self, path: &TreePath) -> Result<()> {
        let [old, new, live] = [self.old, self.new, &self.live].map(|version| Index::read(version, path));
        let (Some(old), Some(new), Some(mut live)) = (old?, new?, live?) else {
            return self.whole_index(path);
        };
        let head = in_worktree(&split_worktree(path).0, "HEAD");
        let [old_head, live_head] = [self.old, &self.live].map(|version| version.resolve(&head));
        let (mut moved, mut clashes) = (Vec::new(), Vec::new());
        for file in old.changed_paths(&new) {
            let is_clean = |index: &Index, commit: Option<ObjectId>| {
                let committed = commit.map_or(Some(None), |commit| (self.context.committed)(commit, file));
                committed.is_some_and(|committed| index.agrees_with(file, committed))
            };
            // The staged change has been committed since. Reverting the index entry would stage the opposite change.
            let is_committed =
                || old_head != live_head && is_clean(&live, live_head) && is_clean(&old, old_head);
            if live.get(file) == old.get(file) || is_committed() {
                continue;
            }
            clashes.extend((live.get(file) != new.get(file)).then(|| BString::from(file)));
            live.set(file, old.get(file));
            moved.push(file);
        }
        for other in Vec::from_iter(moved.iter().flat_map(|file| live.in_the_way_of(file))) {
            live.set(other.as_bstr(), &[]);
            clashes.push(other);
        }
        if !clashes.is_empty() {
            self.conflict(format!(
                "{} staged again since",
                first_few(&clashes, LISTED) + if clashes.len() == 1 { " was" } else { " were" }
            ));
        }
        if moved.is_empty() {
            return Ok(());
        }
        self.done.changes.push(format!("reverts {} in the index", count(moved.len(), "path")));
        match self.old.entry(path)? {
            None if live.is_empty() => self.remove(path),
            _ => self.write(path, live.to_bytes(self.live.hash)?),
        }
    }

    /// Restores the whole index file, for an index that cannot be read entry by entry.
    fn whole_index(&mut self, path: &TreePath) -> Result<()> {
        let [old, new, live] = [self.old.bytes(path)?, self.new.bytes(path)?, self.live.bytes(path)?];
        if live != old
            && (live == new || self.conflict("the index has changed since, and cannot be merged".to_owned()))
        {
            self.done.changes.push("restores the index".to_owned());
            self.editor.set(&self.place.below(path), self.old.entry(path)?, &self.old.view)?;
        }
        Ok(())
    }

    /// Reads a file, including the edits made so far. Empty if there is no such file.
    pub(super) fn current(&mut self, path: &TreePath) -> Result<Vec<u8>> {
        let file = self.editor.get(&self.place.below(path))?;
        file.map_or(Ok(Vec::new()), |file| self.editor.view().read(&file))
    }

    pub(super) fn write(&mut self, path: &TreePath, bytes: Vec<u8>) -> Result<()> {
        let like =
            [self.live.entry(path)?, self.old.entry(path)?, self.live.entry(&in_worktree(&None, "HEAD"))?];
        let meta = like
            .into_iter()
            .flatten()
            .find(|entry| !entry.is_dir())
            .map_or_else(Meta::default, |entry| entry.meta);
        let file = Entry { name: path.name().into(), meta, body: self.editor.view().make_file(bytes)? };
        self.editor.put(&self.place.below(path), file, &self.old.view)
    }

    pub(super) fn remove(&mut self, path: &TreePath) -> Result<()> {
        self.editor.remove(&self.place.below(path))
    }
}
