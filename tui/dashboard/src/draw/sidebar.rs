//! Draws the list of sandboxes and the timeline.

use belay_catalog::checkpoints::Cause;
use belay_history::sandbox::SandboxState;
use belay_themes::{Palette, Role};
use belay_view::Row;
use belay_view::words::{actor, age, result};
use ratatui::layout::Rect;

use super::bars::state_role;
use super::{Canvas, position};
use crate::keys::Action;
use crate::layout::inside;
use crate::state::{App, Entry, History, Kind, Pane};

/// How many lanes (columns of the branch graph) are drawn. Lanes further right share the last column.
const MAX_LANES: usize = 5;

pub(super) fn sandboxes(canvas: &mut Canvas, area: Rect) {
    let (app, palette, has_focus) = (canvas.app, canvas.palette, canvas.app.focus == Pane::Sandboxes);
    let (listed, rows) = (app.listed(), inside(area));
    let title = canvas.title(Action::FocusSandboxes, "Sandboxes", has_focus);
    canvas.pane(area, title, position(app.sandbox_cursor, listed.len(), rows.height, palette), has_focus);
    canvas.list(rows, app.sandbox_cursor, listed.len(), has_focus, |index, width| {
        let info = &listed[index].info;
        let mark = match info.state {
            SandboxState::Running => "● ",
            SandboxState::Stopped => "○ ",
            SandboxState::Ready => "▪ ",
            SandboxState::Crashed | SandboxState::Missing => "✗ ",
        };
        let facts =
            if width < 32 { String::new() } else { format!("{} {:>4} ", info.kind, info.checkpoints) };
        let facts = Row::of(format!("{facts}{:>3}", age(info.last_saved_at, app.now)), palette[Role::Dim]);
        Row::of(mark, palette[state_role(info.state)]).text(info.name.as_str()).between(facts, width)
    });
}

pub(super) fn timeline(canvas: &mut Canvas, area: Rect) {
    let (app, has_focus) = (canvas.app, canvas.app.focus == Pane::Timeline);
    let (rows, length) = (inside(area), app.timeline_rows());
    let title = canvas.title(Action::FocusTimeline, "Timeline", has_focus);
    canvas.pane(area, title, position(app.current.cursor, length, rows.height, canvas.palette), has_focus);
    match &app.current.history {
        Some(Ok(history)) => canvas.list(rows, app.current.cursor, length, has_focus, |index, width| {
            row(app, history, &history.entries[index], width)
        }),
        Some(Err(error)) => canvas.prose(rows, canvas.error_rows(error)),
        None => {}
    }
}

fn row(app: &App, history: &History, entry: &Entry, width: usize) -> Row {
    let palette = &app.palette;
    let (command, checkpoint) =
        (history.command(entry), entry.number.and_then(|number| history.checkpoint(number)));
    let tally = history.pair(entry).and_then(|pair| *app.current.tallies.get(&pair)?);
    let has_failed = command.is_some_and(|command| command.exit_code.is_some_and(|code| code != 0));
    let is_destructive = command
        .is_some_and(|command| command.destructive || tally.is_some_and(|tally| tally.is_destructive()));
    let is_manual =
        checkpoint.is_some_and(|checkpoint| checkpoint.cause == Cause::Manual || checkpoint.label.is_some());
    let is_unsaved =
        command.is_some_and(|command| !command.running && (command.after.is_none() || command.unanswered));
    let run = history.run(entry);
    let is_folded = run.is_some_and(|run| history.folded.contains(&run.number));
    let (glyph, role) = match entry.kind {
        Kind::Join(into) => return join(entry, into, history.lanes, palette),
        _ if app.current.mark.is_some() && app.current.mark == history.id(entry) => ("◆", Role::Renamed),
        Kind::Now => ("◌", Role::Focus),
        Kind::Run { .. } if is_folded => ("▸", Role::Renamed),
        Kind::Run { .. } => ("▾", Role::Renamed),
        _ if entry.number == Some(history.head) => ("@", Role::Accent),
        Kind::Outside => ("~", Role::Changed),
        _ if command.is_some_and(|command| command.running) => ("▶", Role::Added),
        _ if is_destructive => ("!", Role::Error),
        _ if has_failed => ("✗", Role::Removed),
        _ if is_unsaved => ("┊", Role::Warning),
        Kind::Step(_) => ("$", Role::Dim),
        _ if is_manual => ("●", Role::Focus),
        _ => ("○", Role::Dim),
    };
    let lanes = (0..history.lanes.min(MAX_LANES)).map(|lane| match lane {
        _ if lane == entry.lane.min(MAX_LANES - 1) => Row::of(glyph, palette[role]).text(" "),
        _ => Row::of(if entry.passing >> lane & 1 == 1 { "│ " } else { "  " }, palette[Role::Dim]),
    });

    let lead = match (command, checkpoint) {
        (Some(command), _) => format!("#{} {} ", command.step, actor(&command.actor)),
        (None, Some(checkpoint)) => format!("{} ", checkpoint.id.number()),
        _ if let Some(run) = run => format!("{} ", run.actor),
        _ => String::new(),
    };
    let style = match entry.kind {
        Kind::Step(_) if is_destructive => palette[Role::Removed],
        Kind::Run { .. } => palette[Role::Renamed],
        Kind::Checkpoint if is_manual => palette[Role::Accent],
        Kind::Checkpoint | Kind::Outside => palette[Role::Dim],
        _ => ratatui::style::Style::new(),
    };
    let status = match command {
        Some(command) if let Some(result) = result(command) => Row::of(
            result,
            palette[if command.running {
                Role::Added
            } else if has_failed {
                Role::Error
            } else {
                Role::Warning
            }],
        ),
        _ if is_folded && history.steps(entry).any(|step| step.destructive) => {
            Row::of("!", palette[Role::Error])
        }
        _ if checkpoint.is_some_and(|checkpoint| checkpoint.forced) => {
            Row::of("forced", palette[Role::Warning])
        }
        _ => Row::new(),
    };
    let time = command
        .map(|command| command.started_at)
        .or(checkpoint.map(|checkpoint| checkpoint.created_at))
        .or(run.map(|run| run.started_at));
    let age = Row::of(
        format!("{:>3}", time.map(|time| age(time, app.now)).unwrap_or_default()),
        palette[Role::Dim],
    );
    let summary =
        Row::join([status, tally.map(|tally| tally.brief(palette)).unwrap_or_default()], &Row::plain(" "))
            .clip(width / 2);
    let left =
        lanes.fold(Row::new(), Row::then).and(lead, palette[Role::Dim]).and(history.title(entry), style);
    left.between(Row::join([summary, age], &Row::plain(" ")), width)
}

fn join(entry: &Entry, into: usize, lanes: usize, palette: &Palette) -> Row {
    let (into, from) = (into.min(MAX_LANES - 1), entry.lane.min(MAX_LANES - 1));
    let cell = |lane: usize| match (entry.passing >> lane & 1 == 1, into < lane && lane < from) {
        _ if lane == into && into < from => "├─",
        _ if lane == from => "╯ ",
        (true, true) => "┼─",
        (false, true) => "──",
        (true, false) => "│ ",
        (false, false) => "  ",
    };
    Row::of((0..lanes.min(MAX_LANES)).map(cell).collect::<String>(), palette[Role::Dim])
}
