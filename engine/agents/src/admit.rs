//! Lets an agent into a container. Its program and its settings are the user's own, so it needs only hooks and a sign-in.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use belay_backends::container::spec::ContainerSpec;
use belay_base::error::Result;
use belay_base::path::resolved;
use belay_history::sandbox::Sandbox;
use belay_wire::inside::PROGRAM;

use crate::known::{Agent, Profile};
use crate::sign_in::{RealCredentials, SignIn};

/// Returns the variables to start the agent with. A program that belay does not know gets every known agent's hooks.
pub(crate) fn admit(
    sandbox: &Sandbox,
    agent: Option<Agent>,
    profile: &Profile,
    real: RealCredentials,
) -> Result<Vec<(OsString, OsString)>> {
    let profile = &Profile { home: resolved(&profile.home), ..profile.clone() };
    let mut hooks = Vec::new();
    for agent in agent.as_ref().map_or(Agent::ALL, std::slice::from_ref) {
        hooks.extend(hook_files(*agent, profile)?);
    }
    let sign_in = agent.map(|agent| SignIn::set_up(sandbox, agent, profile, real)).transpose()?;
    for (agent, sign_in) in agent.iter().zip(&sign_in) {
        let files = agent.login_files(profile).into_iter().chain(agent.preference_files(profile));
        files
            .filter(|path| sign_in.outdates(path))
            .try_for_each(|path| ContainerSpec::of(sandbox)?.drop_own_copy(&path))?;
    }
    ContainerSpec::admit(sandbox, agent.map(|agent| agent.files(profile)).as_ref(), &hooks)?;
    Ok(sign_in.map(|own| own.variables()).unwrap_or_default())
}

/// The files that make `agent` call belay in a container, each with its path and its text.
fn hook_files(agent: Agent, profile: &Profile) -> Result<Vec<(String, String)>> {
    let (hooks, program) = (&agent.facts().hooks, Path::new(PROGRAM));
    let file = |path: PathBuf, content: Vec<u8>| {
        (path.display().to_string(), String::from_utf8_lossy(&content).into_owned())
    };
    let Some(own) = hooks.container_file else {
        let wire = |(path, events): (&str, Vec<&str>)| {
            // The host's own file may have the policies of an administrator, which stay.
            let hosts = std::fs::read(Path::new("/").join(path)).unwrap_or_default();
            Ok(file(Path::new("/").join(path), agent.wire(&hosts, path, &events, program)?))
        };
        return agent.system_files().map(wire).collect();
    };
    let directory = resolved(&agent.user_directory(profile));
    let mut files = vec![file(directory.join(own), agent.wire(b"", own, hooks.events, program)?)];
    if agent == Agent::Gemini {
        // The hooks are an extension's, so the user's settings need not be changed. Its manifest names the MCP server.
        let (path, manifest) =
            ("extensions/belay/gemini-extension.json", br#"{"name": "belay", "version": "1"}"#);
        files.push(file(directory.join(path), agent.wire(manifest, path, &[], program)?));
    }
    Ok(files)
}
