//! Takes in the history that an archive or a remote has brought, as untrusted input.
//!
//! Objects are named by the hash of their content, so one cannot pose as another. Snapshots are rebuilt, and every
//! reference must lead to data that came with them.

use std::collections::{HashMap, HashSet};

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::{CheckpointNumber, StepNumber};
use belay_catalog::Transaction;
use belay_catalog::archive::{Inserter, Row, Version};
use belay_catalog::timeline::Timeline;
use belay_directory::sanitize::Sanitizer;
use belay_history::sandbox::{Engine, Sandbox};
use belay_history::state::State;
use belay_store::{Hash, Live, Writer};
use belay_tracing::Span;

use crate::records::{Header, Record};

const MAX_CHECKPOINTS: usize = 1_000_000;
const SPAN_BATCH: usize = 1000;

pub(crate) type States = HashMap<CheckpointNumber, State>;

/// The length of each object that has been brought.
pub(crate) type Brought = HashMap<Hash, u64>;

/// If the row in `record` is a checkpoint, adds its state to `states`.
pub(crate) fn note_state(header: &Header, record: &Record, states: &mut States) -> Result<()> {
    if let Some((number, text)) = record.json::<Row>()?.state() {
        let state = header.spec.imported_state(text).filter(|_| states.len() < MAX_CHECKPOINTS);
        states.insert(number, state.ok_or_else(|| Error::archive("it has a checkpoint that cannot be"))?);
    }
    Ok(())
}

/// Rebuilds the snapshots of `states`, whose objects are in the store. Returns the bytes that a copy of head's files takes.
pub(crate) fn sanitize(
    engine: &Engine,
    header: &Header,
    states: &mut States,
    brought: &Brought,
) -> Result<u64> {
    let (store, reporter) = (&*engine.store, &*engine.reporter);
    let (writer, mut head_bytes) = (Writer::new(store, reporter)?, 0);
    let mut sanitizer = Sanitizer::new(store, &writer, reporter, brought);
    for (number, state) in &mut *states {
        let sound = state.snapshots().into_iter().map(|hash| sanitizer.snapshot(hash));
        let (snapshots, sizes): (Vec<_>, Vec<u64>) = sound.collect::<Result<_>>()?;
        *state = state.with_snapshots(&snapshots);
        if *number == header.counters.head {
            head_bytes = sizes.into_iter().fold(0, u64::saturating_add);
        }
    }
    if sanitizer.has_cleared_bits {
        reporter.notice("imported files have lost their set-user-id and set-group-id bits");
    }
    let built = sanitizer.built;
    writer.commit(|_, _| Ok(()))?;

    let mut live = Live::default();
    states.values().try_for_each(|state| state.mark(store, &mut live))?;
    header.spec.backend().mark(store, &mut live)?;
    match live.is_all(|hash| brought.contains_key(hash) || built.contains(hash)) {
        true => Ok(head_bytes),
        false => Err(Error::archive("it has a reference to data that it lacks")),
    }
}

/// Reading an object that should have come fails as if the store were damaged. This blames the sender instead.
pub(crate) fn blame_sender(error: Error) -> Error {
    if error.kind() == ErrorKind::Damaged {
        Error::archive("it has saved data that is not whole")
    } else {
        error
    }
}

/// Gives a sandbox that has no history the one in `records`, with the sanitized `states` for its checkpoints.
pub(crate) fn insert_rows(
    (db, sandbox): (&Transaction, &Sandbox),
    (header, version): (&Header, Version),
    records: impl Iterator<Item = Result<Row>>,
    states: &States,
) -> Result<()> {
    let (mut inserter, rows) = (Inserter::new(db, sandbox.id, version), sandbox.rows(db));
    for row in records {
        sandbox.engine.reporter.check_cancelled()?;
        let mut row = row?;
        if let Some((number, text)) = row.state() {
            *text =
                states.get(&number).ok_or_else(|| Error::archive("it changed while it was read"))?.to_json();
        }
        inserter.insert(row)?;
    }
    inserter.finish(&header.counters, header.retention)?;
    header.log.write(db, sandbox.id)?;
    rows.set_identity(header.identity)?;
    rows.set_attempt(header.attempt.as_ref())?;
    let (next, last_step) =
        (CheckpointNumber(header.counters.next_number.into()), StepNumber(rows.counters()?.last_step.into()));
    match rows
        .timeline()
        .is_ok_and(|timeline| is_connected(&timeline, next) && is_numbered(&timeline, last_step))
    {
        true => Ok(()),
        false => Err(Error::archive("its timeline is not one tree")),
    }
}

/// Adds the spans of the sandbox that was called `old_name`. Of the traces that the store has, only those in
/// `replaceable` change. A failure is only reported, since the history is whole without spans.
pub(crate) fn add_spans(
    sandbox: &Sandbox,
    old_name: &str,
    mut spans: impl Iterator<Item = Result<Span>>,
    mut replaceable: HashSet<String>,
) {
    let (engine, names) = (&sandbox.engine, [old_name, sandbox.name.as_str()]);
    let mut add_all = || loop {
        let batch = spans.by_ref().take(SPAN_BATCH).collect::<Result<Vec<_>>>()?;
        if batch.is_empty() {
            return Ok::<_, Error>(());
        }
        engine.with_spans(|spans| spans.adopt(batch, names, &mut replaceable))?;
    };
    add_all()
        .unwrap_or_else(|error| engine.reporter.notice(&format!("some spans are not imported: {error}")));
}

fn is_connected(timeline: &Timeline, next_number: CheckpointNumber) -> bool {
    let mut known = HashSet::new();
    let is_tree = timeline.checkpoints.iter().all(|checkpoint| {
        let number = checkpoint.id.number();
        let is_rooted = checkpoint
            .parent
            .as_ref()
            .map_or(number == CheckpointNumber::FIRST, |parent| known.contains(&parent.number()));
        is_rooted && number < next_number && known.insert(number)
    });
    let steps = timeline.steps.iter().flat_map(|step| step.after.into_iter().chain([step.before]));
    let rewinds = timeline
        .rewinds
        .iter()
        .flat_map(|rewind| rewind.planned.into_iter().chain([rewind.saved, rewind.target]));
    is_tree
        && timeline.checkpoints.iter().any(|one| one.head)
        && steps.chain(rewinds).all(|number| known.contains(&number))
}

fn is_numbered(timeline: &Timeline, last_step: StepNumber) -> bool {
    let numbers = timeline.steps.iter().map(|step| step.step.0);
    [0].into_iter().chain(numbers).chain([last_step.0 + 1]).is_sorted_by(|a, b| a < b)
}
