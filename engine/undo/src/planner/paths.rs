//! Reverses the change to one file, link or directory, and merges text with later edits.

use std::collections::BTreeSet;
use std::sync::Arc;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::path::TreePath;
use belay_tree::editor::PathState;
use belay_tree::left_out::LeftOutReason;
use belay_tree::snapshot::{Body, Entry, Meta};
use belay_tree::view::FolderView;

use super::{Planner, Resolution};
use crate::change::{Area, Change};
use crate::lines::LineEdit;
use crate::merge::{self, Clash, Merged, Scope};
use crate::request::Kept;
use crate::subject::Subject;

impl Planner<'_> {
    /// Reverses a change to one path.
    /// `made_directories` are the directories that the step created and that are still to be removed.
    pub(super) fn path(&mut self, change: &Change, made_directories: &[&Change]) -> Result<()> {
        let ([old, new], path) = (change.entries()?, change.subject.path());
        if new.as_ref().is_some_and(Entry::is_dir) && !old.as_ref().is_some_and(Entry::is_dir) {
            let inside = made_directories
                .iter()
                .filter(|own| own.area == change.area && own.subject.path().starts_with(path));
            self.remove_emptied(inside.copied())?;
        }
        let live = self.editor(change.area).look(path)?;
        let unknown = if let PathState::Unknown(why) = live { Some(why) } else { None };
        if let Some(why) =
            old.as_ref().and_then(Entry::left_out).or(unknown.filter(|why| *why != LeftOutReason::Discarded))
        {
            self.keep(Kept::unsaved(self.shown(change), why));
            return Ok(());
        }
        let lines = self.lines_chosen(change);
        let resolution = match (&old, &new, live) {
            (Some(old), Some(new), PathState::Other(live))
                if [old, new, &live].iter().all(|entry| entry.is_file()) =>
            {
                self.file(change, [old, new, &live], &lines)?
            }
            (_, _, live) => {
                self.findings.matched.extend(lines.iter().map(|(index, _)| index));
                other_than_file(old, new, live)
            }
        };
        self.resolve(change, resolution)
    }

    /// The line numbers that `--only` selects in this file, each with its index in [`Choice::only`].
    /// Empty if the whole file is selected.
    fn lines_chosen(&self, change: &Change) -> Vec<(usize, u32)> {
        let (path, only) = (self.shown(change), &self.rules.choice.only);
        let is_whole = only.iter().any(|only| only.line.is_none() && path.starts_with(&only.path));
        let lines = only.iter().enumerate().filter(|(_, only)| only.path == path && !is_whole);
        lines.filter_map(|(index, only)| Some((index, only.line?))).collect()
    }

    fn file(
        &mut self,
        change: &Change,
        [old, new, live]: [&Entry; 3],
        lines: &[(usize, u32)],
    ) -> Result<Resolution> {
        let (meta, is_meta_clean) = merge_meta([&old.meta, &new.meta, &live.meta]);
        let with =
            |body: &Body| Some(Entry { name: live.name.clone(), meta: meta.clone(), body: body.clone() });
        let (entry, conflict) = if live.has_same_content(new) && lines.is_empty() {
            (with(&old.body), None)
        } else if (old.has_same_content(new) || live.has_same_content(old)) && lines.is_empty() {
            (with(&live.body), None)
        } else {
            match self.merge_text(change, [old, new, live], lines)? {
                (Merged::Clean(text), view) if lines.is_empty() => {
                    if text == view.read(live)? {
                        (
                            Some(Entry {
                                meta: Meta { mtime: live.meta.mtime, ..meta.clone() },
                                ..live.clone()
                            }),
                            None,
                        )
                    } else {
                        self.note_detail(change, "merged with later edits, which stay");
                        (with(&view.make_file(text)?), None)
                    }
                }
                (Merged::Clean(text), view) => {
                    (Some(Entry { body: view.make_file(text)?, ..live.clone() }), None)
                }
                (Merged::Conflict(text), view) => {
                    (with(&view.make_file(text)?), Some("the same lines were edited since"))
                }
                (Merged::NotText, _) if lines.is_empty() => {
                    (with(&old.body), Some("it has changed since, and is not text"))
                }
                _ => return Ok(Resolution::Leave),
            }
        };
        Ok(
            match conflict
                .or((!is_meta_clean && lines.is_empty()).then_some("its mode or owner has changed again"))
            {
                Some(reason) => Resolution::Conflict(reason, entry),
                None if entry.as_ref() == Some(live) => Resolution::Leave,
                None if live.has_same_content(old)
                    && !live.has_same_content(new)
                    && meta.timeless() == live.meta.timeless() =>
                {
                    Resolution::Leave
                }
                None => Resolution::Set(entry),
            },
        )
    }

    /// Merges the three versions of a text file. Also returns the view in which to create the merged file.
    fn merge_text(
        &mut self,
        change: &Change,
        versions: [&Entry; 3],
        lines: &[(usize, u32)],
    ) -> Result<(Merged, Arc<FolderView>)> {
        let view = Arc::clone(self.editor(change.area).view());
        if versions.iter().any(|entry| !merge::is_small_file(entry)) {
            return Ok((Merged::NotText, view));
        }
        let texts = [change.old.read(versions[0])?, change.new.read(versions[1])?, view.read(versions[2])?];
        let texts = texts.each_ref().map(Vec::as_slice);
        let has_hunk = |(_, line): &&(usize, u32)| {
            matches!(merge::reverse(texts, &[*line]), Merged::Clean(_) | Merged::Conflict(_))
        };
        self.findings.matched.extend(lines.iter().filter(has_hunk).map(|(index, _)| index));
        let only = Vec::from_iter(lines.iter().map(|(_, line)| *line));
        Ok((self.merge(change, |clashes| merge::reverse_noting(texts, Scope::Hunks(&only), clashes)), view))
    }

    fn merge(&mut self, change: &Change, merge: impl FnOnce(&mut Vec<Clash>) -> Merged) -> Merged {
        let (mut clashes, path) = (Vec::new(), self.shown(change));
        let merged = merge(&mut clashes);
        self.findings.clashes.extend(clashes.into_iter().map(|clash| (path.clone(), clash)));
        merged
    }

    /// Makes `edit` to the live file, which is at `path` in `area`.
    pub(crate) fn edit_lines(&mut self, area: Area, path: TreePath, edit: &LineEdit) -> Result<()> {
        let view = Arc::clone(self.editor(area).view());
        let refuse = |why: &str| {
            Error::new(ErrorKind::UnknownPath, format!("{} {why}", edit.path))
                .with_hint("take back the whole file")
        };
        let live = view.entry(&path)?.filter(merge::is_small_file);
        let live = live.ok_or_else(|| refuse("is not there now as a text file"))?;
        let change = Change {
            area,
            subject: Subject::Path(path),
            old: Arc::clone(&view),
            new: Arc::clone(&view),
            round: 0,
            shared: BTreeSet::new(),
        };
        let (text, with) =
            (view.read(&live)?, |text| view.make_file(text).map(|body| Some(Entry { body, ..live.clone() })));
        let resolution = match self.merge(&change, |clashes| edit.merge_into(&text, clashes)) {
            Merged::Clean(merged) if merged == text => {
                return Err(Error::new(ErrorKind::NothingToUndo, "these lines have been taken back already"));
            }
            Merged::Clean(merged) if edit.removes_empty_file && merged == merge::byte_order_mark(&merged) => {
                Resolution::Set(None)
            }
            Merged::Clean(merged) => Resolution::Set(with(merged)?),
            Merged::Conflict(merged) => {
                Resolution::Conflict("the same lines were edited since", with(merged)?)
            }
            Merged::NotText | Merged::NoSuchHunk => {
                return Err(refuse("is not text in the same encoding now"));
            }
        };
        self.resolve(&change, resolution)
    }
}

/// Decides what to do with a path that is not a regular file in at least one of the three versions.
fn other_than_file(old: Option<Entry>, new: Option<Entry>, live: PathState) -> Resolution {
    let is_like = |entry: &Option<Entry>| match (entry, &live) {
        (None, PathState::Nothing | PathState::Blocked) => true,
        (Some(entry), PathState::Other(live)) => {
            entry.has_same_content(live) && entry.meta.timeless() == live.meta.timeless()
        }
        _ => false,
    };
    let [was_directory, became_directory] =
        [&old, &new].map(|entry| entry.as_ref().filter(|entry| entry.is_dir()));
    match (was_directory, became_directory, &live) {
        (Some(was), Some(became), PathState::Directory { meta, .. }) => {
            match merge_meta([&was.meta, &became.meta, meta]) {
                (merged, _) if merged.timeless() == meta.timeless() => Resolution::Leave,
                (meta, true) => Resolution::Set(Some(Entry { meta, ..was.clone() })),
                (meta, false) => Resolution::Conflict(
                    "its mode or owner has changed again",
                    Some(Entry { meta, ..was.clone() }),
                ),
            }
        }
        // Either the deleted directory was created again, or the directory whose mode changed is gone.
        (Some(_), None, PathState::Directory { .. }) | (Some(_), Some(_), _) => Resolution::Leave,
        (_, _, PathState::Unknown(_)) | (None, Some(_), PathState::Directory { is_empty: true, .. }) => {
            Resolution::Set(old)
        }
        (_, _, PathState::Blocked) if old.is_some() => {
            Resolution::Conflict("a file has taken the place of a directory above it", old)
        }
        _ if is_like(&new) => Resolution::Set(old),
        _ if is_like(&old) => Resolution::Leave,
        (_, _, PathState::Nothing) => Resolution::Conflict("it was deleted since", old),
        _ if new.is_none() => Resolution::Conflict("it was created again since", old),
        _ => Resolution::Conflict("it has changed since", old),
    }
}

/// Reverses a change of mode, owner and extended attributes.
/// The flag is false if a later change to the same attribute conflicts.
fn merge_meta([old, new, live]: [&Meta; 3]) -> (Meta, bool) {
    fn pick<T: Clone + PartialEq>([old, new, live]: [&T; 3], is_clean: &mut bool) -> T {
        *is_clean &= old == new || live == new || live == old;
        if old == new { live } else { old }.clone()
    }
    let mut is_clean = true;
    let meta = Meta {
        mode: pick([&old.mode, &new.mode, &live.mode], &mut is_clean),
        uid: pick([&old.uid, &new.uid, &live.uid], &mut is_clean),
        gid: pick([&old.gid, &new.gid, &live.gid], &mut is_clean),
        xattrs: pick([&old.xattrs, &new.xattrs, &live.xattrs], &mut is_clean),
        mtime: old.mtime,
    };
    (meta, is_clean)
}
