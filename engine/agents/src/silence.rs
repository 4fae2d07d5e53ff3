//! Detects an agent whose hooks are installed but do not run.

use belay_base::error::Result;
use belay_base::sys::processes;
use belay_base::sys::processes::Process;
use belay_history::sandbox::Sandbox;
use jiff::{SignedDuration, Timestamp};

use crate::known::Agent;

/// How long an agent may take from its start to its first event.
const STARTING: SignedDuration = SignedDuration::from_secs(5);

impl Agent {
    /// The message for the user when the agent has called none of its hooks.
    pub fn silence(self) -> String {
        let cause = self.facts().hooks.silence;
        format!("{self} has not called belay's hooks, so its steps are not saved; {cause}")
    }
}

/// Whether a hook of `agent` has run for the sandbox at `since` or later.
pub fn has_heard_from(sandbox: &Sandbox, agent: Agent, since: Timestamp) -> Result<bool> {
    sandbox.read(|rows| rows.has_heard_from(agent.name(), since))
}

/// The agents that are running in this folder, and have called no hook since they started.
pub fn silent_agents(sandbox: &Sandbox) -> Result<Vec<Agent>> {
    let (Some(root), mut silent) = (sandbox.host_root(), Vec::new()) else { return Ok(Vec::new()) };
    let is_here =
        |pid: &u32| processes::directory_of(*pid).is_some_and(|directory| directory.starts_with(root));
    for pid in processes::all().into_iter().filter(is_here) {
        let Some((agent, process)) = agent_of(pid).zip(Process::find(pid)) else { continue };
        // Skip the copies that an agent starts of itself, such as for a search.
        let is_copy = processes::ancestry(pid).skip(1).any(|ancestor| agent_of(ancestor) == Some(agent));
        if !is_copy
            && !silent.contains(&agent)
            && process.started_before(Timestamp::now() - STARTING)
            && !has_heard_from(sandbox, agent, process.started_at())?
        {
            silent.push(agent);
        }
    }
    Ok(silent)
}

fn agent_of(pid: u32) -> Option<Agent> {
    let mut words = processes::arguments_of(pid)?;
    if std::path::Path::new(words.first()?).ends_with("node") {
        words.remove(0);
        words.retain(|word| !word.as_encoded_bytes().starts_with(b"-"));
    }
    Agent::of_command(&words)
}
