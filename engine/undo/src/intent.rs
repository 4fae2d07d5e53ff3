//! Finds the steps, or the checkpoint, that a request refers to.

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::{CheckpointNumber, RunNumber, StepNumber};
use belay_base::path::TreePath;
use belay_catalog::moves::Rewind;
use belay_catalog::runs::Run;
use belay_catalog::steps::{Step, StepState};
use belay_history::view::Moment;
use belay_tree::changes::is_noise;

use crate::change::Change;
use crate::history::History;
use crate::lines::LineEdit;
use crate::ownership::Owned;
use crate::processes::{ProcessPlanner, Reversal};
use crate::request::{Fork, Goal, Request};
use crate::restore_paths::real_paths;
use crate::steps::find_step;
use crate::subject::Subject;

pub struct Intent {
    pub method: Method,
    /// The steps to take back, or that a redo brings back. Oldest first.
    pub steps: Vec<Step>,
    pub run: Option<Run>,
    /// For a redo, the move that it reverses.
    pub redoes: Option<Rewind>,
    /// What the user should know about the choice of steps.
    pub notes: Vec<String>,
}

pub enum Method {
    /// The whole sandbox returns to this checkpoint.
    Rewind(CheckpointNumber),
    /// The changes that belong to the steps are reversed.
    Steps,
    /// These paths are restored from checkpoint `from`. Symbolic links in their parent directories are resolved.
    Paths { paths: Vec<TreePath>, from: CheckpointNumber },
    /// Some lines of a file are taken back.
    Lines(Box<LineEdit>),
    /// What an earlier undo, reject or restore changed is reversed.
    Move,
    /// A fork's changes are merged in.
    Merge(Box<Fork>),
    /// A run is rejected, but the live state has none of its changes, so only the decision is recorded.
    Nothing,
}

impl Intent {
    fn new(method: Method, steps: Vec<Step>) -> Self {
        Self { method, steps, run: None, redoes: None, notes: Vec::new() }
    }

    pub fn numbers(&self) -> Vec<StepNumber> {
        self.steps.iter().map(|step| step.step).collect()
    }
}

impl History<'_> {
    /// Finds what `request` refers to. `chosen` holds the step that an earlier plan picked for [`Goal::UndoLast`].
    pub(crate) fn intent(&self, request: &Request, chosen: Option<&[StepNumber]>) -> Result<Intent> {
        let is_whole = self.sandbox.capabilities().saves_processes
            && !request.choice.files_only
            && request.choice.only.is_empty();
        let undo = |steps: Vec<Step>| {
            let start =
                steps.iter().filter_map(|step| Some(self.standing.live_stretches(step).first()?.from)).min();
            Intent::new(start.filter(|_| is_whole).map_or(Method::Steps, Method::Rewind), steps)
        };
        match (&request.goal, chosen) {
            (&Goal::Rewind(target), _) => Ok(Intent::new(Method::Rewind(target), Vec::new())),
            (Goal::Undo(numbers), _) => self.numbered(numbers, is_whole).map(undo),
            (Goal::UndoLast(_), Some(numbers)) => self.numbered(numbers, true).map(undo),
            (Goal::UndoLast(worktree), None) => self
                .last_step(worktree.as_ref(), is_whole)
                .map(|(step, notes)| Intent { notes, ..undo(vec![step]) }),
            (&Goal::Reject(number), _) => self.rejection(number, is_whole),
            (Goal::Restore { paths, from }, _) => Ok(Intent::new(
                Method::Paths { paths: real_paths(self.sandbox, paths, *from)?, from: *from },
                Vec::new(),
            )),
            (Goal::Lines(edit), _) => Ok(Intent::new(Method::Lines(edit.clone()), Vec::new())),
            (Goal::Merge(fork), _) => Ok(Intent::new(Method::Merge(fork.clone()), Vec::new())),
            (Goal::Redo, _) => self.redo().and_then(|intent| match request.choice.keep.first() {
                Some(path) if matches!(intent.method, Method::Rewind(_)) => {
                    Err(crate::request::cannot_keep(path))
                }
                _ => Ok(intent),
            }),
        }
    }

    fn numbered(&self, numbers: &[StepNumber], must_stand: bool) -> Result<Vec<Step>> {
        let mut steps = numbers
            .iter()
            .map(|&number| find_step(self.sandbox, self.standing.timeline, number).cloned())
            .collect::<Result<Vec<_>>>()?;
        steps.sort_by_key(|step| step.step);
        steps.dedup_by_key(|step| step.step);
        let is_gone = |step: &&Step| {
            self.standing.is_undone(step) && (must_stand || self.standing.kept_by_undo(step).is_empty())
        };
        steps.iter().find(is_gone).map_or(Ok(()), |step| Err(already_undone(step)))?;
        Ok(steps)
    }

    /// Finds the last step that can be undone. Also returns notes about the later steps that were skipped.
    fn last_step(&self, worktree: Option<&TreePath>, is_whole: bool) -> Result<(Step, Vec<String>)> {
        let (mut notes, mut elsewhere, mut has_named_mark) = (Vec::new(), None, false);
        for step in self.steps().iter().rev() {
            if step.is_read_only()
                || (!is_whole && self.standing.is_launcher(step))
                || self.standing.is_undone(step)
            {
                continue;
            }
            let (line, number) = (&step.line, step.step);
            if !step.footprint.ran_in(worktree) {
                elsewhere = elsewhere.or(Some(number));
            } else if step.running && step.session.is_none() && !is_whole {
                notes.push(format!("`{line}` is still running, and is left as it is"));
            } else if self.is_target(step, is_whole)? {
                return Ok((step.clone(), notes));
            } else if step.state != StepState::Ended {
                notes.push(format!(
                    "`{line}` (step {number}) has reported no end, and no change is known to be its own"
                ));
            } else if step.irreversible
                && !step.footprint.is_query
                && !std::mem::replace(&mut has_named_mark, true)
            {
                notes.push(format!(
                    "`{line}` changed no file here, and what it did elsewhere cannot be undone"
                ));
            }
        }
        let name = &self.sandbox.name;
        notes.iter().for_each(|note| self.sandbox.engine.reporter.notice(note));
        Err(match elsewhere {
            Some(number) => Error::new(ErrorKind::NothingToUndo, "this worktree has no step to take back")
                .with_hint(format!(
                    "step {number} ran in another one; `belay undo --step {number}` takes that back"
                )),
            None => Error::new(ErrorKind::NothingToUndo, format!("{name} has no step to take back"))
                .with_hint(format!(
                    "`belay rewind {name} --to REF` goes to any checkpoint, and takes back outside edits too"
                )),
        })
    }

    fn is_target(&self, step: &Step, is_whole: bool) -> Result<bool> {
        let stretches = self.standing.live_stretches(step);
        if is_whole && !step.footprint.is_query {
            return Ok(stretches.iter().any(|own| own.to != Moment::Checkpoint(own.from)));
        }
        if !step.footprint.is_query
            && !ProcessPlanner::new(self, Reversal::Undo(std::slice::from_ref(step)))?.plan.is_empty()
        {
            return Ok(true);
        }
        let Owned { changes, unsaved, .. } = self.owned(step, &stretches)?;
        // A server may write its own data while it answers a query. Such writes do not make the query a step to undo.
        let is_users = |change: &Change| matches!(&change.subject, Subject::Path(path) if !is_noise(path));
        let is_undone = |number: &StepNumber| {
            find_step(self.sandbox, self.standing.timeline, *number)
                .is_ok_and(|other| self.standing.is_undone(other))
        };
        for change in changes.iter().filter(|change| !change.shared.iter().any(is_undone)) {
            if (!step.footprint.is_query || is_users(change)) && change.is_real()? {
                return Ok(true);
            }
        }
        Ok(!unsaved.is_empty())
    }

    fn rejection(&self, number: RunNumber, is_whole: bool) -> Result<Intent> {
        let run = self.standing.timeline.runs.iter().find(|run| run.number == number).cloned();
        let run = run.ok_or_else(|| {
            Error::new(ErrorKind::UnknownRun, format!("there is no run {}", self.sandbox.name.run(number)))
        })?;
        if run.missing_steps > 0 {
            let message = format!("{} cannot be taken back: some of its checkpoints were removed", run.id);
            return Err(Error::new(ErrorKind::UnknownRef, message)
                .with_hint("`belay restore` and `belay rewind` return to those that are left"));
        }
        let own =
            self.steps().iter().filter(|step| step.run == Some(number) && !self.standing.is_undone(step));
        let steps = Vec::from_iter(own.cloned());
        let mut has_changes = false;
        for step in steps.iter().filter(|step| !step.is_read_only()) {
            has_changes = has_changes
                || self.sandbox.capabilities().saves_processes && !step.footprint.is_query
                || self.is_target(step, false)?;
        }
        let method = match steps.first().filter(|_| has_changes) {
            None => Method::Nothing,
            Some(first) if is_whole && !self.has_other_work(first.before, &steps)? => {
                Method::Rewind(first.before)
            }
            Some(_) => Method::Steps,
        };
        Ok(Intent { run: Some(run), ..Intent::new(method, steps) })
    }

    fn redo(&self) -> Result<Intent> {
        let name = &self.sandbox.name;
        let last = self.standing.timeline.rewinds.iter().rfind(|own| own.can_redo).ok_or_else(|| {
            Error::new(ErrorKind::NothingToRedo, format!("{name} has no rewind to take back"))
                .with_hint(format!("`belay rewind {name} --to REF` goes to any checkpoint, also a later one"))
        })?;
        let steps = self.steps().iter().filter(|step| last.steps.contains(&step.step)).cloned().collect();
        let method = if last.planned.is_some() { Method::Move } else { Method::Rewind(last.saved) };
        Ok(Intent { redoes: Some(last.clone()), ..Intent::new(method, steps) })
    }
}

pub(crate) fn already_undone(step: &Step) -> Error {
    Error::new(ErrorKind::NothingToUndo, format!("step {} is undone already", step.step))
        .with_hint("`belay step ls` shows which steps are, and `belay redo` brings the last one back")
}
