//! How a sandbox relates to others: its identity, the origin of a fork, the result of an attempt, and the source of a
//! mirror.

use belay_base::error::Result;
use belay_base::ids::SandboxId;
use belay_base::names::random;
use belay_store::Json;
use serde::{Deserialize, Serialize};

use crate::Rows;

/// A random id that a sandbox keeps through export, push and pull.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity(#[serde(with = "hex")] [u8; 16]);

impl Identity {
    pub fn random() -> Self {
        Self(random())
    }
}

impl std::fmt::Display for Identity {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&hex::encode(self.0))
    }
}

/// Where a mirror comes from. A mirror is a copy of a sandbox that another store owns, and only a pull changes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mirror {
    pub remote: String,
    /// The sandbox's name at the remote.
    pub name: String,
}

/// How one of several tries at the same job has fared.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    /// `None` until it has been judged.
    pub passed: Option<bool>,
    /// The result in words, such as the last line of a check that failed.
    pub remark: String,
}

impl Rows<'_> {
    pub fn identity(&self) -> Result<Identity> {
        self.column("identity").map(|Json(identity)| identity)
    }

    pub fn set_identity(&self, identity: Identity) -> Result<()> {
        self.set_column("identity", Json(identity))
    }

    /// The sandbox that this one was forked from, which may have been removed since.
    pub fn origin(&self) -> Result<Option<SandboxId>> {
        self.column("origin")
    }

    pub fn set_origin(&self, origin: SandboxId) -> Result<()> {
        self.set_column("origin", origin)
    }

    pub fn fork_identities(&self) -> Result<Vec<Identity>> {
        let mut query = self.db.prepare_cached("SELECT identity FROM sandboxes WHERE origin = ?")?;
        Ok(query
            .query_map([self.id], |row| row.get(0).map(|Json(identity)| identity))?
            .collect::<Result<_, _>>()?)
    }

    pub fn attempt(&self) -> Result<Option<Attempt>> {
        Ok(self.column::<Option<Json<_>>>("attempt")?.map(|Json(attempt)| attempt))
    }

    pub fn set_attempt(&self, attempt: Option<&Attempt>) -> Result<()> {
        self.set_column("attempt", attempt.map(Json))
    }

    pub fn set_mirror(&self, mirror: &Mirror) -> Result<()> {
        self.set_column("mirror", Json(mirror))
    }
}
