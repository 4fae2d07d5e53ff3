//! Garbage collection: finds the data that sandboxes and images use, and deletes the rest from the store.

use std::collections::HashSet;
use std::path::PathBuf;

use belay_base::error::{ErrorKind, Result};
use belay_base::ids::{CheckpointNumber, SandboxId};
use belay_store::{Live, Rewrite};

use crate::sandbox::{Engine, Sandbox};
use crate::unfinished_folder::clear_abandoned_claims;

pub fn collect_garbage(engine: &Engine, rewrite: Rewrite) -> Result<()> {
    collect_undamaged(engine, rewrite).map(drop)
}

/// Collects garbage, and returns the paths of the damaged packs, which are left untouched.
pub fn collect_undamaged(engine: &Engine, rewrite: Rewrite) -> Result<Vec<PathBuf>> {
    clear_abandoned_claims(engine)?;
    remove_orphans(engine)?;
    engine.store.collect(&*engine.reporter, rewrite, |live| mark_all_but(engine, None, &HashSet::new(), live))
}

/// How many bytes the store would take without the checkpoints in `gone`, each given by sandbox and number.
pub(crate) fn bytes_without(engine: &Engine, gone: &HashSet<(SandboxId, CheckpointNumber)>) -> Result<u64> {
    let (_lease, mut live) = (engine.store.lease(&*engine.reporter)?, Live::default());
    mark_all_but(engine, None, gone, &mut live)?;
    engine.store.bytes_of(&live)
}

/// Deletes the directories left by sandbox removals that were killed. A new sandbox's directory is safe from this,
/// because its catalog row is created first.
fn remove_orphans(engine: &Engine) -> Result<()> {
    let directories = std::fs::read_dir(engine.store.directory().join("sandboxes")).into_iter().flatten();
    for entry in directories.flatten() {
        if let Some(id) = entry.file_name().to_str().and_then(|name| name.parse().ok())
            && engine.sandbox_by_id(id).is_err_and(|error| error.kind() == ErrorKind::UnknownSandbox)
        {
            // An error is ignored, since another process may be deleting the same directory.
            let _ = std::fs::remove_dir_all(entry.path());
        }
    }
    Ok(())
}

fn mark_all_but(
    engine: &Engine,
    omitted: Option<&Sandbox>,
    gone: &HashSet<(SandboxId, CheckpointNumber)>,
    live: &mut Live,
) -> Result<()> {
    for sandbox in engine.sandboxes()?.iter().filter(|one| omitted.is_none_or(|omitted| !omitted.is(one))) {
        match mark_sandbox(sandbox, gone, live) {
            Err(error) if error.kind() == ErrorKind::UnknownSandbox => {}
            marked => marked?,
        }
    }
    (engine.wiring.mark_images)(&engine.store, live)
}

/// The space that removing the sandbox would free. Computing it reads the trees of every sandbox.
pub fn own_bytes(sandbox: &Sandbox) -> Result<u64> {
    let (store, mut live) = (&*sandbox.engine.store, Live::default());
    let _lease = store.lease(&*sandbox.engine.reporter)?;
    mark_all_but(&sandbox.engine, Some(sandbox), &HashSet::new(), &mut live)?;
    let others = store.bytes_of(&live)?;
    mark_sandbox(sandbox, &HashSet::new(), &mut live)?;
    Ok(store.bytes_of(&live)?.saturating_sub(others))
}

fn mark_sandbox(
    sandbox: &Sandbox,
    gone: &HashSet<(SandboxId, CheckpointNumber)>,
    live: &mut Live,
) -> Result<()> {
    let store = &*sandbox.engine.store;
    for (_, state) in
        sandbox.states()?.into_iter().filter(|(number, _)| !gone.contains(&(sandbox.id, *number)))
    {
        sandbox.engine.reporter.step("finding what is in use", 0, None)?;
        state.mark(store, live)?;
    }
    let mut outside = sandbox.read(|rows| rows.saved_outside())?;
    outside.extend(sandbox.journal()?.and_then(|journal| journal.wanted.partial?.outside));
    outside.iter().try_for_each(|own| own.mark(store, live))?;
    sandbox.read(|rows| rows.watch_bases())?.iter().flatten().try_for_each(|base| base.mark(store, live))?;
    if let Some(disk) = sandbox.read(|rows| rows.live_disk())? {
        disk.mark(store, live)?;
    }
    sandbox.backend.mark(store, live)
}
