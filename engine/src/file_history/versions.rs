//! The versions of one path, and who made each.

use std::collections::HashSet;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::{CheckpointNumber, StepNumber};
use belay_base::names::CheckpointId;
use belay_base::path::TreePath;
use belay_catalog::checkpoints::{Cause, Checkpoint};
use belay_history::sandbox::Sandbox;
use belay_history::view::{Moment, View};
use belay_tree::changes::{Change, FileChange, as_old_path_field};
use belay_tree::files::{FileKind, Node};
use belay_tree::view::same_subtree;
use belay_undo::steps::Makers;
use jiff::Timestamp;
use serde::Serialize;

use super::{Past, actor_of};

/// One change to a path.
#[derive(Clone, Debug, Serialize)]
pub struct Version {
    /// The first checkpoint that has the change.
    pub checkpoint: CheckpointId,
    pub time: Timestamp,
    pub change: Change,
    /// The path's name in this version.
    #[serde(flatten, serialize_with = "TreePath::as_path_field")]
    pub path: TreePath,
    #[serde(flatten, serialize_with = "as_old_path_field")]
    pub old_path: Option<TreePath>,
    pub kind: FileKind,
    /// `None` if this change removed the path.
    pub size: Option<u64>,
    pub cause: Cause,
    /// Who made the change. `None` if thinning has merged the change with others.
    pub actor: Option<String>,
    /// The command that made the change. `None` if it is unknown, or for an outside edit.
    pub command: Option<String>,
    pub step: Option<StepNumber>,
}

/// The versions of `path` on every branch, oldest first, including those under a name that it was renamed from.
pub fn versions(sandbox: &Sandbox, path: &TreePath) -> Result<Vec<Version>> {
    let past = Past::of(sandbox)?;
    let (timeline, makers) = (&past.timeline, Makers::new(sandbox, &past.timeline)?);
    let (mut names, mut versions) = (vec![path.clone()], Vec::new());
    // The ancestors of the last rename that was followed. An older name is dropped only where it was created in one
    // of these checkpoints, and not on another branch.
    let mut lineage = HashSet::new();
    let mut last: Option<(CheckpointNumber, View)> = None;
    for (done, checkpoint) in (0..).zip(timeline.checkpoints.iter().rev()) {
        sandbox.engine.reporter.step("reading checkpoints", done, Some(timeline.checkpoints.len() as u64))?;
        let (number, parent) = (checkpoint.id.number(), checkpoint.parent.as_ref().map(CheckpointId::number));
        let view = |number| past.view(number);
        let new = last
            .take()
            .filter(|(known, _)| *known == number)
            .map_or_else(|| view(number), |(_, view)| Ok(view))?;
        let old = parent.map(view).transpose()?;
        lineage.extend(parent.filter(|_| lineage.contains(&number)));
        let first = versions.len();
        for name in names.clone() {
            let Some(version) = version(sandbox, &makers, checkpoint, &name, old.as_ref(), &new)? else {
                continue;
            };
            if version.path == name && matches!(version.change, Change::Added | Change::Renamed) {
                names.retain(|other| other == path || *other != name || !lineage.contains(&number));
                if let Some(earlier) = version.old_path.clone().filter(|earlier| !names.contains(earlier)) {
                    names.push(earlier);
                    lineage.extend(parent);
                }
            }
            // A rename between two names that are both followed is found twice.
            if !versions[first..].iter().any(|known: &Version| known.path == version.path) {
                versions.push(version);
            }
        }
        last = parent.zip(old);
    }
    if versions.is_empty() {
        past.view(past.timeline.head())?.files().get(path, false).map_err(|error| match error.hint() {
            Some(_) => {
                Error::new(ErrorKind::UnknownPath, format!("no checkpoint of {} has {path}", sandbox.name))
                    .with_hint(format!(
                        "`belay ls {} DIR --deleted` lists what a directory has held",
                        sandbox.name
                    ))
            }
            None => error,
        })?;
    }
    versions.reverse();
    Ok(versions)
}

fn version(
    sandbox: &Sandbox,
    makers: &Makers,
    checkpoint: &Checkpoint,
    path: &TreePath,
    old: Option<&View>,
    new: &View,
) -> Result<Option<Version>> {
    let find = |view: &View| view.files().find(path, false);
    let (before, after) = (old.map(find).transpose()?.flatten(), find(new)?);
    // Nothing is known about a path that was left out, not even whether it existed.
    let is_known = |node: &Node| node.left_out.is_none();
    if !after.iter().all(is_known) {
        return Ok(None);
    }
    let (mut change, node) = match (old.zip(before.filter(is_known)), after) {
        (None, None) => return Ok(None),
        (None, Some(made)) => (Change::Added, made),
        (Some((_, gone)), None) => (Change::Removed, gone),
        (Some((old, was)), Some(is)) => match change(sandbox, path, (old, &was), (new, &is))? {
            Some(change) => (change, is),
            None => return Ok(None),
        },
    };
    let (mut path, mut old_path) = (path.clone(), None);
    if let Some(old) =
        old.filter(|_| matches!(change, Change::Added | Change::Removed) && node.kind == FileKind::File)
    {
        let is_it = |file: &FileChange| {
            file.change == Change::Renamed && [&file.path, file.source()].contains(&&path)
        };
        if let Some(rename) = sandbox.changed_and_renamed(old, new)?.into_iter().find(is_it) {
            (change, path, old_path) = (Change::Renamed, rename.path, rename.old_path);
        }
    }
    let maker = makers.of(Moment::Checkpoint(checkpoint.id.number()), &path)?;
    let actor = actor_of(maker, checkpoint);
    Ok(Some(Version {
        checkpoint: checkpoint.id.clone(),
        time: checkpoint.created_at,
        change,
        path,
        old_path,
        kind: node.kind,
        size: (change != Change::Removed).then_some(node.size),
        cause: checkpoint.cause,
        actor,
        step: maker.map(|command| command.step),
        command: maker.map(|command| command.line.clone()),
    }))
}

/// How `path` changed between two views, if at all. A directory is modified if anything below it has changed.
fn change(
    sandbox: &Sandbox,
    path: &TreePath,
    (old, was): (&View, &Node),
    (new, is): (&View, &Node),
) -> Result<Option<Change>> {
    let is_modified = match is.kind {
        kind if kind != was.kind => true,
        FileKind::Dir if same_subtree(was, is) => false,
        FileKind::Dir => sandbox
            .changed_files(old, new)?
            .iter()
            .any(|file| file.path != *path && file.path.starts_with(path)),
        _ => !belay_tree::changes::have_same_bytes((&old.files(), was), (&new.files(), is))?,
    };
    Ok(if is_modified {
        Some(Change::Modified)
    } else {
        was.differs_in_metadata(is).then_some(Change::Metadata)
    })
}
