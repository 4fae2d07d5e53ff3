//! Decides when a watcher takes a checkpoint.

use std::time::{Duration, Instant};

use belay_base::error::Result;
use belay_catalog::checkpoints::Cause;
use belay_catalog::removed;
use belay_directory::ledger::Clock;

use super::service::Service;
use crate::draft::{Draft, Recheck};
use crate::sandbox::Sandbox;
use crate::scan;
use crate::watch_link::{PROBLEM_FILE, Watched, wanted_watch};

const GLANCE: Duration = Duration::from_millis(100);
const LOOK: Duration = Duration::from_millis(500);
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
struct Pace {
    quiet: Duration,
    longest: Duration,
}

const FOLDER: Pace = Pace { quiet: Duration::from_millis(300), longest: Duration::from_secs(5) };
/// A machine is saved less often, because each checkpoint freezes its programs for a moment.
const MACHINE: Pace = Pace { quiet: Duration::from_secs(2), longest: Duration::from_secs(30) };

pub(super) struct Saver<F> {
    sandbox: Sandbox,
    service: Service,
    disk_writes: F,
    /// The clocks of the ledgers and the count of disk writes at the last check.
    seen: (Vec<Clock>, u64),
    /// The times of the first and the last write that are not yet saved.
    burst: Option<(Instant, Instant)>,
    /// When the last attempt to save ended, and how long to rest after it.
    last: (Instant, Duration),
    /// How long to wait after the last attempt before a full walk, and the minimum for that wait.
    idle: (Duration, Duration),
    failure: Option<String>,
    told: Option<String>,
}

impl<F: Fn() -> u64> Saver<F> {
    pub(super) fn new(sandbox: &Sandbox, service: Service, disk_writes: F) -> Self {
        tell(sandbox, None);
        let (seen, last) = (Default::default(), (Instant::now(), Duration::ZERO));
        Self {
            sandbox: sandbox.acting_as("human"),
            service,
            disk_writes,
            seen,
            burst: None,
            last,
            idle: (FIRST_IDLE, FIRST_IDLE),
            failure: None,
            told: None,
        }
    }

    /// Saves after each burst of writes for as long as `goes_on` returns true. Fails once the sandbox is removed.
    pub(super) fn run_while(&mut self, goes_on: impl Fn(Watched) -> bool) -> Result<()> {
        let pace = if self.sandbox.capabilities().saves_processes { MACHINE } else { FOLDER };
        loop {
            if !self.sandbox.directory().exists() {
                return Err(removed());
            }
            match self.look() {
                Ok((wanted, _)) if !goes_on(wanted) => return Ok(()),
                Ok((wanted, is_blind)) => self.save_when_due(&pace, wanted, is_blind),
                Err(error) => {
                    self.sandbox.current()?;
                    self.failure = Some(error.to_string());
                    std::thread::sleep(LOOK);
                }
            }
        }
    }

    /// Returns what should be watched, and whether inotify is unable to watch some of it.
    fn look(&mut self) -> Result<(Watched, bool)> {
        self.sandbox.engine.store.release_packs()?;
        let inability = self.service.with_directories(|all| all.iter().find_map(|one| one.inability.clone()));
        let blind = inability
            .as_ref()
            .ok()
            .and_then(Option::as_ref)
            .map(|why| format!("everything is walked, since {why}"));
        let problem = self.failure.as_ref().map(|why| format!("writes are not being saved: {why}")).or(blind);
        if problem != self.told {
            tell(&self.sandbox, problem.as_deref());
            self.told = problem;
        }
        match wanted_watch(&self.sandbox)? {
            Watched::Nothing => Ok((Watched::Nothing, false)),
            wanted => Ok((wanted, inability?.is_some())),
        }
    }

    /// Checks for writes, and saves when a checkpoint is due. Returns once the time [`LOOK`] has passed.
    fn save_when_due(&mut self, pace: &Pace, wanted: Watched, is_blind: bool) {
        let started = Instant::now();
        while started.elapsed() < LOOK {
            std::thread::sleep(GLANCE);
            let (now, (ended, rest)) = (Instant::now(), self.last);
            let seen =
                (self.service.clocks(), if wanted == Watched::Everything { (self.disk_writes)() } else { 0 });
            if std::mem::replace(&mut self.seen, seen) != self.seen {
                self.burst = Some((self.burst.map_or(now, |(first, _)| first), now));
            }
            let longest = pace.longest.max(rest);
            let is_due = match self.burst {
                _ if is_blind || self.failure.is_some() => now - ended >= longest,
                Some((first, last)) => now - last >= pace.quiet || now - first >= longest,
                None => false,
            };
            let is_idle = !is_due && self.burst.is_none() && now - ended >= self.idle.0;
            if (is_due || is_idle) && wanted != Watched::Nothing {
                let recheck = if is_idle { Recheck::Everything } else { Recheck::Nothing };
                self.failure = self.save(recheck).err().map(|error| error.to_string());
                self.idle = match is_idle {
                    true => {
                        let least = FIRST_IDLE.max(now.elapsed() * WALK_FACTOR);
                        ((self.idle.0 * 2).min(LONGEST_IDLE).max(least), least)
                    }
                    false => (self.idle.1, self.idle.1),
                };
                let rest = if self.failure.is_some() { AFTER_FAILURE } else { now.elapsed() * REST_FACTOR };
                (self.burst, self.last) = (None, (Instant::now(), rest));
            }
        }
    }

    fn save(&self, recheck: Recheck) -> Result<()> {
        let sandbox = &self.sandbox;
        let draft = Draft { recheck, ..Draft::new(Cause::Watch, &sandbox.engine.host.actor) };
        let locked = sandbox.lock()?;
        let wanted = wanted_watch(sandbox)?;
        // Leave an interrupted rewind for a command to complete, because a command can tell the user.
        if wanted == Watched::Nothing || sandbox.journal()?.is_some() {
            return Ok(());
        }
        let is_walk = draft.recheck == Recheck::Everything;
        let may_differ = self.service.with_directories(|all| {
            all.iter().any(|one| one.is_unsaved() || (is_walk && one.is_watched()))
        })?;
        let is_written = wanted == Watched::Everything && (self.disk_writes)() > 0;
        // A capture of processes always makes a checkpoint, so first make sure that something has changed.
        let is_due = match sandbox.capabilities().saves_processes {
            true => is_written || (may_differ && scan::differs_from_head(sandbox, &draft.recheck)?),
            false => may_differ,
        };
        if is_due { locked.backend().capture_as_it_is(&draft, &[]).map(drop) } else { Ok(()) }
    }
}

/// Records or clears the problem that `sandbox show` and the dashboard display. On a full disk even this may fail.
pub(super) fn tell(sandbox: &Sandbox, problem: Option<&str>) {
    let path = sandbox.directory().join(PROBLEM_FILE);
    let _ = problem.map_or_else(|| std::fs::remove_file(&path), |text| std::fs::write(&path, text));
}
