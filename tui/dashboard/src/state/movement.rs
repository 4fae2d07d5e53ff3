//! Movement within a pane: by rows, through folds, between hunks and between search matches.

use super::cursor::{Outline, round_from};
use super::{App, Cursor, FileTree, Kind, Pane, Tab};
use crate::keys::Action;
use crate::layout::inside;

impl App {
    /// Returns how many rows `action` moves the selection by. `None` if it is not a movement.
    pub(super) fn distance(&self, action: Action, page: u16) -> Option<isize> {
        let page = page.saturating_sub(2).max(1) as isize;
        match action {
            Action::Down => Some(1),
            Action::Up => Some(-1),
            Action::PageDown => Some(page),
            Action::PageUp => Some(-page),
            Action::Last => Some(isize::MAX),
            Action::First => Some(isize::MIN),
            _ => None,
        }
    }

    pub(super) fn page_height(&self) -> u16 {
        let areas = self.areas();
        match (self.focus, self.tab) {
            (Pane::Sandboxes, _) => inside(areas.sandboxes).height,
            (Pane::Timeline, _) => inside(areas.timeline).height,
            (Pane::Detail, Tab::Files) => inside(areas.tree).height,
            (_, Tab::Trace) => areas.spans.height,
            _ => areas.tab.height,
        }
    }

    /// The tree of the Files tab or of the Trace tab.
    pub(super) fn outline(&mut self) -> Option<&mut Outline> {
        match self.tab {
            Tab::Files => self.stream_mut().map(|stream| &mut stream.tree.outline),
            Tab::Trace => self.spans_mut().map(|spans| &mut spans.outline),
            Tab::Output | Tab::Packages | Tab::Processes | Tab::Log | Tab::Review => None,
        }
    }

    pub(super) fn step(&mut self, pane: Pane, by: isize) {
        match (pane, self.tab) {
            (Pane::Sandboxes, _) => self.sandbox_cursor.step(by, self.sandbox_rows()),
            (Pane::Timeline, _) => {
                let rows = self.timeline_rows();
                self.current.cursor.step(by, rows);
                if self.entry().is_some_and(|(_, entry)| matches!(entry.kind, Kind::Join(_))) {
                    self.current.cursor.step(if by < 0 { -1 } else { 1 }, rows);
                }
            }
            (Pane::Terminal, _) => {}
            (Pane::Diff, _) => drop(self.with_stream(|stream, frame| stream.step(by, frame))),
            (Pane::Detail, Tab::Output) => {
                let height = self.areas().tab.height;
                self.output_mut().into_iter().for_each(|output| output.scroll(by, height));
            }
            (Pane::Detail, Tab::Files) => drop(self.with_stream(|stream, _| {
                stream.tree.outline.step(by);
                stream.follow_tree();
            })),
            (Pane::Detail, Tab::Trace) => self.outline().into_iter().for_each(|outline| outline.step(by)),
            (Pane::Detail, _) => self.current.list_cursor.step(by, self.current.list.len()),
        }
    }

    pub(super) fn open(&mut self) {
        match self.focus {
            Pane::Sandboxes => self.focus = Pane::Timeline,
            Pane::Timeline if self.tab == Tab::Files => self.enter_stream(),
            Pane::Timeline => self.focus = Pane::Detail,
            Pane::Terminal => {}
            Pane::Detail if self.tab == Tab::Review => self.show_evidence(),
            Pane::Detail
                if self.tab == Tab::Files
                    && let Some(file) = self.tree_file() =>
            {
                self.show_in_stream(file)
            }
            Pane::Detail => {
                if let Some((outline, node)) =
                    self.outline().and_then(|outline| outline.selected().map(|node| (outline, node)))
                {
                    outline.set_folded(node, !outline.is_folded(node));
                }
                self.step(Pane::Detail, 0);
            }
            Pane::Diff => self.open_in_stream(),
        }
    }

    /// The file that is selected in the tree.
    fn tree_file(&self) -> Option<usize> {
        self.tree().and_then(|tree| tree.file_at(tree.outline.selected()?))
    }

    fn show_in_stream(&mut self, file: usize) {
        self.focus = Pane::Diff;
        self.show_file(file, super::Landing::FirstHunk);
    }

    pub(super) fn sideways(&mut self, rightwards: bool) {
        let now = self.now;
        match (self.focus, self.tab) {
            (Pane::Diff, _) => {
                let has_moved = self.with_stream(|stream, frame| stream.pan(rightwards, frame)) == Some(true);
                self.focus = if has_moved || rightwards { Pane::Diff } else { Pane::Detail };
                return;
            }
            (Pane::Detail, Tab::Trace) => {
                self.spans_mut().into_iter().for_each(|spans| spans.pan(rightwards, now))
            }
            (Pane::Detail, Tab::Files) if !rightwards => match self
                .outline()
                .and_then(|outline| outline.selected().map(|node| (outline, node)))
            {
                Some((outline, node)) if outline.has_children(node) && !outline.is_folded(node) => {
                    outline.set_folded(node, true)
                }
                Some((outline, node)) if let Some(parent) = outline.parent(node) => outline.select(parent),
                _ => self.focus = Pane::Timeline,
            },
            (Pane::Detail, Tab::Files) if self.tree_file().is_none() => {
                self.outline().into_iter().for_each(|outline| {
                    outline.selected().into_iter().for_each(|node| outline.set_folded(node, false))
                });
            }
            (Pane::Timeline, _) if self.is_run_folded() == Some(rightwards) => self.fold_run(!rightwards),
            (Pane::Timeline, _) if rightwards => self.focus = Pane::Detail,
            _ if rightwards => self.open(),
            (Pane::Detail, _) => self.focus = Pane::Timeline,
            _ if self.listed().len() > 1 => self.focus = Pane::Sandboxes,
            _ => {}
        }
        if self.is_on_tree() {
            self.step(Pane::Detail, 0);
        }
    }

    /// Whether the selected run is folded. `None` if the selected row is not a run.
    fn is_run_folded(&self) -> Option<bool> {
        self.entry().and_then(|(history, entry)| Some(history.folded.contains(&history.run(entry)?.number)))
    }

    /// Folds or unfolds the selected run. Only rows below it change, so the cursor needs no adjusting.
    fn fold_run(&mut self, is_folded: bool) {
        let number = self.entry().and_then(|(history, entry)| Some(history.run(entry)?.number));
        if let (Some(number), Some(Ok(history))) = (number, &mut self.current.history) {
            let others = history.folded.iter().copied().filter(|&other| other != number);
            history.fold(others.chain(is_folded.then_some(number)).collect());
        }
    }

    pub(super) fn next_match(&mut self, backwards: bool) {
        let Some(needle) = self.needle.clone() else { return };
        let seek = |cursor: Cursor, length: usize, text: &dyn Fn(usize) -> String| {
            round_from(cursor.at, length, backwards).find(|&row| needle.is_in(&text(row)))
        };
        let is_found = match (self.focus, self.tab) {
            (Pane::Sandboxes, _) => {
                let row = seek(self.sandbox_cursor, self.listed().len(), &|row| {
                    self.listed()[row].info.name.to_string()
                });
                row.map(|row| self.sandbox_cursor.at = row).is_some()
            }
            (Pane::Timeline, _) => {
                let row = self.history().and_then(|history| {
                    seek(self.current.cursor, history.entries.len(), &|row| {
                        history.title(&history.entries[row])
                    })
                });
                row.map(|row| self.current.cursor.at = row).is_some()
            }
            (Pane::Terminal, _) => false,
            (Pane::Diff, _) => return self.search_stream(needle, backwards),
            (Pane::Detail, Tab::Output) => self
                .output_mut()
                .is_some_and(|output| output.jump(&output.printed.matches(&needle), backwards)),
            (Pane::Detail, Tab::Files) => self.stream_mut().is_some_and(|stream| {
                let FileTree { nodes, diff, outline, .. } = &mut stream.tree;
                let path = |node: usize| {
                    nodes[node]
                        .file
                        .filter(|_| nodes[node].tally.is_none())
                        .map(|file| diff.files[file].path.to_string())
                };
                let is_found =
                    outline.seek(backwards, |node| path(node).is_some_and(|path| needle.is_in(&path)));
                stream.follow_tree();
                is_found
            }),
            (Pane::Detail, Tab::Trace) => self.spans_mut().is_some_and(|spans| {
                spans.seek(backwards, |span| {
                    needle.is_in(&span.name)
                        || span.attributes.iter().any(|(_, value)| needle.is_in(&value.to_string()))
                })
            }),
            (Pane::Detail, _) => {
                let row = seek(self.current.list_cursor, self.current.list.len(), &|row| {
                    self.current.list[row].to_string()
                });
                row.map(|row| self.current.list_cursor.at = row).is_some()
            }
        };
        if !is_found {
            self.warn_not_found();
        }
    }

    pub(super) fn warn_not_found(&mut self) {
        self.needle
            .clone()
            .into_iter()
            .for_each(|needle| self.warn(format!("nothing in this pane has \"{}\"", needle.text())));
    }
}
