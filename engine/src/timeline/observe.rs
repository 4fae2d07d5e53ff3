//! Gathers the evidence about a step when it starts and ends, and closes the steps whose end nobody will report.

use std::collections::BTreeSet;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_base::processes::{
    Process, {self},
};
use belay_directory::writers::{
    OpenForWriting, {self},
};
use belay_store::lock::Lock;
use jiff::Timestamp;

use super::{Command, Footprint, StepState};
use crate::folder::outside::{NotSaved, Outside};
use crate::sandbox::Sandbox;
use crate::step::Beginning;

pub(crate) struct Start {
    pub(super) footprint: Footprint,
    pub(super) outside: Option<Outside>,
    /// Protects the data saved for `outside` from garbage collection until the step's row refers to it.
    _lease: Option<Lock>,
}

/// The values to write to a step's row when the step ends or moves to the background.
pub(crate) struct Ending {
    /// When the step ended. `None` while it continues in the background.
    pub(super) ended: Option<Timestamp>,
    pub(super) state: StepState,
    pub(super) exit_code: Option<i32>,
    pub(super) after: Option<u64>,
    pub(super) footprint: Footprint,
    pub(super) outside: Option<Outside>,
    pub(super) processes: Vec<Process>,
    /// Whether to write a log entry. A step's end is logged only once, when its caller moves on.
    pub(super) is_logged: bool,
    _lease: Option<Lock>,
}

impl Ending {
    /// Marks `step` as running in the background for as long as one of `processes` runs. If `processes` is empty, the
    /// step lasts until its agent stops.
    pub(crate) fn in_background(step: &Command, processes: Vec<Process>) -> Self {
        Self {
            ended: None,
            state: StepState::Background,
            exit_code: step.exit_code,
            after: None,
            footprint: Footprint { is_background: true, ..step.footprint.clone() },
            outside: step.outside.clone(),
            processes,
            is_logged: !step.ran_in_background(),
            _lease: None,
        }
    }

    /// Marks `step` as unattended after checkpoint `number`. From then on, the step owns only the paths that it names.
    pub(crate) fn unattended(step: &Command, number: u64) -> Self {
        let mut ending = Self::in_background(step, step.processes.clone());
        ending.footprint.unattended_from.get_or_insert(number);
        ending
    }

    #[must_use]
    pub(crate) fn with_exit_code(self, exit_code: Option<i32>) -> Self {
        Self { exit_code, ..self }
    }
}

impl Sandbox {
    /// The files that are open for writing in processes that started before `time`.
    pub(crate) fn written_since_before(&self, time: Timestamp) -> Vec<TreePath> {
        let is_older =
            |open: &OpenForWriting| Process::find(open.pid).is_some_and(|own| own.started_before(time));
        let mut paths = BTreeSet::new();
        for folder in self.spec.folders() {
            let open = writers::survey(folder.spec.root.path()).open;
            paths.extend(open.into_iter().filter(is_older).map(|open| folder.place.below(&open.path)));
        }
        paths.into_iter().collect()
    }

    pub(crate) fn observe_start(&self, beginning: &Beginning) -> Start {
        let (mut footprint, named) = self.footprint(beginning.targets, beginning.is_on_host);
        if named.is_empty() || !beginning.checkpoint || self.folder().is_none() {
            return Start { footprint, outside: None, _lease: None };
        }
        let (is_everything, unsaved) = (!beginning.targets.has_other_effects, &mut footprint.unsaved_outside);
        let (outside, _lease) =
            self.save_outside(|| Outside::begin(&self.engine, &named, is_everything, unsaved));
        Start { footprint, outside, _lease }
    }

    /// Gathers the evidence at the end of `step`. `after` is the checkpoint that has just been saved for the step.
    pub(crate) fn observe_end(
        &self,
        step: &Command,
        state: StepState,
        ended: Timestamp,
        after: Option<u64>,
    ) -> Ending {
        let after = after.filter(|_| step.saved);
        let mut footprint = Footprint { saved_at: after.map(|_| Timestamp::now()), ..step.footprint.clone() };
        if after.is_some_and(|after| after != step.before) && !footprint.is_complete {
            footprint.logs = self.written_since_before(step.started_at);
        }
        let (outside, _lease) =
            step.outside.as_ref().map(|own| self.save_outside(|| own.end(&self.engine))).unwrap_or_default();
        if let (Some(before), None) = (&step.outside, &outside) {
            let unsaved = |path| (TreePath::machine_root().below(path), NotSaved::TooLarge);
            footprint.unsaved_outside.extend(before.paths.iter().map(unsaved));
        }
        let is_reported = state != StepState::Unknown || (step.running && step.session.is_none());
        let (exit_code, is_logged) = (step.exit_code, is_reported && !step.ran_in_background());
        Ending {
            ended: Some(ended),
            state,
            exit_code,
            after,
            footprint,
            outside,
            processes: Vec::new(),
            is_logged,
            _lease,
        }
    }

    /// Saves the paths outside the folder with `save`.
    /// A failure is only reported: the sandbox itself is saved, so the step can go ahead.
    fn save_outside(
        &self,
        save: impl FnOnce() -> Result<Option<Outside>>,
    ) -> (Option<Outside>, Option<Lock>) {
        let reporter = &*self.engine.reporter;
        let saved = self.engine.store.lease(reporter).and_then(|lease| Ok((save()?, Some(lease))));
        saved
            .inspect_err(|error| {
                reporter.notice(&format!("what this step changes outside the folder is not saved: {error}"))
            })
            .unwrap_or_default()
    }

    /// The host's processes that a step has started and that still run.
    pub(crate) fn left_running(&self, step: &Command) -> Vec<Process> {
        processes::started_since(step.started_at, step.waiter, &self.host_paths(), &self.engine.host.program)
    }

    /// Takes a checkpoint with `save`, and records it as the end of the open steps whose processes had already ended.
    pub(crate) fn closing_steps(&self, save: impl FnOnce() -> Result<u64>) -> Result<u64> {
        let (open, now) = (self.open_commands()?, Timestamp::now());
        let number = save()?;
        for step in open {
            let ending = match step.state {
                StepState::Ended | StepState::Unknown => {
                    self.observe_end(&step, step.state, now, Some(number))
                }
                // The user who started this step by hand has moved on to other work.
                StepState::Background
                    if step.session.is_none() && step.footprint.unattended_from.is_none() =>
                {
                    Ending::unattended(&step, number)
                }
                _ => continue,
            };
            self.end_if_open(&step, &ending)?;
        }
        Ok(number)
    }

    /// Records the end of `step`, unless another process has recorded it meanwhile.
    pub(crate) fn end_if_open(&self, step: &Command, ending: &Ending) -> Result<()> {
        self.engine.store.write(|db| {
            let is_open = db
                .prepare_cached("SELECT 1 FROM commands WHERE id = ? AND ended_at IS NULL")?
                .exists([step.id])?;
            if is_open { self.end_command(db, step.id, ending) } else { Ok(()) }
        })
    }
}
