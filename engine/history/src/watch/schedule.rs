//! Decides when a watcher takes a checkpoint. It is told the time, and reads no clock.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::draft::Recheck;

/// If writing never stops, or inotify cannot report it, saving takes at most about `1 / REST_FACTOR` of the time.
const REST_FACTOR: u32 = 10;
const AFTER_FAILURE: Duration = Duration::from_secs(10);
/// A full walk finds the few writes that inotify cannot see. The first walk comes when writing has paused for this
/// long, and the wait doubles after each walk.
const FIRST_IDLE: Duration = Duration::from_secs(5);
const LONGEST_IDLE: Duration = Duration::from_secs(3600);
/// Full walks take at most about `1 / WALK_FACTOR` of the time.
const WALK_FACTOR: u32 = 100;

/// A checkpoint is taken when writing has paused for `quiet`, or has gone on for `longest`.
pub(super) struct Pace {
    quiet: Duration,
    longest: Duration,
}

pub(super) const FOLDER: Pace = Pace { quiet: Duration::from_millis(300), longest: Duration::from_secs(5) };
/// A machine is saved less often, because each checkpoint freezes its programs for a moment.
pub(super) const MACHINE: Pace = Pace { quiet: Duration::from_secs(2), longest: Duration::from_secs(30) };

pub(super) struct Schedule {
    pace: Pace,
    /// The times of the first and the last write that are not yet saved.
    burst: Option<(Instant, Instant)>,
    /// When the last attempt to save ended.
    last_attempt: Instant,
    has_failed: bool,
    /// How long to rest after the last attempt, if writing does not pause.
    rest: Duration,
    /// How long to wait after the last attempt before a full walk.
    wait_for_walk: Duration,
    /// What `wait_for_walk` returns to after a write.
    least_wait_for_walk: Duration,
}

impl Schedule {
    pub(super) fn new(pace: Pace, now: Instant) -> Self {
        Self {
            pace,
            burst: None,
            last_attempt: now,
            has_failed: false,
            rest: Duration::ZERO,
            wait_for_walk: FIRST_IDLE,
            least_wait_for_walk: FIRST_IDLE,
        }
    }

    pub(super) fn note_write(&mut self, now: Instant) {
        self.burst = Some((self.burst.map_or(now, |(first, _)| first), now));
    }

    pub(super) fn note_failure(&mut self) {
        self.has_failed = true;
    }

    /// If a checkpoint is due, returns what its scan should look at. `is_blind` means that writes may go unreported.
    pub(super) fn due(&self, now: Instant, is_blind: bool) -> Option<Recheck> {
        let (rested, longest) = (now - self.last_attempt, self.pace.longest.max(self.rest));
        let is_due = match self.burst {
            _ if is_blind || self.has_failed => rested >= longest,
            Some((first, last)) => now - last >= self.pace.quiet || now - first >= longest,
            None => false,
        };
        let is_idle = self.burst.is_none() && rested >= self.wait_for_walk;
        if is_due { Some(Recheck::Nothing) } else { is_idle.then_some(Recheck::Everything) }
    }

    /// Records an attempt to save, which ran for the time `during`.
    pub(super) fn note_attempt(&mut self, recheck: &Recheck, during: Range<Instant>, has_failed: bool) {
        let took = during.end - during.start;
        if *recheck == Recheck::Everything {
            self.least_wait_for_walk = FIRST_IDLE.max(took * WALK_FACTOR);
            self.wait_for_walk = (self.wait_for_walk * 2).min(LONGEST_IDLE).max(self.least_wait_for_walk);
        } else {
            self.wait_for_walk = self.least_wait_for_walk;
        }
        self.rest = if has_failed { AFTER_FAILURE } else { took * REST_FACTOR };
        (self.burst, self.last_attempt, self.has_failed) = (None, during.end, has_failed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(100);

    /// A folder's watcher, in a time that counts tenths of a second.
    #[derive(Default)]
    struct Watcher {
        save_takes: u32,
        is_blind: bool,
        fails: bool,
    }

    impl Watcher {
        /// Returns when each save before the time `end` began, and whether it was a full walk.
        fn saves(&self, end: u32, is_written_at: impl Fn(u32) -> bool) -> Vec<(u32, bool)> {
            let (start, mut tick, mut saves) = (Instant::now(), 0, Vec::new());
            let mut schedule = Schedule::new(FOLDER, start);
            while tick < end {
                let now = start + TICK * tick;
                if is_written_at(tick) {
                    schedule.note_write(now);
                }
                if let Some(recheck) = schedule.due(now, self.is_blind) {
                    saves.push((tick, recheck == Recheck::Everything));
                    schedule.note_attempt(&recheck, now..now + TICK * self.save_takes, self.fails);
                    tick += self.save_takes;
                }
                tick += 1;
            }
            saves
        }
    }

    #[test]
    fn a_burst_of_writes_is_saved_once_when_it_pauses() {
        assert_eq!(Watcher::default().saves(40, |tick| (5..=20).contains(&tick)), [(23, false)]);
    }

    #[test]
    fn endless_writing_is_saved_every_five_seconds_or_less_often_if_saving_is_slow() {
        assert_eq!(Watcher::default().saves(120, |_| true), [(50, false), (101, false)]);
        assert_eq!(
            Watcher { save_takes: 20, ..Watcher::default() }.saves(300, |_| true),
            [(50, false), (271, false)]
        );
    }

    #[test]
    fn idle_walks_come_ever_more_rarely_until_something_is_written() {
        let saves = Watcher::default().saves(460, |tick| tick == 400);
        assert_eq!(saves, [(50, true), (150, true), (350, true), (403, false), (453, true)]);
    }

    #[test]
    fn a_watcher_that_sees_no_writes_saves_by_the_clock() {
        assert_eq!(
            Watcher { is_blind: true, ..Watcher::default() }.saves(120, |_| false),
            [(50, false), (100, false)]
        );
    }

    #[test]
    fn after_a_failure_writes_wait_for_the_next_try() {
        let saves = Watcher { fails: true, ..Watcher::default() }.saves(150, |tick| tick % 10 == 0);
        assert_eq!(saves, [(3, false), (103, false)]);
    }
}
