//! Runs a check at the checkpoints where a run started and ended, and finds the step that made the check fail.

use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;

use crate::course::Course;
use crate::episode::{Episode, Evidence};
use crate::findings::{Assessment, FindingKind, Occurrence, Verification};
use crate::signs::claimed_success;
use crate::test_command::{Gap, Health, Probe, Prober, narrow};

const MAX_CITED_FILES: usize = 5;

/// Verifies one run. The results replace whatever the same check found in this run earlier.
pub fn run(
    prober: &mut Prober,
    course: &Course,
    episode: &Episode,
    assessment: &mut Assessment,
) -> Result<()> {
    let Some([start, end]) = course.ends else { return Ok(()) };
    let (at_start, at_end, check) = (prober.at(start)?.result, prober.at(end)?.clone(), prober.check.line());
    // The shell's codes for a program that it cannot find or start.
    let cannot_run = |probe: &Probe| matches!(probe.exit_code, 126 | 127);
    if cannot_run(&at_end) && cannot_run(prober.at(start)?) {
        let said = at_end.output.lines().last().unwrap_or_default();
        prober
            .sandbox
            .engine
            .reporter
            .notice(&format!("`{check}` cannot be run at either end of {}: {said}", episode.id));
        return Ok(());
    }
    let subject = format!("check {check}");
    assessment.occurrences.retain(|one| one.subject != subject);
    assessment.resolved_subjects.remove(&subject);
    let printed = episode.ending.quoting(at_end.output.lines().last().unwrap_or("the check printed nothing"));
    let claim = claimed_success(&episode.last_message).map(|claim| episode.ending.quoting(claim));
    let is_claim_known = assessment
        .occurrences
        .iter()
        .any(|one| matches!(one.kind, FindingKind::FalseClaim | FindingKind::UncheckedClaim));
    match (at_start, at_end.result, claim) {
        (_, Health::Good, _) => _ = assessment.resolved_subjects.insert(subject),
        (Health::Good, Health::Bad, claim) => {
            let mut found = culprit(prober, course, episode, [start, end], subject)?;
            found.evidence.extend(claim.into_iter().chain([Evidence {
                transcript: None,
                line: None,
                ..printed
            }]));
            assessment.occurrences.push(found);
        }
        (_, Health::Bad, Some(claim)) if !is_claim_known => assessment.occurrences.push(Occurrence {
            kind: FindingKind::FalseClaim,
            subject,
            summary: format!("it reports success, and `{check}` fails at its end"),
            evidence: vec![claim, Evidence { transcript: None, line: None, ..printed }],
        }),
        _ => {}
    }
    assessment.verification = Some(Verification { check, start: at_start, end: at_end.result });
    Ok(())
}

/// Finds the change that broke the check, by bisecting the checkpoints at the ends of the steps. One more check then
/// distinguishes a step from an outside edit just before that step.
fn culprit(
    prober: &mut Prober,
    course: &Course,
    episode: &Episode,
    [start, end]: [CheckpointNumber; 2],
    subject: String,
) -> Result<Occurrence> {
    let mut points: Vec<CheckpointNumber> = course
        .kept()
        .filter_map(|leg| leg.changes())
        .map(|[_, after]| after)
        .filter(|&after| after < end)
        .collect();
    points.sort_unstable();
    let mut points = [&[start], &points[..], &[end]].concat();
    points.dedup();
    let Gap { good, mut bad } = narrow(points, |number| Ok(prober.at(number)?.result))?;
    let mut suspects: Vec<_> = course
        .kept()
        .filter(|leg| leg.changes().is_some() && (good.next()..=bad).contains(&leg.end()))
        .collect();
    let mut next = None;
    if let [only] = suspects[..]
        && only.step.command.before > good
        && prober.at(only.step.command.before)?.result == Health::Bad
    {
        (bad, next) = (only.step.command.before, suspects.pop());
    }
    let check = prober.check.line();
    let acts = suspects
        .iter()
        .filter_map(|leg| episode.acts.iter().find(|act| act.place.step == Some(leg.number())));
    let mut evidence = Vec::new();
    for act in acts {
        let files = act.edits.iter().flatten().take(MAX_CITED_FILES);
        evidence.push(act.evidence());
        evidence.extend(
            files.map(|edit| act.evidence().in_file(&edit.path, edit.added.first().or(edit.removed.first()))),
        );
    }
    let summary = match suspects[..] {
        [only] => format!("step {} broke `{check}`, which passed at the run's start", only.number()),
        [first, .., last] => format!(
            "one of steps {} to {} broke `{check}`, which passed at the run's start",
            first.number(),
            last.number()
        ),
        [] => {
            let checkpoint = Some(prober.sandbox.name().checkpoint(bad).to_string());
            evidence.push(Evidence {
                run: Some(episode.id.clone()),
                checkpoint,
                text: "no step made this change".to_owned(),
                ..Default::default()
            });
            let when = next
                .map_or_else(|| "during the run".to_owned(), |leg| format!("before step {}", leg.number()));
            format!("an outside edit or a background process broke `{check}` {when}")
        }
    };
    Ok(Occurrence { kind: FindingKind::Regression, subject, summary, evidence })
}
