//! A watcher's loop: looks for writes, and takes a checkpoint when the schedule says so.

use std::time::{Duration, Instant};

use belay_base::error::Result;
use belay_catalog::checkpoints::Cause;
use belay_catalog::removed;
use belay_directory::ledger::Clock;

use super::service::Service;
use crate::draft::{Draft, Recheck};
use crate::sandbox::Sandbox;
use crate::scan;
use crate::watch::schedule::{FOLDER, MACHINE, Schedule};
use crate::watch_link::{PROBLEM_FILE, Watched, wanted_watch};

const GLANCE: Duration = Duration::from_millis(100);
const LOOK: Duration = Duration::from_millis(500);

pub(super) struct Saver<F> {
    sandbox: Sandbox,
    service: Service,
    disk_writes: F,
    /// The clocks of the ledgers and the count of disk writes at the last check.
    seen: (Vec<Clock>, u64),
    schedule: Schedule,
    failure: Option<String>,
    told: Option<String>,
}

impl<F: Fn() -> u64> Saver<F> {
    pub(super) fn new(sandbox: &Sandbox, service: Service, disk_writes: F) -> Self {
        tell(sandbox, None);
        let pace = if sandbox.capabilities().saves_processes { MACHINE } else { FOLDER };
        Self {
            sandbox: sandbox.acting_as("human"),
            service,
            disk_writes,
            seen: Default::default(),
            schedule: Schedule::new(pace, Instant::now()),
            failure: None,
            told: None,
        }
    }

    /// Saves after each burst of writes for as long as `goes_on` returns true. Fails once the sandbox is removed.
    pub(super) fn run_while(&mut self, goes_on: impl Fn(Watched) -> bool) -> Result<()> {
        loop {
            if !self.sandbox.directory().exists() {
                return Err(removed());
            }
            match self.look() {
                Ok((wanted, _)) if !goes_on(wanted) => return Ok(()),
                Ok((wanted, is_blind)) => self.save_when_due(wanted, is_blind),
                Err(error) => {
                    self.sandbox.current()?;
                    self.failure = Some(error.to_string());
                    self.schedule.note_failure();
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
    fn save_when_due(&mut self, wanted: Watched, is_blind: bool) {
        let started = Instant::now();
        while started.elapsed() < LOOK {
            std::thread::sleep(GLANCE);
            let now = Instant::now();
            let seen =
                (self.service.clocks(), if wanted == Watched::Everything { (self.disk_writes)() } else { 0 });
            if std::mem::replace(&mut self.seen, seen) != self.seen {
                self.schedule.note_write(now);
            }
            if let Some(recheck) = self.schedule.due(now, is_blind).filter(|_| wanted != Watched::Nothing) {
                self.failure = self.save(recheck.clone()).err().map(|error| error.to_string());
                self.schedule.note_attempt(&recheck, now..Instant::now(), self.failure.is_some());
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
        // Writes to a container's layer are saved with its steps, unless everything is to be watched.
        let skipped = usize::from(wanted == Watched::Mounts && sandbox.backend.container().is_some());
        let may_differ = self.service.with_directories(|all| {
            all.iter().skip(skipped).any(|one| one.is_unsaved() || (is_walk && one.is_watched()))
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
