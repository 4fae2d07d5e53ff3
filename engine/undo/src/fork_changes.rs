//! Finds what a fork has changed, in the form that the planner reverses.
//!
//! Each change leads from the fork's version back to the version that the fork started from. So reversing it in the origin
//! makes the fork's change there, and merges it with whatever the origin has changed meanwhile.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::path::{TreePath, host_path, spelling_of};
use belay_catalog::evidence::AppliedFork;
use belay_catalog::moves::Choice;
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_tree::changes::FileChange;
use belay_tree::files::{FileKind, Files, Node};
use belay_tree::git::Item;
use belay_tree::left_out::LeftOutReason;
use belay_tree::python_environment;
use belay_tree::snapshot::{Body, Entry};
use belay_tree::view::FolderView;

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
    /// The directories among `paths` that get only their owner and mode.
    pub shallow: Vec<TreePath>,
    /// The changes that were asked for, including those that the origin has already.
    pub named: Vec<TreePath>,
    pub conflicts: Vec<Conflict>,
    pub kept: Vec<Kept>,
    /// How many changed files stay in the fork, because they were not asked for.
    pub left: usize,
}

/// For each path, the fork's checkpoint whose version of it the origin has had: the last one that was applied there, or
/// else the first.
struct Bases<'a> {
    /// The applies that are in effect, newest first.
    applied: Vec<&'a AppliedFork>,
}

impl Bases<'_> {
    /// `needs_naming` says that an apply without paths leaves `path` out.
    fn of(&self, path: &TreePath, needs_naming: bool) -> CheckpointNumber {
        let covers = |own: &&&AppliedFork| {
            let is_chosen = own.only.iter().any(|only| path.starts_with(only) || only.starts_with(path));
            (is_chosen || (own.only.is_empty() && !needs_naming))
                && !own.except.iter().any(|kept| path.starts_with(kept))
        };
        self.applied.iter().find(covers).map_or(CheckpointNumber::FIRST, |own| own.at)
    }

    fn all(&self) -> BTreeSet<CheckpointNumber> {
        self.applied.iter().map(|own| own.at).chain([CheckpointNumber::FIRST]).collect()
    }

    /// Sorts out the changes that count. `changes` gives those since a base, each with its path. Where the user names a
    /// path that has none, all that the fork ever did there counts, since it may have been taken back.
    fn select<T>(
        &self,
        choice: &Choice,
        needs_naming: bool,
        changes: impl Fn(CheckpointNumber) -> Result<Vec<(TreePath, T)>>,
    ) -> Result<Vec<(CheckpointNumber, T)>> {
        let mut all = Vec::new();
        for base in self.all() {
            all.extend(
                changes(base)?
                    .into_iter()
                    .map(|(path, change)| (self.of(&path, needs_naming) == base, base, path, change)),
            );
        }
        let has_news =
            |named: &&TreePath| all.iter().any(|(counts, _, path, _)| *counts && path.starts_with(named));
        let again =
            Vec::from_iter(choice.only.iter().map(|only| &only.path).filter(|named| !has_news(named)));
        let is_again =
            |path: &TreePath| again.iter().any(|named| path.starts_with(named) || named.starts_with(path));
        all.retain(
            |(counts, base, path, _)| if is_again(path) { *base == CheckpointNumber::FIRST } else { *counts },
        );
        if !self.applied.is_empty() {
            all.sort_by(|a, b| a.2.parts().cmp(b.2.parts()));
        }
        Ok(all.into_iter().map(|(_, base, _, change)| (base, change)).collect())
    }
}

/// The planner words a database's or a repository's changes for an undo.
pub(crate) fn as_applied(detail: &str) -> String {
    detail.replace("restores ", "adds ").replace("reverts ", "changes ")
}

impl History<'_> {
    /// Retention keeps the checkpoints on both sides of each apply, for as long as the fork exists.
    fn fork_and_bases(&self, fork: &Fork) -> Result<(Sandbox, Bases<'_>)> {
        let in_effect = self.steps().iter().rev().filter(|step| !self.standing.is_undone(step));
        let applied = in_effect
            .filter_map(|step| step.footprint.applied.as_deref())
            .filter(|own| own.fork == fork.identity);
        Ok((self.sandbox.engine.sandbox_by_id(fork.id)?, Bases { applied: applied.collect() }))
    }

    /// The fork's changes in the host directories, and sentences on the changes that stay in the fork.
    pub(crate) fn fork_changes(&self, fork: &Fork, choice: &Choice) -> Result<(Vec<Change>, Vec<String>)> {
        let ((source, bases), name) = (self.fork_and_bases(fork)?, &fork.name);
        let (mut changes, mut notes) = (Vec::new(), Vec::new());
        for folder in source.folders().iter().filter(|folder| !folder.is_read_only) {
            if folder.is_layer() {
                notes.extend(has_changed_home(&source, fork.at)?.then(|| format!("the changes in its home stay in {name}; `belay apply {name} --home` copies them to the real one")));
                continue;
            }
            let view = |number| folder.view(&source.engine.store, &source.state(number)?).map(Arc::new);
            let (wanted, root) = (view(fork.at)?, folder.spec.root.path());
            if !wanted.snapshot.exists || !wanted.snapshot.root.is_dir() {
                return Err(Error::new(
                    ErrorKind::FolderGone,
                    format!("{} of {name} is gone", root.display()),
                )
                .with_hint(format!("`belay rewind {name}` brings it back")));
            }
            let since = |base| {
                let all = Change::all(Area::Saved(folder.index), &wanted, &view(base)?, false)?;
                Ok(all
                    .into_iter()
                    .map(|change| (folder.place.below(change.subject.path()), change))
                    .collect())
            };
            for (_, change) in bases.select(choice, false, since)? {
                let [entry, _] = change.entries()?;
                if change.subject.repository().is_some() && !self.is_repository_of_its_own(&change)? {
                    let has_commits =
                        matches!(change.subject, Subject::Git(_, Item::Ref(_)) | Subject::Whole(..));
                    notes.extend(has_commits.then(|| format!("its commits and branches stay in {name}, so its files arrive as uncommitted changes")));
                } else if entry
                    .as_ref()
                    .map_or(Ok(false), |entry| leads_into(root, &wanted, change.subject.path(), entry))?
                {
                    notes.push(format!(
                        "{} stays in {name}, since it points into that fork",
                        folder.place.below(change.subject.path())
                    ));
                } else if !matches!(
                    entry.as_ref().and_then(Entry::left_out),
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
        let (source, bases) = self.fork_and_bases(fork)?;
        let wanted = source.view(Moment::Checkpoint(fork.at))?;
        let is_named = |path: &TreePath| choice.only.iter().any(|only| path.starts_with(&only.path));
        let is_work = |path: &TreePath| {
            let is_trace = |top: &&str| path.starts_with(&TreePath::machine_root().join(&top[1..]));
            !belay_tree::changes::noise::is_cache(path) && !TRACES_OF_RUNNING.iter().any(is_trace)
        };
        let is_on_disk = |path: &TreePath| {
            !self
                .directories
                .iter()
                .any(|mount| path.starts_with(&mount.place) || mount.place.starts_with(path))
        };
        let mut files = bases.select(choice, !self.directories.is_empty(), |base| {
            let all = source.changed_files(&source.view(Moment::Checkpoint(base))?, &wanted)?.into_iter();
            Ok(all
                .filter(|file| is_on_disk(&file.path) && (is_named(&file.path) || is_work(&file.path)))
                .map(|file| (file.path.clone(), file))
                .collect())
        })?;
        let is_all = self.directories.is_empty() && choice.only.is_empty();
        found.left = files
            .extract_if(.., |(_, file)| !is_all && !is_named(&file.path))
            .filter(|(_, file)| file.kind != FileKind::Dir)
            .count();
        found.named = files.iter().map(|(_, file)| file.path.clone()).collect();
        if files.is_empty() {
            return Ok(found);
        }

        let live = self.sandbox.view(if self.is_saved {
            Moment::Checkpoint(self.standing.head)
        } else {
            Moment::Now
        })?;
        let mut own_changes = HashMap::new();
        for base in BTreeSet::from_iter(files.iter().map(|(base, _)| *base)) {
            let since = self.sandbox.changed_files(&source.view(Moment::Checkpoint(base))?, &live)?;
            own_changes.insert(
                base,
                HashMap::<TreePath, FileChange>::from_iter(
                    since.into_iter().map(|file| (file.path.clone(), file)),
                ),
            );
        }
        let (wanted, live, mut staying) = (wanted.files(), live.files(), Vec::new());
        let is_directory = |node: &Option<Node>| node.as_ref().is_some_and(|node| node.kind == FileKind::Dir);
        for (base, file) in &files {
            // A path that has changed its kind is listed twice, so ask what each side has there.
            let (since, [theirs, ours]) =
                (&own_changes[base], [wanted.find(&file.path, false)?, live.find(&file.path, false)?]);
            let is_shallow = is_directory(&theirs) && is_directory(&ours);
            let is_in_the_way = match since.get(&file.path) {
                _ if is_alike((&wanted, &theirs), (&live, &ours))? => continue,
                Some(_) => true,
                None if is_directory(&ours) && !is_shallow => {
                    since.values().any(|own| own.new.is_some() && own.path.starts_with(&file.path))
                }
                None => {
                    theirs.is_some()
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
            found.shallow.extend(is_shallow.then(|| file.path.clone()));
            found.paths.push(file.path.clone());
        }
        // Any other directory is copied whole.
        let is_whole = |path: &TreePath| !found.shallow.contains(path);
        found.paths.retain(|path| !is_whole(path) || !staying.iter().any(|kept| kept.starts_with(path)));
        found.paths.dedup_by(|inner, outer| inner.starts_with(outer) && is_whole(outer));
        found.conflicts.dedup_by(|a, b| a.path == b.path);
        found.kept.dedup();
        Ok(found)
    }
}

/// Whether a container has changed more than caches outside its project, up to checkpoint `at`.
fn has_changed_home(container: &Sandbox, at: CheckpointNumber) -> Result<bool> {
    let ([first, last], shared) = (
        [CheckpointNumber::FIRST, at].map(|number| container.view(Moment::Checkpoint(number))),
        container.shared_folders(),
    );
    let is_shared = |path: &TreePath| {
        shared.iter().any(|own| path.starts_with(&own.place) || own.place.starts_with(path))
    };
    Ok(container
        .changed_files(&first?, &last?)?
        .iter()
        .any(|file| file.noise.is_none() && !is_shared(&file.path)))
}

/// Whether `entry` is a link, a worktree's `.git` or a Python environment's script, through which a program would change the
/// files below `root`.
fn leads_into(root: &Path, view: &FolderView, path: &TreePath, entry: &Entry) -> Result<bool> {
    Ok(match &entry.body {
        Body::Symlink(target) => spelling_of(root, host_path(target)).is_some(),
        Body::File { size: ..4096, .. } if entry.name == ".git" => view
            .read(entry)?
            .strip_prefix(b"gitdir:")
            .is_some_and(|target| spelling_of(root, host_path(target.trim_ascii())).is_some()),
        _ => python_environment::script(view, path, entry)?
            .is_some_and(|text| python_environment::with_moved_root(&text, root, root).is_some()),
    })
}

/// Whether both have nothing, or the same. A directory's contents do not count.
fn is_alike((ours, one): (&Files, &Option<Node>), (theirs, other): (&Files, &Option<Node>)) -> Result<bool> {
    let (Some(one), Some(other)) = (one, other) else { return Ok(one.is_none() && other.is_none()) };
    let hash = |files: &Files, node: &Node| {
        let mut hasher = blake3::Hasher::new();
        files.tree.chunks(node)?.try_for_each(|chunk| chunk.map(|bytes| _ = hasher.update(&bytes)))?;
        Ok::<_, Error>(hasher.finalize())
    };
    Ok((one.kind, one.mode, one.uid, one.gid) == (other.kind, other.mode, other.uid, other.gid)
        && (one.kind == FileKind::Dir
            || (one.size == other.size && hash(ours, one)? == hash(theirs, other)?)))
}
