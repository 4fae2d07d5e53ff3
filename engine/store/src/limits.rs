//! How much of its disk the store may take.
//!
//! Each command writes its configured limits to the store. Supervisors, watchers and dashboards read the limits from
//! there, so they do not enforce a limit that the user has since raised.

use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Store;

const FILE: &str = "limits.json";

/// How much of its disk the store may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    pub max_bytes: u64,
    /// Saving stops before the disk has less than this free.
    pub min_free_bytes: u64,
    /// The most paths in one folder or mount. A scan needs memory for each path.
    pub max_paths: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { max_bytes: 20 << 30, min_free_bytes: 1 << 30, max_paths: 2_000_000 }
    }
}

impl Store {
    pub fn limits(&self) -> Limits {
        self.shares_limits.then(|| read(&self.directory)).flatten().unwrap_or(self.own_limits)
    }

    /// How much must be freed before `bytes` more can be saved.
    pub fn shortage(&self, bytes: u64) -> belay_base::error::Result<u64> {
        let Limits { max_bytes, min_free_bytes, .. } = self.limits();
        let over_limit = (self.bytes()? + bytes).saturating_sub(max_bytes);
        Ok(over_limit.max(min_free_bytes.saturating_add(bytes).saturating_sub(self.free_bytes()?)))
    }

    /// Writes this process's limits to the store, for all processes to use. If that fails, as on a full disk, the
    /// limits apply only to this process.
    pub fn impose_limits(&mut self) {
        let write = || -> std::io::Result<()> {
            let mut staged = tempfile::NamedTempFile::with_prefix_in(super::TEMPORARY, &self.directory)?;
            staged.write_all(&serde_json::to_vec(&self.own_limits)?)?;
            Ok(staged.persist(self.directory.join(FILE)).map(drop)?)
        };
        self.shares_limits = read(&self.directory) == Some(self.own_limits) || write().is_ok();
    }
}

fn read(store: &Path) -> Option<Limits> {
    serde_json::from_slice(&std::fs::read(store.join(FILE)).ok()?).ok()
}
