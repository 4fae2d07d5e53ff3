//! Decides which of the changes that happened while a step ran belong to that step.
//!
//! The step's time is cut into slices wherever another step began or ended, and each changed path in a slice is
//! judged by the first rule of [`Judge::verdict`] that fits.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use belay_base::error::Result;
use belay_base::ids::{CheckpointNumber, StepNumber};
use belay_base::path::TreePath;
use belay_catalog::evidence::Footprint;
use belay_catalog::steps::Step;
use belay_history::outside;
use belay_history::restore::in_use::{has_only_grown, written_since_before};
use belay_history::view::Moment;
use belay_tree::files::LeftOut;
use belay_tree::left_out::LeftOutReason;
use belay_tree::snapshot::{Body, Entry};
use belay_tree::view::FolderView;

use crate::change::{Area, Change};
use crate::history::{History, Stretch};
use crate::subject::Subject;
use crate::worktrees::Versions;

#[derive(Default)]
pub struct Owned {
    pub changes: Vec<Change>,
    /// The sandbox paths that changed while the step ran, but that the step did not change.
    pub others: BTreeSet<TreePath>,
    /// The paths that the step names and that belay does not save.
    pub unsaved: Vec<LeftOut>,
}

pub(crate) enum Verdict {
    /// The change belongs to the step. Holds the other steps that may share it.
    Own(BTreeSet<StepNumber>),
    Others,
}

/// A part of a stretch in which the same steps ran.
pub(crate) struct Slice<'a> {
    pub from: CheckpointNumber,
    pub to: Moment,
    pub beside: Vec<&'a Step>,
    pub host_edits: Vec<TreePath>,
}

/// Collects changes slice by slice. Joins the changes to one subject, unless someone else changed it in between.
#[derive(Default)]
pub(crate) struct Gatherer {
    owned: Owned,
    /// For each subject whose latest change was collected, the index of that change in `owned.changes`.
    latest: HashMap<(Area, Subject), usize>,
    round: usize,
}

impl Gatherer {
    /// Collects `change`, or notes its path as someone else's, as `verdict` says.
    /// `place` is the sandbox path of the change's area.
    pub(crate) fn add(&mut self, change: Change, verdict: Verdict, place: &TreePath) {
        let key = (change.area, change.subject.clone());
        match (verdict, self.latest.get(&key)) {
            (Verdict::Others, _) => {
                self.latest.remove(&key);
                self.owned.others.insert(place.below(change.subject.path()));
            }
            (Verdict::Own(shared), Some(&index)) => {
                let earlier = &mut self.owned.changes[index];
                (earlier.new, earlier.round) = (change.new, self.round);
                earlier.shared.extend(shared);
            }
            (Verdict::Own(shared), None) => {
                self.latest.insert(key, self.owned.changes.len());
                self.owned.changes.push(Change { shared, round: self.round, ..change });
            }
        }
    }

    pub(crate) fn next_slice(&mut self) {
        self.round += 1;
    }

    pub(crate) fn finish(mut self) -> Result<Owned> {
        if self.round > 1 {
            let mut changes = Vec::new();
            for change in self.owned.changes {
                let is_gone_again =
                    matches!(change.subject, Subject::Path(_) | Subject::GitFile(..) | Subject::Whole(..))
                        && match change.entries()? {
                            [Some(old), Some(new)] => old.differs_only_in_times(&new),
                            [old, new] => old.is_none() && new.is_none(),
                        };
                changes.extend((!is_gone_again).then_some(change));
            }
            self.owned.changes = changes;
        }
        Ok(self.owned)
    }
}

impl<'a> History<'a> {
    /// The changes that belong to `step` in `stretches`, which are some or all of that step's stretches.
    pub fn owned(&self, step: &Step, stretches: &[Stretch]) -> Result<Owned> {
        let mut gatherer = Gatherer::default();
        if step.is_read_only() {
            return gatherer.finish();
        }
        let mut slices = Vec::new();
        for &stretch in stretches {
            for slice in self.slices(stretch, Some(step))? {
                slices.push((self.changes_in(&slice)?, slice, stretch.from));
            }
        }
        let is_complete = step.footprint.is_complete
            && self.names_hold(step, slices.iter().flat_map(|(changes, ..)| changes))?;
        let (logs, mut last_stretch) = (OnceCell::new(), None);
        for (changes, slice, stretch) in slices {
            // A rewind or an undo lies between two stretches and is not the step's, so do not join changes across it.
            if last_stretch.replace(stretch) != Some(stretch) {
                gatherer.latest.clear();
            }
            let links = self.links_named(&step.footprint, &changes)?;
            let judge = Judge {
                history: self,
                step,
                is_complete,
                slice: &slice,
                links,
                logs: &logs,
                git: Default::default(),
            };
            for change in changes {
                let (verdict, place) = (judge.verdict(&change)?, self.place(change.area));
                gatherer.add(change, verdict, &place);
            }
            gatherer.next_slice();
        }
        let mut owned = gatherer.finish()?;
        owned.changes.extend(self.outside_changes(step)?);
        owned.unsaved = self.unsaved_names(step, stretches)?;
        Ok(owned)
    }

    /// The sandbox path of an area's root.
    pub fn place(&self, area: Area) -> TreePath {
        if let Area::Saved(index) = area {
            self.directories[index].place.clone()
        } else {
            TreePath::machine_root()
        }
    }

    /// Makes sandbox paths relative to an area's root.
    /// A path above the area becomes the root, and unrelated paths are dropped.
    pub fn within(&self, area: Area, paths: &[TreePath]) -> Vec<TreePath> {
        let place = self.place(area);
        let is_absolute = |path: &TreePath| path.as_bytes().starts_with(b"/");
        let alike = paths.iter().filter(|path| is_absolute(path) == is_absolute(&place));
        alike
            .filter_map(|path| {
                path.strip_prefix(&place).or_else(|| place.starts_with(path).then(TreePath::default))
            })
            .collect()
    }

    pub(crate) fn changes_in(&self, slice: &Slice) -> Result<Vec<Change>> {
        let mut changes = Vec::new();
        for index in 0..self.directories.len() {
            if let Some((old, new)) =
                self.view(Moment::Checkpoint(slice.from), index)?.zip(self.view(slice.to, index)?)
            {
                self.sandbox.engine.reporter.check_cancelled()?;
                changes.extend(Change::all(Area::Saved(index), &old, &new, false)?);
            }
        }
        Ok(changes)
    }

    /// Cuts `stretch` into slices, oldest first. Each slice's `beside` lists the steps that ran in it, except `own`.
    pub(crate) fn slices(&self, stretch: Stretch, own: Option<&Step>) -> Result<Vec<Slice<'a>>> {
        let chain = self.standing.chain(stretch);
        let ends = chain.iter().skip(1).map(|&number| Moment::Checkpoint(number));
        let ends = ends.chain((stretch.to == Moment::Now).then_some(Moment::Now));
        let last = chain.last().copied().unwrap_or(stretch.from);
        // Each step that ran during the stretch, with the states that were reached while it ran.
        let mut beside: Vec<(&Step, HashSet<Moment>)> = Vec::new();
        for other in self.steps().iter().filter(|other| own.is_none_or(|own| own.id != other.id)) {
            let may_overlap = other.after.is_none_or(|after| after > stretch.from)
                && (other.before <= last || other.after.is_none());
            if may_overlap
                && !other.is_read_only()
                && !self.standing.is_launcher(other)
                && own.is_none_or(|own| !own.is_part_of(other))
            {
                let reached = self.standing.stretches(other).into_iter().flat_map(|own| {
                    let saved = self.standing.chain(own).into_iter().skip(1).map(Moment::Checkpoint);
                    saved.chain((own.to == Moment::Now).then_some(Moment::Now))
                });
                beside.push((other, reached.collect()));
            }
        }
        let mut slices: Vec<Slice> = Vec::new();
        for (&from, to) in chain.iter().zip(ends) {
            let running = Vec::from_iter(
                beside.iter().filter(|(_, reached)| reached.contains(&to)).map(|(other, _)| *other),
            );
            let host_edits = self.host_edits(to)?;
            let begins_unattended = own
                .into_iter()
                .chain(running.iter().copied())
                .any(|step| step.footprint.unattended_from == Some(from));
            match slices.last_mut() {
                Some(last)
                    if last.beside == running
                        && last.host_edits.is_empty()
                        && host_edits.is_empty()
                        && !begins_unattended =>
                {
                    last.to = to
                }
                _ => slices.push(Slice { from, to, beside: running, host_edits }),
            }
        }
        Ok(slices)
    }

    /// Whether the paths that the step names can be trusted. False if a path goes through a symbolic link, or if the
    /// step seems to have run in a different directory than was assumed.
    fn names_hold<'c>(&self, step: &Step, changes: impl Iterator<Item = &'c Change> + Clone) -> Result<bool> {
        for index in 0..self.directories.len() {
            let (area, names) = (Area::Saved(index), self.within(Area::Saved(index), &step.footprint.names));
            let Some(before) =
                self.view(Moment::Checkpoint(step.before), index)?.filter(|_| !names.is_empty())
            else {
                continue;
            };
            let here = || changes.clone().filter(|change| change.area == area).map(|change| &change.subject);
            for name in &names {
                // Only a machine needs this check. On the host, symbolic links were resolved when the step began.
                for path in name.ancestors().filter(|_| self.sandbox.capabilities().isolates_programs) {
                    if matches!(before.entry(&path)?, Some(Entry { body: Body::Symlink(_), .. })) {
                        return Ok(false);
                    }
                }
                let is_namesake = |subject: &Subject| {
                    subject.path().parts().any(|part| part == name.name())
                        && !names.iter().any(|name| subject.lies_in(name))
                };
                if !here().any(|subject| subject.lies_in(name)) && here().any(is_namesake) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// The groups of hard links that the step has changed through one of their names.
    fn links_named(&self, footprint: &Footprint, changes: &[Change]) -> Result<HashSet<TreePath>> {
        let mut links = HashSet::new();
        for change in changes.iter().filter(|_| !footprint.names.is_empty()) {
            if change.is_among(&self.within(change.area, &footprint.names))? {
                links.extend(link_groups(change)?);
            }
        }
        Ok(links)
    }

    fn outside_changes(&self, step: &Step) -> Result<Vec<Change>> {
        let (Some(outside), engine) = (&step.outside, &self.sandbox.engine) else { return Ok(Vec::new()) };
        let old = Arc::new(FolderView::of_outside(&engine.store, outside.before)?);
        let new = match outside.after {
            Some(after) => FolderView::of_outside(&engine.store, after)?,
            None => outside::look(self.sandbox, &outside.paths)?,
        };
        let mut changes = Change::all(Area::Outside, &old, &Arc::new(new), false)?;
        changes.retain(|change| outside.paths.iter().any(|path| change.subject.lies_in(path)));
        Ok(changes)
    }

    fn unsaved_names(&self, step: &Step, stretches: &[Stretch]) -> Result<Vec<LeftOut>> {
        let mut unsaved = Vec::new();
        for index in (0..self.directories.len()).filter(|_| !step.footprint.names.is_empty()) {
            let Some(view) = stretches.last().map(|last| self.view(last.to, index)).transpose()?.flatten()
            else {
                continue;
            };
            for name in self.within(Area::Saved(index), &step.footprint.names) {
                let unknown = view.snapshot.left_out.iter().find(|(path, _)| name.starts_with(path));
                let reason = unknown
                    .map(|(_, why)| *why)
                    .filter(|why| !matches!(why, LeftOutReason::Cache | LeftOutReason::Special));
                unsaved.extend(
                    reason.map(|reason| LeftOut { path: self.directories[index].place.below(&name), reason }),
                );
            }
        }
        Ok(unsaved)
    }
}

fn link_groups(change: &Change) -> Result<impl Iterator<Item = TreePath> + use<>> {
    let group = |entry: Entry| if let Body::File { link, .. } = entry.body { link } else { None };
    Ok(change.entries()?.into_iter().flatten().filter_map(group))
}

/// Decides which changes in one slice belong to one step.
struct Judge<'a> {
    history: &'a History<'a>,
    step: &'a Step,
    /// Whether the step changes only the paths that it names.
    is_complete: bool,
    slice: &'a Slice<'a>,
    links: HashSet<TreePath>,
    logs: &'a OnceCell<Vec<TreePath>>,
    git: Versions,
}

impl Judge<'_> {
    fn verdict(&self, change: &Change) -> Result<Verdict> {
        let (history, footprint) = (self.history, &self.step.footprint);
        let is_named_by = |step: &Step| change.is_among(&history.within(change.area, &step.footprint.names));
        let is_unattended =
            |step: &Step| step.footprint.unattended_from.is_some_and(|from| self.slice.from >= from);
        if !footprint.is_beside_machine && history.is_host_edit(self.slice, change) {
            return Ok(Verdict::Others);
        }
        let is_named = is_named_by(self.step)?
            || (!self.links.is_empty() && link_groups(change)?.any(|group| self.links.contains(&group)));
        if !is_named && (self.is_complete || is_unattended(self.step)) {
            return Ok(Verdict::Others);
        }
        let mut shared = BTreeSet::new();
        for &other in &self.slice.beside {
            let is_named_too = is_named_by(other)?;
            // If both steps name the path, the one that began later or ended sooner more likely made the change.
            if is_named_too && other.footprint.is_complete && (!is_named || self.step.ran_in_background()) {
                return Ok(Verdict::Others);
            }
            match [self.step, other].map(|step| self.is_in_worktree_of(step, change)) {
                [false, true] if !is_named && !other.footprint.is_complete => return Ok(Verdict::Others),
                [true, false] if !is_named_too => {}
                _ if !is_named_too
                    && (is_named || self.git.is_another_worktrees(history, other, change)?) => {}
                _ if is_named_too
                    || !(other.footprint.is_complete || other.footprint.is_query || is_unattended(other)) =>
                {
                    shared.insert(other.step);
                }
                _ => {}
            }
        }
        if !is_named && (self.git.is_another_worktrees(history, self.step, change)? || self.is_log(change)?) {
            return Ok(Verdict::Others);
        }
        Ok(Verdict::Own(shared))
    }

    /// Whether `change` is in a worktree that `step` ran in. Considers only the worktrees of this slice's steps, and is
    /// true if none of them holds the change.
    fn is_in_worktree_of(&self, step: &Step, change: &Change) -> bool {
        let all =
            self.slice.beside.iter().copied().chain([self.step]).flat_map(|step| &step.footprint.worktrees);
        let holding = all
            .filter_map(|worktree| worktree.root.as_ref())
            .filter(|root| change.subject.path().starts_with(root));
        let deepest = holding
            .max_by_key(|root| root.as_bytes().len())
            .filter(|_| change.subject.repository().is_none());
        deepest.is_none_or(|deepest| {
            step.footprint.worktrees.iter().any(|own| own.root.as_ref() == Some(deepest))
        })
    }

    fn is_log(&self, change: &Change) -> Result<bool> {
        let Subject::Path(path) = &change.subject else { return Ok(false) };
        let logs = self.logs.get_or_init(|| match self.step.after {
            Some(_) => self.step.footprint.logs.clone(),
            None => written_since_before(self.history.sandbox, self.step.started_at),
        });
        if !logs.contains(&self.history.place(change.area).below(path)) || path.name().ends_with(b".aof") {
            return Ok(false);
        }
        let [old, new] = change.entries()?;
        has_only_grown((&change.old, old), (&change.new, new))
    }
}

impl History<'_> {
    pub(crate) fn is_host_edit(&self, slice: &Slice, change: &Change) -> bool {
        let (place, paths) = (self.place(change.area), change.subject.files());
        let is_hosts =
            |path: &TreePath| slice.host_edits.iter().any(|top| place.below(path).starts_with(top));
        let has_changed = |path: &&TreePath| change.old.entry(path).ok() != change.new.entry(path).ok();
        !slice.host_edits.is_empty() && paths.iter().filter(has_changed).all(is_hosts)
    }
}
