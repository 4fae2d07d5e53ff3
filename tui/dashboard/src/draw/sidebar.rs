//! Draws the list of sandboxes and the timeline.

use belay_catalog::checkpoints::Cause;
use belay_catalog::runs::Decision;
use belay_history::sandbox::SandboxState;
use belay_review::test_command::Health;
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
const SESSION_COLOURS: [Role; 5] = [Role::Renamed, Role::Function, Role::Constant, Role::String, Role::Type];

pub(super) fn sandboxes(canvas: &mut Canvas, area: Rect) {
    let (app, palette, has_focus) = (canvas.app, canvas.palette, canvas.app.focus == Pane::Sandboxes);
    let (listed, rows) = (app.listed(), inside(area));
    let title = canvas.title(Action::FocusSandboxes, "Sandboxes", has_focus);
    canvas.pane(area, title, position(app.sandbox_cursor, listed.len(), rows.height, palette), has_focus);
    canvas.list(rows, app.sandbox_cursor, listed.len(), has_focus, |index, width| {
        let info = &listed[index].info;
        let mark = match info.state {
            _ if app.marked_sandbox == Some(listed[index].sandbox.id) => "◆ ",
            SandboxState::Mirror => "◇ ",
            SandboxState::Running => "● ",
            SandboxState::Stopped => "○ ",
            SandboxState::Ready => "▪ ",
            SandboxState::Crashed | SandboxState::Missing => "✗ ",
        };
        let age = age(info.last_saved_at, app.now);
        let facts = match info.attempt.as_ref().map(|own| own.passed) {
            Some(Some(true)) => Row::of("passed", palette[Role::Added]),
            Some(Some(false)) => Row::of("failed", palette[Role::Error]),
            Some(None) => Row::of("…", palette[Role::Dim]),
            None if width < 32 => Row::of(format!("{age:>3}"), palette[Role::Dim]),
            None => Row::of(format!("{} {:>4} {age:>3}", info.kind, info.checkpoints), palette[Role::Dim]),
        };
        Row::of(mark, palette[state_role(info.state)]).text(info.name.as_str()).between(facts, width)
    });
}

pub(super) fn timeline(canvas: &mut Canvas, area: Rect) {
    let (app, has_focus) = (canvas.app, canvas.app.focus == Pane::Timeline);
    let (rows, length) = (inside(area), app.timeline_rows());
    if area.is_empty() {
        return;
    }
    let remark = match app.history().map(History::describe_filter).filter(|text| !text.is_empty()) {
        Some(filter) => Row::of(format!(" · only {filter}"), canvas.palette[Role::Warning]),
        None => Row::of(
            Some(app.new_steps())
                .filter(|&new| new > 0)
                .map(|new| format!(" · {new} new"))
                .unwrap_or_default(),
            canvas.palette[Role::Dim],
        ),
    };
    let title = canvas.title(Action::FocusTimeline, "Timeline", has_focus).then(remark);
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
    let has_failed = command.is_some_and(|command| history.has_failed(command));
    let is_undone = command.is_some_and(|command| history.undone.contains(&command.step));
    let session = history.session(entry);
    let colour = session.map_or(Role::Dim, |session| SESSION_COLOURS[session.index % SESSION_COLOURS.len()]);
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
        Kind::Run { .. } if is_folded => ("▸", colour),
        Kind::Run { .. } => ("▾", colour),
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
        // The heading above a run's step names its agent.
        (Some(command), _) if command.run.is_some() => format!("#{} ", command.step),
        (Some(command), _) => {
            format!("#{} {} ", command.step, session.map_or(actor(&command.actor), |own| &own.name))
        }
        (None, Some(checkpoint)) => format!("{} ", checkpoint.id.number()),
        _ if let Some(run) = run => format!("{} ", session.map_or(&run.actor, |own| &own.name)),
        _ => String::new(),
    };
    let style = match entry.kind {
        Kind::Step(_) if is_undone => palette[Role::Dim],
        Kind::Step(_) if is_destructive => palette[Role::Removed],
        Kind::Run { again_above: None, .. } => palette[colour].bold(),
        Kind::Run { .. } => palette[colour],
        Kind::Checkpoint if is_manual => palette[Role::Accent],
        Kind::Checkpoint | Kind::Outside => palette[Role::Dim],
        _ => ratatui::style::Style::new(),
    };
    let probe =
        entry.number.and_then(|number| app.current.probes.get(&number)).map(|probe| match probe.result {
            Health::Good => Row::of("✓check", palette[Role::Added].bold()),
            Health::Bad => Row::of("✗check", palette[Role::Error]),
            Health::Skipped => Row::of("?check", palette[Role::Warning]),
        });
    let status = match command {
        Some(command) if history.partly_undone.contains(&command.step) => {
            Row::of("partly undone", palette[Role::Warning])
        }
        _ if is_undone => Row::of("undone", palette[Role::Dim]),
        _ if let Some(decision) = run.and_then(|run| run.decision) => Row::of(
            decision.to_string(),
            palette[if decision == Decision::Accepted { Role::Added } else { Role::Error }],
        ),
        Some(command) if has_failed && command.exit_code.is_none() => Row::of("failed", palette[Role::Error]),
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
    let summary = Row::join(
        [probe.unwrap_or_default(), status, tally.map(|tally| tally.brief(palette)).unwrap_or_default()],
        &Row::plain(" "),
    )
    .clip(width / 2);
    let left = lanes.fold(Row::new(), Row::then).and(lead, palette[colour]).and(history.title(entry), style);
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
