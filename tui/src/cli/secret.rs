//! `belay secret`, and the `--secret` flag.

use std::ffi::OsString;

use belay_backends::secrets::{NewSecret, add, list, remove};
use belay_base::error::Result;
use belay_base::masking::mask_named;
use belay_history::sandbox::Sandbox;
use belay_view::Row;

use super::Session;
use super::args::{SecretCommand, SecretFlags};

pub(super) fn run(session: &Session, command: SecretCommand) -> Result<()> {
    let console = &session.console;
    let hosts = |hosts: &[belay_net::target::Target]| {
        Vec::from_iter(hosts.iter().map(ToString::to_string)).join(", ")
    };
    match command {
        SecretCommand::Add { operands, from } => {
            let (of, mut operands) = session.split(&operands, 1)?;
            let secret = add(&of.sandbox, &NewSecret::read(&operands.text("VAR@HOST")?, from)?)?;
            console.result(&secret, || {
                console.say(format!(
                    "{} has a placeholder for {}, which works at {}",
                    of.sandbox.name,
                    secret.variable,
                    hosts(&secret.hosts)
                ))
            });
        }
        SecretCommand::Ls(named) => {
            let all = list(&session.find(&named.name)?)?;
            let rows = all.iter().map(|own| {
                let from = own
                    .secret
                    .from
                    .as_deref()
                    .map_or_else(|| format!("${}", own.secret.variable), belay_base::masking::mask);
                [
                    own.secret.variable.clone(),
                    hosts(&own.secret.hosts),
                    if own.known { "held" } else { "not held" }.to_owned(),
                    from,
                ]
                .map(Row::plain)
            });
            console.result(&all, || console.table(["VARIABLE", "HOSTS", "VALUE", "FROM"], rows));
        }
        SecretCommand::Rm { operands } => {
            let (of, mut operands) = session.split(&operands, 1)?;
            let variable = operands.text("VAR")?;
            remove(&of.sandbox, &variable)?;
            console.result(&serde_json::json!({"variable": variable, "removed": true}), || {
                console.say(format!("{variable} is removed, and its placeholder no longer works"))
            });
        }
    }
    Ok(())
}

impl SecretFlags {
    pub(super) fn read(&self) -> Result<Vec<NewSecret>> {
        self.secret.iter().map(|text| NewSecret::read(text, None)).collect()
    }
}

/// Returns the sandbox with its new settings.
pub(super) fn add_all(sandbox: Sandbox, secrets: &[NewSecret]) -> Result<Sandbox> {
    secrets.iter().try_for_each(|secret| add(&sandbox, secret).map(drop))?;
    sandbox.current()
}

/// Warns of the `--env` variables that look like credentials.
pub(super) fn warn_of_credentials(session: &Session, sandbox: &Sandbox, variables: &[(OsString, OsString)]) {
    let Ok(access) = sandbox.access() else { return };
    for (name, value) in
        variables.iter().map(|(name, value)| (name.to_string_lossy(), value.to_string_lossy()))
    {
        if mask_named(&name, &value) != value && access.secrets.all.iter().all(|own| own.variable != name) {
            session.console.warn(&format!("{name} looks like a credential, and checkpoints may keep it; `--secret {name}@HOST` keeps it outside"));
        }
    }
}
