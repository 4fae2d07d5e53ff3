//! The file tree, which is the index of the stream.

use belay_engine::viewed::Viewed;
use belay_themes::Role;
use belay_view::{Row, changes};
use ratatui::layout::Rect;

use super::{Canvas, position};
use crate::keys::Action;
use crate::layout::inside;
use crate::state::Node;

pub(super) fn draw(canvas: &mut Canvas, area: Rect) {
    let (app, palette, has_focus) = (canvas.app, canvas.palette, canvas.app.is_on_tree());
    let title = canvas.title(Action::FocusDetail, "Tree", has_focus);
    let Some(stream) = app.stream().filter(|_| !area.is_empty()) else {
        return canvas.pane(area, title, Row::new(), has_focus);
    };
    let (tree, outline, rows) = (&stream.tree, &stream.tree.outline, inside(area));
    let viewed = stream.viewed.values().filter(|viewed| **viewed == Viewed::Whole).count();
    let title =
        title.and(if viewed > 0 { format!(" · {viewed} viewed") } else { String::new() }, palette[Role::Dim]);
    canvas.pane(area, title, position(outline.cursor, outline.shown.len(), rows.height, palette), has_focus);
    canvas.list(rows, outline.cursor, outline.shown.len(), has_focus, |row, width| {
        let index = outline.shown[row];
        let Node { label, depth, file, tally, is_noise, .. } = &tree.nodes[index];
        let indent = Row::plain(" ".repeat((depth * 2).min(width / 3)));
        let (Some(tally), start) = (
            tally,
            indent.clone().and(if outline.is_folded(index) { "▸ " } else { "▾ " }, palette[Role::Dim]),
        ) else {
            let Some((file, change)) = file.map(|file| (file, &tree.diff.files[file])) else {
                return indent.text(label);
            };
            let comments =
                app.current.notes.comments.iter().filter(|comment| comment.path == change.path).count();
            let marks = [
                Row::of(
                    if comments > 0 { format!("#{comments}") } else { String::new() },
                    palette[Role::Changed],
                ),
                Row::of(
                    if stream.viewed.get(&file) == Some(&Viewed::Whole) { "✓" } else { "" },
                    palette[Role::Added],
                ),
            ];
            let name = if stream.why_folded(file).is_some() {
                Row::of(label, palette[Role::Dim])
            } else {
                Row::plain(label)
            };
            return indent
                .then(changes::mark(change.change, palette))
                .text(" ")
                .then(name)
                .between(Row::join(marks, &Row::plain(" ")), width);
        };
        let name = Row::of(label, palette[if *is_noise { Role::Dim } else { Role::Focus }]);
        let counts = Row::of(
            if tally.files() > 0 { tally.files().to_string() } else { String::new() },
            palette[Role::Dim],
        );
        let room = width.saturating_sub(start.width() + counts.width() + 1);
        start.then(name.clip_start(room)).between(counts, width)
    });
}
