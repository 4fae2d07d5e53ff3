//! A report of everything that is known about one run, with credentials masked.

use belay_base::error::Result;
use belay_base::ids::StepNumber;
use belay_base::masking::{is_for_credentials, mask, mask_lines};
use belay_base::names::CheckpointId;
use belay_base::path::TreePath;
use belay_base::words::shortened;
use belay_catalog::log::Verdict;
use belay_catalog::moves::Rewind;
use belay_catalog::runs::{Run, RunStep};
use belay_history::sandbox::Sandbox;
use belay_tree::changes::{Change, FileChange};
use belay_tree::diff::{Diff, DiffOptions, ProcessChange, TextDiff};
use belay_tree::files::FileKind;
use belay_tree::packages::PackageChange;
use belay_undo::steps::{DiffOf, with_step_diffs};
use jiff::Timestamp;
use serde::Serialize;

use crate::course::{ReviewedStep, course_of};
use crate::findings;
use crate::findings::{Finding, Verification};
use crate::review::{ReviewOptions, review_runs};

/// The most files that are listed for one step.
const MAX_FILES: usize = 100;
/// The most diff lines that are shown for one file.
const MAX_LINES: usize = 400;
const MAX_LINE: usize = 1000;
/// The most bytes for all diffs together. Beyond this, files are listed without a diff.
const MAX_BYTES: usize = 8 << 20;
const CONTEXT: usize = 3;

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub run: Run,
    pub steps: Vec<StepReport>,
    /// The rewinds between the start of this run and the start of the next.
    pub rewinds: Vec<RewindReport>,
    pub findings: Vec<Finding>,
    pub verification: Option<Verification>,
    pub log: Verdict,
}

#[derive(Clone, Debug, Serialize)]
pub struct StepReport {
    #[serde(flatten)]
    pub step: RunStep,
    /// Whether the step was later undone or rewound.
    pub rewound: bool,
    pub files: Vec<FileReport>,
    /// How many changed files are not listed: those that are noise, and all after the first hundred.
    pub more_files: usize,
    /// The saved paths outside the folder that the step changed.
    pub outside: Vec<String>,
    pub packages: Vec<PackageChange>,
    pub processes: Vec<ProcessChange>,
}

#[derive(Clone, Debug, Serialize)]
pub struct FileReport {
    pub path: String,
    pub change: Change,
    pub added: usize,
    pub removed: usize,
    /// Notes about what the diff's lines do not show.
    pub notes: Vec<String>,
    /// The hunks, in unified diff format.
    pub diff: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct RewindReport {
    pub time: Timestamp,
    /// The number of the run's last step before the rewind, or 0 if there is none.
    pub after_step: StepNumber,
    pub saved: CheckpointId,
    pub to: CheckpointId,
    pub note: Option<String>,
}

pub fn report_of(sandbox: &Sandbox, run: &Run) -> Result<Report> {
    let timeline = sandbox.timeline()?;
    let next = timeline
        .runs
        .iter()
        .find(|next| run.ended_at.is_some_and(|ended| next.number > run.number && next.started_at >= ended));
    let course = course_of(sandbox, &timeline, run, next.map(|next| next.started_at))?;
    let rewind = |own: &Rewind| RewindReport {
        time: own.time,
        after_step: course
            .legs
            .iter()
            .rfind(|leg| leg.step.command.started_at < own.time)
            .map_or(StepNumber(0), ReviewedStep::number),
        saved: sandbox.name.checkpoint(own.saved),
        to: sandbox.name.checkpoint(own.target),
        note: own.note.clone(),
    };
    let reviewed =
        review_runs(sandbox, &ReviewOptions { run: Some(run.id.clone()), ..ReviewOptions::default() }, None)?;
    let mut budget = MAX_BYTES;
    Ok(Report {
        run: run.clone(),
        steps: with_step_diffs(sandbox, &timeline, |diff_of| {
            course.legs.iter().map(|leg| report_step(sandbox, leg, diff_of, &mut budget)).collect()
        })?,
        rewinds: course.moves.iter().map(rewind).collect(),
        verification: reviewed
            .iter()
            .find(|one| one.is_wanted)
            .and_then(|one| one.assessment.verification.clone()),
        findings: findings::group(reviewed),
        log: sandbox.verify_log(None)?,
    })
}

fn report_step(
    sandbox: &Sandbox,
    leg: &ReviewedStep,
    diff_of: &DiffOf,
    budget: &mut usize,
) -> Result<StepReport> {
    sandbox.engine.reporter.step("comparing steps", leg.number().0, None)?;
    let mut diff = diff_of(&leg.step.command)?;
    let all = diff.files.iter().filter(|file| file.kind != FileKind::Dir);
    let listed = all.clone().filter(|file| file.noise.is_none()).take(MAX_FILES);
    let files = listed.map(|file| report_file(&diff, file, budget)).collect::<Result<Vec<_>>>()?;
    let more_files = all.count() - files.len();
    diff.processes.iter_mut().for_each(|process| process.command = mask(&process.command));
    let Diff { outside, packages, processes, .. } = diff;
    Ok(StepReport {
        step: leg.step.clone(),
        rewound: leg.is_rewound,
        files,
        more_files,
        outside,
        packages,
        processes,
    })
}

fn report_file(diff: &Diff, file: &FileChange, budget: &mut usize) -> Result<FileReport> {
    let mut report = FileReport {
        path: mask(&file.path.to_string()),
        change: file.change,
        added: 0,
        removed: 0,
        notes: Vec::new(),
        diff: String::new(),
    };
    if *budget == 0 {
        report.notes.push("not shown, since the report is long".to_owned());
        return Ok(report);
    }
    let content = diff.content(file, DiffOptions::default())?;
    report.notes.extend(
        content.details.iter().map(|detail| mask(&format!("{}: {}", detail.subject, detail.description))),
    );
    report.notes.extend(
        content.invalid_in.map(|encoding| format!("not {encoding}: invalid bytes are shown as escapes")),
    );
    if let Some(text) = content.text {
        let lines = hunks(&text, [file.source(), &file.path]);
        report
            .notes
            .extend((lines.len() > MAX_LINES).then(|| format!("only the first {MAX_LINES} lines are shown")));
        (report.added, report.removed, report.diff) =
            (text.added, text.removed, lines[..lines.len().min(MAX_LINES)].join("\n"));
    }
    *budget = budget.saturating_sub(report.diff.len());
    Ok(report)
}

/// Formats `text` as unified diff hunks, with credentials masked. Stops soon after [`MAX_LINES`].
fn hunks(text: &TextDiff, paths: [&TreePath; 2]) -> Vec<String> {
    // A credentials file is still masked as such after it is renamed.
    let path = paths[usize::from(!is_for_credentials(paths[0]))];
    let [old, new] = [&text.old, &text.new]
        .map(|side| mask_lines(path, (0..side.line_count()).map(|number| side.line(number))));
    let line = |sign: char, masked: String| format!("{sign}{}", shortened(&masked, MAX_LINE));
    let is_near = |index: usize| {
        text.rows[index.saturating_sub(CONTEXT)..text.rows.len().min(index + CONTEXT + 1)]
            .iter()
            .any(|row| row.changed)
    };
    let shown: Vec<usize> =
        (0..text.rows.len()).filter(|&index| is_near(index)).take(MAX_LINES + 1).collect();
    let mut lines = Vec::new();
    for hunk in shown.chunk_by(|a, b| a + 1 == *b) {
        let rows = &text.rows[hunk[0]..=hunk[hunk.len() - 1]];
        let range =
            |numbers: Vec<u32>| format!("{},{}", numbers.first().map_or(0, |first| first + 1), numbers.len());
        let [before, after] = [
            rows.iter().filter_map(|row| row.old).collect(),
            rows.iter().filter_map(|row| row.new).collect(),
        ]
        .map(range);
        lines.push(format!("@@ -{before} +{after} @@"));
        for run in rows.chunk_by(|a, b| a.changed == b.changed) {
            let removed = run.iter().filter_map(|row| row.old.filter(|_| row.changed));
            lines.extend(removed.map(|number| line('-', old(number as usize))));
            let sign = if run[0].changed { '+' } else { ' ' };
            lines.extend(run.iter().filter_map(|row| row.new).map(|number| line(sign, new(number as usize))));
        }
    }
    lines
}
