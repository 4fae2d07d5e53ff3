//! Removes checkpoints, and keeps the remaining ones connected in one tree.

use std::collections::{HashMap, HashSet};

use belay_base::error::Result;
use belay_base::ids::{CheckpointNumber, StepNumber};
use serde_json::json;

use crate::log::{Event, LogKind};
use crate::rows::Rows;

impl Rows<'_> {
    /// Removes these checkpoints, and logs the removal. Their children become children of their surviving ancestors.
    pub fn remove_checkpoints(&self, numbers: &HashSet<CheckpointNumber>, actor: &str) -> Result<()> {
        self.unlink(numbers)?;
        self.log(Event::new(
            LogKind::Prune,
            actor,
            json!({"removed": ranges(numbers), "count": numbers.len()}),
        ))
    }

    fn unlink(&self, numbers: &HashSet<CheckpointNumber>) -> Result<()> {
        let run = |sql: &str, values: &[&dyn rusqlite::ToSql]| {
            self.db.prepare_cached(sql)?.execute(&*[&[&self.id as &dyn rusqlite::ToSql], values].concat())
        };
        // For each removed checkpoint: its nearest surviving ancestor, and how many are removed on the way from there.
        let (mut surviving_ancestors, mut parents_of_removed) =
            (HashMap::<CheckpointNumber, (CheckpointNumber, u64)>::new(), HashSet::new());
        // Parents are visited first, because a parent's number is lower than its child's.
        for checkpoint in self.checkpoints_from(CheckpointNumber(1))? {
            let (number, parent) = (
                checkpoint.id.number(),
                checkpoint.parent.map_or(CheckpointNumber::FIRST, |parent| parent.number()),
            );
            let (ancestor, between) = surviving_ancestors.get(&parent).copied().unwrap_or((parent, 0));
            let joined = checkpoint.joined.saturating_add(between);
            if numbers.contains(&number) {
                surviving_ancestors.insert(number, (ancestor, joined + 1));
                parents_of_removed.insert(parent);
                run("DELETE FROM checkpoints WHERE sandbox = ? AND number = ?", &[&number])?;
            } else if between > 0 {
                let sql =
                    "UPDATE checkpoints SET parent = ?3, joined = ?4 WHERE sandbox = ?1 AND number = ?2";
                run(sql, &[&number, &ancestor, &joined])?;
            }
        }
        // Delete a step that has lost the checkpoint before or after it: its changes cannot be told from others. The
        // log still has the step. Also delete the steps of an undo or a redo whose checkpoint was removed: it cannot be
        // told whether they are in effect.
        let moves = self.rewinds()?;
        let lost = moves.iter().filter(|own| own.target > own.saved && numbers.contains(&own.target));
        let unsettled: HashSet<StepNumber> = lost.flat_map(|own| own.steps.iter().copied()).collect();
        for step in self.steps_since(CheckpointNumber::FIRST)?.iter().filter(|step| !step.is_at_work()) {
            let has_lost_end = step
                .after
                .map_or(parents_of_removed.contains(&step.before), |after| numbers.contains(&after));
            if has_lost_end || numbers.contains(&step.before) || unsettled.contains(&step.step) {
                run("DELETE FROM commands WHERE sandbox = ? AND id = ?", &[&step.id])?;
                let sql =
                    "UPDATE runs SET missing_steps = missing_steps + 1 WHERE sandbox = ? AND number = ?";
                run(sql, &[&step.run])?;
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
        let moves: Vec<(i64, CheckpointNumber, CheckpointNumber)> =
            self.db.prepare(&sql)?.query_map([self.id], |row| row.try_into())?.collect::<Result<_, _>>()?;
        for (id, saved, target) in moves {
            let [from, to] = [saved, target]
                .map(|number| surviving_ancestors.get(&number).map_or(number, |(ancestor, _)| *ancestor));
            run(
                "UPDATE moves SET saved = ?3, target = ?4, can_redo = can_redo AND saved = ?3, note = iif(saved = ?3, note, NULL)
                 WHERE sandbox = ?1 AND id = ?2",
                &[&id, &from, &to],
            )?;
        }
        Ok(())
    }
}

/// Formats numbers as ranges, such as "3-7, 9".
fn ranges(numbers: &HashSet<CheckpointNumber>) -> String {
    let mut sorted = Vec::from_iter(numbers.iter().copied());
    sorted.sort_unstable();
    let range = |run: &[CheckpointNumber]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    sorted.chunk_by(|a, b| a.next() == *b).map(range).collect::<Vec<_>>().join(", ")
}
