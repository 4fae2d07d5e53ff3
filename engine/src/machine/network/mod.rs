//! A machine's network, which blocks every connection that the [`policy`] does not allow.
//!
//! The guest asks for `name:port`. The [`gateway`] checks the rules, resolves the name and connects, through the host's
//! [`proxy`] if there is one. It has [`inspect`] read the host names in the outgoing data, and records [`contacts`].

mod contacts;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod gateway;
mod inspect;
mod otlp;
mod policy;
mod presets;
mod proxy;
mod target;

use std::str::FromStr;

use belay_base::error::{Error, Result};
pub use contacts::Contact;
pub(super) use gateway::Gateway;
pub(super) use otlp::VARIABLE as OTLP_VARIABLE;
pub(crate) use policy::Policy;
pub use policy::Rule;
pub(super) use presets::Wanted;
pub use proxy::Proxies;
use serde::{Deserialize, Serialize};

use super::control;
use crate::log::{
    Event, LogKind, {self},
};
use crate::sandbox::{Sandbox, SandboxId, Spec};

/// A machine's port that is reachable through a port on the host's loopback address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Publish {
    pub host_port: u16,
    pub port: u16,
}

impl FromStr for Publish {
    type Err = Error;

    /// Parses `HOSTPORT:PORT`, or a single port that is used for both.
    fn from_str(text: &str) -> Result<Self> {
        let (host_port, port) = text.split_once(':').unwrap_or((text, text));
        match [host_port, port].map(str::parse) {
            [Ok(host_port @ 1..), Ok(port @ 1..)] => Ok(Self { host_port, port }),
            _ => Err(Error::usage(format!("{text:?} is not a port to publish"))
                .with_hint("write HOSTPORT:PORT, as in 8080:80")),
        }
    }
}

impl Rule {
    pub(crate) fn log(&self, db: &rusqlite::Connection, sandbox: SandboxId, actor: &str) -> Result<()> {
        let details =
            serde_json::json!({"host": self.target, "allowed": self.allowed, "preset": self.preset});
        log::append(db, sandbox, Event::new(LogKind::Rule, actor, details))
    }
}

impl Sandbox {
    /// Lets a machine reach a host, a range or a preset such as `@apt`, from now on. Returns the new rules.
    pub fn allow(&self, what: &str) -> Result<Vec<Rule>> {
        self.set_rules(what, true)
    }

    /// The opposite of [`allow`](Self::allow). Open connections that the new rules forbid are reset.
    pub fn deny(&self, what: &str) -> Result<Vec<Rule>> {
        self.set_rules(what, false)
    }

    /// Allows `what` while `work` runs, and then puts the rules back as they were.
    pub(crate) fn allowing<T>(&self, what: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = self.current()?.machine_spec()?.policy.clone();
        let mut added = self.allow(what)?;
        added.retain(|rule| !before.rules().contains(rule));
        let outcome = work();
        self.change_spec(|db, spec| {
            if let Spec::Machine(machine) = spec {
                machine.policy.withdraw(&added, &before);
            }
            let withdrawn = added.iter().map(|rule| Rule { allowed: false, ..rule.clone() });
            withdrawn.into_iter().try_for_each(|rule| rule.log(db, self.id, &self.engine.host.actor))
        })?;
        control::enforce(self).and(outcome)
    }

    fn set_rules(&self, what: &str, allowed: bool) -> Result<Vec<Rule>> {
        let machine = self.machine_spec()?;
        let rules = what.parse::<Wanted>()?.rules(&self.engine, machine, allowed)?;
        self.change_spec(|db, spec| {
            if let Spec::Machine(machine) = spec {
                machine.policy.extend(rules.iter().cloned());
            }
            rules.iter().try_for_each(|rule| rule.log(db, self.id, &self.engine.host.actor))
        })?;
        control::enforce(self).map(|()| rules)
    }
}
