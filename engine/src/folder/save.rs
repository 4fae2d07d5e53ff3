//! Checkpoints that read nothing but host directories: a folder's, and those of a machine that is not running.

use std::path::Path;
use std::time::Instant;

use belay_base::error::Result;
use belay_base::names::SandboxName;
use belay_base::path::TreePath;
use belay_store::{Hash, Writer, private_directory};
use belay_tree::snapshot::Snapshot;

use super::{FolderOptions, FolderSpec, Scans, Written, name_largest};
use crate::engine::{Engine, traced};
use crate::sandbox::{Sandbox, Spec, check_name_is_free, insert_sandbox};
use crate::timeline::{Cause, Draft, NewCheckpoint, State, insert_checkpoint};

impl Engine {
    /// Starts to track `path`, and saves it as checkpoint 0.
    pub fn create_folder(&self, name: &SandboxName, path: &Path, options: &FolderOptions) -> Result<Sandbox> {
        self.store.read(|db| check_name_is_free(db, name))?;
        let spec = FolderSpec::new(self, path, options)?;
        let spec = Spec::Folder(FolderSpec { repository: spec.new_repository(), ..spec });
        self.register(name, &spec, &State::Folder(Hash::ZERO), None)
    }

    /// Adds a sandbox whose checkpoint 0 is `state` with the current contents of its host directories.
    pub(crate) fn register(
        &self,
        name: &SandboxName,
        spec: &Spec,
        state: &State,
        label: Option<String>,
    ) -> Result<Sandbox> {
        let started = Instant::now();
        let draft = Draft { label, ..Draft::new(Cause::Create, &self.host.actor) };
        traced(self.continuing(draft.span(name)), || {
            let writer = Writer::new(&self.store, &*self.reporter)?;
            let scans = Scans::first(self, name, spec, &writer)?;
            let capture =
                NewCheckpoint::new(state.with_snapshots(&scans.snapshots()), started, scans.warnings());
            let id = traced(tracing::info_span!("sync"), || {
                writer.commit(|db, bytes| {
                    let id = insert_sandbox(db, name, spec)?;
                    if let Spec::Machine(machine) = spec {
                        machine.policy.rules().iter().try_for_each(|rule| rule.log(db, id, &draft.actor))?;
                    }
                    insert_checkpoint(db, id, &draft, &capture, bytes).map(|_| id)
                })
            })?;
            let sandbox = self.sandbox_by_id(id)?;
            private_directory(&sandbox.directory())?;
            scans.remember(&sandbox, 0);
            Ok(sandbox)
        })
    }
}

pub(crate) fn checkpoint(sandbox: &Sandbox, draft: &Draft) -> Result<u64> {
    let _lock = sandbox.lock_settled()?;
    // If a command deleted the root, the deletion is a change to save.
    // For a manual checkpoint, a missing root is more likely a mistake.
    if draft.cause == Cause::Manual {
        sandbox.folder_spec()?.require_root(&sandbox.name)?;
    }
    save(sandbox, draft, &[])
}

/// Saves a checkpoint with the current contents of the host directories, and the rest of head's state.
/// The caller holds the sandbox's lock.
pub(crate) fn save(sandbox: &Sandbox, draft: &Draft, discard: &[TreePath]) -> Result<u64> {
    let (started, engine) = (Instant::now(), &sandbox.engine);
    if sandbox.spec.folders().is_empty() {
        return sandbox.head_number();
    }
    let attempt = || {
        let writer = match draft.cause {
            Cause::Rewind => Writer::for_guard(&engine.store, &*engine.reporter),
            _ => Writer::new(&engine.store, &*engine.reporter),
        }?;
        sandbox.follow_repository()?;
        let head = sandbox.head_number()?;
        let state = sandbox.state(head)?;
        let scans = Scans::take(sandbox, draft, discard, &writer)?;
        let is_reusable = writer.is_store_whole() && can_reuse(engine, &state, &scans, draft.cause);
        let new_checkpoint = |writer: Writer| {
            let capture =
                NewCheckpoint::new(state.with_snapshots(&scans.snapshots()), started, scans.warnings());
            let record = |db: &_, bytes| {
                scans.record_bases(db, sandbox.id)?;
                insert_checkpoint(db, sandbox.id, draft, &capture, bytes)
            };
            traced(tracing::info_span!("sync"), || writer.commit(record))
        };
        let number = if is_reusable {
            tracing::Span::current()
                .record(belay_tracing::CHECKPOINT, sandbox.name.checkpoint(head).to_string());
            if scans.has_new_bases(sandbox)? {
                // If this fails, the next scan only has to look at the same paths again.
                let _ = writer.commit(|db, _| scans.record_bases(db, sandbox.id));
            }
            head
        } else if draft.cause == Cause::Watch
            && writer.is_store_whole()
            && scans.0.iter().all(|(_, scan)| scan.is_idle())
        {
            // Creating or deleting an excluded file does not deserve a checkpoint. Commit first, because the comparison
            // reads the directory listings from the store.
            let _lease = engine.store.lease(&*engine.reporter)?;
            writer.commit(|db, _| scans.record_bases(db, sandbox.id))?;
            let [old, new] =
                [&state, &state.with_snapshots(&scans.snapshots())].map(|state| sandbox.view_of(head, state));
            match sandbox.changed_files(&old?, &new?)?.is_empty() {
                true => head,
                false => new_checkpoint(Writer::new(&engine.store, &*engine.reporter)?)?,
            }
        } else {
            new_checkpoint(writer)?
        };
        scans.remember(sandbox, number);
        // Skip this after a crash: what the machine wrote before it crashed cannot be told from the host's edits.
        if number != head && sandbox.folder().is_none() && !sandbox.column::<bool>("is_running")? {
            sandbox.note_host_edits(number, &Written::default())?;
        }
        Ok(number)
    };
    let saved = traced(engine.continuing(draft.span(&sandbox.name)), attempt);
    engine.tidy_when_due();
    // If the watcher does not restart, `sandbox show` reports that.
    let _ = sandbox.revive_watcher();
    saved.map_err(|error| name_largest(error, sandbox, draft.cause == Cause::Rewind, discard))
}

fn can_reuse(engine: &Engine, head: &State, scans: &Scans, cause: Cause) -> bool {
    scans.0.iter().all(|(folder, scan)| match (cause, head.snapshot(folder.slot)) {
        // A rewind and `git status` both change file times, which alone do not deserve a new checkpoint.
        (Cause::Command | Cause::Watch, Ok(head)) => engine
            .store
            .get_value::<Snapshot>(head)
            .is_ok_and(|head| head.differs_only_in_times(&scan.snapshot)),
        (Cause::Rewind, Ok(head)) => head == scan.hash,
        _ => false,
    })
}
