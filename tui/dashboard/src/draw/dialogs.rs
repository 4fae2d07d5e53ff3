//! Draws the dialogs that open over the panes.

use std::path::Path;

use belay_themes::Role;
use belay_undo::request::Goal;
use belay_view::words::one_line;
use belay_view::{Row, preview};
use ratatui::layout::{Constraint, Margin, Rect};
use tui_input::Input;

use super::Canvas;
use crate::keys::Action;
use crate::layout::{Areas, CHROME};
use crate::state::{
    Confirming, Dialog, HELP_COLUMN, PALETTE_ROWS, PICKER_ROWS, Question, Versions, help, help_overflow,
};

const WIDTH: u16 = 76;
const HISTORY_WIDTH: u16 = 110;
const SAVED_FIRST: &str = "The current state is saved first, so redo takes this back.";

pub(super) fn draw(canvas: &mut Canvas, areas: &Areas) {
    let (app, palette, body) = (canvas.app, canvas.palette, areas.body);
    match &app.dialog {
        None | Some(Dialog::Ask(Question::Search, _)) => {}
        Some(Dialog::Confirm(confirming)) => confirm(canvas, areas, confirming),
        Some(Dialog::Versions(versions)) => history(canvas, body, versions),
        Some(Dialog::Ask(Question::ForkName(sandbox, from), name)) => {
            let place = match app
                .listed()
                .iter()
                .find(|listed| listed.sandbox.is(sandbox))
                .and_then(|listed| listed.info.path.as_ref())
            {
                Some(root) => format!(
                    "Its files go to {}.",
                    Path::new(root).with_file_name(name.value().trim()).display()
                ),
                None => "It has the processes of that moment, and its own copy of each mount.".to_owned(),
            };
            let rows = vec![
                Row::plain("from ").and(from.to_string(), palette[Role::Accent]),
                Row::plain(place),
                Row::new(),
            ];
            form(canvas, body, &format!("Fork {}", sandbox.name()), rows, Some(("name ", name)), "fork");
        }
        Some(Dialog::Ask(question, input)) => {
            let (title, prompt, verb) = match question {
                Question::Relabel(..) => ("Label the checkpoint", "label ", "save"),
                Question::Encoding => {
                    ("Read files as latin1, shift_jis, … (empty for UTF-8)", "encoding ", "read")
                }
                Question::FolderName => ("Track this folder", "name ", "track"),
                Question::MachineName => ("Create a machine", "name ", "create"),
                _ => ("Take a checkpoint", "label ", "save"),
            };
            form(canvas, body, title, Vec::new(), Some((prompt, input)), verb);
        }
        Some(Dialog::Failure(error)) => {
            form(canvas, body, "That did not work", canvas.error_rows(error), None, "")
        }
        Some(Dialog::Palette(query, cursor)) => {
            let matches = app.palette_matches(query.value());
            let area = open(canvas, body, (WIDTH, PALETTE_ROWS + 1), "Actions", "run");
            canvas.input(area, Row::of(": ", palette[Role::Accent]), query);
            let list = Rect { y: area.y + 1, height: area.height.saturating_sub(1), ..area };
            canvas.list(list, *cursor, matches.len(), true, |index, width| {
                let keys = Row::of(app.setup.keymap.keys(matches[index]).join(" "), palette[Role::Accent]);
                Row::plain(matches[index].entry().description).between(keys, width)
            });
        }
        Some(Dialog::Help(scrolled)) => {
            let columns = help(app);
            let size = (
                HELP_COLUMN * columns.len() as u16 + CHROME,
                columns.iter().map(Vec::len).max().unwrap_or(0) as u16,
            );
            let area = open(
                canvas,
                body,
                size,
                if help_overflow(app) > 0 { "Keys (scroll for more)" } else { "Keys" },
                "",
            );
            for (rows, x) in columns.into_iter().zip((area.x..).step_by(HELP_COLUMN.into())) {
                canvas.rows(
                    Rect { x, width: HELP_COLUMN, ..area }.intersection(area),
                    rows.into_iter().skip(*scrolled),
                );
            }
        }
    }
}

fn confirm(canvas: &mut Canvas, areas: &Areas, confirming: &Confirming) {
    let (app, palette, body) = (canvas.app, canvas.palette, areas.body);
    let (name, plan, columns) = (confirming.sandbox.name(), confirming.shown(), form_columns(body));
    let target = preview::target(&confirming.target, app.now, palette);
    let steps = plan.map(|plan| preview::steps(&plan.steps, 200, palette)).unwrap_or_default();
    let (title, verb, goal) = match &confirming.request.goal {
        Goal::Rewind(_) => (format!("Rewind {name}"), "rewind", Row::plain("to ").then(target)),
        Goal::Undo(_) | Goal::UndoLast(_) => {
            (format!("Undo in {name}"), "undo", Row::plain("take back ").then(steps))
        }
        Goal::Lines(edit) => {
            (format!("Undo in {name}"), "undo", Row::plain(format!("take back {}", edit.describe())))
        }
        Goal::Redo => (format!("Redo in {name}"), "redo", Row::plain("bring back what was at ").then(target)),
        Goal::Restore { paths, .. } => {
            let what = Row::of(preview::paths(paths), palette[Role::Accent]);
            (format!("Restore in {name}"), "restore", what.text(" as it was at ").then(target))
        }
        Goal::Reject(number) => {
            let prompt =
                plan.and_then(|plan| plan.run.as_ref()).map(|run| one_line(&run.prompt)).unwrap_or_default();
            (
                format!("Reject {}", name.run(*number)),
                "reject",
                Row::of(prompt, palette[Role::Accent]).clip(columns),
            )
        }
    };
    let mut rows = vec![goal, Row::new()];
    rows.extend(match &confirming.plan {
        Some((_, Ok(plan))) => {
            let refusal = plan.preview.as_ref().ok().and_then(|preview| preview.refusal.as_ref()?.remedy());
            let advice = refusal.map(|remedy| Row::of(super::advice(remedy), palette[Role::Warning]));
            preview::of_plan(plan, columns, palette).into_iter().chain(advice).collect()
        }
        Some((_, Err(error))) => vec![Row::of(format!("no preview: {error}"), palette[Role::Warning])],
        None => vec![Row::of("looking at what would change…", palette[Role::Dim])],
    });
    // The choices and the note stay in view however long the plan is.
    let ending =
        [choices(canvas, confirming, columns), vec![Row::new(), Row::plain(SAVED_FIRST), Row::new()]]
            .concat();
    let mut rows = Vec::from_iter(rows.into_iter().flat_map(|row| row.clip(2000).wrap(columns)));
    let room = usize::from(body.height).saturating_sub(ending.len() + 3).max(4);
    if rows.len() > room {
        rows.splice(
            room - 1..,
            [Row::of("… and more; `--dry-run` on the command line shows all", palette[Role::Dim])],
        );
    }
    // Put the dialog beside the timeline if there is room, so that the target row stays in view.
    let fits_beside = areas.detail.width > WIDTH + 2 && areas.detail.height == body.height;
    let verb = if confirming.can_confirm() || confirming.plan.is_none() { verb } else { "" };
    form(
        canvas,
        if fits_beside { areas.detail } else { body },
        &title,
        [rows, ending].concat(),
        Some(("note ", &confirming.note)),
        verb,
    );
}

/// Builds the list of paths that the user can choose to keep, and the key hints for choosing.
fn choices(canvas: &Canvas, confirming: &Confirming, columns: usize) -> Vec<Row> {
    let (palette, choice) = (canvas.palette, &confirming.request.choice);
    let key = |key: &str, text: &str| {
        Row::of(key, palette[Role::Accent]).and(format!(" {text}  "), palette[Role::Dim])
    };
    let Some((paths, cursor)) = &confirming.picker else {
        return Vec::from_iter(confirming.can_keep().then(|| key("tab", "choose paths to keep")));
    };
    let conflicts = confirming.shown().map_or(&[][..], |plan| &plan.conflicts);
    let row = |index: usize| {
        let (fate, role) = match conflicts.iter().any(|conflict| conflict.path == paths[index]) {
            _ if choice.keep.contains(&paths[index]) => ("keep      ", Role::Changed),
            true if choice.overwrite => ("overwrite ", Role::Warning),
            true => ("conflict  ", Role::Error),
            false => ("put back  ", Role::Changed),
        };
        let row = Row::plain(if index == cursor.at { "› " } else { "  " }).and(fate, palette[role]);
        row.then(Row::plain(paths[index].to_string()).clip_start(columns.saturating_sub(12)))
    };
    let has_conflicts = !conflicts.is_empty();
    let heading = match has_conflicts && !choice.overwrite {
        true => Row::of("To go on, keep each conflict or overwrite.", palette[Role::Warning]),
        false => Row::new(),
    };
    let overwrite =
        key("shift-tab", if choice.overwrite { "do not overwrite" } else { "overwrite later work" });
    let keys = key("↑↓", "select").then(key("tab", "keep or put back")).then(if has_conflicts {
        overwrite
    } else {
        Row::new()
    });
    [heading].into_iter().chain(cursor.window(PICKER_ROWS, paths.len()).map(row)).chain([keys]).collect()
}

fn history(canvas: &mut Canvas, body: Rect, versions: &Versions) {
    let (app, palette, title) = (canvas.app, canvas.palette, format!("History of {}", versions.path));
    let all = match &versions.found {
        Some(Ok(all)) => all,
        Some(Err(error)) => return form(canvas, body, &title, canvas.error_rows(error), None, ""),
        None => {
            return form(
                canvas,
                body,
                &title,
                vec![Row::of("reading checkpoints…", palette[Role::Dim])],
                None,
                "",
            );
        }
    };
    let height = versions.height(body);
    let area = open(
        canvas,
        body,
        (HISTORY_WIDTH, height + 2 * u16::from(app.allows(Action::Restore))),
        &title,
        "show",
    );
    let list = Rect { height: height.min(area.height), ..area };
    canvas.list(list, versions.cursor, all.len(), true, |index, width| {
        let [time, change, size, maker] =
            belay_view::versions::cells(&all[index], &versions.path, &app.setup.zone, palette);
        let (number, change_width) =
            (Row::plain(format!("{:>4}", all[index].checkpoint.number())), change.width().max(8));
        // Drop the milliseconds.
        let time = Row::of(&time.to_string()[..19], palette[Role::Dim]);
        Row::join([number, time, size, change.fit(change_width), maker], &Row::plain("  ")).clip(width)
    });
    let hint = Row::of(app.setup.keymap.keys(Action::Restore).join(" "), palette[Role::Accent]);
    let below = Rect { y: list.bottom(), height: area.height - list.height, ..area };
    canvas.rows(below, [Row::new(), hint.and(" restores the selected version", palette[Role::Dim])]);
}

/// Draws a dialog's frame, `width` wide with room for `rows`, and returns the area inside.
fn open(canvas: &mut Canvas, body: Rect, (width, rows): (u16, u16), title: &str, verb: &str) -> Rect {
    let palette = canvas.palette;
    let area = body.centered(Constraint::Max(width), Constraint::Max(rows + 2));
    // Dim the panes behind the dialog. A blank column on each side keeps wide characters off its border.
    for position in body.intersection(canvas.buffer.area).positions() {
        let cell = &mut canvas.buffer[position];
        if Some(cell.fg) != palette[Role::Border].fg {
            cell.set_style(palette[Role::Dim].remove_modifier(ratatui::style::Modifier::BOLD));
        }
    }
    canvas.blank(area.outer(Margin::new(1, 0)).intersection(body));
    let key = |key: &str, text: &str| {
        Row::of(key, palette[Role::Accent]).and(format!(" {text}"), palette[Role::Dim])
    };
    let keys = if verb.is_empty() {
        key("esc", "close")
    } else {
        key("enter", verb).text("  ").then(key("esc", "cancel"))
    };
    canvas.pane(area, Row::of(title, palette[Role::Accent]), keys, true);
    area.inner(Margin::new(CHROME / 2, 1))
}

fn form_columns(body: Rect) -> usize {
    WIDTH.min(body.width).saturating_sub(CHROME).into()
}

/// Draws a dialog with text and an optional input line. The input line stays in view however small the screen is.
fn form(
    canvas: &mut Canvas,
    body: Rect,
    title: &str,
    rows: Vec<Row>,
    input: Option<(&str, &Input)>,
    verb: &str,
) {
    let columns = form_columns(body);
    let rows: Vec<Row> = rows.into_iter().flat_map(|row| row.clip(2000).wrap(columns)).take(200).collect();
    let typed = u16::from(input.is_some());
    let area = open(canvas, body, (WIDTH, rows.len() as u16 + typed), title, verb);
    let text = Rect { height: area.height.saturating_sub(typed), ..area };
    canvas.rows(text, rows);
    if let Some((prompt, input)) = input {
        canvas.input(
            Rect { y: text.bottom(), height: area.height - text.height, ..area },
            Row::of(format!("{prompt}› "), canvas.palette[Role::Accent]),
            input,
        );
    }
}
