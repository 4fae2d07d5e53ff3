//! The result of a [`scanner`](crate::scanner)'s run.

use std::collections::{BTreeMap, BTreeSet};

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_store::{Content, Hash, Sink, encode};
use belay_tree::left_out::LeftOutReason;
use belay_tree::snapshot::{Meta, Snapshot};
use belay_tree::view::unsaved::Source;
use bstr::BStr;

use crate::found::{Found, FoundDir, What};
use crate::increment::Base;

const NAMED_PER_REASON: usize = 5;

#[derive(Default)]
pub struct Notes {
    pub warnings: Vec<String>,
    /// The files that had to be read, with their contents.
    pub read: Vec<(Content, Source)>,
    /// The repositories and database directories that were written to during the scan.
    pub unsettled: BTreeSet<TreePath>,
    /// Whether a file kept changing while it was read.
    pub has_mixed_file: bool,
    pub bytes_read: u64,
    /// How many paths were looked at.
    pub seen: u64,
}

/// The result of scanning a whole directory.
pub struct Scan {
    pub found: Found,
    pub snapshot: Snapshot,
    pub hash: Hash,
    pub notes: Notes,
    /// The scan examined every path, and not only the paths that a watcher reported.
    pub is_walk: bool,
    pub base: Option<Base>,
    /// Whether the paths that are left out for a reason get no warning.
    pub unmentioned: fn(LeftOutReason) -> bool,
}

impl Scan {
    pub fn of_deleted(sink: &dyn Sink) -> Result<Self> {
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let meta = Meta { mode: 0o755, uid, gid, ..Meta::default() };
        Self::of(
            Found { name: "".into(), meta, what: What::Dir(FoundDir::default()) },
            false,
            Notes::default(),
            sink,
        )
    }

    /// The scan of a directory that cannot be reached. `warning` says why.
    pub fn unknown(warning: String, sink: &dyn Sink) -> Result<Self> {
        let notes = Notes { warnings: vec![warning], ..Notes::default() };
        Self::of(Found::left_out(BStr::new(""), LeftOutReason::Unreadable), true, notes, sink)
    }

    pub fn of(mut found: Found, exists: bool, notes: Notes, sink: &dyn Sink) -> Result<Self> {
        let snapshot = found.snapshot(exists, sink)?;
        Ok(Self {
            hash: sink.put_node(&encode(&snapshot))?,
            found,
            snapshot,
            notes,
            is_walk: true,
            base: None,
            unmentioned: |_| false,
        })
    }

    /// Whether the scan read no file but left some paths out. The only change may then be in which paths are left out.
    pub fn is_idle(&self) -> bool {
        self.notes.read.is_empty() && !self.snapshot.left_out.is_empty()
    }

    /// The scan's warnings for the user. `place` is the path of the scanned directory in the sandbox.
    pub fn warnings(&self, place: &TreePath) -> Vec<String> {
        let mut by_reason: BTreeMap<LeftOutReason, Vec<String>> = BTreeMap::new();
        for (path, reason) in self.snapshot.left_out.iter().filter(|(_, reason)| !(self.unmentioned)(*reason))
        {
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

/// The warning for a path that kept changing while a checkpoint read it.
pub fn mixed_copy(path: &TreePath) -> String {
    format!("{path} kept changing while it was read, so its copy may be mixed")
}
