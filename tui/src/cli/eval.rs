//! `belay eval`.

use std::path::Path;

use belay_agents::sign_in::obstacles;
use belay_base::error::Result;
use belay_environment as environment;
use belay_review::eval::{Contestant, Task, Trial, TrialOutcome, evaluate};
use belay_themes::Role;
use belay_view::words::{count, duration};
use belay_view::{Row, findings};
use jiff::tz::TimeZone;

use super::args::Eval;
use super::{Session, exec, secret, setup};

pub(super) fn run(session: &Session, args: &Eval) -> Result<()> {
    let (console, task) = (&session.console, Task::load(&args.task)?);
    let mut contestant = Contestant::new(args.command.clone(), environment::profile()?);
    (contestant.trials, contestant.keep, contestant.env) =
        (args.trials, args.keep, exec::variables(&args.env)?);
    contestant.profile.variables.extend(contestant.env.clone());
    contestant.secrets = secret::read_all(&args.secret)?;
    let obstacles = obstacles(None, &args.command, &contestant.profile);
    contestant.real_credentials = secret::ask_for_real(session, args.sign_in, args.consent, &obstacles)?;
    let program = Path::new(&args.command[0]);
    contestant.script = (program.is_relative() && program.components().count() > 1 && program.is_file())
        .then(|| program.to_owned());
    match &args.sandbox {
        Some(name) => {
            let sandbox = session.open(name)?;
            let number = sandbox.resolve(&args.from, &TimeZone::system())?.id.number();
            contestant.from = Some((sandbox, number));
        }
        None => drop(setup::prepare(session, task.machine()?, args.consent)?),
    }
    let evaluation = evaluate(&session.engine, &task, &contestant, &|trial| {
        if !console.is_json() {
            describe(session, trial);
        }
    })?;
    console.result(&evaluation, || {
        let contaminated = if evaluation.contaminated > 0 {
            format!(", and {} contaminated", evaluation.contaminated)
        } else {
            String::new()
        };
        console.say(format!(
            "{}: {} of {} passed{contaminated}",
            evaluation.task,
            evaluation.passed,
            count(evaluation.trials.len(), "trial")
        ));
    });
    Ok(())
}

fn describe(session: &Session, trial: &Trial) {
    let (console, palette) = (&session.console, &session.console.palette);
    let role = match trial.outcome {
        TrialOutcome::Passed => Role::Added,
        TrialOutcome::Failed => Role::Removed,
        _ => Role::Warning,
    };
    let facts = format!("  reward {}, {}", trial.reward, duration(trial.duration_ms as f64));
    console.line(
        Row::plain(format!("trial {} ", trial.trial))
            .and(trial.outcome.to_string(), palette[role])
            .and(facts, palette[Role::Dim]),
    );
    let last = |output: &str| output.lines().last().map(|line| format!(": {line}")).unwrap_or_default();
    let refused = trial.connections.iter().filter(|contact| !contact.allowed);
    let remarks = [
        trial.contamination.clone(),
        match trial.agent_exit_code {
            _ if trial.timed_out => Some("the agent ran out of time".to_owned()),
            Some(code @ 1..) => Some(format!("the agent exited with {code}{}", last(&trial.agent_output))),
            _ => None,
        },
        (trial.outcome == TrialOutcome::Failed && !trial.verifier_output.is_empty())
            .then(|| format!("the verifier said{}", last(&trial.verifier_output))),
        trial.sandbox.as_ref().map(|name| format!("kept as {name}")),
    ];
    remarks
        .into_iter()
        .flatten()
        .chain(refused.map(|contact| format!("refused {}:{}", contact.host, contact.port)))
        .for_each(|remark| console.aside(remark));
    trial
        .findings
        .iter()
        .for_each(|finding| console.line(Row::plain("  ").then(findings::heading(finding, palette))));
    console.flush();
}
