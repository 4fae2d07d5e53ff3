//! What each action does.

use belay_base::path::TreePath;
use belay_base::quoting::quote;
use belay_base::sys::abilities::Ability;
use belay_catalog::checkpoints::Cause;
use belay_engine::real_home::HomeRequest;
use belay_history::sandbox::{Sandbox, SandboxState};
use belay_tracing::Status;
use belay_undo::request::{Goal, Request};
use tui_input::Input;

use super::{App, Busy, Cursor, Dialog, Effect, Exit, FIRST_STEPS, Operation, Pane, Question, Tab};
use crate::keys::Action;

/// The choices for how many unchanged lines surround a change. The last choice shows the whole file.
const CONTEXTS: [usize; 7] = [0, 1, 3, 6, 12, 25, usize::MAX / 4];

impl App {
    pub(super) fn act(&mut self, action: Action) {
        if let Some(Err(refusal)) = action.need().map(Ability::check) {
            return self.warn(refusal.to_string());
        }
        if !self.allows(action) {
            return self.warn("read-only: nothing can be changed from here");
        }
        let needs_both_sides = matches!(
            action,
            Action::Undo
                | Action::Restore
                | Action::Comment
                | Action::Viewed
                | Action::Bisect
                | Action::Blame
        );
        if let Some(other) = self.compared_sandbox().filter(|_| needs_both_sides) {
            return self.warn(format!("this compares with {}; go back to end that first", other.name()));
        }
        if action.changes_something() {
            return self.change(action);
        }
        if self.defer_until_output(action) {
            return;
        }
        if let Some(by) = self.distance(action, self.page_height()) {
            return self.step(if self.is_first_screen() { Pane::Sandboxes } else { self.focus }, by);
        }
        let now = self.now;
        match action {
            Action::Open if self.is_first_screen() => self.act(FIRST_STEPS[self.sandbox_cursor.at]),
            Action::Open => self.open(),
            Action::Back => self.back(),
            Action::Left | Action::Right => self.sideways(action == Action::Right),
            Action::FocusSandboxes => self.focus = Pane::Sandboxes,
            Action::FocusTimeline => self.focus = Pane::Timeline,
            Action::FocusDetail => self.focus = Pane::Detail,
            Action::WhatsNew => self.show_whats_new(),
            Action::Filter => self.show_filters(),
            Action::Select => self.toggle_selection(),
            Action::Jump => self.show_files(),
            Action::Blame => {
                self.is_blaming ^= true;
                self.show_tab(Tab::Files);
            }
            Action::NextPane | Action::PreviousPane => {
                let first = usize::from(self.listed().len() < 2 && self.focus != Pane::Sandboxes);
                let panes = &[Pane::Sandboxes, Pane::Timeline, Pane::Detail, Pane::Diff]
                    [first..if self.tab == Tab::Files { 4 } else { 3 }];
                self.focus = neighbour(panes, self.focus, action == Action::PreviousPane);
            }
            Action::NextTab | Action::PreviousTab => {
                self.show_tab(neighbour(&Tab::ALL, self.tab, action == Action::PreviousTab))
            }
            Action::Zoom => self.is_zoomed ^= true,
            Action::Mark if self.focus == Pane::Sandboxes => {
                let selected = self.sandbox().map(|sandbox| sandbox.id);
                self.marked_sandbox = selected.filter(|_| self.marked_sandbox != selected);
            }
            Action::Mark => {
                let selected = self.entry_id();
                self.current.mark = selected.filter(|_| self.current.mark != selected);
            }
            Action::Head => self.select_head(),
            Action::Cross => self.cross(),
            Action::Next | Action::Previous if self.needle.is_some() => {
                self.next_match(action == Action::Previous)
            }
            Action::Next | Action::Previous => self.next_hunk(action == Action::Previous),
            Action::Versions => self.show_versions(),
            Action::Split => self.split = Some(!self.is_split()),
            Action::Wrap => self.wrap ^= true,
            Action::Whitespace => self.ignore_whitespace ^= true,
            Action::Encoding => self.dialog = Some(Dialog::Ask(Question::Encoding, Input::default())),
            Action::MoreContext => {
                self.context = CONTEXTS.into_iter().find(|&step| step > self.context).unwrap_or(self.context)
            }
            Action::LessContext => {
                self.context = CONTEXTS.into_iter().rfind(|&step| step < self.context).unwrap_or(0)
            }
            Action::ZoomIn => self.spans_mut().into_iter().for_each(|spans| spans.zoom_by(2.0, now)),
            Action::ZoomOut => self.spans_mut().into_iter().for_each(|spans| spans.zoom_by(0.5, now)),
            Action::NextError if self.tab == Tab::Trace => {
                let found =
                    self.spans_mut().map(|spans| spans.seek(false, |span| span.status == Status::Error));
                if found == Some(false) {
                    self.say("no span failed");
                }
            }
            Action::NextError => self.next_error_in_output(),
            Action::CriticalPath => self.critical_only ^= true,
            Action::Search => self.dialog = Some(Dialog::Ask(Question::Search, Input::default())),
            Action::Palette => self.show_palette(),
            Action::Help => self.dialog = Some(Dialog::Help(0)),
            Action::Copy => self.copy(),
            Action::NextTheme => {
                self.setup.themes.rotate_left(1);
                self.restyle();
                self.say(format!("theme = \"{}\"", self.setup.themes[0].name()));
            }
            Action::Suspend => self.effects.push(Effect::Suspend),
            Action::Quit => self.exit(Exit::Quit),
            _ => {}
        }
    }

    /// Carries out an action that `--readonly` disables.
    fn change(&mut self, action: Action) {
        let target = self.entry().and_then(|(history, entry)| history.target(entry)).cloned();
        let ask = |question, text: &str| Some(Dialog::Ask(question, text.into()));
        match (action, self.sandbox().cloned(), target) {
            (Action::TrackFolder, ..) => self.dialog = self.setup.directory.as_deref().map(Dialog::track),
            (Action::CreateContainer, ..) => self.dialog = ask(Question::ContainerName, ""),
            (Action::Apply, Some(sandbox), _) => self.preview_apply(sandbox),
            (Action::CreateMachine, ..) => self.dialog = ask(Question::MachineName, ""),
            (Action::RunDemo, ..) => self.exit(Exit::Demo),
            (Action::Restore, ..) => self.restore_selected(),
            (Action::Accept | Action::Reject, ..) => self.decide(action == Action::Accept),
            (Action::Undo, ..) => self.take_back(),
            (Action::TerminalUndo, ..) => self.confirm_request(Request::new(Goal::UndoLast(None))),
            (Action::Comment, ..) => self.ask_for_comment(),
            (Action::Viewed, ..) => self.toggle_viewed(),
            (Action::Edit, ..) => self.open_editor(),
            (Action::Check | Action::Bisect, ..) => self.ask_for_check(action == Action::Bisect),
            (Action::PastShell, ..) => self.open_past_shell(),
            (Action::Terminal, ..) => self.attach(None),
            (Action::LeaveTerminal, ..) => self.leave_terminal(),
            (Action::ScrollBack | Action::ScrollForward, ..) => {
                self.scroll_terminal(action == Action::ScrollBack)
            }
            (Action::Checkpoint | Action::TerminalCheckpoint, Some(sandbox), _) => {
                self.operate(Operation::Checkpoint(sandbox, None))
            }
            (Action::CheckpointLabelled, Some(sandbox), _) => {
                self.dialog = ask(Question::NewLabel(sandbox), "")
            }
            (Action::Rewind, _, Some(target)) => {
                self.confirm_request(Request::new(Goal::Rewind(target.id.number())))
            }
            (Action::RewindAtOnce, Some(sandbox), Some(target)) => {
                self.operate(Operation::RewindUnlessEdited(sandbox, target.id.number()))
            }
            (Action::Fork, Some(sandbox), Some(target)) => {
                let name = format!("{}-{}", sandbox.name(), target.id.number());
                self.dialog = ask(Question::ForkName(sandbox, target.id), &name)
            }

            (Action::Allow, Some(sandbox), _) => match self.remedy().map(str::to_owned) {
                Some(host) => self.operate(Operation::Allow(sandbox, host)),
                None => self.warn("select a refused host in the Log tab first"),
            },
            (Action::Redo, Some(sandbox), _) => {
                self.operate(Operation::Apply(sandbox, Box::new(Request::new(Goal::Redo)), None))
            }
            (Action::Label, Some(sandbox), _) => {
                match self.entry().and_then(|(history, entry)| history.checkpoint(entry.number?)) {
                    Some(checkpoint) => {
                        self.dialog = ask(
                            Question::Relabel(sandbox, checkpoint.id.number()),
                            checkpoint.label.as_deref().unwrap_or(""),
                        )
                    }
                    None => self.warn("this row is not a checkpoint"),
                }
            }
            (Action::StartOrStop, Some(sandbox), _) => {
                match self.selected().map(|listed| listed.info.state) {
                    Some(SandboxState::Running) => self.operate(Operation::Stop(sandbox)),
                    _ => self.operate(Operation::Start(sandbox)),
                }
            }
            _ => {}
        }
    }

    /// Previews an apply of the file that the cursor is on, or from the timeline or the list of sandboxes of everything.
    fn preview_apply(&mut self, sandbox: Sandbox) {
        let selected = self
            .selected_change()
            .filter(|_| matches!(self.focus, Pane::Detail | Pane::Diff) && self.tab == Tab::Files);
        let paths = Vec::from_iter(
            selected.iter().flat_map(|file| file.old_path.iter().chain([&file.path])).cloned(),
        );
        let is_fork = self.selected().is_some_and(|listed| listed.info.origin.is_some());
        let is_in_project =
            |path: &TreePath| sandbox.shared_folders().iter().any(|own| path.starts_with(&own.place));
        self.operate(
            match sandbox.backend.container().is_none() || (is_fork && paths.iter().all(is_in_project)) {
                true => Operation::PreviewMerge(sandbox, paths),
                false => Operation::PreviewHome(sandbox, HomeRequest { paths, overwrite: false }),
            },
        );
    }

    pub(super) fn operate(&mut self, operation: Operation) {
        if let Some(busy) = &self.busy {
            return self.warn(format!("still {}; try again when that is done", busy.activity));
        }

        self.busy =
            Some(Busy { activity: operation.activity().to_owned(), done: 0, total: None, exit: None });
        self.effects.push(Effect::Operate(Box::new(operation)));
    }

    /// Leaves the dashboard. A running operation is cancelled and waited for first, unless the user asks twice.
    pub(super) fn exit(&mut self, exit: Exit) {
        if self.is_looking || self.current.since.is_some() {
            self.end_look();
        }
        match self.busy.as_mut().map(|busy| busy.exit.replace(exit)) {
            Some(None) => self.effects.push(Effect::Cancel),
            _ => self.effects.push(Effect::Exit(exit)),
        }
    }

    /// Ends the innermost thing that is going on.
    fn back(&mut self) {
        if self.busy.is_some() {
            return self.effects.push(Effect::Cancel);
        }
        if self.stream_mut().and_then(|stream| stream.anchor.take()).is_some()
            || self.needle.take().is_some()
            || std::mem::take(&mut self.is_zoomed)
        {
            return;
        }
        match self.focus {
            Pane::Sandboxes | Pane::Timeline if self.marked_sandbox.take().is_some() => {}
            Pane::Diff | Pane::Detail | Pane::Sandboxes => self.focus = Pane::Timeline,
            _ if self.current.since.is_some() => self.end_look(),
            _ if self.current.mark.take().is_some() => {}
            _ => self.change_filter(|filter| *filter = Default::default()),
        }
    }

    pub(super) fn show_tab(&mut self, tab: Tab) {
        (self.tab, self.chosen_tab, self.current.tab_chosen_on) = (tab, tab, self.entry_id());
        self.current.list_cursor = Cursor::default();
        self.list_tab();
    }

    pub(super) fn select_head(&mut self) {
        self.current.cursor.at = self.history().and_then(|history| history.position_of_head()).unwrap_or(0);
    }

    /// Selects the span of the selected timeline row. For a guard checkpoint, selects the span of its rewind.
    pub(super) fn select_span(&mut self) {
        let Some((history, entry)) = self.entry() else { return };
        let is_guard = entry
            .number
            .and_then(|number| history.checkpoint(number))
            .is_some_and(|checkpoint| checkpoint.cause == Cause::Rewind);
        let span = history.span(entry).map(|(_, span)| span.to_owned()).unwrap_or_default();
        if let Some(spans) = self.spans_mut() {
            spans.select(&span);
            let parent = spans.selected().and_then(|span| span.parent_span_id.clone()).filter(|_| is_guard);
            parent.into_iter().for_each(|parent| spans.select(&parent));
        }
    }

    fn cross(&mut self) {
        if (self.focus, self.tab) != (Pane::Detail, Tab::Trace) {
            self.show_tab(Tab::Trace);
            self.focus = Pane::Detail;
            return self.select_span();
        }
        let row = self.history().zip(self.spans().and_then(|spans| spans.checkpoint())).and_then(
            |(history, id)| {
                let checkpoint = history
                    .timeline
                    .checkpoints
                    .iter()
                    .rfind(|checkpoint| checkpoint.id.to_string() == id)?;
                history.position_of(checkpoint.id.number())
            },
        );
        self.current.cursor.at = row.unwrap_or(self.current.cursor.at);
        self.focus = Pane::Timeline;
    }

    fn copy(&mut self) {
        let text = match (self.focus, self.tab) {
            (Pane::Sandboxes, _) => self.selected().map(|listed| listed.info.name.to_string()),
            (Pane::Timeline, _) => self.entry().and_then(|(history, entry)| match history.command(entry) {
                Some(command) => Some(command.line.clone()),
                None if let Some(run) = history.run(entry) => Some(run.id.clone()),
                None => Some(history.checkpoint(entry.number?)?.id.to_string()),
            }),
            (Pane::Diff, _)
                if let Some((viewer, items)) = self.stream().and_then(|stream| stream.selection()) =>
            {
                viewer.lines_of(items).and_then(|(side, lines)| {
                    let side = viewer.side(side)?;
                    Some(Vec::from_iter(lines.map(|line| side.line(line))).join("\n"))
                })
            }
            (_, Tab::Output) => self
                .output()
                .and_then(|output| output.as_ref().ok())
                .map(|output| output.printed.text().to_owned()),
            (_, Tab::Files) => self.tree().and_then(|tree| {
                Some(quote(tree.diff.files[tree.nodes[tree.outline.selected()?].file?].path.as_bytes()))
            }),
            (_, Tab::Trace) => self
                .spans()
                .and_then(|spans| spans.selected())
                .map(|span| format!("00-{}-{}-01", span.trace_id, span.span_id)),
            _ => self
                .current
                .list
                .get(self.current.list_cursor.at)
                .map(|row| row.to_string().split_whitespace().collect::<Vec<_>>().join(" ")),
        };
        match text {
            Some(text) => {
                let lines = text.lines().count();
                self.say(if lines > 1 { format!("copied {lines} lines") } else { format!("copied {text}") });
                self.effects.push(Effect::Copy(text));
            }
            None => self.warn("nothing to copy here"),
        }
    }
}

fn neighbour<T: Copy + PartialEq>(all: &[T], current: T, backwards: bool) -> T {
    let at = all.iter().position(|other| *other == current).unwrap_or(0);
    all[(at + if backwards { all.len() - 1 } else { 1 }) % all.len()]
}
