//! Computes what a rewind would do, without changing anything.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use belay_base::error::{Error, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::names::SandboxName;
use belay_base::path::TreePath;
use belay_catalog::checkpoints::{Cause, Checkpoint};
use belay_catalog::contacts::Contact;
use belay_catalog::moves::RewindOptions;
use belay_catalog::steps::Step;
use belay_history::restore::transition::Writing;
use belay_history::sandbox::Sandbox;
use belay_history::scan;
use belay_history::tracked::Tracked;
use belay_history::view::{Moment, View};
use belay_tree::diff::Diff;
use belay_tree::files::LeftOut;
use belay_tree::view::FolderView;
use serde::Serialize;

use crate::processes::{ProcessPlan, ProcessPlanner};
use crate::request::UnitChange;
use crate::route::route_between;
use crate::transitions;

#[derive(Clone, Serialize)]
pub struct Preview {
    pub target: Checkpoint,
    /// The diff from the target to the live state: everything that is taken back.
    pub changes: Diff,
    /// The commands whose effects are taken back.
    pub undone: Vec<Step>,
    /// The commands on another branch whose effects return.
    pub redone: Vec<Step>,
    /// The commands that were running in a machine at the target. They continue after the rewind.
    pub carried_on: Vec<Step>,
    /// Whether the rewind takes back file changes that no command made.
    pub outside_edits: bool,
    /// Whether the rewind moves a git branch.
    pub git_commits: bool,
    /// The commands since the target that, judging by their text, acted outside the sandbox. That cannot be undone.
    pub irreversible: Vec<Step>,
    /// The outside hosts that a machine has reached since the target. That cannot be undone.
    pub contacted: Vec<Contact>,
    /// Sandboxes that share paths with this one.
    pub overlapping: Vec<SandboxName>,
    pub left_alone: Vec<LeftOut>,
    /// For a folder, its root directory. Nothing outside that directory is taken back.
    pub only_under: Option<String>,
    /// What happens to each path besides being put back, such as a merge.
    pub details: Vec<UnitChange>,
    pub warnings: Vec<String>,
    /// What happens to a container's processes.
    pub processes: ProcessPlan,
    /// The error that the rewind would fail with because programs have files open.
    #[serde(serialize_with = "as_message")]
    pub refusal: Option<Error>,
}

fn as_message<S: serde::Serializer>(error: &Option<Error>, serializer: S) -> Result<S::Ok, S::Error> {
    error.as_ref().map(ToString::to_string).serialize(serializer)
}

/// Previews a rewind to `target`. If `mounts` is given, a machine's mounts get those snapshots, not the target's.
pub(crate) fn preview_of_rewind(
    sandbox: &Sandbox,
    target: CheckpointNumber,
    mounts: Option<Vec<Arc<FolderView>>>,
    processes: ProcessPlanner,
    options: &RewindOptions,
) -> Result<Preview> {
    let (head, now) = (sandbox.head_number()?, sandbox.view(Moment::Now)?);
    let live = |own: &Tracked| match own.is_repository() {
        true => scan::look(sandbox, own).map(Arc::new),
        false => Ok(Arc::clone(now.folder(own.index))),
    };
    let lives = sandbox.current()?.directories().iter().map(live).collect::<Result<Vec<_>>>()?;
    let mut transitions = transitions::of_rewind(sandbox, &lives, target, false)?;
    transitions.iter_mut().zip(mounts.into_iter().flatten()).for_each(|(own, mount)| own.target = mount);
    let processes = processes.clear_the_way(&transitions, options)?;
    let (mut left_alone, mut refusal, mut git_commits) = (Vec::new(), None, false);
    for transition in &transitions {
        if let Some(writing) =
            Writing::plan(&sandbox.engine, transition, (options, &processes.host_pids()), &mut left_alone)?
        {
            git_commits |= writing.moves_a_branch();
            refusal = refusal.or(writing.in_use.refusal());
        }
    }
    let route = route_between(sandbox, head, target)?;
    let (number, target) = (target, sandbox.checkpoint_at(target)?);
    let folders =
        transitions.iter().filter(|own| !own.folder.is_repository()).map(|own| Arc::clone(&own.target));
    let mut changes =
        sandbox.compare(&sandbox.view_with(number, target.id.to_string(), folders.collect())?, &now)?;
    changes.processes.retain(|_| sandbox.capabilities().saves_processes);
    let kept: HashSet<_> = left_alone.iter().map(|kept| &kept.path).collect();
    let is_kept = |path: &TreePath| path.ancestors().any(|path| kept.contains(&path));
    changes.files.retain(|file| !is_kept(&file.path));
    changes.packages.retain(|package| !is_kept(&package.location));

    let undone = route.those(|step| route.undoes(step));
    let going =
        HashSet::<&TreePath>::from_iter(changes.files.iter().flat_map(|file| [&file.path, file.source()]));
    let outside_edits =
        has_outside_edits(sandbox, head, &now, &route.left, &undone, &|path| !going.contains(path))?;
    let was_running = |step: &Step| {
        step.started_at < target.created_at
            && step.ended_at.map_or(step.running, |end| end > target.created_at)
    };
    Ok(Preview {
        redone: route.those(|step| route.redoes(step)),
        carried_on: route.those(|step| sandbox.capabilities().saves_processes && was_running(step)),
        outside_edits,
        irreversible: route.irreversible_since(&target),
        git_commits: git_commits
            || changes
                .files
                .iter()
                .any(|file| sandbox.capabilities().saves_system_files && is_branch(&file.path)),
        overlapping: sandbox.overlapping()?.into_iter().map(|other| other.name).collect(),
        contacted: sandbox.reached_since(number)?,
        only_under: sandbox.host_root().map(|root| root.display().to_string()),
        target,
        changes,
        undone,
        left_alone,
        details: Vec::new(),
        warnings: Vec::new(),
        processes,
        refusal,
    })
}

/// The warnings that a preview would have given about the host directories, for a finished rewind from checkpoint
/// `saved` to `target`.
pub(crate) fn warnings_after_rewind(
    sandbox: &Sandbox,
    saved: CheckpointNumber,
    target: CheckpointNumber,
    left_alone: &[LeftOut],
) -> Result<Vec<String>> {
    let (folders, mut warnings) = (sandbox.folders(), Vec::new());
    if folders.is_empty() {
        return Ok(warnings);
    }
    let (route, then) = (route_between(sandbox, saved, target)?, sandbox.view(Moment::Checkpoint(saved))?);
    let changes = sandbox.changed_files(&sandbox.view(Moment::Checkpoint(target))?, &then)?;
    let has_gone = |path: &&TreePath| {
        folders.iter().any(|own| path.starts_with(&own.place))
            && !left_alone.iter().any(|left| path.starts_with(&left.path))
    };
    let gone = HashSet::<&TreePath>::from_iter(changes.iter().map(|file| &file.path).filter(has_gone));
    let undone = route.those(|step| route.undoes(step));
    if !gone.is_empty()
        && has_outside_edits(sandbox, saved, &then, &route.left, &undone, &|path| !gone.contains(path))?
    {
        warnings.push(format!(
            "this also undid outside edits, which no step made; {} has them",
            sandbox.name.checkpoint(saved)
        ));
    }
    warnings
        .extend(gone.iter().any(|path| is_branch(path)).then(|| "this also moved git branches".to_owned()));
    Ok(warnings)
}

fn has_outside_edits(
    sandbox: &Sandbox,
    head: CheckpointNumber,
    now: &View,
    left: &HashMap<CheckpointNumber, CheckpointNumber>,
    undone: &[Step],
    is_kept: &dyn Fn(&TreePath) -> bool,
) -> Result<bool> {
    let differs = |from: CheckpointNumber, to: &View| -> Result<bool> {
        let changes = sandbox.changed_files(&sandbox.view(Moment::Checkpoint(from))?, to)?;
        Ok(changes.iter().any(|file| file.noise.is_none() && !is_kept(&file.path)))
    };
    let mut by_command = HashSet::new();
    for step in undone {
        // A watcher may have saved the command's changes over several checkpoints.
        let mut part = step.after;
        while let Some(number) = part {
            by_command.insert(number);
            part = left.get(&number).copied().filter(|&parent| {
                parent > step.before
                    && sandbox.checkpoint_at(parent).is_ok_and(|own| own.cause == Cause::Watch)
            });
        }
    }
    for (&child, &parent) in left {
        if !by_command.contains(&child) && differs(parent, &sandbox.view(Moment::Checkpoint(child))?)? {
            return Ok(true);
        }
    }
    differs(head, now)
}

fn is_branch(path: &TreePath) -> bool {
    bstr::ByteSlice::contains_str(path.as_bytes(), ".git/refs/heads/")
}
