//! Detects whether an agent could have copied the answer instead of working it out.

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_engine::file_history::{Query, Scope, search};
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use bstr::ByteSlice;

const MAX_BYTES: u64 = 64 << 20;

/// The first file that contains one of `answers` at checkpoint `number`. If `paths` is not empty, only those paths are
/// searched.
pub(crate) fn file_with(
    machine: &Sandbox,
    number: CheckpointNumber,
    answers: &[String],
    paths: Vec<TreePath>,
) -> Result<Option<TreePath>> {
    if answers.is_empty() {
        return Ok(None);
    }
    // A search matches single lines. So search for each answer's longest line, then check the file for all of it.
    let longest = |answer: &String| answer.lines().max_by_key(|line| line.len()).map(regex_lite::escape);
    let pattern = answers.iter().filter_map(longest).collect::<Vec<_>>().join("|");
    let (files, is_by_line) =
        (machine.files(Moment::Checkpoint(number))?, answers.iter().all(|answer| !answer.contains('\n')));
    let mut found = None;
    let outcome = search(
        machine,
        &Query { pattern, ignore_case: false, paths, encoding: Default::default() },
        Scope::At(Moment::Checkpoint(number)),
        |hit| {
            let has_whole = |bytes: Vec<u8>| answers.iter().any(|answer| bytes.contains_str(answer));
            if !is_by_line && !files.read_path(&hit.path, MAX_BYTES)?.is_some_and(has_whole) {
                return Ok(());
            }
            found = Some(hit.path);
            Err(Error::cancelled())
        },
    );
    match outcome {
        Err(error) if error.kind() == ErrorKind::Cancelled && found.is_some() => Ok(found),
        outcome => outcome.map(|_| None),
    }
}

/// Finds a read-only command that printed an answer before the agent had written the answer anywhere. This catches
/// sources that a file search misses, such as an archive, git's history or the environment.
pub(crate) fn command_that_read(trial: &Sandbox, answers: &[String]) -> Result<Option<String>> {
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
        &trial.view(Moment::Checkpoint(CheckpointNumber::FIRST))?,
        &trial.view(Moment::Checkpoint(command.before))?,
    )?;
    let written: Vec<TreePath> =
        written.into_iter().filter(|file| file.new.is_some()).map(|file| file.path).collect();
    let is_its_own = !written.is_empty() && file_with(trial, command.before, answers, written)?.is_some();
    Ok((!is_its_own).then_some(command.line))
}
