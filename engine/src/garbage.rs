//! Garbage collection: finds the data that sandboxes and images use, and deletes the rest from the store.

use std::collections::HashSet;
use std::path::PathBuf;

use belay_base::error::{ErrorKind, Result};
use belay_store::{Blocks, Json, Live, Rewrite};

use crate::engine::Engine;
use crate::folder::Outside;
use crate::machine;
use crate::sandbox::{Sandbox, SandboxId, Spec};

impl Engine {
    pub(crate) fn collect_garbage(&self, rewrite: Rewrite) -> Result<()> {
        self.collect_undamaged(rewrite).map(drop)
    }

    /// Collects garbage, and returns the paths of the damaged packs, which are left untouched.
    pub(crate) fn collect_undamaged(&self, rewrite: Rewrite) -> Result<Vec<PathBuf>> {
        self.clear_abandoned_claims()?;
        self.remove_orphans()?;
        self.store.collect(&*self.reporter, rewrite, |live| self.mark_all_but(None, &HashSet::new(), live))
    }

    /// How many bytes the store would take without the checkpoints in `gone`, each given by sandbox and number.
    pub(crate) fn bytes_without(&self, gone: &HashSet<(SandboxId, u64)>) -> Result<u64> {
        let (_lease, mut live) = (self.store.lease(&*self.reporter)?, Live::default());
        self.mark_all_but(None, gone, &mut live)?;
        self.store.bytes_of(&live)
    }

    /// Deletes the directories left by sandbox removals that were killed. A new sandbox's directory is safe from this,
    /// because its catalog row is created first.
    fn remove_orphans(&self) -> Result<()> {
        let directories = std::fs::read_dir(self.store.directory().join("sandboxes")).into_iter().flatten();
        for entry in directories.flatten() {
            if let Some(id) = entry.file_name().to_str().and_then(|name| name.parse().ok())
                && self.sandbox_by_id(id).is_err_and(|error| error.kind() == ErrorKind::UnknownSandbox)
            {
                // An error is ignored, since another process may be deleting the same directory.
                let _ = std::fs::remove_dir_all(entry.path());
            }
        }
        Ok(())
    }

    fn mark_all_but(
        &self,
        omitted: Option<&Sandbox>,
        gone: &HashSet<(SandboxId, u64)>,
        live: &mut Live,
    ) -> Result<()> {
        for sandbox in self.sandboxes()?.iter().filter(|one| omitted.is_none_or(|omitted| !omitted.is(one))) {
            match sandbox.mark(gone, live) {
                Err(error) if error.kind() == ErrorKind::UnknownSandbox => {}
                marked => marked?,
            }
        }
        machine::mark_images(&self.store, live)
    }
}

impl Sandbox {
    /// The space that removing this sandbox would free. Computing it reads the trees of every sandbox.
    pub fn own_bytes(&self) -> Result<u64> {
        let (store, mut live) = (&*self.engine.store, Live::default());
        let _lease = store.lease(&*self.engine.reporter)?;
        self.engine.mark_all_but(Some(self), &HashSet::new(), &mut live)?;
        let others = store.bytes_of(&live)?;
        self.mark(&HashSet::new(), &mut live)?;
        Ok(store.bytes_of(&live)?.saturating_sub(others))
    }

    fn mark(&self, gone: &HashSet<(SandboxId, u64)>, live: &mut Live) -> Result<()> {
        let store = &*self.engine.store;
        for (_, state) in self.states()?.into_iter().filter(|(number, _)| !gone.contains(&(self.id, *number)))
        {
            self.engine.reporter.step("finding what is in use", 0, None)?;
            state.mark(store, live)?;
        }
        let sql = "SELECT outside FROM commands WHERE sandbox = ?1 AND outside IS NOT NULL
                   UNION ALL SELECT outside FROM moves WHERE sandbox = ?1 AND outside IS NOT NULL";
        let mut outside: Vec<Outside> = store.read(|db| {
            let mut query = db.prepare_cached(sql)?;
            Ok(query
                .query_map([self.id], |row| row.get(0).map(|Json(own)| own))?
                .collect::<Result<_, _>>()?)
        })?;
        outside.extend(self.journal()?.and_then(|journal| journal.wanted.partial?.outside));
        outside.iter().try_for_each(|own| own.mark(store, live))?;
        crate::folder::watch_bases(self)?.iter().flatten().try_for_each(|base| base.mark(store, live))?;
        if let Some(Json(disk)) = self.column::<Option<Json<Blocks>>>("live_disk")? {
            disk.mark(store, live)?;
        }
        if let Spec::Machine(spec) = &*self.spec { spec.mark(store, live) } else { Ok(()) }
    }
}
