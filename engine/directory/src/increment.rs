//! Incremental scans of a watched directory. The next scan starts from the [`Base`], and reads
//! only the [`Dirty`] paths.

use std::collections::BTreeMap;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_store::{Hash, Live, Store};
use belay_tree::snapshot::Snapshot;
use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::found::Found;
use crate::ledger::Clock;

/// The last scan of a watched directory.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Base {
    /// The snapshot includes every write up to this clock.
    pub clock: Clock,
    pub snapshot: Hash,
    /// The hash of the list of files that can change without an inotify event: open files and hard links.
    pub doubtful: Hash,
    /// Hard links are listed apart if there are enough for the watcher to follow them.
    #[serde(default)]
    pub linked: Option<Linked>,
}

/// The files of a scan that have other names.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Linked {
    /// The hash of their [`LinkNames`](crate::links::LinkNames).
    pub names: Hash,
    /// The hash of a list like that of [`Base::doubtful`].
    pub found: Hash,
}

impl Base {
    pub fn mark(&self, store: &Store, live: &mut Live) -> Result<()> {
        live.keep(self.doubtful);
        self.linked.iter().flat_map(|own| [own.names, own.found]).for_each(|hash| live.keep(hash));
        Snapshot::mark(self.snapshot, store, live)
    }
}

/// The paths that a scan must examine, as a tree.
#[derive(Default)]
pub struct Dirty {
    pub children: BTreeMap<BString, Self>,
    /// Anything below this path may have changed.
    pub is_deep: bool,
    /// For a file in [`Base::doubtful`], what the last scan found.
    pub seen: Option<Found>,
}

impl Dirty {
    pub fn at(&mut self, path: &TreePath) -> &mut Self {
        path.parts().fold(self, |here, name| here.children.entry(name.into()).or_default())
    }
}

/// Looking at fewer files with other names takes less than a millisecond.
pub const WORTH_WATCHING: usize = 200;

/// The paths of the files with other names, each with its inode number.
pub type LinkNames = Vec<(TreePath, u64)>;
