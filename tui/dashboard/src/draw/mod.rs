//! Draws the dashboard's state. Nothing here does I/O, and only the rows in view are built.

use belay_base::error::Remedy;
mod bars;
mod confirm;
mod detail;
mod dialogs;
mod files;
mod output;
mod sidebar;
mod stream;
mod terminal;
mod welcome;

use belay_base::error::Error;
use belay_themes::{Palette, Role};
use belay_view::Row;
use ratatui::Frame;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::widgets::{Block, BorderType, Widget};

use super::state::{App, Cursor};

pub(super) fn draw(frame: &mut Frame, app: &App) {
    let (areas, screen) = (app.areas(), frame.area());
    let mut canvas = Canvas { buffer: frame.buffer_mut(), app, palette: &app.palette, caret: None };
    canvas.buffer.set_style(screen, app.palette[Role::Text]);
    if app.is_first_screen() {
        welcome::draw(&mut canvas, areas.body);
    } else {
        sidebar::sandboxes(&mut canvas, areas.sandboxes);
        sidebar::timeline(&mut canvas, areas.timeline);
        match &app.attached {
            Some(attached) => terminal::draw(&mut canvas, &areas, attached),
            None => {
                files::draw(&mut canvas, areas.tree);
                detail::draw(&mut canvas, &areas)
            }
        }
    }
    bars::header(&mut canvas, areas.header);
    bars::footer(&mut canvas, areas.footer);
    dialogs::draw(&mut canvas, &areas);
    if let Some(caret) = canvas.caret {
        frame.set_cursor_position(caret);
    }
}

struct Canvas<'a> {
    buffer: &'a mut Buffer,
    app: &'a App,
    palette: &'a Palette,
    /// Where to put the terminal's cursor, while text is being typed.
    caret: Option<(u16, u16)>,
}

impl Canvas<'_> {
    /// Draws as many of `rows` as fit, from the top of `area`.
    fn rows(&mut self, area: Rect, rows: impl IntoIterator<Item = Row>) {
        // The terminal may have shrunk since the last resize event.
        let area = area.intersection(self.buffer.area);
        for (y, row) in (area.top()..area.bottom()).zip(rows) {
            self.buffer.set_line(area.x, y, &row.clip(area.width.into()).into_line(), area.width);
        }
    }

    fn pane(&mut self, area: Rect, title: Row, footer: Row, has_focus: bool) {
        if area.is_empty() {
            return;
        }
        let pad = |row: Row| if row.width() == 0 { row } else { Row::plain(" ").then(row).text(" ") };
        let border = self.palette[if has_focus { Role::Focus } else { Role::Border }];
        Block::bordered().border_type(BorderType::Rounded).border_style(border).render(area, self.buffer);
        let room = usize::from(area.width.saturating_sub(2));
        let (title, footer) = (pad(title).clip(room), pad(footer).clip(room));
        for (row, x, y) in
            [(title, 1, 0), (footer.clone(), room + 1 - footer.width(), area.height.saturating_sub(1))]
        {
            let place = Rect::new(area.x + x as u16, area.y + y, row.width() as u16, area.height.min(1));
            self.blank(place);
            self.rows(place, [row]);
        }
    }

    fn blank(&mut self, area: Rect) {
        let area = area.intersection(self.buffer.area);
        ratatui::widgets::Clear.render(area, self.buffer);
        self.buffer.set_style(area, self.palette[Role::Text]);
    }

    /// Builds a pane's title, such as "1 Sandboxes", where the digit is the key that focuses the pane.
    fn title(&self, key: super::keys::Action, name: &str, has_focus: bool) -> Row {
        let key = self.app.setup.keymap.keys(key).into_iter().next().map(|key| key + " ").unwrap_or_default();
        Row::of(key, self.palette[Role::Dim])
            .and(name, self.palette[if has_focus { Role::Accent } else { Role::Text }])
    }

    /// Draws the visible part of a list. `row` builds one row from its index and the available width.
    fn list(
        &mut self,
        area: Rect,
        cursor: Cursor,
        length: usize,
        has_focus: bool,
        row: impl Fn(usize, usize) -> Row,
    ) {
        let (palette, width) = (self.palette, usize::from(area.width.saturating_sub(2)));
        let needle = self.app.needle.as_ref();
        let rows = cursor.window(area.height, length).map(|index| {
            let row = row(index, width).fit(width).marking(needle, palette[Role::Match]).text(" ");
            match (index == cursor.at, has_focus) {
                (true, true) => Row::of("▌", palette[Role::Focus]).then(row.on(palette[Role::Selection])),
                (true, false) => {
                    Row::of("▏", palette[Role::Dim]).then(row.on(palette[Role::SelectionInactive]))
                }
                _ => Row::plain(" ").then(row),
            }
        });
        self.rows(area, rows.collect::<Vec<_>>());
    }

    /// Draws `rows` wrapped, with a margin on each side.
    fn prose(&mut self, area: Rect, rows: impl IntoIterator<Item = Row>) {
        let area = area.inner(ratatui::layout::Margin::new(1, 0));
        self.rows(area, rows.into_iter().flat_map(|row| row.clip(2000).wrap(area.width.into())));
    }

    fn remark(&mut self, area: Rect, text: &str) {
        self.prose(area, [Row::new(), Row::of(text, self.palette[Role::Dim])]);
    }

    fn error_rows(&self, error: &Error) -> Vec<Row> {
        let hint = error
            .remedy()
            .map(advice)
            .into_iter()
            .flat_map(|hint| [Row::new(), Row::of(hint, self.palette[Role::Dim])]);
        std::iter::once(Row::of(error.to_string(), self.palette[Role::Removed])).chain(hint).collect()
    }

    /// Draws `prompt` and then the typed text, scrolled so that the cursor is in view.
    fn input(&mut self, area: Rect, prompt: Row, input: &tui_input::Input) {
        let room = usize::from(area.width).saturating_sub(prompt.width() + 1);
        let scrolled = input.visual_scroll(room);
        let column = prompt.width() + input.visual_cursor().saturating_sub(scrolled);
        self.caret =
            (column < area.width.into() && area.height > 0).then(|| (area.x + column as u16, area.y));
        self.rows(area, [prompt.then(Row::plain(input.value()).split_at(scrolled).1)]);
    }
}

/// Returns the cursor's position, such as "3/120", if the list is longer than its pane.
fn position(cursor: Cursor, length: usize, height: u16, palette: &Palette) -> Row {
    Row::of(
        if length > height.into() { format!("{}/{length}", cursor.at + 1) } else { String::new() },
        palette[Role::Dim],
    )
}

/// Words a remedy for someone who has the dashboard's keys, and cannot pass a flag.
fn advice(remedy: &Remedy) -> String {
    match remedy {
        Remedy::Advice(text) | Remedy::Flag { without: text, .. } => text.clone(),
        Remedy::DiscardOr(_, advice) => advice.clone(),
        Remedy::StopOrForce => "stop it first, then try again".to_owned(),
        Remedy::KeepOrOverwrite(_) | Remedy::FilesOnlyOrOverwrite => "later work is in the way".to_owned(),
    }
}
