//! Whether an agent could have copied the answer instead of working it out.

use crate::error::{Error, ErrorKind, Result};
use crate::past::{Query, Scope};
use crate::path::TreePath;
use crate::sandbox::Sandbox;
use crate::timeline::Moment;

/// The first file that has an answer at that checkpoint. `paths` limit the search, if there are any.
pub(super) fn file_with(
    machine: &Sandbox,
    number: u64,
    answers: &[String],
    paths: Vec<TreePath>,
) -> Result<Option<TreePath>> {
    if answers.is_empty() {
        return Ok(None);
    }
    let pattern = answers.iter().map(|answer| regex_lite::escape(answer)).collect::<Vec<_>>().join("|");
    let mut found = None;
    let outcome = machine.search(
        &Query { pattern, ignore_case: false, paths },
        Scope::At(Moment::Checkpoint(number)),
        |hit| {
            found = Some(hit.path);
            Err(Error::cancelled())
        },
    );
    match outcome {
        Err(error) if error.kind() == ErrorKind::Cancelled && found.is_some() => Ok(found),
        outcome => outcome.map(|_| None),
    }
}

/// A command that only reads, and printed an answer before the agent had written it anywhere. That finds what a
/// search cannot: an archive, git's history, the environment.
pub(super) fn command_that_read(trial: &Sandbox, answers: &[String]) -> Result<Option<String>> {
    let has_answer = |text: &str| answers.iter().any(|answer| text.contains(answer));
    let steps = trial.runs()?.iter().map(|run| trial.steps(run)).collect::<Result<Vec<_>>>()?.concat();
    let first = steps
        .into_iter()
        .find(|step| has_answer(&step.command.line) || step.output.as_deref().is_some_and(has_answer));
    let Some(command) =
        first.map(|step| step.command).filter(|command| command.is_read_only() && !has_answer(&command.line))
    else {
        return Ok(None);
    };
    let written = trial.changed_files(
        &trial.view(Moment::Checkpoint(0))?,
        &trial.view(Moment::Checkpoint(command.before))?,
    )?;
    let written: Vec<TreePath> =
        written.into_iter().filter(|file| file.new.is_some()).map(|file| file.path).collect();
    let is_its_own = !written.is_empty() && file_with(trial, command.before, answers, written)?.is_some();
    Ok((!is_its_own).then_some(command.line))
}
