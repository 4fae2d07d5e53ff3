//! How an isolated sandbox is connected to the outside, and whom it belongs to if it is a throwaway.

use std::collections::BTreeMap;
use std::path::PathBuf;

use belay_net::policy::Policy;
use belay_net::publish::Publish;
use belay_net::secrets::Secrets;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Access {
    pub policy: Policy,
    pub published: Vec<Publish>,
    #[serde(default)]
    pub secrets: Secrets,
    #[serde(default)]
    pub startup: Startup,
    #[serde(rename = "loan")]
    pub throwaway: Option<ThrowawaySettings>,
}

/// What `belay sandbox set` has chosen for every program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Startup {
    pub env: BTreeMap<String, String>,
    pub workdir: Option<PathBuf>,
}

impl Access {
    pub fn policy_in_force(&self) -> &Policy {
        self.throwaway.as_ref().map_or(&self.policy, |throwaway| &throwaway.policy)
    }
}

/// Marks a sandbox as a throwaway, and records which process it belongs to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ThrowawaySettings {
    #[serde(rename = "borrower")]
    pub owner: u32,
    /// The network rules in force. They override the sandbox's own rules, even those that are added later.
    pub policy: Policy,
    pub freezes_agents: bool,
}

impl ThrowawaySettings {
    pub fn new(policy: Policy) -> Self {
        Self { owner: std::process::id(), policy, freezes_agents: false }
    }

    pub fn freezing_agents(self) -> Self {
        Self { freezes_agents: true, ..self }
    }
}
