//! The timeline as an undo needs it: which checkpoints hold each step's changes, and whether those changes are still in
//! the live state.

use std::cell::{OnceCell, RefCell};
use std::collections::{HashMap, HashSet};
use std::num::NonZeroUsize;
use std::sync::Arc;

use belay_base::error::Result;
use belay_base::ids::{CheckpointNumber, StepNumber};
use belay_base::path::TreePath;
use belay_catalog::moves::Rewind;
use belay_catalog::steps::Step;
use belay_catalog::timeline::Timeline;
use belay_history::sandbox::Sandbox;
use belay_history::scan;
use belay_history::tracked::Tracked;
use belay_history::view::Moment;
use belay_tree::view::FolderView;
use lru::LruCache;

const CACHED_VIEWS: NonZeroUsize = NonZeroUsize::new(16).unwrap();

/// Cached views of host directories, keyed by checkpoint number and index.
type Views = LruCache<(CheckpointNumber, usize), Option<Arc<FolderView>>>;

/// A period in which a step ran and no rewind or undo happened. `to` descends from `from`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stretch {
    pub from: CheckpointNumber,
    pub to: Moment,
}

/// Tells which steps are in effect and which are undone. It reads only the timeline, not the store or the live files.
pub struct StepStatuses<'a> {
    pub timeline: &'a Timeline,
    pub head: CheckpointNumber,
    /// Head and all its ancestors.
    lineage: HashSet<CheckpointNumber>,
    /// The checkpoints that an undo left behind only because its result was equal to an earlier checkpoint.
    passed_over: HashSet<CheckpointNumber>,
    /// For each step number, the step's last undo or redo whose checkpoint is in `lineage`.
    last_moves: HashMap<StepNumber, &'a Rewind>,
    launchers: HashSet<StepNumber>,
}

impl<'a> StepStatuses<'a> {
    pub fn new(timeline: &'a Timeline) -> Self {
        Self::at(timeline, timeline.head())
    }

    /// Like [`new`](Self::new), but treats checkpoint `head` as the head.
    pub fn at(timeline: &'a Timeline, head: CheckpointNumber) -> Self {
        let lineage = HashSet::from_iter(timeline.ancestry(head));
        let moves = timeline.rewinds.iter().filter(|own| own.is_in(&lineage));
        let last_moves = moves.flat_map(|own| own.steps.iter().map(move |&step| (step, own))).collect();
        let passed_over = passed_over(timeline, &lineage);
        Self { timeline, head, lineage, passed_over, last_moves, launchers: launchers(&timeline.steps) }
    }

    /// Whether `step` only launched an agent or a shell, whose commands are recorded as separate steps.
    pub(crate) fn is_launcher(&self, step: &Step) -> bool {
        self.launchers.contains(&step.step)
    }

    /// Whether an undo or a rewind has taken `step` back.
    pub fn is_undone(&self, step: &Step) -> bool {
        if step.outside.as_ref().is_some_and(|own| own.is_apply) {
            return self
                .timeline
                .rewinds
                .iter()
                .rfind(|own| own.steps.contains(&step.step))
                .is_some_and(|last| !last.is_redo);
        }
        if let Some(last) = self.last_moves.get(&step.step) {
            return !last.is_redo;
        }
        let (all, is_empty) = (self.stretches(step), |own: &Stretch| own.to == Moment::Checkpoint(own.from));
        let has_no_changes = step.is_read_only() || all.iter().all(is_empty);
        if has_no_changes && self.passed_over.contains(&step.after.unwrap_or(step.before)) {
            // The undo was of other steps, unless it named this one too.
            let last = self.timeline.rewinds.iter().rfind(|own| own.steps.contains(&step.step));
            return last.is_some_and(|last| !last.is_redo);
        }
        match all.iter().all(is_empty) {
            true => all.last().is_none_or(|last| !self.lineage.contains(&last.from)),
            false => self.live_stretches(step).iter().all(is_empty),
        }
    }

    /// The paths that the step's last undo did not put back. Undoing the step again takes back only these paths.
    pub(crate) fn kept_by_undo(&self, step: &Step) -> &'a [TreePath] {
        self.last_moves.get(&step.step).map_or(&[], |last| &last.kept)
    }

    /// The paths that still hold the changes of a step that is undone. Empty for a step that is not undone.
    pub fn left_by_undo(&self, step: &Step) -> &'a [TreePath] {
        if self.is_undone(step) { self.kept_by_undo(step) } else { &[] }
    }

    /// Whether a step that ended by checkpoint `number` was undone or redone after that checkpoint.
    /// Ignores the steps in `except`.
    pub(crate) fn has_reversal_since(&self, number: CheckpointNumber, except: &[Step]) -> bool {
        let earlier = self
            .timeline
            .steps
            .iter()
            .filter(|step| step.after.is_some_and(|after| after <= number) && !except.contains(step));
        earlier.filter_map(|step| self.last_moves.get(&step.step)).any(|own| own.target > number)
    }

    /// The parts of the step's stretches whose changes are in the live state, or were until an undo.
    pub(crate) fn live_stretches(&self, step: &Step) -> Vec<Stretch> {
        let clip = |stretch: Stretch| match stretch.to {
            Moment::Checkpoint(to) if !self.last_moves.contains_key(&step.step) => {
                let end = self.timeline.ancestry(to).find(|number| self.lineage.contains(number));
                end.filter(|&end| end >= stretch.from)
                    .map(|end| Stretch { to: Moment::Checkpoint(end), ..stretch })
            }
            _ => Some(stretch),
        };
        self.stretches(step).into_iter().filter_map(clip).collect()
    }

    /// The periods in which `step` ran, oldest first. A rewind or an undo during the step ends one stretch and starts
    /// another, so its changes are in neither.
    pub(crate) fn stretches(&self, step: &Step) -> Vec<Stretch> {
        let Timeline { steps: commands, rewinds, .. } = self.timeline;
        // If no checkpoint was taken after the step, its changes are in the checkpoint before the next step.
        let later = &commands[commands.partition_point(|other| other.id <= step.id)..];
        let next = |ended| later.iter().find(|next| next.saved && next.started_at > ended);
        let end = match (step.after, step.ended_at) {
            (Some(after), Some(ended)) => Some((after, step.footprint.saved_at.unwrap_or(ended))),
            (_, ended) => ended.and_then(next).map(|next| (next.before, next.started_at)),
        };
        let moves = &rewinds[rewinds.partition_point(|own| own.time < step.started_at)..];
        let (mut stretches, mut from) = (Vec::new(), step.before);
        for moved in moves.iter().take_while(|own| end.is_none_or(|(_, time)| own.time < time)) {
            stretches.push(Stretch { from, to: Moment::Checkpoint(moved.saved) });
            if step.after.is_none() && step.ended_at.is_some_and(|ended| ended < moved.time) {
                return self.sound(stretches);
            }
            from = moved.target;
        }
        stretches
            .push(Stretch { from, to: end.map_or(Moment::Now, |(number, _)| Moment::Checkpoint(number)) });
        self.sound(stretches)
    }

    /// Drops the stretches whose end does not descend from their start. Thinning can cause that, because it replaces
    /// the checkpoints that a move refers to.
    fn sound(&self, mut stretches: Vec<Stretch>) -> Vec<Stretch> {
        stretches.retain(|stretch| self.chain(*stretch).first() == Some(&stretch.from));
        stretches
    }

    /// The checkpoints of a stretch, oldest first.
    pub fn chain(&self, Stretch { from, to }: Stretch) -> Vec<CheckpointNumber> {
        let last = if let Moment::Checkpoint(number) = to { number } else { self.head };
        let mut chain = Vec::from_iter(self.timeline.ancestry(last).take_while(|&number| number >= from));
        chain.reverse();
        chain
    }
}

fn launchers(steps: &[Step]) -> HashSet<StepNumber> {
    let mut by_trace: HashMap<&str, Vec<&Step>> = HashMap::new();
    let mut launchers = HashSet::new();
    for step in steps {
        let wholes =
            [&step.trace_id, &step.outer_trace_id].into_iter().filter_map(|id| by_trace.get(id.as_deref()?));
        let stands_for = |whole: &&&Step| step.is_part_of(whole) && (step.session.is_some() || whole.running);
        launchers.extend(wholes.flatten().filter(stands_for).map(|whole| whole.step));
        if let Some(id) = step.trace_id.as_deref().filter(|_| step.session.is_none()) {
            by_trace.entry(id).or_default().push(step);
        }
    }
    launchers
}

/// A [`StepStatuses`], with the files of each checkpoint and of the live state.
pub struct History<'a> {
    pub sandbox: &'a Sandbox,
    pub standing: StepStatuses<'a>,
    /// The host directories that the sandbox saves, by index.
    pub directories: Vec<Tracked>,
    /// Whether the live state has just been saved as head.
    pub is_saved: bool,
    live: OnceCell<Vec<Arc<FolderView>>>,
    views: RefCell<Views>,
}

impl<'a> History<'a> {
    pub fn new(sandbox: &'a Sandbox, timeline: &'a Timeline, is_saved: bool) -> Result<Self> {
        sandbox.engine.store.open_packs()?;
        Ok(Self {
            sandbox,
            standing: StepStatuses::new(timeline),
            directories: sandbox.current()?.directories(),
            is_saved,
            live: OnceCell::new(),
            views: RefCell::new(LruCache::new(CACHED_VIEWS)),
        })
    }

    pub fn steps(&self) -> &'a [Step] {
        &self.standing.timeline.steps
    }

    /// The live state of each host directory, by index.
    pub fn live(&self) -> Result<&[Arc<FolderView>]> {
        if self.live.get().is_none() {
            let state = self.is_saved.then(|| self.sandbox.state(self.standing.head)).transpose()?;
            let view = |directory: &Tracked| match &state {
                Some(state) => directory.view(&self.sandbox.engine.store, state),
                None => scan::look(self.sandbox, directory),
            };
            let views = self.directories.iter().map(|directory| view(directory).map(Arc::new));
            let _ = self.live.set(views.collect::<Result<_>>()?);
        }
        Ok(self.live.get().map_or(&[], Vec::as_slice))
    }

    /// The host directory in `index` as it was at `at`. `None` if the sandbox did not yet save that directory then.
    pub fn view(&self, at: Moment, index: usize) -> Result<Option<Arc<FolderView>>> {
        let Moment::Checkpoint(number) = at else { return Ok(self.live()?.get(index).cloned()) };
        let read = || {
            let state = self.sandbox.state(number)?;
            let view = || self.directories[index].view(&self.sandbox.engine.store, &state).map(Arc::new);
            let view = (index < state.snapshots().len()).then(view).transpose()?;
            // All versions of a container's layer must lie over the same real files, for their differences to be its own.
            view.map(|view| {
                if view.layer.is_some() { view.over_same_files_as(&self.live()?[index]) } else { Ok(view) }
            })
            .transpose()
        };
        self.views.borrow_mut().try_get_or_insert((number, index), read).cloned()
    }

    /// The paths in a machine's mounts that only the host changed: between a checkpoint and its parent, or between head
    /// and the live state.
    pub fn host_edits(&self, at: Moment) -> Result<Vec<TreePath>> {
        match at {
            _ if !self.sandbox.capabilities().tells_host_edits => Ok(Vec::new()),
            Moment::Checkpoint(number) => self.sandbox.read(|rows| rows.host_edits(number)),
            Moment::Now if self.is_saved => Ok(Vec::new()),
            Moment::Now => self.sandbox.backend.unsaved_host_edits(self.sandbox, self.live()?),
        }
    }
}

/// Finds the checkpoints off the `lineage` that were last left by an undo of some files, and not by a rewind.
fn passed_over(timeline: &Timeline, lineage: &HashSet<CheckpointNumber>) -> HashSet<CheckpointNumber> {
    let (mut passed, mut seen) = (HashSet::new(), HashSet::new());
    for moved in timeline.rewinds.iter().rev() {
        let counts =
            moved.planned.is_some() && (lineage.contains(&moved.target) || passed.contains(&moved.target));
        let left = timeline
            .ancestry(moved.saved)
            .take_while(|number| !lineage.contains(number) && seen.insert(*number));
        passed.extend(left.filter(|_| counts));
    }
    passed
}
