//! Records ordinary steps as the runs of an agent. The demo uses this, since it cannot count on having a real agent.

use belay_base::error::Result;
use belay_base::ids::StepId;
use belay_catalog::sessions::bind;
use belay_history::sandbox::Sandbox;

use crate::session::Session;

pub struct ScriptedAgent(Session);

impl ScriptedAgent {
    /// Starts a session in the name of the sandbox's actor.
    pub fn new(sandbox: &Sandbox) -> Result<Self> {
        let id =
            sandbox.engine.store.write(|db| bind(db, &sandbox.engine.host.actor, "", Some(sandbox.id)))?;
        Ok(Self(Session::on_host(sandbox.clone(), id, std::process::id())))
    }

    pub fn begin_run(&self, prompt: &str) -> Result<()> {
        self.0.begin_run(prompt, "", None)
    }

    /// Adds a step that has ended to the current run.
    pub fn claim(&self, step: StepId) -> Result<()> {
        self.0.write(|rows| {
            rows.adopt_step(
                step,
                self.0.id,
                &belay_base::escapes::strip(&rows.output(step)?.unwrap_or_default()),
            )
        })
    }

    pub fn end_run(&self, message: &str) -> Result<()> {
        self.0.end_run(Some(message))
    }
}
