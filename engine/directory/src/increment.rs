//! A watched directory is not walked again. Its next scan is its [`Base`], with only the [`Dirty`] paths read anew.

use std::collections::BTreeMap;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_store::{Hash, Live, Store};
use belay_tree::snapshot::Snapshot;
use bstr::BString;
use serde::{Deserialize, Serialize};

use crate::found::Found;
use crate::ledger::Clock;

/// A directory's last scan under a watcher.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Base {
    /// It has every write up to here.
    pub clock: Clock,
    pub snapshot: Hash,
    /// Names the list of files that can be written without an event.
    pub doubtful: Hash,
}

impl Base {
    pub fn mark(&self, store: &Store, live: &mut Live) -> Result<()> {
        live.keep(self.doubtful);
        Snapshot::mark(self.snapshot, store, live)
    }
}

/// The paths to look at, as a tree.
#[derive(Default)]
pub struct Dirty {
    pub children: BTreeMap<BString, Self>,
    /// Nothing is known of what lies below.
    pub is_deep: bool,
    /// A doubtful file as it was.
    pub seen: Option<Found>,
}

impl Dirty {
    pub fn at(&mut self, path: &TreePath) -> &mut Self {
        path.parts().fold(self, |here, name| here.children.entry(name.into()).or_default())
    }
}
