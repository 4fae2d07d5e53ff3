//! The Review tab: lists each run with its findings, and jumps to their evidence.

use belay_base::error::Result;
use belay_base::ids::RunNumber;
use belay_catalog::runs::Run;
use belay_review::episode::Evidence;
use belay_review::findings::{Finding, FindingStatus};
use belay_themes::{Palette, Role};
use belay_undo::request::{Goal, Request};
use belay_view::words::{count, one_line};
use belay_view::{Row, findings};
use jiff::tz::TimeZone;

use super::{App, Landing, Operation, Pane, RowId, Tab};

pub(crate) struct Review {
    findings: Vec<Finding>,
    /// The sandbox's runs, newest first.
    runs: Vec<Run>,
    lines: Vec<Line>,
}

/// One row of the tab, as indices into the runs, the findings, and that finding's evidence.
#[derive(Clone, Copy)]
struct Line {
    run: usize,
    finding: Option<usize>,
    evidence: Option<usize>,
}

impl Review {
    pub(crate) fn new(mut runs: Vec<Run>, findings: Vec<Finding>) -> Self {
        runs.reverse();
        let mut lines = Vec::new();
        for (run, Run { id, .. }) in runs.iter().enumerate() {
            lines.push(Line { run, finding: None, evidence: None });
            for (index, finding) in
                findings.iter().enumerate().filter(|(_, finding)| finding.runs.contains(id))
            {
                let own =
                    (0..finding.evidence.len()).filter(|&one| finding.evidence[one].run.as_ref() == Some(id));
                lines.extend([None].into_iter().chain(own.map(Some)).map(|evidence| Line {
                    run,
                    finding: Some(index),
                    evidence,
                }));
            }
        }
        Self { findings, runs, lines }
    }

    pub(crate) fn open_findings(&self) -> usize {
        self.findings.iter().filter(|finding| finding.status != FindingStatus::Resolved).count()
    }

    pub(crate) fn summary(&self) -> String {
        format!("{} in {}", count(self.open_findings(), "open finding"), count(self.runs.len(), "run"))
    }

    pub(super) fn rows(&self, zone: &TimeZone, palette: &Palette) -> Vec<Row> {
        let row = |line: &Line| match (
            &self.runs[line.run],
            line.finding.map(|index| &self.findings[index]),
            line.evidence,
        ) {
            (run, None, _) => Row::of(&run.id, palette[Role::Accent])
                .and(
                    format!(
                        "  {} · {} · {}  ",
                        run.actor,
                        zone.to_datetime(run.started_at).strftime("%m-%d %H:%M"),
                        findings::standing(run)
                    ),
                    palette[Role::Dim],
                )
                .text(one_line(&run.prompt)),
            (_, Some(finding), None) => Row::plain("  ").then(findings::heading(finding, palette)),
            (_, Some(finding), Some(index)) => {
                let evidence = &finding.evidence[index];
                Row::of(format!("      {}  ", findings::place(evidence)), palette[Role::Dim])
                    .text(one_line(&evidence.text))
            }
        };
        self.lines.iter().map(row).collect()
    }

    /// Returns a row's run and evidence. A finding's row gives its first piece of evidence in that run.
    fn at(&self, row: usize) -> Option<(&Run, Option<&Evidence>)> {
        let line = self.lines.get(row)?;
        let index = line.evidence.or_else(|| self.lines.get(row + 1)?.evidence);
        Some((
            &self.runs[line.run],
            line.finding.zip(index).map(|(finding, index)| &self.findings[finding].evidence[index]),
        ))
    }

    fn first_row(&self, number: RunNumber) -> Option<usize> {
        self.lines.iter().position(|line| self.runs[line.run].number == number)
    }
}

impl App {
    pub(crate) fn review(&self) -> Option<&Review> {
        self.current.review.as_ref()?.as_deref().ok()
    }

    /// Stores a reloaded review, and keeps the selection at the same place under the same run.
    pub(super) fn replace_review(&mut self, review: Result<Box<Review>>) {
        let at = self.current.list_cursor.at;
        let selected = self.review().and_then(|old| {
            let number = old.at(at)?.0.number;
            Some((number, at - old.first_row(number)?))
        });
        self.current.review = Some(review);
        if self.tab == Tab::Review {
            let row = selected.and_then(|(number, below)| Some(self.review()?.first_row(number)? + below));
            self.current.list_cursor.at = row.unwrap_or(0);
            self.list_tab();
        }
    }

    /// Jumps to the selected evidence: selects its step in the timeline, and its file in the Files tab.
    pub(super) fn show_evidence(&mut self) {
        let Some((run, evidence)) = self.review().and_then(|review| review.at(self.current.list_cursor.at))
        else {
            return;
        };
        let (number, evidence) = (run.number, evidence.cloned().unwrap_or_default());
        let Some(history) = self.history() else { return };
        let mut steps = history.timeline.steps.iter().filter(|command| command.run == Some(number));
        let id = evidence
            .step
            .and_then(|step| steps.find(|own| own.step == step))
            .map_or(RowId::Run(number, None), |command| RowId::Step(command.id));
        if !self.go_to_row(id) {
            return;
        }
        let landing = evidence.file_line.map_or(Landing::FirstHunk, |line| {
            Landing::Line(belay_view::document::NEW, line.saturating_sub(1))
        });
        self.current.wanted_file = evidence.path.map(|path| (path, landing));
        self.focus = if self.current.wanted_file.is_some() { Pane::Diff } else { Pane::Timeline };
        self.show_tab(Tab::Files);
        self.current.tab_chosen_on.take_if(|_| self.current.wanted_file.is_none());
        self.select_wanted_file();
    }

    /// Accepts or starts to reject the run that is selected in the Review tab, or else in the timeline.
    pub(super) fn decide(&mut self, accepts: bool) {
        let run = match (self.focus, self.tab) {
            (Pane::Detail, Tab::Review) => {
                self.review().and_then(|review| Some(review.at(self.current.list_cursor.at)?.0))
            }
            _ => self.entry().and_then(|(history, entry)| history.run_of(entry)),
        };
        match self.sandbox().cloned().zip(run.cloned().map(Box::new)) {
            Some((sandbox, run)) if accepts => self.operate(Operation::Accept(sandbox, run)),
            Some((_, run)) => self.confirm_request(Request::new(Goal::Reject(run.number))),
            None => self.warn("this row belongs to no agent's run"),
        }
    }
}
