//! Finds the steps that have changed a path, a database or a part of a repository.

use std::collections::{BTreeMap, BTreeSet};

use belay_base::error::Result;
use belay_base::ids::{CheckpointNumber, StepNumber};
use belay_base::path::TreePath;
use belay_catalog::steps::Step;
use belay_history::view::Moment;

use crate::change::{Area, Change};
use crate::history::{History, Stretch};
use crate::planner::Findings;
use crate::subject::Subject;

impl<'a> History<'a> {
    /// The steps, other than `own`, that may have contributed to the reversed changes, each with the paths concerned.
    pub(crate) fn sharers(
        &self,
        findings: &Findings,
        own: &[StepNumber],
    ) -> Vec<(&'a Step, BTreeSet<TreePath>)> {
        let mut paths: BTreeMap<StepNumber, BTreeSet<TreePath>> = BTreeMap::new();
        for ((area, subject), shared) in &findings.reversed {
            for other in shared.iter().filter(|other| !own.contains(other)) {
                paths.entry(*other).or_default().insert(self.place(*area).below(subject.path()));
            }
        }
        self.steps().iter().filter_map(|step| Some((step, paths.remove(&step.step)?))).collect()
    }

    /// The steps that changed one of `subjects` since checkpoint `since` and are not undone.
    /// Skips the steps in `except`.
    pub(super) fn steps_changing(
        &self,
        subjects: &[(Area, &Subject)],
        since: CheckpointNumber,
        except: &[StepNumber],
    ) -> Result<Vec<&'a Step>> {
        let mut steps = Vec::new();
        for step in self
            .steps()
            .iter()
            .filter(|step| step.after.is_none_or(|after| after >= since) && !except.contains(&step.step))
        {
            if !self.standing.is_undone(step) && self.has_changed(step, subjects, since)? {
                steps.push(step);
            }
        }
        Ok(steps)
    }

    /// Whether the step has made a change to one of `subjects` since checkpoint `since`.
    pub(crate) fn has_changed(
        &self,
        step: &Step,
        subjects: &[(Area, &Subject)],
        since: CheckpointNumber,
    ) -> Result<bool> {
        if step.is_read_only() || self.standing.is_launcher(step) {
            return Ok(false);
        }
        let mut stretches = self.standing.stretches(step);
        stretches.retain(|own| own.to != Moment::Checkpoint(since));
        for &(area, subject) in subjects {
            let is_earlier = area == Area::Outside && step.before < since;
            if !is_earlier && self.may_have_changed(step, &stretches, area, subject)? {
                let is_meant = |change: &Change| {
                    subjects
                        .iter()
                        .any(|&(area, subject)| area == change.area && subject.overlaps(&change.subject))
                };
                return Ok(self.owned(step, &stretches)?.changes.iter().any(is_meant));
            }
        }
        Ok(false)
    }

    /// A quick test of whether `step` may have changed `subject`. It ignores what other steps did at the same time.
    fn may_have_changed(
        &self,
        step: &Step,
        stretches: &[Stretch],
        area: Area,
        subject: &Subject,
    ) -> Result<bool> {
        let Area::Saved(index) = area else {
            let mut named = step.outside.iter().flat_map(|own| &own.paths);
            return Ok(named.any(|path| subject.lies_in(path)));
        };
        let is_named = || self.within(area, &step.footprint.names).iter().any(|name| subject.lies_in(name));
        if step.footprint.is_complete && !is_named() {
            return Ok(false);
        }
        for stretch in stretches {
            let Some((old, new)) =
                self.view(Moment::Checkpoint(stretch.from), index)?.zip(self.view(stretch.to, index)?)
            else {
                continue;
            };
            for path in subject.files() {
                match (old.entry(&path)?, new.entry(&path)?) {
                    (Some(old), Some(new)) if old.differs_only_in_times(&new) => {}
                    (Some(old), Some(new))
                        if old.is_dir() && new.is_dir() && matches!(subject, Subject::Path(_)) => {}
                    (None, None) => {}
                    _ => return Ok(true),
                }
            }
        }
        Ok(false)
    }
}
