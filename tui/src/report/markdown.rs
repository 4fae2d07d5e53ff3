//! Renders a run's report as Markdown.

use belay_base::ids::StepNumber;
use belay_review::report::{Report, StepReport};
use belay_view::{findings, visible};

use super::{change, checkpoints, decision, facts, lines, outcome, remarks, rewinds_after};

pub(crate) fn markdown(report: &Report) -> String {
    let facts: Vec<String> =
        facts(report).iter().map(|(name, value)| format!("- {name}: {}", inline(value))).collect();
    let mut parts = vec![
        format!("# {}", inline(&report.run.id)),
        facts.join("\n"),
        "## Prompt".to_owned(),
        block("text", &report.run.prompt),
    ];
    parts.push("## Steps".to_owned());
    let rewinds = |step| rewinds_after(report, step).map(|text| format!("> {}", inline(&text)));
    parts.extend(rewinds(StepNumber(0)));
    for step in &report.steps {
        parts.extend(describe(report, step).into_iter().chain(rewinds(step.step.command.step)));
    }
    parts.extend(report.steps.is_empty().then(|| "None.".to_owned()));
    parts.extend([
        "## Last message".to_owned(),
        report.run.last_message.as_ref().map_or("None.".to_owned(), |text| block("text", text)),
    ]);
    parts.push("## Findings".to_owned());
    for finding in &report.findings {
        let cite = |evidence| {
            let line =
                findings::transcript_line(evidence).map(|line| format!(" ({line})")).unwrap_or_default();
            format!("  - {}", inline(&format!("{}{line}: {}", findings::place(evidence), evidence.text)))
        };
        let heading =
            format!("- **{}** ({}): {}", finding.kind, findings::status(finding), inline(&finding.summary));
        parts.push(
            std::iter::once(heading).chain(finding.evidence.iter().map(cite)).collect::<Vec<_>>().join("\n"),
        );
    }
    parts.extend(report.findings.is_empty().then(|| "None.".to_owned()));
    parts.extend(["## Decision".to_owned(), inline(&decision(report))]);
    parts.join("\n\n") + "\n"
}

fn describe(report: &Report, step: &StepReport) -> Vec<String> {
    let rewound = if step.rewound { ", rewound" } else { "" };
    let heading = format!(
        "### Step {} ({}{rewound}; {})",
        step.step.command.step,
        outcome(step),
        inline(&checkpoints(report, step))
    );
    let mut parts = vec![heading, block("sh", &step.step.command.line)];
    parts.extend(
        step.step
            .output
            .iter()
            .filter(|output| !output.trim().is_empty())
            .map(|output| block("text", output)),
    );
    for file in &step.files {
        parts.push(format!("**{}** {}", inline(&file.path), inline(&change(file))));
        parts.extend((!file.diff.is_empty()).then(|| block("diff", &file.diff)));
    }
    parts.extend(remarks(step).iter().map(|remark| format!("- {}", inline(remark))));
    parts
}

/// Escapes text for Markdown. An underscore inside a word is left alone: it is not markup, and is common in names.
fn inline(text: &str) -> String {
    let characters: Vec<char> = visible(text).chars().collect();
    let is_letter = |index: Option<usize>| {
        index.and_then(|index| characters.get(index)).is_some_and(|c| c.is_alphanumeric())
    };
    let escape = |(index, &c): (usize, &char)| match c {
        '_' if is_letter(index.checked_sub(1)) && is_letter(Some(index + 1)) => c.to_string(),
        '<' => "&lt;".to_owned(),
        '&' => "&amp;".to_owned(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '#' | '$' | '>' => format!("\\{c}"),
        _ => c.to_string(),
    };
    characters.iter().enumerate().map(escape).collect()
}

/// Puts text in a fenced code block. The fence is longer than any run of backticks in the text.
fn block(language: &str, text: &str) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}{language}\n{}\n{fence}", lines(text).collect::<Vec<_>>().join("\n"))
}
