//! Converts a recorded run to an episode, and keeps the run's assessment in the catalog.

use std::path::Path;

use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;
use belay_catalog::runs::Run;
use belay_catalog::steps::StepState;
use belay_catalog::timeline::Timeline;
use belay_history::sandbox::Sandbox;
use belay_tree::changes::{Change, FileChange};
use belay_tree::diff::{Diff, DiffOptions};
use belay_tree::files::FileKind;
use belay_undo::steps::{DiffOf, with_step_diffs};

use crate::course::{Course, ReviewedStep, course_of};
use crate::episode::{Act, Edit, Episode, Evidence, Line};
use crate::findings::Assessment;
use crate::signs::{is_source, is_test_file};
use crate::transcript;

/// The most files that are examined for one step. Test files are taken first.
const MAX_FILES: usize = 200;
const MAX_BYTES: u64 = 512 << 10;

pub(crate) fn episode_of(sandbox: &Sandbox, timeline: &Timeline, run: &Run) -> Result<(Episode, Course)> {
    let course = course_of(sandbox, timeline, run, run.ended_at)?;
    let place = |step, number: Option<CheckpointNumber>| Evidence {
        run: Some(run.id.clone()),
        step,
        checkpoint: number.map(|number| sandbox.name.checkpoint(number).to_string()),
        ..Evidence::default()
    };
    let act = |leg: &ReviewedStep, diff_of: &DiffOf| {
        Ok(Act {
            call: leg.step.call.clone(),
            line: leg.step.command.line.clone(),
            exit_code: leg.step.command.exit_code,
            // Ignore the output of a call that was interrupted or left running, as it does not show how the call
            // ended.
            output: sandbox.output_of(&leg.step.command)?.filter(|_| {
                leg.step.command.exit_code.is_some()
                    || (leg.step.command.state == StepState::Ended && !leg.step.command.ran_in_background())
            }),
            edits: Some(edits_of(sandbox, leg, diff_of)?),
            place: place(Some(leg.number()), Some(leg.end())),
        })
    };
    let (path, is_first) = sandbox.read(|rows| rows.transcript_of(run.number))?;
    let mut episode = Episode {
        id: run.id.clone(),
        project: sandbox.name.to_string(),
        started: Some(run.started_at),
        is_first,
        prompt: run.prompt.clone(),
        acts: with_step_diffs(sandbox, timeline, |diff_of| {
            course.kept().map(|leg| act(leg, diff_of)).collect()
        })?,
        last_message: run.last_message.clone().unwrap_or_default(),
        ending: place(None, course.ends.map(|[_, end]| end)),
    };
    path.into_iter().for_each(|path| cite_transcript(&mut episode, Path::new(&path)));
    Ok((episode, course))
}

fn edits_of(sandbox: &Sandbox, leg: &ReviewedStep, diff_of: &DiffOf) -> Result<Vec<Edit>> {
    sandbox.engine.reporter.check_cancelled()?;
    if leg.changes().is_none() || leg.step.command.is_read_only() {
        return Ok(Vec::new());
    }
    let diff = diff_of(&leg.step.command)?;
    let is_wanted = |file: &&FileChange| {
        file.noise.is_none() && file.kind == FileKind::File && is_source(&file.source().to_string())
    };
    let mut files: Vec<&FileChange> = diff.files.iter().filter(is_wanted).collect();
    files.sort_by_cached_key(|file| !is_test_file(&file.source().to_string()));
    files.into_iter().take(MAX_FILES).filter_map(|file| edit(&diff, file).transpose()).collect()
}

/// The run's stored assessment. `None` if there is none, or if this version of belay cannot read it.
pub(crate) fn kept_assessment(sandbox: &Sandbox, run: &Run) -> Result<Option<Assessment>> {
    let mut kept: Option<Assessment> = sandbox.read(|rows| rows.review(run.number))?;
    // Update the ids in the evidence, since an import may have renamed the sandbox.
    for evidence in kept.iter_mut().flat_map(|kept| &mut kept.occurrences).flat_map(|one| &mut one.evidence) {
        evidence.checkpoint =
            evidence.checkpoint_number().map(|number| sandbox.name.checkpoint(number).to_string());
        evidence.run = Some(run.id.clone());
    }
    Ok(kept)
}

/// Stores the assessment, unless the run has not ended, or has continued since `run` was read.
pub(crate) fn keep_assessment(
    sandbox: &Sandbox,
    run: &Run,
    assessment: &Assessment,
    replaces: bool,
) -> Result<()> {
    sandbox.write_for_reader(|rows| rows.keep_review(run, assessment, replaces))
}

fn edit(diff: &Diff, file: &FileChange) -> Result<Option<Edit>> {
    let [before, path] = [file.source(), &file.path].map(ToString::to_string);
    // A test file that is renamed to a name that no test runner looks for counts as deleted.
    if is_test_file(&before) && !is_test_file(&path) {
        return Ok(Some(Edit { is_deleted: true, ..Edit::of(&before) }));
    }
    let mut edit = Edit { is_deleted: file.change == Change::Removed, ..Edit::of(&path) };
    if [&file.old, &file.new].into_iter().flatten().any(|node| node.size > MAX_BYTES) {
        return Ok(Some(edit));
    }
    let options = DiffOptions { ignore_whitespace: true, ..DiffOptions::default() };
    let Some(text) = diff.content(file, options)?.text.filter(|text| text.added + text.removed > 0) else {
        return Ok(None);
    };
    for row in text.rows.iter().filter(|row| row.changed) {
        edit.removed.extend(row.old.map(|number| Line::new(Some(number + 1), text.old.line(number))));
        edit.added.extend(row.new.map(|number| {
            let above = (0..number).rev().map(|earlier| text.new.line(earlier));
            Line::below(above, Some(number + 1), text.new.line(number))
        }));
    }
    Ok(Some(edit))
}

/// Adds the transcript's line numbers to the episode's evidence. Errors are ignored, since agents delete their
/// transcripts after a while, and the run is complete without one.
fn cite_transcript(episode: &mut Episode, path: &Path) {
    let is_same_call = |a: &Act, b: &Act| a.call == b.call && !a.call.is_empty();
    let mut told = None;
    let _ = transcript::read(path, &mut |other| {
        let shares_a_call =
            other.acts.iter().any(|act| episode.acts.iter().any(|own| is_same_call(act, own)));
        let distance = other.started.zip(episode.started).map(|(a, b)| a.duration_since(b).abs());
        let rank = (shares_a_call, std::cmp::Reverse(distance));
        if (shares_a_call || other.prompt == episode.prompt)
            && told.as_ref().is_none_or(|(best, _)| rank >= *best)
        {
            told = Some((rank, other));
        }
        Ok(())
    });
    let Some((_, told)) = told else { return };
    let cite = |own: &mut Evidence, other: &Evidence| {
        (own.transcript, own.line) = (other.transcript.clone(), other.line)
    };
    let mut rest = &told.acts[..];
    for act in &mut episode.acts {
        let found = rest
            .iter()
            .position(|other| is_same_call(act, other))
            .or_else(|| rest.iter().position(|other| other.line == act.line));
        if let Some(index) = found {
            cite(&mut act.place, &rest[index].place);
            rest = &rest[index + 1..];
        }
    }
    if told.last_message == episode.last_message {
        cite(&mut episode.ending, &told.ending);
    }
}
