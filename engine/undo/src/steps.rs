//! Lists and shows steps: by number, and with only the changes that belong to each step.

use std::collections::{BTreeSet, HashMap, HashSet};

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::{CheckpointNumber, SessionId, StepNumber};
use belay_base::path::TreePath;
use belay_catalog::checkpoints::{Cause, Checkpoint};
use belay_catalog::runs::Run;
use belay_catalog::steps::{Step, StepState};
use belay_catalog::timeline::Timeline;
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_tree::diff::Diff;
use jiff::Timestamp;
use serde::Serialize;

use crate::change::{Area, Change};
use crate::history::{History, StepStatuses, Stretch};
use crate::own_lines::with_others_edits;
use crate::subject::Subject;

/// A function that returns the diff of the changes that belong to a step.
pub type DiffOf<'a> = dyn Fn(&Step) -> Result<Diff> + 'a;

#[derive(Clone, Debug, Serialize)]
pub struct StepInfo {
    pub step: StepNumber,
    /// The run's id.
    pub run: Option<String>,
    /// The agent's own name for its conversation.
    pub session: Option<String>,
    pub actor: String,
    pub line: String,
    pub state: StepState,
    pub exit_code: Option<i32>,
    pub before: CheckpointNumber,
    pub after: Option<CheckpointNumber>,
    pub undone: bool,
    /// The paths that its undo did not put back.
    pub kept: Vec<KeptPath>,
    pub started_at: Timestamp,
    pub destructive: bool,
    pub irreversible: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct KeptPath {
    #[serde(flatten, serialize_with = "TreePath::as_path_field")]
    pub path: TreePath,
}

/// An agent's conversation.
#[derive(Clone, Debug, Serialize)]
pub struct SessionInfo {
    pub session: String,
    pub actor: String,
    pub steps: usize,
    pub last_step: StepNumber,
    pub last_at: Timestamp,
}

impl SessionInfo {
    /// The sessions that `steps` belong to, the most recently active first.
    pub fn of(steps: &[StepInfo]) -> Vec<Self> {
        let mut all: Vec<Self> = Vec::new();
        for step in steps.iter().rev() {
            let Some(session) = &step.session else { continue };
            match all.iter_mut().find(|own| own.session == *session && own.actor == step.actor) {
                Some(known) => known.steps += 1,
                None => all.push(Self {
                    session: session.clone(),
                    actor: step.actor.clone(),
                    steps: 1,
                    last_step: step.step,
                    last_at: step.started_at,
                }),
            }
        }
        all
    }
}

/// Describes every step of `timeline`, oldest first.
pub fn list_steps(sandbox: &Sandbox, timeline: &Timeline) -> Result<Vec<StepInfo>> {
    let (standing, keys): (_, HashMap<SessionId, String>) =
        (StepStatuses::new(timeline), sandbox.read(|rows| rows.session_keys())?);
    let describe = |step: &Step| StepInfo {
        step: step.step,
        run: step.run.map(|number| sandbox.name.run(number)),
        session: step.session.and_then(|id| keys.get(&id).cloned()),
        actor: step.actor.clone(),
        line: step.line.clone(),
        state: step.state,
        exit_code: step.exit_code,
        before: step.before,
        after: step.after,
        undone: standing.is_undone(step),
        kept: standing.left_by_undo(step).iter().map(|path| KeptPath { path: path.clone() }).collect(),
        started_at: step.started_at,
        destructive: step.destructive,
        irreversible: step.irreversible,
    };
    Ok(timeline.steps.iter().map(describe).collect())
}

pub fn find_step<'a>(sandbox: &Sandbox, timeline: &'a Timeline, number: StepNumber) -> Result<&'a Step> {
    let index = timeline.steps.binary_search_by_key(&number, |step| step.step).map_err(|_| {
        let is_thinned =
            number > StepNumber(0) && timeline.steps.last().is_some_and(|last| number < last.step);
        let why = if is_thinned { "; it was removed with its checkpoints" } else { "" };
        Error::new(ErrorKind::UnknownStep, format!("{} has no step {number}{why}", sandbox.name))
            .with_hint(format!("`belay step ls {}` lists them", sandbox.name))
    })?;
    Ok(&timeline.steps[index])
}

/// The latest run.
/// Given the root of a worktree, the latest run that has a step there or has only read-only steps, if any.
pub fn last_run(sandbox: &Sandbox, worktree: Option<&TreePath>) -> Result<Option<Run>> {
    let Timeline { steps: commands, mut runs, .. } = sandbox.timeline()?;
    let is_here = |run: &Run| {
        let mut steps =
            commands.iter().filter(|step| step.run == Some(run.number) && !step.is_read_only()).peekable();
        steps.peek().is_none() || steps.any(|step| step.footprint.ran_in(worktree))
    };
    Ok(runs.iter().rposition(is_here).map(|index| runs.swap_remove(index)))
}

/// The diff from before the first of `steps` to after the last, without what others changed meanwhile.
pub fn diff_of_steps(sandbox: &Sandbox, timeline: &Timeline, steps: &[&Step]) -> Result<Diff> {
    diff_by(sandbox, &History::new(sandbox, timeline, false)?, steps)
}

/// Calls `work` with a function that returns the diff of one step. The diffs share caches, so this is cheaper than
/// calling [`diff_of_steps`] for each step.
pub fn with_step_diffs<T>(
    sandbox: &Sandbox,
    timeline: &Timeline,
    work: impl FnOnce(&DiffOf) -> Result<T>,
) -> Result<T> {
    let history = History::new(sandbox, timeline, false)?;
    work(&|step| diff_by(sandbox, &history, &[step]))
}

fn diff_by(sandbox: &Sandbox, history: &History, steps: &[&Step]) -> Result<Diff> {
    let stretches = Vec::from_iter(steps.iter().map(|step| history.standing.stretches(step)));
    let from = steps.first().map_or(history.standing.head, |first| first.before);
    let ends = stretches.iter().filter_map(|own| own.last()).map(|last| last.to);
    let to = ends.max_by_key(|to| {
        if let Moment::Checkpoint(number) = to { *number } else { CheckpointNumber(u64::MAX) }
    });
    let mut changes = Vec::new();
    let (mut exact, mut trees, mut outside) = (HashSet::new(), HashSet::new(), BTreeSet::new());
    for (step, stretches) in steps.iter().zip(&stretches) {
        let mut own = history.owned(step, stretches)?.changes;
        for change in &own {
            let place = history.place(change.area);
            match (change.area, &change.subject) {
                (Area::Outside, subject) => {
                    let named =
                        step.outside.iter().flat_map(|own| &own.paths).find(|path| subject.lies_in(path));
                    outside.extend(named.map(|path| place.below(path)));
                }
                (_, Subject::Whole(path, _) | Subject::Git(path, _)) => _ = trees.insert(place.below(path)),
                (_, subject) => exact.extend(subject.files().iter().map(|path| place.below(path))),
            }
        }
        own.sort_by_key(|change| change.round);
        changes.extend(own.into_iter().filter(|_| steps.len() > 1));
    }
    let (mut old, new) =
        (sandbox.view(Moment::Checkpoint(from))?, sandbox.view(to.unwrap_or(Moment::Checkpoint(from)))?);
    if !changes.is_empty() {
        let folders = (0..sandbox.folders().len())
            .map(|index| with_others_edits(index, [old.folder(index), new.folder(index)], &changes));
        old = sandbox.view_with(
            from,
            sandbox.name.checkpoint(from).to_string(),
            folders.collect::<Result<_>>()?,
        )?;
    }
    let mut diff = sandbox.compare(&old, &new)?;
    let is_own = |path: &TreePath| {
        let is_on_disk = sandbox.capabilities().saves_system_files
            && history.directories.iter().all(|mount| !path.starts_with(&mount.place));
        is_on_disk || exact.contains(path) || path.ancestors().any(|above| trees.contains(&above))
    };
    let others =
        Vec::from_iter(diff.files.extract_if(.., |file| !is_own(&file.path) && !is_own(file.source())));
    if !others.is_empty() {
        let above_own: HashSet<TreePath> = diff.files.iter().flat_map(|file| file.path.ancestors()).collect();
        diff.packages.retain(|package| {
            above_own.contains(&package.location)
                || !others.iter().any(|file| file.path.starts_with(&package.location))
        });
    }
    diff.outside = outside.into_iter().map(|path| path.to_string()).collect();
    Ok(diff)
}

/// Finds the step that changed a path. One value answers many questions cheaply.
pub struct Makers<'a> {
    history: History<'a>,
    /// For each step, the highest checkpoint that can hold changes of that step or of an earlier one.
    reach: Vec<CheckpointNumber>,
}

impl<'a> Makers<'a> {
    pub fn new(sandbox: &'a Sandbox, timeline: &'a Timeline) -> Result<Self> {
        let reach = timeline.steps.iter().scan(CheckpointNumber::FIRST, |highest, step| {
            *highest = step.after.unwrap_or(CheckpointNumber(u64::MAX)).max(*highest);
            Some(*highest)
        });
        Ok(Self { history: History::new(sandbox, timeline, false)?, reach: reach.collect() })
    }

    /// The step that changed `path` between a checkpoint and its parent, or between head and the live state.
    pub fn of(&self, at: Moment, path: &TreePath) -> Result<Option<&'a Step>> {
        let (history, timeline) = (&self.history, self.history.standing.timeline);
        let (from, candidates) = match at {
            Moment::Now => (
                history.standing.head,
                timeline.steps.iter().rev().filter(|step| step.is_at_work()).collect(),
            ),
            Moment::Checkpoint(number) => match timeline.checkpoint(number) {
                Some(own @ Checkpoint { parent: Some(parent), .. }) => {
                    (parent.number(), self.running_at(own))
                }
                _ => return Ok(None),
            },
        };
        let is_on_disk = history.sandbox.capabilities().saves_system_files
            && history.directories.iter().all(|mount| !path.starts_with(&mount.place));
        let is_at = |change: &Change| {
            history
                .within(change.area, std::slice::from_ref(path))
                .iter()
                .any(|own| change.subject.lies_in(own))
        };
        for step in candidates.into_iter().filter(|step| !step.is_read_only()) {
            if is_on_disk || history.owned(step, &[Stretch { from, to: at }])?.changes.iter().any(is_at) {
                return Ok(Some(step));
            }
        }
        Ok(None)
    }

    /// The steps whose changes `checkpoint` may hold, the most recently started first.
    fn running_at(&self, checkpoint: &Checkpoint) -> Vec<&'a Step> {
        let (number, time) = (checkpoint.id.number(), checkpoint.created_at);
        let spans = |step: &&Step| match step.after {
            Some(after) => number <= after,
            None => step.ended_at.is_none_or(|end| time < end),
        };
        let is_belays = matches!(checkpoint.cause, Cause::Undo | Cause::Restore);
        let may_be = |step: &&Step| !is_belays && step.before < number && step.started_at < time;
        let first = self.reach.partition_point(|&highest| highest < number);
        self.history.steps()[first..].iter().rev().filter(may_be).filter(spans).collect()
    }
}
