//! Makes room in a full store. Saving the next step matters more than keeping the oldest ones.

use std::cmp::Reverse;
use std::collections::{HashSet, VecDeque};
use std::ops::Range;

use belay_base::error::{ErrorKind, Result};
use belay_base::words::count;
use belay_catalog::checkpoints::Checkpoint;
use belay_store::lock::{Access, Lock};
use belay_store::{Rewrite, Writer};

use super::fate::Fate;
use super::prune::{Pruning, remove_planned};
use crate::draft::Draft;
use crate::garbage::{bytes_without, collect_garbage};
use crate::sandbox::{Engine, Sandbox};
use crate::scan::Scans;
use crate::thinning::prune::judge_checkpoints;

/// An extra `1 / HEADROOM` of the store is freed beyond what is needed, so that the next steps need not wait.
const HEADROOM: u64 = 10;
const TRIES_TO_SPARE: usize = 16;
/// The size of a machine's next checkpoint is estimated as the largest of this many recent checkpoints.
const RECENT: usize = 10;

/// If `save` finds the store full, removes old checkpoints and calls it again. The caller holds no lock.
pub fn making_room<T>(sandbox: &Sandbox, draft: &Draft, save: impl Fn() -> Result<T>) -> Result<T> {
    match save() {
        Err(full) if full.kind() == ErrorKind::StoreFull => match make_room(sandbox, draft) {
            Ok(true) => save(),
            // Report that the store is full, and not why making room failed.
            _ => Err(full),
        },
        outcome => outcome,
    }
}

/// Removes old checkpoints so that the next one fits. Returns false, and removes nothing, if removing every
/// unprotected checkpoint would not be enough.
fn make_room(sandbox: &Sandbox, draft: &Draft) -> Result<bool> {
    let engine = sandbox.engine.with_host(|host| "belay".clone_into(&mut host.actor));
    let _alone = Lock::take(&engine.store.lock_path("thinning"), Access::Exclusive, &*engine.reporter)?;
    let shortage = engine.store.shortage(bytes_needed(sandbox, draft)?)?;
    let Some(mut plans) = plan_to_free(&engine, shortage)? else { return Ok(false) };
    remove_planned(&mut plans, Fate::Wanted)?;
    collect_garbage(&engine, Rewrite::WhereWorthwhile)?;
    for Pruning { sandbox, removed, .. } in plans.iter().filter(|plan| !plan.removed.is_empty()) {
        engine.reporter.notice(&format!(
            "the store was full, so {} of {} went to make room; raise store.max_size to keep more",
            count(removed.len(), "old checkpoint"),
            sandbox.name
        ));
    }
    Ok(true)
}

fn bytes_needed(sandbox: &Sandbox, draft: &Draft) -> Result<u64> {
    let _lock = sandbox.lock()?;
    let scales = Writer::weighing(&sandbox.engine.store, &*sandbox.engine.reporter)?;
    Scans::take(sandbox, draft, &[], &scales)?;
    let recent = sandbox.checkpoints()?.into_iter().skip(1).rev().take(RECENT).map(|one| one.stored_bytes);
    Ok(scales.weight()? + recent.filter(|_| sandbox.capabilities().saves_system_files).max().unwrap_or(0))
}

/// Plans which checkpoints to remove to free `shortage` bytes. `None` if no removal frees that much.
fn plan_to_free(engine: &Engine, shortage: u64) -> Result<Option<Vec<Pruning>>> {
    let (mut plans, mut candidates) = (Vec::new(), Vec::new());
    for (index, sandbox) in engine.sandboxes()?.into_iter().enumerate() {
        let mut judged = judge_checkpoints(&sandbox)?;
        plans.push(Pruning { sandbox, removed: Vec::new(), for_room: 0, kept: judged.len() });
        judged.retain(|(_, fate)| *fate != Fate::Protected);
        // Checkpoints that are still wanted are removed first from the sandbox that takes up the most space.
        let bytes: u64 = judged.iter().map(|(checkpoint, _)| checkpoint.stored_bytes).sum();
        candidates.extend(judged.into_iter().map(|(checkpoint, fate)| {
            (Reverse((fate, if fate == Fate::Wanted { bytes } else { 0 })), index, checkpoint)
        }));
    }
    candidates.sort_by_key(|(rank, _, checkpoint)| (*rank, checkpoint.created_at));
    let stored = engine.store.bytes()?;
    let kept_now = bytes_without(engine, &HashSet::new())?;
    let freed_by = |chosen: &[usize]| {
        let id = |(_, index, one): &(_, usize, Checkpoint)| (plans[*index].sandbox.id, one.id.number());
        let gone = chosen.iter().map(|&place| id(&candidates[place]));
        Ok(stored.saturating_sub(bytes_without(engine, &gone.collect())?))
    };
    let most = freed_by(&Vec::from_iter(0..candidates.len()))?;
    if most < shortage {
        return Ok(None);
    }
    if stored.saturating_sub(kept_now) < shortage {
        // Headroom must not cost more than half of the history that could stay.
        let goal = shortage + (stored / HEADROOM).min((most - shortage) / 2);
        for place in choose(candidates.len(), goal, freed_by)? {
            let (_, index, checkpoint) = &candidates[place];
            plans[*index].removed.push(checkpoint.clone());
        }
    }
    Ok(Some(plans))
}

/// Picks the shortest prefix of `count` checkpoints that frees `goal` bytes, then spares those that free little.
///
/// Checkpoints share data, so only `freed_by` can tell what a set of them frees, and each call reads much of the store.
fn choose(count: usize, goal: u64, freed_by: impl Fn(&[usize]) -> Result<u64>) -> Result<Vec<usize>> {
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low.midpoint(high);
        if freed_by(&Vec::from_iter(0..middle))? >= goal { high = middle } else { low = middle + 1 }
    }
    let (mut chosen, mut groups) = (Vec::from_iter(0..high), VecDeque::from_iter(halves(0..high)));
    for _ in 0..TRIES_TO_SPARE {
        let Some(group) = groups.pop_front() else { break };
        let others = Vec::from_iter(chosen.iter().copied().filter(|place| !group.contains(place)));
        if freed_by(&others)? >= goal { chosen = others } else { groups.extend(halves(group)) }
    }
    Ok(chosen)
}

fn halves(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let middle = range.start.midpoint(range.end);
    (range.len() > 1).then_some([range.start..middle, middle..range.end]).into_iter().flatten()
}

#[test]
fn the_oldest_go_and_those_that_free_next_to_nothing_stay() {
    let sizes = [1, 100, 2, 1, 100, 100, 100];
    let freed_by = |chosen: &[usize]| Ok(chosen.iter().map(|&place| sizes[place]).sum());
    assert_eq!(choose(sizes.len(), 150, freed_by).unwrap(), [1, 4]);
}
