//! Draws the detail pane: its tabs, and the contents of the tabs that are lists.

use belay_themes::Role;
use belay_view::waterfall::Trace;
use belay_view::words::{actor, count, duration, one_line, verdict};
use belay_view::{Row, log, waterfall};
use ratatui::layout::Rect;

use super::{Canvas, output, position, stream};
use crate::keys::Action;
use crate::layout::Areas;
use crate::state::{App, Pane, Spans, TAB_GAP, Tab, tab_label};

pub(super) fn draw(canvas: &mut Canvas, areas: &Areas) {
    let (app, palette) = (canvas.app, canvas.palette);
    let has_focus = matches!(app.focus, Pane::Detail | Pane::Diff) && !app.is_on_tree();
    let label = |tab| {
        Row::of(
            tab_label(app, tab),
            if tab == app.tab { palette[Role::Accent].underlined() } else { palette[Role::Dim] },
        )
    };
    let title = canvas
        .title(Action::FocusDetail, "", has_focus)
        .then(Row::join(Tab::ALL.map(label), &Row::of(TAB_GAP, palette[Role::Border])));
    let place = match (app.tab, app.stream(), app.spans()) {
        (Tab::Output, ..) => output::status(app, areas.tab.height),
        (Tab::Files, Some(own), _) => stream::status(app, own),
        (Tab::Trace, _, Some(spans)) => {
            position(spans.outline.cursor, spans.outline.shown.len(), areas.spans.height, palette)
        }
        (Tab::Packages | Tab::Processes, Some(_), _) | (Tab::Log | Tab::Review, ..) => {
            position(app.current.list_cursor, app.current.list.len(), areas.tab.height, palette)
        }
        _ => Row::new(),
    };
    canvas.pane(areas.detail, title, place, has_focus);
    if app.tab == Tab::Log {
        return match &app.current.log {
            Some(Ok(log)) => {
                canvas.rows(areas.heading, [Row::plain(" ").then(log::verdict(&log.verdict, palette))]);
                list(canvas, areas, has_focus);
            }
            Some(Err(error)) => canvas.prose(areas.tab, canvas.error_rows(error)),
            None => {}
        };
    }
    if app.tab == Tab::Review {
        return match &app.current.review {
            Some(Ok(_)) if app.current.list.is_empty() => canvas
                .remark(areas.tab, "No agent has run here yet. `belay init` or `belay agent run` hooks one."),
            Some(Ok(review)) => {
                canvas.rows(areas.heading, [Row::of(format!(" {}", review.summary()), palette[Role::Dim])]);
                list(canvas, areas, has_focus);
            }
            Some(Err(error)) => canvas.prose(areas.tab, canvas.error_rows(error)),
            None => {}
        };
    }
    let Some((history, entry)) = app.entry() else { return };
    canvas.rows(areas.heading, [heading(app, areas.heading.width.into())]);

    let saves_only_files = app.selected().is_some_and(|listed| !listed.info.capabilities.lists_processes);
    match (app.tab, &app.current.changes, &app.current.spans) {
        (Tab::Output, ..) => output::draw(canvas, areas),
        (Tab::Processes, ..) if app.is_on_now() => match &app.current.processes {
            Some(Ok(all)) if all.is_empty() => canvas.remark(areas.tab, "Nothing is running."),
            Some(Ok(_)) => list(canvas, areas, has_focus),
            Some(Err(error)) => canvas.prose(areas.tab, canvas.error_rows(error)),
            None => {}
        },
        (Tab::Trace, _, Some(Ok(spans))) => trace(canvas, areas, spans),
        (Tab::Trace, _, Some(Err(error))) => canvas.prose(areas.tab, canvas.error_rows(error)),
        (Tab::Trace, ..) => {}
        (_, Some((_, Err(error))), _) => canvas.prose(areas.tab, canvas.error_rows(error)),
        (_, None, _) if app.pair().is_some() => {}
        (_, None, _) if history.command(entry).is_some() => canvas.remark(
            areas.tab,
            "Nothing was saved after this command. Its changes are part of the next row's.",
        ),
        (_, None, _) => {
            canvas.remark(areas.tab, "This is the first checkpoint. Mark it to compare it with a later one.")
        }
        (Tab::Files, Some((_, Ok(own))), _) => stream::draw(canvas, areas, own),
        (Tab::Processes, ..) if saves_only_files => canvas.remark(
            areas.tab,
            "A folder's checkpoints hold files only. The live row lists what is running now.",
        ),
        (Tab::Processes, ..) if app.current.list.is_empty() => {
            canvas.remark(areas.tab, "No process started or exited.")
        }
        (Tab::Packages, ..) if app.current.list.is_empty() => canvas.remark(areas.tab, "No package changed."),
        _ => list(canvas, areas, has_focus),
    }
}

fn list(canvas: &mut Canvas, areas: &Areas, has_focus: bool) {
    let current = &canvas.app.current;
    canvas.list(areas.tab, current.list_cursor, current.list.len(), has_focus, |index, _| {
        current.list[index].clone()
    });
}

/// Builds the line that describes the selected timeline row, and says which states are compared.
fn heading(app: &App, width: usize) -> Row {
    let palette = &app.palette;
    let Some((history, entry)) = app.entry() else { return Row::new() };
    let left = match history.command(entry) {
        _ if let Some(other) = app.compared_sandbox() => {
            Row::of(format!(" ◆ compared with {}", other.name()), palette[Role::Renamed])
        }
        _ if let Some(attempt) = app.shown_attempt() => Row::plain(" ")
            .then(verdict(attempt.passed, palette))
            .text(format!("  {}", one_line(&attempt.remark))),
        _ if app.current.since.is_some() => Row::of(" ◆ new since your last look", palette[Role::Renamed]),
        _ if app.pair() != history.pair(entry) => {
            Row::of(" ◆ compared with the marked row", palette[Role::Renamed])
        }
        Some(command) => {
            let took = command
                .ended_at
                .map(|end| format!("  {}", duration(waterfall::milliseconds(command.started_at, end))));
            let row = Row::of(
                format!(
                    " step {}, {} $ ",
                    command.step,
                    history.session(entry).map_or(actor(&command.actor), |session| &session.name)
                ),
                palette[Role::Dim],
            )
            .and(one_line(&command.line), ratatui::style::Style::new().bold());
            row.and(took.unwrap_or_default(), palette[Role::Dim])
        }
        None if let Some(run) = history.run(entry) => {
            let said =
                run.last_message.as_ref().map(|text| format!("  → {}", one_line(text))).unwrap_or_default();
            let row = Row::of(format!(" {} ", run.id), palette[Role::Dim]);
            row.then(Row::of(history.title(entry), ratatui::style::Style::new().bold()).clip(width * 2 / 3))
                .text(said)
        }
        None => {
            let by = entry
                .number
                .and_then(|number| history.checkpoint(number))
                .map(|checkpoint| format!("  by {}", actor(&checkpoint.actor)));
            Row::of(format!(" {}", history.title(entry)), ratatui::style::Style::new().bold())
                .and(by.unwrap_or_default(), palette[Role::Dim])
        }
    };
    // A rewind of an unchanged folder saves no new guard checkpoint, so any row may carry a rewind's note.
    let note = history.note(entry).filter(|note| *note != history.title(entry));
    let left = left.and(note.map(|note| format!("  {note}")).unwrap_or_default(), palette[Role::Changed]);
    let right = match (app.tab, app.spans(), app.tree()) {
        (Tab::Trace, Some(spans), _) => {
            let zoom = if spans.zoom > 1.0 { format!(" · ×{}", spans.zoom) } else { String::new() };
            format!(
                "{}{}{zoom} ",
                count(spans.trace.nodes.len(), "span"),
                if app.critical_only { " · critical path" } else { "" }
            )
        }
        (Tab::Trace | Tab::Output, ..) => String::new(),
        _ if app.is_comparing() => "comparing… ".to_owned(),
        // The command or the prompt matters more than the checkpoints' names.
        (.., Some(tree)) if left.width() + tree.diff.from.len() + tree.diff.to.len() + 6 <= width => {
            format!("{} → {} ", tree.diff.from, tree.diff.to)
        }
        _ => String::new(),
    };
    left.between(Row::of(right, palette[Role::Dim]).clip_start(width / 2), width)
}

fn trace(canvas: &mut Canvas, areas: &Areas, spans: &Spans) {
    let (app, palette, outline) = (canvas.app, canvas.palette, &spans.outline);
    let scale = spans.scale(app.now, areas.spans.width.saturating_sub(2).into());
    canvas.rows(areas.tab, [Row::plain(" ").then(Trace::ruler(scale, palette))]);
    canvas.list(areas.spans, outline.cursor, outline.shown.len(), app.focus == Pane::Detail, |row, _| {
        spans.trace.row(
            outline.shown[row],
            outline.is_folded(outline.shown[row]),
            app.critical_only,
            scale,
            palette,
        )
    });
    let Some(span) = spans.selected() else { return };
    let Rect { width, height, .. } = areas.attributes;
    let rule = Row::of("─ ", palette[Role::Border])
        .text(&span.name)
        .and(format!(" {} ", span.span_id), palette[Role::Dim]);
    canvas.rows(
        areas.attributes,
        [rule.and("─".repeat(width.into()), palette[Role::Border]).split_at(width.into()).0],
    );
    // Spread the span's details over as many columns as they need and the width allows.
    let details = waterfall::details(&spans.trace, span, palette);
    let per_column = usize::from(height.saturating_sub(1)).max(1);
    let columns = details.len().div_ceil(per_column).clamp(1, usize::from(width / 30).max(1)) as u16;
    for (column, rows) in (0..columns).zip(details.chunks(per_column)) {
        let area = Rect::new(
            areas.attributes.x + 1 + column * (width / columns),
            areas.attributes.y + 1,
            (width / columns).saturating_sub(2),
            height.saturating_sub(1),
        );
        canvas.rows(area, rows.to_vec());
    }
}
