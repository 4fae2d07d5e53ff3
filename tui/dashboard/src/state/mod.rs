//! What the dashboard knows and shows. An [`Event`] changes the [`App`], which answers with [`Effect`]s.

use std::collections::HashSet;
use std::sync::Arc;

use belay_base::ids::{CheckpointNumber, SandboxId};
use belay_base::sys::abilities::Ability;
use belay_base::text::Encoding;
use belay_catalog::comments::Comment;
use belay_engine::processes::RunningProcess;
use belay_review::test_command::Probe;
mod actions;
mod answers;
mod checks;
mod confirming;
mod cursor;
mod dialog;
mod event;
mod file_tree;
mod filtering;
mod help;
mod history;
mod mouse;
mod movement;
mod output;
mod picker;
mod queries;
mod reading;
mod requests;
mod review;
mod reviewing;
mod selection;
mod spans;
mod stream;
mod tabs;
mod take_back;
mod terminal;
mod versions;

use std::collections::HashMap;
use std::path::PathBuf;

use belay_backends::info::SandboxInfo;
use belay_backends::program::Exec;
use belay_base::error::Result;
use belay_base::names::SandboxName;
use belay_catalog::log::{LogEntry, Verdict};
use belay_history::sandbox::Sandbox;
use belay_themes::{Depth, Palette, Terminal, Theme};
use belay_view::changes::Tally;
use belay_view::{Needle, Row};
pub(super) use confirming::{Confirming, PICKER_ROWS, Tick};
use crossterm::event::KeyEventKind;
pub(super) use cursor::Cursor;
pub(super) use dialog::{Dialog, Question};
pub(super) use event::{Effect, Event, Exit};
pub(super) use file_tree::{FileTree, Node};
pub(super) use help::{HELP_COLUMN, help, help_overflow};
pub(super) use history::{Entry, History, Kind, RowId};
use jiff::Timestamp;
use jiff::tz::TimeZone;
pub(super) use output::{OutputKey, OutputView};
pub(super) use picker::Picker;
use queries::Asked;
pub(super) use queries::{ContentKey, DiffKey, Owner, Pair};
use ratatui::layout::Rect;
pub(super) use requests::{Done, Errand, Operation, Outing, Query, Source, Trial, Wanted};
pub(super) use review::Review;
pub(super) use spans::Spans;
pub(super) use stream::{
    ERROR_ROWS, Form, Frame, Landing, Loaded, Position, ShownComment, Stream, Subject, Viewer,
};
pub(super) use tabs::{TAB_GAP, tab_label};
pub(super) use terminal::Attached;
pub(super) use versions::Versions;

use super::Start;
use super::keys::{Action, Keymap};
use super::layout::{Areas, Needs, SPLIT_FROM, inside};

/// The actions that the welcome screen offers.
pub(super) const FIRST_STEPS: [Action; 4] =
    [Action::TrackFolder, Action::CreateContainer, Action::CreateMachine, Action::RunDemo];
pub(super) const PALETTE_ROWS: u16 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pane {
    Sandboxes,
    Timeline,
    /// The tab's list or text. The Files tab's list is the file tree.
    Detail,
    /// The Files tab's stream.
    Diff,
    /// The terminal pane, which is shown in place of the tabs.
    Terminal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tab {
    Output,
    Files,
    Packages,
    Processes,
    Trace,
    Log,
    Review,
}

impl Tab {
    pub(super) const ALL: [Self; 7] =
        [Self::Output, Self::Files, Self::Packages, Self::Processes, Self::Trace, Self::Log, Self::Review];
}

pub(super) struct Setup {
    /// All themes, with the one in use first.
    pub(super) themes: Vec<Theme>,
    pub(super) keymap: Keymap,
    pub(super) depth: Depth,
    pub(super) zone: TimeZone,
    pub(super) directory: Option<PathBuf>,
    pub(super) home: Option<PathBuf>,
}

pub(super) struct Listed {
    pub(super) sandbox: Sandbox,
    pub(super) info: SandboxInfo,
}

pub(super) struct Log {
    /// The last entries of the log, newest first.
    pub(super) entries: Vec<LogEntry>,
    pub(super) verdict: Verdict,
}

/// What the reviewer has stored with the sandbox.
#[derive(Default)]
pub(super) struct Notes {
    pub(super) comments: Arc<[Comment]>,
    pub(super) last_look: CheckpointNumber,
    pub(super) check_line: Option<String>,
}

/// The operation that is running.
pub(super) struct Busy {
    pub(super) activity: String,
    pub(super) done: u64,
    pub(super) total: Option<u64>,
    /// Set when the user has asked to leave, and the dashboard is waiting for the operation to end.
    exit: Option<Exit>,
}

pub(super) struct Notice {
    pub(super) text: String,
    pub(super) is_warning: bool,
}

/// The state that belongs to the selected sandbox.
#[derive(Default)]
pub(super) struct Current {
    pub(super) history: Option<Result<Box<History>>>,
    pub(super) cursor: Cursor,
    pub(super) mark: Option<RowId>,
    /// The counts of changes for each compared pair. `None` where the diff failed.
    pub(super) tallies: HashMap<Pair, Option<Tally>>,
    /// The latest diff received. It stays in view until the next diff arrives.
    pub(super) changes: Option<(DiffKey, Result<Box<Stream>>)>,
    /// The rows of the Packages, Processes, Log or Review tab.
    pub(super) list: Vec<Row>,
    pub(super) list_cursor: Cursor,
    pub(super) output: Option<(OutputKey, Result<OutputView>)>,
    /// The moves in the Output tab that were asked for before its text had arrived.
    early_moves: Vec<Action>,
    pub(super) processes: Option<Result<Vec<RunningProcess>>>,
    pub(super) notes: Notes,
    /// While the live row shows all that is new since the last look: the checkpoint of that look.
    pub(super) since: Option<CheckpointNumber>,
    /// The results of the last check, at each checkpoint where it has run.
    pub(super) probes: HashMap<CheckpointNumber, Probe>,
    /// The row on which the user last chose a tab. On other rows, the Files tab gives way to a step's output.
    tab_chosen_on: Option<RowId>,
    pub(super) spans: Option<Result<Spans>>,
    pub(super) log: Option<Result<Box<Log>>>,
    pub(super) review: Option<Result<Box<Review>>>,
    /// The path to select when the next diff arrives, and the place in it.
    wanted_file: Option<(String, Landing)>,
    asked: Asked,
}

pub(super) struct App {
    pub(super) setup: Setup,
    pub(super) readonly: bool,
    terminal: Terminal,
    pub(super) palette: Palette,
    size: Rect,
    pub(super) now: Timestamp,
    /// `None` until the list of sandboxes has been read.
    pub(super) sandboxes: Option<Vec<Listed>>,
    /// The selected sandbox. On the welcome screen, this selects among [`FIRST_STEPS`] instead.
    pub(super) sandbox_cursor: Cursor,
    /// The sandbox that the selected one is compared with.
    pub(super) marked_sandbox: Option<SandboxId>,
    /// The sandbox to select once it is listed.
    wanted: Option<SandboxName>,
    /// The agent to start in the terminal pane once that sandbox is selected.
    wanted_agent: Option<Exec>,
    pub(super) attached: Option<Attached>,
    pub(super) store_bytes: u64,
    pub(super) current: Current,
    pub(super) focus: Pane,
    pub(super) tab: Tab,
    /// The tab that the user chose last.
    chosen_tab: Tab,
    pub(super) is_blaming: bool,
    /// Whether the user has opened the dashboard to look at the work, and not to start an agent.
    is_looking: bool,
    /// The sandboxes that have been reported as unreadable.
    unreadable: HashSet<SandboxName>,
    /// Counts the changes of theme.
    theme_changes: u32,
    pub(super) is_zoomed: bool,
    /// Whether diffs are side by side. With `None`, the width decides.
    split: Option<bool>,
    wrap: bool,
    pub(super) ignore_whitespace: bool,
    encoding: Encoding,
    context: usize,
    pub(super) critical_only: bool,
    pub(super) needle: Option<Needle>,
    pub(super) dialog: Option<Dialog>,
    pub(super) busy: Option<Busy>,
    /// The message in the footer, shown until the next key press.
    pub(super) notice: Option<Notice>,
    /// When the list of sandboxes was last asked for.
    listed_at: Option<Timestamp>,
    effects: Vec<Effect>,
    is_dirty: bool,
}

impl App {
    pub(super) fn new(setup: Setup, start: Start, now: Timestamp) -> Self {
        let terminal = Terminal { depth: setup.depth, background: None };
        Self {
            palette: setup.themes[0].palette(terminal),
            setup,
            readonly: start.readonly,
            terminal,
            size: Rect::ZERO,
            now,
            sandboxes: None,
            sandbox_cursor: Cursor::default(),
            marked_sandbox: None,
            wanted: start.sandbox,
            is_looking: start.agent.is_none(),
            wanted_agent: start.agent,
            attached: None,
            store_bytes: 0,
            current: Current::default(),
            focus: if start.is_comparing { Pane::Sandboxes } else { Pane::Timeline },
            tab: Tab::Files,
            chosen_tab: Tab::Files,
            is_blaming: false,
            unreadable: HashSet::new(),
            theme_changes: 0,
            is_zoomed: false,
            split: None,
            wrap: false,
            ignore_whitespace: false,
            encoding: Default::default(),
            context: 3,
            critical_only: false,
            needle: None,
            dialog: None,
            busy: None,
            notice: start.greeting.map(|text| Notice { text, is_warning: true }),
            listed_at: None,
            effects: Vec::new(),
            is_dirty: true,
        }
    }

    pub(super) fn update(&mut self, event: Event) -> Vec<Effect> {
        let before = self.sandbox().cloned();
        let is_tick = matches!(event, Event::Tick(_));
        match event {
            Event::Key(key) if key.kind == KeyEventKind::Release => {}
            Event::Key(key) => {
                self.notice = None;
                match self.dialog.take() {
                    Some(dialog) => self.key_in_dialog(dialog, key),
                    None if self.attached.is_some() => self.key_in_terminal(key),
                    None => {
                        self.setup.keymap.action(key.into()).into_iter().for_each(|action| self.act(action))
                    }
                }
            }
            Event::Mouse(mouse) => self.mouse(mouse),
            Event::TerminalChanged => self.terminal_changed(),
            Event::Paste(text) if self.dialog.is_none() && self.attached.is_some() => {
                self.paste_in_terminal(&text)
            }
            Event::Paste(text) => self.dialog.iter_mut().for_each(|dialog| dialog.paste(&text)),
            Event::Resize(columns, rows) => self.size = Rect::new(0, 0, columns, rows),
            Event::Background(colour) => {
                self.terminal.background = Some(colour);
                self.restyle();
            }
            Event::Suspend => self.effects.push(Effect::Suspend),
            Event::Terminate => self.exit(Exit::Quit),
            Event::Tick(now) => {
                let is_growing =
                    self.tab == Tab::Trace && self.spans().is_some_and(|spans| spans.trace.is_running);
                self.is_dirty |= now.as_second() != self.now.as_second() || is_growing || self.busy.is_some();
                self.now = now;
            }
            answer => self.receive(answer),
        }
        if !before.zip(self.sandbox()).is_some_and(|(before, after)| before.is(after)) {
            self.current = Current::default();
            self.leave_terminal();
            self.wanted_agent
                .take_if(|_| self.sandboxes.is_some())
                .into_iter()
                .for_each(|agent| self.attach(Some(agent)));
        }
        if !is_tick {
            self.is_dirty = true;
            self.settle();
        }
        self.ask();
        std::mem::take(&mut self.effects)
    }

    /// Returns whether the screen needs redrawing, and clears that flag.
    pub(super) fn take_dirty(&mut self) -> bool {
        std::mem::take(&mut self.is_dirty)
    }

    pub(super) fn is_starting(&self) -> bool {
        self.sandboxes.is_none() || (self.sandbox().is_some() && self.current.history.is_none())
    }

    pub(super) fn areas(&self) -> Areas {
        Areas::new(
            self.size,
            Needs {
                focus: self.focus,
                is_on_tree: self.is_on_tree(),
                is_zoomed: self.is_zoomed,
                sandboxes: self.listed().len(),
                longest_name: self.listed().iter().map(|own| own.info.name.as_str().len()).max().unwrap_or(0),
            },
        )
    }

    pub(super) fn is_on_tree(&self) -> bool {
        (self.focus, self.tab) == (Pane::Detail, Tab::Files)
    }

    /// How many columns the authors of lines take.
    pub(super) fn blame_width(&self) -> u16 {
        if self.is_blaming { (self.areas().tab.width / 4).clamp(18, 44) } else { 0 }
    }

    /// The area for the stream's lines. The column of the cursor, and those of blame, are to its left.
    fn lines_area(&self) -> Rect {
        let (tab, gutter) = (self.areas().tab, 1 + self.blame_width());
        Rect { x: tab.x + gutter, width: tab.width.saturating_sub(gutter), ..tab }
    }

    pub(super) fn frame(&self) -> Frame<'_> {
        Frame {
            area: self.lines_area(),
            wrap: self.wrap,
            needle: self.needle.as_ref(),
            palette: &self.palette,
        }
    }

    fn with_stream<T>(&mut self, change: impl FnOnce(&mut Stream, Frame) -> T) -> Option<T> {
        let frame = Frame {
            area: self.lines_area(),
            wrap: self.wrap,
            needle: self.needle.as_ref(),
            palette: &self.palette,
        };
        self.current.changes.as_mut()?.1.as_mut().ok().map(|stream| change(stream, frame))
    }

    fn is_split(&self) -> bool {
        self.split.unwrap_or(self.size.width >= SPLIT_FROM)
    }

    pub(super) fn allows(&self, action: Action) -> bool {
        !(self.readonly && action.changes_something()) && action.need().is_none_or(Ability::is_here)
    }

    fn say(&mut self, text: impl Into<String>) {
        self.notice = Some(Notice { text: text.into(), is_warning: false });
    }

    fn warn(&mut self, text: impl Into<String>) {
        self.notice = Some(Notice { text: text.into(), is_warning: true });
    }

    fn restyle(&mut self) {
        self.palette = self.setup.themes[0].palette(self.terminal);
        self.theme_changes += 1;
        self.list_tab();
    }

    fn list_tab(&mut self) {
        let rows = match self.tab {
            Tab::Packages => belay_view::changes::packages,
            Tab::Processes if self.is_on_now() => return self.current.list = self.running_rows(),
            Tab::Processes => belay_view::changes::processes,
            Tab::Log => {
                let row = |entry| belay_view::log::row(entry, &self.setup.zone, &self.palette);
                return self.current.list = self.log().iter().flat_map(|log| &log.entries).map(row).collect();
            }
            Tab::Review => {
                return self.current.list = self
                    .review()
                    .map(|review| review.rows(&self.setup.zone, &self.palette))
                    .unwrap_or_default();
            }
            Tab::Output | Tab::Files | Tab::Trace => return,
        };
        self.current.list = self.tree().map(|tree| rows(&tree.diff, &self.palette)).unwrap_or_default();
    }

    /// Brings the focus, the terminal pane and the diff's layout up to date, and scrolls each selection into view.
    fn settle(&mut self) {
        self.settle_terminal();
        self.settle_since();
        self.settle_tab();
        if self.focus == Pane::Diff && self.tab != Tab::Files {
            self.focus = Pane::Detail;
        }
        let areas = self.areas();
        self.sandbox_cursor.reveal(inside(areas.sandboxes).height, self.sandbox_rows());
        self.current.cursor.reveal(inside(areas.timeline).height, self.timeline_rows());
        self.current.list_cursor.reveal(areas.tab.height, self.current.list.len());
        self.stream_mut()
            .map(|stream| &mut stream.tree.outline)
            .into_iter()
            .for_each(|outline| outline.cursor.reveal(inside(areas.tree).height, outline.shown.len()));
        self.output_mut().into_iter().for_each(|output| output.scroll(0, areas.tab.height));
        self.spans_mut()
            .into_iter()
            .for_each(|spans| spans.outline.cursor.reveal(areas.spans.height, spans.outline.shown.len()));
        match &mut self.dialog {
            Some(Dialog::Pick(picker)) => picker.cursor.reveal(PALETTE_ROWS, picker.matches.len()),
            Some(Dialog::Versions(versions)) => {
                versions.cursor.reveal(versions.height(areas.body), versions.all().len())
            }
            _ => {}
        }
        let recode_with = self
            .setup
            .keymap
            .keys(Action::Encoding)
            .into_iter()
            .next()
            .unwrap_or_else(|| "the action `encoding`".to_owned());
        let form = Form {
            split: self.is_split(),
            context: self.context,
            width: self.lines_area().width.into(),
            recode_with,
            theme: self.theme_changes,
        };
        self.with_stream(|stream, frame| {
            stream.reshape(form, frame.palette);
            stream.settle(frame);
        });
    }
}
