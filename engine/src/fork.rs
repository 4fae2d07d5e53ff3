//! Creates a new sandbox from a checkpoint of another sandbox.

use std::path::Path;

use belay_backends::create::start_new;
use belay_backends::kinds::Spec;
use belay_base::error::{Error, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::names::SandboxName;
use belay_catalog::sandboxes;
use belay_history::access::ThrowawaySettings;
use belay_history::capture::register;
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_undo::request::{Fork, Goal};

use crate::checkpoint::save_changes;
use crate::fork_folders::Copies;

/// Creates the sandbox `name` from another's state at `from`. The fork of a machine is left running, with the
/// original's processes and with copies of its mounts.
///
/// The files go to `directory`, which must be new or empty. By default a folder's fork is placed beside the folder,
/// and a machine's mounts are copied into the store and removed with the fork.
pub fn fork(
    sandbox: &Sandbox,
    name: &SandboxName,
    from: Moment,
    directory: Option<&Path>,
) -> Result<Sandbox> {
    fork_as(sandbox, name, from, directory, None)
}

pub(crate) fn fork_as(
    sandbox: &Sandbox,
    name: &SandboxName,
    from: Moment,
    directory: Option<&Path>,
    throwaway: Option<ThrowawaySettings>,
) -> Result<Sandbox> {
    let (engine, mut spec) = (&sandbox.engine, Spec::of(sandbox)?);
    engine.store.read(|db| sandboxes::check_name_is_free(db, name))?;
    // A mirror has no directory that its fork could lie beside.
    let place = |root: &Path| {
        if sandbox.mirror.is_some() { name.as_str().into() } else { root.with_file_name(name.as_str()) }
    };
    let beside = sandbox.host_root().map(place);
    let mut copies =
        Copies::plan(engine, &spec, directory.map(Path::to_owned).or(beside), sandbox.host_paths())?;
    let number = match from {
        Moment::Checkpoint(number) => number,
        Moment::Now => save_changes(sandbox)?.id.number(),
    };
    // The lease keeps the checkpoint's data in the store, even if the original sandbox is removed meanwhile.
    let _lease = engine.store.lease(&*engine.reporter)?;
    let state = sandbox.state(number)?;
    spec.detach_fork(throwaway);
    copies.make(name, &mut spec, &state)?;
    let fork = register(
        engine,
        name,
        spec.backend(),
        &state,
        Some(format!("fork of {}", sandbox.name.checkpoint(number))),
    )?;
    fork.write(|rows| rows.set_origin(sandbox.id))?;
    start_new(&fork).map_err(|error| error.within(format_args!("{name} did not start")))?;
    copies.keep();
    Ok(fork)
}

/// Like [`fork`], for a machine or a container. The agents that were at work in it are held still in the fork.
pub fn fork_without_agents(sandbox: &Sandbox, name: &SandboxName, from: CheckpointNumber) -> Result<Sandbox> {
    let starting = ThrowawaySettings::new(sandbox.current()?.access()?.policy.clone()).freezing_agents();
    let fork = fork_as(sandbox, name, Moment::Checkpoint(from), None, Some(starting))?;
    fork.change_access(|_, access| {
        access.throwaway = None;
        Ok(())
    })?;
    fork.current()
}

/// Saves `fork`, and returns its origin with the goal that merges the fork's changes into that.
pub fn way_home(fork: &Sandbox) -> Result<(Sandbox, Goal)> {
    let name = &fork.name;
    let origin = fork.origin()?.ok_or_else(|| {
        let hint = match fork.backend.container() {
            Some(_) => format!("`belay apply {name} --home` copies its home to the real one"),
            None => format!("`belay diff {name} 0 now --patch` prints its changes"),
        };
        Error::usage(format!("{name} is not a fork, or its origin has been removed")).with_hint(hint)
    })?;
    origin.check_owned()?;
    let (at, identity) = (save_changes(fork)?.id.number(), fork.read(|rows| rows.identity())?);
    Ok((origin, Goal::Merge(Box::new(Fork { id: fork.id, identity, name: name.clone(), at }))))
}
