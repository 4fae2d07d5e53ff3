//! Adds and removes a sandbox's secrets. Their values go from a command to the supervisor, and nowhere else.

use belay_base::error::{Error, Result};
use belay_history::sandbox::Sandbox;
use belay_net::secrets::{Secret, Value, Wanted, authority, placeholder};
use belay_net::target::{HTTPS_PORT, Target};
use belay_undo::recovery::lock_settled;
use serde::Serialize;

use crate::network_rules::allow;
use crate::supervised::control::{self, ensure_running};
use crate::supervised::network::keyring::Supply;
use crate::supervised::supply;

/// A secret with its value, which is checked before any sandbox is made or changed.
pub struct NewSecret {
    wanted: Wanted,
    from: Option<String>,
    value: Value,
}

#[derive(Serialize)]
pub struct SecretInfo {
    #[serde(flatten)]
    pub secret: Secret,
    /// Whether the supervisor has the value.
    pub known: bool,
}

impl NewSecret {
    /// Gets the value from the shell line `from`, or else from this process's variable.
    pub fn read(text: &str, from: Option<String>) -> Result<Self> {
        let wanted: Wanted = text.parse()?;
        Ok(Self { value: supply::read_value(&wanted.variable, from.as_deref())?, wanted, from })
    }
}

/// Starts the sandbox, and allows the secret's hosts. A variable that is a secret already keeps its placeholder and
/// its other hosts, so that running programs go on working.
pub fn add(sandbox: &Sandbox, NewSecret { wanted, from, value }: &NewSecret) -> Result<Secret> {
    sandbox.access()?;
    for host in &wanted.hosts {
        let target = Target { port: host.port.or(Some(HTTPS_PORT)), ..host.clone() };
        if !sandbox
            .current()?
            .access()?
            .policy
            .rules()
            .iter()
            .any(|rule| rule.allowed && rule.target == target)
        {
            allow(sandbox, &target.to_string())?;
        }
    }
    let _lock = lock_settled(sandbox)?;
    ensure_running(&sandbox.current()?, false)?;
    let mut secrets = sandbox.current()?.access()?.secrets.clone();
    if secrets.authority_key.is_empty() {
        secrets.authority_key = authority::new_key()?;
    }
    let old = secrets
        .all
        .iter()
        .position(|own| own.variable == wanted.variable)
        .map(|index| secrets.all.remove(index));
    let new = || Secret {
        variable: wanted.variable.clone(),
        hosts: Vec::new(),
        placeholder: placeholder::like(value),
        from: None,
    };
    let mut secret = Secret { from: from.clone(), ..old.unwrap_or_else(new) };
    secret
        .hosts
        .extend(Vec::from_iter(wanted.hosts.iter().filter(|host| !secret.hosts.contains(host)).cloned()));
    secrets.all.push(secret.clone());
    secrets.all.sort_by(|a, b| a.variable.cmp(&b.variable));
    sandbox.change_access(|_, access| {
        access.secrets = secrets.clone();
        Ok(())
    })?;
    supply::hand_over(
        sandbox,
        Supply { values: vec![(secret.placeholder.clone(), value.clone())], ..supply::nothing() },
    )?;
    Ok(secret)
}

/// The secret's hosts stay allowed.
pub fn remove(sandbox: &Sandbox, variable: &str) -> Result<()> {
    let _lock = lock_settled(sandbox)?;
    sandbox.change_access(|_, access| {
        let index = access.secrets.all.iter().position(|own| own.variable == variable);
        let unknown = || {
            Error::usage(format!("{} has no secret of that name", sandbox.name))
                .with_hint("`belay secret ls` lists them")
        };
        access.secrets.all.remove(index.ok_or_else(unknown)?);
        Ok(())
    })?;
    if control::is_running(sandbox)? {
        supply::hand_over(sandbox, Supply::default()).map(drop)
    } else {
        Ok(())
    }
}

pub fn list(sandbox: &Sandbox) -> Result<Vec<SecretInfo>> {
    let all = sandbox.access()?.secrets.all.clone();
    let lacking =
        control::is_running(sandbox)?.then(|| supply::hand_over(sandbox, Supply::default())).transpose()?;
    let info = |secret: Secret| SecretInfo {
        known: lacking.as_ref().is_some_and(|own| !own.placeholders.contains(&secret.placeholder)),
        secret,
    };
    Ok(all.into_iter().map(info).collect())
}
