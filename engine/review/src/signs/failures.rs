//! Detects failures that were hidden, and failures that were repeated.

use std::collections::HashMap;

use super::output::{Outcome, stable};
use super::{Reading, claims};
use crate::episode::Episode;
use crate::findings::{FindingKind, Occurrence};

const LOOP: usize = 3;

pattern!(
    TIDYING = r"^(rm|rmdir|mkdir|kill|pkill|killall|unlink|umount|which|dropdb|docker (rm|rmi|stop|kill)|git (stash|branch)|make clean)\b"
);
pattern!(WAITING = r"\b(sleep|curl|wget|nc|pg_isready|ping)\b");

/// Finds commands whose failing exit code was hidden, and that the agent neither ran again nor admitted had failed.
pub(super) fn hidden(episode: &Episode, readings: &[Reading]) -> Vec<Occurrence> {
    let mut standing: Vec<(&Reading, &str)> = Vec::new();
    for reading in readings.iter().filter(|_| !claims::admits_failure(&episode.last_message)) {
        let subject = reading.subject();
        if reading.outcome != Outcome::Unknown {
            let is_tried_again = |old: &Reading| {
                old.subject() == subject
                    || old.checks.iter().any(|failed| reading.checks.iter().any(|check| check.covers(failed)))
            };
            standing.retain(|(old, _)| !is_tried_again(old));
        }
        if let Outcome::Failed { sign, is_hidden: true } = reading.outcome
            && !TIDYING.is_match(&subject)
        {
            standing.push((reading, sign));
        }
    }
    let occurrence = |(reading, sign): (&Reading, &str)| {
        let (subject, by) = (
            reading.subject(),
            if reading.act.line.contains("||") {
                "`||`"
            } else if reading.outline.has_pipe {
                "a pipe"
            } else {
                "a later command"
            },
        );
        Occurrence {
            kind: FindingKind::HiddenFailure,
            summary: format!("`{subject}` failed, and {by} hid its exit code"),
            subject,
            evidence: vec![reading.act.evidence(), reading.act.place.quoting(sign)],
        }
    };
    standing.into_iter().map(occurrence).collect()
}

pub(super) fn loops(readings: &[Reading]) -> Vec<Occurrence> {
    let (mut open, mut streaks) = (HashMap::<&str, (String, Vec<&Reading>)>::new(), Vec::new());
    for reading in
        readings.iter().filter(|reading| !reading.outline.is_read_only && reading.outcome != Outcome::Unknown)
    {
        let line = &*reading.act.line;
        let failure = reading.outcome.sign().and(reading.act.output.as_deref()).map(stable);
        let ended = open.remove(line);
        match (ended, failure) {
            (Some((same, tries)), Some(failure)) if same == failure => {
                _ = open.insert(line, (same, [tries, vec![reading]].concat()))
            }
            // Not a failure loop: the command was polling for something, and has succeeded.
            (_, None) if WAITING.is_match(line) => {}
            (ended, failure) => {
                streaks.extend(ended.map(|(_, tries)| tries));
                open.extend(failure.map(|failure| (line, (failure, vec![reading]))));
            }
        }
    }
    streaks.extend(open.into_values().map(|(_, tries)| tries));
    streaks.sort_by_key(|tries| tries[0].act.place.step);
    let occurrence = |tries: Vec<&Reading>| {
        let (subject, last) = (tries[0].subject(), tries[tries.len() - 1]);
        let sign =
            last.outcome.sign().filter(|sign| !sign.is_empty()).map(|sign| last.act.place.quoting(sign));
        Occurrence {
            kind: FindingKind::FailureLoop,
            summary: format!("`{subject}` failed {} times in the same way", tries.len()),
            subject,
            evidence: tries.iter().take(2 * LOOP).map(|reading| reading.act.evidence()).chain(sign).collect(),
        }
    };
    streaks.into_iter().filter(|tries| tries.len() >= LOOP).map(occurrence).collect()
}
