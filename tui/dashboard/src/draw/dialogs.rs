//! Draws the dialogs that open over the panes.

use std::path::Path;

use belay_engine::comments::Lines;
use belay_engine::real_home::HomePlan;
use belay_themes::Role;
use belay_view::Row;
use ratatui::layout::{Constraint, Margin, Rect};
use tui_input::Input;

use super::Canvas;
use crate::keys::Action;
use crate::layout::{Areas, CHROME};
use crate::state::{Dialog, HELP_COLUMN, PALETTE_ROWS, Question, Trial, Versions, help, help_overflow};

pub(super) const WIDTH: u16 = 76;
const HISTORY_WIDTH: u16 = 110;

pub(super) fn draw(canvas: &mut Canvas, areas: &Areas) {
    let (app, palette, body) = (canvas.app, canvas.palette, areas.body);
    match &app.dialog {
        None | Some(Dialog::Ask(Question::Search, _)) => {}
        Some(Dialog::Confirm(confirming)) => super::confirm::draw(canvas, areas, confirming),
        Some(Dialog::ApplyHome(_, plan)) => apply_home(canvas, body, plan),
        Some(Dialog::Versions(versions)) => history(canvas, body, versions),
        Some(Dialog::Ask(Question::ForkName(sandbox, from), name)) => {
            let place = match app
                .listed()
                .iter()
                .find(|listed| listed.sandbox.is(sandbox))
                .and_then(|listed| listed.info.path.as_ref())
            {
                Some(_) if sandbox.backend.container().is_some() => {
                    "It has its own copy of the project and of the home, and no processes.".to_owned()
                }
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
        Some(Dialog::Ask(Question::Comment(Lines { path, range, .. }, code), text)) => {
            let end = if range.len() > 1 { format!("-{}", range.end) } else { String::new() };
            let line = |line: &String| {
                Row::of(format!("│ {}", line.replace('\t', "    ")), palette[Role::Dim])
                    .clip(form_columns(body))
            };
            let rows = code.iter().map(line).chain([
                Row::new(),
                Row::plain("The agent gets this with its next prompt or call."),
                Row::new(),
            ]);
            form(
                canvas,
                body,
                &format!("Comment on {path}:{}{end}", range.start + 1),
                rows.collect(),
                Some(("", text)),
                "save",
            );
        }
        Some(Dialog::Ask(Question::Check(_, trial), line)) => {
            let (title, text) = match trial {
                Trial::At(_) => {
                    ("Check this row", "It runs in a copy of the state after this row, with no network.")
                }
                Trial::Bisect { good: None, .. } => (
                    "Find the step that broke a check",
                    "It runs in copies of this row and of earlier ones, with no network.",
                ),
                Trial::Bisect { .. } => (
                    "Find the step that broke a check",
                    "It runs in copies of the rows back to the marked one, with no network.",
                ),
            };
            form(
                canvas,
                body,
                title,
                vec![
                    Row::plain("A shell line that succeeds when all is well."),
                    Row::plain(text),
                    Row::new(),
                ],
                Some(("$ ", line)),
                "run",
            );
        }
        Some(Dialog::Ask(question, input)) => {
            let (title, prompt, verb) = match question {
                Question::Relabel(..) => ("Label the checkpoint", "label ", "save"),
                Question::Encoding => {
                    ("Read files as latin1, shift_jis, … (empty for UTF-8)", "encoding ", "read")
                }
                Question::Reword(_) => ("Edit the comment (empty text removes it)", "", "save"),
                Question::FolderName => ("Track this folder", "name ", "track"),
                Question::ContainerName => ("Create a container for this folder", "name ", "create"),
                Question::MachineName => ("Create a machine", "name ", "create"),
                _ => ("Take a checkpoint", "label ", "save"),
            };
            form(canvas, body, title, Vec::new(), Some((prompt, input)), verb);
        }
        Some(Dialog::Failure(error)) => {
            form(canvas, body, "That did not work", canvas.error_rows(error), None, "")
        }
        Some(Dialog::Pick(picker)) => {
            let area = open(canvas, body, (WIDTH, PALETTE_ROWS + 1), picker.title, "choose");
            canvas.input(area, Row::of(": ", palette[Role::Accent]), &picker.query);
            let list = Rect { y: area.y + 1, height: area.height.saturating_sub(1), ..area };
            canvas.list(list, picker.cursor, picker.matches.len(), true, |index, width| {
                let choice = &picker.choices[picker.matches[index]];
                Row::plain(&choice.label).between(Row::of(&choice.remark, palette[Role::Accent]), width)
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

fn apply_home(canvas: &mut Canvas, body: Rect, plan: &HomePlan) {
    let (palette, title) = (canvas.palette, format!("Apply {} to the real home", plan.sandbox));
    let tick = Row::plain(if plan.request.overwrite { "[x] " } else { "[ ] " })
        .and("overwrite the real files that have changed", palette[Role::Warning])
        .and("  tab", palette[Role::Accent])
        .and(" tick", palette[Role::Dim]);
    // The choice comes first, so that it stays in view however long the plan is.
    let mut rows = if plan.conflicts.is_empty() { Vec::new() } else { vec![tick, Row::new()] };
    rows.extend(belay_view::real_home::of_plan(plan, palette));
    if !plan.is_empty() {
        rows.extend([
            Row::new(),
            Row::of(
                "The real files are saved first. This is a step, so undo takes it back.",
                palette[Role::Dim],
            ),
        ]);
    }
    form(
        canvas,
        body,
        &title,
        rows,
        None,
        if plan.is_empty() || plan.obstacle().is_some() { "" } else { "apply" },
    );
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
pub(super) fn open(
    canvas: &mut Canvas,
    body: Rect,
    (width, rows): (u16, u16),
    title: &str,
    verb: &str,
) -> Rect {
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
