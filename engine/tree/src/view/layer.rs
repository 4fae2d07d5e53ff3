//! A container's layer: the directory that takes its writes to the home directory and to `/tmp`.
//!
//! The layer mirrors `/`, and is in overlayfs's format: a whiteout deletes a path, and an opaque directory hides the one
//! below it. A checkpoint holds the layer, and those parts of the real home that have lain under it. Merging the two
//! gives an ordinary snapshot, in which the real home's untouched files are simply absent. Diffs and undos work on that,
//! and [`Layer::lowered`] turns the result back into a layer.

use std::collections::BTreeSet;
use std::sync::Arc;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_store::Sink;
use bstr::BString;

use super::FolderView;
use crate::left_out::LeftOutReason;
use crate::snapshot::{Body, Entry, Meta, Snapshot};

/// The name under which a stored layer's root has the real files. No program can write to a layer's root.
pub const REAL: &str = ".real";

/// The name of the entry that stands for a deleted directory's files, if they were too many to list.
pub const UNLISTED: &str = "[unlisted files]";

const OPAQUE: &str = "user.overlay.opaque";

#[derive(Clone)]
pub struct Layer {
    /// The layer as it is on disk.
    pub raw: Snapshot,
    /// The real files that are known, below a root that stands for `/`.
    pub real: Entry,
    /// Of two layers, the one with the higher rank knows the real files that lie under both.
    pub rank: u64,
}

pub fn is_opaque(meta: &Meta) -> bool {
    meta.xattrs.iter().any(|(name, value)| name == OPAQUE && value == "y")
}

/// Whether the real directory under this entry of a layer shows through it.
pub fn is_transparent(entry: &Entry) -> bool {
    entry.is_dir() && !is_opaque(&entry.meta)
}

/// Whether a path that is left out of a layer for this reason is too ordinary to mention.
pub fn is_unremarkable(reason: LeftOutReason) -> bool {
    matches!(reason, LeftOutReason::AgentState | LeftOutReason::Special)
}

pub fn find<'a>(entries: &'a [Entry], name: &[u8]) -> Option<&'a Entry> {
    entries.binary_search_by(|entry| entry.name.as_slice().cmp(name)).ok().map(|index| &entries[index])
}

impl FolderView {
    /// The entries of `directory`. Empty if it is absent or no directory.
    pub fn entries_of(&self, directory: Option<&Entry>) -> Result<Arc<Vec<Entry>>> {
        directory.map_or(Ok(Arc::default()), |directory| self.entries(&directory.body))
    }

    /// For a view of a layer: the same layer over the real files that `other` knows. Other views stay as they are.
    /// The result can read whatever `other` can, so this view must be of a checkpoint.
    pub fn over_same_files_as(self: &Arc<Self>, other: &Self) -> Result<Arc<Self>> {
        match self.layer.as_ref().zip(other.layer.as_ref()) {
            Some((own, others)) if own.rank != u64::MAX => {
                // The root's listing is the only one that splitting has made in memory.
                other.make_directory(&self.entries(&own.raw.root.body)?)?;
                own.merged(other, &others.real).map(Arc::new)
            }
            _ => Ok(Arc::clone(self)),
        }
    }
}

impl Layer {
    /// Splits a layer as a checkpoint stores it.
    pub fn of(stored: &FolderView, rank: u64) -> Result<Self> {
        let root = &stored.snapshot.root;
        let (real, own): (Vec<_>, Vec<_>) =
            stored.entries(&root.body)?.iter().cloned().partition(|entry| entry.name == REAL);
        let nothing = Entry { name: REAL.into(), meta: Meta::default(), body: stored.make_directory(&[])? };
        let body = if root.is_dir() { stored.make_directory(&own)? } else { root.body.clone() };
        let raw = Snapshot { root: Entry { body, ..root.clone() }, ..stored.snapshot.clone() };
        Ok(Self { raw, real: real.into_iter().next().unwrap_or(nothing), rank })
    }

    /// The opposite of [`of`](Self::of). The root's listing is written to `sink`.
    pub fn joined(&self, view: &FolderView, sink: &dyn Sink) -> Result<Snapshot> {
        let mut entries = view.entries(&self.raw.root.body)?.to_vec();
        let real = view.entries(&self.real.body)?;
        entries.push(Entry { name: REAL.into(), meta: Meta::default(), body: Body::directory(&real, sink)? });
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Snapshot {
            root: Entry { body: Body::directory(&entries, sink)?, ..self.raw.root.clone() },
            ..self.raw.clone()
        })
    }

    /// What a program sees of this layer over `real`. `view` must be able to read both.
    pub fn merged(&self, view: &FolderView, real: &Entry) -> Result<FolderView> {
        let root = self.walk(view).merge(&TreePath::default(), &self.raw.root, Some(real))?;
        let left_out =
            self.raw.left_out.iter().filter(|(_, reason)| !is_unremarkable(*reason)).cloned().collect();
        let snapshot =
            Snapshot { root: root.unwrap_or_else(|| self.raw.root.clone()), left_out, ..self.raw.clone() };
        Ok(FolderView { layer: Some(Arc::new(self.clone())), ..view.with_snapshot(snapshot) })
    }

    /// The layer that differs least from this one and merges to `target`, which is a view over this layer's real files.
    pub fn lowered(&self, target: &FolderView) -> Result<Self> {
        let root = self.walk(target).lower(
            &TreePath::default(),
            Some(&target.snapshot.root),
            Some(&self.raw.root),
            Some(&self.real),
        )?;
        let stays = self.raw.left_out.iter().filter(|(_, reason)| is_unremarkable(*reason));
        let left_out =
            BTreeSet::from_iter(stays.chain(&target.snapshot.left_out).cloned()).into_iter().collect();
        let root = root.unwrap_or_else(|| self.raw.root.clone());
        Ok(Self { raw: Snapshot { root, left_out, exists: true, has_rights: true }, ..self.clone() })
    }

    fn walk<'a>(&self, view: &'a FolderView) -> Walk<'a> {
        let unseen = self.raw.left_out.iter().filter(|(_, reason)| is_unremarkable(*reason));
        Walk { view, unseen: unseen.flat_map(|(path, _)| path.ancestors()).collect() }
    }
}

struct Walk<'a> {
    view: &'a FolderView,
    /// The paths of the layer that a merged snapshot does not show, and the directories above them.
    unseen: BTreeSet<TreePath>,
}

fn names<'a>(lists: &[&'a [Entry]]) -> BTreeSet<&'a BString> {
    lists.iter().copied().flatten().map(|entry| &entry.name).collect()
}

fn with_opacity(meta: &Meta, is_opaque: bool) -> Meta {
    let mut meta = meta.clone();
    meta.xattrs.retain(|(name, _)| name != OPAQUE);
    meta.xattrs.extend(is_opaque.then(|| (OPAQUE.into(), "y".into())));
    meta.xattrs.sort();
    meta
}

fn is_same(a: Option<&Entry>, b: &Entry) -> bool {
    a.is_some_and(|a| a.differs_only_in_times(b))
}

impl Walk<'_> {
    fn merge(&self, path: &TreePath, raw: &Entry, real: Option<&Entry>) -> Result<Option<Entry>> {
        match raw.body {
            Body::Whiteout => return Ok(None),
            Body::LeftOut(reason) if is_unremarkable(reason) => return Ok(None),
            Body::Dir { .. } => {}
            _ => return Ok(Some(raw.clone())),
        }
        let (meta, real) = (with_opacity(&raw.meta, false), real.filter(|real| real.is_dir()));
        if real.is_none() && !self.unseen.contains(path) {
            return Ok(Some(Entry { meta, ..raw.clone() }));
        }
        let (own, below) =
            (self.view.entries(&raw.body)?, self.view.entries_of(real.filter(|_| is_transparent(raw)))?);
        let mut children = Vec::new();
        for name in names(&[&own, &below]) {
            children.extend(match find(&own, name) {
                Some(own) => self.merge(&path.join(name), own, find(&below, name))?,
                None => find(&below, name).cloned(),
            });
        }
        // A directory that is there only for an agent's state or a socket is no change, unless it is like `/tmp`.
        let is_unseen = children.is_empty() && real.is_none() && meta.mode & 0o1000 == 0;
        let body = self.view.make_directory(&children)?;
        Ok((!is_unseen).then(|| Entry { name: raw.name.clone(), meta, body }))
    }

    fn lower(
        &self,
        path: &TreePath,
        target: Option<&Entry>,
        raw: Option<&Entry>,
        real: Option<&Entry>,
    ) -> Result<Option<Entry>> {
        let must_stay = raw.filter(|_| self.unseen.contains(path));
        match (target, must_stay) {
            (_, Some(raw)) if !raw.is_dir() => Ok(Some(raw.clone())),
            (Some(target), _) if target.is_dir() => {
                self.lower_directory(path, target, raw.filter(|raw| raw.is_dir()), real)
            }
            (None, Some(raw)) => {
                let empty = Entry { body: self.view.make_directory(&[])?, ..raw.clone() };
                self.lower_directory(path, &empty, Some(raw), real)
            }
            (None, None) if raw.is_some_and(|raw| raw.body == Body::Whiteout) && real.is_some() => {
                Ok(raw.cloned())
            }
            (None, None) => Ok(real.filter(|real| real.name != UNLISTED).map(|real| Entry {
                name: real.name.clone(),
                meta: Meta::default(),
                body: Body::Whiteout,
            })),
            (Some(target), _) if is_same(raw, target) => Ok(raw.cloned()),
            (Some(target), _) if is_same(real, target) || matches!(target.body, Body::Unread { .. }) => {
                Ok(None)
            }
            (Some(target), _) => Ok(Some(target.clone())),
        }
    }

    /// A directory of the layer stays even if it no longer changes anything, since a program may be working in it.
    fn lower_directory(
        &self,
        path: &TreePath,
        target: &Entry,
        raw: Option<&Entry>,
        real: Option<&Entry>,
    ) -> Result<Option<Entry>> {
        let real = real.filter(|real| real.is_dir());
        match (raw, real) {
            (None, Some(_)) if is_same(real, target) => return Ok(None),
            (Some(_), None) if is_same(raw, target) => return Ok(raw.cloned()),
            (None, None) => return Ok(Some(target.clone())),
            _ => {}
        }
        let [wanted, own, below] = [Some(target), raw, real].map(|entry| self.view.entries_of(entry));
        let (wanted, own, below) = (wanted?, own?, below?);
        let uncovers = || {
            wanted
                .iter()
                .any(|child| find(&own, &child.name).is_none() && find(&below, &child.name).is_some())
        };
        let hides_unlisted =
            find(&below, UNLISTED.as_bytes()).is_some() && find(&wanted, UNLISTED.as_bytes()).is_none();
        let is_opaque = hides_unlisted || (raw.is_some_and(|raw| is_opaque(&raw.meta)) && !uncovers());
        let below: &[Entry] = if is_opaque { &[] } else { &below };
        let mut children = Vec::new();
        for name in names(&[&wanted, &own, below]) {
            children.extend(self.lower(
                &path.join(name),
                find(&wanted, name),
                find(&own, name),
                find(below, name),
            )?);
        }
        let (meta, body) = (with_opacity(&target.meta, is_opaque), self.view.make_directory(&children)?);
        Ok(Some(Entry { name: target.name.clone(), meta, body }))
    }
}
