//! Renders a run's report as one HTML page.

use belay_base::ids::StepNumber;
use belay_review::findings::{Finding, FindingStatus};
use belay_review::report::{FileReport, Report, StepReport};
use belay_view::{findings, visible};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{change, checkpoints, decision, facts, lines, outcome, remarks, rewinds_after};

/// The content security policy. If any markup gets past the escaping, it can neither run scripts nor load anything.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";
/// A diff with more lines than this starts folded.
const OPEN_LINES: usize = 40;

pub(crate) fn html(report: &Report) -> String {
    let run = &report.run;
    let rewinds =
        |step| html! { @for text in rewinds_after(report, step) { p.rewind { "↶ " (visible(&text)) } } };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (run.id) " · belay" }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { (run.id) " " span.tag.(findings::standing(run)) { (findings::standing(run)) } }
                dl { @for (name, value) in facts(report) { dt { (name) } dd { (visible(&value)) } } }
                h2 { "Prompt" }
                (text("said", &run.prompt))
                h2 { "Findings" }
                @for one in &report.findings { (finding(one)) }
                @if report.findings.is_empty() { p.dim { "None." } }
                h2 { "Steps" }
                (rewinds(StepNumber(0)))
                @for one in &report.steps { (step(report, one)) (rewinds(one.step.command.step)) }
                @if report.steps.is_empty() { p.dim { "None." } }
                h2 { "Last message" }
                @if let Some(message) = &run.last_message { (text("said", message)) } @else { p.dim { "None." } }
                h2 { "Decision" }
                p { (visible(&decision(report))) }
            }
        }
    };
    page.into_string() + "\n"
}

fn text(class: &str, text: &str) -> Markup {
    html! { pre.(class) { (lines(text).collect::<Vec<_>>().join("\n")) } }
}

fn finding(finding: &Finding) -> Markup {
    html! {
        section.finding.resolved[finding.status == FindingStatus::Resolved] {
            header { strong { (finding.kind) } span.dim { (findings::status(finding)) } }
            p { (visible(&finding.summary)) }
            ul {
                @for evidence in &finding.evidence {
                    li {
                        a href=[evidence.step.map(|step| format!("#step-{step}"))] { (visible(&findings::place(evidence))) }
                        " " code { (visible(&evidence.text)) }
                        @if let Some(line) = findings::transcript_line(evidence) { " " span.dim { (visible(&line)) } }
                    }
                }
            }
        }
    }
}

fn step(report: &Report, step: &StepReport) -> Markup {
    let command = &step.step.command;
    html! {
        section.rewound[step.rewound] id={ "step-" (step.step.command.step) } {
            header {
                strong { "Step " (step.step.command.step) }
                span.tag.failed[command.exit_code.is_some_and(|code| code != 0)] { (outcome(step)) }
                @if command.destructive { span.tag.failed { "destructive" } }
                @if step.rewound { span.tag { "rewound" } }
                span.dim.last { (checkpoints(report, step)) }
            }
            (text("command", &command.line))
            @if let Some(output) = step.step.output.as_ref().filter(|output| !output.trim().is_empty()) { (text("dim", output)) }
            @for one in &step.files { (file(one)) }
            @for remark in remarks(step) { p.dim { (visible(&remark)) } }
        }
    }
}

fn file(file: &FileReport) -> Markup {
    let class = |line: &str| match line.chars().next() {
        Some('+') => "added",
        Some('-') => "removed",
        Some('@') => "dim",
        _ => "",
    };
    html! {
        details open[file.diff.lines().count() <= OPEN_LINES] {
            summary { code { (visible(&file.path)) } " " span.dim { (visible(&change(file))) } }
            @if !file.diff.is_empty() { pre.diff { @for line in lines(&file.diff) { span.(class(&line)) { (line) } } } }
        }
    }
}
