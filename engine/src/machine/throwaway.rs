//! Machines that last only as long as the command that made them.

use std::ops::Deref;
use std::sync::Arc;

use belay_base::error::{ErrorKind, Result};
use belay_base::names::{SandboxName, random};
use belay_base::progress::{Muted, Silent};
use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};

use super::{MachineOptions, Policy};
use crate::engine::Engine;
use crate::sandbox::{Sandbox, Spec};
use crate::timeline::Moment;

/// Marks a machine as a throwaway, and records which process it belongs to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ThrowawaySettings {
    borrower: u32,
    /// The network rules in force. They override the machine's own rules, even those that are added later.
    pub(crate) policy: Policy,
    pub(crate) freezes_agents: bool,
}

impl ThrowawaySettings {
    pub(crate) fn new(policy: Policy) -> Self {
        Self { borrower: std::process::id(), policy, freezes_agents: false }
    }

    pub(crate) fn freezing_agents(self) -> Self {
        Self { freezes_agents: true, ..self }
    }
}

/// A machine that is removed when this value is dropped. If this process is killed, the supervisor has it removed.
pub(crate) struct Throwaway(Sandbox);

impl Throwaway {
    pub(crate) fn create(
        engine: &Engine,
        purpose: &str,
        options: &MachineOptions,
        loan: ThrowawaySettings,
    ) -> Result<Self> {
        engine.remove_abandoned()?;
        quietly(engine).create_lent(&name(purpose)?, options, Some(loan)).map(Self)
    }

    pub(crate) fn fork(
        original: &Sandbox,
        purpose: &str,
        from: u64,
        loan: ThrowawaySettings,
    ) -> Result<Self> {
        original.engine.remove_abandoned()?;
        let original = Sandbox { engine: quietly(&original.engine), ..original.clone() };
        original.fork_lent(&name(purpose)?, Moment::Checkpoint(from), None, Some(loan)).map(Self)
    }

    /// Replaces the network rules in force, and resets the connections that `policy` forbids.
    pub(crate) fn impose(&self, policy: &Policy) -> Result<()> {
        self.change_loan(|loan| loan.iter_mut().for_each(|loan| loan.policy = policy.clone()))?;
        super::control::enforce(self)
    }

    /// Turns the throwaway into an ordinary machine, which is stopped and has no network access.
    pub(crate) fn keep(self) -> Result<SandboxName> {
        self.stop()?;
        self.change_loan(|loan| *loan = None).map(|()| self.name.clone())
    }

    fn change_loan(&self, change: impl FnOnce(&mut Option<ThrowawaySettings>)) -> Result<()> {
        self.change_spec(|_, spec| {
            if let Spec::Machine(machine) = spec {
                machine.policy = Policy::default();
                change(&mut machine.loan);
            }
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
        if machine.current().is_ok_and(|now| now.loan().is_some()) {
            let _ = machine.lock().and_then(|lock| machine.unregister(lock));
        }
    }
}

impl Sandbox {
    pub(crate) fn loan(&self) -> Option<&ThrowawaySettings> {
        self.machine_spec().ok()?.loan.as_ref()
    }

    pub(super) fn is_abandoned(&self) -> bool {
        let is_gone = |loan: &ThrowawaySettings| {
            Pid::from_raw(loan.borrower as i32).is_none_or(|pid| test_kill_process(pid).is_err())
        };
        self.loan().is_some_and(is_gone)
    }
}

impl Engine {
    pub(crate) fn remove_abandoned(&self) -> Result<()> {
        for machine in self.sandboxes()?.into_iter().filter(Sandbox::is_abandoned) {
            match machine.remove() {
                Err(error) if error.kind() == ErrorKind::UnknownSandbox => {}
                removed => removed?,
            }
        }
        Ok(())
    }
}
