//! `belay secret`, and the `--secret` flag.

use std::os::unix::net::UnixStream;

use belay_agents::sign_in::{Obstacle, RealCredentials};
use belay_backends::secrets::{NewSecret, add, forward_ssh_agent, list, remove};
use belay_base::error::{Error, Result};
use belay_history::sandbox::Sandbox;
use belay_view::Row;

use super::Session;
use super::args::{Consent, SecretCommand, SecretFlags, SignInFlags};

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
                    .from
                    .as_deref()
                    .map(belay_base::masking::mask)
                    .or_else(|| Some(format!("the sign-in of {}", own.agent.as_ref()?)));
                let from = from.unwrap_or_else(|| format!("${}", own.variable));
                [
                    own.variable.clone(),
                    hosts(&own.hosts),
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
                console.say(format!("{variable} is removed, and the sandbox can no longer use it"))
            });
        }
    }
    Ok(())
}

/// What [`SecretFlags`] ask for, checked before any sandbox is made or changed.
pub(super) struct Wanted {
    secrets: Vec<NewSecret>,
    ssh_agent: bool,
}

impl SecretFlags {
    pub(super) fn read(&self) -> Result<Wanted> {
        if self.ssh_agent
            && std::env::var_os("SSH_AUTH_SOCK").is_none_or(|path| UnixStream::connect(path).is_err())
        {
            return Err(Error::usage("no SSH agent answers at $SSH_AUTH_SOCK")
                .with_hint("start one with `eval $(ssh-agent)`, and `ssh-add` a key"));
        }
        Ok(Wanted { secrets: read_all(&self.secret)?, ssh_agent: self.ssh_agent })
    }
}

pub(super) fn read_all(flags: &[String]) -> Result<Vec<NewSecret>> {
    flags.iter().map(|text| NewSecret::read(text, None)).collect()
}

/// Returns the sandbox with its new settings.
pub(super) fn add_all(sandbox: Sandbox, wanted: &Wanted) -> Result<Sandbox> {
    wanted.secrets.iter().try_for_each(|secret| add(&sandbox, secret).map(drop))?;
    wanted.ssh_agent.then(|| forward_ssh_agent(&sandbox)).transpose()?;
    sandbox.current()
}

/// Asks whether the real credentials may go in that cannot have placeholders.
pub(super) fn ask_for_real(
    session: &Session,
    flags: SignInFlags,
    consent: Consent,
    obstacles: &[Obstacle],
) -> Result<RealCredentials> {
    if flags.real_credentials || obstacles.is_empty() {
        return Ok(if flags.real_credentials { RealCredentials::All } else { RealCredentials::None });
    }
    obstacles.iter().for_each(|own| session.console.warn(&format!("a placeholder cannot work: {}", own.why)));
    session.console.confirm(consent, "let the real credential into the sandbox", || {
        vec![Row::plain(
            "Let the real credential in? Programs there can read it, and a machine's checkpoints keep it.",
        )]
    })?;
    Ok(RealCredentials::WhereNeeded)
}
