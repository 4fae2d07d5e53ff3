//! The parts of an undo that apply only to a machine: its disk, and the host's edits in its mounts.

use std::collections::{BTreeSet, HashSet};

use belay_base::error::{Error, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_catalog::checkpoints::Cause;
use belay_catalog::moves::{Choice, HeadMove};
use belay_catalog::steps::Step;
use belay_history::host_edits::{Written, note_host_edits};
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_tree::changes::{FileChange, is_noise};
use belay_tree::files::FileKind;
use belay_tree::git::DOT_GIT;
use belay_tree::sqlite::Additions;
use belay_wire::Process;

use crate::files::{FilePlan, check_kept};
use crate::history::{History, Stretch};
use crate::ownership::{Gatherer, Slice, Verdict};
use crate::planner::Rules;
use crate::request::{Conflict, Kept, cannot_keep, refuse};
use crate::subject::Subject;
use crate::target::save_target;

/// The paths to restore on a machine's disk while the machine keeps running.
#[derive(Default)]
pub struct DiskPlan {
    /// The fork that `from` is a checkpoint of, unless it is the machine's own.
    pub fork: Option<Sandbox>,
    pub from: CheckpointNumber,
    pub paths: Vec<TreePath>,
    /// The directories among `paths` whose contents stay.
    pub shallow: Vec<TreePath>,
    pub kept: Vec<Kept>,
}

impl<'a> History<'a> {
    fn since(&self, start: CheckpointNumber) -> Result<Vec<Slice<'a>>> {
        self.slices(Stretch { from: start, to: Moment::Now }, None)
    }

    /// The steps, other than `own`, that are not undone and may have changed something since checkpoint `start`.
    pub(crate) fn other_steps(&self, start: CheckpointNumber, own: &[Step]) -> Vec<&'a Step> {
        let first = own.first().map(|first| first.started_at);
        // Skip a step that began earlier and belongs to no run: it is the command that launched the agent.
        let is_later = |other: &Step| {
            Some(other.started_at) > first
                || (other.run.is_some() && other.after.is_none_or(|after| after > start))
        };
        let has_effect = |other: &Step| {
            !other.is_read_only() && !other.footprint.is_query && other.after != Some(other.before)
        };
        let others = self.steps().iter().filter(|other| own.iter().all(|own| own.id != other.id));
        others
            .filter(|other| is_later(other) && has_effect(other) && !self.standing.is_undone(other))
            .collect()
    }

    /// Whether a rewind to `start` would take back more than the steps in `own`: another step, or an edit in a mount.
    pub(crate) fn has_other_work(&self, start: CheckpointNumber, own: &[Step]) -> Result<bool> {
        if !self.other_steps(start, own).is_empty() {
            return Ok(true);
        }
        for slice in
            self.since(start)?.iter().filter(|slice| !slice.beside.iter().any(|step| own.contains(step)))
        {
            let is_edit = |subject: &Subject| !matches!(subject, Subject::Path(path) if is_noise(path));
            if self
                .changes_in(slice)?
                .iter()
                .any(|change| is_edit(&change.subject) && !self.is_host_edit(slice, change))
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A machine's disk and memory are rewound as a whole, so any step after those in `own` is a conflict.
    pub(crate) fn later_steps_conflict(&self, start: CheckpointNumber, own: &[Step]) -> Option<Conflict> {
        let later = self
            .other_steps(start, own)
            .into_iter()
            .filter(|other| own.iter().any(|own| own.step < other.step));
        let steps = Vec::from_iter(later.map(|step| step.step));
        let reason = "the machine goes back as a whole, and has changed since".to_owned();
        (!steps.is_empty()).then(|| Conflict { path: TreePath::machine_root(), reason, steps })
    }

    /// Plans to reverse what the machine did to its mounts since checkpoint `start`, and to keep the host's edits.
    /// `None` if nothing is to be kept, so that a plain rewind is enough.
    pub(crate) fn plan_mounts(
        &'a self,
        start: CheckpointNumber,
        choice: &Choice,
    ) -> Result<Option<FilePlan>> {
        if self.directories.is_empty() {
            return choice.keep.first().map_or(Ok(None), |path| Err(cannot_keep(path)));
        }
        let slices = self.since(start)?;
        if choice.keep.is_empty() && slices.iter().all(|slice| slice.host_edits.is_empty()) {
            return Ok(None);
        }
        let mut gatherer = Gatherer::default();
        for slice in &slices {
            // An agent on the host writes to the mounted folder directly. Its steps are taken back too.
            let on_host = Vec::from_iter(
                slice.beside.iter().filter(|step| step.footprint.is_beside_machine && step.before >= start),
            );
            for change in self.changes_in(slice)? {
                let mut stays = self.is_host_edit(slice, &change);
                for step in &on_host {
                    stays &= step.footprint.is_complete
                        && !change.is_among(&self.within(change.area, &step.footprint.names))?;
                }
                let place = self.place(change.area);
                gatherer.add(
                    change,
                    if stays { Verdict::Others } else { Verdict::Own(BTreeSet::new()) },
                    &place,
                );
            }
            gatherer.next_slice();
        }
        let owned = gatherer.finish()?;
        if owned.others.is_empty() && choice.keep.is_empty() {
            return Ok(None);
        }
        let rules = Rules { choice: choice.clone(), reason: "belay: undo".to_owned(), ..Rules::default() };
        let mut planner = self.planner(rules, &[])?;
        planner.reverse(owned.changes, Additions::Any)?;
        let plan = FilePlan { others: owned.others, ..self.finish(planner, Vec::new())? };
        check_kept(choice, &plan).map(|()| Some(plan))
    }

    /// Plans to restore the paths on the disk that only the steps in `own` changed.
    /// Paths that other work also changed are kept.
    pub(crate) fn plan_disk(&self, own: &[Step]) -> Result<DiskPlan> {
        let Some(from) = own.first().map(|first| first.before) else { return Ok(DiskPlan::default()) };
        let (mut mine, mut others) = (HashSet::new(), HashSet::new());
        for slice in self.since(from)? {
            let paths = Vec::from_iter(self.on_disk(slice.from, slice.to)?.into_iter().map(|file| file.path));
            let own_count = slice.beside.iter().filter(|step| own.contains(step)).count();
            mine.extend(paths.iter().filter(|_| own_count > 0).cloned());
            others.extend(paths.into_iter().filter(|_| own_count == 0 || own_count < slice.beside.len()));
        }
        let repository = |path: &TreePath| path.ancestors().find(|own| own.name() == DOT_GIT);
        let is_free = |file: &FileChange| {
            mine.contains(&file.path) && !others.contains(&file.path) && repository(&file.path).is_none()
        };
        let all = self.on_disk(from, Moment::Now)?;
        // A directory is restored as a whole, so skip any directory that holds a path which must be kept.
        let held: HashSet<TreePath> =
            all.iter().filter(|file| !is_free(file)).flat_map(|file| file.path.ancestors()).collect();
        let (free, rest): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|file| is_free(file) && !held.contains(&file.path));
        let mut paths = Vec::from_iter(free.into_iter().map(|file| file.path));
        paths.dedup_by(|inner, outer| inner.starts_with(outer));
        let rest = rest.into_iter().filter(|file| mine.contains(&file.path) && file.kind != FileKind::Dir);
        let mut left = Vec::from_iter(rest.map(|file| repository(&file.path).unwrap_or(file.path)));
        left.dedup();
        Ok(DiskPlan {
            shallow: Vec::new(),
            fork: None,
            from,
            paths,
            kept: left.into_iter().map(|path| Kept::new(path, "other work may be in it")).collect(),
        })
    }

    /// The files outside the mounts that differ between `from` and `to`.
    pub fn on_disk(&self, from: CheckpointNumber, to: Moment) -> Result<Vec<FileChange>> {
        let to = if to == Moment::Now && self.is_saved { Moment::Checkpoint(self.standing.head) } else { to };
        let mut files = self
            .sandbox
            .changed_files(&self.sandbox.view(Moment::Checkpoint(from))?, &self.sandbox.view(to)?)?;
        files.retain(|file| {
            !self
                .directories
                .iter()
                .any(|mount| file.path.starts_with(&mount.place) || mount.place.starts_with(&file.path))
        });
        Ok(files)
    }

    /// Whether a process that ran throughout `steps` has ended since. That process may have been their agent.
    pub(crate) fn has_lost_agent(&self, start: CheckpointNumber, steps: &[Step]) -> Result<bool> {
        let end = steps.iter().filter_map(|step| step.after).max().unwrap_or(start);
        let [first, last, now] = [Moment::Checkpoint(start), Moment::Checkpoint(end), Moment::Now]
            .map(|moment| Ok::<_, Error>(self.sandbox.view(moment)?.into_processes()));
        let (last, now) = (last?, now?);
        let is_in = |all: &[Process], one: &Process| {
            all.iter().any(|own| (own.pid, own.started) == (one.pid, one.started))
        };
        Ok(first?.iter().any(|one| is_in(&last, one) && !is_in(&now, one)))
    }
}

/// Returns `wanted` with a target whose mounts keep the host's edits. A machine's supervisor calls this just after
/// it has saved the machine, while the machine is still paused.
pub fn sparing_host_edits(sandbox: &Sandbox, wanted: &HeadMove) -> Result<HeadMove> {
    let plain = HeadMove { spares_host_edits: None, ..wanted.clone() };
    let Some(choice) = &wanted.spares_host_edits else { return Ok(plain) };
    let timeline = sandbox.timeline()?;
    let history = History::new(sandbox, &timeline, true)?;
    let Some(plan) = history.plan_mounts(wanted.target, choice)? else { return Ok(plain) };
    if !plan.findings.conflicts.is_empty() && !choice.overwrite {
        return Err(refuse(&plan.conflicts()));
    }
    let (target, _) = save_target(sandbox, &plan, wanted.target, Cause::Undo, &wanted.actor)?;
    note_host_edits(sandbox, target, &Written::default())?;
    Ok(HeadMove { target, ..plain })
}
