//! The Files tab: the stream, with its pinned header, its cursor and the authors of its lines.

use belay_themes::Role;
use belay_view::{Row, changes, preview, versions};

use super::Canvas;
use crate::layout::Areas;
use crate::state::{App, ERROR_ROWS, Pane, Position, Stream, Viewer};

pub(super) fn draw(canvas: &mut Canvas, areas: &Areas, stream: &Stream) {
    let (app, palette, frame) = (canvas.app, canvas.palette, canvas.app.frame());
    if stream.is_empty() {
        let text = if app.current.since.is_some() {
            "Nothing is new since your last look.".to_owned()
        } else {
            unchanged(app, stream)
        };
        return canvas.remark(areas.tab, &text);
    }
    let (width, blame_width, has_focus) = (
        usize::from(areas.tab.width.saturating_sub(1)),
        usize::from(app.blame_width()),
        app.focus == Pane::Diff,
    );
    let selected =
        stream.anchor.map_or(0..=0, |anchor| anchor.min(stream.cursor.item)..=anchor.max(stream.cursor.item));
    let mut rows = Vec::new();
    for (at, part) in stream.window(frame) {
        let lines =
            match (at.item.checked_sub(1), stream.open_file(at.node).and_then(|file| stream.loaded(file))) {
                (None, _) => vec![header(app, stream, at.node, width)],
                (Some(item), Some(Ok(viewer))) => {
                    let lines =
                        viewer.document.rows(item, part.clone(), stream.look(viewer, frame)).into_iter();
                    lines.map(|line| author(app, viewer, item, blame_width).then(line)).collect()
                }
                (Some(item), Some(Err(error))) => {
                    let text = Row::of(format!(" {error}"), palette[Role::Removed])
                        .clip(width * ERROR_ROWS)
                        .wrap(width);
                    vec![text.into_iter().nth(item).unwrap_or_default()]
                }
                (Some(_), None) => vec![Row::of("   reading…", palette[Role::Dim])],
            };
        for (line, row) in lines.into_iter().zip(part) {
            // The first row is always the header of the file that is at the top.
            let (at, line) = if rows.is_empty() && at.item > 0 {
                (Position { item: 0, row: 0, ..at }, header(app, stream, at.node, width))
            } else {
                (Position { row, ..at }, line)
            };
            let is_selected =
                stream.anchor.is_some() && at.node == stream.cursor.node && selected.contains(&at.item);
            rows.push(match has_focus {
                true if at == stream.cursor => {
                    Row::of("▌", palette[Role::Focus]).then(line.fit(width).over(palette[Role::Selection]))
                }
                _ if is_selected => {
                    Row::of("┃", palette[Role::Focus]).then(line.fit(width).over(palette[Role::Selection]))
                }
                _ => Row::plain(" ").then(line),
            });
        }
    }
    canvas.rows(areas.tab, rows);
}

/// Explains a diff that has no files.
pub(super) fn unchanged(app: &App, stream: &Stream) -> String {
    let (diff, step) = (&stream.tree.diff, app.entry().and_then(|(history, entry)| history.command(entry)));
    let left_out = preview::listed(&diff.left_out).map(|paths| format!(" Not compared: {paths}."));
    changes::beyond(diff, step).unwrap_or_else(|| "No file changed.".to_owned())
        + &left_out.unwrap_or_default()
}

fn header(app: &App, stream: &Stream, node: usize, width: usize) -> Row {
    let (palette, own) = (&app.palette, &stream.tree.nodes[node]);
    let dim = |text: &str| Row::of(text, palette[Role::Dim]);
    let (name, facts) = match stream.tree.file_at(node) {
        None => (
            Row::plain(
                stream.tree.path_of(node).map_or_else(|| own.label.clone(), |path| format!("{path}/")),
            ),
            vec![own.tally.unwrap_or_default().brief(palette)],
        ),
        Some(file) => {
            let counts = stream
                .viewer(node)
                .and_then(Viewer::text)
                .map(|text| changes::line_counts(text.added, text.removed, palette));
            let facts = vec![
                dim(stream.why_folded(file).unwrap_or_default()),
                Row::of(
                    if app.wanted(file).since.is_some() { "new since you viewed it" } else { "" },
                    palette[Role::Changed],
                ),
                dim(if app.ignore_whitespace { "ignoring white space" } else { "" }),
                counts.unwrap_or_default(),
            ];
            (
                changes::file(&stream.tree.diff.files[file], palette).on(ratatui::style::Style::new().bold()),
                facts,
            )
        }
    };
    let facts = Row::join(facts, &Row::plain("  ")).text(" ");
    let left = dim(if stream.open_file(node).is_some() { "▾ " } else { "▸ " })
        .then(name.clip_start(width.saturating_sub(facts.width() + 3)));
    left.between(facts, width).on(palette[Role::SelectionInactive])
}

/// The blame gutter of an item. Among the lines of one author, only the first has more than the step.
fn author(app: &App, viewer: &Viewer, item: usize, width: usize) -> Row {
    if width == 0 {
        return Row::new();
    }
    let label = viewer.author_at(item).map(|author| {
        let is_repeat = item
            .checked_sub(1)
            .and_then(|above| viewer.author_at(above))
            .is_some_and(|above| above.at == author.at);
        match is_repeat {
            true => Row::of(
                author.step.map_or_else(|| "·".to_owned(), |step| format!("#{step}")),
                app.palette[Role::Dim],
            ),
            false => versions::author(author, &app.palette),
        }
    });
    label.unwrap_or_default().fit(width - 1).and("│", app.palette[Role::Border])
}

/// What the pane's bottom border says: the author of the cursor's line in full, or else how far along the cursor is.
pub(super) fn status(app: &App, stream: &Stream) -> Row {
    match stream.line().filter(|_| app.is_blaming).and_then(|(viewer, item)| viewer.author_at(item)) {
        Some(author) => {
            let command = author
                .command
                .as_ref()
                .filter(|_| author.run.is_some())
                .map(|line| format!("  $ {}", belay_view::words::one_line(line)));
            versions::author(author, &app.palette).and(command.unwrap_or_default(), app.palette[Role::Dim])
        }
        None => {
            let files =
                |nodes: &[crate::state::Node]| nodes.iter().filter(|node| node.tally.is_none()).count();
            let (passed, all) = (
                files(stream.tree.nodes.get(..=stream.cursor.node).unwrap_or_default()),
                files(&stream.tree.nodes),
            );
            Row::of(
                if all > 1 { format!("file {passed}/{all}") } else { String::new() },
                app.palette[Role::Dim],
            )
        }
    }
}
