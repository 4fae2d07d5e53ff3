//! What a rewind, undo, reject, restore or redo did, in words.

use belay_catalog::steps::Step;
use belay_undo::apply::Applied;
use belay_undo::request::{Goal, Moved};
use jiff::Timestamp;

use super::Row;
use super::preview::{LISTED, connections, left_alone, paths};
use super::words::{age, count, duration, first_few};

/// Lists the paths that should have been put back and were not. Callers show this before anything else.
pub fn shortfall(applied: &Applied) -> Option<String> {
    let missed = applied.kept.iter().filter(|kept| !kept.asked);
    let verb = if matches!(applied.goal, Goal::Merge(_)) { "applied" } else { "put back" };
    (!applied.is_complete()).then(|| format!("not {verb}: {}", first_few(missed, 4 * LISTED)))
}

/// Says in one line what was done. `resumed_from` is the time of the checkpoint that a machine's
/// processes resumed from.
pub fn summary(applied: &Applied, resumed_from: Option<Timestamp>) -> String {
    let part = if applied.is_complete() { "" } else { "only part of " };
    let deed = match (&applied.goal, &applied.moved) {
        (Goal::Merge(fork), None) => format!("{} has nothing new for {}", fork.name, applied.sandbox),
        (Goal::Merge(fork), _) => {
            let (changed, step) =
                (count(applied.paths.len(), "path"), first_few(applied.steps.iter().map(|own| own.step), 1));
            format!("applied {part}{} to {}: {changed}, as step {step}", fork.name, applied.sandbox)
        }
        (_, None) => "nothing was put back".to_owned(),
        (Goal::Undo(_) | Goal::UndoLast(_), Some(moved)) => {
            let verb = match applied.paths.is_empty() && applied.processes.is_empty() && !applied.is_rewind {
                true => "changed no file for ".to_owned(),
                false => format!("took back {part}"),
            };
            format!("{verb}{}; {} is at {}", steps(&applied.steps), moved.sandbox, moved.to)
        }
        (_, Some(moved)) if applied.is_rewind => {
            format!(
                "{} is back at {}{}",
                moved.sandbox,
                moved.to,
                if applied.is_complete() { "" } else { ", but only in part" }
            )
        }
        (Goal::Restore { paths: wanted, from }, _) => {
            format!("restored {part}{} from {}", paths(wanted), applied.sandbox.checkpoint(*from))
        }
        (Goal::Lines(edit), _) => format!("took back {part}{}", edit.describe()),
        (Goal::Redo, Some(moved)) => {
            let what = if applied.steps.is_empty() {
                count(applied.paths.len(), "path")
            } else {
                steps(&applied.steps)
            };
            format!("brought back {part}{what}; {} is at {}", moved.sandbox, moved.to)
        }
        _ => format!(
            "{} put back{}",
            count(applied.paths.len(), "path"),
            if applied.is_complete() { "" } else { ", and not all" }
        ),
    };
    let rejection = applied.run.as_ref().map(|run| format!("{} is rejected: ", run.id));
    let took = applied.moved.as_ref().map(|moved| format!(" ({})", duration(moved.duration_ms as f64)));
    let resumed =
        resumed_from.map(|then| format!(", processes resumed from {} ago", age(then, Timestamp::now())));
    [rejection, Some(deed), took, resumed].into_iter().flatten().collect()
}

fn steps(steps: &[Step]) -> String {
    match steps {
        [only] => format!("{} (step {})", quoted(only), only.step),
        _ => format!("steps {}", first_few(steps.iter().map(|step| step.step), LISTED)),
    }
}

fn quoted(step: &Step) -> String {
    format!("`{}`", Row::plain(&step.line).clip(60))
}

/// Describes the paths that needed special handling, and the paths that were left as they are.
pub fn details(applied: &Applied) -> Vec<String> {
    let asked = Vec::from_iter(applied.kept.iter().filter(|kept| kept.asked).map(|kept| kept.path.clone()));
    let kept = (!asked.is_empty()).then(|| format!("kept {}", paths(&asked)));
    let others = Vec::from_iter(applied.others.iter().filter(|path| !applied.paths.contains(path)).cloned());
    let others = (!others.is_empty())
        .then(|| format!("left {}, which others changed at the same time", paths(&others)));
    let details =
        applied.details.iter().take(4 * LISTED).map(|detail| format!("{}: {}", detail.path, detail.text));
    details
        .chain(applied.processes.describe(["ended", "started again", "could not start again:"]))
        .chain(kept)
        .chain(others)
        .collect()
}

/// Returns the warnings to show in addition to the [`shortfall`].
pub fn warnings(applied: &Applied) -> Vec<String> {
    let Some(Moved { irreversible, contacted, left_alone: left, warnings, .. }) = &applied.moved else {
        return Vec::new();
    };
    let left = Vec::from_iter(
        left.iter().filter(|left| applied.kept.iter().all(|kept| kept.path != left.path)).cloned(),
    );
    let remarks = [
        (!applied.conflicts.is_empty())
            .then(|| format!("overwrote later work in {}", first_few(&applied.conflicts, LISTED))),
        left_alone(&left),
        (!irreversible.is_empty()).then(|| {
            format!(
                "not undone: what {} did elsewhere",
                first_few(irreversible.iter().rev().map(quoted), LISTED)
            )
        }),
        (!contacted.is_empty()).then(|| format!("not undone: {}", connections(contacted))),
    ];
    remarks.into_iter().flatten().chain(warnings.iter().cloned()).collect()
}
