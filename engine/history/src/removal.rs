//! Removes a sandbox.

use belay_base::error::Result;
use belay_store::{Rewrite, at};

use crate::garbage::collect_garbage;
use crate::sandbox::{Locked, Sandbox};
use crate::unfinished_folder::clear_abandoned_claims;

/// Deletes the sandbox and its history, and frees data that no other sandbox uses. A host folder is not touched.
pub fn remove_sandbox(sandbox: &Sandbox) -> Result<()> {
    // Do this first: once the sandbox is gone, its folder could be mistaken for the remains of an unfinished fork.
    clear_abandoned_claims(&sandbox.engine)?;
    unregister(sandbox.lock_even_mirror()?)?;
    if let Err(error) = collect_garbage(&sandbox.engine, Rewrite::WhereWorthwhile) {
        sandbox
            .engine
            .reporter
            .notice(&format!("{} is removed, but its space was not freed: {error}", sandbox.name));
    }
    Ok(())
}

/// Ends the sandbox's processes, and deletes its rows, its spans and its directories in the store.
pub fn unregister(sandbox: Locked) -> Result<()> {
    sandbox.with_supervisor(|supervisor| supervisor.kill())?;
    sandbox.engine.store.write(|db| sandbox.rows(db).delete_sandbox())?;
    sandbox.engine.with_spans(|spans| spans.forget(sandbox.name.as_str()))?;
    sandbox
        .private_copies()
        .iter()
        .try_for_each(|copies| belay_tree::handles::remove_tree(copies).map_err(at(copies)))?;
    match std::fs::remove_dir_all(sandbox.directory()) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(at(&sandbox.directory())(error)),
        _ => Ok(()),
    }
}
