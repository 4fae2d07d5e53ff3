//! Changes the rules for what a machine may reach.

use belay_base::error::Result;
use belay_history::sandbox::Sandbox;
use belay_net::policy::Rule;

use crate::machine::backend::change_spec;
use crate::machine::control;
use crate::machine::network::presets::Wanted;
use crate::machine::spec::MachineSpec;

/// Lets a machine reach a host, a range or a preset such as `@apt`, from now on. Returns the new rules.
pub fn allow(sandbox: &Sandbox, what: &str) -> Result<Vec<Rule>> {
    set_rules(sandbox, what, true)
}

/// The opposite of [`allow`]. Open connections that the new rules forbid are reset.
pub fn deny(sandbox: &Sandbox, what: &str) -> Result<Vec<Rule>> {
    set_rules(sandbox, what, false)
}

/// Allows `what` while `work` runs, and then puts the rules back as they were.
pub fn while_allowing<T>(sandbox: &Sandbox, what: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let before = MachineSpec::of(&sandbox.current()?)?.policy.clone();
    let mut added = allow(sandbox, what)?;
    added.retain(|rule| !before.rules().contains(rule));
    let outcome = work();
    change_spec(sandbox, |rows, machine| {
        machine.policy.withdraw(&added, &before);
        let withdrawn = added.iter().map(|rule| Rule { allowed: false, ..rule.clone() });
        withdrawn.into_iter().try_for_each(|rule| rows.log_rule(&rule, &sandbox.engine.host.actor))
    })?;
    control::enforce(sandbox).and(outcome)
}

fn set_rules(sandbox: &Sandbox, what: &str, allowed: bool) -> Result<Vec<Rule>> {
    let machine = MachineSpec::of(sandbox)?;
    let rules = what.parse::<Wanted>()?.rules(&sandbox.engine, machine, allowed)?;
    change_spec(sandbox, |rows, machine| {
        machine.policy.extend(rules.iter().cloned());
        rules.iter().try_for_each(|rule| rows.log_rule(rule, &sandbox.engine.host.actor))
    })?;
    control::enforce(sandbox).map(|()| rules)
}
