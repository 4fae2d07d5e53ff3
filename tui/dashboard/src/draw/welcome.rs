//! Draws the welcome screen, which is shown while there is no sandbox.

use belay_themes::Role;
use belay_view::Row;
use ratatui::layout::{Constraint, Rect};

use super::Canvas;
use crate::keys::Action;
use crate::state::{Cursor, FIRST_STEPS};

pub(super) fn draw(canvas: &mut Canvas, body: Rect) {
    let (app, palette) = (canvas.app, canvas.palette);
    let area = body.centered(Constraint::Max(76), Constraint::Max(10));
    let intro = [
        Row::of("Undo for AI coding agents", palette[Role::Accent]),
        Row::new(),
        Row::plain(
            "belay saves a sandbox before each command, shows what changed, and rewinds with one key. There is no sandbox yet.",
        ),
    ];
    canvas.prose(area, intro);
    let mut cursor = Cursor::default();
    cursor.at = app.sandbox_cursor.at;
    let list = Rect { y: area.y + 6, height: area.height.saturating_sub(6), ..area };
    canvas.list(list, cursor, FIRST_STEPS.len(), true, |index, width| {
        let remark = match FIRST_STEPS[index] {
            Action::TrackFolder => {
                app.setup.directory.as_ref().map(|path| path.display().to_string()).unwrap_or_default()
            }
            Action::CreateContainer => "isolated, with your tools and a home that rewinds".to_owned(),
            Action::CreateMachine => "disk, memory and processes, in a microVM".to_owned(),
            _ => "a small shop, with mistakes to undo".to_owned(),
        };
        Row::plain(format!(" {:20}", FIRST_STEPS[index].entry().description))
            .then(Row::of(remark, palette[Role::Dim]).clip_start(width.saturating_sub(21)))
    });
}
