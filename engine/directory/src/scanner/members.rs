//! Which names of a directory a scan must look at, and which it can keep as they were saved.

use std::collections::HashSet;

use belay_tree::handles;
use belay_tree::snapshot::{Body, Entry};
use bstr::{BStr, BString, ByteSlice};

use super::Known;
use crate::increment::Dirty;

/// A name in a directory being scanned.
pub(super) enum Member<'a> {
    Look(&'a BStr, Known<'a>),
    Keep(&'a Entry),
}

impl<'a> Member<'a> {
    /// The members of a saved directory: dirty names are examined and the others are kept. Sorted by name.
    pub(super) fn of_patch(saved: &'a [Entry], dirty: &'a Dirty) -> Vec<Self> {
        let look = |(name, dirty): (&'a BString, &'a Dirty)| {
            let entry = saved.binary_search_by(|entry| entry.name.cmp(name)).ok().map(|at| &saved[at]);
            let directory = entry.filter(|entry| entry.is_dir() && !dirty.is_deep);
            let file = match entry.map(|entry| &entry.body) {
                Some(&Body::File { content, .. }) if dirty.seen.is_none() => Known::Saved(content),
                _ => Known::Cached(dirty.seen.as_ref()),
            };
            Self::Look(name.as_bstr(), directory.map_or(file, |entry| Known::Patch(entry, dirty)))
        };
        let kept = saved.iter().filter(|entry| !dirty.children.contains_key(&entry.name)).map(Self::Keep);
        let mut members: Vec<Self> = kept.chain(dirty.children.iter().map(look)).collect();
        members.sort_by_key(Self::name);
        members
    }

    pub(super) fn name(&self) -> &'a BStr {
        match self {
            Self::Look(name, _) => name,
            Self::Keep(entry) => entry.name.as_bstr(),
        }
    }
}

/// Whether a new dirty name is another spelling of a saved or dirty name. The directory must then be listed, because on
/// a filesystem that ignores case, each spelling would look like a separate file.
pub(super) fn has_respelled_name(saved: &[Entry], dirty: &Dirty) -> bool {
    let is_new = |name: &&BString| saved.binary_search_by(|entry| entry.name.cmp(name)).is_err();
    let mut new = HashSet::new();
    dirty.children.keys().filter(is_new).any(|name| !new.insert(handles::folded(name)))
        || (!new.is_empty() && saved.iter().any(|entry| new.contains(&handles::folded(&entry.name))))
}
