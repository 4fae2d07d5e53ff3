//! What can be run on a copy of the selected row: a check, a bisection and a shell. Also what is running now.

use belay_review::test_command::{Bisection, Health, Probe};
use belay_themes::Role;
use belay_view::words::{count, one_line};
use belay_view::{Row, changes};

use super::{App, Dialog, Effect, Outing, Pane, Question, RowId, Trial};

impl App {
    /// Asks for the check, which is the last one unless the user changes it.
    pub(super) fn ask_for_check(&mut self, bisects: bool) {
        let Some((sandbox, (history, entry))) = self.sandbox().zip(self.entry()) else { return };
        let trial = match self.pair().filter(|_| self.pair() != history.pair(entry)) {
            _ if !bisects => Trial::At(history.moment(entry)),
            Some(marked) => Trial::Bisect { good: Some(marked.from), bad: marked.to },
            None => Trial::Bisect { good: None, bad: history.moment(entry) },
        };
        let line = self.current.notes.check_line.clone().unwrap_or_default();
        self.dialog = Some(Dialog::Ask(Question::Check(sandbox.clone(), trial), line.into()));
    }

    /// Remembers the check, and forgets the results of another one.
    pub(super) fn begin_check(&mut self, line: &str) {
        if self.current.notes.check_line.replace(line.to_owned()).as_deref() != Some(line) {
            self.current.probes.clear();
        }
    }

    pub(super) fn describe_probe(probe: &Probe) -> String {
        let last_line = probe.output.lines().last().map(|line| format!(": {line}")).unwrap_or_default();
        match probe.result {
            Health::Good => format!("the check passes at {}", probe.checkpoint),
            Health::Bad => format!(
                "the check fails at {}, with exit code {}{last_line}",
                probe.checkpoint, probe.exit_code
            ),
            Health::Skipped => format!("the check cannot tell at {}{last_line}", probe.checkpoint),
        }
    }

    /// Selects the row that broke the check, and returns a sentence that names it.
    pub(super) fn show_culprit(&mut self, found: &Bisection) -> String {
        let step =
            found.commands.iter().rfind(|step| step.after != Some(step.before)).or(found.commands.last());
        self.go_to_row(step.map_or(RowId::Checkpoint(found.first_bad.number()), |step| RowId::Step(step.id)));
        self.focus = Pane::Timeline;
        let culprit = step.map_or_else(
            || format!("an outside edit, saved in {},", found.first_bad),
            |step| format!("step {}, `{}`,", step.step, Row::plain(one_line(&step.line)).clip(60)),
        );
        let doubt = (!found.skipped.is_empty()).then(|| {
            format!(", unless one of the {} before it did", count(found.skipped.len(), "skipped checkpoint"))
        });
        format!("{culprit} broke the check{}", doubt.unwrap_or_default())
    }

    pub(super) fn open_past_shell(&mut self) {
        if let Some((sandbox, (history, entry))) = self.sandbox().zip(self.entry()) {
            self.effects.push(Effect::Outing(sandbox.clone(), Outing::Shell(history.moment(entry))));
        }
    }

    pub(super) fn running_rows(&self) -> Vec<Row> {
        let all = self.current.processes.iter().flatten().flatten();
        let cells = Vec::from_iter(all.map(|process| changes::running(process, &self.palette)));
        let header = (!cells.is_empty())
            .then(|| ["PID", "PORTS", "STEP", "COMMAND"].map(|text| Row::of(text, self.palette[Role::Dim])));
        let rows = Vec::from_iter(header.into_iter().chain(cells));
        let widths =
            [0, 1, 2].map(|column| rows.iter().map(|row| row[column].width()).max().unwrap_or(0).min(30) + 2);
        rows.into_iter()
            .map(|[pid, ports, step, command]| {
                pid.fit(widths[0]).then(ports.fit(widths[1])).then(step.fit(widths[2])).then(command)
            })
            .collect()
    }
}
