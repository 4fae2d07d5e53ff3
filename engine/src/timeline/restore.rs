//! Puts some paths back, and leaves all else as it is.

use super::{Cause, Draft, Moment, Move, Moved, Outcome, RewindOptions, Way, record_move};
use crate::diff::FileChange;
use crate::error::{Error, Result};
use crate::folder::{self, Tracked};
use crate::machine;
use crate::path::TreePath;
use crate::sandbox::Sandbox;

impl Sandbox {
    /// What differs at `paths`, from checkpoint `from` to now. Changes nothing.
    pub fn preview_restore(&self, paths: &[TreePath], from: u64) -> Result<Vec<FileChange>> {
        let paths = self.real_paths(paths, from)?;
        let mut changes =
            self.changed_files(&self.view(Moment::Checkpoint(from))?, &self.view(Moment::Now)?)?;
        changes.retain(|change| paths.iter().any(|path| change.path.starts_with(path)));
        Ok(changes)
    }

    /// Saves the live state, then makes each of `paths` as checkpoint `from` has it. [`redo`](Self::redo) takes that back.
    pub fn restore(&self, paths: &[TreePath], from: u64, options: &RewindOptions) -> Result<Moved> {
        self.restore_exactly(self.real_paths(paths, from)?, from, options)
    }

    /// The paths lead through no link. One that `from` lacks is removed.
    pub(crate) fn restore_exactly(
        &self,
        paths: Vec<TreePath>,
        from: u64,
        options: &RewindOptions,
    ) -> Result<Moved> {
        self.complete_rewind()?;
        self.travel(from, Way::Restore { paths, from }, &[], options)
    }

    /// Where `paths` lead in that checkpoint, if they can be restored.
    fn real_paths(&self, paths: &[TreePath], from: u64) -> Result<Vec<TreePath>> {
        let (source, folders) = (self.files(Moment::Checkpoint(from))?, self.spec.folders());
        let real = |path: &TreePath| {
            source.get(path, false).map_err(|error| {
                error.within(self.name.checkpoint(from)).with_hint(format!(
                    "`belay history {} {}` lists its versions",
                    self.name,
                    crate::exec::quote(path.to_string().as_bytes())
                ))
            })?;
            let path = source.locate(path, false)?.map_or_else(|| path.clone(), |(real, _)| real);
            let refuse = |why: &str, hint: &str| Err(Error::usage(format!("{path} {why}")).with_hint(hint));
            match holder(&folders, &path) {
                Some(mount) if mount.is_read_only => {
                    refuse("is in a read-only mount", "`belay cp --at REF` copies it anywhere")
                }
                None if path.is_root() || folders.iter().any(|mount| mount.place.starts_with(&path)) => {
                    refuse(
                        "has other filesystems below it",
                        "give the paths inside it, or use `belay rewind`",
                    )
                }
                _ => Ok(path),
            }
        };
        paths.iter().map(real).collect()
    }

    /// The guest writes its disk, and host directories go back as in any rewind. The caller holds the locks.
    pub(super) fn restore_paths(&self, wanted: &Move, paths: &[TreePath], from: u64) -> Result<Outcome> {
        let save = |cause| {
            let draft = Draft::new(cause, &wanted.actor);
            match self.folder() {
                Some(_) => folder::save(self, &draft, &[]),
                None => machine::ensure_running(self, false)
                    .and_then(|()| machine::checkpoint_running(self, &draft)),
            }
        };
        let folders = self.spec.folders();
        let (on_host, on_disk): (Vec<_>, Vec<_>) =
            paths.iter().cloned().partition(|path| holder(&folders, path).is_some());
        let guard = save(Cause::Rewind)?;
        let mut done = Move { target: guard, ..wanted.clone() };
        let mut outcome = Outcome { saved: guard, left_alone: Vec::new(), warnings: Vec::new() };
        let way_back = |error: Error| match on_disk.is_empty() {
            true => error,
            false => error.with_hint(format!(
                "`belay rewind {} --to {guard}` returns to before the attempt",
                self.name
            )),
        };
        if !on_disk.is_empty() {
            machine::replace(self, [from, guard], &on_disk).map_err(way_back)?;
            done.target = save(Cause::Restore).map_err(way_back)?;
        }
        if !on_host.is_empty() {
            let live = done.target;
            done.target = folder::graft(self, [from, live], &on_host, &wanted.actor).map_err(way_back)?;
            // This is what a later command completes, should this one be killed.
            let rest = Move { way: Way::Restore { paths: on_host.clone(), from }, ..done.clone() };
            let put_back = folder::put_back(self, &rest, live, || Ok(()));
            outcome = put_back.or_else(|error| self.drop_unreached(done.target).and(Err(way_back(error))))?;
            outcome.saved = if on_disk.is_empty() { outcome.saved } else { guard };
            outcome.left_alone.retain(|left| paths.iter().any(|path| left.path.starts_with(path)));
        }
        self.engine.store.write(|db| record_move(db, self.id, &done, outcome.saved)).map(|()| outcome)
    }
}

fn holder<'a>(folders: &'a [Tracked], path: &TreePath) -> Option<&'a Tracked> {
    folders.iter().find(|folder| path.starts_with(&folder.place))
}
