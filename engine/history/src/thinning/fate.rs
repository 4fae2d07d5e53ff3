//! Which checkpoints are worth keeping as they age.

use std::collections::{BTreeSet, HashMap, HashSet};

use belay_base::ids::{CheckpointNumber, RunNumber};
use belay_catalog::checkpoints::{Cause, Checkpoint};
use belay_catalog::retention::Retention;
use belay_catalog::steps::Step;
use belay_catalog::timeline::Timeline;
use jiff::Timestamp;

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
/// How many of the newest checkpoints are protected however full the store is, so that the last steps can be undone.
const NEWEST: usize = 4;

/// How readily a checkpoint is removed, ordered from most protected to least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fate {
    Protected,
    /// Kept unless a new step could not be saved otherwise.
    Wanted,
    /// Kept while the store has room to spare.
    Scheduled,
    Expired,
}

/// When each checkpoint was last used as the state before a command or a rewind.
/// That may be long after the checkpoint was taken.
fn relied_on(timeline: &Timeline) -> HashMap<CheckpointNumber, i64> {
    let steps = timeline.steps.iter().map(|step| (step.started_at.as_second(), step.before));
    let rewinds = timeline.rewinds.iter().flat_map(|rewind| {
        rewind.planned.into_iter().chain([rewind.saved]).map(|number| (rewind.time.as_second(), number))
    });
    steps.chain(rewinds).collect::<BTreeSet<_>>().into_iter().map(|(time, number)| (number, time)).collect()
}

/// Returns a function that gives a time's age in seconds. Only the days that contain one of `times` count, so history
/// does not expire while belay is unused.
fn ages(times: &[i64], now: i64) -> impl Fn(i64) -> i64 + use<> {
    let days = Vec::from_iter(times.iter().map(|time| time.div_euclid(DAY)).collect::<BTreeSet<_>>());
    let active = move |time: i64| match days.binary_search(&time.div_euclid(DAY)) {
        Ok(earlier) => earlier as i64 * DAY + time.rem_euclid(DAY),
        Err(earlier) => earlier as i64 * DAY,
    };
    move |time| (active(now) - active(time)).max(0)
}

/// Returns the fate of each of the timeline's checkpoints, in order.
pub(super) fn judge(
    retention: &Retention,
    timeline: &Timeline,
    in_use: &HashSet<CheckpointNumber>,
    now: Timestamp,
) -> Vec<Fate> {
    let times: Vec<i64> = timeline.checkpoints.iter().map(|one| one.created_at.as_second()).collect();
    let age = ages(&times, now.as_second());
    let last_of = |period: i64| -> HashSet<usize> {
        let by_period: HashMap<i64, usize> =
            times.iter().map(|time| time.div_euclid(period)).zip(0..).collect();
        by_period.into_values().collect()
    };
    let (hourly, daily) = (last_of(HOUR), last_of(DAY));
    // An undo needs both the checkpoint before a command and the checkpoint after it.
    let around = |is_wanted: &dyn Fn(&Step) -> bool| -> HashSet<CheckpointNumber> {
        let commands = timeline.steps.iter().filter(|command| is_wanted(command));
        commands.flat_map(|command| command.after.into_iter().chain([command.before])).collect()
    };
    // A guard's cause is not always `Cause::Rewind`: if nothing had changed, an older checkpoint was reused.
    let guards: HashSet<CheckpointNumber> = timeline
        .rewinds
        .iter()
        .flat_map(|rewind| rewind.planned.into_iter().chain([rewind.saved]))
        .chain(around(&|command| command.destructive))
        .collect();
    let undecided: HashSet<RunNumber> =
        timeline.runs.iter().filter(|run| run.decision.is_none()).map(|run| run.number).collect();
    let steps = around(&|command| command.run.is_some_and(|run| undecided.contains(&run)));
    let relied_on = relied_on(timeline);

    let judge = |(index, checkpoint): (usize, &Checkpoint)| {
        let number = checkpoint.id.number();
        let is_within = |time: i64, count: u32, unit: i64| age(time) < i64::from(count) * unit;
        let (made, used) = (times[index], times[index].max(relied_on.get(&number).copied().unwrap_or(0)));
        let is_guard = checkpoint.cause == Cause::Rewind || guards.contains(&number);
        let newness = times.len() - index;
        if checkpoint.label.is_some()
            || in_use.contains(&number)
            || newness <= NEWEST.min(retention.last as usize)
        {
            Fate::Protected
        } else if newness <= retention.last as usize
            || (is_guard && is_within(used, retention.guard_days, DAY))
            || (steps.contains(&number) && is_within(used, retention.run_days, DAY))
        {
            Fate::Wanted
        } else if is_within(made, retention.all_hours, HOUR)
            || (hourly.contains(&index) && is_within(made, retention.hourly_days, DAY))
            || (daily.contains(&index) && is_within(made, retention.daily_days, DAY))
        {
            Fate::Scheduled
        } else {
            Fate::Expired
        }
    };
    timeline.checkpoints.iter().enumerate().map(judge).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn days_without_a_checkpoint_add_nothing_to_an_age() {
        let (friday, monday) = (100 * DAY + 17 * HOUR, 103 * DAY + 9 * HOUR);
        assert_eq!(ages(&[friday, monday], monday + HOUR)(friday), 17 * HOUR);
        assert_eq!(ages(&[friday], monday + 400 * DAY)(friday), 7 * HOUR);
        assert_eq!(ages(&[friday, monday], friday)(monday), 0);
    }
}
