//! One attempt at a task: the agent runs first, and the verifier only after the agent has ended.

use std::path::Path;
use std::time::Instant;

use belay_backends::tar_stream::pack_host;
use belay_base::error::{Context, Result};
use belay_base::names::SandboxName;
use belay_catalog::contacts::Contact;
use belay_engine::collect_output::exec_unattended;
use belay_engine::throwaway::Throwaway;
use belay_history::access::ThrowawaySettings;
use belay_net::policy::Policy;
use belay_wire::trial::{DISTURBED, NO_REWARD, REPORT, TESTS};
use serde::Serialize;

use super::{RUN_SCRIPT, Start, contamination, shell};
use crate::findings::Finding;
use crate::review::findings_of;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum TrialOutcome {
    Passed,
    Failed,
    /// The agent could have copied the answer, so the verifier's result means nothing.
    Contaminated,
}

#[derive(Clone, Debug, Serialize)]
pub struct Trial {
    /// The trial's number, counted from 1.
    pub trial: u32,
    pub outcome: TrialOutcome,
    /// The verifier's score. A trial passes with 1 or more.
    pub reward: f64,
    pub contamination: Option<String>,
    pub agent_exit_code: Option<i32>,
    pub timed_out: bool,
    /// The last lines of the agent's output, with credentials masked. `verifier_output` has the same for the verifier.
    pub agent_output: String,
    pub verifier_output: String,
    pub connections: Vec<Contact>,
    /// What the review finds in the agent's runs.
    pub findings: Vec<Finding>,
    pub duration_ms: u64,
    /// The name of the trial's machine, if the machine was kept.
    pub sandbox: Option<SandboxName>,
}

impl Start<'_> {
    pub(super) fn trial(&self, number: u32, keep: bool) -> Result<Trial> {
        let (task, started, reporter) = (self.task, Instant::now(), &self.machine.engine.reporter);
        let machine = Throwaway::fork(
            &self.machine,
            "trial",
            self.checkpoint,
            ThrowawaySettings::new(task.agent.policy.clone()).freezing_agents(),
        )?;
        reporter.step(&format!("trial {number}: the agent works"), 0, None)?;
        let (finished, printed) =
            exec_unattended(&machine, &self.agent, task.instruction.as_bytes(), task.agent.time_limit)?;
        // Close the network, so that programs the agent left running cannot use the verifier's network access early.
        machine.impose(&Policy::default())?;
        reporter.step(&format!("trial {number}: the verifier works"), 0, None)?;
        let read = contamination::command_that_read(&machine, &task.answers)?
            .map(|line| format!("the agent read the answer with `{line}`"));
        let (reward, verifier_output) = self.verify(&machine)?;
        let contamination = self.leak.clone().or(read);
        Ok(Trial {
            trial: number,
            outcome: match contamination {
                Some(_) => TrialOutcome::Contaminated,
                None if reward >= 1.0 => TrialOutcome::Passed,
                None => TrialOutcome::Failed,
            },
            reward,
            contamination,
            agent_exit_code: finished.exit_code,
            timed_out: printed.timed_out,
            agent_output: printed.ending(),
            verifier_output,
            connections: machine.contacts()?,
            findings: findings_of(&machine)?,
            duration_ms: started.elapsed().as_millis() as u64,
            sandbox: keep.then(|| machine.keep()).transpose()?,
        })
    }

    /// Runs the verifier, and returns the reward and the last lines of output. Without a reward file, the exit code
    /// decides the reward.
    fn verify(&self, machine: &Throwaway) -> Result<(f64, String)> {
        let (task, mut tests) = (self.task, tar::Builder::new(Vec::new()));
        let source = task.directory.join("tests").canonicalize();
        let packed = source
            .and_then(|source| pack_host(&mut tests, &source, Path::new("."), &*machine.engine.reporter));
        let tests = packed.and_then(|()| tests.into_inner()).doing("read the task's tests")?;
        machine.impose(&task.verifier.policy)?;
        let script = format!("cd -- \"$1\" && {{ {RUN_SCRIPT} {TESTS}/test.sh; }}");
        let workdir = task.workdir.as_deref().unwrap_or(Path::new("."));
        let (code, mut printed) = shell(machine, &task.verifier, &script, workdir, Some(&tests))?;
        let report = printed.stdout.rfind(REPORT).map(|start| printed.stdout.split_off(start));
        let reward = match report.as_ref().and_then(|report| report[REPORT.len()..].lines().next()) {
            _ if printed.timed_out => Ok(0.0),
            Some(NO_REWARD) => Ok(f64::from(code == Some(0))),
            Some(DISTURBED) => {
                Err("a program that the agent left running has removed the verifier's directories")
            }
            Some(file) => {
                let text = hex::decode(file).ok().and_then(|bytes| String::from_utf8(bytes).ok());
                text.and_then(|text| reward_in(text.trim())).ok_or("the reward file holds no number")
            }
            None => Err("the verifier did not end properly"),
        };
        let remark = reward.err().map(|problem| format!("\nbelay: {problem}")).unwrap_or_default();
        Ok((reward.unwrap_or(0.0), printed.ending() + &remark))
    }
}

/// Parses a reward file: a number, or a JSON object. From an object, takes `reward` or else the lowest number.
fn reward_in(text: &str) -> Option<f64> {
    match serde_json::from_str(text) {
        Ok(serde_json::Value::Object(named)) => match named.get("reward") {
            Some(reward) => reward.as_f64(),
            None => named.values().filter_map(serde_json::Value::as_f64).reduce(f64::min),
        },
        _ => text.parse().ok().filter(|reward: &f64| reward.is_finite()),
    }
}

#[test]
fn a_reward_is_any_finite_number() {
    let texts = ["1.", "0.5", r#"{"a": 1, "b": 0.25}"#, "PASS", "inf"];
    assert_eq!(texts.map(reward_in), [Some(1.0), Some(0.5), Some(0.25), None, None]);
}
