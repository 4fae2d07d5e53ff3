//! The Output tab, and when it is shown in place of the Files tab.

use belay_base::error::Result;
use belay_base::ids::StepId;
use belay_catalog::steps::Step;
use belay_review::test_command::Health;
use belay_view::printed::Printed;

use super::{App, Kind, Pane, RowId, Tab};
use crate::keys::Action;

/// How many rows stay in view above the target of a jump.
const LEAD: usize = 3;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct OutputKey {
    row: RowId,
    pub(crate) step: Option<StepId>,
    /// What follows the step's output: a run's prompt and last message, or what a check printed.
    pub(crate) appendix: String,
    pub(crate) columns: u16,
}

pub(crate) struct OutputView {
    pub(crate) printed: Box<Printed>,
    pub(crate) is_live: bool,
    /// The first row in view.
    pub(crate) top: usize,
    /// The row that was last jumped to.
    pub(crate) landed: Option<usize>,
    /// Whether the view stays at the end as the output grows.
    follows: bool,
}

impl OutputView {
    pub(super) fn scroll(&mut self, by: isize, height: u16) {
        let lowest = self.printed.len().saturating_sub(height.into());
        self.top = if self.follows { lowest } else { self.top }.saturating_add_signed(by).min(lowest);
        if by != 0 {
            (self.follows, self.landed) = (self.top == lowest, None);
        }
    }

    /// Jumps to the next of `rows`, which are in order. The first jump goes to the first of them.
    pub(super) fn jump(&mut self, rows: &[usize], backwards: bool) -> bool {
        let next = match backwards {
            true => rows.iter().rfind(|&&row| self.landed.is_none_or(|at| row < at)).or(rows.last()),
            false => rows.iter().find(|&&row| self.landed.is_none_or(|at| row > at)).or(rows.first()),
        };
        next.map(|&row| (self.top, self.landed, self.follows) = (row.saturating_sub(LEAD), Some(row), false))
            .is_some()
    }
}

impl App {
    /// The step whose output the selected row shows. For the live row, that is the newest step that is still running.
    pub(crate) fn output_step(&self) -> Option<&Step> {
        let (history, entry) = self.entry()?;
        history.command(entry).or_else(|| {
            history.timeline.steps.iter().rfind(|step| step.is_at_work()).filter(|_| entry.kind == Kind::Now)
        })
    }

    pub(super) fn output_key(&self) -> Option<OutputKey> {
        let (history, entry) = self.entry().filter(|_| self.tab == Tab::Output)?;
        let section =
            |title: &str, text: &str| format!("\x1b[1m{title}\x1b[m\n{}\n", text.replace('\x1b', "␛"));
        let mut parts = Vec::from_iter(history.run(entry).map(|run| section("The prompt", &run.prompt)));
        parts.extend(
            history.run(entry).and_then(|run| Some(section("The last message", run.last_message.as_ref()?))),
        );
        parts.extend(
            history.moment(entry).checkpoint().and_then(|number| self.current.probes.get(&number)).map(
                |probe| {
                    let verdict = match probe.result {
                        Health::Good => "passes",
                        Health::Bad => "fails",
                        Health::Skipped => "cannot tell",
                    };
                    section(
                        &format!("The check {verdict} here, with exit code {}", probe.exit_code),
                        &probe.output,
                    )
                },
            ),
        );
        Some(OutputKey {
            row: history.id(entry)?,
            step: self.output_step().map(|step| step.id),
            appendix: parts.join("\n"),
            columns: self.areas().tab.width.saturating_sub(2),
        })
    }

    /// The selected row's output, once it has arrived.
    pub(crate) fn output(&self) -> Option<&Result<OutputView>> {
        self.current
            .output
            .as_ref()
            .filter(|(key, _)| Some(key.row) == self.entry_id())
            .map(|(_, output)| output)
    }

    pub(super) fn output_mut(&mut self) -> Option<&mut OutputView> {
        self.current.output.as_mut()?.1.as_mut().ok()
    }

    pub(super) fn replace_output(&mut self, key: OutputKey, printed: Result<(Box<Printed>, bool)>) {
        let older = self
            .current
            .output
            .take()
            .filter(|(own, _)| own.row == key.row)
            .and_then(|(_, older)| older.ok());
        // A step's verdict is at the end of its output, and a prompt is read from its start.
        let view = printed.map(|(printed, is_live)| match older {
            Some(older) => OutputView { printed, is_live, ..older },
            None => OutputView { printed, is_live, top: 0, landed: None, follows: key.step.is_some() },
        });
        self.current.output = Some((key, view));
        std::mem::take(&mut self.current.early_moves).into_iter().for_each(|action| self.act(action));
    }

    /// Puts off a move in an output that has not arrived yet. Returns whether it did.
    pub(super) fn defer_until_output(&mut self, action: Action) -> bool {
        if action == Action::NextError && self.tab != Tab::Trace {
            self.show_tab(Tab::Output);
        }
        let is_move = self.distance(action, 0).is_some() || matches!(action, Action::Next | Action::Previous);
        let is_early = self.tab == Tab::Output
            && self.entry().is_some()
            && self.output().is_none()
            && (action == Action::NextError || (is_move && self.focus == Pane::Detail));
        match is_early {
            true => self.current.early_moves.push(action),
            false => self.current.early_moves.clear(),
        }
        is_early
    }

    pub(super) fn next_error_in_output(&mut self) {
        let is_found =
            self.output_mut().is_some_and(|output| output.jump(&output.printed.errors.clone(), false));
        if !is_found {
            self.say("no line of this output looks like an error");
        }
    }

    /// Shows a step's output in place of its files, if it has failed, is running or changed no file.
    pub(super) fn settle_tab(&mut self) {
        let Some((history, entry)) =
            self.entry().filter(|_| matches!(self.focus, Pane::Timeline | Pane::Sandboxes))
        else {
            return;
        };
        let is_free = self.chosen_tab == Tab::Files
            && self.current.mark.is_none()
            && self.current.tab_chosen_on != history.id(entry);
        let tally = history.pair(entry).and_then(|pair| *self.current.tallies.get(&pair)?);
        let prefers_output = history.command(entry).is_some_and(|step| {
            history.has_failed(step) || step.is_at_work() || tally.is_some_and(|tally| tally.files() == 0)
        });
        self.tab = if is_free && prefers_output { Tab::Output } else { self.chosen_tab };
    }
}
