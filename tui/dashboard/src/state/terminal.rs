//! The terminal pane. While it is shown, every key goes to its program, except the keys bound to the pane's actions.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use belay_backends::program::Exec;
use belay_themes::Role;
use belay_wire::TerminalSize;
use crossterm::event::{KeyCode, KeyEvent, MouseEvent, MouseEventKind};
use ratatui::layout::{Position, Rect};
use ratatui::style::Color;
use terminput::Encoding;
use terminput_crossterm::to_terminput;
use vt100::{MouseProtocolEncoding, MouseProtocolMode};

use super::{App, Effect, Pane};
use crate::link::{Order, Picture, Status, Wanted};

const WHEEL_ROWS: i32 = 3;

pub(crate) struct Attached {
    pub(crate) name: Option<String>,
    pub(crate) picture: Arc<Picture>,
    size: TerminalSize,
}

fn size_of(area: Rect) -> TerminalSize {
    TerminalSize { rows: area.height, columns: area.width }
}

impl App {
    pub(super) fn attach(&mut self, agent: Option<Exec>) {
        let Some(sandbox) = self.sandbox().cloned() else { return };
        self.focus = Pane::Terminal;
        let (size, picture) = (size_of(self.areas().terminal), Arc::<Picture>::default());
        let background = match self.palette[Role::Text].bg {
            Some(Color::Rgb(red, green, blue)) => Some([red, green, blue]),
            _ => self.terminal.background,
        };
        let name = agent.as_ref().and_then(|agent| agent.title.clone());
        self.order(Order::Attach(Box::new(Wanted {
            sandbox,
            agent,
            size,
            background,
            picture: Arc::clone(&picture),
        })));
        self.attached = Some(Attached { name, picture, size });
    }

    /// Resizes the terminal, or detaches it if it has lost the focus. Beside it, the timeline shows its newest rows.
    pub(super) fn settle_terminal(&mut self) {
        let size = size_of(self.areas().terminal);
        match (&mut self.attached, self.focus) {
            (None, _) => {}
            (Some(attached), Pane::Terminal) => {
                self.current.cursor.at = 0;
                if std::mem::replace(&mut attached.size, size) != size {
                    self.order(Order::Resize(size));
                }
            }
            (Some(_), _) => {
                self.attached = None;
                self.order(Order::Detach);
            }
        }
    }

    pub(super) fn terminal_changed(&self) {
        self.attached
            .iter()
            .for_each(|attached| attached.picture.is_announced.store(false, Ordering::SeqCst));
    }

    pub(super) fn leave_terminal(&mut self) {
        if self.focus == Pane::Terminal {
            self.focus = Pane::Timeline;
            self.select_head();
        }
    }

    pub(super) fn scroll_terminal(&mut self, back: bool) {
        let rows = i32::from(self.areas().terminal.height / 2).max(1);
        self.order(Order::Scroll(if back { rows } else { -rows }));
    }

    pub(super) fn key_in_terminal(&mut self, key: KeyEvent) {
        let is_over = self
            .attached
            .as_ref()
            .is_none_or(|attached| matches!(attached.picture.seen.lock().status, Status::Over(_)));
        match (self.setup.keymap.in_terminal(key.into()), key.code) {
            (Some(action), _) => self.act(action),

            (None, KeyCode::Enter | KeyCode::Esc) if is_over => self.leave_terminal(),
            (None, code) => {
                let mut bytes = encode(crossterm::event::Event::Key(key));
                let is_cursor = matches!(
                    code,
                    KeyCode::Up
                        | KeyCode::Down
                        | KeyCode::Left
                        | KeyCode::Right
                        | KeyCode::Home
                        | KeyCode::End
                );
                if is_cursor && bytes.len() == 3 && self.terminal_has(vt100::Screen::application_cursor) {
                    bytes[1] = b'O';
                }
                self.order(Order::Write(bytes));
            }
        }
    }

    /// Sends pasted text to the program. Escape characters are removed, so the text cannot end a bracketed paste.
    pub(super) fn paste_in_terminal(&mut self, text: &str) {
        let text = text
            .replace("\r\n", "\r")
            .replace('\n', "\r")
            .replace(|c: char| c.is_control() && !"\r\t".contains(c), "");
        let is_bracketed = self.terminal_has(vt100::Screen::bracketed_paste);
        self.order(Order::Write(
            if is_bracketed { format!("\x1b[200~{text}\x1b[201~") } else { text }.into_bytes(),
        ));
    }

    pub(super) fn mouse_in_terminal(&mut self, event: MouseEvent, corner: Position) {
        let wants_mouse = self.terminal_has(|screen| {
            screen.mouse_protocol_mode() != MouseProtocolMode::None
                && screen.mouse_protocol_encoding() == MouseProtocolEncoding::Sgr
        });
        let own = MouseEvent { column: event.column - corner.x, row: event.row - corner.y, ..event };
        match event.kind {
            _ if wants_mouse => self.order(Order::Write(encode(crossterm::event::Event::Mouse(own)))),
            MouseEventKind::ScrollUp => self.order(Order::Scroll(WHEEL_ROWS)),
            MouseEventKind::ScrollDown => self.order(Order::Scroll(-WHEEL_ROWS)),
            _ => {}
        }
    }

    fn terminal_has(&self, mode: impl Fn(&vt100::Screen) -> bool) -> bool {
        self.attached.as_ref().is_some_and(|attached| mode(attached.picture.seen.lock().parser.screen()))
    }

    fn order(&mut self, order: Order) {
        self.effects.push(Effect::Terminal(order));
    }
}

/// Encodes a key or mouse event as xterm would send it. The result is empty if xterm has no such key.
fn encode(event: crossterm::event::Event) -> Vec<u8> {
    let mut buffer = [0; 32];
    let length = to_terminput(event).ok().and_then(|event| event.encode(&mut buffer, Encoding::Xterm).ok());
    buffer[..length.unwrap_or(0)].to_vec()
}
