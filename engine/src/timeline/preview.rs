//! Computes what a rewind would do, without changing anything.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use belay_base::error::{Error, Result};
use belay_base::names::SandboxName;
use belay_base::path::TreePath;
use belay_tree::diff::Diff;
use belay_tree::files::LeftOut;
use belay_tree::view::FolderView;
use serde::Serialize;

use super::{Cause, Checkpoint, Command, Moment, RewindOptions};
use crate::folder::{Transition, Writing};
use crate::machine::Contact;
use crate::sandbox::Sandbox;
use crate::undo::UnitChange;
use crate::view::View;

#[derive(Clone, Serialize)]
#[non_exhaustive]
pub struct Preview {
    pub target: Checkpoint,
    /// The diff from the target to the live state: everything that is taken back.
    pub changes: Diff,
    /// The commands whose effects are taken back.
    pub undone: Vec<Command>,
    /// The commands on another branch whose effects return.
    pub redone: Vec<Command>,
    /// The commands that were running in a machine at the target. They continue after the rewind.
    pub carried_on: Vec<Command>,
    /// Whether the rewind takes back file changes that no command made.
    pub outside_edits: bool,
    /// Whether the rewind moves a git branch.
    pub git_commits: bool,
    /// The commands since the target that, judging by their text, acted outside the sandbox. That cannot be undone.
    pub irreversible: Vec<Command>,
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
    /// The error that the rewind would fail with because programs have files open.
    #[serde(serialize_with = "as_message")]
    pub refusal: Option<Error>,
}

fn as_message<S: serde::Serializer>(error: &Option<Error>, serializer: S) -> Result<S::Ok, S::Error> {
    error.as_ref().map(ToString::to_string).serialize(serializer)
}

impl Sandbox {
    /// Previews a rewind to `target`. If `mounts` is given, a machine's mounts get those snapshots, not the target's.
    pub(crate) fn preview(
        &self,
        target: u64,
        mounts: Option<Vec<Arc<FolderView>>>,
        options: &RewindOptions,
    ) -> Result<Preview> {
        let (head, now) = (self.head_number()?, self.view(Moment::Now)?);
        let live = |own: &crate::folder::Tracked| match own.is_repository() {
            true => own.look(self).map(Arc::new),
            false => Ok(Arc::clone(now.folder(own.slot))),
        };
        let lives = self.current()?.spec.directories().iter().map(live).collect::<Result<Vec<_>>>()?;
        let mut transitions = Transition::of_rewind(self, &lives, target, false)?;
        transitions.iter_mut().zip(mounts.into_iter().flatten()).for_each(|(own, mount)| own.target = mount);
        let (mut left_alone, mut refusal, mut git_commits) = (Vec::new(), None, false);
        for transition in &transitions {
            if let Some(writing) = Writing::plan(transition, options, &mut left_alone)? {
                git_commits |= writing.moves_a_branch();
                refusal = refusal.or(writing.in_use.refusal);
            }
        }
        let route = self.route(head, target)?;
        let (number, target) = (target, self.checkpoint_at(target)?);
        let folders =
            transitions.iter().filter(|own| !own.folder.is_repository()).map(|own| Arc::clone(&own.target));
        let mut changes =
            self.compare(&self.view_with(number, target.id.to_string(), folders.collect())?, &now)?;
        let kept: HashSet<_> = left_alone.iter().map(|kept| &kept.path).collect();
        let is_kept = |path: &TreePath| path.ancestors().any(|path| kept.contains(&path));
        changes.files.retain(|file| !is_kept(&file.path));
        changes.packages.retain(|package| !is_kept(&package.location));

        let undone = route.those(|command| route.undoes(command));
        let going = HashSet::<&TreePath>::from_iter(
            changes.files.iter().flat_map(|file| [&file.path, file.source()]),
        );
        let outside_edits =
            self.has_outside_edits(head, &now, &route.left, &undone, &|path| !going.contains(path))?;
        let was_running = |command: &Command| {
            command.started_at < target.created_at
                && command.ended_at.map_or(command.running, |end| end > target.created_at)
        };
        Ok(Preview {
            redone: route.those(|command| route.redoes(command)),
            carried_on: route.those(|command| self.folder().is_none() && was_running(command)),
            outside_edits,
            irreversible: route.irreversible_since(&target),
            git_commits: git_commits
                || changes.files.iter().any(|file| self.folder().is_none() && is_branch(&file.path)),
            overlapping: self.overlapping()?.into_iter().map(|other| other.name).collect(),
            contacted: self.reached_since(number)?,
            only_under: self.folder().map(|root| root.display().to_string()),
            target,
            changes,
            undone,
            left_alone,
            details: Vec::new(),
            warnings: Vec::new(),
            refusal,
        })
    }

    /// The warnings that a preview would have given about the host directories, for a finished rewind from checkpoint
    /// `saved` to `target`.
    pub(crate) fn warnings_after_rewind(
        &self,
        saved: u64,
        target: u64,
        left_alone: &[LeftOut],
    ) -> Result<Vec<String>> {
        let (folders, mut warnings) = (self.spec.folders(), Vec::new());
        if folders.is_empty() {
            return Ok(warnings);
        }
        let (route, then) = (self.route(saved, target)?, self.view(Moment::Checkpoint(saved))?);
        let changes = self.changed_files(&self.view(Moment::Checkpoint(target))?, &then)?;
        let has_gone = |path: &&TreePath| {
            folders.iter().any(|own| path.starts_with(&own.place))
                && !left_alone.iter().any(|left| path.starts_with(&left.path))
        };
        let gone = HashSet::<&TreePath>::from_iter(changes.iter().map(|file| &file.path).filter(has_gone));
        let undone = route.those(|command| route.undoes(command));
        if !gone.is_empty()
            && self.has_outside_edits(saved, &then, &route.left, &undone, &|path| !gone.contains(path))?
        {
            warnings.push(format!(
                "this also undid outside edits, which no step made; {} has them",
                self.name.checkpoint(saved)
            ));
        }
        warnings.extend(
            gone.iter().any(|path| is_branch(path)).then(|| "this also moved git branches".to_owned()),
        );
        Ok(warnings)
    }

    fn has_outside_edits(
        &self,
        head: u64,
        now: &View,
        left: &HashMap<u64, u64>,
        undone: &[Command],
        is_kept: &dyn Fn(&TreePath) -> bool,
    ) -> Result<bool> {
        let differs = |from: u64, to: &View| -> Result<bool> {
            let changes = self.changed_files(&self.view(Moment::Checkpoint(from))?, to)?;
            Ok(changes.iter().any(|file| file.noise.is_none() && !is_kept(&file.path)))
        };
        let mut by_command = HashSet::new();
        for command in undone {
            // A watcher may have saved the command's changes over several checkpoints.
            let mut part = command.after;
            while let Some(number) = part {
                by_command.insert(number);
                part = left.get(&number).copied().filter(|&parent| {
                    parent > command.before
                        && self.checkpoint_at(parent).is_ok_and(|own| own.cause == Cause::Watch)
                });
            }
        }
        for (&child, &parent) in left {
            if !by_command.contains(&child) && differs(parent, &self.view(Moment::Checkpoint(child))?)? {
                return Ok(true);
            }
        }
        differs(head, now)
    }
}

fn is_branch(path: &TreePath) -> bool {
    bstr::ByteSlice::contains_str(path.as_bytes(), ".git/refs/heads/")
}
