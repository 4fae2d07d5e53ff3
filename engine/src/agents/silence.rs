//! Detects an agent whose hooks are installed but do not run.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use belay_base::error::Result;
use belay_base::processes::{
    Process, {self},
};
use belay_store::Time;
use jiff::{SignedDuration, Timestamp};

use super::Agent;
use crate::sandbox::Sandbox;

/// How long an agent may take from its start to its first event.
const STARTING: SignedDuration = SignedDuration::from_secs(5);

impl Agent {
    /// The message for the user when the agent has called none of its hooks.
    pub fn silence(self) -> String {
        let cause = match self {
            Self::Claude => "it skips hooks under --bare, and until you trust the folder",
            Self::Codex => "it calls them from the first prompt on, once you have approved them with /hooks",
            Self::Cursor => "it skips hooks until you trust the workspace",
            Self::Gemini => "it skips hooks until you trust the folder",
        };
        format!("{self} has not called belay's hooks, so its steps are not saved; {cause}")
    }
}

impl Sandbox {
    /// Whether a hook of `agent` has run for this sandbox at `since` or later.
    pub fn has_heard_from(&self, agent: Agent, since: Timestamp) -> Result<bool> {
        let sql = "SELECT 1 FROM sessions WHERE sandbox = ?1 AND actor = ?2 AND bound_at >= ?3
                   UNION ALL SELECT 1 FROM runs WHERE sandbox = ?1 AND actor = ?2 AND started_at >= ?3
                   UNION ALL SELECT 1 FROM commands WHERE sandbox = ?1 AND actor = ?2 AND started_at >= ?3 AND session IS NOT NULL";
        self.engine.store.read(|db| Ok(db.prepare(sql)?.exists((self.id, agent.name(), Time(since)))?))
    }

    /// The agents that are running in this folder, and have called no hook since they started.
    pub fn silent_agents(&self) -> Result<Vec<Agent>> {
        let (Some(root), mut silent) = (self.folder(), Vec::new()) else { return Ok(Vec::new()) };
        let is_here =
            |pid: &u32| processes::directory_of(*pid).is_some_and(|directory| directory.starts_with(root));
        for pid in processes::all().into_iter().filter(is_here) {
            let Some((agent, process)) = agent_of(pid).zip(Process::find(pid)) else { continue };
            // Skip the copies that an agent starts of itself, such as for a search.
            let is_copy = processes::ancestry(pid).skip(1).any(|ancestor| agent_of(ancestor) == Some(agent));
            if !is_copy
                && !silent.contains(&agent)
                && process.started_before(Timestamp::now() - STARTING)
                && !self.has_heard_from(agent, process.started_at())?
            {
                silent.push(agent);
            }
        }
        Ok(silent)
    }
}

fn agent_of(pid: u32) -> Option<Agent> {
    let line = std::fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    let mut words =
        Vec::from_iter(line.split(|&byte| byte == 0).map(|word| OsString::from_vec(word.to_vec())));
    if std::path::Path::new(words.first()?).ends_with("node") {
        words.remove(0);
        words.retain(|word| !word.as_encoded_bytes().starts_with(b"-"));
    }
    Agent::of_command(&words)
}
