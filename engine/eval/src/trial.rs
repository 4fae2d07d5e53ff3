//! One attempt at a task: the agent runs first, and the verifier only after the agent has ended.

use std::sync::Arc;
use std::time::{Duration, Instant};

use belay_agents::launch::equip;
use belay_backends::machine::spec::MachineSpec;
use belay_backends::program::Exec;
use belay_backends::secrets;
use belay_backends::supervised::control::stop;
use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::progress::Silent;
use belay_catalog::contacts::Contact;
use belay_catalog::kinship::Attempt;
use belay_engine::checkpoint;
use belay_engine::collect_output::exec_unattended;
use belay_engine::exec::shown_line;
use belay_engine::throwaway::Throwaway;
use belay_history::access::ThrowawaySettings;
use belay_history::garbage::collect_garbage;
use belay_net::policy::Policy;
use belay_review::findings::Finding;
use belay_review::review::findings_of;
use belay_store::Rewrite;
use belay_wire::trial::{DISTURBED, LOGS, NO_REWARD, REPORT, RUN_AGENT, RUN_VERIFIER, TESTS, VERIFIER_USER};
use serde::{Deserialize, Serialize};

use crate::contamination;
use crate::prepare::{Keys, Prepared, STARTER, as_user, shell};
use crate::task::{Healthcheck, seconds};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum TrialOutcome {
    Passed,
    Failed,
    /// The agent could have copied the answer, so the verifier's result means nothing.
    Contaminated,
    /// There is no reward, so it is not known how the agent did.
    #[default]
    Error,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Trial {
    /// The trial's number, counted from 1.
    pub trial: u32,
    pub outcome: TrialOutcome,
    /// The verifier's score. A trial passes with 1 or more.
    pub reward: f64,
    pub contamination: Option<String>,
    /// Why there is no reward.
    pub error: Option<String>,
    pub agent_exit_code: Option<i32>,
    pub timed_out: bool,
    /// The last lines of the agent's output, with credentials masked. `verifier_output` has the same for the verifier.
    pub agent_output: String,
    pub verifier_output: String,
    pub connections: Vec<Contact>,
    /// What the review finds in the agent's runs.
    pub findings: Vec<Finding>,
    pub duration_ms: u64,
    /// The name of the trial's machine if that was kept: in this store, or after a run on Kubernetes at the remote.
    pub sandbox: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Evaluation {
    pub task: String,
    pub trials: Vec<Trial>,
    pub passed: usize,
    pub contaminated: usize,
    pub errors: usize,
}

impl Evaluation {
    pub fn new(task: &str, trials: Vec<Trial>) -> Self {
        let count = |outcome| trials.iter().filter(|trial| trial.outcome == outcome).count();
        let [passed, contaminated, errors] =
            [TrialOutcome::Passed, TrialOutcome::Contaminated, TrialOutcome::Error].map(count);
        Self { task: task.to_owned(), trials, passed, contaminated, errors }
    }
}

/// What all trials start from: the prepared machine, with its services running and its agent signed in.
pub(crate) struct Start<'a> {
    prepared: &'a Prepared,
    keys: &'a Keys,
    machine: Throwaway,
    checkpoint: CheckpointNumber,
    agent: Exec,
    /// Says where the answer can be found before the agent starts, if anywhere.
    leak: Option<String>,
}

/// Runs the trials on this host, one after another. With `keep`, each one's machine stays, stopped.
pub fn run_trials(
    (machine, prepared): (Throwaway, Prepared),
    keys: &Keys,
    (count, keep): (u32, bool),
    on_trial: &dyn Fn(&Trial),
) -> Result<Evaluation> {
    let (engine, start) = (machine.engine.clone(), Start::new(machine, &prepared, keys)?);
    let trials =
        (1..=count).map(|number| start.trial(number, keep).inspect(on_trial)).collect::<Result<_>>()?;
    drop(start);
    collect_garbage(&engine.with_reporter(Arc::new(Silent)), Rewrite::WhereWorthwhile)?;
    Ok(Evaluation::new(&prepared.task.name, trials))
}

impl<'a> Start<'a> {
    pub(crate) fn new(machine: Throwaway, prepared: &'a Prepared, keys: &'a Keys) -> Result<Self> {
        let task = &prepared.task;
        keys.add_secrets(&machine)?;
        start_services(&machine, prepared, keys)?;
        let mut agent = equip(&machine, &prepared.argv, &keys.profile, keys.real_credentials)?;
        // `equip` saw these variables through the profile, so any value that it has set takes priority.
        let mut extra = [keys.variables(&machine, task, &task.agent)?, keys.env.clone()].concat();
        extra.retain(|(name, _)| agent.env.iter().all(|(own, _)| own != name));
        secrets::warn_of_credentials(
            &machine,
            &[&extra[..], &keys.variables(&machine, task, &task.verifier)?].concat(),
        )?;
        agent.env.splice(
            0..0,
            extra.into_iter().chain([("BELAY_INSTRUCTION".into(), task.instruction.clone().into())]),
        );
        (agent.workdir, agent.user) = (task.workdir.clone(), task.agent.user.clone());
        agent.title = Some(shown_line(&agent.argv));
        agent.argv.splice(0..0, [STARTER.into(), RUN_AGENT.into()]);
        let checkpoint = checkpoint::checkpoint(&machine, None)?.id.number();
        stop(&machine)?;
        let leak = contamination::file_with(&machine, checkpoint, &task.answers, Vec::new())?;
        Ok(Self {
            prepared,
            keys,
            checkpoint,
            agent,
            leak: leak.map(|path| format!("the answer is in {path} before the agent starts")),
            machine,
        })
    }

    pub(crate) fn trial(&self, number: u32, keep: bool) -> Result<Trial> {
        let (task, started, reporter) = (&self.prepared.task, Instant::now(), &self.machine.engine.reporter);
        let settings = ThrowawaySettings::new(task.agent.network.policy()?).freezing_agents();
        let machine = Throwaway::fork(&self.machine, "trial", self.checkpoint, settings)?;
        reporter.step(&format!("trial {number}: the agent works"), 0, None)?;
        let (finished, printed) =
            exec_unattended(&machine, &self.agent, task.instruction.as_bytes(), task.agent.time_limit())?;
        // Close the network, so that programs the agent left running cannot use the verifier's network access early.
        machine.impose(&Policy::default())?;
        reporter.step(&format!("trial {number}: the verifier works"), 0, None)?;
        let read = contamination::command_that_read(&machine, &task.answers)?
            .map(|line| format!("the agent read the answer with `{line}`"));
        for own in &task.collect {
            let model =
                as_user(own.user().as_deref(), self.keys.variables(&machine, task, &task.environment)?);
            shell(&machine, (&own.command, task.directory_inside()), model, (&[], seconds(own.timeout_sec)))?;
        }
        let ((reward, verifier_output), contamination) = (self.verify(&machine)?, self.leak.clone().or(read));
        // 126 and 127 say that a command could not be run, which tells nothing of how well an agent works.
        let not_started = matches!(finished.exit_code, Some(126 | 127)).then(|| {
            format!("the agent could not be run: {}", printed.ending().lines().last().unwrap_or_default())
        });
        let reward = match not_started {
            Some(why) if !matches!(reward, Ok(1.0..)) => Err(why),
            _ => reward,
        };
        let trial = Trial {
            trial: number,
            outcome: match reward {
                _ if contamination.is_some() => TrialOutcome::Contaminated,
                Ok(1.0..) => TrialOutcome::Passed,
                Ok(_) => TrialOutcome::Failed,
                Err(_) => TrialOutcome::Error,
            },
            error: reward.clone().err(),
            reward: reward.unwrap_or(0.0),
            contamination,
            agent_exit_code: finished.exit_code,
            timed_out: printed.timed_out,
            agent_output: printed.ending(),
            verifier_output,
            connections: machine.contacts()?,
            findings: findings_of(&machine)?,
            duration_ms: started.elapsed().as_millis() as u64,
            sandbox: None,
        };
        let result = trial
            .contamination
            .clone()
            .or(trial.error.clone())
            .unwrap_or_else(|| format!("reward {}", trial.reward));
        let attempt = Attempt {
            passed: Some(trial.outcome == TrialOutcome::Passed),
            remark: format!("{}, trial {number}: {result}", task.name),
        };
        machine.write(|rows| rows.set_attempt(Some(&attempt)))?;
        Ok(Trial { sandbox: keep.then(|| machine.keep()).transpose()?.map(|name| name.to_string()), ..trial })
    }

    /// Runs the verifier. Returns the reward or why there is none, and the last lines of output.
    fn verify(&self, machine: &Throwaway) -> Result<(Result<f64, String>, String)> {
        let Prepared { task, tests, verifier, .. } = self.prepared;
        machine.impose(&task.verifier.network.policy()?)?;
        let ids = Vec::from_iter(
            [verifier.user.uid, verifier.user.gid].iter().chain(&verifier.user.groups).map(u32::to_string),
        );
        let own = [("HOME", &verifier.home), ("USER", &verifier.name), (VERIFIER_USER, &ids.join(","))]
            .map(|(name, value)| (name.into(), value.into()));
        let model =
            as_user(Some("0"), [own.into(), self.keys.variables(machine, task, &task.verifier)?].concat());
        let model = Exec { argv: vec![STARTER.into(), RUN_VERIFIER.into()], ..model };
        let line = format!("{TESTS}/test.sh");
        let (_, mut printed) =
            shell(machine, (&line, task.directory_inside()), model, (tests, task.verifier.time_limit()))?;
        let report = printed.stdout.rfind(REPORT).map(|start| printed.stdout.split_off(start));
        let reward =
            match report.as_ref().and_then(|report| report[REPORT.len()..].lines().next().or(Some(""))) {
                _ if printed.timed_out => Err("the verifier ran out of time".to_owned()),
                Some(NO_REWARD) => Err(format!("the verifier wrote no reward.json or reward.txt in {LOGS}")),
                Some(DISTURBED) => {
                    Err("a program that the agent left running has removed the verifier's directories"
                        .to_owned())
                }
                Some(file) => {
                    let text = hex::decode(file).ok().and_then(|bytes| String::from_utf8(bytes).ok());
                    text.and_then(|text| reward_in(text.trim()))
                        .ok_or_else(|| "the reward file holds no number".to_owned())
                }
                None => Err("the verifier did not end properly".to_owned()),
            };
        Ok((reward, printed.ending()))
    }
}

/// Starts the image's entry point as Harbor does, and waits for the task's health check.
fn start_services(machine: &Throwaway, Prepared { task, .. }: &Prepared, keys: &Keys) -> Result<()> {
    let (entrypoint, env) = (
        &MachineSpec::of(machine)?.image.defaults.entrypoint,
        keys.variables(machine, task, &task.environment)?,
    );
    if !entrypoint.is_empty() {
        let argv = entrypoint.iter().map(String::as_str).chain(["sh", "-c", "sleep infinity"]);
        exec_unattended(
            machine,
            &Exec { detach: true, checkpoint: false, env: env.clone(), ..Exec::new(argv) },
            &[],
            Duration::MAX,
        )?;
    }
    let Some(Healthcheck {
        command,
        interval_sec,
        timeout_sec,
        start_period_sec,
        start_interval_sec,
        retries,
    }) = &task.healthcheck
    else {
        return Ok(());
    };
    let (started, mut failures) = (Instant::now(), 0);
    loop {
        let is_starting = started.elapsed() < seconds(*start_period_sec);
        let (code, printed) = shell(
            machine,
            (command, task.directory_inside()),
            as_user(None, env.clone()),
            (&[], seconds(*timeout_sec)),
        )?;
        failures += u32::from(!is_starting);
        if code == Some(0) {
            return Ok(());
        } else if !is_starting && failures >= *retries {
            let said = printed.ending().lines().last().map(|line| format!(": {line}")).unwrap_or_default();
            return Err(Error::new(
                ErrorKind::Task,
                format!("the task's healthcheck failed {failures} times{said}"),
            ));
        }
        let (failed, pause) =
            (Instant::now(), seconds(if is_starting { *start_interval_sec } else { *interval_sec }));
        while failed.elapsed() < pause {
            machine.engine.reporter.step("waiting for the task's healthcheck", 0, None)?;
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

/// Parses a reward file: a number, or a JSON object. From an object, takes `reward` or else the lowest number.
fn reward_in(text: &str) -> Option<f64> {
    match serde_json::from_str(text) {
        Ok(serde_json::Value::Object(named)) => {
            let number = |value: &serde_json::Value| value.as_f64().or(value.as_bool().map(f64::from));
            let all = named.values().map(number).collect::<Option<Vec<_>>>()?;
            named.get("reward").and_then(number).or(all.into_iter().reduce(f64::min))
        }
        _ => text.parse().ok().filter(|reward: &f64| reward.is_finite()),
    }
}

#[test]
fn a_reward_is_any_finite_number() {
    let texts = ["1.", "0.5", r#"{"a": 1, "b": 0.25}"#, r#"{"a": 1, "b": "no"}"#, "PASS", "inf"];
    assert_eq!(texts.map(reward_in), [Some(1.0), Some(0.5), Some(0.25), None, None, None]);
}
