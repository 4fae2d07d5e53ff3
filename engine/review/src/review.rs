//! Reviews recorded runs and transcripts, and groups what is found.

use std::collections::HashSet;
use std::path::PathBuf;

use belay_base::error::Result;
use belay_base::ids::{CheckpointNumber, RunNumber};
use belay_catalog::moves::Rewind;
use belay_catalog::runs::{Decision, Run};
use belay_catalog::steps::Step;
use belay_catalog::timeline::Timeline;
use belay_history::sandbox::{Engine, Sandbox};
use jiff::Timestamp;
use serde::Serialize;

use crate::findings::{Assessment, Finding, FindingKind, Reviewed};
use crate::recorded::{episode_of, keep_assessment, kept_assessment};
use crate::test_command::{Check, Probe, Prober};
use crate::{findings, judge, signs, transcript, verify};

#[derive(Clone, Default)]
pub struct ReviewOptions {
    /// The sandboxes to review, each with an optional check to run at the start and the end of every run.
    pub sandboxes: Vec<(Sandbox, Option<Check>)>,
    /// Transcript files, and directories of transcripts.
    pub transcripts: Vec<PathBuf>,
    /// A shell command that judges each run. It gets the run as JSON on standard input.
    pub judge: Option<String>,
    /// If set, only the recorded run with this id is reviewed.
    pub run: Option<String>,
    pub since: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Review {
    /// The findings, with the unresolved ones first.
    pub findings: Vec<Finding>,
    /// How many runs were reviewed.
    pub runs: usize,
    pub checks: Vec<Probe>,
}

impl ReviewOptions {
    fn wants(&self, id: Option<&str>, started: Option<Timestamp>) -> bool {
        (self.run.is_none() || self.run.as_deref() == id)
            && self.since.zip(started).is_none_or(|(since, started)| started >= since)
    }
}

/// Reviews recorded runs and transcripts. What a check or a judge finds in a recorded run is stored with the run.
pub fn review(engine: &Engine, options: &ReviewOptions, on_probe: &dyn Fn(&Probe)) -> Result<Review> {
    let (mut review, mut all) = (Review::default(), Vec::new());
    for (sandbox, check) in &options.sandboxes {
        let mut prober = check.as_ref().map(|check| Prober::new(sandbox, check, on_probe));
        all.extend(review_runs(sandbox, options, prober.as_mut())?);
        review.checks.extend(prober.into_iter().flat_map(|prober| prober.probes));
    }
    transcript::read_all(&options.transcripts, &*engine.reporter, &mut |episode| {
        let is_wanted = options.wants(None, episode.started);
        let mut assessment = signs::assess(&episode);
        if let Some(judge) = options.judge.as_deref().filter(|_| is_wanted) {
            assessment.occurrences.extend(judge::ask(engine, judge, &episode)?);
        }
        all.push(Reviewed {
            is_wanted,
            ..Reviewed::new(&episode.id, &episode.project, episode.started, assessment)
        });
        Ok(())
    })?;
    review.runs = all.iter().filter(|one| one.is_wanted).count();
    Ok(Review { findings: findings::group(all), ..review })
}

/// The findings in all of the sandbox's runs, including those that earlier checks and judges stored.
pub fn findings_of(sandbox: &Sandbox) -> Result<Vec<Finding>> {
    review_runs(sandbox, &ReviewOptions::default(), None).map(findings::group)
}

/// Assesses a run that has just ended, and stores the assessment.
pub fn review_ended(sandbox: &Sandbox, number: RunNumber) -> Result<()> {
    let timeline = sandbox.timeline()?;
    let Some(run) = timeline.runs.iter().find(|run| run.number == number) else { return Ok(()) };
    let assessment = signs::assess(&episode_of(sandbox, &timeline, run)?.0);
    keep_assessment(sandbox, run, &assessment, false)
}

pub(crate) fn review_runs(
    sandbox: &Sandbox,
    options: &ReviewOptions,
    mut prober: Option<&mut Prober>,
) -> Result<Vec<Reviewed>> {
    let (timeline, mut all) = (sandbox.timeline()?, Vec::new());
    let live = timeline.ancestry(sandbox.head_number()?).collect::<std::collections::HashSet<_>>();
    for (index, run) in timeline.runs.iter().enumerate() {
        sandbox.engine.reporter.step("reviewing runs", index as u64, Some(timeline.runs.len() as u64))?;
        let is_wanted = options.wants(Some(&run.id), Some(run.started_at));
        let is_taken_back = |kept: &Assessment| {
            kept.end.is_some_and(|end| timeline.checkpoint(end).is_some() && !live.contains(&end))
                || is_put_back(run, &timeline, &live)
        };
        let kept = kept_assessment(sandbox, run)?;
        let is_rejected = run.decision == Some(Decision::Rejected) && kept.as_ref().is_none_or(is_taken_back);
        let goes_deeper = is_wanted
            && (prober.is_some() || options.judge.is_some())
            && (!is_rejected || options.run.is_some());
        let assessment: Assessment = match kept {
            Some(kept) if !goes_deeper => kept,
            kept => {
                let (episode, course) = episode_of(sandbox, &timeline, run)?;
                let mut assessment = kept.unwrap_or_else(|| signs::assess(&episode));
                if let Some(prober) = prober.as_deref_mut().filter(|_| goes_deeper) {
                    verify::run(prober, &course, &episode, &mut assessment)?;
                }
                if let Some(judge) = options.judge.as_deref().filter(|_| goes_deeper) {
                    assessment.occurrences.retain(|one| one.kind != FindingKind::Judged);
                    assessment.occurrences.extend(judge::ask(&sandbox.engine, judge, &episode)?);
                }
                if goes_deeper {
                    keep_assessment(sandbox, run, &assessment, true)?;
                }
                assessment
            }
        };
        let is_taken_back = is_taken_back(&assessment);
        let reviewed = Reviewed::new(&run.id, sandbox.name.as_str(), Some(run.started_at), assessment);
        all.push(Reviewed { is_wanted, is_taken_back, ..reviewed });
    }
    Ok(all)
}

/// Whether the run was rejected and its changes are still undone. A rejection by rewind is not detected here: the
/// caller recognises it by the run's last checkpoint.
fn is_put_back(run: &Run, timeline: &Timeline, live: &HashSet<CheckpointNumber>) -> bool {
    let has_changes =
        |own: &Step| own.run == Some(run.number) && own.after.is_some_and(|after| after != own.before);
    let has_put_back = |own: &Rewind| own.rejected == Some(run.number) && own.is_in(live);
    run.decision == Some(Decision::Rejected)
        && (!timeline.steps.iter().any(has_changes) || timeline.rewinds.iter().any(has_put_back))
}
