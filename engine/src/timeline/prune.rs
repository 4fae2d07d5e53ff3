//! Removes checkpoints, and keeps the remaining ones connected in one tree.

use std::collections::{HashMap, HashSet};

use belay_base::error::{Error, ErrorKind, Result};
use belay_store::Rewrite;
use belay_store::lock::{Access, Lock};
use jiff::{SignedDuration, Timestamp};
use rusqlite::Connection;
use serde_json::json;

use super::retention::Fate;
use super::{Checkpoint, Command, Journal, Retention, StepState, Timeline};
use crate::engine::Engine;
use crate::log::{
    Event, LogKind, {self},
};
use crate::sandbox::Sandbox;

const THIN_EVERY: SignedDuration = SignedDuration::from_hours(1);
const THIN_WHEN_CROWDED_EVERY: SignedDuration = SignedDuration::from_secs(10);
/// In tenths of the store's size limit: above `CROWDED` the store is nearly full, and is thinned down to `ROOMY`.
const CROWDED: u64 = 9;
const ROOMY: u64 = 8;

/// What retention would remove from one sandbox.
#[derive(Clone)]
#[non_exhaustive]
pub struct Pruning {
    pub sandbox: Sandbox,
    /// The checkpoints to remove, oldest first.
    pub removed: Vec<Checkpoint>,
    /// How many of `removed` are removed only because the store is nearly full.
    pub for_room: usize,
    pub kept: usize,
}

impl Engine {
    /// Plans what to remove from each sandbox. Changes nothing.
    pub fn plan_pruning(&self) -> Result<Vec<Pruning>> {
        let (mut plans, mut spare) = (Vec::new(), Vec::new());
        for sandbox in self.sandboxes()? {
            let judged = match sandbox.judged() {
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
            (self.store.bytes()?.saturating_sub(expired), self.store.limits().max_bytes / 10);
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
    pub fn prune(&self, plans: &mut [Pruning]) -> Result<()> {
        self.remove_planned(plans, Fate::Scheduled)?;
        self.collect_garbage(Rewrite::All)
    }

    /// Removes the planned checkpoints, except those whose current fate is more protected than `best`.
    pub(super) fn remove_planned(&self, plans: &mut [Pruning], best: Fate) -> Result<()> {
        for plan in plans.iter_mut().filter(|plan| !plan.removed.is_empty()) {
            let _lock = plan.sandbox.lock()?;
            let judged = plan.sandbox.judged()?;
            let unprotected = judged.iter().filter(|(_, fate)| *fate >= best);
            let unprotected: HashSet<_> = unprotected.map(|(checkpoint, _)| &checkpoint.id).collect();
            plan.removed.retain(|checkpoint| unprotected.contains(&checkpoint.id));
            plan.kept = judged.len() - plan.removed.len();
            plan.sandbox.remove_checkpoints(&plan.removed.iter().map(|one| one.id.number()).collect())?;
        }
        Ok(())
    }

    /// Prunes repeatedly until nothing is left to remove. Does nothing if another process is already thinning.
    pub(crate) fn thin(&self) -> Result<()> {
        let Some(_alone) = Lock::try_take(&self.store.lock_path("thinning"), Access::Exclusive)? else {
            return Ok(());
        };
        let engine = self.with_host(|host| "belay".clone_into(&mut host.actor));
        loop {
            let mut plans = engine.plan_pruning()?;
            if plans.iter().all(|plan| plan.removed.is_empty()) {
                return Ok(());
            }
            engine.remove_planned(&mut plans, Fate::Scheduled)?;
            engine.collect_garbage(Rewrite::WhereWorthwhile)?;
        }
    }

    /// Whether the caller should thin the store. True for one caller per interval, if there may be anything to remove.
    pub(crate) fn claim_thinning(&self) -> Result<bool> {
        let (marker, now) = (self.store.lock_path("thinned"), Timestamp::now());
        let last = std::fs::read_to_string(&marker).ok().and_then(|text| text.parse::<Timestamp>().ok());
        let since = last.map_or(SignedDuration::MAX, |last| now.duration_since(last).abs());
        let is_crowded =
            || Ok::<_, Error>(self.store.bytes()? > self.store.limits().max_bytes / 10 * CROWDED);
        if since < THIN_WHEN_CROWDED_EVERY || (since < THIN_EVERY && !is_crowded()?) {
            return Ok(false);
        }
        // On a full disk this write fails, so every caller claims the job. The lock in `thin` lets only one run.
        let _ = std::fs::write(&marker, now.to_string());
        let sql = "SELECT 1 FROM sandboxes WHERE next_number > coalesce(retention ->> 'last', ?)";
        self.store.read(|db| Ok(db.prepare(sql)?.exists([Retention::default().last])?))
    }
}

impl Sandbox {
    /// Fails unless [`remove_checkpoint`](Self::remove_checkpoint) can remove checkpoint `number`.
    pub fn check_removable(&self, number: u64) -> Result<()> {
        let checkpoint = self.checkpoint_at(number)?;
        let (why, hint) = match number {
            0 => ("is where its history begins", "`belay forget` erases files from it"),
            _ if checkpoint.head => ("is head", "take another checkpoint, or rewind, first"),
            _ if self.in_use(&self.timeline()?)?.contains(&number) => {
                ("is in use by a command or a rewind", "try again when that has ended")
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::InUse, format!("{} {why}", checkpoint.id)).with_hint(hint))
    }

    /// Removes a checkpoint, and frees the data that only it used. Its children become children of its parent.
    pub fn remove_checkpoint(&self, number: u64) -> Result<()> {
        let lock = self.lock()?;
        self.check_removable(number)?;
        self.remove_checkpoints(&HashSet::from([number]))?;
        drop(lock);
        self.engine.collect_garbage(Rewrite::WhereWorthwhile)
    }

    /// Removes the target checkpoint that a failed move created, and that was never live. The caller holds the lock.
    pub(crate) fn remove_unreached(&self, target: u64) -> Result<()> {
        self.remove_checkpoints(&HashSet::from([target]))
    }

    /// Like [`remove_unreached`](Self::remove_unreached), but keeps the target if the move is still to be completed.
    pub(crate) fn drop_unreached(&self, target: u64) -> Result<()> {
        if self.journal()?.is_some() { Ok(()) } else { self.remove_unreached(target) }
    }

    pub(super) fn judged(&self) -> Result<Vec<(Checkpoint, Fate)>> {
        let timeline = self.timeline()?;
        let fates = self.retention()?.judge(&timeline, &self.in_use(&timeline)?, Timestamp::now());
        Ok(timeline.checkpoints.into_iter().zip(fates).collect())
    }

    fn in_use(&self, timeline: &Timeline) -> Result<HashSet<u64>> {
        let open = timeline.commands.iter().filter(|step| is_at_work(step)).map(|step| step.before);
        let mut numbers: HashSet<u64> = open.chain([0, self.head_number()?]).collect();
        if let Some(Journal { wanted, guard, .. }) = self.journal()? {
            numbers.extend([guard, wanted.target]);
            numbers.extend(wanted.partial.iter().flat_map(|partial| [partial.base, partial.planned]));
        }
        Ok(numbers)
    }

    /// Removes these checkpoints from the catalog, and logs the removal. The caller holds the sandbox's lock.
    fn remove_checkpoints(&self, numbers: &HashSet<u64>) -> Result<()> {
        if numbers.is_empty() {
            return Ok(());
        }
        let before = self.timeline()?;
        self.engine.store.write(|db| {
            self.unlink(db, numbers)?;
            let details = json!({"removed": ranges(numbers), "count": numbers.len()});
            log::append(db, self.id, Event::new(LogKind::Prune, &self.engine.host.actor, details))
        })?;
        crate::folder::mend_caches(self);
        // The checkpoints are gone whether or not their spans can be deleted.
        let _ = self.thin_traces(&before);
        Ok(())
    }

    fn unlink(&self, db: &Connection, numbers: &HashSet<u64>) -> Result<()> {
        let run = |sql: &str, values: &[&dyn rusqlite::ToSql]| {
            db.prepare_cached(sql)?.execute(&*[&[&self.id as &dyn rusqlite::ToSql], values].concat())
        };
        // For each removed checkpoint: its nearest surviving ancestor, and how many are removed on the way from there.
        let (mut surviving_ancestors, mut parents_of_removed) =
            (HashMap::<u64, (u64, u64)>::new(), HashSet::new());
        // Parents are visited first, because a parent's number is lower than its child's.
        for checkpoint in self.select_checkpoints(db, "AND number > 0 ORDER BY number", &[])? {
            let (number, parent) =
                (checkpoint.id.number(), checkpoint.parent.map_or(0, |parent| parent.number()));
            let (heir, between) = surviving_ancestors.get(&parent).copied().unwrap_or((parent, 0));
            let joined = checkpoint.joined.saturating_add(between);
            if numbers.contains(&number) {
                surviving_ancestors.insert(number, (heir, joined + 1));
                parents_of_removed.insert(parent);
                run("DELETE FROM checkpoints WHERE sandbox = ? AND number = ?", &[&number])?;
            } else if between > 0 {
                let sql =
                    "UPDATE checkpoints SET parent = ?3, joined = ?4 WHERE sandbox = ?1 AND number = ?2";
                run(sql, &[&number, &heir, &joined])?;
            }
        }
        // Delete a step that has lost the checkpoint before or after it: its changes cannot be told from others. The
        // log still has the step. Also delete the steps of an undo or a redo whose checkpoint was removed: it cannot be
        // told whether they are in effect.
        let moves = self.select_rewinds(db)?;
        let lost = moves.iter().filter(|own| own.target > own.saved && numbers.contains(&own.target));
        let unsettled: HashSet<u64> = lost.flat_map(|own| own.steps.iter().copied()).collect();
        for command in self.select_commands(db, 0)?.iter().filter(|command| !is_at_work(command)) {
            let has_lost_end = command
                .after
                .map_or(parents_of_removed.contains(&command.before), |after| numbers.contains(&after));
            if has_lost_end || numbers.contains(&command.before) || unsettled.contains(&command.step) {
                run("DELETE FROM commands WHERE sandbox = ? AND id = ?", &[&command.id])?;
                let sql =
                    "UPDATE runs SET missing_steps = missing_steps + 1 WHERE sandbox = ? AND number = ?";
                run(sql, &[&command.run])?;
            }
        }
        let is_gone = |column| format!("{column} NOT IN (SELECT number FROM checkpoints WHERE sandbox = ?1)");
        // Without `planned`, a redo rewinds the whole sandbox to the state before the move.
        let sql = format!(
            "UPDATE moves SET planned = NULL, outside = NULL WHERE sandbox = ?1 AND ({} OR {})",
            is_gone("saved"),
            is_gone("planned")
        );
        run(&sql, &[])?;
        // Keep the moves, and point them at surviving ancestors: they still tell which branch was live at a given time.
        let sql = format!(
            "SELECT id, saved, target FROM moves WHERE sandbox = ?1 AND ({} OR {})",
            is_gone("saved"),
            is_gone("target")
        );
        let moves: Vec<(i64, u64, u64)> =
            db.prepare(&sql)?.query_map([self.id], |row| row.try_into())?.collect::<Result<_, _>>()?;
        for (id, saved, target) in moves {
            let [from, to] = [saved, target]
                .map(|number| surviving_ancestors.get(&number).map_or(number, |(heir, _)| *heir));
            run(
                "UPDATE moves SET saved = ?3, target = ?4, can_redo = can_redo AND saved = ?3, note = iif(saved = ?3, note, NULL)
                 WHERE sandbox = ?1 AND id = ?2",
                &[&id, &from, &to],
            )?;
        }
        Ok(())
    }
}

fn is_at_work(step: &Command) -> bool {
    step.ended_at.is_none() && matches!(step.state, StepState::Running | StepState::Background)
}

/// Formats numbers as ranges, such as "3-7, 9".
fn ranges(numbers: &HashSet<u64>) -> String {
    let mut sorted = Vec::from_iter(numbers.iter().copied());
    sorted.sort_unstable();
    let range = |run: &[u64]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    sorted.chunk_by(|a, b| a + 1 == *b).map(range).collect::<Vec<_>>().join(", ")
}
