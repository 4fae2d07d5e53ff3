//! Changes how a machine's or a container's programs start, and which of its ports the host can reach.

use std::ffi::OsString;
use std::path::Path;

use belay_base::error::{Error, Result};
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_net::publish::Publish;

use crate::secrets::warn_of_credentials;
use crate::supervised::control;

/// Sets and unsets variables for all later programs. An empty `workdir` goes back to the default.
pub fn set(
    sandbox: &Sandbox,
    variables: &[(OsString, OsString)],
    unset: &[String],
    workdir: Option<&Path>,
) -> Result<()> {
    sandbox.access()?;
    let text = |bytes: &std::ffi::OsStr| {
        bytes
            .to_str()
            .map(str::to_owned)
            .ok_or_else(|| Error::usage(format!("{} is not UTF-8", bytes.display())))
    };
    let given =
        variables.iter().map(|(name, value)| Ok((text(name)?, text(value)?))).collect::<Result<Vec<_>>>()?;
    let workdir = workdir.map(|path| text(path.as_os_str())).transpose()?;
    if let Some(relative) = workdir.as_ref().filter(|path| !path.is_empty() && !path.starts_with('/')) {
        return Err(Error::usage(format!("{relative} is not an absolute path"))
            .with_hint("give the path that the sandbox's programs see"));
    }
    // Only a machine's files are all known here.
    if let Some(path) =
        workdir.as_ref().filter(|path| !path.is_empty() && sandbox.capabilities().saves_system_files)
    {
        let found = sandbox.files(Moment::Now)?.find(&sandbox.path(Path::new(path))?, true)?;
        found.ok_or_else(|| Error::usage(format!("{} has no {path}", sandbox.name)))?;
    }
    warn_of_credentials(sandbox, variables)?;
    sandbox.change_access(|_, access| {
        access.startup.env.retain(|name, _| !unset.contains(name));
        access.startup.env.extend(given.iter().cloned());
        workdir.iter().for_each(|path| access.startup.workdir = (!path.is_empty()).then(|| path.into()));
        Ok(())
    })
}

/// Makes a port reachable on the host: at once if the sandbox is running, and whenever it starts.
pub fn publish(sandbox: &Sandbox, wanted: Publish) -> Result<()> {
    match sandbox.current()?.access()?.published.iter().find(|own| own.host_port == wanted.host_port) {
        Some(own) if *own == wanted => return control::enforce(sandbox),
        Some(own) => {
            return Err(Error::usage(format!(
                "port {} already leads to port {} of {}",
                own.host_port, own.port, sandbox.name
            ))
            .with_hint(format!("`belay sandbox unpublish {} {}` frees it", sandbox.name, own.host_port)));
        }
        None => drop(wanted.listen()?),
    }
    sandbox.change_access(|_, access| {
        access.published.push(wanted);
        Ok(())
    })?;
    control::enforce(sandbox)
}

/// Connections that are open go on.
pub fn unpublish(sandbox: &Sandbox, host_port: u16) -> Result<()> {
    sandbox.access()?;
    sandbox.change_access(|_, access| {
        let index = access.published.iter().position(|own| own.host_port == host_port);
        access.published.remove(index.ok_or_else(|| {
            Error::usage(format!("{} publishes nothing on port {host_port}", sandbox.name))
        })?);
        Ok(())
    })?;
    control::enforce(sandbox)
}
