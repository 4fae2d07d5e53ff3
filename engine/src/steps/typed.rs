//! Ends the steps that were typed in a shell of the host.

use std::time::Duration;

use belay_base::error::Result;
use belay_base::ids::{SandboxId, StepId};
use belay_base::sys::processes::Process;
use belay_catalog::steps::awaited_by;
use belay_history::sandbox::Engine;

use super::open::OpenStep;

const LOOK_EVERY: Duration = Duration::from_millis(100);

/// Ends the open steps of the process `shell`, each with a checkpoint.
pub fn end_typed(engine: &Engine, shell: u32, exit_code: Option<i32>) -> Result<()> {
    let open = engine.store.read(|db| awaited_by(db, shell))?;
    open.into_iter().try_for_each(|step| end(engine, step, exit_code))
}

/// Ends `step` as soon as `shell` is gone without reporting its end, as after `exec` or a kill. Otherwise later edits would
/// count as the step's.
pub(crate) fn outlast(engine: &Engine, shell: Process, step: (SandboxId, StepId)) -> Result<()> {
    loop {
        let is_gone = !shell.is_alive();
        if !engine.store.read(|db| awaited_by(db, shell.pid()))?.contains(&step) {
            return Ok(());
        }
        if is_gone {
            return end(engine, step, None);
        }
        std::thread::sleep(LOOK_EVERY);
    }
}

fn end(engine: &Engine, (sandbox, id): (SandboxId, StepId), exit_code: Option<i32>) -> Result<()> {
    let sandbox = engine.sandbox_by_id(sandbox)?;
    let command = sandbox.read(|rows| rows.step(id))?;
    let span = tracing::info_span!("shell ended", belay.sandbox = %sandbox.name);
    command.trace().into_iter().for_each(|parent| parent.adopt(&span));
    OpenStep::resume(&sandbox, &command, span)?.end(exit_code, true).map(drop)
}
