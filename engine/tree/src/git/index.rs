//! Git's index, merged entry by entry.

use std::collections::{BTreeMap, BTreeSet};

use belay_base::error::{Context, Result};
use belay_base::path::TreePath;
use bstr::{BStr, BString, ByteSlice};
use gix_hash::ObjectId;
use gix_index::entry::{Flags, Mode, Stat};

use super::Repository;
use crate::snapshot::Entry;
use crate::view::FolderView;

/// The entry flags that are stored in the index and that describe the file.
const MEANINGFUL: Flags =
    Flags::STAGE_MASK.union(Flags::ASSUME_VALID).union(Flags::INTENT_TO_ADD).union(Flags::SKIP_WORKTREE);

/// One index entry for a path. During a merge conflict, a path has several entries.
#[derive(Clone, Debug)]
pub(super) struct Staged {
    flags: Flags,
    mode: Mode,
    id: ObjectId,
    /// The stat data that git uses to tell that the file is unchanged. Refreshing it does not count as a change.
    stat: Stat,
}

impl PartialEq for Staged {
    fn eq(&self, other: &Self) -> bool {
        (self.flags, self.mode, self.id) == (other.flags, other.mode, other.id)
    }
}

/// Whether both files are indexes, and differ at most in the stat data that `git status` refreshes.
pub fn stage_the_same(view: &FolderView, files: [&Entry; 2]) -> bool {
    let [one, other] = files.map(|file| {
        let (bytes, options) = (
            view.read(file).ok()?,
            gix_index::decode::Options { thread_limit: Some(1), ..Default::default() },
        );
        let decode =
            |&hash| gix_index::State::from_bytes(&bytes, std::time::UNIX_EPOCH.into(), hash, options).ok();
        let (state, _) =
            gix_hash::Kind::all().iter().find_map(decode).filter(|(state, _)| state.link().is_none())?;
        Some(Vec::from_iter(
            state
                .entries()
                .iter()
                .map(|own| (own.path(&state).to_owned(), own.flags & MEANINGFUL, own.mode, own.id)),
        ))
    });
    one.is_some() && one == other
}

#[derive(Default)]
pub(super) struct Index(BTreeMap<BString, Vec<Staged>>);

impl Index {
    /// Reads the index at `path`. A missing index is empty. `None` if the index is damaged, split or sparse.
    pub(super) fn read(repository: &Repository, path: &TreePath) -> Result<Option<Self>> {
        let Some(file) = repository.entry(path)? else { return Ok(Some(Self::default())) };
        let options = gix_index::decode::Options { thread_limit: Some(1), ..Default::default() };
        let bytes = repository.view.read(&file)?;
        let decoded =
            gix_index::State::from_bytes(&bytes, std::time::UNIX_EPOCH.into(), repository.hash, options);
        let Some((state, _)) = decoded.ok().filter(|(state, _)| state.link().is_none() && !state.is_sparse())
        else {
            return Ok(None);
        };
        let mut index = Self::default();
        for entry in state.entries() {
            // Git trusts stat data only if it is older than the index, which is about to be written again.
            let is_trusted = i64::from(entry.stat.mtime.secs) < file.meta.mtime.seconds;
            let stat = if is_trusted { entry.stat } else { Stat::default() };
            let staged = Staged { flags: entry.flags & MEANINGFUL, mode: entry.mode, id: entry.id, stat };
            index.0.entry(entry.path(&state).into()).or_default().push(staged);
        }
        Ok(Some(index))
    }

    pub(super) fn differs(&self, other: &Self) -> bool {
        self.0 != other.0
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn get(&self, path: &BStr) -> &[Staged] {
        self.0.get(path).map_or(&[], Vec::as_slice)
    }

    pub(super) fn changed_paths<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a BStr> {
        let all = self.0.keys().chain(other.0.keys()).map(|path| path.as_bstr());
        all.filter(|path| self.get(path) != other.get(path)).collect()
    }

    /// Whether the index matches a commit at `path`. `committed` is the id in that commit, or `None` if the commit
    /// lacks the path.
    pub(super) fn agrees_with(&self, path: &BStr, committed: Option<ObjectId>) -> bool {
        match self.get(path) {
            [] => committed.is_none(),
            [only] => only.flags.stage_raw() == 0 && Some(only.id) == committed,
            _ => false,
        }
    }

    /// Sets the entries for `path`. Their stat data is cleared, so git checks the file again.
    pub(super) fn set(&mut self, path: &BStr, staged: &[Staged]) {
        let unchecked =
            Vec::from_iter(staged.iter().map(|one| Staged { stat: Stat::default(), ..one.clone() }));
        _ = if staged.is_empty() { self.0.remove(path) } else { self.0.insert(path.into(), unchecked) };
    }

    /// The indexed files that are ancestors or descendants of `path`. An index cannot hold both them and `path`.
    pub(super) fn in_the_way_of(&self, path: &BStr) -> Vec<BString> {
        let is_merged = |path: &BStr| self.get(path).iter().any(|one| one.flags.stage_raw() == 0);
        let prefix = BString::from([path, b"/".as_bstr()].map(|part| part.as_bytes()).concat());
        let above = path.find_iter("/").map(|slash| path[..slash].as_bstr());
        let below = self
            .0
            .range(prefix.clone()..)
            .map(|(own, _)| own.as_bstr())
            .take_while(|own| own.starts_with(&prefix));
        above.chain(below).filter(|other| is_merged(path) && is_merged(other)).map(BString::from).collect()
    }

    /// Encodes the index, without the caches that git keeps in extensions. Git rebuilds those caches.
    pub(super) fn to_bytes(&self, hash: gix_hash::Kind) -> Result<Vec<u8>> {
        let mut state = gix_index::State::new(hash);
        for (path, staged) in &self.0 {
            for &Staged { mut flags, mode, id, stat } in staged {
                flags.set(Flags::EXTENDED, flags.intersects(Flags::INTENT_TO_ADD | Flags::SKIP_WORKTREE));
                state.dangerously_push_entry(stat, id, flags, mode, path.as_bstr());
            }
        }
        let mut bytes = Vec::new();
        let written = gix_index::File::from_state(state, "").write_to(&mut bytes, Default::default());
        written.map_err(std::io::Error::other).doing("write git's index").map(|_| bytes)
    }
}
