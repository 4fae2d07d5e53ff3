//! What a [`scanner`](super::scanner) comes back with.

use std::collections::{BTreeMap, BTreeSet};

use bstr::BStr;

use super::found::{Found, FoundDir, What};
use super::snapshot::{Meta, Snapshot};
use super::unsaved::Source;
use super::watched::Base;
use crate::error::Result;
use crate::path::TreePath;
use crate::store::{Content, Hash, Sink, encode};
use crate::tree::LeftOutReason;

const NAMED_PER_REASON: usize = 5;

#[derive(Default)]
pub(super) struct Notes {
    pub(super) warnings: Vec<String>,
    /// The files that had to be read, with their contents.
    pub(super) read: Vec<(Content, Source)>,
    /// The repositories and database directories that were written to during the scan.
    pub(super) unsettled: BTreeSet<TreePath>,
    pub(super) bytes_read: u64,
    /// How many paths were looked at.
    pub(super) seen: u64,
}

/// One reading of a whole directory.
pub(super) struct Scan {
    pub(super) found: Found,
    pub(super) snapshot: Snapshot,
    pub(super) hash: Hash,
    pub(super) notes: Notes,
    /// Every path was looked at.
    pub(super) is_walk: bool,
    pub(super) base: Option<Base>,
}

impl Scan {
    pub(super) fn of_deleted(sink: &dyn Sink) -> Result<Self> {
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let meta = Meta { mode: 0o755, uid, gid, ..Meta::default() };
        Self::of(
            Found { name: "".into(), meta, what: What::Dir(FoundDir::default()) },
            false,
            Notes::default(),
            sink,
        )
    }

    /// Of a directory that cannot be reached, for the reason in `warning`.
    pub(super) fn unknown(warning: String, sink: &dyn Sink) -> Result<Self> {
        let notes = Notes { warnings: vec![warning], ..Notes::default() };
        Self::of(Found::left_out(BStr::new(""), LeftOutReason::Unreadable), true, notes, sink)
    }

    pub(super) fn of(mut found: Found, exists: bool, notes: Notes, sink: &dyn Sink) -> Result<Self> {
        let snapshot = found.snapshot(exists, sink)?;
        Ok(Self {
            hash: sink.put_node(&encode(&snapshot))?,
            found,
            snapshot,
            notes,
            is_walk: true,
            base: None,
        })
    }

    /// It read no file, and may have found no more than a change in what is left out.
    pub(super) fn is_idle(&self) -> bool {
        self.notes.read.is_empty() && !self.snapshot.left_out.is_empty()
    }

    /// `place` is where the sandbox has the directory.
    pub(super) fn warnings(&self, place: &TreePath) -> Vec<String> {
        let mut by_reason: BTreeMap<LeftOutReason, Vec<String>> = BTreeMap::new();
        for (path, reason) in &self.snapshot.left_out {
            by_reason.entry(*reason).or_default().push(place.below(path).to_string());
        }
        let left_out = by_reason.into_iter().map(|(reason, paths)| {
            let named = paths[..paths.len().min(NAMED_PER_REASON)].join(", ");
            match paths.len().saturating_sub(NAMED_PER_REASON) {
                0 => format!("left out ({reason}): {named}"),
                more => format!("left out ({reason}): {named} and {more} more"),
            }
        });
        let own =
            |warning: &String| if place.is_root() { warning.clone() } else { format!("{place}: {warning}") };
        let mixed = self.notes.unsettled.iter().map(|path| mixed_copy(&place.below(path)));
        left_out.chain(self.notes.warnings.iter().map(own)).chain(mixed).collect()
    }
}

/// A checkpoint's warning for a path that never held still.
pub(crate) fn mixed_copy(path: &TreePath) -> String {
    format!("{path} kept changing while it was read, so its copy may be mixed")
}
