//! Adds checkpoints to the catalog, and takes those that read nothing but host directories.

use std::sync::Arc;
use std::time::{Duration, Instant};

use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;
use belay_base::names::SandboxName;
use belay_base::path::TreePath;
use belay_catalog::checkpoints::{Cause, CheckpointRow};
use belay_catalog::{Rows, sandboxes};
use belay_store::{Writer, private_directory};
use belay_tracing::TraceContext;
use belay_tree::snapshot::Snapshot;

use crate::draft::Draft;
use crate::host_edits::{Written, note_host_edits};
use crate::sandbox::{Backend, Container, Engine, Sandbox};
use crate::scan::{Scans, name_largest};
use crate::spans::traced;
use crate::state::State;
use crate::thinning::prune::tidy_when_due;
use crate::tracked::FolderSpec;
use crate::watch_link::revive_watcher;

/// Adds a sandbox whose checkpoint 0 is `state` with the current contents of its host directories.
pub fn register(
    engine: &Engine,
    name: &SandboxName,
    backend: &dyn Backend,
    state: &State,
    label: Option<String>,
) -> Result<Sandbox> {
    let started = Instant::now();
    let draft = Draft { label, ..Draft::new(Cause::Create, &engine.host.actor) };
    traced(engine.continuing(draft.span(name)), || {
        let writer = Writer::new(&engine.store, &*engine.reporter)?;
        let scans = Scans::first(engine, name, backend, Some(state), &writer)?;
        let capture = NewCheckpoint::new(state.with_snapshots(&scans.snapshots()), started, scans.warnings());
        let id = traced(tracing::info_span!("sync"), || {
            writer.commit(|db, bytes| {
                let id = sandboxes::insert(db, name, &backend.to_json())?;
                let rows = Rows::new(db, id, name, backend.capabilities().saved_reach());
                backend
                    .access()
                    .iter()
                    .flat_map(|access| access.policy.rules())
                    .try_for_each(|rule| rows.log_rule(rule, &draft.actor))?;
                insert_checkpoint(rows, &draft, &capture, bytes).map(|_| id)
            })
        })?;
        let sandbox = engine.sandbox_by_id(id)?;
        private_directory(&sandbox.directory())?;
        scans.remember(&sandbox, CheckpointNumber::FIRST);
        Ok(sandbox)
    })
}

/// Saves a checkpoint with the current contents of the host directories, and the rest of head's state.
/// The caller holds the sandbox's lock.
pub fn save_directories(sandbox: &Sandbox, draft: &Draft, discard: &[TreePath]) -> Result<CheckpointNumber> {
    let (started, engine) = (Instant::now(), &sandbox.engine);
    if sandbox.folders().is_empty() {
        return sandbox.head_number();
    }
    let attempt = || {
        let writer = match draft.cause {
            Cause::Rewind => Writer::for_guard(&engine.store, &*engine.reporter),
            _ => Writer::new(&engine.store, &*engine.reporter),
        }?;
        follow_repository(sandbox)?;
        let head = sandbox.head_number()?;
        let state = sandbox.state(head)?;
        let scans = Scans::take(sandbox, draft, discard, &writer)?;
        let with_residents =
            |container: &dyn Container| container.with_residents(sandbox, &state, &[], &writer);
        let next = sandbox
            .backend
            .container()
            .map(with_residents)
            .transpose()?
            .unwrap_or_else(|| Arc::clone(&state));
        let has_same_processes = draft.cause == Cause::Watch || next.to_json() == state.to_json();
        let is_reusable =
            writer.is_store_whole() && has_same_processes && can_reuse(engine, &state, &scans, draft.cause);
        let new_checkpoint = |writer: Writer| {
            let capture =
                NewCheckpoint::new(next.with_snapshots(&scans.snapshots()), started, scans.warnings());
            let record = |db: &_, bytes| {
                scans.record_bases(sandbox.rows(db))?;
                insert_checkpoint(sandbox.rows(db), draft, &capture, bytes)
            };
            traced(tracing::info_span!("sync"), || writer.commit(record))
        };
        let number = if is_reusable {
            tracing::Span::current()
                .record(belay_tracing::CHECKPOINT, sandbox.name.checkpoint(head).to_string());
            if scans.has_new_bases(sandbox)? {
                // If this fails, the next scan only has to look at the same paths again.
                let _ = writer.commit(|db, _| scans.record_bases(sandbox.rows(db)));
            }
            head
        } else if draft.cause == Cause::Watch
            && writer.is_store_whole()
            && scans.0.iter().all(|(_, scan)| scan.is_idle())
        {
            // Creating or deleting an excluded file does not deserve a checkpoint. Commit first, because the comparison
            // reads the directory listings from the store.
            let _lease = engine.store.lease(&*engine.reporter)?;
            writer.commit(|db, _| scans.record_bases(sandbox.rows(db)))?;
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
        if number != head
            && sandbox.capabilities().tells_host_edits
            && !sandbox.read(|rows| rows.is_running())?
        {
            note_host_edits(sandbox, number, &Written::default())?;
        }
        Ok(number)
    };
    let saved = traced(engine.continuing(draft.span(&sandbox.name)), attempt);
    tidy_when_due(engine);
    // If the watcher does not restart, `sandbox show` reports that.
    let _ = revive_watcher(sandbox);
    saved.map_err(|error| name_largest(error, sandbox, draft.cause == Cause::Rewind, discard))
}

fn can_reuse(engine: &Engine, head: &State, scans: &Scans, cause: Cause) -> bool {
    scans.0.iter().all(|(folder, scan)| match (cause, head.snapshot(folder.index)) {
        // A rewind and `git status` both change file times, which alone do not deserve a new checkpoint.
        (Cause::Command | Cause::Watch, Ok(head)) => engine
            .store
            .get_value::<Snapshot>(head)
            .is_ok_and(|head| head.differs_only_in_times(&scan.snapshot)),
        (Cause::Rewind, Ok(head)) => head == scan.hash,
        _ => false,
    })
}

/// What taking a checkpoint produced.
pub struct NewCheckpoint {
    pub state: State,
    pub started: Instant,
    pub pause: Duration,
    pub warnings: Vec<String>,
    pub is_forced: bool,
    /// The span from [`Draft::span`].
    pub span: tracing::Span,
}

impl NewCheckpoint {
    /// Describes a checkpoint that needed no pause. Uses the current span.
    pub fn new(state: State, started: Instant, warnings: Vec<String>) -> Self {
        Self {
            state,
            started,
            pause: Duration::ZERO,
            warnings,
            is_forced: false,
            span: tracing::Span::current(),
        }
    }
}

/// Adds a child of head, and makes it head.
pub fn insert_checkpoint(
    rows: Rows,
    draft: &Draft,
    new: &NewCheckpoint,
    stored_bytes: u64,
) -> Result<CheckpointNumber> {
    let number = rows.insert_checkpoint(&CheckpointRow {
        label: draft.label.as_deref(),
        cause: draft.cause,
        actor: &draft.actor,
        duration: new.started.elapsed(),
        pause: new.pause,
        stored_bytes,
        trace: TraceContext::of(&new.span),
        warnings: &new.warnings,
        is_forced: new.is_forced,
        state: new.state.to_json(),
    })?;
    new.span.record(belay_tracing::CHECKPOINT, rows.name.checkpoint(number).to_string());
    new.span.record("belay.stored_bytes", stored_bytes as i64);
    Ok(number)
}

/// Adds a child of `parent` with a state that was never live.
/// Head does not move to the new checkpoint until the live files match it.
pub fn insert_target(
    sandbox: &Sandbox,
    writer: Writer,
    (draft, parent): (&Draft, CheckpointNumber),
    state: State,
    started: Instant,
) -> Result<CheckpointNumber> {
    let head = sandbox.head_number()?;
    let capture = draft.span(&sandbox.name).in_scope(|| NewCheckpoint::new(state, started, Vec::new()));
    writer.commit(|db, bytes| {
        let rows = sandbox.rows(db);
        rows.set_head(parent)?;
        let number = insert_checkpoint(rows, draft, &capture, bytes)?;
        rows.set_head(head).map(|()| number)
    })
}

/// Updates the recorded repository, since the root may have become a linked worktree, or its repository may have moved.
fn follow_repository(sandbox: &Sandbox) -> Result<()> {
    let current = sandbox.current()?;
    let Some(root) = current.backend.root() else { return Ok(()) };
    let follow = |own| sandbox.set_directory(0, FolderSpec { repository: Some(own), ..root.clone() });
    root.new_repository().map_or(Ok(()), follow)
}
