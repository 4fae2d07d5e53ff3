//! Evaluates an agent on a [`task`]: one machine is prepared, and each [`trial`] runs in a fork of that machine.

use belay_agents::launch::equip;
use belay_agents::sign_in::RealCredentials;
use belay_backends::secrets::{self, NewSecret};
use belay_backends::supervised::control::stop;
use belay_base::ids::CheckpointNumber;
use belay_engine::checkpoint;
mod contamination;
mod task;
mod trial;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use belay_agents::known::{Agent, Profile};
use belay_backends::program::Exec;
use belay_backends::supervised::programs;
use belay_backends::tar_stream::through_pipe;
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::path::TreePath;
use belay_engine::collect_output::{Printed, exec_unattended};
use belay_engine::exec::shown_line;
use belay_engine::throwaway::Throwaway;
use belay_engine::transfer::copy_in;
use belay_history::access::ThrowawaySettings;
use belay_history::garbage::collect_garbage;
use belay_history::sandbox::{Engine, Sandbox};
use belay_image::kernel::GUEST;
use belay_image::tar_header::header;
use belay_store::Rewrite;
use belay_wire::trial::{RUN_AGENT, RUN_VERIFIER};
use serde::Serialize;
pub use task::Task;
pub use trial::{Trial, TrialOutcome};

use self::task::Phase;

/// Where a task's `environment` directory is copied to in the machine, while its setup script runs.
const ENVIRONMENT: &str = "/environment";
/// Where the agent is copied to in the machine, if the agent is a script from the host.
const AGENT: &str = "/opt/belay-agent";
/// A copy of the current guest program, which starts the agent and the verifier. The guest program in a saved machine
/// may be older.
const STARTER: &str = "/opt/belay-trial/start";
const PLACEHOLDER: &str = "{instruction}";

/// The agent to evaluate, and how to run it.
#[derive(Clone)]
pub struct Contestant {
    pub argv: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    /// A file of the host to run in place of `argv[0]`.
    pub script: Option<PathBuf>,
    pub profile: Profile,
    pub secrets: Vec<NewSecret>,
    pub real_credentials: RealCredentials,
    pub trials: u32,
    /// A machine and one of its checkpoints to start from, instead of the task's own machine.
    pub from: Option<(Sandbox, CheckpointNumber)>,
    /// Whether to keep each trial's machine, stopped.
    pub keep: bool,
}

impl Contestant {
    pub fn new(argv: Vec<OsString>, profile: Profile) -> Self {
        Self {
            argv,
            env: Vec::new(),
            script: None,
            profile,
            secrets: Vec::new(),
            real_credentials: RealCredentials::None,
            trials: 1,
            from: None,
            keep: false,
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Evaluation {
    pub task: String,
    pub trials: Vec<Trial>,
    pub passed: usize,
    pub contaminated: usize,
}

/// What all trials start from.
struct Start<'a> {
    task: &'a Task,
    machine: Throwaway,
    checkpoint: CheckpointNumber,
    agent: Exec,
    /// Says where the answer can be found before the agent starts, if anywhere.
    leak: Option<String>,
}

pub fn evaluate(
    engine: &Engine,
    task: &Task,
    contestant: &Contestant,
    on_trial: &dyn Fn(&Trial),
) -> Result<Evaluation> {
    let run = |start: Start| {
        (1..=contestant.trials)
            .map(|number| start.trial(number, contestant.keep).inspect(on_trial))
            .collect::<Result<Vec<_>>>()
    };
    let trials = prepare(engine, task, contestant).and_then(run)?;
    collect_garbage(engine, Rewrite::WhereWorthwhile)?;
    let count = |outcome| trials.iter().filter(|trial| trial.outcome == outcome).count();
    Ok(Evaluation {
        task: task.directory.file_name().unwrap_or_default().to_string_lossy().into_owned(),
        passed: count(TrialOutcome::Passed),
        contaminated: count(TrialOutcome::Contaminated),
        trials,
    })
}

fn prepare<'a>(engine: &Engine, task: &'a Task, contestant: &Contestant) -> Result<Start<'a>> {
    let throwaway = ThrowawaySettings::new(task.setup.policy.clone()).freezing_agents();
    let machine = match &contestant.from {
        Some((sandbox, _)) if !sandbox.capabilities().saves_system_files => {
            let message = format!(
                "{} is a folder, in which no network policy can be enforced and no verifier hidden",
                sandbox.name()
            );
            return Err(
                Error::new(ErrorKind::Task, message).with_hint("give a machine, or leave --sandbox out")
            );
        }
        Some((sandbox, number)) => Throwaway::fork(sandbox, "eval", *number, throwaway)?,
        None => Throwaway::create(engine, "eval", task.machine()?, throwaway)?,
    };
    engine.reporter.step("setting the task up", 0, None)?;
    set_up(&machine, task)?;
    let mut argv = contestant.argv.clone();
    argv.iter_mut()
        .filter(|word| *word == PLACEHOLDER)
        .for_each(|word| *word = task.instruction.clone().into());
    if let (Some(script), Some(program)) = (&contestant.script, argv.first_mut()) {
        *program =
            copy_in(&machine, script, &TreePath::machine_root().join(&AGENT[1..]), true)?.to_string().into();
    }
    contestant.secrets.iter().try_for_each(|secret| secrets::add(&machine, secret).map(drop))?;
    let mut agent =
        equip(&machine, &argv, &contestant.profile, contestant.real_credentials).map_err(|error| {
            match Agent::of_command(&argv) {
                Some(_) if error.kind() == ErrorKind::MissingTool => error.with_hint(
                    "[environment] must have npm among its packages, and let it reach its registry",
                ),
                _ => error,
            }
        })?;
    // `equip` saw these variables through the profile, so any value that it has set takes priority.
    let extra = Vec::from_iter(
        contestant.env.iter().filter(|(name, _)| agent.env.iter().all(|(own, _)| own != name)).cloned(),
    );
    secrets::warn_of_credentials(&machine, &extra)?;
    agent.env.splice(
        0..0,
        extra.into_iter().chain([("BELAY_INSTRUCTION".into(), task.instruction.clone().into())]),
    );
    (agent.workdir, agent.user) = (task.workdir.clone(), task.agent.user.clone());
    agent.title = Some(shown_line(&agent.argv));
    agent.argv.splice(0..0, [STARTER.into(), RUN_AGENT.into()]);
    install_starter(&machine).doing("prepare the machine")?;
    let checkpoint = checkpoint::checkpoint(&machine, None)?.id.number();
    stop(&machine)?;
    let leak = contamination::file_with(&machine, checkpoint, &task.answers, Vec::new())?;
    Ok(Start {
        task,
        checkpoint,
        agent,
        leak: leak.map(|path| format!("the answer is in {path} before the agent starts")),
        machine,
    })
}

fn install_starter(machine: &Sandbox) -> std::io::Result<()> {
    let pack = |pipe: &mut _| {
        let mut header = header(tar::EntryType::Regular, 0o755, GUEST.len() as u64);
        tar::Builder::new(pipe).append_data(&mut header, &STARTER[1..], GUEST)
    };
    through_pipe(pack, |archive| programs::unpack(machine, archive, &TreePath::machine_root()))
}

fn set_up(machine: &Sandbox, task: &Task) -> Result<()> {
    let (source, workdir) =
        (task.directory.join("environment"), task.workdir.as_deref().unwrap_or(Path::new(".")));
    let has_script = source.join("setup.sh").exists();
    if has_script {
        copy_in(machine, &source, &machine.path(Path::new(ENVIRONMENT))?, false)?;
    } else if task.workdir.is_none() {
        return Ok(());
    }
    let run = format!("cd {ENVIRONMENT} && {{ {} ./setup.sh; }} && rm -rf {ENVIRONMENT}", RUN_SCRIPT);
    let script = format!("mkdir -p -- \"$1\" && {}", if has_script { &run } else { "true" });
    let (code, printed) = shell(machine, &task.setup, &script, workdir, None)?;
    if code == Some(0) {
        return Ok(());
    }
    let said = printed.ending().lines().last().unwrap_or("it printed nothing").to_owned();
    Err(Error::new(ErrorKind::Task, format!("the task's environment/setup.sh failed: {said}")))
}

/// A shell prefix that runs the script named after it, even if the script is not executable or has no `#!` line.
const RUN_SCRIPT: &str = r#"run() { chmod +x "$1" && "$1"; }; run"#;

/// Runs `script` as root, with `argument` as `$1`. Given `tests`, a tar archive, the script runs as the verifier.
fn shell(
    machine: &Sandbox,
    phase: &Phase,
    script: &str,
    argument: &Path,
    tests: Option<&[u8]>,
) -> Result<(Option<i32>, Printed)> {
    let starter = tests.iter().flat_map(|_| [STARTER, RUN_VERIFIER]);
    let argv = starter.chain(["sh", "-c", script, "sh"]).map(OsString::from).chain([argument.into()]);
    let exec = Exec { checkpoint: false, user: Some("0".to_owned()), ..Exec::new(argv) };
    let (finished, printed) = exec_unattended(machine, &exec, tests.unwrap_or_default(), phase.time_limit)?;
    machine.engine.reporter.check_cancelled().map(|()| (finished.exit_code, printed))
}
