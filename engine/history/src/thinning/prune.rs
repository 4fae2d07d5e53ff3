//! Removes the checkpoints that have expired, or that the user names.

use std::collections::HashSet;
use std::process::Stdio;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_catalog::checkpoints::Checkpoint;
use belay_catalog::moves::Journal;
use belay_catalog::retention;
use belay_catalog::timeline::Timeline;
use belay_store::Rewrite;
use belay_store::lock::{Access, Lock};
use jiff::{SignedDuration, Timestamp};

use super::fate::{Fate, judge};
use super::traces::thin_traces;
use crate::garbage::collect_garbage;
use crate::helper::Job;
use crate::sandbox::{Engine, Sandbox};
use crate::scan::mend_caches;

const THIN_EVERY: SignedDuration = SignedDuration::from_hours(1);
const THIN_WHEN_CROWDED_EVERY: SignedDuration = SignedDuration::from_secs(10);
/// In tenths of the store's size limit: above `CROWDED` the store is nearly full, and is thinned down to `ROOMY`.
const CROWDED: u64 = 9;
const ROOMY: u64 = 8;

/// What retention would remove from one sandbox.
#[derive(Clone)]
pub struct Pruning {
    pub sandbox: Sandbox,
    /// The checkpoints to remove, oldest first.
    pub removed: Vec<Checkpoint>,
    /// How many of `removed` are removed only because the store is nearly full.
    pub for_room: usize,
    pub kept: usize,
}

/// Plans what to remove from each sandbox. Changes nothing.
pub fn plan_pruning(engine: &Engine) -> Result<Vec<Pruning>> {
    let (mut plans, mut spare) = (Vec::new(), Vec::new());
    for sandbox in engine.sandboxes()? {
        let judged = match judge_checkpoints(&sandbox) {
            Err(error) if error.kind() == ErrorKind::UnknownSandbox => continue,
            judged => judged?,
        };
        let mut plan = Pruning { sandbox, removed: Vec::new(), for_room: 0, kept: judged.len() };
        for (checkpoint, fate) in judged {
            match fate {
                Fate::Expired => plan.removed.push(checkpoint),
                Fate::Scheduled => spare.push((plans.len(), checkpoint)),
                Fate::Protected | Fate::Wanted => {}
            }
        }
        plans.push(plan);
    }
    // What a checkpoint added is only an estimate of what its removal frees.
    let expired: u64 = plans.iter().flat_map(|plan| &plan.removed).map(|one| one.stored_bytes).sum();
    let (bytes, tenth) =
        (engine.store.bytes()?.saturating_sub(expired), engine.store.limits().max_bytes / 10);
    let mut excess = if bytes > CROWDED * tenth { bytes - ROOMY * tenth } else { 0 };
    spare.sort_by_key(|(_, checkpoint)| checkpoint.created_at);
    for (index, checkpoint) in spare {
        if excess > 0 {
            excess = excess.saturating_sub(checkpoint.stored_bytes);
            plans[index].removed.push(checkpoint);
            plans[index].for_room += 1;
        }
    }
    for plan in &mut plans {
        plan.removed.sort_by_key(|checkpoint| checkpoint.id.number());
        plan.kept -= plan.removed.len();
    }
    Ok(plans)
}

/// Carries out `plans` and frees the space.
/// A checkpoint that has gained protection since planning is kept, and is dropped from its plan.
pub fn prune(engine: &Engine, plans: &mut [Pruning]) -> Result<()> {
    remove_planned(plans, Fate::Scheduled)?;
    collect_garbage(engine, Rewrite::All)
}

/// Removes the planned checkpoints, except those whose current fate is more protected than `best`.
pub(crate) fn remove_planned(plans: &mut [Pruning], best: Fate) -> Result<()> {
    for plan in plans.iter_mut().filter(|plan| !plan.removed.is_empty()) {
        let _lock = plan.sandbox.lock()?;
        let judged = judge_checkpoints(&plan.sandbox)?;
        let unprotected = judged.iter().filter(|(_, fate)| *fate >= best);
        let unprotected: HashSet<_> = unprotected.map(|(checkpoint, _)| &checkpoint.id).collect();
        plan.removed.retain(|checkpoint| unprotected.contains(&checkpoint.id));
        plan.kept = judged.len() - plan.removed.len();
        remove_numbered(&plan.sandbox, &plan.removed.iter().map(|one| one.id.number()).collect())?;
    }
    Ok(())
}

/// Prunes repeatedly until nothing is left to remove. Does nothing if another process is already thinning.
pub fn thin(engine: &Engine) -> Result<()> {
    let Some(_alone) = Lock::try_take(&engine.store.lock_path("thinning"), Access::Exclusive)? else {
        return Ok(());
    };
    let engine = engine.with_host(|host| "belay".clone_into(&mut host.actor));
    loop {
        let mut plans = plan_pruning(&engine)?;
        if plans.iter().all(|plan| plan.removed.is_empty()) {
            return Ok(());
        }
        remove_planned(&mut plans, Fate::Scheduled)?;
        collect_garbage(&engine, Rewrite::WhereWorthwhile)?;
    }
}

/// Whether the caller should thin the store. True for one caller per interval, if there may be anything to remove.
pub(crate) fn claim_thinning(engine: &Engine) -> Result<bool> {
    let (marker, now) = (engine.store.lock_path("thinned"), Timestamp::now());
    let last = std::fs::read_to_string(&marker).ok().and_then(|text| text.parse::<Timestamp>().ok());
    let since = last.map_or(SignedDuration::MAX, |last| now.duration_since(last).abs());
    let is_crowded =
        || Ok::<_, Error>(engine.store.bytes()? > engine.store.limits().max_bytes / 10 * CROWDED);
    if since < THIN_WHEN_CROWDED_EVERY || (since < THIN_EVERY && !is_crowded()?) {
        return Ok(false);
    }
    // On a full disk this write fails, so every caller claims the job. The lock in `thin` lets only one run.
    let _ = std::fs::write(&marker, now.to_string());
    engine.store.read(retention::may_have_expired)
}

/// Fails unless [`remove_checkpoint`] can remove checkpoint `number`.
pub fn check_removable(sandbox: &Sandbox, number: CheckpointNumber) -> Result<()> {
    let checkpoint = sandbox.checkpoint_at(number)?;
    let (why, hint) = match number {
        CheckpointNumber::FIRST => ("is where its history begins", "`belay forget` erases files from it"),
        _ if checkpoint.head => ("is head", "take another checkpoint, or rewind, first"),
        _ if checkpoints_in_use(sandbox, &sandbox.timeline()?)?.contains(&number) => {
            ("is in use by a command or a rewind", "try again when that has ended")
        }
        _ if needed_for_applying(sandbox, &sandbox.timeline()?)?.contains(&number) => {
            ("tells how much of a fork has been applied", "remove the fork first")
        }
        _ => return Ok(()),
    };
    Err(Error::new(ErrorKind::InUse, format!("{} {why}", checkpoint.id)).with_hint(hint))
}

/// Removes a checkpoint, and frees the data that only it used. Its children become children of its parent.
pub fn remove_checkpoint(sandbox: &Sandbox, number: CheckpointNumber) -> Result<()> {
    let lock = sandbox.lock()?;
    check_removable(sandbox, number)?;
    remove_numbered(sandbox, &HashSet::from([number]))?;
    drop(lock);
    collect_garbage(&sandbox.engine, Rewrite::WhereWorthwhile)
}

/// Removes the target checkpoint that a failed move created, and that was never live. The caller holds the lock.
pub fn remove_unreached(sandbox: &Sandbox, target: CheckpointNumber) -> Result<()> {
    remove_numbered(sandbox, &HashSet::from([target]))
}

/// Like [`remove_unreached`], but keeps the target if the move is still to be completed.
pub fn drop_unreached(sandbox: &Sandbox, target: CheckpointNumber) -> Result<()> {
    if sandbox.journal()?.is_some() { Ok(()) } else { remove_unreached(sandbox, target) }
}

pub(crate) fn judge_checkpoints(sandbox: &Sandbox) -> Result<Vec<(Checkpoint, Fate)>> {
    let timeline = sandbox.timeline()?;
    // A mirror loses the checkpoints that its owner removes, and no others.
    if sandbox.mirror.is_some() {
        return Ok(timeline
            .checkpoints
            .into_iter()
            .map(|checkpoint| (checkpoint, Fate::Protected))
            .collect());
    }
    let fates = judge(
        &sandbox.retention()?,
        &timeline,
        &(&checkpoints_in_use(sandbox, &timeline)? | &needed_for_applying(sandbox, &timeline)?),
        Timestamp::now(),
    );
    Ok(timeline.checkpoints.into_iter().zip(fates).collect())
}

fn checkpoints_in_use(sandbox: &Sandbox, timeline: &Timeline) -> Result<HashSet<CheckpointNumber>> {
    let open = timeline.steps.iter().filter(|step| step.is_at_work()).map(|step| step.before);
    let mut numbers: HashSet<CheckpointNumber> =
        open.chain([CheckpointNumber::FIRST, sandbox.head_number()?]).collect();
    if let Some(Journal { wanted, guard, .. }) = sandbox.journal()? {
        numbers.extend([guard, wanted.target]);
        numbers.extend(wanted.partial.iter().flat_map(|partial| [partial.base, partial.planned]));
    }
    Ok(numbers)
}

/// The checkpoints that the next apply of a fork starts from. In the fork, those that were applied. In the origin, those around
/// each apply and around the undo of one, which would take those records with them.
fn needed_for_applying(sandbox: &Sandbox, timeline: &Timeline) -> Result<HashSet<CheckpointNumber>> {
    let (identity, mut numbers) = (sandbox.read(|rows| rows.identity())?, HashSet::new());
    let into_origin =
        sandbox.origin()?.map(|origin| origin.read(|rows| rows.applies())).transpose()?.unwrap_or_default();
    numbers.extend(
        into_origin
            .iter()
            .filter_map(|step| step.footprint.applied.as_ref())
            .filter(|own| own.fork == identity)
            .map(|own| own.at),
    );
    let forks = sandbox.read(|rows| rows.fork_identities())?;
    for step in timeline
        .steps
        .iter()
        .filter(|step| step.footprint.applied.as_ref().is_some_and(|own| forks.contains(&own.fork)))
    {
        let moves = timeline.rewinds.iter().filter(|own| own.steps.contains(&step.step));
        numbers.extend(moves.flat_map(|own| [own.saved, own.target]).chain(step.after).chain([step.before]));
    }
    Ok(numbers)
}

/// Removes these checkpoints from the catalog, and logs the removal. The caller holds the sandbox's lock.
fn remove_numbered(sandbox: &Sandbox, numbers: &HashSet<CheckpointNumber>) -> Result<()> {
    if numbers.is_empty() {
        return Ok(());
    }
    let before = sandbox.timeline()?;
    sandbox.write(|rows| rows.remove_checkpoints(numbers, &sandbox.engine.host.actor))?;
    mend_caches(sandbox);
    // The checkpoints are gone whether or not their spans can be deleted.
    let _ = thin_traces(sandbox, &before);
    Ok(())
}

/// Starts helpers to merge packs and to thin checkpoints, if either is due. These jobs only save time and space, so
/// errors are ignored and cannot make a checkpoint fail.
pub fn tidy_when_due(engine: &Engine) {
    for (job, is_due) in [(Job::MergePacks, engine.store.wants_merge()), (Job::Thin, claim_thinning(engine))]
    {
        if is_due == Ok(true) {
            let _ = engine.spawn_helper(&job, Stdio::null());
        }
    }
}
