//! Finds what a fork has changed, in the form that the planner reverses.
//!
//! Each change leads from the fork's version back to the version that the fork started from. So reversing it in the origin
//! makes the fork's change there, and merges it with whatever the origin has changed meanwhile.

use std::collections::HashMap;
use std::sync::Arc;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_catalog::moves::Choice;
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_tree::changes::FileChange;
use belay_tree::files::{FileKind, Files, Node};
use belay_tree::git::Item;
use belay_tree::left_out::LeftOutReason;
use belay_tree::snapshot::Entry;

use crate::change::{Area, Change};
use crate::history::History;
use crate::request::{Conflict, Fork, Kept};
use crate::subject::{GIT, Subject};

/// The directories whose files only say that a machine has run.
const TRACES_OF_RUNNING: [&str; 7] =
    ["/tmp", "/run", "/var/tmp", "/var/log", "/var/lib/belay", "/etc/hostname", "/etc/hosts"];

/// A fork's changes on a machine's disk. Each file is taken whole.
#[derive(Default)]
pub(crate) struct DiskChanges {
    pub paths: Vec<TreePath>,
    pub conflicts: Vec<Conflict>,
    pub kept: Vec<Kept>,
    /// How many changed files stay in the fork, because they were not asked for.
    pub left: usize,
}

impl History<'_> {
    /// The fork, and its checkpoint that the origin has all of: the last one that was applied, or else the first.
    pub(crate) fn fork_and_base(&self, fork: &Fork) -> Result<(Sandbox, CheckpointNumber)> {
        let source = self.sandbox.engine.sandbox_by_id(fork.id)?;
        let in_effect = self.steps().iter().rev().filter(|step| !self.standing.is_undone(step));
        let mut applied = in_effect.filter_map(|step| step.footprint.applied.as_deref());
        let last =
            applied.find(|(identity, at)| *identity == fork.identity && source.checkpoint_at(*at).is_ok());
        Ok((source, last.map_or(CheckpointNumber::FIRST, |(_, at)| *at)))
    }

    /// The fork's changes in the host directories, and sentences on the changes that stay in the fork.
    pub(crate) fn fork_changes(&self, fork: &Fork) -> Result<(Vec<Change>, Vec<String>)> {
        let ((source, base), name) = (self.fork_and_base(fork)?, &fork.name);
        let (states, mut changes, mut notes) =
            ([source.state(fork.at)?, source.state(base)?], Vec::new(), Vec::new());
        for folder in source.folders().iter().filter(|folder| !folder.is_read_only) {
            let [wanted, base] =
                states.each_ref().map(|state| folder.view(&source.engine.store, state).map(Arc::new));
            let (wanted, base, area) = (wanted?, base?, Area::Saved(folder.index));
            if folder.is_layer() {
                let has_changed = !source
                    .changed_files(
                        &source.view(Moment::Checkpoint(CheckpointNumber::FIRST))?,
                        &source.view(Moment::Checkpoint(fork.at))?,
                    )?
                    .iter()
                    .all(|file| {
                        file.noise.is_some()
                            || source.shared_folders().iter().any(|own| {
                                file.path.starts_with(&own.place) || own.place.starts_with(&file.path)
                            })
                    });
                notes.extend(has_changed.then(|| format!("the changes in its home stay in {name}; `belay apply {name} --home` copies them to the real one")));
                continue;
            }
            if !wanted.snapshot.exists || !wanted.snapshot.root.is_dir() {
                return Err(Error::new(
                    ErrorKind::FolderGone,
                    format!("{} of {name} is gone", folder.spec.root.path().display()),
                )
                .with_hint(format!("`belay rewind {name}` brings it back")));
            }
            for change in Change::all(area, &wanted, &base, false)? {
                let why_unsaved = change.entries()?[0].as_ref().and_then(Entry::left_out);
                if change.subject.repository().is_some() && !self.is_repository_of_its_own(&change)? {
                    let has_commits =
                        matches!(change.subject, Subject::Git(_, Item::Ref(_)) | Subject::Whole(..));
                    notes.extend(has_commits.then(|| format!("its commits and branches stay in {name}, so its files arrive as uncommitted changes")));
                } else if !matches!(
                    why_unsaved,
                    Some(LeftOutReason::Cache | LeftOutReason::Special | LeftOutReason::Excluded)
                ) {
                    changes.push(change);
                }
            }
        }
        notes.dedup();
        Ok((changes, notes))
    }

    /// Whether the fork has added this repository, or has deleted it with its directory. The origin's other repositories
    /// are left alone: its branches and its index are the user's, and an attempt must not plant hooks.
    fn is_repository_of_its_own(&self, change: &Change) -> Result<bool> {
        let (Subject::Whole(path, GIT), Area::Saved(index)) = (&change.subject, change.area) else {
            return Ok(false);
        };
        let above = path.parent().unwrap_or_default();
        Ok(match change.entries()? {
            [Some(_), None] => self.live()?[index].entry(path)?.is_none() && !above.is_root(),
            [None, Some(_)] => change.old.entry(&above)?.is_none(),
            _ => false,
        })
    }

    /// A machine with mounts has its project there, so its disk gives only the paths that are named.
    pub(crate) fn fork_disk_changes(&self, fork: &Fork, choice: &Choice) -> Result<DiskChanges> {
        let mut found = DiskChanges::default();
        if !self.sandbox.capabilities().saves_system_files {
            return Ok(found);
        }
        let (source, base) = self.fork_and_base(fork)?;
        let (base, wanted) =
            (source.view(Moment::Checkpoint(base))?, source.view(Moment::Checkpoint(fork.at))?);
        let is_named = |path: &TreePath| choice.only.iter().any(|only| path.starts_with(&only.path));
        let is_work = |file: &FileChange| {
            let is_trace = |top: &&str| file.path.starts_with(&TreePath::machine_root().join(&top[1..]));
            !belay_tree::changes::noise::is_cache(&file.path) && !TRACES_OF_RUNNING.iter().any(is_trace)
        };
        let mut files = source.changed_files(&base, &wanted)?;
        files.retain(|file| {
            let mounts = &self.directories;
            !mounts
                .iter()
                .any(|mount| file.path.starts_with(&mount.place) || mount.place.starts_with(&file.path))
                && (is_named(&file.path) || is_work(file))
        });
        let is_all = self.directories.is_empty() && choice.only.is_empty();
        found.left = files
            .extract_if(.., |file| !is_all && !is_named(&file.path))
            .filter(|file| file.kind != FileKind::Dir)
            .count();
        if files.is_empty() {
            return Ok(found);
        }

        let live = self.sandbox.view(if self.is_saved {
            Moment::Checkpoint(self.standing.head)
        } else {
            Moment::Now
        })?;
        let since = self.sandbox.changed_files(&base, &live)?;
        let since = HashMap::<&TreePath, &FileChange>::from_iter(since.iter().map(|file| (&file.path, file)));
        let (wanted, live, mut staying) = (wanted.files(), live.files(), Vec::new());
        for file in &files {
            let is_directory =
                |node: &Option<Node>| node.as_ref().is_some_and(|node| node.kind == FileKind::Dir);
            let is_in_the_way = match since.get(&file.path) {
                Some(own) if is_alike((&wanted, &file.new), (&live, &own.new))? => continue,
                Some(_) => true,
                None if is_directory(&file.old) && !is_directory(&file.new) => {
                    since.values().any(|own| own.new.is_some() && own.path.starts_with(&file.path))
                }
                None => {
                    file.new.is_some()
                        && file
                            .path
                            .ancestors()
                            .any(|above| since.get(&above).is_some_and(|own| !is_directory(&own.new)))
                }
            };
            if let Some(asked) = choice.keep.iter().find(|path| file.path.starts_with(path)) {
                found.kept.push(Kept { asked: true, ..Kept::new(asked.clone(), "as asked") });
                staying.push(&file.path);
                continue;
            }
            let conflict = || Conflict {
                path: file.path.clone(),
                reason: "both have changed it".to_owned(),
                steps: Vec::new(),
            };
            found.conflicts.extend(is_in_the_way.then(conflict));
            // A directory is copied whole, so one that is there already gets only its files.
            let is_there = is_directory(&file.new) && is_directory(&live.find(&file.path, false)?);
            found.paths.extend((!is_there).then(|| file.path.clone()));
        }
        found.paths.retain(|path| !staying.iter().any(|kept| kept.starts_with(path)));
        found.paths.dedup_by(|inner, outer| inner.starts_with(outer));
        found.kept.dedup();
        Ok(found)
    }
}

/// Whether both have nothing, both have a directory, or both have the same file.
fn is_alike((ours, one): (&Files, &Option<Node>), (theirs, other): (&Files, &Option<Node>)) -> Result<bool> {
    let (Some(one), Some(other)) = (one, other) else { return Ok(one.is_none() && other.is_none()) };
    let hash = |files: &Files, node: &Node| {
        let mut hasher = blake3::Hasher::new();
        files.tree.chunks(node)?.try_for_each(|chunk| chunk.map(|bytes| _ = hasher.update(&bytes)))?;
        Ok::<_, Error>(hasher.finalize())
    };
    Ok(one.kind == other.kind
        && (one.kind == FileKind::Dir
            || ((one.mode, one.size) == (other.mode, other.size)
                && hash(ours, one)? == hash(theirs, other)?)))
}
