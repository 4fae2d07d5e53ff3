//! Finding one's way in the stream: opening what the cursor is on, searching, and jumping between rows and files.

use belay_view::Needle;

use super::{App, Effect, Landing, Pane, Position, Query, RowId, Subject, Tab};

impl App {
    /// Gives the stream the focus, with the cursor on a change.
    pub(super) fn enter_stream(&mut self) {
        self.focus = Pane::Diff;
        self.with_stream(|stream, _| {
            (stream.cursor.item == 0 && !stream.is_empty())
                .then(|| stream.put_cursor(stream.cursor, Some(Landing::FirstHunk)))
        });
    }

    /// Acts on Enter in the stream.
    pub(super) fn open_in_stream(&mut self) {
        let Some(stream) = self.shown_stream().filter(|stream| !stream.is_empty()) else { return };
        let Some((viewer, item)) = stream.line() else { return self.toggle_section() };
        let author = viewer.author_at(item).filter(|_| self.is_blaming).cloned();
        match (viewer.subject_at(item), author) {
            (Some(Subject::Comment(_)), _) => self.act(crate::keys::Action::Comment),
            (Some(Subject::Move(file, side, line)), _) => self.show_file(file, Landing::Line(side, line)),
            (_, Some(author)) => {
                let path = stream.file().map(|(_, file)| (file.path.to_string(), Landing::FirstHunk));
                let step = self.history().and_then(|history| {
                    history.timeline.steps.iter().find(|step| Some(step.step) == author.step)
                });
                let row = step
                    .map(|step| RowId::Step(step.id))
                    .or(author.at.checkpoint().map(RowId::Checkpoint))
                    .unwrap_or(RowId::Now);
                if Some(row) != self.entry_id() && self.go_to_row(row) {
                    self.current.wanted_file = path;
                    self.show_tab(Tab::Files);
                }
            }
            _ => drop(self.with_stream(|stream, frame| stream.unfold(item, frame.palette))),
        }
    }

    /// Opens or folds the cursor's file, or opens its folded directory.
    fn toggle_section(&mut self) {
        self.with_stream(|stream, _| match stream.file() {
            Some((file, _)) => stream.set_open(file, Some(stream.why_folded(file).is_some())),
            None => {
                stream.tree.outline.set_folded(stream.cursor.node, false);
                stream.go_to(stream.cursor.node, None);
            }
        });
    }

    /// Opens a file of the stream, and moves the cursor into it.
    pub(super) fn show_file(&mut self, file: usize, landing: Landing) {
        self.with_stream(|stream, _| {
            let node = stream.tree.node_of(|index, _| index == file)?;
            stream.set_open(file, Some(true));
            stream.go_to(node, Some(landing));
            Some(())
        });
    }

    /// Shows `wanted_file`, if the selected row's diff has arrived.
    pub(super) fn select_wanted_file(&mut self) {
        let is_there = !self.is_comparing();
        if let Some((path, landing)) = self.current.wanted_file.take_if(|_| is_there) {
            let file = self
                .tree()
                .and_then(|tree| tree.diff.files.iter().rposition(|file| file.path.to_string() == path));
            file.into_iter().for_each(|file| self.show_file(file, landing));
        }
    }

    /// Selects a row of the timeline, even if a fold or the filter hides it. Returns false if there is no such row.
    pub(super) fn go_to_row(&mut self, id: RowId) -> bool {
        let Some(history) = self.history_mut() else { return false };
        if history.position(id).is_none() {
            history.folded.clear();
            history.change_filter(|filter| *filter = Default::default());
        }
        let Some(row) = history.position(id) else {
            self.warn("the timeline has no row for that");
            return false;
        };
        (self.current.cursor.at, self.current.mark) = (row, None);
        true
    }

    pub(super) fn next_hunk(&mut self, backwards: bool) {
        if self.tab == Tab::Files {
            self.focus = Pane::Diff;
            if self.with_stream(|stream, frame| stream.next_hunk(backwards, frame)) == Some(false) {
                self.say(if backwards { "this is the first change" } else { "this is the last change" });
            }
        }
    }

    /// Goes to the next match in the cursor's file, or else starts a search of the other files that comes back to it.
    pub(super) fn search_stream(&mut self, needle: Needle, backwards: bool) {
        if self.with_stream(|stream, frame| stream.next_match(&needle, backwards, frame)) == Some(true) {
            return;
        }
        let Some((stream, source)) = self.stream().zip(self.source()) else { return };
        let Position { node, .. } = stream.cursor;
        let mut wrapped = Vec::from_iter(stream.sections(node, !backwards));
        wrapped.reverse();
        let files = stream
            .sections(node, backwards)
            .chain(wrapped)
            .chain([node])
            .filter_map(|node| stream.tree.file_at(node));
        let wanted = files.map(|file| self.wanted(file)).filter(|wanted| wanted.driver.is_none()).collect();
        self.effects.push(Effect::Query(Query::Search(source, wanted, (needle, backwards))));
    }

    pub(super) fn toggle_selection(&mut self) {
        let is_on_line =
            self.focus == Pane::Diff && self.shown_stream().is_some_and(|stream| stream.line().is_some());
        match self.stream_mut().filter(|_| is_on_line) {
            Some(stream) => stream.anchor = stream.anchor.xor(Some(stream.cursor.item)),
            None => self.warn("put the cursor on a line of a diff first"),
        }
    }
}
