//! Looks for an agent's failures that destroy no data, and records whether each run was accepted or rejected.
//!
//! A [`recorded`] run or a [`transcript`] becomes an [`episode`]. Three sources add to the [`findings`]: the fixed
//! rules in [`signs`], the checks that [`verify`] runs at earlier checkpoints, and a model as [`judge`]. A [`report`]
//! describes one run's whole [`course`], up to its [`decision`].

mod course;
mod decision;
mod episode;
mod findings;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod judge;
mod recorded;
mod report;
mod signs;
mod transcript;
mod verify;

use std::path::PathBuf;

use belay_base::error::Result;
pub use decision::Decision;
pub(crate) use decision::Ruling;
pub use episode::Evidence;
pub use findings::{Finding, FindingKind, FindingStatus};
use jiff::Timestamp;
pub use report::{FileReport, Report, RewindReport, StepReport};
use serde::Serialize;
pub use verify::Verification;

use self::findings::{Assessment, Reviewed};
use crate::engine::Engine;
use crate::sandbox::Sandbox;
use crate::test_command::{Check, Probe, Prober};

#[derive(Clone, Default)]
#[non_exhaustive]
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
#[non_exhaustive]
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

impl Engine {
    /// Reviews recorded runs and transcripts. What a check or a judge finds in a recorded run is stored with the run.
    pub fn review(&self, options: &ReviewOptions, on_probe: &dyn Fn(&Probe)) -> Result<Review> {
        let (mut review, mut all) = (Review::default(), Vec::new());
        for (sandbox, check) in &options.sandboxes {
            let mut prober = check.as_ref().map(|check| Prober::new(sandbox, check, on_probe));
            all.extend(sandbox.review_runs(options, prober.as_mut())?);
            review.checks.extend(prober.into_iter().flat_map(|prober| prober.probes));
        }
        transcript::read_all(&options.transcripts, &*self.reporter, &mut |episode| {
            let is_wanted = options.wants(None, episode.started);
            let mut assessment = signs::assess(&episode);
            if let Some(judge) = options.judge.as_deref().filter(|_| is_wanted) {
                assessment.occurrences.extend(judge::ask(self, judge, &episode)?);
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
}

impl Sandbox {
    /// The findings in all of this sandbox's runs, including those that earlier checks and judges stored.
    pub fn findings(&self) -> Result<Vec<Finding>> {
        self.review_runs(&ReviewOptions::default(), None).map(findings::group)
    }

    /// Assesses a run that has just ended, and stores the assessment.
    pub(crate) fn review_ended(&self, number: u64) -> Result<()> {
        let timeline = self.timeline()?;
        let Some(run) = timeline.runs.iter().find(|run| run.number == number) else { return Ok(()) };
        let assessment = signs::assess(&self.episode(&timeline, run)?.0);
        self.keep_assessment(run, &assessment, false)
    }

    fn review_runs(&self, options: &ReviewOptions, mut prober: Option<&mut Prober>) -> Result<Vec<Reviewed>> {
        let (timeline, mut all) = (self.timeline()?, Vec::new());
        let live = timeline.ancestry(self.head_number()?).collect::<std::collections::HashSet<_>>();
        for (index, run) in timeline.runs.iter().enumerate() {
            self.engine.reporter.step("reviewing runs", index as u64, Some(timeline.runs.len() as u64))?;
            let is_wanted = options.wants(Some(&run.id), Some(run.started_at));
            let is_taken_back = |kept: &Assessment| {
                kept.end.is_some_and(|end| timeline.checkpoint(end).is_some() && !live.contains(&end))
                    || decision::is_put_back(run, &timeline, &live)
            };
            let kept = self.assessment(run)?;
            let is_rejected =
                run.decision == Some(Decision::Rejected) && kept.as_ref().is_none_or(is_taken_back);
            let goes_deeper = is_wanted
                && (prober.is_some() || options.judge.is_some())
                && (!is_rejected || options.run.is_some());
            let assessment: Assessment = match kept {
                Some(kept) if !goes_deeper => kept,
                kept => {
                    let (episode, course) = self.episode(&timeline, run)?;
                    let mut assessment = kept.unwrap_or_else(|| signs::assess(&episode));
                    if let Some(prober) = prober.as_deref_mut().filter(|_| goes_deeper) {
                        verify::run(prober, &course, &episode, &mut assessment)?;
                    }
                    if let Some(judge) = options.judge.as_deref().filter(|_| goes_deeper) {
                        assessment.occurrences.retain(|one| one.kind != FindingKind::Judged);
                        assessment.occurrences.extend(judge::ask(&self.engine, judge, &episode)?);
                    }
                    if goes_deeper {
                        self.keep_assessment(run, &assessment, true)?;
                    }
                    assessment
                }
            };
            let is_taken_back = is_taken_back(&assessment);
            let reviewed = Reviewed::new(&run.id, self.name.as_str(), Some(run.started_at), assessment);
            all.push(Reviewed { is_wanted, is_taken_back, ..reviewed });
        }
        Ok(all)
    }
}
