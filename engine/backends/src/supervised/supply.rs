//! Gets the values that a supervisor lacks, and hands them to it.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_history::sandbox::Sandbox;
use belay_net::secrets::{Secret, Secrets, Value, ssh};
use belay_wire::Task;
use parking_lot::Mutex;

use super::control::{ask, is_running, open_running};
use super::network::keyring::{BUNDLE, Lacking, Supply};
use super::protocol::{Reply, Request, unserved};

/// The variables by which the user names further certificates to trust.
const CERTIFICATES: [&str; 4] =
    ["SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE"];

/// The values that this process has handed over, by placeholder. The forks that it makes need them again, after their
/// origin may have stopped.
static HANDED_OVER: Mutex<BTreeMap<String, Value>> = Mutex::new(BTreeMap::new());

/// A supply without values.
pub(crate) fn nothing() -> Supply {
    let named = CERTIFICATES
        .into_iter()
        .filter_map(std::env::var_os)
        .flat_map(|paths| Vec::from_iter(std::env::split_paths(&paths)));
    Supply {
        certificates: named.filter_map(|path| std::path::absolute(path).ok()).collect(),
        ssh_agent: std::env::var_os(ssh::VARIABLE).map(Into::into),
        ..Supply::default()
    }
}

pub(crate) fn hand_over(sandbox: &Sandbox, supply: Supply) -> Result<Lacking> {
    HANDED_OVER.lock().extend(supply.values.iter().cloned());
    match ask(sandbox, Request::Supply(supply))? {
        Reply::Lacking(lacking) => Ok(lacking),
        _ => Err(unserved()),
    }
}

pub(crate) fn read_value(variable: &str, from: Option<&str>) -> Result<Value> {
    let Some(line) = from else {
        let unset = |_| {
            Error::usage(format!("{variable} is not set"))
                .with_hint("export it, or use `belay secret add --from COMMAND`")
        };
        return Value::new(variable, &std::env::var(variable).map_err(unset)?);
    };
    let mut shell = Command::new("/bin/sh");
    let output = shell
        .args(["-c", line])
        .stdin(Stdio::null())
        .stderr(Stdio::inherit())
        .output()
        .doing("start a shell")?;
    if !output.status.success() {
        return Err(Error::new(
            ErrorKind::Io,
            format!("the command that gives {variable} failed, with {}", output.status),
        ));
    }
    let printed = String::from_utf8_lossy(&output.stdout);
    let value = Value::new(variable, &printed)?;
    if line.contains(printed.trim()) {
        return Err(Error::usage(format!(
            "the command has the value of {variable} in it, and commands are stored"
        ))
        .with_hint("read the value from a file or a password manager"));
    }
    Ok(value)
}

/// Gives a running sandbox what its secrets need, as far as this process can get it. The caller holds its lock.
pub(crate) fn supply(sandbox: &Sandbox, is_for_program: bool) -> Result<()> {
    let Secrets { all: secrets, ssh_agent, .. } = sandbox.current()?.access()?.secrets.clone();
    if secrets.is_empty() && !ssh_agent {
        return Ok(());
    }
    let Lacking { placeholders, bundle } = hand_over(sandbox, Supply { is_for_program, ..nothing() })?;
    let lacking = secrets.iter().filter(|own| own.field.is_none() && placeholders.contains(&own.placeholder));
    let values =
        Vec::from_iter(lacking.filter_map(|own| Some((own.placeholder.clone(), find_value(sandbox, own)?))));
    if !values.is_empty() {
        hand_over(sandbox, Supply { values, ..Supply::default() })?;
    }
    bundle.map_or(Ok(()), |bundle| write_bundle(sandbox, &bundle).doing("give the sandbox its certificates"))
}

/// A value that cannot be had is reported by the gateway, when a program needs it.
fn find_value(sandbox: &Sandbox, secret: &Secret) -> Option<Value> {
    // A fork has the placeholders of its origin, which may still know their values.
    let is_related = |other: &Sandbox| {
        !other.is(sandbox)
            && other
                .access()
                .is_ok_and(|own| own.secrets.all.iter().any(|own| own.placeholder == secret.placeholder))
    };
    let lent = sandbox
        .engine
        .sandboxes()
        .ok()?
        .into_iter()
        .filter(|other| is_related(other) && is_running(other) == Ok(true))
        .find_map(|other| match ask(&other, Request::Lend(secret.placeholder.clone())) {
            Ok(Reply::Lent(value)) => value,
            _ => None,
        });
    let report =
        |error: &Error| secret.from.iter().for_each(|_| sandbox.engine.reporter.notice(&error.to_string()));
    lent.or_else(|| HANDED_OVER.lock().get(&secret.placeholder).cloned())
        .or_else(|| read_value(&secret.variable, secret.from.as_deref()).inspect_err(report).ok())
}

fn write_bundle(sandbox: &Sandbox, bundle: &str) -> std::io::Result<()> {
    let (directory, name) = BUNDLE.rsplit_once('/').unwrap_or_default();
    let (mut archive, mut header) =
        (tar::Builder::new(tempfile::tempfile_in(sandbox.directory())?), tar::Header::new_gnu());
    header.set_size(bundle.len() as u64);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    archive.append_data(&mut header, name, bundle.as_bytes())?;
    let mut file = archive.into_inner()?;
    std::io::Seek::rewind(&mut file)?;
    open_running(sandbox, Task::Unpack { into: directory.as_bytes().to_vec().into() }, false)?.consume(file)
}
