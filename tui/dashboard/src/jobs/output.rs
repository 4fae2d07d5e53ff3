//! Reads what steps printed.

use std::collections::HashSet;
use std::time::Duration;

use belay_base::error::Result;
use belay_base::ids::StepNumber;
use belay_catalog::steps::Step;
use belay_engine::output;
use belay_history::sandbox::Sandbox;
use belay_review::signs::shows_failure;
use belay_view::printed::Printed;

use crate::state::{Event, OutputKey};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(150);

/// Sends the rows of the Output tab. While the step runs, sends them again whenever they change.
pub(super) fn follow(sandbox: &Sandbox, key: &OutputKey, send: &dyn Fn(Event)) {
    let mut known = None;
    while !sandbox.engine.is_cancelled() {
        let read = |id| output::read(sandbox, &sandbox.read(|rows| rows.step(id))?);
        let output = match key.step.map(read).transpose() {
            Ok(output) => output.unwrap_or_default(),
            Err(error) => return send(Event::Output(key.clone(), Err(error))),
        };
        let is_live = output.is_live;
        if known.as_ref() != Some(&output) {
            let text =
                [output.text.as_deref().unwrap_or_default().trim_end(), &key.appendix].join("\n\x1b[m");
            let printed = Printed::new(
                text.trim_start_matches("\n\x1b[m").trim_end_matches("\x1b[m"),
                key.columns.into(),
            );
            send(Event::Output(key.clone(), Ok((Box::new(printed), is_live))));
            known = Some(output);
        }
        if !is_live {
            return;
        }
        std::thread::sleep(FOLLOW_INTERVAL);
    }
}

/// Those of `steps` whose output shows a failure.
pub(super) fn failures<'a>(
    sandbox: &Sandbox,
    steps: impl Iterator<Item = &'a Step>,
) -> Result<HashSet<StepNumber>> {
    let mut failed = HashSet::new();
    for step in steps {
        sandbox.engine.reporter.check_cancelled()?;
        failed.extend(
            sandbox
                .output_of(step)?
                .is_some_and(|output| shows_failure(&step.line, output))
                .then_some(step.step),
        );
    }
    Ok(failed)
}
