//! `belay step` and `belay ps`: the commands and tool calls that ran in a sandbox, and what still runs.

use std::time::Duration;

use belay_agents::runs::find_run;
use belay_base::error::{Error, ErrorKind, Result};
use belay_base::escapes::strip;
use belay_base::ids::StepNumber;
use belay_base::words::first_few;
use belay_catalog::steps::StepState;
use belay_engine::output::{self, Output};
use belay_history::sandbox::Sandbox;
use belay_themes::Role;
use belay_undo::steps::{StepInfo, diff_of_steps, find_step, list_steps};
use belay_view::words::{actor, age, one_line};
use belay_view::{Row, changes};
use jiff::Timestamp;
use serde_json::json;

use super::Session;
use super::args::StepCommand;
use super::browse::terminal_line;
use super::console::Console;

const LOOK_EVERY: Duration = Duration::from_millis(200);

pub(super) fn run(session: &Session, command: StepCommand) -> Result<()> {
    match command {
        StepCommand::Ls { name, run, last } => list(session, name.as_deref(), run.as_deref(), last),
        StepCommand::Show { operands, follow } => {
            let (of, mut operands) = session.split(&operands, 1)?;
            let text = operands.text("STEP")?;
            let number = text.parse().map_err(|_| {
                Error::new(ErrorKind::Usage, format!("{text:?} is not a step's number"))
                    .with_hint("`belay step ls` lists them")
            })?;
            show(session, &of.sandbox, number, follow)
        }
    }
}

fn list(session: &Session, name: Option<&str>, run: Option<&str>, last: Option<usize>) -> Result<()> {
    let of_run = run.map(|id| find_run(&session.engine, id)).transpose()?.map(|(sandbox, _)| sandbox);
    let sandbox = of_run.filter(|_| name.is_none()).map_or_else(|| session.open(name.unwrap_or(".")), Ok)?;
    let mut steps = list_steps(&sandbox, &sandbox.timeline()?)?;
    steps.retain(|step| run.is_none() || step.run.as_deref() == run);
    let (console, steps) =
        (&session.console, &steps[steps.len().saturating_sub(last.unwrap_or(usize::MAX))..]);
    console.result(&steps, || match steps {
        [] => console.say("no steps yet; `belay exec` runs one, and `belay init` hooks an agent"),
        _ => table(console, steps),
    });
    Ok(())
}

pub(super) fn table(console: &Console, steps: &[StepInfo]) {
    let palette = &console.palette;
    let row = |step: &StepInfo| {
        let role = match step {
            StepInfo { undone: true, .. } => Role::Dim,
            StepInfo { destructive: true, .. } => Role::Removed,
            _ => Role::Text,
        };
        [
            Row::of(step.step.to_string(), palette[Role::Accent]),
            Row::plain(format!("{} ago", age(step.started_at, Timestamp::now()))),
            Row::plain(actor(&step.actor)),
            Row::plain(step.run.as_deref().unwrap_or("-")),
            Row::plain(standing(step)),
            Row::of(one_line(&step.line), palette[role]).clip(console.columns().saturating_sub(50).max(30)),
        ]
    };
    console.table(["STEP", "STARTED", "BY", "RUN", "RESULT", "COMMAND"], steps.iter().map(row));
}

fn standing(step: &StepInfo) -> String {
    match (step.state, step.exit_code) {
        _ if !step.kept.is_empty() => {
            format!("undone, except {}", first_few(step.kept.iter().map(|kept| &kept.path), 1))
        }
        _ if step.undone => "undone".to_owned(),
        (StepState::Ended, Some(code)) => format!("exit {code}"),
        (state, _) => state.to_string(),
    }
}

fn show(session: &Session, sandbox: &Sandbox, number: StepNumber, follows: bool) -> Result<()> {
    let (console, palette) = (&session.console, &session.console.palette);
    let was_printed = follows && follow(console, sandbox, number)?;
    let timeline = sandbox.timeline()?;
    let step = find_step(sandbox, &timeline, number)?;
    let info =
        list_steps(sandbox, &timeline)?.swap_remove(timeline.steps.partition_point(|own| own.step < number));
    let (diff, output) = (
        diff_of_steps(sandbox, &timeline, &[step])?,
        output::read(sandbox, step)?.text.map(|text| strip(&text)),
    );
    let mut value = json!(info);
    (value["output"], value["files"], value["outside"]) =
        (json!(output), json!(diff.files), json!(diff.outside));
    (value["packages"], value["processes"]) = (json!(diff.packages), json!(diff.processes));
    console.result(&value, || {
        let run = info.run.as_ref().map(|run| format!(" in {run}")).unwrap_or_default();
        let facts = format!(
            " by {}{run}, {} ago: {}",
            actor(&info.actor),
            age(info.started_at, Timestamp::now()),
            standing(&info)
        );
        console.line(Row::of(format!("step {number}"), palette[Role::Accent]).text(facts));
        step.line
            .lines()
            .zip(["$"].into_iter().chain(std::iter::repeat(" ")))
            .for_each(|(line, sign)| console.line(terminal_line(&format!("{sign} {line}"))));
        output.iter().filter(|_| !was_printed).for_each(|text| print_output(console, text));
        let beyond = changes::beyond(&diff, Some(step));
        match changes::Tally::of(&diff) {
            tally if tally == Default::default() && beyond.is_some() => {}
            tally => console.say(tally.in_words()),
        }
        let files =
            diff.files.iter().filter(|file| file.noise.is_none()).map(|file| changes::file(file, palette));
        let rows = files.chain(changes::packages(&diff, palette)).chain(changes::processes(&diff, palette));
        rows.for_each(|row| console.line(Row::plain("  ").then(row)));
        beyond.into_iter().for_each(|text| console.say(text));
        let name = sandbox.name();
        let undo = sandbox
            .check_owned()
            .map(|()| format!(", and `belay undo {name} --step {number}` takes it back"));
        console.aside(format!(
            "`belay diff {name} --step {number} --patch` has the lines{}",
            undo.unwrap_or_default()
        ));
    });
    Ok(())
}

fn print_output(console: &Console, text: &str) {
    text.lines()
        .for_each(|line| console.line(terminal_line(&format!("│ {line}")).on(console.palette[Role::Dim])));
}

/// Waits for the step's end. Except under `--json`, prints the output as it comes. Returns whether it did.
fn follow(console: &Console, sandbox: &Sandbox, number: StepNumber) -> Result<bool> {
    let (id, mut known) = (find_step(sandbox, &sandbox.timeline()?, number)?.id, None::<String>);
    while console.should_continue()? {
        let Output { text, is_live } = output::read(sandbox, &sandbox.read(|rows| rows.step(id))?)?;
        if !console.is_json() && (is_live || known.is_some()) {
            let text = strip(&text.unwrap_or_default());
            print_output(console, output::added_since(known.as_deref().unwrap_or_default(), &text));
            console.flush();
            known = Some(text);
        }
        if !is_live {
            break;
        }
        std::thread::sleep(LOOK_EVERY);
    }
    Ok(known.is_some())
}

pub(super) fn list_processes(session: &Session, name: &str) -> Result<()> {
    let (console, sandbox) = (&session.console, session.open(name)?);
    let all = belay_engine::processes::running(&sandbox, &sandbox.timeline()?)?;
    let row = |process| {
        changes::running(process, &console.palette)
            .map(|cell| cell.clip(console.columns().saturating_sub(30).max(30)))
    };
    console.result(&all, || match &all[..] {
        [] => console.say(format!("nothing is running in {}", sandbox.name())),
        all => console.table(["PID", "PORTS", "STEP", "COMMAND"], all.iter().map(row)),
    });
    Ok(())
}
