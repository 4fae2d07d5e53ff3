//! Lets an agent into a container. Its program, settings and login are the user's own, so it needs only hooks and hosts.

use std::ffi::OsString;
use std::path::Path;

use belay_backends::container::spec::ContainerSpec;
use belay_base::error::Result;
use belay_history::sandbox::Sandbox;
use belay_wire::inside::PROGRAM;

use crate::known::{Agent, Profile};
use crate::provision::{allow_hosts, passed_variables, with_stored_credentials};

/// Returns the variables to start the agent with. A program that belay does not know gets every known agent's hooks.
pub(crate) fn admit(
    sandbox: &Sandbox,
    agent: Option<Agent>,
    profile: &Profile,
) -> Result<Vec<(OsString, OsString)>> {
    let mut hooks = Vec::new();
    for agent in agent.as_ref().map_or(Agent::ALL, std::slice::from_ref) {
        for (path, events) in agent.system_files() {
            // The host's own file may have the policies of an administrator, which stay.
            let hosts = std::fs::read(Path::new("/").join(path)).unwrap_or_default();
            let wired = agent.wire(&hosts, path, &events, Path::new(PROGRAM))?;
            hooks.push((format!("/{path}"), String::from_utf8_lossy(&wired).into_owned()));
        }
    }
    let profile = &Profile { home: belay_base::path::resolved(&profile.home), ..profile.clone() };
    ContainerSpec::admit(sandbox, agent.map(|agent| agent.files(profile)).as_ref(), &hooks)?;
    let Some(agent) = agent else { return Ok(Vec::new()) };
    let (profile, _) = &with_stored_credentials(sandbox, agent, profile);
    allow_hosts(sandbox, agent, profile).map(|()| passed_variables(agent, profile))
}
