//! Adds and removes a sandbox's secrets. Their values go from a command to the supervisor, and nowhere else.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;

use belay_base::error::{Error, Result};
use belay_base::masking::mask_named;
use belay_history::access::Access;
use belay_history::sandbox::Sandbox;
use belay_net::secrets::login::Field;
use belay_net::secrets::placeholder::random_part;
use belay_net::secrets::stored::{Document, WITHHELD};
use belay_net::secrets::{Secret, Secrets, Value, Wanted, authority, exposed_file, placeholder, ssh};
use belay_net::target::{HTTPS_PORT, Target};
use belay_undo::recovery::lock_settled;
use belay_wire::inside::Login;
use serde::Serialize;

use crate::machine::logins::Logins;
use crate::network_rules::allow;
use crate::supervised::control::{self, ensure_running};
use crate::supervised::network::keyring::Supply;
use crate::supervised::supply;

/// A secret with its value, which is checked before any sandbox is made or changed.
#[derive(Clone)]
pub struct NewSecret {
    wanted: Wanted,
    from: Option<String>,
    value: Value,
}

#[derive(Serialize)]
pub struct SecretInfo {
    pub variable: String,
    pub hosts: Vec<Target>,
    pub placeholder: String,
    pub from: Option<String>,
    /// The agent whose sign-in it is part of.
    pub agent: Option<String>,
    /// Whether the supervisor has the value.
    pub known: bool,
}

/// One of an agent's keys or tokens.
pub struct Credential {
    pub name: String,
    pub hosts: Vec<Target>,
    pub value: Value,
    pub field: Option<Field>,
    /// Whether it is a token of an OAuth login, whose value changes with each renewal.
    pub is_renewed: bool,
}

impl Credential {
    /// Whether this is a variable with the same value, that may go to all of `hosts`.
    pub fn is_twin(&self, value: &Value, hosts: &[Target]) -> bool {
        self.field.is_none() && self.value == *value && hosts.iter().all(|host| self.hosts.contains(host))
    }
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
pub fn add(sandbox: &Sandbox, NewSecret { wanted, from, value }: &NewSecret) -> Result<SecretInfo> {
    let rules = sandbox.current()?.access()?.policy.rules().to_vec();
    for host in &wanted.hosts {
        let target = Target { port: host.port.or(Some(HTTPS_PORT)), ..host.clone() };
        if !rules.iter().any(|rule| rule.allowed && rule.target == target) {
            allow(sandbox, &target.to_string())?;
        }
    }
    let is_same = |own: &Secret| own.agent.is_none() && own.variable == wanted.variable;
    let secrets = change(sandbox, |secrets| {
        let old = secrets.all.extract_if(.., |own| is_same(own)).next();
        let (mut hosts, placeholder) =
            old.map_or_else(|| (Vec::new(), placeholder::like(value)), |own| (own.hosts, own.placeholder));
        hosts.extend(Vec::from_iter(wanted.hosts.iter().filter(|host| !hosts.contains(host)).cloned()));
        let (variable, from) = (wanted.variable.clone(), from.clone());
        secrets.all.push(Secret {
            variable,
            hosts,
            placeholder: placeholder.clone(),
            from,
            agent: None,
            field: None,
            fingerprint: None,
        });
        vec![(placeholder, value.clone())]
    })?;
    secrets
        .all
        .into_iter()
        .find(is_same)
        .map(|own| describe(own, true))
        .ok_or_else(|| Error::damaged("a secret was not kept"))
}

/// Starts the sandbox, and makes `credentials` the secrets of `agent`. One that it had before keeps its placeholder.
pub fn set_sign_in(sandbox: &Sandbox, agent: &str, credentials: Vec<Credential>) -> Result<Secrets> {
    let is_agents = |own: &Secret| own.agent.as_deref() == Some(agent);
    let before = sandbox.current()?.access()?.secrets.clone();
    if credentials.is_empty() && !before.all.iter().any(is_agents) {
        return Ok(before);
    }
    change(sandbox, |secrets| {
        let (old, mut values) =
            (Vec::from_iter(secrets.all.extract_if(.., |own| is_agents(own))), Vec::new());
        for Credential { name, mut hosts, value, field, is_renewed } in credentials {
            hosts.sort_by_key(ToString::to_string);
            hosts.dedup();
            let kept = old.iter().find(|own| own.variable == name);
            let placeholder = kept.map_or_else(|| placeholder::like(&value), |own| own.placeholder.clone());
            let agent = Some(agent.to_owned());
            let mut secret =
                Secret { variable: name, hosts, placeholder, from: None, agent, field, fingerprint: None };
            if !is_renewed {
                secret.fingerprint = Some(secret.fingerprint_of(&value));
                values.push((secret.placeholder.clone(), value));
            }
            secrets.all.push(secret);
        }
        values
    })
}

/// Starts the sandbox, and lets it use the user's SSH agent from now on.
pub fn forward_ssh_agent(sandbox: &Sandbox) -> Result<()> {
    change(sandbox, |secrets| {
        secrets.ssh_agent = true;
        Vec::new()
    })
    .map(drop)
}

/// Starts the sandbox, changes its secrets, and hands it the values that `edit` returns, each after its placeholder.
fn change(sandbox: &Sandbox, edit: impl FnOnce(&mut Secrets) -> Vec<(String, Value)>) -> Result<Secrets> {
    sandbox.access()?;
    let _lock = lock_settled(sandbox)?;
    ensure_running(&sandbox.current()?, false)?;
    let mut secrets = sandbox.current()?.access()?.secrets.clone();
    if secrets.authority_key.is_empty() {
        secrets.authority_key = authority::new_key()?;
    }
    let values = edit(&mut secrets);
    secrets.all.sort_by(|a, b| (&a.agent, &a.variable).cmp(&(&b.agent, &b.variable)));
    sandbox.change_access(|_, access| {
        access.secrets = Secrets { exposed: std::mem::take(&mut access.secrets.exposed), ..secrets.clone() };
        Ok(())
    })?;
    supply::hand_over(sandbox, Supply { values, ..supply::nothing() }).map(|_| secrets)
}

/// Warns of the `--env` variables that look like credentials, and records that they enter the sandbox.
pub fn warn_of_credentials(sandbox: &Sandbox, variables: &[(OsString, OsString)]) -> Result<()> {
    let variables = variables.iter().map(|(name, value)| (name.to_string_lossy(), value.to_string_lossy()));
    let mut names = Vec::from_iter(
        variables
            .filter(|(name, value)| mask_named(name, value) != *value)
            .map(|(name, _)| name.into_owned()),
    );
    if names.is_empty() || sandbox.access().is_err() {
        return Ok(());
    }
    let secrets = sandbox.current()?.access()?.secrets.clone();
    names.retain(|name| secrets.variables().all(|own| own.variable != *name));
    for name in &names {
        sandbox.engine.reporter.notice(&format!("{name} looks like a credential, and checkpoints may keep it; `--secret {name}@HOST` keeps it outside"));
    }
    note_exposed(sandbox, names)
}

/// Records that these real credentials are about to enter the sandbox.
pub fn note_exposed(sandbox: &Sandbox, names: impl IntoIterator<Item = String>) -> Result<()> {
    let names = Vec::from_iter(names);
    if names.is_empty() {
        return Ok(());
    }
    sandbox.change_access(|_, access| {
        access.secrets.exposed.extend(names.iter().cloned());
        Ok(())
    })
}

/// The real credentials that are known to have entered the sandbox, such as by a sign-in inside a machine.
pub fn exposed(sandbox: &Sandbox) -> Result<BTreeSet<String>> {
    let current = sandbox.current()?;
    let Ok(Access { secrets, .. }) = current.access() else { return Ok(BTreeSet::new()) };
    let is_placeholder = |text: &str| {
        text == WITHHELD || secrets.all.iter().any(|own| text.ends_with(random_part(&own.placeholder)))
    };
    let is_real = |login: &&Login| {
        let document = Document::parse(Path::new(&login.path), &login.content);
        document.is_none_or(|own| {
            own.entries().iter().any(|entry| entry.is_credential && !is_placeholder(entry.text))
        })
    };
    let label = |login: &Login| {
        exposed_file(login.path.split('/').next().unwrap_or_default(), Path::new(&login.path))
    };
    Ok(Logins::of(sandbox)
        .newest()
        .iter()
        .filter(is_real)
        .map(label)
        .chain(secrets.exposed.clone())
        .collect())
}

/// The secret's hosts stay allowed.
pub fn remove(sandbox: &Sandbox, variable: &str) -> Result<()> {
    let _lock = lock_settled(sandbox)?;
    sandbox.change_access(|_, access| {
        let before = access.secrets.clone();
        access.secrets.all.retain(|own| own.variable != variable);
        access.secrets.ssh_agent &= variable != ssh::VARIABLE;
        match access.secrets == before {
            true => Err(Error::usage(format!("{} has no secret of that name", sandbox.name))
                .with_hint("`belay secret ls` lists them")),
            false => Ok(()),
        }
    })?;
    if control::is_running(sandbox)? {
        supply::hand_over(sandbox, Supply::default()).map(drop)
    } else {
        Ok(())
    }
}

pub fn list(sandbox: &Sandbox) -> Result<Vec<SecretInfo>> {
    let Secrets { all, ssh_agent, .. } = sandbox.access()?.secrets.clone();
    let lacking =
        control::is_running(sandbox)?.then(|| supply::hand_over(sandbox, Supply::default())).transpose()?;
    let info = |secret: Secret| {
        let is_known = lacking.as_ref().is_some_and(|own| !own.placeholders.contains(&secret.placeholder));
        describe(secret, is_known)
    };
    let ssh_agent = ssh_agent.then(|| SecretInfo {
        variable: ssh::VARIABLE.to_owned(),
        hosts: Vec::new(),
        placeholder: belay_wire::SSH_AGENT_SOCKET.to_owned(),
        from: None,
        agent: None,
        known: lacking.is_some(),
    });
    Ok(all.into_iter().map(info).chain(ssh_agent).collect())
}

fn describe(Secret { variable, hosts, placeholder, from, agent, .. }: Secret, known: bool) -> SecretInfo {
    SecretInfo { variable, hosts, placeholder, from, agent, known }
}
