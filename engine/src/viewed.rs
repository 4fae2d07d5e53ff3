//! Marks for the files that a reviewer has viewed. A mark is on a file's content, so a file that changes is unviewed.

use std::collections::HashMap;

use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_catalog::timeline::Timeline;
use belay_catalog::viewed::ViewedMark;
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_tree::changes::FileChange;
use belay_tree::diff::Diff;
use belay_tree::files::{FileKind, Files, Node};

use crate::checkpoint::save_changes;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Viewed {
    /// The file has been viewed as it is on the diff's new side.
    Whole,
    /// The file was viewed as it was at this checkpoint, which lies between the diff's two sides.
    Until(CheckpointNumber),
}

fn id_of(files: &Files, node: &Node) -> Result<String> {
    Ok(hex::encode(files.tree.content_id(node)?.0))
}

/// Identifies what the new side of `diff` holds at the file's path.
fn content_of(diff: &Diff, file: &FileChange) -> Result<String> {
    Ok(match &file.new {
        None => "removed".to_owned(),
        Some(node) if matches!(node.kind, FileKind::File | FileKind::Symlink) => {
            format!("{} {:o}", id_of(diff.sides()[1], node)?, node.mode)
        }
        // Nothing identifies the contents of a directory, so the mark holds for this state only.
        Some(_) => diff.to.clone(),
    })
}

/// Marks some files of `diff`, whose new side is `to`, as viewed.
pub fn mark(sandbox: &Sandbox, diff: &Diff, files: &[usize], to: Moment) -> Result<()> {
    // Save the live state, so that the viewed version can be compared with a later one.
    let checkpoint =
        to.checkpoint().map_or_else(|| save_changes(sandbox).map(|saved| saved.id.number()), Ok)?;
    let mark = |&index: &usize| {
        let file = &diff.files[index];
        Ok(ViewedMark { path: file.path.clone(), content: content_of(diff, file)?, checkpoint })
    };
    let marks = files.iter().map(mark).collect::<Result<Vec<_>>>()?;
    sandbox.write_for_reader(|rows| marks.iter().try_for_each(|mark| rows.mark_viewed(mark)))
}

pub fn unmark(sandbox: &Sandbox, paths: &[TreePath]) -> Result<()> {
    sandbox.write_for_reader(|rows| paths.iter().try_for_each(|path| rows.unmark_viewed(path)))
}

/// How much has been viewed of the files of `diff`, by their index. The diff goes from checkpoint `from` to `to`.
pub fn of_diff(
    sandbox: &Sandbox,
    timeline: &Timeline,
    diff: &Diff,
    (from, to): (CheckpointNumber, Moment),
) -> Result<HashMap<usize, Viewed>> {
    let (marks, mut found) = (sandbox.read(|rows| rows.viewed_marks())?, HashMap::new());
    let mut by_path = HashMap::<&TreePath, Vec<&ViewedMark>>::new();
    marks.iter().for_each(|mark| by_path.entry(&mark.path).or_default().push(mark));
    let end = to.checkpoint().map_or_else(|| sandbox.head_number(), Ok)?;
    let is_between = |number| {
        number > from && timeline.ancestry(end).take_while(|&own| own >= number).any(|own| own == number)
    };
    for (index, file) in diff.files.iter().enumerate() {
        let Some(marks) = by_path.get(&file.path) else { continue };
        let content = content_of(diff, file)?;
        if marks.iter().any(|mark| mark.content == content) {
            found.insert(index, Viewed::Whole);
        } else if let Some(mark) =
            marks.iter().rfind(|mark| file.new.is_some() && is_between(mark.checkpoint))
        {
            // The file may have changed between being shown and being saved. Then that version was never viewed.
            let files = sandbox.files(Moment::Checkpoint(mark.checkpoint))?;
            let then = files
                .find(&file.path, false)?
                .filter(|node| node.kind == FileKind::File && node.left_out.is_none());
            let id = then.map(|node| id_of(&files, &node)).transpose()?;
            found.extend(
                id.filter(|id| mark.content.starts_with(id)).map(|_| (index, Viewed::Until(mark.checkpoint))),
            );
        }
    }
    Ok(found)
}
