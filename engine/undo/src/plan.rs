//! Computes what a request would do, without changing anything.

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::names::{CheckpointId, SandboxName};
use belay_base::path::TreePath;
use belay_catalog::checkpoints::Checkpoint;
use belay_catalog::runs::Run;
use belay_catalog::steps::Step;
use belay_history::restore::transition::{Transition, Writing};
use belay_history::sandbox::{Sandbox, SystemPaths};
use belay_history::view::Moment;
use belay_store::encode;
use belay_tree::files::LeftOut;
use belay_tree::left_out::LeftOutReason;
use serde::Serialize;
use serde_json::json;

use crate::change::Area;
use crate::checks::prepare_for;
use crate::files::FilePlan;
use crate::fork_changes::DiskChanges;
use crate::history::History;
use crate::intent::{Intent, Method};
use crate::merge::Clash;
use crate::preview::{Preview, preview_of_rewind};
use crate::processes::{ProcessPlan, ProcessPlanner, Reversal};
use crate::request::{Conflict, Goal, Kept, Request, refuse};
use crate::subject::Subject;
use crate::whole_system::DiskPlan;

#[derive(Clone)]
pub struct Plan {
    pub sandbox: SandboxName,
    pub request: Request,
    /// The steps that were asked for, oldest first. An undo in a machine may take back more, which `preview` lists.
    pub steps: Vec<Step>,
    pub run: Option<Run>,
    /// The checkpoint that a rewind returns to, that the first step began at, or that a restore takes its paths from.
    pub target: Checkpoint,
    /// Whether the whole sandbox is rewound, and not only some files.
    pub is_rewind: bool,
    /// False for a rejection that only records the decision, and for a fork that has nothing new.
    pub has_effect: bool,
    /// An error if the sandbox is too broken to read. Such a sandbox can still be rewound.
    pub preview: Result<Preview>,
    pub kept: Vec<Kept>,
    pub conflicts: Vec<Conflict>,
    /// Both sides of the conflicts that are between lines of text.
    pub clashes: Vec<(TreePath, Clash)>,
    /// A hash that is equal for two plans with the same effect.
    pub fingerprint: Option<blake3::Hash>,
}

impl Plan {
    /// Replaces "the last step" in the request with that step's number, so that newer steps cannot change its meaning.
    pub fn pin(&mut self) {
        if matches!(self.request.goal, Goal::UndoLast(_)) {
            self.request.goal = Goal::Undo(self.steps.iter().map(|step| step.step).collect());
        }
    }

    /// The error that applying this plan would fail with, if any.
    pub fn obstacle(&self) -> Option<Error> {
        let conflict =
            (!self.conflicts.is_empty() && !self.request.choice.overwrite).then(|| refuse(&self.conflicts));
        conflict.or_else(|| self.preview.as_ref().ok()?.refusal.clone())
    }
}

/// The JSON output of `--dry-run`.
impl Serialize for Plan {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (preview, to) = (self.preview.as_ref().ok(), Some(&self.target.id).filter(|_| self.has_effect));
        let is_complete = self.obstacle().is_none() && self.kept.iter().all(|kept| kept.asked);
        let mut value = json!({
            "sandbox": self.sandbox, "to": to, "saved": null, "duration_ms": 0, "preview": preview,
            "complete": is_complete, "kept": self.kept, "conflicts": self.conflicts,
        });
        describe_goal(&mut value, (&self.sandbox, &self.request.goal), &self.steps);
        if let Goal::Restore { .. } | Goal::Merge(_) = self.request.goal {
            (value["to"], value["files"]) =
                (json!(null), json!(preview.map(|preview| &preview.changes.files)));
        }
        value.serialize(serializer)
    }
}

/// Adds the JSON fields that depend on the request's goal.
pub(crate) fn describe_goal(
    value: &mut serde_json::Value,
    (name, goal): (&SandboxName, &Goal),
    steps: &[Step],
) {
    value["steps"] = json!(Vec::from_iter(steps.iter().map(|step| step.step)));
    match *goal {
        Goal::Undo(_) | Goal::UndoLast(_) => value["command"] = json!(steps.last().map(|step| &step.line)),
        Goal::Reject(number) => value["run"] = json!(name.run(number)),
        Goal::Restore { from, .. } => value["from"] = json!(name.checkpoint(from) as CheckpointId),
        Goal::Merge(ref fork) => value["fork"] = json!(fork.name),
        Goal::Rewind(_) | Goal::Lines(_) | Goal::Redo => {}
    }
}

/// Says what [`apply`](crate::apply::apply) would do.
pub fn plan(sandbox: &Sandbox, request: &Request) -> Result<Plan> {
    prepare_for(sandbox, request)?;
    let timeline = sandbox.timeline()?;
    let history = History::new(sandbox, &timeline, false)?;
    let intent = history.intent(request, None)?;
    let target = sandbox.checkpoint_at(history.origin(&intent))?;
    let (mut kept, mut conflicts, mut fingerprint) = (Vec::new(), Vec::new(), None);
    let mut clashes = Vec::new();
    let mut preview = match intent.method {
        Method::Rewind(number) => {
            conflicts.extend(history.rewind_conflict(request, &intent));
            history.preview_rewind(request, number).map(|(preview, mounts)| {
                kept.extend(preview.left_alone.iter().filter_map(Kept::of_rewind));
                kept.extend(mounts.iter().flat_map(|plan| plan.findings.kept.clone()));
                conflicts.extend(mounts.iter().flat_map(FilePlan::conflicts));
                fingerprint = Some(history.fingerprint_of_rewind(&preview));
                preview
            })
        }
        _ => {
            let (plan, disk) = (
                history.plan_files(request, &intent, &ProcessPlan::default())?,
                history.disk_plan(request, &intent)?,
            );
            let preview = history.preview_files(request, &intent, (&plan, &disk), target.clone())?;
            kept.extend(history.kept(&plan, &preview.left_alone).into_iter().chain(disk.kept));
            (conflicts, fingerprint) = (plan.conflicts(), Some(plan.fingerprint(&intent)?));
            clashes = plan.findings.clashes;
            Ok(preview)
        }
    };
    sandbox.engine.reporter.check_cancelled()?;
    // A plan may lack a preview only if the sandbox cannot be read. An unknown `--keep` path is an error.
    preview = match preview {
        Err(error) if error.kind() == ErrorKind::UnknownPath && !request.choice.keep.is_empty() => {
            return Err(error);
        }
        other => other,
    };
    preview.iter_mut().for_each(|preview| _ = preview.warnings.splice(0..0, intent.notes.clone()));
    let is_rewind = matches!(intent.method, Method::Rewind(_));
    let has_effect = match (&intent.method, &preview) {
        (Method::Merge(_), Ok(preview)) => {
            !(preview.changes.files.is_empty() && preview.details.is_empty() && conflicts.is_empty())
        }
        (method, _) => !matches!(method, Method::Nothing),
    };
    let Intent { steps, run, .. } = intent;
    Ok(Plan {
        sandbox: sandbox.name.clone(),
        request: request.clone(),
        steps,
        run,
        target,
        is_rewind,
        has_effect,
        preview,
        kept,
        conflicts,
        clashes,
        fingerprint,
    })
}

impl<'a> History<'a> {
    /// The checkpoint that `intent` returns to, in whole or in part.
    pub fn origin(&self, intent: &Intent) -> CheckpointNumber {
        match (&intent.method, &intent.redoes) {
            (Method::Rewind(number) | Method::Paths { from: number, .. }, _) => *number,
            (Method::Lines(edit), _) => edit.from,
            (_, Some(last)) => last.saved,
            _ => intent.steps.first().map_or(self.standing.head, |first| first.before),
        }
    }

    pub(crate) fn rewind_conflict(&self, request: &Request, intent: &Intent) -> Option<Conflict> {
        matches!(request.goal, Goal::Undo(_))
            .then(|| self.later_steps_conflict(self.origin(intent), &intent.steps))?
    }

    /// Previews a rewind. Also returns the plan for a machine's mounts, if edits there are to be kept.
    pub(crate) fn preview_rewind(
        &'a self,
        request: &Request,
        target: CheckpointNumber,
    ) -> Result<(Preview, Option<FilePlan>)> {
        let is_undo = !matches!(request.goal, Goal::Rewind(_) | Goal::Redo);
        let mounts = is_undo.then(|| self.plan_mounts(target, &request.choice)).transpose()?.flatten();
        let spared = mounts
            .as_ref()
            .map(|plan| Vec::from_iter(plan.areas.values().map(|[_, target]| std::sync::Arc::clone(target))));
        let processes = ProcessPlanner::new(self, Reversal::Rewind(target))?;
        let mut preview = preview_of_rewind(self.sandbox, target, spared, processes, &request.options)?;
        preview.details.extend(mounts.iter().flat_map(|plan| plan.findings.details.clone()));
        Ok((preview, mounts))
    }

    /// Hashes the effect of a rewind.
    /// A machine's disk changes all the time, so only the steps and the host directories count.
    pub(crate) fn fingerprint_of_rewind(&self, preview: &Preview) -> blake3::Hash {
        let is_on_host =
            |path: &TreePath| self.directories.iter().any(|directory| path.starts_with(&directory.place));
        let files =
            preview.changes.files.iter().filter(|file| file.noise.is_none() && is_on_host(&file.path));
        let paths = Vec::from_iter(
            files
                .filter(|file| belay_tree::sqlite::database_of(file.path.name()).is_none())
                .map(|file| &file.path),
        );
        let steps = [&preview.undone, &preview.redone].map(|steps| {
            Vec::from_iter(steps.iter().filter(|step| !step.is_read_only()).map(|step| step.step))
        });
        blake3::hash(&encode(&(preview.target.id.number(), steps, paths, preview.git_commits)))
    }

    pub(crate) fn disk_plan(&self, request: &Request, intent: &Intent) -> Result<DiskPlan> {
        match &intent.method {
            _ if !self.sandbox.capabilities().saves_system_files => Ok(DiskPlan::default()),
            Method::Paths { paths, from } => {
                let on_disk = paths
                    .iter()
                    .filter(|path| self.directories.iter().all(|mount| !path.starts_with(&mount.place)));
                Ok(DiskPlan { from: *from, paths: on_disk.cloned().collect(), ..DiskPlan::default() })
            }
            Method::Merge(fork) => {
                let DiskChanges { paths, shallow, .. } = self.fork_disk_changes(fork, &request.choice)?;
                Ok(DiskPlan {
                    fork: Some(self.sandbox.engine.sandbox_by_id(fork.id)?),
                    from: fork.at,
                    paths,
                    shallow,
                    kept: Vec::new(),
                })
            }
            Method::Steps if intent.run.is_some() && !request.choice.files_only => {
                self.plan_disk(&intent.steps)
            }
            _ => Ok(DiskPlan::default()),
        }
    }

    /// The transitions that take the host directories from the live state to the planned state.
    pub fn transitions(&self, plan: &FilePlan) -> Result<Vec<Transition>> {
        let databases = |area: Area| {
            Vec::from_iter(
                plan.findings.databases.iter().filter(|own| own.0 == area).map(|own| own.1.clone()),
            )
        };
        let mut all = Vec::new();
        for (&area, [live, target]) in &plan.areas {
            match area {
                Area::Saved(index) => all.push(Transition::merging(
                    self.directories[index].clone(),
                    [live, target],
                    databases(area),
                )),
                Area::Outside => all.extend(Transition::outside(
                    &self.sandbox.engine,
                    &plan.outside_paths,
                    [live, target],
                    &databases(area),
                )?),
            }
        }
        Ok(all)
    }

    fn preview_files(
        &self,
        request: &Request,
        intent: &Intent,
        (plan, disk): (&FilePlan, &DiskPlan),
        target: Checkpoint,
    ) -> Result<Preview> {
        let sandbox = self.sandbox;
        let (mut left_alone, mut refusal, mut warnings) = (Vec::new(), None, plan.warnings.clone());
        for transition in self.transitions(plan)? {
            let writing = Writing::plan(
                &sandbox.engine,
                &transition,
                (&request.options, &plan.processes.host_pids()),
                &mut left_alone,
            )?;
            warnings.extend(writing.iter().flat_map(|writing| writing.in_use.warnings.clone()));
            refusal = refusal.or(writing.and_then(|writing| writing.in_use.refusal()));
        }
        left_alone.retain(|left| self.is_planned(plan, &left.path));
        let side = |index: usize, name: String| {
            let saved = plan.areas.iter().filter(|(area, _)| **area != Area::Outside);
            sandbox.view_with(
                self.standing.head,
                name,
                saved.map(|(_, sides)| std::sync::Arc::clone(&sides[index])).collect(),
            )
        };
        let mut changes = sandbox.compare(&side(1, target.id.to_string())?, &side(0, "now".to_owned())?)?;
        let is_side_file = |path: &TreePath| {
            let database = belay_tree::sqlite::database_of(path.name())
                .map(|name| path.parent().unwrap_or_default().join(name));
            database
                .is_some_and(|database| plan.findings.details.iter().any(|detail| detail.path == database))
        };
        changes.files.retain(|file| {
            !left_alone.iter().any(|left| file.path.starts_with(&left.path)) && !is_side_file(&file.path)
        });
        if !disk.paths.is_empty() {
            let source = disk.fork.as_ref().unwrap_or(sandbox).view(Moment::Checkpoint(disk.from))?;
            let files = sandbox.changed_files(&source, &sandbox.view(Moment::Now)?)?.into_iter();
            changes.files.extend(
                files.filter(|file| SystemPaths { all: &disk.paths, shallow: &disk.shallow }.has(&file.path)),
            );
        }
        let steps = Vec::from_iter(intent.steps.iter().filter(|step| !step.is_read_only()).cloned());
        let moves_a_branch = |(_, subject): &(Area, Subject)| matches!(subject, Subject::Git(_, belay_tree::git::Item::Ref(path)) if path.as_bytes().starts_with(b"refs/heads/"));
        let (redone, undone) =
            if intent.redoes.is_some() { (steps, Vec::new()) } else { (Vec::new(), steps) };
        Ok(Preview {
            target,
            changes,
            irreversible: irreversible_steps(&undone),
            undone,
            redone,
            carried_on: Vec::new(),
            outside_edits: plan.may_lose_edits,
            git_commits: plan.findings.reversed.keys().any(moves_a_branch),
            contacted: Vec::new(),
            overlapping: Vec::new(),
            left_alone,
            only_under: sandbox
                .host_root()
                .filter(|_| plan.outside_paths.is_empty())
                .map(|root| root.display().to_string()),
            details: plan.findings.details.clone(),
            warnings,
            processes: plan.processes.clone(),
            refusal,
        })
    }

    /// Whether the plan changes something at or below `path`.
    pub fn is_planned(&self, plan: &FilePlan, path: &TreePath) -> bool {
        plan.areas.keys().any(|&area| {
            let own = self.within(area, std::slice::from_ref(path));
            let mut subjects = plan.findings.reversed.keys().filter(|(own, _)| *own == area);
            !own.is_empty()
                && subjects.any(|(_, subject)| subject.files().iter().any(|file| file.starts_with(&own[0])))
        })
    }

    /// The changes that stay: those that the plan keeps, and those at the paths in `left_alone`.
    pub fn kept(&self, plan: &FilePlan, left_alone: &[LeftOut]) -> Vec<Kept> {
        let missed = left_alone.iter().filter(|left| self.is_planned(plan, &left.path));
        let kept = |left: &LeftOut| Kept {
            asked: matches!(left.reason, LeftOutReason::KeptMount | LeftOutReason::Git),
            ..Kept::new(left.path.clone(), left.reason)
        };
        let known = |kept: &Kept| plan.findings.kept.iter().any(|own| own.path == kept.path);
        plan.findings.kept.iter().cloned().chain(missed.map(kept).filter(|kept| !known(kept))).collect()
    }
}

/// The steps with effects that belay did not save, and so cannot undo.
pub(crate) fn irreversible_steps(steps: &[Step]) -> Vec<Step> {
    let is_saved = |step: &Step| step.outside.as_ref().is_some_and(|outside| outside.is_everything);
    steps
        .iter()
        .filter(|step| step.irreversible && !step.footprint.is_query && !is_saved(step))
        .cloned()
        .collect()
}

impl FilePlan {
    /// Hashes the effect of the plan. A database's rows and a repository's reflog change all the time, so the hash
    /// covers which databases and git items change, but not their contents.
    pub(crate) fn fingerprint(&self, intent: &Intent) -> Result<blake3::Hash> {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&encode(&(intent.numbers(), intent.redoes.as_ref().map(|last| last.id))));
        for (area, subject) in self.findings.reversed.keys() {
            hasher.update(format!("{area:?} {subject:?}").as_bytes());
            for view in
                self.areas[area].iter().filter(|_| matches!(subject, Subject::Path(_) | Subject::GitFile(..)))
            {
                hasher.update(&encode(
                    &view.entry(subject.path())?.filter(|entry| !entry.is_dir()).map(|entry| entry.body),
                ));
            }
        }
        hasher.update(&encode(&Vec::from_iter(
            self.processes
                .ended
                .iter()
                .chain(&self.processes.restarted)
                .map(|own| own.step)
                .collect::<std::collections::BTreeSet<_>>(),
        )));
        let is_git = |path: &TreePath| path.name() == belay_tree::git::DOT_GIT;
        let details = Vec::from_iter(
            self.findings.details.iter().filter(|detail| is_git(&detail.path)).map(|detail| &detail.text),
        );
        let conflicts = Vec::from_iter(self.findings.conflicts.iter().map(|(.., conflict)| &conflict.path));
        Ok(hasher.update(&encode(&(details, conflicts))).finalize())
    }
}
