//! What a rewind will do, and what it did, in words.

use belay_engine::{
    Change, Checkpoint, CheckpointId, Command, Contact, Diff, FileChange, FileKind, LeftOut, Moved, Preview,
    ProcessEvent, Rejection, Run, TreePath,
};
use belay_themes::{Palette, Role};
use jiff::Timestamp;

use super::Row;
use super::changes::Tally;
use super::words::{actor, age, count, duration};

const LISTED: usize = 5;

/// "web-ckpt-1 (before migration, 2m ago)".
pub(crate) fn target(checkpoint: &Checkpoint, now: Timestamp, palette: &Palette) -> Row {
    let label = checkpoint.label.as_ref().map(|label| format!("{label}, ")).unwrap_or_default();
    Row::of(checkpoint.id.to_string(), palette[Role::Accent])
        .text(format!(" ({label}{} ago)", age(checkpoint.created_at, now)))
}

/// Each row is at most `columns` wide, or is prose that may be wrapped.
pub(crate) fn effects(preview: &Preview, columns: usize, palette: &Palette) -> Vec<Row> {
    let (dim, warning) = (palette[Role::Dim], palette[Role::Warning]);
    let commands = |commands: &[Command]| {
        let row = |command: &Command| {
            Row::of(format!("  {} $ ", actor(&command.actor)), dim).text(&command.line).clip(columns)
        };
        let earlier = commands.len().saturating_sub(LISTED);
        let more = (earlier > 0).then(|| Row::of(format!("  and {earlier} before these"), dim));
        commands[earlier..].iter().rev().map(row).chain(more).collect::<Vec<_>>()
    };
    let changes = Tally::of(&preview.changes).in_words();
    let mut rows = vec![match preview.undone.len() {
        0 if preview.changes.files.is_empty() && preview.changes.processes.is_empty() => {
            Row::plain("no files differ")
        }
        0 => Row::plain(format!("changes {changes}")),
        undone => Row::plain(format!("undoes {}: {changes}", count(undone, "command"))),
    }];
    rows.extend(commands(&preview.undone));
    rows.extend(consequences(groups(&preview.changes), palette).map(|row| row.clip(columns)));
    if !preview.redone.is_empty() {
        rows.push(Row::plain(format!("brings back {}", count(preview.redone.len(), "command"))));
        rows.extend(commands(&preview.redone));
    }
    if !preview.carried_on.is_empty() {
        rows.push(Row::of(
            format!("{} running then, and carrying on", count(preview.carried_on.len(), "command")),
            warning,
        ));
        rows.extend(commands(&preview.carried_on));
    }
    if !preview.irreversible.is_empty() {
        rows.push(Row::of(
            format!("cannot undo what {} did elsewhere", count(preview.irreversible.len(), "command")),
            warning,
        ));
        rows.extend(commands(&preview.irreversible));
    }
    let mut warn = |when: bool, text: String| rows.extend(when.then(|| Row::of(text, warning)));
    warn(!preview.contacted.is_empty(), format!("cannot undo: {}", connections(&preview.contacted)));
    warn(preview.outside_edits, "also undoes outside edits, which no recorded command made".to_owned());
    warn(preview.git_commits, "also moves git branches: commits made since are undone".to_owned());
    let others: Vec<&str> = preview.overlapping.iter().map(|name| name.as_str()).collect();
    warn(
        !others.is_empty(),
        format!("shares these files with {}, whose work is in the saved state too", others.join(", ")),
    );
    rows.extend(left_alone(&preview.left_alone).map(|text| Row::of(text, dim)));
    rows.extend(preview.only_under.iter().map(|root| Row::of(format!("files under {root} only"), dim)));
    rows
}

/// "2 connections to a.example, 1 to b.example".
fn connections(contacts: &[Contact]) -> String {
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

/// What a restore does. `changes` lead from its source to now.
pub(crate) fn restoring(changes: &[FileChange], columns: usize, palette: &Palette) -> Vec<Row> {
    let rows = consequences(file_groups(changes.iter()), palette).map(|row| row.clip(columns));
    rows.chain([Row::plain(if changes.is_empty() { "nothing differs" } else { "all else stays as it is" })])
        .collect()
}

pub(crate) fn restored(moved: &Moved, restored: &[TreePath], from: &CheckpointId) -> String {
    format!("restored {} from {from} ({})", paths(restored), duration(moved.duration_ms as f64))
}

/// What a rejection would do. `rewind` is the preview, if it is one.
pub(crate) fn rejecting(
    run: &Run,
    plan: &Rejection,
    rewind: Option<&Preview>,
    columns: usize,
    palette: &Palette,
) -> Vec<Row> {
    let (how, mut rows) = match plan {
        Rejection::Rewind { start } => (
            format!("rewinds to its start, {}", run.sandbox.checkpoint(*start)),
            rewind.map(|preview| effects(preview, columns, palette)).unwrap_or_default(),
        ),
        Rejection::Paths { changes, .. } => (
            "other work came later, so only the run's own paths go back".to_owned(),
            restoring(changes, columns, palette),
        ),
        _ => ("none of its changes is left, so this only records the decision".to_owned(), Vec::new()),
    };
    rows.insert(0, Row::plain(how));
    rows.extend(left_by_rejection(run, plan).map(|text| Row::of(text, palette[Role::Warning])));
    rows
}

pub(crate) fn rejected(run: &Run, plan: &Rejection, done: Option<&Moved>) -> String {
    let outcome = match (plan, done) {
        (Rejection::Paths { changes, .. }, Some(_)) => format!("{} put back", count(changes.len(), "path")),
        (_, Some(done)) => moved(done, None),
        (_, None) => "nothing was put back".to_owned(),
    };
    format!("{} is rejected: {outcome}", run.id)
}

pub(crate) fn left_by_rejection(run: &Run, plan: &Rejection) -> Option<String> {
    let Rejection::Paths { start, left, .. } = plan else { return None };
    let way = format!("`belay restore {} PATH --from {start}` puts one back", run.sandbox);
    (!left.is_empty())
        .then(|| format!("left as they are, since other work may be in them: {}; {way}", paths(left)))
}

/// The first few.
pub(crate) fn paths(paths: &[TreePath]) -> String {
    first_few(paths.iter().map(ToString::to_string))
}

fn first_few(all: impl ExactSizeIterator<Item = String>) -> String {
    let more = if all.len() > LISTED { format!(" and {} more", all.len() - LISTED) } else { String::new() };
    all.take(LISTED).collect::<Vec<_>>().join(", ") + &more
}

/// The names of what comes back, what goes, and what changes.
type Groups = [Vec<String>; 3];

fn file_groups<'a>(files: impl Iterator<Item = &'a FileChange>) -> Groups {
    let mut groups = Groups::default();
    let mut covering: Option<&FileChange> = None;
    for file in files {
        // A directory that came or went stands for all that it holds.
        if covering.is_none_or(|outer| outer.change != file.change || !file.path.starts_with(&outer.path)) {
            covering = matches!(file.change, Change::Added | Change::Removed).then_some(file);
            let group = [Change::Removed, Change::Added]
                .iter()
                .position(|change| *change == file.change)
                .unwrap_or(2);
            groups[group].push(format!("{}{}", file.path, if file.kind == FileKind::Dir { "/" } else { "" }));
        }
    }
    groups
}

/// `changes` lead from the target to now.
fn groups(changes: &Diff) -> Groups {
    let mut groups = file_groups(changes.files.iter().filter(|file| file.noise.is_none()));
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

fn consequences(groups: Groups, palette: &Palette) -> impl Iterator<Item = Row> {
    let verbs = [("restores ", Role::Added), ("removes  ", Role::Removed), ("reverts  ", Role::Changed)];
    let row = |((verb, role), names): ((&str, Role), Vec<String>)| {
        Row::of(verb, palette[role]).text(names[..names.len().min(20)].join(", "))
    };
    verbs.into_iter().zip(groups).filter(|(_, names)| !names.is_empty()).map(row)
}

/// What a move has not taken back.
pub(crate) fn remarks(moved: &Moved) -> impl Iterator<Item = String> {
    let lines =
        moved.irreversible.iter().rev().map(|command| format!("`{}`", Row::plain(&command.line).clip(60)));
    let irreversible =
        (lines.len() > 0).then(|| format!("not undone: what {} did elsewhere", first_few(lines)));
    let contacted =
        (!moved.contacted.is_empty()).then(|| format!("not undone: {}", connections(&moved.contacted)));
    [left_alone(&moved.left_alone), irreversible, contacted].into_iter().flatten()
}

fn left_alone(paths: &[LeftOut]) -> Option<String> {
    listed(paths).map(|paths| format!("left alone: {paths}"))
}

/// The first few, with their reasons.
pub(crate) fn listed(paths: &[LeftOut]) -> Option<String> {
    (!paths.is_empty())
        .then(|| first_few(paths.iter().map(|left| format!("{} ({})", left.path, left.reason))))
}

/// `resumed_from` is the time of the target, if a machine's processes were resumed.
pub(crate) fn moved(moved: &Moved, resumed_from: Option<Timestamp>) -> String {
    let resumed =
        resumed_from.map(|then| format!(", processes resumed from {} ago", age(then, Timestamp::now())));
    format!(
        "{} is back at {} ({}){}",
        moved.sandbox,
        moved.to,
        duration(moved.duration_ms as f64),
        resumed.unwrap_or_default()
    )
}

pub(crate) fn undone(moved: &Moved, command: &Command) -> String {
    let line = Row::plain(&command.line).clip(60);
    format!(
        "took back `{line}`; {} is at {} ({})",
        moved.sandbox,
        moved.to,
        duration(moved.duration_ms as f64)
    )
}

pub(crate) fn saved(checkpoint: &Checkpoint) -> String {
    let label = checkpoint.label.as_ref().map(|label| format!(" ({label})")).unwrap_or_default();
    format!("checkpoint {}{label} saved in {}", checkpoint.id, duration(checkpoint.duration_ms as f64))
}
