//! Machines that last only as long as the command that made them.

use std::ops::Deref;
use std::sync::Arc;

use belay_backends::machine::create::create_machine_as;
use belay_backends::machine::options::MachineOptions;
use belay_backends::supervised::abandoned::remove_abandoned;
use belay_backends::supervised::control;
use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;
use belay_base::names::{SandboxName, random};
use belay_base::progress::{Muted, Silent};
use belay_history::access::ThrowawaySettings;
use belay_history::removal::unregister;
use belay_history::sandbox::{Engine, Sandbox};
use belay_history::view::Moment;
use belay_net::policy::Policy;

use crate::fork::fork_as;

/// A machine that is removed when this value is dropped. If this process is killed, the supervisor has it removed.
pub struct Throwaway(Sandbox);

impl Throwaway {
    pub fn create(
        engine: &Engine,
        purpose: &str,
        options: &MachineOptions,
        throwaway: ThrowawaySettings,
    ) -> Result<Self> {
        remove_abandoned(engine)?;
        create_machine_as(&quietly(engine), &name(purpose)?, options, Some(throwaway)).map(Self)
    }

    pub fn fork(
        original: &Sandbox,
        purpose: &str,
        from: CheckpointNumber,
        throwaway: ThrowawaySettings,
    ) -> Result<Self> {
        remove_abandoned(&original.engine)?;
        let original = Sandbox { engine: quietly(&original.engine), ..original.clone() };
        fork_as(&original, &name(purpose)?, Moment::Checkpoint(from), None, Some(throwaway)).map(Self)
    }

    /// Forks checkpoint `from` to look around in it. The fork has no network, and its agents stay frozen.
    pub fn offline_fork(original: &Sandbox, purpose: &str, from: CheckpointNumber) -> Result<Self> {
        Self::fork(
            &original.current()?,
            purpose,
            from,
            ThrowawaySettings::new(Policy::default()).freezing_agents(),
        )
    }

    /// Replaces the network rules in force, and resets the connections that `policy` forbids.
    pub fn impose(&self, policy: &Policy) -> Result<()> {
        self.change_settings(|throwaway| {
            throwaway.iter_mut().for_each(|throwaway| throwaway.policy = policy.clone())
        })?;
        control::enforce(self)
    }

    /// Turns the throwaway into an ordinary machine, which is stopped and has no network access.
    pub fn keep(self) -> Result<SandboxName> {
        control::stop(&self)?;
        self.change_settings(|throwaway| *throwaway = None).map(|()| self.name.clone())
    }

    fn change_settings(&self, change: impl FnOnce(&mut Option<ThrowawaySettings>)) -> Result<()> {
        self.change_access(|_, access| {
            access.policy = Policy::default();
            change(&mut access.throwaway);
            Ok(())
        })
    }
}

fn name(purpose: &str) -> Result<SandboxName> {
    format!("{purpose}-{}", hex::encode(random::<3>())).parse()
}

/// Returns an engine that shows no notices, because they would mention a machine that the user never sees.
fn quietly(engine: &Engine) -> Engine {
    engine.with_reporter(Arc::new(Muted(Arc::clone(&engine.reporter))))
}

impl Deref for Throwaway {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.0
    }
}

impl Drop for Throwaway {
    fn drop(&mut self) {
        // Remove the machine even if the work was cancelled. If that fails, the machine counts as abandoned once this
        // process ends.
        let machine = self.0.with_reporter(Arc::new(Silent));
        if machine.current().is_ok_and(|now| now.access().is_ok_and(|access| access.throwaway.is_some())) {
            let _ = machine.lock().and_then(unregister);
        }
    }
}
