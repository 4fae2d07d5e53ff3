//! One change between two versions of a directory: the unit that an undo gives to a step, and reverses.

use std::collections::BTreeSet;
use std::sync::Arc;

use belay_base::error::Result;
use belay_base::ids::StepNumber;
use belay_base::path::TreePath;
use belay_tree::snapshot::Entry;
use belay_tree::view::FolderView;

use crate::subject::{Subject, differences};
/// The directory tree that a change is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Area {
    /// The paths outside the folder that a step named.
    Outside,
    /// The host directory with this index, which is its index among a checkpoint's snapshots.
    Saved(usize),
}

#[derive(Clone)]
pub struct Change {
    pub area: Area,
    pub subject: Subject,
    pub old: Arc<FolderView>,
    pub new: Arc<FolderView>,
    /// Orders changes in time: a change with a higher round happened later.
    pub round: usize,
    /// The other steps that ran at the same time, and may have made this change.
    pub shared: BTreeSet<StepNumber>,
}

impl Change {
    /// All the changes between two versions of an area.
    pub fn all(
        area: Area,
        old: &Arc<FolderView>,
        new: &Arc<FolderView>,
        with_times: bool,
    ) -> Result<Vec<Self>> {
        let change = |subject| Self {
            area,
            subject,
            old: Arc::clone(old),
            new: Arc::clone(new),
            round: 0,
            shared: BTreeSet::new(),
        };
        Ok(differences(old, new, with_times)?.into_iter().map(change).collect())
    }

    /// The old and the new entry at the change's path.
    pub fn entries(&self) -> Result<[Option<Entry>; 2]> {
        let (mut old, new) = (self.old.entry(self.subject.path())?, self.new.entry(self.subject.path())?);
        if let Some((old, new)) = old.as_mut().zip(new.as_ref()).filter(|_| !self.old.snapshot.has_rights) {
            old.meta.adopt_rights(&new.meta);
        }
        Ok([old, new])
    }

    /// Whether the change is at or below one of `paths`, or creates or deletes a directory above one of them.
    pub(crate) fn is_among(&self, paths: &[TreePath]) -> Result<bool> {
        if paths.iter().any(|path| self.subject.lies_in(path)) {
            return Ok(true);
        }
        let is_above =
            matches!(&self.subject, Subject::Path(own) if paths.iter().any(|path| path.starts_with(own)));
        Ok(is_above && matches!(self.entries()?, [Some(only), None] | [None, Some(only)] if only.is_dir()))
    }
}
