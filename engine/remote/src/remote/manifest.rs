//! A sandbox's manifest, which says what the remote has of it, and the directory that holds it.
//!
//! Each push writes the manifest under the next number, and only if no file has that name. So a push takes effect whole or
//! not at all, and of two that race, one fails.

use std::collections::BTreeSet;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_catalog::kinship::Identity;
use belay_catalog::log::ExportedLogHead;
use belay_store::Hash;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::open::Remote;

/// The directory of the cache that has the manifests that this store has pushed or pulled.
const SEEN: &str = "manifests";
const TRIES: usize = 5;

/// The directory of one sandbox at a remote, which is named by a keyed hash of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct Place([u8; 16]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct PackId {
    /// The sandbox that wrote the pack, and in whose directory it lies.
    pub home: Place,
    pub id: [u8; 16],
}

/// The objects of one pack that a sandbox needs: a bit for each.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Share {
    pub pack: PackId,
    pub bits: Vec<u8>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub number: u64,
    pub name: String,
    pub identity: Identity,
    /// The mark of the only sandbox, in the only store, that may write the next manifest.
    pub owner: String,
    pub log: ExportedLogHead,
    /// The number of the log's last entry that records a removal.
    pub last_removal: u32,
    pub kind: String,
    pub head: CheckpointNumber,
    pub checkpoints: usize,
    pub pushed_at: Timestamp,
    /// The lists of the pieces of its [`history`](super::history).
    pub history: Vec<Hash>,
    pub shares: Vec<Share>,
    pub note: Option<String>,
}

/// A sandbox at a remote.
#[derive(Clone, Debug, Serialize)]
pub struct Listed {
    pub name: String,
    pub kind: String,
    pub head: CheckpointNumber,
    pub checkpoints: usize,
    pub pushed_at: Timestamp,
    /// What was pushed with it, such as a trial's result.
    #[serde(skip)]
    pub note: Option<String>,
}

impl Place {
    pub(super) fn parse(text: &str) -> Option<Self> {
        hex::FromHex::from_hex(text).ok().map(Self)
    }

    /// The path of a file or directory in this one.
    pub(super) fn path(self, name: &str) -> String {
        format!("sandboxes/{self}/{name}")
    }

    pub(super) fn manifest_path(self, number: u64) -> String {
        self.path(&format!("manifests/{number}"))
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&hex::encode(self.0))
    }
}

impl Share {
    pub(super) fn new(pack: PackId, slots: impl IntoIterator<Item = usize>) -> Self {
        let mut bits = Vec::new();
        for slot in slots {
            bits.resize(bits.len().max(slot / 8 + 1), 0);
            bits[slot / 8] |= 1 << (slot % 8);
        }
        Self { pack, bits }
    }

    pub(super) fn has(&self, slot: usize) -> bool {
        self.bits.get(slot / 8).is_some_and(|byte| byte >> (slot % 8) & 1 == 1)
    }

    pub(super) fn slots(&self) -> impl Iterator<Item = usize> {
        (0..self.bits.len() * 8).filter(|&slot| self.has(slot))
    }

    pub(super) fn covers(&self, other: &Self) -> bool {
        self.pack == other.pack && other.slots().all(|slot| self.has(slot))
    }
}

impl From<Manifest> for Listed {
    fn from(Manifest { name, kind, head, checkpoints, pushed_at, note, .. }: Manifest) -> Self {
        Self { name, kind, head, checkpoints, pushed_at, note }
    }
}

impl Remote {
    pub(super) fn place(&self, name: &str) -> Place {
        Place(self.key.hide(name))
    }

    pub(super) fn manifest_numbers(&self, place: Place) -> Result<BTreeSet<u64>> {
        Ok(self.bucket.list(&place.path("manifests"))?.keys().filter_map(|name| name.parse().ok()).collect())
    }

    /// The newest manifest. `None` if the remote has no such sandbox.
    pub(super) fn manifest(&self, place: Place) -> Result<Option<Manifest>> {
        for _ in 0..TRIES {
            let Some(number) = self.manifest_numbers(place)?.pop_last() else { return Ok(None) };
            // A push may have replaced it since it was listed.
            if let Some(manifest) = self.get_value(&place.manifest_path(number))? {
                return Ok(Some(manifest));
            }
        }
        Err(Error::new(
            ErrorKind::Remote,
            format!("{} lists a manifest that it does not have", self.address.url),
        )
        .with_hint("try again"))
    }

    /// The manifest that this store has last pushed or pulled there.
    pub(super) fn seen(&self, place: Place) -> Option<Manifest> {
        self.cached(&format!("{SEEN}/{place}"))
    }

    pub(super) fn note_seen(&self, place: Place, manifest: Option<&Manifest>) -> Result<()> {
        let name = format!("{SEEN}/{place}");
        if manifest.is_none() {
            self.uncache(&name);
        }
        manifest.map_or(Ok(()), |manifest| self.cache(&name, manifest))
    }

    pub(super) fn all_seen(&self) -> Vec<(Place, Manifest)> {
        self.cached_names(SEEN)
            .iter()
            .filter_map(|name| Place::parse(name))
            .filter_map(|place| Some((place, self.seen(place)?)))
            .collect()
    }

    pub fn sandbox(&self, name: &str) -> Result<Option<Listed>> {
        Ok(self.manifest(self.place(name))?.map(Into::into))
    }

    /// All of the remote's sandboxes, sorted by name. One whose manifest is damaged is reported and left out.
    pub fn sandboxes(&self) -> Result<Vec<Listed>> {
        let files = self.bucket.list("sandboxes")?;
        let places = files.keys().filter_map(|path| Place::parse(path.split_once("/manifests/")?.0));
        let read = |place: &Place| match self.manifest(*place) {
            Err(error) if error.kind() == ErrorKind::Archive => {
                self.engine.reporter.notice(&error.to_string());
                Ok(None)
            }
            read => read,
        };
        let manifests = self.for_each(&Vec::from_iter(BTreeSet::from_iter(places)), read)?;
        let mut all = Vec::from_iter(manifests.into_iter().flatten().map(Listed::from));
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    /// Keeps `bytes` beside the sandbox `name`, until that is erased.
    pub fn attach(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.put_value(&self.place(name).path("attachment"), &serde_bytes::Bytes::new(bytes))
    }

    pub fn attachment(&self, name: &str) -> Result<Vec<u8>> {
        let path = self.place(name).path("attachment");
        self.get_value(&path)?.map(serde_bytes::ByteBuf::into_vec).ok_or_else(|| self.damaged(&path))
    }
}
