//! What each phase of a task may reach. A rule that belay might misread refuses the task.

use belay_net::policy::Policy;
use serde::{Deserialize, Serialize};

use super::settings::{Section, plain};

/// The keys, as they are after [`plain`]. A task's metadata may have others that only speak of a network.
const KEYS: [&str; 4] = ["networkmode", "allowedhosts", "allowinternet", "network"];

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(tag = "mode", content = "allowed_hosts", rename_all = "kebab-case")]
pub enum Network {
    #[default]
    Public,
    NoNetwork,
    Allowlist(Vec<String>),
}

impl Network {
    pub fn policy(&self) -> belay_base::error::Result<Policy> {
        match self {
            Self::Public => Policy::allowing(&["public".to_owned()]),
            Self::NoNetwork => Ok(Policy::default()),
            Self::Allowlist(hosts) => Policy::allowing(hosts),
        }
    }

    /// `None` if the section leaves the network as it is.
    pub(super) fn of(section: &Section) -> Result<Option<Self>, String> {
        let is_about_network = |key: &&String| {
            ["network", "allow", "host", "internet"].iter().any(|word| key.to_lowercase().contains(word))
        };
        if let Some(key) =
            section.others.keys().find(is_about_network).cloned().or_else(|| misplaced_key(&section.others))
        {
            return Err(format!("belay does not know the key {key}"));
        }
        let older = section.allow_internet.map(|is_allowed| if is_allowed { "public" } else { "no-network" });
        let hosts = Vec::from_iter(
            section
                .allowed_hosts
                .iter()
                .flatten()
                .map(|host| host.trim().trim_end_matches('.').to_lowercase()),
        );
        let network = match (section.network_mode.as_deref().or(older), &hosts[..]) {
            (Some("allowlist"), _) => Self::Allowlist(hosts),
            (Some("no-network"), []) => Self::NoNetwork,
            (Some("public"), []) => Self::Public,
            (None, _) if section.allowed_hosts.is_none() => return Ok(None),
            (None | Some("public" | "no-network"), _) => {
                return Err("allowed_hosts needs network_mode = \"allowlist\"".to_owned());
            }
            (Some(other), _) => {
                return Err(format!("network_mode is {other:?}, and not public, no-network or allowlist"));
            }
        };
        network.policy().map(|_| Some(network)).map_err(|error| error.to_string())
    }
}

/// The dotted path of the first network key in `table`, at any depth.
pub(super) fn misplaced_key(table: &toml::Table) -> Option<String> {
    table.iter().find_map(|(key, value)| {
        let tables = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let inner = tables.iter().filter_map(toml::Value::as_table).find_map(misplaced_key);
        KEYS.contains(&&*plain(key)).then(|| key.clone()).or(inner.map(|inner| format!("{key}.{inner}")))
    })
}
