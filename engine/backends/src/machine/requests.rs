//! The requests that only a machine's supervisor serves.

use std::sync::Arc;

use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_catalog::moves::{HeadMove, Outcome};
use belay_history::draft::Draft;
use belay_history::host_edits::{Written, host_edits};
use belay_history::sandbox::{Sandbox, SandboxState};
use belay_store::Blocks;
use belay_tree::view::FolderView;
use belay_wire::Process;

use super::state::MachineState;
use crate::stream::lost_contact;
use crate::supervised::control::{ask, launch, report_crash, saved, settled_state};
use crate::supervised::protocol::{Reply, Request};

/// Takes a checkpoint of a running machine. The caller must hold the sandbox's lock.
pub(crate) fn checkpoint_running(sandbox: &Sandbox, draft: &Draft) -> Result<CheckpointNumber> {
    Ok(saved(ask(sandbox, Request::Checkpoint(draft.clone()))?)?.saved)
}

/// Rewinds the machine, and starts it if it is not running. The caller must hold the locks.
pub(crate) fn rewind(sandbox: &Sandbox, wanted: &HeadMove) -> Result<Outcome> {
    match settled_state(sandbox)? {
        SandboxState::Running => saved(ask(sandbox, Request::Rewind(wanted.clone().into()))?),
        // A machine that is not running can have changed only in its mounts. Start it straight from the target, because
        // head may be the very checkpoint that cannot be resumed.
        state => {
            if state == SandboxState::Crashed {
                report_crash(sandbox, "its newest state is")?;
            }
            saved(launch(sandbox, Some(wanted.clone()), wanted.options.boot)?)
        }
    }
}

/// Returns the current disk and processes. If the machine is not running, returns head's and does not start it.
pub(crate) fn look(sandbox: &Sandbox) -> Result<(Blocks, Option<Vec<Process>>)> {
    if settled_state(sandbox)? != SandboxState::Running {
        let head = MachineState::at(sandbox, sandbox.head_number()?)?;
        return Ok((head.disk, head.processes(&sandbox.engine.store)?));
    }
    match ask(sandbox, Request::Look)? {
        Reply::Live(disk, processes) => Ok((disk, processes)),
        _ => Err(lost_contact()),
    }
}

/// The paths in the mounts that only the host has changed since head. `lives` has each mount's live state.
pub(crate) fn unsaved_host_edits(sandbox: &Sandbox, lives: &[Arc<FolderView>]) -> Result<Vec<TreePath>> {
    let written = match settled_state(sandbox)? {
        SandboxState::Running => match ask(sandbox, Request::Written)? {
            Reply::Written(written) => written,
            _ => return Err(lost_contact()),
        },
        SandboxState::Stopped => Written::default(),
        _ => return Ok(Vec::new()),
    };
    let (head, mut paths) = (sandbox.state(sandbox.head_number()?)?, Vec::new());
    for (mount, live) in sandbox.folders().iter().zip(lives) {
        paths.extend(host_edits(&mount.place, [&mount.view(&sandbox.engine.store, &head)?, live], &written)?);
    }
    Ok(paths)
}
