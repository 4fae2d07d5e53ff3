//! Draws the preview of a rewind, undo, reject, restore or redo.

use belay_base::path::TreePath;
use belay_themes::{Palette, Role};
use belay_undo::lines::LineEdit;
use belay_undo::merge::Clash;
use belay_undo::request::Goal;
use belay_view::words::{count, one_line};
use belay_view::{Row, preview};
use ratatui::layout::Rect;

use super::dialogs::{WIDTH, open};
use super::{Canvas, advice};
use crate::layout::{Areas, CHROME};
use crate::state::{App, Confirming, PICKER_ROWS, Tick};

/// The dialog's width when it shows two sides next to each other.
const WIDE: u16 = 116;
/// How many lines are shown of a hunk, or of each side of a conflict.
const SHOWN_LINES: usize = 6;
const SAVED_FIRST: &str = "The current state is saved first, so redo takes this back.";
const AS_A_STEP: &str = "This becomes a step, which undo takes back.";

pub(super) fn draw(canvas: &mut Canvas, areas: &Areas, confirming: &Confirming) {
    let (app, palette, body, plan) = (canvas.app, canvas.palette, areas.body, confirming.shown());
    let width = if plan.is_some_and(|plan| !plan.clashes.is_empty()) { WIDE } else { WIDTH };
    let columns = usize::from(width.min(body.width).saturating_sub(CHROME));
    let (title, verb, goal) = heading(app, confirming, columns);
    let wrapped = |rows: Vec<Row>| {
        Vec::from_iter(rows.into_iter().take(200).flat_map(|row| row.clip(2000).wrap(columns)))
    };
    let error = |error: &belay_base::error::Error| {
        let hint = error.remedy().map(|remedy| Row::of(advice(remedy), palette[Role::Dim]));
        Vec::from_iter([Row::of(error.to_string(), palette[Role::Warning])].into_iter().chain(hint))
    };
    let mut rows = vec![goal, Row::new()];
    rows.extend(
        confirming.refusal.iter().map(|refusal| Row::of(refusal.to_string(), palette[Role::Warning])),
    );
    rows.extend(match (&confirming.plan, &confirming.request.goal) {
        (Some((_, Err(failure))), _) => error(failure),
        (Some((_, Ok(plan))), Goal::Lines(edit))
            if plan.obstacle().is_none() && plan.conflicts.is_empty() =>
        {
            picked(edit, columns, palette)
        }
        (Some((_, Ok(plan))), _) => preview::of_plan(plan, columns, palette),
        (None, _) => vec![Row::of("looking at what would change…", palette[Role::Dim])],
    });
    // The conflict, the choices and the note stay in view however long the plan is.
    let selected = confirming.ticks.get(confirming.cursor.at).and_then(Tick::path);
    let clashes = plan.map_or(&[][..], |plan| &plan.clashes);
    let clash = clashes.iter().find(|(path, _)| Some(path) == selected).or(clashes.first());
    let choices = choices(confirming, columns, palette);
    let lines = usize::from(body.height).saturating_sub(choices.len() + 13).clamp(1, SHOWN_LINES);
    let conflict =
        clash.map(|(path, clash)| both_sides(path, clash, (columns, lines), palette)).unwrap_or_default();
    let way_back = if matches!(confirming.request.goal, Goal::Merge(_)) { AS_A_STEP } else { SAVED_FIRST };
    let ending =
        [conflict, choices, wrapped(vec![Row::new(), Row::of(way_back, palette[Role::Dim])])].concat();
    let (mut rows, room) = (wrapped(rows), usize::from(body.height).saturating_sub(ending.len() + 3).max(2));
    if rows.len() > room {
        let more =
            Row::of(format!("… and {}", count(rows.len() + 1 - room, "more line")), palette[Role::Dim]);
        rows.splice(room - 1.., [more]);
    }
    rows.extend(ending);
    // Put the dialog beside or below the timeline if there is room, so that the target row stays in view.
    let fits = areas.detail.width > width + 2 && usize::from(areas.detail.height) >= rows.len() + 3;
    let verb = if confirming.can_confirm() || confirming.plan.is_none() { verb } else { "" };
    let area =
        open(canvas, if fits { areas.detail } else { body }, (width, rows.len() as u16 + 1), &title, verb);
    let text = Rect { height: area.height.saturating_sub(1), ..area };
    canvas.rows(text, rows);
    canvas.input(
        Rect { y: text.bottom(), height: area.height - text.height, ..area },
        Row::of("note › ", palette[Role::Accent]),
        &confirming.note,
    );
}

/// The dialog's title, the verb for Enter, and the row that says what is asked for.
fn heading(app: &App, confirming: &Confirming, columns: usize) -> (String, &'static str, Row) {
    let (palette, name, plan) = (&app.palette, confirming.sandbox.name(), confirming.shown());
    let known = match confirming.request.goal {
        Goal::Rewind(number) | Goal::Restore { from: number, .. } => {
            app.history().and_then(|history| history.checkpoint(number))
        }
        _ => None,
    };
    let target = plan
        .map(|plan| &plan.target)
        .or(known)
        .map(|target| preview::target(target, app.now, palette))
        .unwrap_or_default();
    let accent = |text: String| Row::of(text, palette[Role::Accent]);
    match &confirming.request.goal {
        Goal::Rewind(_) => (format!("Rewind {name}"), "rewind", Row::plain("to ").then(target)),
        Goal::Undo(_) | Goal::UndoLast(_) => {
            let only = Vec::from_iter(confirming.request.choice.only.iter().map(|only| only.path.clone()));
            let part = if only.is_empty() {
                Row::new()
            } else {
                Row::plain("only ").then(accent(preview::paths(&only))).text(" of ")
            };
            let steps = plan.map(|plan| preview::steps(&plan.steps, 200, palette)).unwrap_or_default();
            (format!("Undo in {name}"), "undo", Row::plain("take back ").then(part).then(steps))
        }
        Goal::Lines(edit) => {
            (format!("Undo in {name}"), "undo", Row::plain("take back ").then(accent(edit.describe())))
        }
        Goal::Merge(fork) => (
            format!("Apply to {name}"),
            "apply",
            Row::plain("the changes of ").then(accent(fork.name.to_string())),
        ),
        Goal::Redo => (format!("Redo in {name}"), "redo", Row::plain("bring back what was at ").then(target)),
        Goal::Restore { paths, .. } => (
            format!("Restore in {name}"),
            "restore",
            accent(preview::paths(paths)).text(" as it was at ").then(target),
        ),
        Goal::Reject(number) => {
            let prompt =
                plan.and_then(|plan| plan.run.as_ref()).map(|run| one_line(&run.prompt)).unwrap_or_default();
            (format!("Reject {}", name.run(*number)), "reject", accent(prompt).clip(columns))
        }
    }
}

/// The first `limit` of `lines`. The last row counts those that do not fit.
fn excerpt(lines: &[String], limit: usize, palette: &Palette) -> Vec<Row> {
    let shown = if lines.len() > limit.max(2) { limit.max(2) - 1 } else { lines.len() };
    let more = (shown < lines.len())
        .then(|| Row::of(format!("… and {} more", lines.len() - shown), palette[Role::Dim]));
    lines[..shown].iter().map(|line| Row::plain(line.replace('\t', "    "))).chain(more).collect()
}

fn picked(edit: &LineEdit, columns: usize, palette: &Palette) -> Vec<Row> {
    let side = |lines: &[String], verb: &'static str, role: Role| {
        let rows = excerpt(lines, SHOWN_LINES, palette).into_iter().enumerate();
        rows.map(move |(index, row)| {
            Row::of(format!("{:9}", if index == 0 { verb } else { "" }), palette[role])
                .and("│ ", palette[Role::Border])
                .then(row)
                .clip(columns)
        })
    };
    side(&edit.picked[1], "removes", Role::Removed)
        .chain(side(&edit.picked[0], "restores", Role::Added))
        .collect()
}

fn both_sides(
    path: &TreePath,
    clash: &Clash,
    (columns, lines): (usize, usize),
    palette: &Palette,
) -> Vec<Row> {
    let half = columns.saturating_sub(3) / 2;
    let pair = |left: Row, right: Row| left.and(" │ ", palette[Role::Border]).then(right);
    let [live, reversed] = [&clash.live, &clash.reversed].map(|own| excerpt(own, lines, palette));
    let title = |text: String| Row::of(text, palette[Role::Accent]).clip_start(half).fit(half);
    let cell = |rows: &[Row], index: usize, role: Role| {
        rows.get(index).map_or_else(|| Row::new().fit(half), |row| row.clone().fit(half).on(palette[role]))
    };
    let rows = (0..live.len().max(reversed.len()))
        .map(|index| pair(cell(&live, index, Role::RemovedLine), cell(&reversed, index, Role::AddedLine)));
    [Row::new(), pair(title(format!("{path}:{} now", clash.line)), title("after overwriting".to_owned()))]
        .into_iter()
        .chain(rows)
        .collect()
}

/// The list of what can be ticked, and its key hints.
fn choices(confirming: &Confirming, columns: usize, palette: &Palette) -> Vec<Row> {
    let Confirming { ticks, cursor, .. } = confirming;
    if ticks.is_empty() {
        return Vec::new();
    }
    let conflicts = confirming.shown().map_or(&[][..], |plan| &plan.conflicts);
    let row = |index: usize| {
        let (tick, warning) = (&ticks[index], |text: &str| Row::of(text, palette[Role::Warning]));
        let label = match tick {
            Tick::Path(path) => {
                let remark = match conflicts.iter().any(|conflict| conflict.path == *path) {
                    _ if !confirming.is_ticked(tick) => Row::of("  stays as it is", palette[Role::Dim]),
                    true if confirming.request.choice.overwrite => warning("  later work is lost"),
                    true => Row::of("  conflict", palette[Role::Error]),
                    false => Row::new(),
                };
                Row::plain(path.to_string())
                    .clip_start(columns.saturating_sub(6 + remark.width()))
                    .then(remark)
            }
            Tick::Overwrite => warning("overwrite the later work that is in the way"),
            Tick::FilesOnly => warning("change only the mounts, and leave the machine running"),
            Tick::Force => warning("replace files that are open, and lose what is written next"),
            Tick::Discard(path) => warning(&format!("go back without saving {path}, which is then lost")),
        };
        let lead = Row::of(if index == cursor.at { "› " } else { "  " }, palette[Role::Focus]);
        lead.text(if confirming.is_ticked(tick) { "[x] " } else { "[ ] " }).then(label).clip(columns)
    };
    let key = |key: &str, text: &str| {
        Row::of(key, palette[Role::Accent]).and(format!(" {text}  "), palette[Role::Dim])
    };
    let overwrite = if ticks.contains(&Tick::Overwrite) { key("shift-tab", "overwrite") } else { Row::new() };
    let keys = key("↑↓", "select")
        .then(key("tab", "tick"))
        .then(overwrite)
        .between(super::position(*cursor, ticks.len(), PICKER_ROWS, palette), columns);
    let is_blocked = !conflicts.is_empty() && !confirming.request.choice.overwrite;
    let lead = if is_blocked {
        Row::of(
            if ticks[0].path().is_some() {
                "To go on, untick each conflict or tick a way past it."
            } else {
                "To go on, tick a way past the conflict."
            },
            palette[Role::Warning],
        )
    } else {
        Row::new()
    };
    [lead].into_iter().chain(cursor.window(PICKER_ROWS, ticks.len()).map(row)).chain([keys]).collect()
}
