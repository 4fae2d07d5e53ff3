//! Draws the header and the footer.

use std::path::Path;

use belay_history::sandbox::SandboxState;
use belay_history::watch_link::Watched;
use belay_themes::Role;
use belay_view::Row;
use belay_view::words::{age, place, size};
use ratatui::layout::Rect;

use super::Canvas;
use crate::keys::Action;
use crate::state::{App, Busy, Dialog, Pane, Question, Tab};

const SPINNER: [&str; 4] = ["◐", "◓", "◑", "◒"];
const BAR_COLUMNS: u64 = 24;

pub(super) fn state_role(state: SandboxState) -> Role {
    match state {
        SandboxState::Running | SandboxState::Ready => Role::Added,
        SandboxState::Stopped | SandboxState::Mirror => Role::Dim,
        _ => Role::Error,
    }
}

pub(super) fn header(canvas: &mut Canvas, area: Rect) {
    let (app, palette) = (canvas.app, canvas.palette);
    let mut left = Row::of(" belay ", palette[Role::Badge]);
    if let Some(info) = app.selected().map(|listed| &listed.info) {
        let below_home = info
            .path
            .as_ref()
            .zip(app.setup.home.as_ref())
            .and_then(|(path, home)| Path::new(path).strip_prefix(home).ok());
        let place =
            Row::plain(below_home.map_or_else(|| place(info), |path| format!("~/{}", path.display())))
                .clip_start(usize::from(area.width) / 3)
                .to_string();
        left = left
            .and(format!(" {}  ", info.name), palette[Role::Accent])
            .and(info.state.to_string(), palette[state_role(info.state)]);
        let watched = match (&info.watch_problem, info.watched) {
            (Some(problem), _) => Row::of(format!(" · {problem}"), palette[Role::Warning]),
            (_, Watched::Everything) => Row::of(" · watched", palette[Role::Dim]),
            _ => Row::new(),
        };
        left = left
            .then(watched)
            .and(format!(" · saved {} ago · {place}", age(info.last_saved_at, app.now)), palette[Role::Dim]);
    }
    let hidden = (app.listed().len() > 1 && app.areas().sandboxes.is_empty())
        .then(|| Row::plain(" ").then(hint(app, Action::FocusSandboxes, "sandboxes  ")));
    let right = Row::of(if app.readonly { "read-only  " } else { "" }, palette[Role::Warning]);
    let right = hidden
        .unwrap_or_default()
        .then(right)
        .and(format!("store {} ", size(app.store_bytes)), palette[Role::Dim]);
    canvas.rows(area, [left.between(right, area.width.into())]);
}

pub(super) fn footer(canvas: &mut Canvas, area: Rect) {
    let (app, palette, width) = (canvas.app, canvas.palette, usize::from(area.width));
    let row = match (&app.dialog, &app.notice, &app.busy) {
        (Some(Dialog::Ask(Question::Search, query)), ..) => {
            return canvas.input(area, Row::of(" / ", palette[Role::Accent]), query);
        }
        (_, Some(notice), _) if notice.is_warning => {
            Row::of(format!(" ! {}", notice.text), palette[Role::Warning])
        }
        (.., Some(busy)) if app.attached.is_some() => progress(app, busy),
        (.., Some(busy)) => progress(app, busy).between(hint(app, Action::Back, "cancel").text(" "), width),
        (_, Some(notice), _) => Row::of(" ✓ ", palette[Role::Added]).text(&notice.text),
        _ => hints(app, width),
    };
    // A long notice wraps upwards, over the bottom of the panes.
    let rows = row.clip(width * 4).wrap(width);
    let height = (rows.len() as u16).min(area.bottom());
    let area = Rect { y: area.bottom() - height, height, ..area };
    canvas.blank(area);
    canvas.rows(area, rows);
}

fn progress(app: &App, busy: &Busy) -> Row {
    let spinner = SPINNER[app.now.as_millisecond() as usize / 250 % SPINNER.len()];
    let row = Row::of(format!(" {spinner} "), app.palette[Role::Accent]).text(format!("{} ", busy.activity));
    match busy.total.filter(|&total| total > 0) {
        Some(total) => {
            let filled = busy.done.min(total) * BAR_COLUMNS / total;
            row.and("━".repeat(filled as usize), app.palette[Role::Focus])
                .and("─".repeat((BAR_COLUMNS - filled) as usize), app.palette[Role::Border])
        }
        None => {
            row.and(if busy.done > 0 { busy.done.to_string() } else { String::new() }, app.palette[Role::Dim])
        }
    }
}

fn hint(app: &App, action: Action, text: &str) -> Row {
    let key = app.setup.keymap.keys(action).into_iter().next().filter(|_| app.allows(action));
    key.map(|key| Row::of(key, app.palette[Role::Accent]).and(format!(" {text}"), app.palette[Role::Dim]))
        .unwrap_or_default()
}

/// Returns as many key hints for the focused pane as fit. The hints for help and for leaving are always shown.
fn hints(app: &App, width: usize) -> Row {
    use Action::{
        Accept, Allow, Back, Bisect, Blame, Check, Checkpoint, Comment, Copy, CriticalPath, Cross, Edit,
        Filter, Jump, Mark, Next, NextError, NextTab, Open, Redo, Reject, Restore, Rewind, ScrollBack,
        Search, Select, Split, Terminal, TerminalCheckpoint, TerminalUndo, Undo, Versions, Viewed, WhatsNew,
        ZoomIn,
    };
    let suited: &[Action] = match (app.focus, app.tab) {
        _ if app.is_first_screen() => &[Open],
        (Pane::Terminal, _) => &[TerminalCheckpoint, TerminalUndo, ScrollBack],
        _ if app.needle.is_some() => &[Next, Back],
        _ if app.remedy().is_some() => &[Allow, NextTab, Search, Back],
        (Pane::Sandboxes | Pane::Timeline, _) if app.sandbox().is_some_and(|own| own.mirror.is_some()) => {
            &[Open, WhatsNew, NextTab, Check, Bisect, Filter, Mark, Search]
        }
        (Pane::Sandboxes | Pane::Timeline, _)
            if app.selected().is_some_and(|own| own.info.origin.is_some()) =>
        {
            &[Open, Action::Apply, Mark, Checkpoint, Rewind, Undo, Redo, NextTab, Terminal, Check]
        }
        (Pane::Sandboxes | Pane::Timeline, _)
            if app.sandbox().is_some_and(|own| own.backend.container().is_some()) =>
        {
            &[
                Open,
                Checkpoint,
                Rewind,
                Undo,
                Redo,
                Action::Apply,
                WhatsNew,
                NextTab,
                Terminal,
                Check,
                Bisect,
                Filter,
            ]
        }
        (Pane::Sandboxes | Pane::Timeline, _) => &[
            Open, Checkpoint, Rewind, Undo, Redo, WhatsNew, NextTab, Terminal, Check, Bisect, Filter, Mark,
            Search,
        ],
        (Pane::Diff, _) if app.stream().is_some_and(|stream| stream.anchor.is_some()) => {
            &[Undo, Comment, Copy, Back]
        }
        (Pane::Diff, _) => {
            &[Next, Undo, Comment, Viewed, Back, Select, Blame, Edit, Jump, Split, Versions, Search]
        }
        (_, Tab::Files) => &[Open, Undo, Viewed, Restore, Versions, Back, Jump, NextTab, Search],
        (_, Tab::Output) => &[NextError, Search, NextTab, Undo, Copy, Back],
        (_, Tab::Trace) => &[ZoomIn, NextError, CriticalPath, Cross, Copy, NextTab, Back],
        (_, Tab::Review) => &[Open, Accept, Reject, NextTab, Search, Back],
        _ => &[NextTab, Search, Copy, Rewind, Back],
    };
    let join = |actions: &[Action]| {
        Row::join(actions.iter().map(|&action| hint(app, action, action.entry().hint)), &Row::plain("  "))
    };
    let search = app
        .needle
        .as_ref()
        .map(|needle| Row::of(format!("/{}", needle.text()), app.palette[Role::Match]).text("  "))
        .unwrap_or_default();
    let always =
        join(if app.attached.is_some() { &[Action::LeaveTerminal] } else { &[Action::Help, Action::Quit] })
            .text(" ");
    let mut fitting = (0..=suited.len())
        .rev()
        .map(|count| Row::plain(" ").then(search.clone()).then(join(&suited[..count])));
    fitting.find(|row| row.width() + always.width() + 2 <= width).unwrap_or_default().between(always, width)
}
