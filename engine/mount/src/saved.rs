//! What a checkpoint holds of a mount besides its files. Every system must read this, to know which objects are in use.

use belay_base::error::{Error, Result};
use belay_store::{Content, Hash, Live, Store, decode};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct NodeId(pub u64);

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Stamp {
    pub size: u64,
    pub modified: (i64, u32),
    pub changed: (i64, u32),
}

#[derive(Serialize)]
pub(super) struct Saved {
    pub files: Files,
    /// A checkpoint of format 1 ends before this.
    pub extras: Extras,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Files {
    pub last: NodeId,
    pub pages: Vec<Hash>,
    pub told: Vec<(NodeId, Stamp)>,
    pub orphans: Vec<(NodeId, Stamp, Orphan)>,
}

/// Pages, as for the nodes.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Extras {
    pub lasting: Vec<Hash>,
    pub owners: Vec<Hash>,
}

/// An open file that no path leads to.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Orphan {
    pub content: Content,
    pub size: u64,
    pub mode: u32,
}

impl Saved {
    pub(super) fn read(store: &Store, hash: Hash) -> Result<Self> {
        let bytes = store.get(hash)?;
        let (files, rest) = postcard::take_from_bytes(&bytes).map_err(Error::damaged)?;
        Ok(Self { files, extras: if rest.is_empty() { Extras::default() } else { decode(rest)? } })
    }

    pub(super) fn mark(hash: Hash, store: &Store, live: &mut Live) -> Result<()> {
        if !live.enter(hash) {
            return Ok(());
        }
        let Self { files: saved, extras } = Self::read(store, hash)?;
        [saved.pages, extras.lasting, extras.owners].into_iter().flatten().for_each(|page| live.keep(page));
        saved.orphans.iter().try_for_each(|(.., orphan)| orphan.content.mark(store, live))
    }
}
