//! Formats findings, their evidence, and the status of a run.

use belay_catalog::runs::{Decision, Run};
use belay_review::episode::Evidence;
use belay_review::findings::{Finding, FindingStatus};
use belay_themes::{Palette, Role};

use super::Row;
use super::words::{count, one_line};

pub fn standing(run: &Run) -> &'static str {
    match (run.decision, run.ended_at) {
        (Some(Decision::Accepted), _) => "accepted",
        (Some(Decision::Rejected), _) => "rejected",
        (None, Some(_)) => "undecided",
        (None, None) => "unfinished",
    }
}

/// Describes a finding's status, such as "new" or "recurring in 3 runs, verified".
pub fn status(finding: &Finding) -> String {
    let runs = if finding.count > 1 { format!(" in {}", count(finding.count, "run")) } else { String::new() };
    let verified =
        finding.verified.map_or("", |is_verified| if is_verified { ", verified" } else { ", not verified" });
    format!("{}{runs}{verified}", finding.status)
}

pub fn heading(finding: &Finding, palette: &Palette) -> Row {
    let (mark, role) =
        if finding.status == FindingStatus::Resolved { ("✓", Role::Dim) } else { ("!", Role::Error) };
    Row::of(format!("{mark} {}", finding.kind), palette[role])
        .and(format!(" ({})  ", status(finding)), palette[Role::Dim])
        .text(&finding.summary)
}

/// Says where the evidence is, without its run or transcript, such as "step 3, web-ckpt-4, tests/a.py:12".
pub fn place(evidence: &Evidence) -> String {
    let at = |name: &Option<String>, line: Option<u64>| {
        Some(format!("{}{}", name.as_ref()?, line.map(|line| format!(":{line}")).unwrap_or_default()))
    };
    let step = evidence.step.map_or_else(|| "end".to_owned(), |step| format!("step {step}"));
    let parts =
        [Some(step), evidence.checkpoint.clone(), at(&evidence.path, evidence.file_line.map(u64::from))];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// Returns the evidence's place in its transcript, such as "session.jsonl:14".
pub fn transcript_line(evidence: &Evidence) -> Option<String> {
    Some(format!("{}:{}", evidence.transcript.as_ref()?, evidence.line?))
}

pub fn evidence(evidence: &Evidence, palette: &Palette) -> Row {
    let source = evidence.run.clone().or_else(|| transcript_line(evidence)).unwrap_or_default();
    let also = transcript_line(evidence).filter(|_| evidence.run.is_some()).map(|line| format!("  {line}"));
    Row::of(format!("    {source} {}  ", place(evidence)), palette[Role::Dim])
        .text(one_line(&evidence.text))
        .and(also.unwrap_or_default(), palette[Role::Dim])
}
