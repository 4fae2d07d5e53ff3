//! The Files tab: the tree, and beside it the selected file's diff.

use belay_themes::Role;
use belay_view::{Row, changes, preview};
use ratatui::layout::Rect;

use super::Canvas;
use crate::layout::Areas;
use crate::state::{FileTree, Node, Pane};

pub(super) fn draw(canvas: &mut Canvas, areas: &Areas, tree: &FileTree) {
    let (app, palette, outline) = (canvas.app, canvas.palette, &tree.outline);
    let left_out = preview::listed(&tree.diff.left_out).map(|paths| format!(" Not compared: {paths}."));
    let Some(selected) = outline.selected() else {
        let step = app.entry().and_then(|(history, entry)| history.command(entry));
        let text = changes::beyond(&tree.diff, step).unwrap_or_else(|| "No file changed.".to_owned());
        return canvas.remark(areas.tab, &format!("{text}{}", left_out.unwrap_or_default()));
    };
    canvas.list(areas.tree, outline.cursor, outline.shown.len(), app.focus == Pane::Detail, |row, width| {
        let index = outline.shown[row];
        let Node { label, depth, file, tally, is_noise, .. } = &tree.nodes[index];
        let mark = file
            .map(|file| changes::mark(tree.diff.files[file].change, palette).text(" "))
            .unwrap_or_default();
        let indent = Row::plain(" ".repeat((depth * 2).min(width / 3)));
        let Some(tally) = tally else { return indent.then(mark).text(label) };
        let name = Row::of(label, palette[if *is_noise { Role::Dim } else { Role::Focus }]);
        let counts = Row::of(
            if tally.files() > 0 { tally.files().to_string() } else { String::new() },
            palette[Role::Dim],
        );
        let start = indent.and(if outline.is_folded(index) { "▸ " } else { "▾ " }, palette[Role::Dim]);
        let room = width.saturating_sub(start.width() + counts.width() + 1);
        start.then(name.clip_start(room)).between(counts, width)
    });
    if areas.tree.width > 0 {
        let divider = Row::of("│", palette[if app.focus == Pane::Diff { Role::Focus } else { Role::Border }]);
        canvas.rows(Rect { x: areas.tree.right(), width: 1, ..areas.tree }, std::iter::repeat(divider));
    }

    let (title, width) = (
        Rect { y: areas.tab.y, height: areas.tab.height.min(1), ..areas.diff },
        usize::from(areas.diff.width),
    );
    let bar = |left: Row, right: Row| {
        let left = Row::plain(" ").then(left.clip_start(width.saturating_sub(right.width() + 3)));
        left.between(right.text(" "), width)
            .on(palette[if app.focus == Pane::Diff { Role::Selection } else { Role::SelectionInactive }])
    };
    let node = &tree.nodes[selected];
    let Some(file) = tree.file().map(|file| &tree.diff.files[file]) else {
        let name = node
            .file
            .map_or_else(|| Row::plain(&node.label), |file| changes::file(&tree.diff.files[file], palette));
        canvas.rows(title, [bar(name, node.tally.unwrap_or_default().brief(palette))]);
        let inside = tree.nodes[selected + 1..node.end]
            .iter()
            .filter(|node| node.tally.is_none())
            .filter_map(|node| node.file);
        return canvas.rows(
            areas.diff,
            inside.map(|file| Row::plain(" ").then(changes::file(&tree.diff.files[file], palette))),
        );
    };
    let mut facts = Row::of(file.sizes(), palette[Role::Dim]);
    match app.viewer() {
        Some(Ok(viewer)) => {
            let remarks = [
                app.ignore_whitespace.then(|| "ignoring white space".to_owned()),
                viewer.percent(app.frame()).map(|percent| format!("{percent}%")),
            ];
            let counts = viewer
                .content
                .text
                .as_ref()
                .map(|text| changes::line_counts(text.added, text.removed, palette));
            facts = Row::join(
                remarks.into_iter().flatten().map(|text| Row::of(text, palette[Role::Dim])).chain(counts),
                &Row::plain("  "),
            );
            canvas.rows(areas.diff, viewer.rows(app.frame()));
        }
        Some(Err(error)) => canvas.prose(areas.diff, canvas.error_rows(error)),
        None => {}
    }
    canvas.rows(title, [bar(changes::file(file, palette), facts)]);
}
