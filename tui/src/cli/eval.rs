//! `belay eval`.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::path::Path;

use belay_agents::sign_in::{Portable, obstacles};
use belay_base::error::{Error, ErrorKind, Result};
use belay_engine::throwaway::Throwaway;
use belay_environment as environment;
use belay_eval::dockerfile;
use belay_eval::kubernetes::{self, Cluster, Launch, Run};
use belay_eval::prepare::{Base, Contestant, Keys, Prepared, prepare};
use belay_eval::task::{Files, Task, find_tasks};
use belay_eval::trial::{Evaluation, Trial, TrialOutcome, run_trials};
use belay_history::sandbox::Sandbox;
use belay_themes::Role;
use belay_view::words::{count, duration, first_few};
use belay_view::{Row, findings};
use jiff::tz::TimeZone;
use serde::Serialize;
use serde_json::json;

use super::args::{AgentKeys, Eval};
use super::{Session, exec, secret, setup};

/// A task of a set that was not run.
#[derive(Serialize)]
struct Refused {
    task: String,
    reason: String,
}

/// The tasks that were not run. A task that was named alone fails the command instead.
struct Refusals<'a> {
    session: &'a Session,
    is_single: bool,
    all: Vec<Refused>,
}

impl Refusals<'_> {
    fn sift<T>(&mut self, directory: &Path, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error)
                if !self.is_single
                    && !matches!(
                        error.kind(),
                        ErrorKind::Cancelled
                            | ErrorKind::StoreFull
                            | ErrorKind::Remote
                            | ErrorKind::NotConfirmed
                    ) =>
            {
                let task = directory.file_name().unwrap_or_default().to_string_lossy().into_owned();
                self.session.console.warn(&format!("{task} is not run: {error}"));
                self.all.push(Refused { task, reason: error.to_string() });
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }
}

impl AgentKeys {
    /// Reads the flags, and asks about the credentials of the agent `argv` that cannot have placeholders.
    pub(super) fn read(
        &self,
        session: &Session,
        sandbox: Option<&Sandbox>,
        argv: &[OsString],
    ) -> Result<Keys> {
        let (env, mut profile) = (exec::variables(&self.env)?, environment::profile()?);
        profile.variables.extend(env.clone());
        let secrets = secret::read_all(&self.secret)?;
        let real_credentials =
            secret::ask_for_real(session, self.sign_in, self.consent, &obstacles(sandbox, argv, &profile))?;
        Ok(Keys { env, profile, secrets, real_credentials, granted: BTreeMap::new() })
    }

    fn is_secret(&self, variable: &str) -> bool {
        self.secret.iter().any(|flag| flag.split('@').next() == Some(variable))
    }
}

/// Returns the exit code, which is 1 if a task was not run.
pub(super) fn run(session: &Session, args: &Eval) -> Result<u8> {
    let (console, engine, on) = (&session.console, &session.engine, &args.cluster);
    if let Some(id) = &on.attach {
        let run = Run::find(engine, id.as_deref())?;
        return gather(session, &run, Vec::new());
    }
    let directories =
        args.tasks.iter().map(|directory| find_tasks(directory)).collect::<Result<Vec<_>>>()?.concat();
    let is_single = directories.len() == 1 && directories == args.tasks;
    let (mut refusals, mut tasks) = (Refusals { session, is_single, all: Vec::new() }, Vec::new());
    for directory in &directories {
        tasks.extend(refusals.sift(directory, Task::load(directory))?);
    }
    if args.dry_run {
        let value =
            if is_single { json!(tasks[0]) } else { json!({"tasks": tasks, "refused": refusals.all}) };
        console.result(&value, || {
            tasks.iter().for_each(|task| console.say(format!("{} can be run", task.name)))
        });
        return Ok((!refusals.all.is_empty()).into());
    }

    belay_base::sys::abilities::Ability::Machines.check()?;
    let mut keys = args.keys.read(session, None, &args.command)?;
    let mut runnable = Vec::new();
    for task in tasks {
        runnable.extend(
            refusals.sift(&task.directory, check_variables(&task, &args.keys, &keys))?.map(|()| task),
        );
    }
    keys.granted = grant_variables(session, &runnable, &args.keys, &keys)?;
    let program = Path::new(&args.command[0]);
    let script = (program.is_relative() && program.components().count() > 1 && program.is_file())
        .then(|| program.to_owned());
    script.as_deref().map_or(Ok(()), belay_eval::task::check_first_line)?;
    let contestant = Contestant { argv: args.command.clone(), script, keys };
    let Some(image) = &on.worker_image else {
        let mut evaluations = Vec::new();
        for task in &runnable {
            let tell = |trial: &Trial| describe(session, (!is_single).then_some(&task.name), trial);
            let evaluation = prepare_task(session, args, task, &contestant)
                .and_then(|own| run_trials(own, &contestant.keys, (args.trials, args.keep), &tell));
            evaluations.extend(refusals.sift(&task.directory, evaluation)?);
        }
        return Ok(report(session, &evaluations, refusals.all, is_single));
    };

    let remote = session.remotes().open(on.remote.as_deref())?;
    let mut run = Run::new(Cluster::find(engine, on.namespace.clone())?, &remote, args.trials, is_single)?;
    if Portable::of(&contestant.argv, &contestant.keys.profile).leaves_login {
        console.warn(
            "the agent's login stays on this host; the pods sign in with its variables and its settings",
        );
    }
    for task in &runnable {
        refusals.sift(
            &task.directory,
            prepare_task(session, args, task, &contestant).and_then(|own| run.add_task(&remote, own)),
        )?;
    }
    let launch = Launch {
        image,
        parallel: on.parallel,
        patch: on.job_patch.as_deref(),
        keep: args.keep,
        secrets: &args.keys.secret,
    };
    run.start(engine, &remote, &contestant, &launch)?;
    console.tell(Row::plain(format!(
        "{0} has started; if this is interrupted, `belay eval --attach {0}` goes on",
        run.id()
    )));
    gather(session, &run, refusals.all)
}

fn check_variables(task: &Task, flags: &AgentKeys, keys: &Keys) -> Result<()> {
    let is_missing = |&(name, has_default): &(&str, bool)| {
        !has_default && !flags.is_secret(name) && !keys.profile.variables.contains_key(OsStr::new(name))
    };
    task.wanted_variables().find(is_missing).map_or(Ok(()), |(name, _)| {
        Err(Error::new(
            ErrorKind::Task,
            format!("{} needs your variable {name}, which is not set", task.name),
        )
        .with_hint(format!("set it; for a key, `--secret {name}@HOST` keeps the value out of the machine")))
    })
}

/// A task is someone else's file, so it gets none of the user's variables unasked.
fn grant_variables(
    session: &Session,
    tasks: &[Task],
    flags: &AgentKeys,
    keys: &Keys,
) -> Result<BTreeMap<String, String>> {
    let wanted = BTreeSet::from_iter(
        tasks
            .iter()
            .flat_map(Task::wanted_variables)
            .map(|(name, _)| name)
            .filter(|name| !flags.is_secret(name)),
    );
    let value = |name: &str| {
        Some((name.to_owned(), keys.profile.variables.get(OsStr::new(name))?.to_string_lossy().into_owned()))
    };
    let granted = BTreeMap::from_iter(wanted.into_iter().filter_map(value));
    let unasked =
        Vec::from_iter(granted.keys().filter(|name| keys.env.iter().all(|(own, _)| own != name.as_str())));
    if !unasked.is_empty() {
        let names = first_few(unasked, usize::MAX);
        let question = format!(
            "The tasks ask for your {names}. Let that into their machines? For a key, --secret is safer."
        );
        session
            .console
            .confirm(flags.consent, &format!("give the tasks your {names}"), || vec![Row::plain(question)])?;
    }
    Ok(granted)
}

fn prepare_task(
    session: &Session,
    args: &Eval,
    task: &Task,
    contestant: &Contestant,
) -> Result<(Throwaway, Prepared)> {
    if let Some(name) = &args.sandbox {
        let sandbox = session.open(name)?;
        let number = sandbox.resolve(&args.from, &TimeZone::system())?.id.number();
        return prepare(&session.engine, task, Base::Checkpoint(&sandbox, number), contestant);
    }
    let built = (task.files == Files::Built).then(|| dockerfile::build(&session.engine, task)).transpose()?;
    let options = built.as_ref().map_or_else(|| task.machine(), |built| built.options.clone());
    setup::prepare(session, &options, args.keys.consent)?;
    drop(built);
    prepare(&session.engine, task, Base::New(&options), contestant)
}

fn gather(session: &Session, run: &Run, refused: Vec<Refused>) -> Result<u8> {
    let tell = |task: &str, trial: &Trial| describe(session, (!run.is_single).then_some(task), trial);
    let evaluations = run.gather(&session.engine, &session.remotes().open(Some(&run.remote))?, &tell)?;
    let code = report(session, &evaluations, refused, run.is_single);
    if !session.console.is_json() {
        let (remote, id) = (&run.remote, run.id());
        session.console.aside(format!("`belay pull NAME --remote {remote}` fetches a trial, and `belay remote erase {remote} '{id}-*'` deletes them all"));
    }
    Ok(code)
}

fn report(session: &Session, evaluations: &[Evaluation], refused: Vec<Refused>, is_single: bool) -> u8 {
    let console = &session.console;
    let total = |count: fn(&Evaluation) -> usize| evaluations.iter().map(count).sum::<usize>();
    let (passed, trials) = (total(|own| own.passed), total(|own| own.trials.len()));
    let value = match evaluations {
        [only] if is_single => json!(only),
        _ => {
            json!({"tasks": evaluations, "refused": refused, "passed": passed, "contaminated": total(|own| own.contaminated), "errors": total(|own| own.errors)})
        }
    };
    console.result(&value, || {
        for Evaluation { task, trials, passed, contaminated, errors } in evaluations {
            let others = [(*contaminated, "contaminated"), (*errors, "without a reward")]
                .into_iter()
                .filter(|(number, _)| *number > 0);
            let others = String::from_iter(others.map(|(number, what)| format!(", and {number} {what}")));
            console.say(format!("{task}: {passed} of {} passed{others}", count(trials.len(), "trial")));
        }
        if !is_single {
            let skipped = (!refused.is_empty())
                .then(|| format!("; not run: {}", first_few(refused.iter().map(|own| &own.task), 20)));
            console.say(format!(
                "in all, {passed} of {} passed{}",
                count(trials, "trial"),
                skipped.unwrap_or_default()
            ));
        }
    });
    (!refused.is_empty()).into()
}

/// Runs in a pod, and prints what it has pulled and pushed.
pub(super) fn work(session: &Session) -> Result<()> {
    let profile = environment::profile()?;
    let variable = |name: &str| profile.variable(name).and_then(OsStr::to_str).map(str::to_owned);
    let (orders, index) = variable(kubernetes::ORDERS_VARIABLE)
        .zip(variable("JOB_COMPLETION_INDEX").and_then(|text| text.parse().ok()))
        .ok_or_else(|| Error::usage("this runs in the pods of `belay eval --kubernetes`"))?;
    let transfers = kubernetes::work(&session.remotes(), &orders, index, profile)?;
    session.console.say(json!(transfers).to_string());
    Ok(())
}

fn describe(session: &Session, task: Option<&str>, trial: &Trial) {
    if session.console.is_json() {
        return;
    }
    let (console, palette) = (&session.console, &session.console.palette);
    let role = match trial.outcome {
        TrialOutcome::Passed => Role::Added,
        TrialOutcome::Failed => Role::Removed,
        _ => Role::Warning,
    };
    let facts = format!("  reward {}, {}", trial.reward, duration(trial.duration_ms as f64));
    console.line(
        Row::plain(format!(
            "{}trial {} ",
            task.map(|name| format!("{name}, ")).unwrap_or_default(),
            trial.trial
        ))
        .and(trial.outcome.to_string(), palette[role])
        .and(facts, palette[Role::Dim]),
    );
    let last = |output: &str| output.lines().last().map(|line| format!(": {line}")).unwrap_or_default();
    let refused = trial.connections.iter().filter(|contact| !contact.allowed);
    let remarks = [
        trial.contamination.clone(),
        trial.error.clone(),
        match trial.agent_exit_code {
            _ if trial.timed_out => Some("the agent ran out of time".to_owned()),
            Some(code @ 1..) => Some(format!("the agent exited with {code}{}", last(&trial.agent_output))),
            _ => None,
        },
        (matches!(trial.outcome, TrialOutcome::Failed | TrialOutcome::Error)
            && !trial.verifier_output.is_empty())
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
