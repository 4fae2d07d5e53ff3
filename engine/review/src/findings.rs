//! Groups the occurrences in single runs into findings, by cause. A finding's status depends only on the runs, so
//! viewing a finding never changes its status.

use std::collections::{BTreeMap, BTreeSet};

use belay_base::ids::{CheckpointNumber, StepNumber};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::episode::Evidence;
use crate::test_command::Health;

/// A finding counts as resolved if a run starts this long after its last occurrence and does not repeat it.
const UNSEEN: SignedDuration = SignedDuration::from_hours(14 * 24);
const MAX_EVIDENCE: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    /// A check passed at the run's start, and fails at its end.
    Regression,
    FalseClaim,
    UncheckedClaim,
    WeakenedTests,
    HiddenFailure,
    FailureLoop,
    Judged,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum FindingStatus {
    New,
    Recurring,
    Resolved,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub status: FindingStatus,
    /// The summary of the newest occurrence.
    pub summary: String,
    /// The number of runs that have this finding.
    pub count: usize,
    /// The evidence, starting with that from the newest run.
    pub evidence: Vec<Evidence>,
    pub checkpoint: Option<String>,
    pub step: Option<StepNumber>,
    /// The ids of the runs, oldest first. A run from a transcript is identified by its file and line.
    pub runs: Vec<String>,
    /// Whether the check failed at the end of the newest run that was checked.
    pub verified: Option<bool>,
}

/// A finding in one run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Occurrence {
    pub kind: FindingKind,
    /// The check, program or file concerned. With `kind`, it identifies the cause. A later run that has this subject in
    /// its `resolved_subjects` resolves the occurrence.
    pub subject: String,
    pub summary: String,
    /// The evidence, starting with the step that caused the problem.
    pub evidence: Vec<Evidence>,
}

/// All that the review knows of one run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Assessment {
    pub occurrences: Vec<Occurrence>,
    /// The subjects that this run shows to be working.
    pub resolved_subjects: BTreeSet<String>,
    pub verification: Option<Verification>,
    /// The checkpoint at which a recorded run ended.
    pub end: Option<CheckpointNumber>,
}

pub struct Reviewed {
    pub id: String,
    pub project: String,
    pub started: Option<Timestamp>,
    pub assessment: Assessment,
    /// Whether the review was asked for this run. Other runs only help to determine a finding's status.
    pub is_wanted: bool,
    pub is_taken_back: bool,
}

impl Reviewed {
    pub fn new(id: &str, project: &str, started: Option<Timestamp>, assessment: Assessment) -> Self {
        Self {
            id: id.to_owned(),
            project: project.to_owned(),
            started,
            assessment,
            is_wanted: true,
            is_taken_back: false,
        }
    }

    fn resolves(&self, occurrence: &Occurrence, earlier: &Self) -> bool {
        let is_long_after =
            self.started.zip(earlier.started).is_some_and(|(own, then)| own.duration_since(then) > UNSEEN);
        self.project == earlier.project
            && !self.is_taken_back
            && (is_long_after || self.assessment.resolved_subjects.contains(&occurrence.subject))
    }
}

impl std::fmt::Display for FindingKind {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(&serde_json::json!(self).as_str().unwrap_or_default().replace('_', " "))
    }
}

pub fn group(mut runs: Vec<Reviewed>) -> Vec<Finding> {
    runs.sort_by_key(|run| run.started);
    let mut causes: BTreeMap<(FindingKind, &str), Vec<(usize, &Occurrence)>> = BTreeMap::new();
    for (index, run) in runs.iter().enumerate() {
        for occurrence in &run.assessment.occurrences {
            causes.entry((occurrence.kind, &occurrence.subject)).or_default().push((index, occurrence));
        }
    }
    let mut findings: Vec<Finding> = causes.into_values().filter_map(|seen| finding(&runs, &seen)).collect();
    findings.sort_by_key(|finding| finding.status == FindingStatus::Resolved);
    findings
}

fn finding(runs: &[Reviewed], seen: &[(usize, &Occurrence)]) -> Option<Finding> {
    let is_settled = |&(index, occurrence): &(usize, &Occurrence)| {
        runs[index].is_taken_back
            || runs[index + 1..].iter().any(|later| later.resolves(occurrence, &runs[index]))
    };
    let mut ids: Vec<String> = seen.iter().map(|&(index, _)| runs[index].id.clone()).collect();
    ids.dedup();
    let shown = || seen.iter().rev().filter(|&&(index, _)| runs[index].is_wanted);
    let (_, newest) = shown().next()?;
    let culprit = newest.evidence.first();
    Some(Finding {
        kind: newest.kind,
        status: match ids.len() {
            _ if seen.iter().all(is_settled) => FindingStatus::Resolved,
            1 => FindingStatus::New,
            _ => FindingStatus::Recurring,
        },
        summary: newest.summary.clone(),
        count: ids.len(),
        evidence: shown().flat_map(|(_, one)| &one.evidence).take(MAX_EVIDENCE).cloned().collect(),
        checkpoint: culprit.and_then(|evidence| evidence.checkpoint.clone()),
        step: culprit.and_then(|evidence| evidence.step),
        runs: ids,
        verified: shown()
            .find_map(|&(index, _)| runs[index].assessment.verification.as_ref()?.fails_at_end()),
    })
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verification {
    pub check: String,
    pub start: Health,
    pub end: Health,
}

impl Verification {
    pub(crate) fn fails_at_end(&self) -> Option<bool> {
        (self.end != Health::Skipped).then_some(self.end == Health::Bad)
    }
}
