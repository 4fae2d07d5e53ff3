//! The locks and the journal that keep a rewind of host directories from staying half done, even after a kill.

use std::path::PathBuf;

use belay_base::error::Result;
use belay_store::Json;
use belay_store::lock::Lock;
use bstr::BString;
use serde::{Deserialize, Serialize};

use super::HeadMove;
use crate::engine::traced;
use crate::sandbox::Sandbox;

/// The record of a rewind in progress. It is in the catalog from before the first write until after the last.
#[derive(Serialize, Deserialize)]
pub(crate) struct Journal {
    pub(crate) wanted: HeadMove,
    pub(crate) guard: u64,
    /// The host paths of the lock files that the rewind creates in git repositories.
    pub(crate) git_locks: Vec<BString>,
}

impl Sandbox {
    pub(crate) fn journal(&self) -> Result<Option<Journal>> {
        Ok(self.column::<Option<Json<Journal>>>("pending_move")?.map(|Json(journal)| journal))
    }

    pub(crate) fn set_journal(&self, journal: Option<Journal>) -> Result<()> {
        let sql = "UPDATE sandboxes SET pending_move = ? WHERE id = ?";
        self.engine.store.write(|db| Ok(db.execute(sql, (journal.map(Json), self.id)).map(drop)?))
    }

    /// Completes a rewind whose process was killed, and tells the user.
    pub fn complete_rewind(&self) -> Result<()> {
        if self.journal()?.is_none() {
            return Ok(());
        }
        let _locks = self.lock_for_rewind()?;
        // This process holds the locks, so a journal that is still there was left by a process that has died.
        let Some(Journal { mut wanted, .. }) = self.journal()? else { return Ok(()) };
        // The discarded paths may have been written again since. Discarding them again would lose that work unasked.
        wanted.options.discard.clear();
        let (name, target) = (&self.name, self.name.checkpoint(wanted.target));
        let span = tracing::info_span!("recover", belay.sandbox = %name, belay.checkpoint = %target);
        let outcome = traced(self.engine.continuing(span), || self.carry_out(&wanted)).map_err(|error| {
            let advice = error.hint().map(|hint| format!("; {hint}")).unwrap_or_default();
            let hint = format!("ask for it again with `belay rewind {name} --to {}`{advice}", wanted.target);
            error
                .within(format_args!("a rewind to {target} was interrupted, and cannot be completed"))
                .with_hint(hint)
        })?;
        let reporter = &self.engine.reporter;
        reporter.notice(&format!(
            "a rewind of {name} to {target} was interrupted, and is now complete; the state before it is {}",
            name.checkpoint(outcome.saved)
        ));
        outcome.warnings.iter().for_each(|warning| reporter.notice(warning));
        Ok(())
    }

    /// Takes the sandbox's lock, after completing any interrupted rewind.
    pub(crate) fn lock_settled(&self) -> Result<Lock> {
        loop {
            self.complete_rewind()?;
            let lock = self.lock()?;
            if self.journal()?.is_none() {
                return Ok(lock);
            }
        }
    }

    /// Locks this sandbox and every sandbox that shares host paths with it. Also waits for a supervisor that is still
    /// working for a command that was killed.
    pub(crate) fn lock_for_rewind(&self) -> Result<Vec<Lock>> {
        let mut all = self.overlapping()?;
        all.push(self.clone());
        // Every process locks in the same order, so that two rewinds cannot deadlock.
        all.sort_by_key(|sandbox| sandbox.id);
        let locks = all.iter().map(Self::lock).collect::<Result<_>>()?;
        if self.folder().is_none() && self.journal()?.is_some() {
            crate::machine::settled_state(self)?;
        }
        self.journal()?
            .iter()
            .for_each(|journal| belay_directory::git_locks::remove_stale(&journal.git_locks));
        Ok(locks)
    }

    /// The other sandboxes that share host paths with this one.
    pub(super) fn overlapping(&self) -> Result<Vec<Self>> {
        let own = self.host_paths();
        let shares = |path: &PathBuf| own.iter().any(|root| path.starts_with(root) || root.starts_with(path));
        let mut others = self.engine.sandboxes()?;
        others.retain(|other| !other.is(self) && other.host_paths().iter().any(shares));
        Ok(others)
    }
}
