//! Creates a new sandbox from a checkpoint of another sandbox.

use std::path::Path;

use belay_base::error::Result;
use belay_base::names::SandboxName;

use crate::fork_folders::Copies;
use crate::machine;
use crate::sandbox::{Sandbox, Spec, check_name_is_free};
use crate::timeline::Moment;

impl Sandbox {
    /// Creates the sandbox `name` from this sandbox's state at `from`. The fork of a machine is left running, with the
    /// original's processes and with copies of its mounts.
    ///
    /// The files go to `directory`, which must be new or empty. By default a folder's fork is placed beside the folder,
    /// and a machine's mounts are copied into the store and removed with the fork.
    pub fn fork(&self, name: &SandboxName, from: Moment, directory: Option<&Path>) -> Result<Self> {
        self.fork_lent(name, from, directory, None)
    }

    pub(crate) fn fork_lent(
        &self,
        name: &SandboxName,
        from: Moment,
        directory: Option<&Path>,
        loan: Option<machine::ThrowawaySettings>,
    ) -> Result<Self> {
        let (engine, mut spec) = (&self.engine, Spec::clone(&self.current()?.spec));
        engine.store.read(|db| check_name_is_free(db, name))?;
        let beside = self.folder().map(|root| root.with_file_name(name.as_str()));
        let mut copies =
            Copies::plan(engine, &spec, directory.map(Path::to_owned).or(beside), self.host_paths())?;
        let number = match from {
            Moment::Checkpoint(number) => number,
            Moment::Now => self.save_changes()?.id.number(),
        };
        // The lease keeps the checkpoint's data in the store, even if the original sandbox is removed meanwhile.
        let _lease = engine.store.lease(&*engine.reporter)?;
        let state = self.state(number)?;
        if let Spec::Machine(machine) = &mut spec {
            machine.published.clear();
            machine.loan = loan;
        }
        copies.make(name, &mut spec, &state)?;
        let fork = engine.register(
            name,
            &spec,
            &state,
            Some(format!("fork of {}", self.name.checkpoint(number))),
        )?;
        if fork.folder().is_none() {
            machine::start_new(&fork).map_err(|error| error.within(format_args!("{name} did not start")))?;
        }
        copies.keep();
        Ok(fork)
    }
}
