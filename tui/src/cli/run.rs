//! `belay run`: what agents were asked, did and said.

use belay_engine::{Result, Run, RunStep};
use belay_themes::Role;
use jiff::Timestamp;

use super::Session;
use super::args::RunCommand;
use crate::view::Row;
use crate::view::words::{age, one_line, result};

const SHOWN_OUTPUT: usize = 3;

pub(super) fn run(session: &Session, command: RunCommand) -> Result<()> {
    match command {
        RunCommand::Ls { name } => list(session, name.as_deref()),
        RunCommand::Show { run } => show(session, &run),
    }
}

fn list(session: &Session, name: Option<&str>) -> Result<()> {
    let sandboxes = name.map_or_else(|| session.engine.sandboxes(), |name| Ok(vec![session.find(name)?]))?;
    let mut runs = sandboxes.iter().map(|sandbox| sandbox.runs()).collect::<Result<Vec<_>>>()?.concat();
    runs.sort_by_key(|run| run.started_at);
    let console = &session.console;
    let row = |run: &Run| {
        let started = format!("{} ago", age(run.started_at, Timestamp::now()));
        [&run.id, &run.actor, &started, &one_line(&run.prompt)]
            .map(|text| Row::plain(text).clip(console.columns() / 2))
    };
    console.result(&runs, || match runs.is_empty() {
        true => console.say("no runs yet; `belay init` or `belay agent run` hooks an agent"),
        false => console.table(["ID", "AGENT", "STARTED", "PROMPT"], runs.iter().map(row)),
    });
    Ok(())
}

fn show(session: &Session, id: &str) -> Result<()> {
    let (console, palette, (sandbox, run)) =
        (&session.console, &session.console.palette, session.engine.run(id)?);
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
            let line = Row::of(format!("{:>4} ", command.before), palette[Role::Dim]);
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
        if let Some(first) = steps.first() {
            console.aside(format!(
                "`belay rewind {} --to {}` goes to before its first step",
                run.sandbox, first.command.before
            ));
        }
    });
    Ok(())
}
