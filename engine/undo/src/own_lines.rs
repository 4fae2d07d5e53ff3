//! Keeps other people's lines out of the diff of some steps.
//!
//! Someone else may edit a file between two steps of a run. That edit is then put on the diff's old side too, so that only
//! the run's own lines differ.

use std::collections::BTreeMap;
use std::sync::Arc;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_tree::editor::Editor;
use belay_tree::snapshot::Entry;
use belay_tree::view::FolderView;

use crate::change::{Area, Change};
use crate::merge::{self, Merged};
use crate::subject::Subject;

/// Returns `old` with the edits that others made to the files that `changes` are in. `changes` are oldest first, and lie
/// between the versions `old` and `new` of the host directory with this `index`.
pub(crate) fn with_others_edits(
    index: usize,
    [old, new]: [&Arc<FolderView>; 2],
    changes: &[Change],
) -> Result<Arc<FolderView>> {
    let mut by_path = BTreeMap::<&TreePath, Vec<&Change>>::new();
    for change in changes
        .iter()
        .filter(|change| change.area == Area::Saved(index) && matches!(change.subject, Subject::Path(_)))
    {
        by_path.entry(change.subject.path()).or_default().push(change);
    }
    let mut editor = None;
    for (path, own) in by_path {
        let views = Vec::from_iter(
            [old].into_iter().chain(own.iter().flat_map(|change| [&change.old, &change.new])).chain([new]),
        );
        let entries = views
            .iter()
            .map(|view| Ok(view.entry(path)?.filter(merge::is_small_file)))
            .collect::<Result<Option<Vec<Entry>>>>()?;
        // Each pair is the file at the start and at the end of a time in which none of the steps changed it.
        let Some(entries) =
            entries.filter(|all| all.chunks(2).any(|pair| !pair[0].has_same_content(&pair[1])))
        else {
            continue;
        };
        let read = |at: usize| views[at].read(&entries[at]);
        let mut text = Some(read(entries.len() - 1)?);
        for before in (1..entries.len() - 1).step_by(2).rev() {
            let Some(later) = text else { break };
            text = match merge::reverse([&read(before)?, &read(before + 1)?, &later], &[]) {
                Merged::Clean(text) | Merged::Conflict(text) => Some(text),
                Merged::NotText | Merged::NoSuchHunk => None,
            };
        }
        if let Some(text) = text {
            let entry = Entry { body: old.make_file(text)?, ..entries[0].clone() };
            editor.get_or_insert_with(|| Editor::new(Arc::clone(old))).set(path, Some(entry), old)?;
        }
    }
    editor.map_or_else(|| Ok(Arc::clone(old)), |editor| editor.finish(old.snapshot.exists).map(Arc::new))
}
