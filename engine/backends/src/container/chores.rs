//! Asks a running container's guest agent to do a chore.

use std::io;

use belay_base::error::Result;
use belay_base::masking::mask;
use belay_history::sandbox::Sandbox;
use belay_wire::container::{Chore, Resident};
use belay_wire::{Task, frame};

use super::init;
use super::spec::ContainerSpec;
use crate::supervised::control;

/// Returns what the chore prints. A container that is not running does nothing.
pub(super) fn ask(sandbox: &Sandbox, spec: &ContainerSpec, chore: Chore) -> Result<Vec<u8>> {
    let mut printed = Vec::new();
    if init::find(spec).is_some() {
        let done = control::open_running(sandbox, Task::Chore(chore), false)
            .and_then(|stream| stream.finish(&mut printed, &mut io::sink(), &|_| ()));
        if let Some(error) = done
            .err()
            .filter(|_| control::settled_state(sandbox) == Ok(belay_history::sandbox::SandboxState::Running))
        {
            return Err(error);
        }
    }
    Ok(printed)
}

/// The running processes, with the credentials in their command lines masked.
pub(super) fn residents(sandbox: &Sandbox, spec: &ContainerSpec) -> Result<Vec<Resident>> {
    let printed = ask(sandbox, spec, Chore::List)?;
    let mut frames = frame::Reader::new(&printed[..]);
    let mut all = Vec::<Resident>::from_iter(std::iter::from_fn(|| frames.read().ok()?));
    all.iter_mut().for_each(|own| own.process.command = mask(&own.process.command));
    Ok(all)
}
