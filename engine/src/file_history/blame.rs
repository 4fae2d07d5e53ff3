//! The step that wrote each line of a file.
//!
//! The lines are followed back through the file's versions. A line belongs to the change before which it was not there.
//! An undo or a restore writes no lines of its own, so the lines that it brought back are looked for in older versions.

use std::ops::Range;
use std::sync::Arc;

use belay_base::error::Result;
use belay_base::ids::{CheckpointNumber, SessionId, StepNumber};
use belay_base::path::TreePath;
use belay_base::text::Encoding;
use belay_catalog::checkpoints::Cause;
use belay_catalog::runs::Run;
use belay_catalog::timeline::Timeline;
use belay_history::sandbox::Sandbox;
use belay_history::view::{Moment, View};
use belay_tree::changes::have_same_bytes;
use belay_tree::diff::lines::LineMap;
use belay_tree::files::Node;
use belay_undo::steps::Makers;

use super::actor_of;

pub struct Blame {
    pub text: String,
    /// The author of each line. `None` for a line that was not asked for.
    pub authors: Vec<Option<Arc<Author>>>,
}

#[derive(Debug)]
pub struct Author {
    /// The first state that has the line.
    pub at: Moment,
    /// `None` if no step wrote the line.
    pub step: Option<StepNumber>,
    pub command: Option<String>,
    pub run: Option<Run>,
    pub session: Option<SessionId>,
    /// `None` if the line was there from the start, or if its step was thinned out.
    pub actor: Option<String>,
}

/// Lines whose author is still unknown, with the version of the file that they are in.
struct Trail {
    text: Arc<str>,
    /// Each line's index in the blamed file, and its index in `text`.
    lines: Vec<(u32, u32)>,
}

impl Trail {
    /// Removes the lines that `older` has too, and returns them with their indices in `older`.
    fn take_found_in(&mut self, older: &str) -> Vec<(u32, u32)> {
        let (map, mut found) = (LineMap::of_texts(older, &self.text), Vec::new());
        self.lines.retain(|&(own, line)| map.backward(line).map(|line| found.push((own, line))).is_none());
        found
    }
}

/// Finds the authors of `path` as it is at `at`. With `only`, just those of the lines with these indices.
pub fn blame(
    sandbox: &Sandbox,
    timeline: &Timeline,
    path: &TreePath,
    at: Moment,
    encoding: Encoding,
    only: Option<Range<u32>>,
) -> Result<Blame> {
    let (_lease, makers) =
        (sandbox.engine.store.lease(&*sandbox.engine.reporter)?, Makers::new(sandbox, timeline)?);
    let mut view = sandbox.view(at)?;
    let text = view.files().read_text(path, encoding)?;
    let (mut path, mut node) = view
        .files()
        .locate(path, true)?
        .map_or_else(|| (path.clone(), None), |(real, node)| (real, Some(node)));
    let count = text.lines().count() as u32;
    let wanted = (0..count).filter(|line| only.as_ref().is_none_or(|only| only.contains(line)));
    let mut trail = Trail { text: text.as_str().into(), lines: wanted.map(|line| (line, line)).collect() };
    let (mut authors, mut brought_back) = (vec![None; count as usize], Vec::<Trail>::new());
    let mut credit = |lines: &[(u32, u32)], at: Moment, path: &TreePath| {
        if !lines.is_empty() {
            let (step, checkpoint) =
                (makers.of(at, path)?, at.checkpoint().and_then(|number| timeline.checkpoint(number)));
            let actor = match checkpoint {
                Some(own) => actor_of(step, own).filter(|_| own.parent.is_some()),
                None => Some(step.map_or("human", |step| &step.actor).to_owned()),
            };
            let run =
                step.and_then(|step| timeline.runs.iter().rfind(|run| Some(run.number) == step.run)).cloned();
            let (command, session) = (step.map(|step| step.line.clone()), step.and_then(|step| step.session));
            let author =
                Arc::new(Author { at, step: step.map(|step| step.step), command, run, session, actor });
            lines.iter().for_each(|&(own, _)| authors[own as usize] = Some(Arc::clone(&author)));
        }
        Result::<()>::Ok(())
    };
    let (mut newer, start) = (at, at.checkpoint().unwrap_or_else(|| timeline.head()));
    for number in timeline.ancestry(start).filter(|&number| Moment::Checkpoint(number) != at) {
        if trail.lines.is_empty() && brought_back.is_empty() {
            break;
        }
        sandbox.engine.reporter.check_cancelled()?;
        let older = sandbox.view_of(number, &sandbox.state(number)?)?;
        let (old_path, old_node) = earlier_version(sandbox, &path, node.is_some(), [&older, &view])?;
        let is_same = match (&old_node, &node) {
            (Some(old), Some(new)) => have_same_bytes((&older.files(), old), (&view.files(), new))?,
            (old, new) => old.is_none() && new.is_none(),
        };
        if !is_same {
            let text = old_node.as_ref().and_then(|old| older.files().text_of(&old_path, old, encoding).ok());
            let text: Arc<str> = text.unwrap_or_default().into();
            let mut lines = trail.take_found_in(&text);
            credit(&trail.lines, newer, &path)?;
            brought_back.iter_mut().for_each(|own| lines.extend(own.take_found_in(&text)));
            let gone = std::mem::replace(&mut trail, Trail { text, lines });
            let cause =
                newer.checkpoint().and_then(|number| timeline.checkpoint(number)).map(|own| own.cause);
            brought_back.extend(matches!(cause, Some(Cause::Undo | Cause::Restore)).then_some(gone));
            brought_back.retain(|own| !own.lines.is_empty());
        }
        (view, path, node, newer) = (older, old_path, old_node, Moment::Checkpoint(number));
    }
    credit(&trail.lines, Moment::Checkpoint(CheckpointNumber::FIRST), &path)?;
    Ok(Blame { text, authors })
}

/// The path and the node in `older` of the file that is at `path` in `newer`, if it `exists` there.
fn earlier_version(
    sandbox: &Sandbox,
    path: &TreePath,
    exists: bool,
    [older, newer]: [&View; 2],
) -> Result<(TreePath, Option<Node>)> {
    let node = older.files().find(path, false)?.filter(|node| node.left_out.is_none());
    if node.is_none() && exists {
        let mut changes = sandbox.changed_and_renamed(older, newer)?.into_iter();
        if let Some(rename) = changes.find(|file| file.path == *path && file.old_path.is_some()) {
            return Ok((rename.source().clone(), rename.old));
        }
    }
    Ok((path.clone(), node))
}
