//! What a rewind, undo, reject, restore or redo will do, in words.

use belay_base::path::TreePath;
use belay_catalog::checkpoints::Checkpoint;
use belay_catalog::contacts::Contact;
use belay_catalog::steps::Step;
use belay_themes::{Palette, Role};
use belay_tree::changes::{Change, FileChange};
use belay_tree::diff::{Diff, ProcessEvent};
use belay_tree::files::{FileKind, LeftOut};
use belay_undo::plan::Plan;
use belay_undo::preview::Preview;
use belay_undo::request::Goal;
use jiff::Timestamp;

use super::Row;
use super::changes::Tally;
use super::words::{actor, age, count, duration, first_few};

pub(super) const LISTED: usize = 5;
const LISTED_PATHS: usize = 40;

/// Describes a checkpoint, such as "web-ckpt-1 (before migration, 2m ago)".
pub fn target(checkpoint: &Checkpoint, now: Timestamp, palette: &Palette) -> Row {
    let label = checkpoint.label.as_ref().map(|label| format!("{label}, ")).unwrap_or_default();
    Row::of(checkpoint.id.to_string(), palette[Role::Accent])
        .text(format!(" ({label}{} ago)", age(checkpoint.created_at, now)))
}

/// Names the steps, such as "step 3, `rm a`" or "steps 3, 5".
pub fn steps(steps: &[Step], columns: usize, palette: &Palette) -> Row {
    match steps {
        [only] => Row::plain(format!("step {}, ", only.step))
            .then(Row::of(&only.line, palette[Role::Accent]).clip(columns)),
        _ => Row::plain(format!("steps {}", first_few(steps.iter().map(|step| step.step), LISTED))),
    }
}

/// Describes a plan. Each row is at most `columns` wide, or is prose that the caller may wrap.
pub fn of_plan(plan: &Plan, columns: usize, palette: &Palette) -> Vec<Row> {
    let is_merge = matches!(plan.request.goal, Goal::Merge(_));
    if !plan.has_effect && !is_merge {
        return vec![Row::plain("none of its changes is left, so this only records the decision")];
    }
    let mut rows = match &plan.preview {
        Ok(preview) if is_merge => effects_of_merge(preview, plan.has_effect, palette),
        Ok(preview) => effects(preview, !plan.conflicts.is_empty(), columns, palette),
        Err(error) => vec![Row::of(format!("no preview: {error}"), palette[Role::Warning])],
    };
    if matches!(plan.request.goal, Goal::Reject(_)) && plan.is_rewind {
        rows.insert(0, Row::plain(format!("rewinds to its start, {}", plan.target.id)));
    }
    for (is_asked, verb, role) in [
        (true, "keeps", Role::Text),
        (false, if is_merge { "cannot apply" } else { "cannot put back" }, Role::Error),
    ] {
        let kept = Vec::from_iter(plan.kept.iter().filter(|kept| kept.asked == is_asked));
        rows.extend(
            (!kept.is_empty()).then(|| Row::of(format!("{verb} {}", first_few(kept, LISTED)), palette[role])),
        );
    }
    let verb = if plan.request.choice.overwrite { "overwrites later work in" } else { "conflict in" };
    let conflicts = plan.conflicts.iter().take(LISTED_PATHS).map(|conflict| format!("{verb} {conflict}"));
    let more = (plan.conflicts.len() > LISTED_PATHS)
        .then(|| format!("and {}", count(plan.conflicts.len() - LISTED_PATHS, "more conflict")));
    let lost = plan.request.options.discard.iter().map(|path| format!("{path} is not saved, and is lost"));
    let refusal = plan.preview.iter().flat_map(|preview| &preview.refusal).map(ToString::to_string);
    rows.extend(
        conflicts.chain(more).chain(lost).chain(refusal).map(|text| Row::of(text, palette[Role::Error])),
    );
    rows
}

fn effects_of_merge(preview: &Preview, has_effect: bool, palette: &Palette) -> Vec<Row> {
    let details = preview
        .details
        .iter()
        .take(LISTED_PATHS)
        .map(|detail| Row::plain(format!("{}: {}", detail.path, detail.text)));
    let warnings = preview.warnings.iter().cloned().chain(left_alone(&preview.left_alone));
    (!has_effect)
        .then(|| Row::plain("it has nothing new"))
        .into_iter()
        .chain(consequences(groups(&preview.changes), ["adds    ", "removes ", "changes "], palette))
        .chain(details)
        .chain(warnings.map(|text| Row::of(text, palette[Role::Warning])))
        .collect()
}

fn effects(preview: &Preview, has_conflicts: bool, columns: usize, palette: &Palette) -> Vec<Row> {
    let (dim, warning) = (palette[Role::Dim], palette[Role::Warning]);
    let steps = |steps: &[Step]| {
        let row = |step: &Step| {
            Row::of(format!("  {} {} $ ", step.step, actor(&step.actor)), dim).text(&step.line).clip(columns)
        };
        let earlier = steps.len().saturating_sub(LISTED);
        let more = (earlier > 0).then(|| Row::of(format!("  and {earlier} before these"), dim));
        steps[earlier..].iter().rev().map(row).chain(more).collect::<Vec<_>>()
    };
    let tally = Tally::of(&preview.changes);
    // The tally omits conflicts, and changes inside a repository or outside the folder, so "no changes" can be wrong.
    let would_mislead = tally == Tally::default()
        && (has_conflicts || !preview.details.is_empty() || !preview.processes.is_empty());
    let summary = match preview.undone.len() {
        0 if would_mislead => None,
        0 if preview.changes.files.is_empty() && preview.changes.processes.is_empty() => {
            Some("no files differ".to_owned())
        }
        0 => Some(format!("changes {}", tally.in_words())),
        undone if would_mislead => Some(format!("undoes {}", count(undone, "step"))),
        undone => Some(format!("undoes {}: {}", count(undone, "step"), tally.in_words())),
    };
    let mut rows = Vec::from_iter(summary.map(Row::plain));
    rows.extend(steps(&preview.undone));
    rows.extend(consequences(groups(&preview.changes), ["restores ", "removes  ", "reverts  "], palette));
    rows.extend(
        preview
            .details
            .iter()
            .take(LISTED_PATHS)
            .map(|detail| Row::plain(format!("{}: {}", detail.path, detail.text))),
    );
    rows.extend(
        preview
            .processes
            .describe(["ends    ", "restarts", "cannot start again:"])
            .into_iter()
            .map(Row::plain),
    );
    if !preview.redone.is_empty() {
        rows.push(Row::plain(format!("brings back {}", count(preview.redone.len(), "step"))));
        rows.extend(steps(&preview.redone));
    }
    if !preview.carried_on.is_empty() {
        rows.push(Row::of(
            format!("{} running then, and carrying on", count(preview.carried_on.len(), "step")),
            warning,
        ));
        rows.extend(steps(&preview.carried_on));
    }
    if !preview.irreversible.is_empty() {
        rows.push(Row::of(
            format!("cannot undo what {} did elsewhere", count(preview.irreversible.len(), "step")),
            warning,
        ));
        rows.extend(steps(&preview.irreversible));
    }
    let mut warn = |when: bool, text: String| rows.extend(when.then(|| Row::of(text, warning)));
    warn(!preview.contacted.is_empty(), format!("cannot undo: {}", connections(&preview.contacted)));
    warn(preview.outside_edits, "also undoes outside edits, which no step made".to_owned());
    let is_explained = preview.details.iter().any(|detail| detail.path.name() == ".git");
    warn(
        preview.git_commits && !is_explained,
        "also moves git branches: commits made since are undone".to_owned(),
    );
    preview.warnings.iter().for_each(|text| warn(true, text.clone()));
    let others: Vec<&str> = preview.overlapping.iter().map(|name| name.as_str()).collect();
    warn(
        !others.is_empty(),
        format!("shares these files with {}, whose work is in the saved state too", others.join(", ")),
    );
    rows.extend(left_alone(&preview.left_alone).map(|text| Row::of(text, dim)));
    rows.extend(preview.only_under.iter().map(|root| Row::of(format!("files under {root} only"), dim)));
    rows
}

/// Counts the connections by host, such as "2 connections to a.example, 1 to b.example".
pub(super) fn connections(contacts: &[Contact]) -> String {
    let mut hosts: Vec<(&str, usize)> = Vec::new();
    for contact in contacts {
        match hosts.iter_mut().find(|(host, _)| *host == contact.host) {
            Some((_, number)) => *number += contact.count as usize,
            None => hosts.push((&contact.host, contact.count as usize)),
        }
    }
    let named = hosts.iter().take(LISTED).enumerate().map(|(index, (host, number))| match index {
        0 => format!("{} to {host}", count(*number, "connection")),
        _ => format!("{number} to {host}"),
    });
    let more =
        (hosts.len() > LISTED).then(|| format!("and others to {}", count(hosts.len() - LISTED, "more host")));
    named.chain(more).collect::<Vec<_>>().join(", ")
}

/// Lists the first few paths.
pub fn paths(paths: &[TreePath]) -> String {
    first_few(paths, LISTED)
}

/// Returns the paths that a plan changes or has a conflict in. The user can choose among them which to keep.
pub fn planned_paths(plan: &Plan) -> Vec<TreePath> {
    let previews = plan.preview.iter();
    let files = previews
        .clone()
        .flat_map(|preview| tops(preview.changes.files.iter().filter(|file| file.noise.is_none())));
    let details = previews.flat_map(|preview| &preview.details).map(|detail| &detail.path);
    let conflicts = plan.conflicts.iter().map(|conflict| &conflict.path);
    let mut seen = std::collections::HashSet::new();
    conflicts
        .chain(files.map(|file| &file.path))
        .chain(details)
        .filter(|path| seen.insert(*path))
        .cloned()
        .collect()
}

/// Skips the contents of an added or removed directory, since the directory stands for all of them.
pub(crate) fn tops<'a>(files: impl Iterator<Item = &'a FileChange>) -> impl Iterator<Item = &'a FileChange> {
    let mut covering: Option<&FileChange> = None;
    files.filter(move |&file| {
        let is_top =
            covering.is_none_or(|outer| outer.change != file.change || !file.path.starts_with(&outer.path));
        if is_top {
            covering = matches!(file.change, Change::Added | Change::Removed).then_some(file);
        }
        is_top
    })
}

/// Three lists of names: what is restored, what is removed, and what is reverted.
type Groups = [Vec<String>; 3];

/// Sorts the changes by what taking them back does. `changes` is the diff from the target to the live state.
fn groups(changes: &Diff) -> Groups {
    let mut groups = Groups::default();
    for file in tops(changes.files.iter().filter(|file| file.noise.is_none())) {
        let group =
            [Change::Removed, Change::Added].iter().position(|change| *change == file.change).unwrap_or(2);
        let name = format!("{}{}", file.path, if file.kind == FileKind::Dir { "/" } else { "" });
        groups[group].push(file.old_path.as_ref().map_or(name.clone(), |old| format!("{name} → {old}")));
    }
    for package in &changes.packages {
        groups[[&package.to, &package.from].iter().position(|version| version.is_none()).unwrap_or(2)]
            .push(package.name.clone());
    }
    for process in changes.processes.iter().filter(|process| !process.ports_only) {
        let program = process.command.split(' ').next().unwrap_or_default();
        groups[usize::from(process.change == ProcessEvent::Started)]
            .push(program.rsplit('/').next().unwrap_or(program).to_owned());
    }
    groups
}

pub(crate) fn consequences(
    groups: Groups,
    verbs: [&'static str; 3],
    palette: &Palette,
) -> impl Iterator<Item = Row> {
    let verbs = verbs.into_iter().zip([Role::Added, Role::Removed, Role::Changed]);
    let row = |((verb, role), names): ((&str, Role), Vec<String>)| {
        Row::of(verb, palette[role]).text(first_few(names, LISTED_PATHS))
    };
    verbs.zip(groups).filter(|(_, names)| !names.is_empty()).map(row)
}

pub(super) fn left_alone(paths: &[LeftOut]) -> Option<String> {
    listed(paths).map(|paths| format!("left alone: {paths}"))
}

/// Lists the first few left-out paths with their reasons. `None` if there are none.
pub fn listed(paths: &[LeftOut]) -> Option<String> {
    (!paths.is_empty())
        .then(|| first_few(paths.iter().map(|left| format!("{} ({})", left.path, left.reason)), LISTED))
}

pub fn saved(checkpoint: &Checkpoint) -> String {
    let label = checkpoint.label.as_ref().map(|label| format!(" ({label})")).unwrap_or_default();
    format!("checkpoint {}{label} saved in {}", checkpoint.id, duration(checkpoint.duration_ms as f64))
}
