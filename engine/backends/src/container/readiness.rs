//! Whether this host can run containers, and what to do if it cannot.

use belay_base::error::{Context, Result};
use belay_base::sys::abilities::Ability;
use belay_history::sandbox::Engine;

use super::create::{ContainerOptions, new_spec};

/// Starts an empty container and ends it again. Returns why it has no network, if it has none.
pub fn probe(engine: &Engine) -> Result<Option<String>> {
    Ability::Containers.check()?;
    let scratch = [tempfile::tempdir(), tempfile::tempdir_in(engine.store.directory())];
    let [project, storage] = scratch.map(|made| made.doing("try a container"));
    let (project, storage) = (project?, storage?);
    let spec = new_spec(engine, storage.path(), &ContainerOptions::new(project.path()))?;
    super::init::try_starting(&spec)
}
