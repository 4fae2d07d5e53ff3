//! Finds the changes in a container's home that the real home does not have yet.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::path::{TreePath, path_bytes};
use belay_history::sandbox::{Container, Sandbox};
use belay_history::view::Moment;
use belay_tree::changes::is_cache;
use belay_tree::git::stage_the_same;
use belay_tree::snapshot::{Body, Entry, FileTime};
use belay_tree::view::FolderView;
use belay_tree::view::layer::{UNLISTED, find, is_transparent, is_unremarkable};
use belay_undo::history::StepStatuses;
use belay_undo::request::Kept;

/// A file or a whole directory that the container has otherwise than the real home had it.
pub(crate) struct Pending {
    /// Relative to the home.
    pub path: TreePath,
    /// What the container has. `None` for a deletion.
    pub wanted: Option<Entry>,
    /// What the real home may have without a conflict: what the container changed, and what was last applied.
    pub expected: Vec<Option<Entry>>,
}

pub(crate) struct Search<'a> {
    container: &'a dyn Container,
    /// The container's layer, merged with the real files that lay under it.
    pub view: Arc<FolderView>,
    applies: Applies,
    hidden: Vec<TreePath>,
    /// The paths that the user has named, relative to the home. Empty for all.
    chosen: Vec<TreePath>,
    pub pending: Vec<Pending>,
    pub kept: Vec<Kept>,
}

/// One path in the layer, in the merged view, and in the real home when the layer covered it.
#[derive(Clone, Copy)]
struct Versions<'a> {
    raw: Option<&'a Entry>,
    wanted: Option<&'a Entry>,
    real: Option<&'a Entry>,
}

/// A path in the real home, relative to `/`.
pub(crate) fn on_host(container: &dyn Container, path: &TreePath) -> TreePath {
    TreePath::default().resolve(path_bytes(container.real_home())).unwrap_or_default().below(path)
}

/// What the applies that are in effect have written.
pub(crate) struct Applies {
    /// The real home, relative to `/`.
    home: TreePath,
    /// Oldest first: an apply's paths, and a snapshot of `/` that holds those.
    written: Vec<(BTreeSet<TreePath>, FolderView)>,
}

impl Applies {
    pub(crate) fn of(sandbox: &Sandbox, container: &dyn Container) -> Result<Self> {
        let mut steps = sandbox.read(|rows| rows.steps_with_outside())?;
        if !steps.is_empty() {
            let timeline = sandbox.timeline()?;
            let standing = StepStatuses::new(&timeline);
            steps.retain(|step| !standing.is_undone(step));
        }
        let written = steps.into_iter().filter_map(|step| step.outside).filter_map(|own| {
            Some(
                FolderView::of_outside(&sandbox.engine.store, own.after?)
                    .map(|view| (own.paths.iter().cloned().collect(), view)),
            )
        });
        Ok(Self { home: on_host(container, &TreePath::default()), written: written.collect::<Result<_>>()? })
    }

    /// What the last apply of `path`, which is relative to the home, has left there. `None` if it was never applied.
    pub(crate) fn last_at(&self, path: &TreePath) -> Result<Option<Option<Entry>>> {
        let path = self.home.below(path);
        let last =
            self.written.iter().rfind(|(paths, _)| path.ancestors().any(|above| paths.contains(&above)));
        last.map(|(_, view)| view.entry(&path)).transpose()
    }

    /// Whether `path`, or something above or below it, was applied.
    pub(crate) fn reaches(&self, path: &TreePath) -> bool {
        let path = self.home.below(path);
        self.written.iter().any(|(paths, view)| {
            path.ancestors().any(|above| paths.contains(&above))
                || view.entry(&path).is_ok_and(|own| own.is_some())
        })
    }
}

impl<'a> Search<'a> {
    /// Searches the container as it is at `at`, at and below `paths`. Without paths, caches are skipped.
    pub(crate) fn run(sandbox: &'a Sandbox, at: Moment, paths: &[TreePath]) -> Result<Self> {
        let other_kind = || {
            Error::usage(format!(
                "{} is a {}, and has no home of its own to apply",
                sandbox.name,
                sandbox.kind()
            ))
            .with_hint("this is for containers")
        };
        let container = sandbox.backend.container().ok_or_else(other_kind)?;
        let in_home = |path: &TreePath| match (
            sandbox.shared_folders().iter().any(|own| path.starts_with(&own.place)),
            path.strip_prefix(container.home()),
        ) {
            (false, Some(below)) => Ok(below),
            (true, _) => Err(Error::new(
                ErrorKind::UnknownPath,
                format!("{path} is live, so the host has its changes already"),
            )
            .with_hint("give a path in the rest of the home")),
            _ => Err(Error::new(ErrorKind::UnknownPath, format!("{path} is not in {}", container.home()))
                .with_hint("`belay cp` copies any other path out")),
        };
        let chosen = paths.iter().map(in_home).collect::<Result<_>>()?;
        let view = Arc::clone(sandbox.view(at)?.folder(0));
        let (applies, hidden) = (Applies::of(sandbox, container)?, container.hidden_in_home());
        let mut search = Self {
            container,
            view: Arc::clone(&view),
            applies,
            hidden,
            chosen,
            pending: Vec::new(),
            kept: Vec::new(),
        };
        if let Some(layer) = &view.layer {
            let [raw, wanted, real] = [&layer.raw.root, &view.snapshot.root, &layer.real]
                .map(|root| view.entry_below(root, container.home()));
            search.visit(
                &TreePath::default(),
                Versions { raw: raw?.as_ref(), wanted: wanted?.as_ref(), real: real?.as_ref() },
                false,
            )?;
        }
        Ok(search)
    }

    /// `is_covered` says that the layer has deleted or replaced a directory above `path`.
    fn visit(
        &mut self,
        path: &TreePath,
        Versions { raw, wanted, real }: Versions,
        is_covered: bool,
    ) -> Result<()> {
        let is_chosen = if self.chosen.is_empty() {
            !is_cache(path)
        } else {
            self.chosen.iter().any(|own| path.starts_with(own))
        };
        let leads_to_chosen = self.chosen.iter().any(|own| own.starts_with(path));
        // The merged view does not show an agent's state, nor a directory that is there only for it.
        let is_unseen = raw
            .is_some_and(|raw| raw.left_out().is_some() || (wanted.is_none() && raw.body != Body::Whiteout));
        if let Some(reason) = raw
            .and_then(Entry::left_out)
            .filter(|&reason| is_chosen && !is_unremarkable(reason) && !is_cache(path))
        {
            self.kept.push(Kept::new(self.container.home().below(path), reason));
        }
        if is_unseen || !(is_chosen || leads_to_chosen) {
            return Ok(());
        }
        if self.hidden.contains(path) {
            let is_written = wanted.is_some_and(|wanted| {
                self.view.entries(&wanted.body).is_ok_and(|own| !own.is_empty()) || !wanted.is_dir()
            });
            self.kept.extend(is_written.then(|| {
                Kept::new(self.container.home().below(path), "the real one is hidden from the container")
            }));
            return Ok(());
        }
        let on_disk = self.container.real_home().join(path.relative());
        let is_directory = on_disk.symlink_metadata().is_ok_and(|own| own.is_dir());
        let is_covered = is_covered || !raw.is_some_and(is_transparent);
        let holds_hidden = self.hidden.iter().any(|own| {
            own.starts_with(path)
                && self.container.real_home().join(own.relative()).symlink_metadata().is_ok()
        });
        if !is_chosen || (is_directory && (!is_covered || holds_hidden)) {
            let on_disk = on_disk.symlink_metadata().ok().map(|own| own.mode() & 0o7777);
            if let Some((mode, before)) = wanted
                .zip(real)
                .map(|(wanted, real)| (wanted.meta.mode, real.meta.mode))
                .filter(|_| is_chosen)
                && mode != before
                && mode != before | 0o700
                && on_disk != Some(mode)
            {
                self.kept.push(Kept::new(
                    self.container.home().below(path),
                    format!("a directory's own mode; use `chmod {mode:o}`"),
                ));
            }
            let lists = [raw, wanted, real].map(|entry| self.view.entries_of(entry));
            let [raw, wanted, real] = lists.map(|list| list.map(|own| own.to_vec()));
            let (raw, wanted, real) = (raw?, wanted?, real?);
            let deleted = real.iter().filter(|own| is_covered && own.name != UNLISTED);
            for name in BTreeSet::from_iter(raw.iter().chain(deleted).map(|own| &own.name)) {
                self.visit(
                    &path.join(name),
                    Versions { raw: find(&raw, name), wanted: find(&wanted, name), real: find(&real, name) },
                    is_covered,
                )?;
            }
            return Ok(());
        }
        let expected = Vec::from_iter([real.cloned()].into_iter().chain(self.applies.last_at(path)?));
        if !is_like(&self.view, wanted, expected.last().and_then(Option::as_ref))? {
            self.pending.push(Pending { path: path.clone(), wanted: wanted.cloned(), expected });
        }
        Ok(())
    }
}

/// Whether a container's `entry` has the contents and modes of `known`. Nothing that the container wrote is like a real
/// file that was not read.
pub(super) fn is_like(view: &FolderView, entry: Option<&Entry>, known: Option<&Entry>) -> Result<bool> {
    compare(view, entry, known, UnreadFiles::MatchOnlyThemselves)
}

/// Whether the real home's `entry` has the contents and modes of `known`. Where that was not read, `entry` must be no
/// newer than it.
pub(crate) fn is_still(view: &FolderView, entry: Option<&Entry>, known: Option<&Entry>) -> Result<bool> {
    compare(view, entry, known, UnreadFiles::MatchOlderFiles)
}

#[derive(Clone, Copy, PartialEq)]
enum UnreadFiles {
    MatchOnlyThemselves,
    MatchOlderFiles,
}

fn compare(
    view: &FolderView,
    entry: Option<&Entry>,
    known: Option<&Entry>,
    unread: UnreadFiles,
) -> Result<bool> {
    let (Some(entry), Some(known)) = (entry, known) else { return Ok(entry.is_none() && known.is_none()) };
    let goes_by_time = unread == UnreadFiles::MatchOlderFiles;
    if let Body::Unread { .. } = known.body {
        return if goes_by_time {
            is_older(view, entry, known.meta.mtime)
        } else {
            Ok(entry.body == known.body)
        };
    }
    if !entry.is_dir() || !known.is_dir() || entry.has_same_content(known) {
        let is_same =
            entry.has_same_content(known) || (entry.name == "index" && stage_the_same(view, [entry, known]));
        return Ok(is_same && entry.meta.mode == known.meta.mode);
    }
    let (entries, known) = (view.entries(&entry.body)?, view.entries(&known.body)?);
    let unlisted = find(&known, UNLISTED.as_bytes()).filter(|_| goes_by_time);
    let names = entries.iter().chain(known.iter()).map(|own| &own.name);
    for name in BTreeSet::from_iter(names.filter(|name| !goes_by_time || *name != UNLISTED)) {
        if !compare(view, find(&entries, name), find(&known, name).or(unlisted), unread)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn is_older(view: &FolderView, entry: &Entry, time: FileTime) -> Result<bool> {
    let children = view.entries(&entry.body)?;
    children.iter().try_fold(entry.meta.mtime <= time, |is_older_so_far, child| {
        Ok(is_older_so_far && is_older(view, child, time)?)
    })
}
