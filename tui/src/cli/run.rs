//! `belay run`: what agents were asked, did and said.

use std::path::Path;

use belay_agents::runs::find_run;
use belay_base::error::{Error, ErrorKind, Result};
use belay_catalog::runs::{Decision, Run, RunStep};
use belay_engine::lookup::busier_than;
use belay_history::sandbox::Sandbox;
use belay_review::report::report_of;
use belay_themes::Role;
use belay_undo::steps::last_run;
use belay_view::words::{age, one_line, result};
use belay_view::{Row, findings};
use jiff::Timestamp;
use serde_json::json;

use super::args::{Decide, ReportFormat, RunCommand};
use super::{Session, time};
use crate::report;

const SHOWN_OUTPUT: usize = 3;

/// Runs a `belay run` subcommand, and returns the exit code.
pub(super) fn run(session: &Session, command: RunCommand) -> Result<u8> {
    match command {
        RunCommand::Ls { name, since } => list(session, name.as_deref(), time(since.as_deref())?),
        RunCommand::Show(of) => show(session, &of.run),
        RunCommand::Report { of, format, output } => {
            write_report(session, &of.run, format, output.as_deref())
        }
        RunCommand::Accept(decide) => accept(session, &decide),
        RunCommand::Reject(reject) => return super::undo::reject(session, &reject),
    }
    .map(|()| 0)
}

/// Finds the newest run in the current directory's sandbox. In a git worktree, finds the newest run that worked there.
pub(super) fn last(session: &Session) -> Result<(Sandbox, Run)> {
    let here = session.open(".")?;
    let sandbox = busier_than(&session.engine, &here)?.unwrap_or(here);
    let worktree = sandbox.worktree_of(&belay_environment::current_directory()?);
    let run = last_run(&sandbox, worktree.as_ref())?.ok_or_else(|| {
        Error::new(ErrorKind::UnknownRun, format!("{} has no run here", sandbox.name()))
            .with_hint("`belay run ls` lists all runs")
    })?;
    Ok((sandbox, run))
}

fn list(session: &Session, name: Option<&str>, since: Option<Timestamp>) -> Result<()> {
    let sandboxes = name.map_or_else(|| session.engine.sandboxes(), |name| Ok(vec![session.find(name)?]))?;
    let mut runs = sandboxes.iter().map(|sandbox| sandbox.runs()).collect::<Result<Vec<_>>>()?.concat();
    runs.retain(|run| since.is_none_or(|since| run.started_at >= since));
    runs.sort_by_key(|run| run.started_at);
    let console = &session.console;
    let row = |run: &Run| {
        let started = format!("{} ago", age(run.started_at, Timestamp::now()));
        [&run.id, &run.actor, &started, &findings::standing(run).to_owned(), &one_line(&run.prompt)]
            .map(|text| Row::plain(text).clip(console.columns() / 2))
    };
    console.result(&runs, || match runs.is_empty() {
        true if since.is_some() => console.say("no run has begun since then"),
        true => console.say("no runs yet; `belay init` or `belay agent run` hooks an agent"),
        false => console.table(["ID", "AGENT", "STARTED", "STATE", "PROMPT"], runs.iter().map(row)),
    });
    Ok(())
}

fn show(session: &Session, id: &str) -> Result<()> {
    let (console, palette, (sandbox, run)) =
        (&session.console, &session.console.palette, find_run(&session.engine, id)?);
    let steps = sandbox.steps(&run)?;
    let mut value = serde_json::json!(run);
    value["steps"] = serde_json::json!(steps);
    console.result(&value, || {
        console.line(Row::of(&run.id, palette[Role::Accent]).text(format!(
            " by {}, {} ago",
            run.actor,
            age(run.started_at, Timestamp::now())
        )));
        run.prompt.lines().for_each(|line| console.say(format!("> {line}")));
        for RunStep { command, output, .. } in &steps {
            let line = Row::of(format!("{:>4} ", command.step), palette[Role::Dim]);
            let line = line.and(
                format!("$ {}", one_line(&command.line)),
                palette[if command.destructive { Role::Removed } else { Role::Text }],
            );
            console
                .line(line.and(format!("  {}", result(command).unwrap_or_default()), palette[Role::Warning]));
            let printed: Vec<&str> = output
                .iter()
                .flat_map(|output| output.lines())
                .filter(|line| !line.trim().is_empty())
                .collect();
            printed[printed.len().saturating_sub(SHOWN_OUTPUT)..]
                .iter()
                .for_each(|line| console.aside(format!("     {line}")));
        }
        run.last_message.iter().flat_map(|text| text.lines()).for_each(|line| console.say(line));
        console.aside(format!(
            "`belay run report {id}` has its diffs and findings; `accept` and `reject` decide"
        ));
    });
    Ok(())
}

fn write_report(
    session: &Session,
    id: &str,
    format: Option<ReportFormat>,
    output: Option<&Path>,
) -> Result<()> {
    let (console, (sandbox, run)) = (&session.console, find_run(&session.engine, id)?);
    let format =
        format.unwrap_or(match output.and_then(Path::extension).and_then(|ending| ending.to_str()) {
            Some("html" | "htm") => ReportFormat::Html,
            Some("json") => ReportFormat::Json,
            None if console.is_json() => ReportFormat::Json,
            _ => ReportFormat::Md,
        });
    let whole = report_of(&sandbox, &run)?;
    let text = match format {
        ReportFormat::Md => report::markdown(&whole),
        ReportFormat::Html => report::html(&whole),
        ReportFormat::Json => format!("{:#}\n", json!(whole)),
    };
    if output.is_none() && console.is_json() && format != ReportFormat::Json {
        console.result(&json!({"run": id, "report": text}), || ());
        return Ok(());
    }
    session.deliver(text.as_bytes(), output)?;
    if let Some(path) = output.map(Path::display) {
        console
            .result(&json!({"run": id, "path": path.to_string()}), || console.say(format!("wrote {path}")));
    }
    Ok(())
}

fn accept(session: &Session, args: &Decide) -> Result<()> {
    let (console, (sandbox, run)) = (&session.console, find_run(&session.engine, &args.of.run)?);
    sandbox.decide(&run, Decision::Accepted, args.note.as_deref())?;
    console.result(&json!({"run": run.id, "decision": Decision::Accepted}), || {
        console.say(format!("{} is accepted", run.id));
        if run.decision == Some(Decision::Rejected) {
            console.aside(format!(
                "that changes no file; `belay redo {}` takes back the last rejection",
                run.sandbox
            ));
        }
    });
    Ok(())
}
