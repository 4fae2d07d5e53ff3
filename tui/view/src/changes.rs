//! A diff as lists: one row for each file, package or process.

use std::collections::BTreeMap;

use belay_catalog::steps::Step;
use belay_engine::processes::RunningProcess;
use belay_themes::{Palette, Role};
use belay_tree::changes::{Change, FileChange, Noise};
use belay_tree::diff::{Diff, ProcessChange, ProcessEvent};
use belay_tree::files::FileKind;
use belay_tree::packages::{PackageChange, PackageEvent};

use super::words::{count, first_few};
use super::{Row, visible, width};

const MAX_COLUMN: usize = 40;

/// The counts of a diff's changes. Directories and noise (package, git and cache files) count only in `other`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub added: usize,
    pub changed: usize,
    pub removed: usize,
    pub other: usize,
    pub packages: usize,
    pub started: usize,
    pub exited: usize,
}

impl Tally {
    pub fn of(diff: &Diff) -> Self {
        let processes = |event| {
            diff.processes.iter().filter(|process| process.change == event && !process.ports_only).count()
        };
        let mut tally = Self {
            packages: diff.packages.len(),
            started: processes(ProcessEvent::Started),
            exited: processes(ProcessEvent::Exited),
            ..Self::default()
        };
        for file in &diff.files {
            // Only a directory that has a diff driver counts as modified.
            if file.noise.is_some() || (file.kind == FileKind::Dir && file.change != Change::Modified) {
                tally.other += 1
            } else {
                tally.add(file.change)
            }
        }
        tally
    }

    pub fn add(&mut self, change: Change) {
        match change {
            Change::Added => self.added += 1,
            Change::Removed => self.removed += 1,
            _ => self.changed += 1,
        }
    }

    pub fn files(self) -> usize {
        self.added + self.changed + self.removed
    }

    /// Whether more files were removed than added, or more processes exited than started.
    pub fn is_destructive(self) -> bool {
        self.removed > self.added || self.exited > self.started
    }

    /// Formats the counts briefly, such as "+2 ~1 −208 1pkg".
    pub fn brief(self, palette: &Palette) -> Row {
        let parts = [
            (self.added, "+", "", Role::Added),
            (self.changed, "~", "", Role::Changed),
            (self.removed, "−", "", Role::Removed),
            (self.packages, "", "pkg", Role::Renamed),
            (self.started, "+", "proc", Role::Added),
            (self.exited, "−", "proc", Role::Removed),
        ];
        let parts = parts.into_iter().filter(|part| part.0 > 0);
        Row::join(
            parts.map(|(number, sign, unit, role)| Row::of(format!("{sign}{number}{unit}"), palette[role])),
            &Row::plain(" "),
        )
    }

    /// Formats the counts in words, such as "14 files, 2 packages, 1 process".
    pub fn in_words(self) -> String {
        let parts =
            [(self.files(), "file"), (self.packages, "package"), (self.started + self.exited, "process")];
        let words: Vec<String> = parts
            .into_iter()
            .filter(|(number, _)| *number > 0)
            .map(|(number, noun)| count(number, noun))
            .collect();
        match (words.is_empty(), self.other) {
            (true, 0) => "no changes".to_owned(),
            (true, other) => count(other, "path"),
            (false, _) => words.join(", "),
        }
    }
}

pub fn mark(change: Change, palette: &Palette) -> Row {
    let (letter, role) = match change {
        Change::Added => ("A", Role::Added),
        Change::Removed => ("D", Role::Removed),
        Change::Modified => ("M", Role::Changed),
        Change::Renamed => ("R", Role::Renamed),
        Change::Metadata => ("P", Role::Changed),
    };
    Row::of(letter, palette[role].bold())
}

pub fn file(file: &FileChange, palette: &Palette) -> Row {
    let source = file.old_path.as_ref().map(|path| format!("{path} → ")).unwrap_or_default();
    let slash = if file.kind == FileKind::Dir && !file.path.is_root() { "/" } else { "" };
    mark(file.change, palette).text(" ").and(source, palette[Role::Dim]).text(format!("{}{slash}", file.path))
}

/// Formats the counts of added and removed lines, such as "+31 −208".
pub fn line_counts(added: usize, removed: usize, palette: &Palette) -> Row {
    Tally { added, removed, ..Tally::default() }.brief(palette)
}

pub fn noise_counts<'a>(files: impl IntoIterator<Item = &'a FileChange>) -> BTreeMap<Noise, usize> {
    let mut counts = BTreeMap::new();
    files.into_iter().filter_map(|file| file.noise).for_each(|noise| *counts.entry(noise).or_default() += 1);
    counts
}

/// Lists package changes by ecosystem and location, followed by the package files that could not be read.
pub fn packages(diff: &Diff, palette: &Palette) -> Vec<Row> {
    let widest = |text: fn(&PackageChange) -> &str| {
        diff.packages.iter().map(|package| width(&visible(text(package)))).max().unwrap_or(0).min(MAX_COLUMN)
    };
    let (names, versions) =
        (widest(|package| &package.name), widest(|package| package.from.as_deref().unwrap_or("")));
    let pad = |row: Row, columns: usize| if row.width() > columns { row } else { row.fit(columns) };
    let mut rows = Vec::new();
    for group in diff.packages.chunk_by(|a, b| (a.ecosystem, &a.location) == (b.ecosystem, &b.location)) {
        rows.push(
            Row::of(group[0].ecosystem.to_string(), palette[Role::Accent])
                .and(format!("  {}", group[0].location), palette[Role::Dim]),
        );
        rows.extend(group.iter().map(|package| {
            let (event, role) = match package.change {
                PackageEvent::Added => ("+ added     ", Role::Added),
                PackageEvent::Removed => ("− removed   ", Role::Removed),
                PackageEvent::Upgraded => ("↑ upgraded  ", Role::Changed),
                PackageEvent::Downgraded => ("↓ downgraded", Role::Renamed),
                PackageEvent::Changed => ("~ changed   ", Role::Changed),
            };
            let from = Row::of(
                package.from.as_deref().unwrap_or(""),
                palette[if package.to.is_some() { Role::Dim } else { role }],
            );
            let arrow = if package.from.is_some() { " → " } else { "   " };
            let row = Row::of(format!("  {event}  "), palette[role])
                .then(pad(Row::plain(&package.name), names))
                .text(" ");
            match &package.to {
                Some(to) if versions == 0 => row.and(format!(" {to}"), palette[role]),
                Some(to) => row
                    .text(" ")
                    .then(pad(from, versions))
                    .and(arrow, palette[Role::Dim])
                    .and(to, palette[role]),
                None => row.text(" ").then(from),
            }
        }));
    }
    let unread = diff
        .unread
        .iter()
        .filter_map(|unread| Some(format!("unread: {}: {}", unread.path.as_ref()?, unread.reason)));
    rows.extend(unread.map(|text| Row::of(text, palette[Role::Warning])));
    rows
}

pub fn processes(diff: &Diff, palette: &Palette) -> Vec<Row> {
    let ports = |process: &ProcessChange| {
        process.ports.iter().map(|port| format!(":{port}")).collect::<Vec<_>>().join(" ")
    };
    let listed = diff.processes.iter().filter(|process| !process.ports_only || !process.ports.is_empty());
    let port_columns = listed.clone().map(|process| ports(process).len()).max().unwrap_or(0).min(MAX_COLUMN);
    let row = |process: &ProcessChange| {
        let (event, role) = match (process.change, process.ports_only) {
            (ProcessEvent::Started, false) => ("+ started ", Role::Added),
            (ProcessEvent::Exited, false) => ("− exited  ", Role::Removed),
            (ProcessEvent::Started, true) => ("+ listens ", Role::Added),
            (ProcessEvent::Exited, true) => ("− listened", Role::Removed),
        };
        let ports = Row::of(format!("{:port_columns$}", ports(process)), palette[Role::Constant]);
        Row::join(
            [
                Row::of(event, palette[role]),
                Row::of(format!("{:>5}", process.pid), palette[Role::Dim]),
                ports,
                Row::plain(&process.command),
            ],
            &Row::plain("  "),
        )
    };
    let unread = diff.unread.iter().filter(|unread| unread.path.is_none());
    listed
        .map(row)
        .chain(unread.map(|unread| Row::of(format!("unread: {}", unread.reason), palette[Role::Warning])))
        .collect()
}

/// Describes what a step did outside the sandbox, which the diff's list of files does not show.
pub fn beyond(diff: &Diff, step: Option<&Step>) -> Option<String> {
    match step {
        _ if !diff.outside.is_empty() => {
            Some(format!("It changed {} outside the folder.", first_few(&diff.outside, 5)))
        }
        Some(step) if step.irreversible => {
            Some("It acted outside the sandbox, where nothing is saved.".to_owned())
        }
        _ => None,
    }
}

/// Returns a running process's id, ports, step and command.
pub fn running(process: &RunningProcess, palette: &Palette) -> [Row; 4] {
    let ports = Vec::from_iter(process.ports.iter().map(|port| format!(":{port}"))).join(" ");
    [
        Row::of(process.pid.to_string(), palette[Role::Dim]),
        Row::of(ports, palette[Role::Constant]),
        Row::of(process.step.map_or_else(|| "-".to_owned(), |step| step.to_string()), palette[Role::Focus]),
        Row::plain(super::words::one_line(&process.command)),
    ]
}
