//! The locks and the journal that keep a rewind of host directories from staying half done, even after a kill.

use belay_base::error::{ErrorKind, Result};
use belay_catalog::checkpoints::Cause;
use belay_catalog::evidence::Outside;
use belay_catalog::moves::{HeadMove, Journal, Outcome, Partial};
use belay_history::draft::Draft;
use belay_history::restore::put_back::put_back;
use belay_history::sandbox::{Locked, Sandbox, SandboxState};
use belay_history::spans::traced;
use belay_history::thinning::prune::remove_unreached;

use crate::history::History;
use crate::planner::Rules;
use crate::target::save_target;

/// Completes a rewind whose process was killed, and tells the user.
pub fn complete_rewind(sandbox: &Sandbox) -> Result<()> {
    if sandbox.journal()?.is_none() {
        return Ok(());
    }
    let locked = lock_for_rewind(sandbox)?;
    // This process holds the locks, so a journal that is still there was left by a process that has died.
    let Some(Journal { mut wanted, .. }) = sandbox.journal()? else { return Ok(()) };
    // The discarded paths may have been written again since. Discarding them again would lose that work unasked.
    wanted.options.discard.clear();
    let (name, target) = (&sandbox.name, sandbox.name.checkpoint(wanted.target));
    let span = tracing::info_span!("recover", belay.sandbox = %name, belay.checkpoint = %target);
    let outcome =
        traced(sandbox.engine.continuing(span), || carry_out(&locked, &wanted)).map_err(|error| {
            let again = format!("ask for it again with `belay rewind {name} --to {}`", wanted.target);
            let advice = error.hint().map(|hint| format!("; {hint}")).unwrap_or_default();
            error
                .within(format_args!("a rewind to {target} was interrupted, and cannot be completed"))
                .with_flag_hint(format!("{again}{advice}"), again)
        })?;
    let reporter = &sandbox.engine.reporter;
    reporter.notice(&format!(
        "a rewind of {name} to {target} was interrupted, and is now complete; the state before it is {}",
        name.checkpoint(outcome.saved)
    ));
    outcome.warnings.iter().for_each(|warning| reporter.notice(warning));
    Ok(())
}

/// Takes the sandbox's lock, after completing any interrupted rewind.
pub fn lock_settled(sandbox: &Sandbox) -> Result<Locked> {
    loop {
        complete_rewind(sandbox)?;
        let lock = sandbox.lock()?;
        if sandbox.journal()?.is_none() {
            return Ok(lock);
        }
    }
}

/// Locks the sandbox and every sandbox that shares host paths with it. Also waits for a supervisor that is still
/// working for a command that was killed.
pub(crate) fn lock_for_rewind(sandbox: &Sandbox) -> Result<Locked> {
    let locked = sandbox.lock_with(sandbox.overlapping()?)?;
    if sandbox.journal()?.is_some() {
        locked.with_supervisor(|supervisor| supervisor.settle())?;
    }
    sandbox
        .journal()?
        .iter()
        .for_each(|journal| belay_directory::git_locks::remove_stale(&journal.git_locks));
    Ok(locked)
}

/// Carries out a move and records it.
pub fn carry_out(sandbox: &Locked, wanted: &HeadMove) -> Result<Outcome> {
    match &wanted.partial {
        Some(partial) => complete_files(sandbox, wanted, partial),
        None => sandbox.backend().rewind(wanted),
    }
}

/// Completes a change to selected files after its process was killed. Edits made since then are kept.
fn complete_files(sandbox: &Locked, wanted: &HeadMove, partial: &Partial) -> Result<Outcome> {
    let _lease = sandbox.engine.store.lease(&*sandbox.engine.reporter)?;
    again_if_overtaken(|| {
        let guard = sandbox.backend().capture_as_it_is(&Draft::new(Cause::Rewind, &wanted.actor), &[])?;
        let timeline = sandbox.timeline()?;
        let history = History::new(sandbox, &timeline, true)?;
        let rules = Rules { is_recovery: true, reason: "belay: undo".to_owned(), ..Rules::default() };
        let forwards = partial
            .outside
            .as_ref()
            .and_then(|own| Some(Outside { before: own.after?, after: Some(own.before), ..own.clone() }));
        let plan = history.plan_between(rules, [partial.planned, partial.base], forwards.as_ref())?;
        let (target, _) = save_target(sandbox, &plan, guard, wanted.kind.cause(), &wanted.actor)?;
        let mut outcome = put_back(sandbox, wanted, guard, history.transitions(&plan)?, || Ok(()))
            .or_else(|error| remove_unreached(sandbox, target).and(Err(error)))?;
        outcome.warnings.extend(plan.conflicts().iter().map(|conflict| format!("not put back: {conflict}")));
        let done = HeadMove { target, ..wanted.clone() };
        sandbox.engine.store.write(|db| sandbox.rows(db).record_move(&done, outcome.saved)).map(|()| outcome)
    })
}

/// How many times to try a change when another program writes to a file just as belay is replacing it.
const ATTEMPTS: usize = 5;

pub(crate) fn again_if_overtaken<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 1..ATTEMPTS {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::Overtaken => {}
            outcome => return outcome,
        }
    }
    attempt()
}

/// Completes a rewind that was killed, or resumes a sandbox that crashed, and tells the user.
pub fn recover(sandbox: &Sandbox) -> Result<()> {
    complete_rewind(sandbox)?;
    if sandbox.capabilities().has_supervisor && sandbox.backend.status(sandbox)? == SandboxState::Crashed {
        lock_settled(sandbox)?.with_supervisor(|supervisor| supervisor.start())?;
    }
    Ok(())
}
