//! Movement within a pane: by rows, through folds, between hunks and between search matches.

use super::cursor::{Outline, round_from};
use super::{App, Cursor, Kind, Pane, Tab};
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
            (_, Tab::Trace) => areas.spans.height,
            _ => areas.tab.height,
        }
    }

    /// The tree of the Files tab or of the Trace tab.
    pub(super) fn outline(&mut self) -> Option<&mut Outline> {
        match self.tab {
            Tab::Files => self.tree_mut().map(|tree| &mut tree.outline),
            Tab::Trace => self.spans_mut().map(|spans| &mut spans.outline),
            Tab::Packages | Tab::Processes | Tab::Log | Tab::Review => None,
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
            (Pane::Diff, _) => drop(self.with_viewer(|viewer, frame| viewer.scroll(by, frame))),
            (Pane::Detail, Tab::Files | Tab::Trace) => {
                self.outline().into_iter().for_each(|outline| outline.step(by))
            }
            (Pane::Detail, _) => self.current.list_cursor.step(by, self.current.list.len()),
        }
    }

    pub(super) fn open(&mut self) {
        match self.focus {
            Pane::Sandboxes => self.focus = Pane::Timeline,
            Pane::Timeline if let Some(is_folded) = self.is_run_folded() => self.fold_run(!is_folded),
            Pane::Timeline => self.focus = Pane::Detail,
            Pane::Terminal => {}
            Pane::Detail if self.tab == Tab::Review => self.show_evidence(),
            Pane::Detail
                if self.tab == Tab::Files && self.tree().is_some_and(|tree| tree.file().is_some()) =>
            {
                self.focus = Pane::Diff
            }
            Pane::Detail => {
                if let Some((outline, node)) =
                    self.outline().and_then(|outline| outline.selected().map(|node| (outline, node)))
                {
                    outline.set_folded(node, !outline.is_folded(node));
                }
            }
            Pane::Diff => drop(self.with_viewer(|viewer, frame| viewer.unfold(None, frame))),
        }
    }

    pub(super) fn sideways(&mut self, rightwards: bool) {
        let now = self.now;
        match (self.focus, self.tab) {
            (Pane::Diff, _) => {
                if self.with_viewer(|viewer, frame| viewer.pan(rightwards, frame)) != Some(true)
                    && !rightwards
                {
                    self.focus = Pane::Detail;
                }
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
            (Pane::Detail, Tab::Files) if self.tree().is_some_and(|tree| tree.file().is_none()) => {
                self.outline().into_iter().for_each(|outline| {
                    outline.selected().into_iter().for_each(|node| outline.set_folded(node, false))
                });
            }
            (Pane::Timeline, _) if self.is_run_folded() == Some(rightwards) => self.fold_run(!rightwards),
            (Pane::Timeline, _) if rightwards => self.focus = Pane::Detail,
            _ if rightwards => self.open(),
            (Pane::Detail, _) => self.focus = Pane::Timeline,
            _ => self.focus = Pane::Sandboxes,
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

    /// Moves to the next hunk, or to the next file after a file's last hunk.
    pub(super) fn next_hunk(&mut self, backwards: bool) {
        if self.tab == Tab::Files
            && self.with_viewer(|viewer, frame| viewer.next_hunk(backwards, frame)) != Some(true)
            && self.tree_mut().is_some_and(|tree| !tree.next_file(backwards))
        {
            self.say(if backwards { "this is the first change" } else { "this is the last change" });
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
            (Pane::Diff, _) => {
                self.with_viewer(|viewer, frame| viewer.next_match(&needle, backwards, frame)) == Some(true)
            }
            (Pane::Detail, Tab::Files) => self.tree_mut().is_some_and(|tree| {
                let path = |node: usize| {
                    tree.nodes[node]
                        .file
                        .filter(|_| tree.nodes[node].tally.is_none())
                        .map(|file| tree.diff.files[file].path.to_string())
                };
                tree.outline.seek(backwards, |node| path(node).is_some_and(|path| needle.is_in(&path)))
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
            self.warn(format!("nothing in this pane has \"{}\"", needle.text()));
        }
    }
}
