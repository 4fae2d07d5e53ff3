//! What a reviewer leaves behind: comments, viewed marks, edits, and the time of the last look.

use belay_engine::comments::Lines;
use belay_engine::viewed::Viewed;
use belay_history::view::Moment;
use belay_view::document::NEW;

use super::{App, Dialog, Effect, Errand, Landing, Outing, Pane, Position, Question, RowId, Subject, Tab};

impl App {
    pub(super) fn send_errand(&mut self, errand: Errand) {
        self.effects.extend(self.sandbox().cloned().map(|sandbox| Effect::Errand(sandbox, errand)));
    }

    /// Asks for a comment on the selected lines, or for the new text of the comment that the cursor is on.
    pub(super) fn ask_for_comment(&mut self) {
        let ask = || {
            let (stream, pair) = self.shown_stream().filter(|_| self.focus == Pane::Diff).zip(self.pair())?;
            let ((viewer, items), (index, file)) =
                stream.selection().filter(|(viewer, _)| !viewer.content.is_converted).zip(stream.file())?;
            if let Some(Subject::Comment(own)) =
                viewer.subject_at(*items.start()).filter(|_| stream.anchor.is_none())
            {
                return Some(Dialog::Ask(
                    Question::Reword(viewer.comments[own].number),
                    viewer.comments[own].text.as_str().into(),
                ));
            }
            let (side, range) = viewer.lines_of(items)?;
            let (path, at) = match self.wanted(index).since {
                _ if side == NEW => (&file.path, pair.to),
                Some(viewed) => (&file.path, Moment::Checkpoint(viewed)),
                None => (file.source(), Moment::Checkpoint(pair.from)),
            };
            let code = range
                .clone()
                .take(5)
                .filter_map(|line| Some(viewer.side(side)?.line(line).to_owned()))
                .collect();
            Some(Dialog::Ask(
                Question::Comment(
                    Lines {
                        path: path.clone(),
                        at,
                        shown: Some(viewer.side(side)?.text().to_owned()),
                        range,
                        encoding: self.encoding,
                    },
                    code,
                ),
                Default::default(),
            ))
        };
        match ask() {
            Some(dialog) => self.dialog = Some(dialog),
            None => self.warn("a comment goes on a line of a file's own text; put the cursor on one"),
        }
    }

    /// Marks the cursor's file or directory as viewed and goes on to the next one, or removes the mark.
    pub(super) fn toggle_viewed(&mut self) {
        let is_on_tree = self.is_on_tree();
        let Some((stream, pair)) = self.shown_stream().filter(|stream| !stream.is_empty()).zip(self.pair())
        else {
            return self.warn("select a file first");
        };
        let node = stream.tree.outline.selected().filter(|_| is_on_tree).unwrap_or(stream.cursor.node);
        let (files, diff) =
            (Vec::from_iter(stream.tree.files_below(node)), std::sync::Arc::clone(&stream.tree.diff));
        let was_viewed = files.iter().all(|file| stream.viewed.get(file) == Some(&Viewed::Whole));
        self.with_stream(|stream, _| {
            for &file in &files {
                stream.set_open(file, None);
                match was_viewed {
                    true => stream.viewed.remove(&file),
                    false => stream.viewed.insert(file, Viewed::Whole),
                };
            }
            let next = stream
                .sections(stream.tree.nodes[node].end - 1, false)
                .find(|&node| stream.open_file(node).is_some());
            next.filter(|_| !was_viewed).into_iter().for_each(|next| {
                stream.put_cursor(
                    Position { node: next, item: 0, row: 0 },
                    (!is_on_tree).then_some(Landing::FirstHunk),
                )
            });
        });
        // A file that showed only what was new shows all of its changes again.
        self.current.asked.contents += u64::from(was_viewed);
        self.send_errand(match was_viewed {
            true => Errand::UnmarkViewed(files.iter().map(|&file| diff.files[file].path.clone()).collect()),
            false => Errand::MarkViewed(diff, files, pair.to),
        });
    }

    pub(super) fn open_editor(&mut self) {
        let Some((stream, (_, file))) = self.shown_stream().and_then(|stream| Some((stream, stream.file()?)))
        else {
            return self.warn("select a file first");
        };
        let viewer = stream.viewer(stream.cursor.node);
        let item = viewer.and_then(|viewer| {
            stream
                .cursor
                .item
                .checked_sub(1)
                .or_else(|| Some(*viewer.hunk_near(0, viewer.document.len())?.start()))
        });
        let place = viewer.zip(item).and_then(|(viewer, item)| {
            let (side, line) = viewer.line_near(item)?;
            Some((viewer.side(side)?.text().to_owned(), line))
        });
        let (shown, line) = place.unwrap_or_default();
        let outing = Outing::Edit {
            path: file.path.clone(),
            at: self.pair().map_or(Moment::Now, |pair| pair.to),
            shown,
            line,
        };
        self.effects.extend(self.sandbox().cloned().map(|sandbox| Effect::Outing(sandbox, outing)));
    }

    /// Shows everything from the last look to the live state.
    pub(super) fn show_whats_new(&mut self) {
        if self.go_to_row(RowId::Now) {
            self.current.since = self.current.since.or(Some(self.current.notes.last_look));
            self.show_tab(Tab::Files);
            self.focus = Pane::Diff;
        }
    }

    /// Ends the view of what is new once the user has left it.
    pub(super) fn settle_since(&mut self) {
        if self.current.since.is_some() && !self.is_on_now() {
            self.end_look();
        }
    }

    /// Records that the user has seen everything up to head.
    pub(super) fn end_look(&mut self) {
        self.current.since = None;
        let newest =
            self.history().map(|history| history.head).filter(|&head| head != self.current.notes.last_look);
        if let Some(head) = newest.filter(|_| !self.readonly) {
            self.current.notes.last_look = head;
            self.send_errand(Errand::Looked(head));
        }
    }

    /// How many steps have changed something since the last look.
    pub(crate) fn new_steps(&self) -> usize {
        let (steps, look) =
            (self.history().map_or(&[][..], |history| &history.timeline.steps), self.current.notes.last_look);
        steps
            .iter()
            .filter(|step| step.after.is_some_and(|after| after > look && after != step.before))
            .count()
    }
}
