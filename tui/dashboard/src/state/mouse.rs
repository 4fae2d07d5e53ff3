//! Handles mouse clicks and the wheel.

use crossterm::event::{MouseButton, MouseEvent, MouseEventKind};
use ratatui::layout::{Position, Rect};

use super::tabs::tab_at;
use super::{App, Pane, Tab};
use crate::layout::inside;

impl App {
    /// The wheel scrolls the pane under the pointer. A click focuses that pane and selects a row,
    /// or opens a row that is already selected.
    pub(super) fn mouse(&mut self, event: MouseEvent) {
        if self.dialog.is_some() || self.is_first_screen() {
            return;
        }
        let (areas, position) = (self.areas(), Position::new(event.column, event.row));
        if self.attached.is_some() && areas.detail.contains(position) {
            if areas.terminal.contains(position) {
                self.mouse_in_terminal(event, areas.terminal.as_position());
            }
            return;
        }
        let list = match self.tab {
            Tab::Files => inside(areas.tree),
            Tab::Trace => areas.spans,
            _ => areas.tab,
        };
        let diff = if self.tab == Tab::Files { areas.tab } else { Rect::ZERO };
        if self.tab != Tab::Files
            && inside(areas.tree).contains(position)
            && event.kind == MouseEventKind::Down(MouseButton::Left)
        {
            self.show_tab(Tab::Files);
            return self.click(Pane::Detail, position.y - inside(areas.tree).y);
        }
        let wheel =
            |pane| if pane == Pane::Diff || (pane, self.tab) == (Pane::Detail, Tab::Output) { 3 } else { 1 };
        let panes = [
            (Pane::Sandboxes, inside(areas.sandboxes)),
            (Pane::Timeline, inside(areas.timeline)),
            (Pane::Detail, list),
            (Pane::Diff, diff),
        ];
        let under = panes.into_iter().find(|(_, area)| area.contains(position));
        match (event.kind, under) {
            (MouseEventKind::ScrollDown, Some((pane, _))) => self.step(pane, wheel(pane)),
            (MouseEventKind::ScrollUp, Some((pane, _))) => self.step(pane, -wheel(pane)),
            (MouseEventKind::Down(MouseButton::Left), Some((pane, area))) => {
                self.click(pane, position.y - area.y)
            }
            (MouseEventKind::Down(MouseButton::Left), None)
                if areas.detail.contains(position) && position.y == areas.detail.y =>
            {
                tab_at(self, position.x - areas.detail.x).into_iter().for_each(|tab| self.show_tab(tab));
            }
            _ => {}
        }
    }

    fn click(&mut self, pane: Pane, row: u16) {
        self.focus = pane;
        let (listed, rows) = (self.listed().len(), self.timeline_rows());
        match pane {
            Pane::Sandboxes => self.sandbox_cursor.click(row, listed),
            Pane::Timeline => {
                self.current.cursor.click(row, rows);
                self.step(pane, 0);
            }
            Pane::Terminal => {}
            Pane::Diff => {
                let opens = self.with_stream(|stream, frame| {
                    let mut rows = stream
                        .window(frame)
                        .into_iter()
                        .flat_map(|(at, part)| part.map(move |row| super::Position { row, ..at }));
                    // The first row is the pinned header.
                    let at = rows
                        .nth(row.into())
                        .map(|at| if row == 0 { super::Position { item: 0, row: 0, ..at } } else { at })?;
                    let was_there = stream.cursor == at;
                    stream.put_cursor(at, None);
                    Some(
                        was_there
                            || stream
                                .line()
                                .is_some_and(|(viewer, item)| viewer.document.fold_at(item).is_some()),
                    )
                });
                if opens == Some(Some(true)) {
                    self.open();
                }
            }
            Pane::Detail => match self.outline() {
                Some(outline) => {
                    let before = outline.cursor.at;
                    outline.cursor.click(row, outline.shown.len());
                    if outline.cursor.row_at(row) == before {
                        self.open();
                    } else {
                        self.step(pane, 0);
                    }
                }
                None => self.current.list_cursor.click(row, self.current.list.len()),
            },
        }
    }
}
