//! Finds the files to restore so that a repository has all the objects of an earlier version.

use std::collections::{BTreeMap, HashSet};

use belay_base::error::Result;
use belay_base::path::TreePath;
use bstr::{BString, ByteSlice};
use gix_hash::ObjectId;

use super::{Repository, in_worktree};
use crate::snapshot::{Body, Entry};

/// The suffixes of a pack's files. The first two files are required. The others tell git how to treat the pack.
const PACK_FILES: [&str; 5] = [".pack", ".idx", ".rev", ".promisor", ".mtimes"];

type PackIndex = gix_pack::index::File<Vec<u8>>;

/// One version's `objects` directory.
struct Objects<'a> {
    repository: &'a Repository,
    /// The subdirectories of `objects`, by name.
    directories: BTreeMap<BString, Entry>,
}

/// The loose objects and packs of `old` that hold an object which `live` does not have.
pub(super) fn lacking(old: &Repository, live: &Repository) -> Result<Vec<(TreePath, Entry)>> {
    let (old, live) = (Objects::of(old)?, Objects::of(live)?);
    let (mut loose, mut packs) = (Vec::new(), Vec::new());
    for (name, directory) in &old.directories {
        if live.directories.get(name).is_some_and(|own| own.differs_only_in_times(directory)) {
            continue;
        }
        let (files, present) = (old.files(name)?, live.files(name)?);
        let is_lost = |file: &Entry| !present.get(&file.name).is_some_and(|own| own.has_same_content(file));
        if name == "pack" {
            let is_broken = |stem: &&[u8]| pack_files(stem, &files).take(2).any(is_lost);
            packs.extend(
                stems(&files).filter(is_broken).map(|stem| Vec::from_iter(pack_files(stem, &files).cloned())),
            );
        } else {
            let identify = |file: &Entry| Some((loose_id(name, &file.name)?, name, file.clone()));
            // A damaged loose object must be restored even if it is also packed, because it hides the packed copy.
            let damaged = |file: &Entry| present.contains_key(&file.name);
            loose.extend(
                files
                    .values()
                    .filter(|file| is_lost(file))
                    .filter_map(|file| Some((identify(file)?, damaged(file)))),
            );
        }
    }
    if loose.is_empty() && packs.is_empty() {
        return Ok(Vec::new());
    }
    let broken = HashSet::from_iter(packs.iter().map(|files| files[0].name.clone()));
    let (indexes, live_loose) = (live.pack_indexes(&broken)?, live.loose_ids()?);
    let is_there =
        |id: &ObjectId| live_loose.contains(id) || indexes.iter().any(|index| index.lookup(id).is_some());
    let place = |directory: &[u8], file: Entry| {
        (in_worktree(&None, "objects").join(directory).join(&file.name), file)
    };

    let loose = loose.into_iter().filter(|((id, ..), is_damaged)| *is_damaged || !is_there(id));
    let mut needed = Vec::from_iter(loose.map(|((_, directory, file), _)| place(directory, file)));
    for files in packs {
        if !old.index(&files[1])?.is_some_and(|index| index.iter().all(|entry| is_there(&entry.oid))) {
            needed.extend(files.into_iter().map(|file| place(b"pack", file)));
        }
    }
    Ok(needed)
}

impl<'a> Objects<'a> {
    fn of(repository: &'a Repository) -> Result<Self> {
        let top = repository.entry(&in_worktree(&None, "objects"))?;
        let entries = top.map(|top| repository.view.entries(&top.body)).transpose()?.unwrap_or_default();
        let directories =
            entries.iter().filter(|entry| entry.is_dir()).map(|entry| (entry.name.clone(), entry.clone()));
        Ok(Self { repository, directories: directories.collect() })
    }

    fn files(&self, directory: &[u8]) -> Result<BTreeMap<BString, Entry>> {
        let Some(directory) = self.directories.get(directory.as_bstr()) else { return Ok(BTreeMap::new()) };
        let entries = self.repository.view.entries(&directory.body)?;
        let files = entries.iter().filter(|entry| matches!(entry.body, Body::File { .. }));
        Ok(files.map(|file| (file.name.clone(), file.clone())).collect())
    }

    fn loose_ids(&self) -> Result<HashSet<ObjectId>> {
        let mut ids = HashSet::new();
        for directory in self.directories.keys().filter(|name| name.len() == 2) {
            ids.extend(self.files(directory)?.keys().filter_map(|name| loose_id(directory, name)));
        }
        Ok(ids)
    }

    /// Reads the indexes of the complete packs, except the packs whose `.pack` file is named in `except`.
    fn pack_indexes(&self, except: &HashSet<BString>) -> Result<Vec<PackIndex>> {
        let files = self.files(b"pack")?;
        let packs = stems(&files).map(|stem| Vec::from_iter(pack_files(stem, &files)));
        packs
            .filter(|pack| !except.contains(&pack[0].name))
            .filter_map(|pack| self.index(pack[1]).transpose())
            .collect()
    }

    fn index(&self, file: &Entry) -> Result<Option<PackIndex>> {
        Ok(PackIndex::from_data(self.repository.view.read(file)?, "".into(), self.repository.hash).ok())
    }
}

fn loose_id(directory: &[u8], name: &[u8]) -> Option<ObjectId> {
    ObjectId::from_hex(&[directory, name].concat()).ok()
}

/// The names, without suffixes, of the packs that have both a data file and an index file.
fn stems(files: &BTreeMap<BString, Entry>) -> impl Iterator<Item = &[u8]> {
    let stems = files.keys().filter_map(|name| name.strip_suffix(b".pack"));
    stems.filter(|stem| files.contains_key([stem, &b".idx"[..]].concat().as_bstr()))
}

fn pack_files<'a>(stem: &[u8], files: &'a BTreeMap<BString, Entry>) -> impl Iterator<Item = &'a Entry> {
    PACK_FILES.iter().filter_map(move |ending| files.get([stem, ending.as_bytes()].concat().as_bstr()))
}
