//! Draws the terminal pane. The screen is copied cell by cell, so no escape sequence reaches the user's terminal.

use belay_themes::Role;
use belay_view::printed::colour;
use belay_view::{Row, visible, width};
use ratatui::style::{Modifier, Style};

use super::Canvas;
use crate::layout::Areas;
use crate::link::Status;
use crate::state::Attached;

pub(super) fn draw(canvas: &mut Canvas, areas: &Areas, attached: &Attached) {
    let (palette, seen) = (canvas.palette, attached.picture.seen.lock());
    let title = Row::of("Terminal", palette[Role::Accent])
        .and(attached.name.as_ref().map(|name| format!("  {name}")).unwrap_or_default(), palette[Role::Dim]);
    let footer = match &seen.status {
        Status::Connecting => Row::of("connecting…", palette[Role::Dim]),
        Status::Over(why) => Row::of(format!("{why}; enter returns"), palette[Role::Warning]),
        Status::Live if seen.scrolled > 0 => {
            Row::of(format!("{} rows back", seen.scrolled), palette[Role::Warning])
        }
        Status::Live => Row::new(),
    };
    canvas.pane(areas.detail, title, footer, true);
    let (area, screen) = (areas.terminal.intersection(canvas.buffer.area), seen.parser.screen());
    for position in area.positions() {
        let Some(cell) =
            screen.cell(position.y - area.y, position.x - area.x).filter(|cell| !cell.is_wide_continuation())
        else {
            continue;
        };
        let columns = 1 + u16::from(cell.is_wide());
        // Text with a different width here than on the sandbox's screen would shift the rest of the row.
        let fits = |text: &&str| {
            visible(text) == *text
                && width(text) == usize::from(columns)
                && position.x + columns <= area.right()
        };
        let (whole, first) = (cell.contents(), cell.contents().chars().next().map_or(0, char::len_utf8));
        let symbol = [whole, &whole[..first]].into_iter().find(fits).unwrap_or(" ");
        canvas.buffer[position].set_symbol(symbol).set_style(style(cell));
    }
    let (row, column) = screen.cursor_position();
    let shows_cursor = seen.status == Status::Live
        && seen.scrolled == 0
        && !screen.hide_cursor()
        && canvas.app.dialog.is_none();
    if shows_cursor && row < area.height && !area.is_empty() {
        canvas.caret = Some((area.x + column.min(area.width - 1), area.y + row));
    }
}

fn style(cell: &vt100::Cell) -> Style {
    let modifiers = [
        (cell.bold(), Modifier::BOLD),
        (cell.dim(), Modifier::DIM),
        (cell.italic(), Modifier::ITALIC),
        (cell.underline(), Modifier::UNDERLINED),
        (cell.inverse(), Modifier::REVERSED),
    ];
    let add_modifier =
        modifiers.into_iter().filter(|(is_set, _)| *is_set).map(|(_, modifier)| modifier).collect();
    Style { fg: colour(cell.fgcolor()), bg: colour(cell.bgcolor()), add_modifier, ..Style::new() }
}
