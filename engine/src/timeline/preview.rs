//! What a rewind would do.

use std::collections::{HashMap, HashSet};

use serde::Serialize;

use super::{Cause, Checkpoint, Command, Moment, RewindOptions, Undo};
use crate::diff::{Diff, Noise, View};
use crate::error::Result;
use crate::machine::Contact;
use crate::names::SandboxName;
use crate::path::TreePath;
use crate::sandbox::Sandbox;
use crate::tree::{FileKind, LeftOut};

#[derive(Clone, Serialize)]
#[non_exhaustive]
pub struct Preview {
    pub target: Checkpoint,
    /// From the target to now: all that is taken back.
    pub changes: Diff,
    /// The commands whose effects are taken back.
    pub undone: Vec<Command>,
    /// The commands on another branch whose effects return.
    pub redone: Vec<Command>,
    /// Commands that a machine was in the middle of at the target. They carry on.
    pub carried_on: Vec<Command>,
    /// Whether it takes back file changes that no command made.
    pub outside_edits: bool,
    /// Whether it moves a git branch.
    pub git_commits: bool,
    /// The commands since the target that, by their text, acted beyond the sandbox. That cannot be undone.
    pub irreversible: Vec<Command>,
    /// The outside hosts that a machine has reached since the target. That cannot be undone.
    pub contacted: Vec<Contact>,
    /// Sandboxes that share paths with this one.
    pub overlapping: Vec<SandboxName>,
    pub left_alone: Vec<LeftOut>,
    /// For a folder: the only place where anything is taken back.
    pub only_under: Option<String>,
}

impl Sandbox {
    /// Changes nothing.
    pub fn preview(&self, target: u64, options: &RewindOptions) -> Result<Preview> {
        self.preview_of(target, None, options)
    }

    /// With `only`, of putting back the paths that this command touched.
    pub(super) fn preview_of(
        &self,
        target: u64,
        only: Option<&Undo>,
        options: &RewindOptions,
    ) -> Result<Preview> {
        self.check_options(options)?;
        let head = self.head_number()?;
        let (then, now) = (self.view(Moment::Checkpoint(target))?, self.view(Moment::Now)?);
        let mut left_alone = Vec::new();
        for folder in self.spec.folders() {
            folder.plan([now.folder(folder.slot), then.folder(folder.slot)], options, &mut left_alone)?;
        }
        let mut changes = self.compare(&then, &now)?;
        let kept: HashSet<_> = left_alone.iter().map(|kept| &kept.path).collect();
        let made = only.map(|undo| self.view(undo.until)).transpose()?;
        let touched = made.as_ref().map(|made| self.changed_files(&then, made)).transpose()?;
        let files = || touched.iter().flatten();
        let above: HashSet<TreePath> = files().flat_map(|file| file.path.ancestors()).collect();
        // A file that is put back replaces a directory that has taken its name since.
        let whole: HashSet<&TreePath> =
            files().filter(|file| file.kind != FileKind::Dir).map(|file| &file.path).collect();
        let is_touched =
            |path: &TreePath| above.contains(path) || path.ancestors().any(|path| whole.contains(&path));
        let is_kept = |path: &TreePath| {
            path.ancestors().any(|path| kept.contains(&path)) || (only.is_some() && !is_touched(path))
        };
        changes.files.retain(|file| !is_kept(&file.path));
        changes.packages.retain(|package| !is_kept(&package.location));

        let route = self.route(head, target)?;
        let target = self.checkpoint_at(target)?;
        let (undone, irreversible, outside_edits) = match only.zip(made) {
            Some((Undo { command, until, along }, made)) => {
                let is_mixed = !command.saved
                    || command.unanswered
                    || command.after.map(Moment::Checkpoint) != Some(*until);
                let later = self.changed_files(&made, &now)?;
                let is_lost = later
                    .iter()
                    .any(|file| file.noise.is_none() && file.kind != FileKind::Dir && !is_kept(&file.path));
                (
                    along.iter().chain([command]).cloned().collect(),
                    route.irreversible_of(command.id),
                    is_lost || is_mixed,
                )
            }
            None => {
                let undone = route.those(|command| route.undoes(command));
                let outside_edits = self.has_outside_edits(head, &now, &route.left, &undone, &is_kept)?;
                (undone, route.irreversible_since(&target), outside_edits)
            }
        };
        let was_running = |command: &Command| {
            command.started_at < target.created_at
                && command.ended_at.map_or(command.running, |end| end > target.created_at)
        };
        Ok(Preview {
            redone: route.those(|command| route.redoes(command)),
            carried_on: route.those(|command| self.folder().is_none() && was_running(command)),
            outside_edits,
            irreversible,
            git_commits: changes.files.iter().any(|file| {
                file.noise == Some(Noise::Git)
                    && bstr::ByteSlice::contains_str(file.path.as_bytes(), ".git/refs/heads/")
            }),
            overlapping: self.overlapping()?.into_iter().map(|other| other.name).collect(),
            contacted: self.reached_since(target.id.number())?,
            only_under: self.folder().map(|root| root.display().to_string()),
            target,
            changes,
            undone,
            left_alone,
        })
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
            // A watcher may have saved its changes in parts.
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
