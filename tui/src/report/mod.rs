//! Renders a run's report as a document. An agent may have written any of its text, so each format escapes it all.

use belay_base::ids::StepNumber;
mod html;
mod markdown;

use belay_review::report::{FileReport, Report, RewindReport, StepReport};
use belay_review::test_command::Health;
use belay_tree::changes::Change;
use belay_view::waterfall::milliseconds;
use belay_view::words::{actor, count, duration, result};
use belay_view::{findings, visible};
pub(crate) use html::html;
use jiff::Timestamp;
pub(crate) use markdown::markdown;

/// Splits text into lines, keeping tabs. Other control characters are made visible, so no terminal
/// or browser obeys them.
fn lines(text: &str) -> impl Iterator<Item = String> {
    text.trim_end().lines().map(|line| line.split('\t').map(visible).collect::<Vec<_>>().join("\t"))
}

fn moment(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

fn facts(report: &Report) -> Vec<(&'static str, String)> {
    let (run, rewound) = (&report.run, report.steps.iter().filter(|step| step.rewound).count());
    let took = run.ended_at.map(|end| format!(", for {}", duration(milliseconds(run.started_at, end))));
    let word = |health| match health {
        Health::Good => "passes",
        Health::Bad => "fails",
        Health::Skipped => "cannot tell",
    };
    let facts = [
        ("Agent", Some(run.actor.clone())),
        ("Started", Some(moment(run.started_at) + &took.unwrap_or_default())),
        (
            "Steps",
            Some(format!(
                "{}{}",
                report.steps.len(),
                if rewound > 0 { format!(", of which {rewound} rewound") } else { String::new() }
            )),
        ),
        (
            "Check",
            report.verification.as_ref().map(|own| {
                format!("{}: {} at the start, {} at the end", own.check, word(own.start), word(own.end))
            }),
        ),
        ("Trace", run.trace_id.clone()),
        ("Log head", Some(report.log.head.clone())),
        (
            "Log",
            Some(
                report
                    .log
                    .problem
                    .clone()
                    .unwrap_or_else(|| format!("whole, up to entry {}", report.log.entries)),
            ),
        ),
        (
            "Missing",
            (run.missing_steps > 0)
                .then(|| format!("{} of its steps, with their checkpoints", run.missing_steps)),
        ),
    ];
    facts.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

fn decision(report: &Report) -> String {
    let run = &report.run;
    let by =
        run.decided_by.as_deref().zip(run.decided_at).map(|(by, at)| {
            format!(" by {} at {}", if actor(by) == by { by } else { "the user" }, moment(at))
        });
    let note = run.decision_note.as_ref().map(|note| format!(": {note}"));
    format!("{}{}{}", findings::standing(run), by.unwrap_or_default(), note.unwrap_or_default())
}

fn outcome(step: &StepReport) -> String {
    let command = &step.step.command;
    let ended = || if command.exit_code.is_some() { "exit 0" } else { "ended" }.to_owned();
    result(command).unwrap_or_else(ended) + if command.irreversible { ", cannot be undone" } else { "" }
}

fn checkpoints(report: &Report, step: &StepReport) -> String {
    let (command, id) = (&step.step.command, |number| report.run.sandbox.checkpoint(number));
    match command.after.filter(|&after| after != command.before) {
        Some(after) => format!("{} → {}", id(command.before), id(after)),
        None => id(command.before).to_string(),
    }
}

/// Describes a file's change, such as "modified, +2 −1".
fn change(file: &FileReport) -> String {
    let verb = match file.change {
        Change::Metadata => "changed".to_owned(),
        other => other.to_string(),
    };
    let counts = (file.added + file.removed > 0).then(|| format!("+{} −{}", file.added, file.removed));
    std::iter::once(verb).chain(counts).chain(file.notes.iter().cloned()).collect::<Vec<_>>().join(", ")
}

/// Describes what a step changed besides the listed files.
fn remarks(step: &StepReport) -> Vec<String> {
    let packages = step.packages.iter().map(|package| {
        let [from, to] = [&package.from, &package.to].map(|version| version.as_deref().unwrap_or("none"));
        format!("package {}: {from} → {to}", package.name)
    });
    let processes =
        step.processes.iter().map(|process| format!("process {}: {}", process.change, process.command));
    let outside = step.outside.iter().map(|path| format!("outside the folder: {path}"));
    outside
        .chain(packages)
        .chain(processes)
        .chain((step.more_files > 0).then(|| format!("and {}", count(step.more_files, "more file"))))
        .collect()
}

fn rewinds_after(report: &Report, step: StepNumber) -> impl Iterator<Item = String> {
    let describe = |rewind: &RewindReport| {
        let note = rewind.note.as_ref().map(|note| format!(": {note}"));
        format!("Went from {} to {}{}", rewind.saved, rewind.to, note.unwrap_or_default())
    };
    report.rewinds.iter().filter(move |rewind| rewind.after_step == step).map(describe)
}
