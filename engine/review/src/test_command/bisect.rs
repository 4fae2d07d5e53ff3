//! Finds the checkpoint at which a check began to fail.

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::names::CheckpointId;
use belay_catalog::steps::Step;
use belay_catalog::timeline::Timeline;
use belay_history::sandbox::Sandbox;
use belay_history::spans::traced;
use serde::Serialize;

use super::{Check, Health, Probe, Prober};

#[derive(Clone, Debug, Serialize)]
pub struct Bisection {
    pub first_bad: CheckpointId,
    pub last_good: CheckpointId,
    /// The commands that ran between the two checkpoints, one per line. `None` if there were only outside edits.
    pub command: Option<String>,
    pub commands: Vec<Step>,
    /// The checkpoints in between at which the check gave no verdict. Any of them may be the first bad one.
    pub skipped: Vec<CheckpointId>,
    pub checks: Vec<Probe>,
}

/// A good and a bad checkpoint, with nothing left to try between them.
#[derive(Debug, PartialEq)]
pub struct Gap {
    pub good: CheckpointNumber,
    pub bad: CheckpointNumber,
}

/// Bisects `points`, of which the first is known to be good and the last to be bad.
pub(crate) fn narrow(
    mut points: Vec<CheckpointNumber>,
    mut health: impl FnMut(CheckpointNumber) -> Result<Health>,
) -> Result<Gap> {
    while points.len() > 2 {
        let middle = points.len() / 2;
        match health(points[middle])? {
            Health::Good => drop(points.drain(..middle)),
            Health::Bad => points.truncate(middle + 1),
            Health::Skipped => _ = points.remove(middle),
        }
    }
    Ok(Gap { good: points[0], bad: points[points.len() - 1] })
}

/// Finds the first checkpoint from `good` to `bad` at which `check` fails. The live state is not touched.
pub fn bisect(
    sandbox: &Sandbox,
    good: CheckpointNumber,
    bad: CheckpointNumber,
    check: &Check,
    on_probe: &dyn Fn(&Probe),
) -> Result<Bisection> {
    let (timeline, id) = (sandbox.timeline()?, |number| sandbox.name.checkpoint(number));
    let mut points: Vec<CheckpointNumber> =
        timeline.ancestry(bad).take_while(|&number| number >= good).collect();
    points.reverse();
    if points.first() != Some(&good) || good == bad {
        return Err(Error::usage(format!("{} does not come before {} on its branch", id(good), id(bad)))
            .with_hint("give --good a checkpoint that --bad descends from"));
    }
    search(sandbox, &timeline, points, check, on_probe, |prober, points| {
        expect(prober.at(points[0])?, Health::Good).map(|()| 0)
    })
}

/// Like [`bisect`], but finds the good checkpoint itself: it steps back from `bad` in strides that double.
pub fn bisect_back(
    sandbox: &Sandbox,
    bad: CheckpointNumber,
    check: &Check,
    on_probe: &dyn Fn(&Probe),
) -> Result<Bisection> {
    let timeline = sandbox.timeline()?;
    let mut points = Vec::from_iter(timeline.ancestry(bad));
    points.reverse();
    search(sandbox, &timeline, points, check, on_probe, |prober, points| {
        let (mut index, mut stride) = (points.len() - 1, 1);
        while index > 0 {
            (index, stride) = (index.saturating_sub(stride), stride * 2);
            if prober.at(points[index])?.result == Health::Good {
                return Ok(index);
            }
        }
        let said = prober.at(bad)?.output.lines().last().map(|line| format!(": {line}")).unwrap_or_default();
        Err(Error::new(
            ErrorKind::Check,
            format!(
                "the check passes at none of the {} checkpoints that were tried{said}",
                prober.probes.len()
            ),
        )
        .with_hint("mark a row at which it passes, or try another check"))
    })
}

/// Bisects `points`, whose last is bad. `find_good` returns the index of one that is good.
fn search(
    sandbox: &Sandbox,
    timeline: &Timeline,
    mut points: Vec<CheckpointNumber>,
    check: &Check,
    on_probe: &dyn Fn(&Probe),
    find_good: impl FnOnce(&mut Prober, &[CheckpointNumber]) -> Result<usize>,
) -> Result<Bisection> {
    let (mut prober, id) = (Prober::new(sandbox, check, on_probe), |number| sandbox.name.checkpoint(number));
    let span = tracing::info_span!("bisect", belay.sandbox = %sandbox.name, belay.command = check.line());
    let gap = traced(sandbox.engine.continuing(span), || {
        expect(prober.at(points[points.len() - 1])?, Health::Bad)?;
        let good = find_good(&mut prober, &points)?;
        let first_bad = prober
            .probes
            .iter()
            .filter(|probe| probe.result == Health::Bad)
            .map(|probe| probe.checkpoint.number())
            .min();
        let open = points[good..].iter().copied().take_while(|&number| Some(number) <= first_bad);
        narrow(open.collect(), |number| Ok(prober.at(number)?.result))
    })?;
    points.retain(|number| (gap.good.next()..=gap.bad).contains(number));
    let commands: Vec<Step> = timeline.steps_into(&points).into_iter().cloned().collect();
    let lines: Vec<&str> = commands.iter().map(|command| &*command.line).collect();
    Ok(Bisection {
        first_bad: id(gap.bad),
        last_good: id(gap.good),
        command: (!lines.is_empty()).then(|| lines.join("\n")),
        skipped: points[..points.len() - 1].iter().copied().map(id).collect(),
        commands,
        checks: prober.probes,
    })
}

fn expect(probe: &Probe, wanted: Health) -> Result<()> {
    let (what, hint) = match (probe.result, wanted) {
        (found, _) if found == wanted => return Ok(()),
        (Health::Good, _) => {
            ("passes at", "give --bad a checkpoint where it fails; `--bad now` has what is not saved yet")
        }
        (Health::Bad, _) => ("already fails at", "give --good a checkpoint where it passes"),
        (_, Health::Good) => ("cannot tell at", "give --good a checkpoint where it passes"),
        _ => ("cannot tell at", "give --bad a checkpoint where it fails"),
    };
    let said =
        probe.output.lines().last().filter(|_| probe.result != Health::Good).map(|line| format!(": {line}"));
    Err(Error::new(
        ErrorKind::Check,
        format!("the check {what} {}{}", probe.checkpoint, said.unwrap_or_default()),
    )
    .with_hint(hint))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_of_thirty_steps_is_found_in_five_checks_and_skips_widen_the_gap() {
        for first_bad in 1..=30 {
            let (mut checks, health) =
                (0, |number| if number < first_bad { Health::Good } else { Health::Bad });
            let gap = narrow((0..=30).map(CheckpointNumber).collect(), |CheckpointNumber(number)| {
                checks += 1;
                Ok(health(number))
            });
            let ends = |gap: Gap| (gap.good.0, gap.bad.0);
            assert_eq!((gap.map(ends), checks <= 5), (Ok((first_bad - 1, first_bad)), true));

            let skipping = |CheckpointNumber(number)| {
                Ok(if (10..=12).contains(&number) { Health::Skipped } else { health(number) })
            };
            let expected = if (10..=13).contains(&first_bad) { (9, 13) } else { (first_bad - 1, first_bad) };
            assert_eq!(narrow((0..=30).map(CheckpointNumber).collect(), skipping).map(ends), Ok(expected));
        }
    }
}
