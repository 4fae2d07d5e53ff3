//! Turns what the cursor is on into a request to take it back: a run, a step, a directory, a file, a hunk or lines.

use std::collections::BTreeSet;

use belay_base::error::{Error, Result};
use belay_catalog::moves::Only;
use belay_catalog::steps::Step;
use belay_tree::changes::FileChange;
use belay_undo::lines::LineEdit;
use belay_undo::request::{Goal, Request};

use super::{App, Confirming, Dialog, Kind, Pair, Pane, Stream, Tab, Viewer};

/// How far from a hunk the cursor may be, among the unchanged lines around it.
const HUNK_REACH: usize = 3;

impl App {
    pub(super) fn take_back(&mut self) {
        let is_in_files = self.is_on_tree() || self.focus == Pane::Diff;
        let request = match self.shown_stream().filter(|stream| !stream.is_empty()).zip(self.pair()) {
            Some((stream, pair)) if is_in_files => self.request_in_files(stream, pair),
            _ if is_in_files && self.is_comparing() => return self.warn("the files are not there yet"),
            _ if is_in_files => return self.warn("no file changed here"),
            _ if (self.focus, self.tab) == (Pane::Detail, Tab::Review) => return self.decide(false),
            _ => self.goal_of_row().map(Request::new),
        };
        match request {
            Ok(request) => self.confirm_request(request),
            Err(error) => self.warn(error.to_string()),
        }
    }

    pub(super) fn confirm_request(&mut self, request: Request) {
        self.stream_mut().into_iter().for_each(|stream| stream.anchor = None);
        self.dialog =
            self.sandbox().cloned().map(|sandbox| Dialog::Confirm(Confirming::new(sandbox, request, None)));
    }

    fn goal_of_row(&self) -> Result<Goal> {
        let Some((history, entry)) = self.entry() else { return Ok(Goal::UndoLast(None)) };
        match (
            self.pair().filter(|_| self.current.mark.is_some() && self.pair() != history.pair(entry)),
            history.command(entry),
            history.run(entry),
        ) {
            (Some(marked), ..) => match Vec::from_iter(self.steps_in(marked).map(|step| step.step)) {
                steps if steps.is_empty() => {
                    Err(Error::usage("no step between these rows is left to take back"))
                }
                steps => Ok(Goal::Undo(steps)),
            },
            (_, Some(step), _) => Ok(Goal::Undo(vec![step.step])),
            (.., Some(run)) => Ok(Goal::Reject(run.number)),
            _ if entry.kind == Kind::Outside => Err(Error::usage(
                "no step made these edits; rewind, or open them and take back a file or a hunk",
            )),
            _ if entry.kind == Kind::Now || entry.number == Some(history.head) => Ok(Goal::UndoLast(None)),
            _ => Err(Error::usage(
                "this row is a checkpoint, which a rewind returns to; select a step to take back",
            )),
        }
    }

    /// The steps whose changes `pair` shows, and that have not been taken back.
    fn steps_in(&self, pair: Pair) -> impl Iterator<Item = &Step> {
        let is_between = move |step: &Step| {
            step.before >= pair.from
                && step.after.is_some_and(|after| {
                    after != step.before && pair.to.checkpoint().is_none_or(|to| after <= to)
                })
        };
        let is_shown = move |step: &&Step| {
            !step.is_read_only() && pair.owner.map_or_else(|| is_between(step), |owner| owner.has(step))
        };
        self.history().into_iter().flat_map(move |history| {
            history.timeline.steps.iter().filter(is_shown).filter(|step| !history.undone.contains(&step.step))
        })
    }

    fn request_in_files(&self, stream: &Stream, pair: Pair) -> Result<Request> {
        let node = stream.tree.outline.selected().filter(|_| self.is_on_tree()).unwrap_or(stream.cursor.node);
        let file =
            stream.tree.file_at(node).map(|index| (&stream.tree.diff.files[index], self.wanted(index).since));
        let viewer =
            stream.viewer(node).filter(|viewer| !viewer.content.is_converted && viewer.text().is_some());
        let lines = |picked: [BTreeSet<u32>; 2]| {
            let ((file, since), text) = file
                .zip(viewer.and_then(Viewer::text))
                .ok_or_else(|| Error::usage("this file has no lines to take back"))?;
            let edit =
                LineEdit::new(file.path.clone(), (since.unwrap_or(pair.from), pair.to), text, &picked)?;
            Ok(Request::new(Goal::Lines(Box::new(if file.old.is_none() {
                edit.in_added_file()
            } else {
                edit
            }))))
        };
        if stream.anchor.is_some() && file.is_some_and(|(file, _)| file.new.is_none()) {
            return Err(Error::usage("a removed file comes back whole; end the selection first"));
        }
        let is_whole =
            |file: &FileChange| file.new.is_none() || (file.old.is_none() && stream.anchor.is_none());
        match stream.selection().filter(|_| {
            viewer.is_some()
                && self.focus == Pane::Diff
                && !file.is_some_and(|(file, since)| since.is_none() && is_whole(file))
        }) {
            Some((viewer, items)) if stream.anchor.is_some() => return lines(viewer.changed_lines(items)),
            Some((viewer, items)) => {
                let hunk = viewer.hunk_near(*items.start(), HUNK_REACH).ok_or_else(|| {
                    Error::usage("the cursor is on no hunk; on its header, it stands for the whole file")
                })?;
                return lines(viewer.changed_lines(hunk));
            }
            None => {}
        }
        let path = stream
            .tree
            .path_of(node)
            .ok_or_else(|| Error::usage("open this group, and choose what to take back in it"))?;
        let is_on_host = self
            .sandbox()
            .is_some_and(|sandbox| sandbox.folders().iter().any(|own| path.starts_with(&own.place)));
        let steps = Vec::from_iter(self.steps_in(pair).map(|step| step.step));
        let old_path = file.map_or(&path, |(file, _)| file.source()).clone();
        match viewer.zip(file) {
            _ if pair.owner.is_some() && is_on_host && file.is_none_or(|(_, since)| since.is_none()) => {
                if steps.is_empty() {
                    return Err(Error::usage("this has been taken back already"));
                }
                let mut request = Request::new(Goal::Undo(steps));
                request.choice.only = BTreeSet::from([path, old_path])
                    .into_iter()
                    .map(|path| Only { path, line: None })
                    .collect();
                Ok(request)
            }
            Some((viewer, (file, _)))
                if is_on_host
                    && file.new.is_some()
                    && file.old_path.is_none()
                    && viewer.hunk_near(0, viewer.document.len()).is_some() =>
            {
                lines(viewer.changed_lines(0..=viewer.document.len()))
            }
            _ => Ok(Request::new(Goal::Restore {
                paths: vec![old_path],
                from: file.and_then(|(_, since)| since).unwrap_or(pair.from),
            })),
        }
    }
}
