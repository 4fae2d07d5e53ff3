//! Plans the undo of steps, and warns where their changes are in doubt.

use std::collections::BTreeSet;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::path::TreePath;
use belay_base::words::first_few;
use belay_catalog::steps::{Step, StepState};
use belay_tree::left_out::LeftOutReason;
use belay_tree::sqlite::Additions;
use bstr::ByteSlice;

use super::{FilePlan, LISTED};
use crate::change::Change;
use crate::history::History;
use crate::intent::already_undone;
use crate::planner::Rules;
use crate::request::Kept;
use crate::subject::Subject;

impl<'a> History<'a> {
    pub(super) fn plan_steps(&'a self, rules: Rules, steps: &[Step], must_change: bool) -> Result<FilePlan> {
        let outside_paths =
            Vec::from_iter(steps.iter().flat_map(|step| &step.outside).flat_map(|own| own.paths.clone()));
        let mut planner = self.planner(rules, &outside_paths)?;
        let (mut others, mut warnings, mut may_lose_edits, mut has_changes) =
            (BTreeSet::new(), Vec::new(), false, false);
        let mut spared = Vec::new();
        for step in steps.iter().rev() {
            let mut owned = self.owned(step, &self.standing.live_stretches(step))?;
            if self.standing.is_undone(step) {
                owned.changes = self.among(owned.changes, self.standing.kept_by_undo(step))?;
            }
            if !owned.changes.is_empty() {
                let paths = BTreeSet::from_iter(owned.changes.iter().map(|change| planner.shown(change)));
                let is_stopped = step.is_at_work() && self.sandbox.backend.container().is_some();
                warnings.extend(doubt_about(step, &paths).filter(|_| !is_stopped));
                warnings.extend(self.databases_in_use(step, &owned.changes)?);
                warnings.extend(self.mixed_copies(step, &owned.changes));
                may_lose_edits |= !step.saved
                    || (step.state != StepState::Ended && !step.footprint.is_complete && !is_stopped);
            }
            warnings.extend(
                step.footprint.unsaved_outside.iter().map(|(path, why)| {
                    format!("{path} is outside the folder and was not saved, since {why}")
                }),
            );
            has_changes |= !owned.changes.is_empty() || !owned.unsaved.is_empty();
            others.extend(owned.others);
            let unsaved = owned.unsaved.into_iter().filter(|left| left.reason != LeftOutReason::Discarded);
            unsaved.for_each(|left| planner.keep(Kept::unsaved(left.path, left.reason)));
            let (is_idle, known) = (owned.changes.is_empty(), planner.findings.chosen);
            planner.reverse(owned.changes, additions_of(step))?;
            spared.extend((!is_idle && planner.findings.chosen == known).then_some(step.step));
        }
        let mut plan = self.finish(planner, outside_paths)?;
        let is_idle = plan.findings.reversed.is_empty()
            && plan.findings.conflicts.is_empty()
            && plan.findings.kept.is_empty();
        match steps {
            _ if !must_change => {}
            [first, ..] if is_idle && steps.iter().all(|step| self.standing.is_undone(step)) => {
                return Err(already_undone(first));
            }
            _ if !has_changes => return Err(self.no_changes(steps)),
            _ if !is_idle => {}
            _ if plan.findings.occupied.is_empty() => {
                warnings.push("its changes were gone already, so no file changes".to_owned());
            }
            _ => warnings.extend(
                plan.findings
                    .occupied
                    .iter()
                    .map(|path| format!("{path} stays, since others have put files in it")),
            ),
        }
        let own = Vec::from_iter(steps.iter().map(|step| step.step));
        warnings.extend(self.sharers(&plan.findings, &own).into_iter().map(|(other, paths)| {
            format!(
                "`{}` (step {}) ran at the same time, and may have changed {} too",
                other.line,
                other.step,
                first_few(paths, LISTED)
            )
        }));
        plan.may_lose_edits |= may_lose_edits;
        Ok(FilePlan { others, spared, warnings, ..plan })
    }

    /// A warning for each changed database that the step does not name, and that another program had open throughout
    /// the step.
    fn databases_in_use(&self, step: &Step, changes: &[Change]) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        for change in changes.iter().filter(|change| matches!(change.subject, Subject::Database(_))) {
            let path = self.place(change.area).below(change.subject.path());
            if step.footprint.logs.contains(&path)
                && !step.line.as_bytes().contains_str(path.name())
                && change.is_real()?
            {
                warnings.push(format!(
                    "a program from before the step had {path} open, and may have written some of these rows; \
                     `--keep {path}` leaves them"
                ));
            }
        }
        Ok(warnings)
    }

    fn no_changes(&self, steps: &[Step]) -> Error {
        let numbers = first_few(steps.iter().map(|step| step.step), LISTED);
        let hint = match steps.iter().any(|step| step.irreversible) {
            _ if self.sandbox.capabilities().saves_processes => {
                "an undo of the whole machine takes back its disk and memory too"
            }
            true => "what it did elsewhere cannot be undone",
            false => "`belay step ls` lists the steps",
        };
        Error::new(ErrorKind::NothingToUndo, format!("step {numbers} changed no file here")).with_hint(hint)
    }

    /// Warnings for the paths to be restored that kept changing while the checkpoint before `step` was reading them.
    fn mixed_copies(&self, step: &Step, changes: &[Change]) -> Vec<String> {
        let Some(before) =
            self.standing.timeline.checkpoint(step.before).filter(|own| !own.warnings.is_empty())
        else {
            return Vec::new();
        };
        let texts = changes.iter().map(|change| {
            belay_directory::scan::mixed_copy(&self.place(change.area).below(change.subject.path()))
        });
        BTreeSet::from_iter(texts.filter(|text| before.warnings.contains(text))).into_iter().collect()
    }
}

fn additions_of(step: &Step) -> Additions {
    match step.footprint.inserts_nothing {
        true if step.line.to_lowercase().contains("update") => Additions::Rekeyed,
        true => Additions::None,
        false => Additions::Any,
    }
}

/// A warning if `step` may still be running, or if its changes are uncertain. `paths` are the paths attributed to it.
fn doubt_about(step: &Step, paths: &BTreeSet<TreePath>) -> Option<String> {
    let doubt = match step.state {
        StepState::Running => "has reported no end; an undo does not stop it",
        StepState::Background => "runs on in the background; an undo does not stop it",
        StepState::Unknown if !step.footprint.is_complete => {
            "reported no end, so all that changed until it was seen to be over counts as its own"
        }
        _ if !step.saved => "ran without a checkpoint, so all that changed around it counts as its own",
        _ => return None,
    };
    let is_open = matches!(step.state, StepState::Running | StepState::Background);
    let listed = if is_open { String::new() } else { format!(": {}", first_few(paths, LISTED)) };
    Some(format!("`{}` {doubt}{listed}", step.line))
}
