//! Changes the rules for what a machine or a container may reach.

use belay_base::error::Result;
use belay_history::access::Access;
use belay_history::sandbox::Sandbox;
use belay_net::policy::Rule;

use crate::kinds::runner_of;
use crate::supervised::control;
use crate::supervised::network::presets::Wanted;

/// Lets a machine or a container reach a host, a range or a preset such as `@apt`, from now on. Returns the new rules.
pub fn allow(sandbox: &Sandbox, what: &str) -> Result<Vec<Rule>> {
    set_rules(sandbox, what, true)
}

/// The opposite of [`allow`]. Open connections that the new rules forbid are reset.
pub fn deny(sandbox: &Sandbox, what: &str) -> Result<Vec<Rule>> {
    set_rules(sandbox, what, false)
}

/// Allows `what` while `work` runs, and then puts the rules back as they were.
pub fn while_allowing<T>(sandbox: &Sandbox, what: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let Access { policy: before, throwaway, .. } = sandbox.current()?.access()?.clone();
    let mut added = allow(sandbox, what)?;
    if throwaway.is_some() {
        sandbox.change_access(|_, access| {
            access.throwaway.iter_mut().for_each(|own| own.policy.extend(added.iter().cloned()));
            Ok(())
        })?;
        control::enforce(sandbox)?;
    }
    added.retain(|rule| !before.rules().contains(rule));
    let outcome = work();
    sandbox.change_access(|rows, access| {
        access.throwaway = throwaway;
        access.policy.withdraw(&added, &before);
        let withdrawn = added.iter().map(|rule| Rule { allowed: false, ..rule.clone() });
        withdrawn.into_iter().try_for_each(|rule| rows.log_rule(&rule, &sandbox.engine.host.actor))
    })?;
    control::enforce(sandbox).and(outcome)
}

fn set_rules(sandbox: &Sandbox, what: &str, allowed: bool) -> Result<Vec<Rule>> {
    let policy = &sandbox.access()?.policy;
    let rules = what.parse::<Wanted>()?.rules(&sandbox.engine, runner_of(sandbox)?, policy, allowed)?;
    sandbox.change_access(|rows, access| {
        access.policy.extend(rules.iter().cloned());
        rules.iter().try_for_each(|rule| rows.log_rule(rule, &sandbox.engine.host.actor))
    })?;
    control::enforce(sandbox).map(|()| rules)
}
