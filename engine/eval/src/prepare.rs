//! Makes the machine that a task's trials start from. What is done here is done once, and holds no key of the agent's.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use belay_agents::known::Profile;
use belay_agents::launch::install;
use belay_agents::sign_in::RealCredentials;
use belay_backends::machine::options::MachineOptions;
use belay_backends::machine::spec::MachineSpec;
use belay_backends::program::Exec;
use belay_backends::secrets::{self, NewSecret};
use belay_backends::supervised::programs;
use belay_backends::tar_stream::{pack_host, through_pipe};
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_engine::collect_output::{Printed, exec_unattended};
use belay_engine::throwaway::Throwaway;
use belay_engine::transfer::copy_in;
use belay_history::access::ThrowawaySettings;
use belay_history::sandbox::{Engine, Sandbox};
use belay_history::view::Moment;
use belay_image::account::Account;
use belay_image::guest::guest_program;
use belay_image::tar_header::header;
use serde::{Deserialize, Serialize};

use crate::task::{Files, Phase, Task, variable_in};

/// Where a task's `environment` directory is copied to in the machine, while it is being used.
const ENVIRONMENT: &str = "/environment";
/// Where the agent is copied to in the machine, if the agent is a script from the host.
const AGENT: &str = "/opt/belay-agent";
/// A copy of the current guest program, which starts the agent and the verifier. The guest program in a saved machine may be
/// older.
pub(crate) const STARTER: &str = "/opt/belay-trial/start";
const PLACEHOLDER: &str = "{instruction}";
/// Runs the shell line `$2` in the directory `$1`: with bash as Harbor does, if the image has it.
pub(crate) const IN_SHELL: &str = r#"cd -- "$1" && exec "$(command -v bash || echo sh)" -c "$2""#;

/// The agent to evaluate.
#[derive(Clone)]
pub struct Contestant {
    pub argv: Vec<OsString>,
    /// A file of the host to run in place of `argv[0]`.
    pub script: Option<PathBuf>,
    pub keys: Keys,
}

/// What a trial gets from the user's own environment.
#[derive(Clone)]
pub struct Keys {
    /// The agent's extra variables.
    pub env: Vec<(OsString, OsString)>,
    pub profile: Profile,
    pub secrets: Vec<NewSecret>,
    pub real_credentials: RealCredentials,
    /// The variables that tasks have asked for, and that the user has let them have.
    pub granted: BTreeMap<String, String>,
}

/// What a task's machine is made from.
pub enum Base<'a> {
    New(&'a MachineOptions),
    Checkpoint(&'a Sandbox, CheckpointNumber),
}

/// All that a trial needs besides the prepared machine and the keys.
#[derive(Serialize, Deserialize)]
pub struct Prepared {
    pub task: Task,
    pub argv: Vec<OsString>,
    /// The directory `tests`, as a tar archive.
    #[serde(skip)]
    pub tests: Vec<u8>,
    pub verifier: Account,
    /// Whether programs were running when it was prepared, so that booting its disk would not give the same machine.
    pub needs_memory: bool,
}

impl Keys {
    pub(crate) fn add_secrets(&self, machine: &Sandbox) -> Result<()> {
        self.secrets.iter().try_for_each(|secret| secrets::add(machine, secret).map(drop))
    }

    /// The variables of `[environment]`, and over them those of `phase`. A secret stands for its placeholder.
    pub(crate) fn variables(
        &self,
        machine: &Sandbox,
        task: &Task,
        phase: &Phase,
    ) -> Result<Vec<(OsString, OsString)>> {
        let secrets = machine.current()?.access()?.secrets.clone();
        let fill = |(name, value): (&String, &String)| {
            let Some((wanted, default)) = variable_in(value) else { return Ok((name.into(), value.into())) };
            let placeholder =
                secrets.variables().find(|own| own.variable == wanted).map(|own| &own.placeholder);
            let given = placeholder.or(self.granted.get(wanted)).map(String::as_str).or(default);
            given.map(|value| (name.into(), value.into())).ok_or_else(|| {
                Error::new(ErrorKind::Task, format!("{} needs the variable {wanted}", task.name))
            })
        };
        BTreeMap::from_iter(task.environment.env.iter().chain(&phase.env)).into_iter().map(fill).collect()
    }
}

/// Runs a shell line in `directory`, outside of any checkpoint.
pub(crate) fn shell(
    machine: &Sandbox,
    (line, directory): (&str, &Path),
    model: Exec,
    (input, limit): (&[u8], Duration),
) -> Result<(Option<i32>, Printed)> {
    let words =
        ["sh", "-c", IN_SHELL, "sh"].map(OsString::from).into_iter().chain([directory.into(), line.into()]);
    let exec = Exec {
        argv: model.argv.iter().cloned().chain(words).collect(),
        title: Some(line.to_owned()),
        checkpoint: false,
        ..model
    };
    let (finished, printed) = exec_unattended(machine, &exec, input, limit)?;
    machine.engine.reporter.check_cancelled().map(|()| (finished.exit_code, printed))
}

/// The model of a command for [`shell`], whose `argv` is what comes before the shell.
pub(crate) fn as_user(user: Option<&str>, env: Vec<(OsString, OsString)>) -> Exec {
    Exec { user: user.map(str::to_owned), env, ..Exec::new([""; 0]) }
}

impl Task {
    pub(crate) fn directory_inside(&self) -> &Path {
        self.workdir.as_deref().unwrap_or(Path::new("."))
    }
}

pub fn prepare(
    engine: &Engine,
    task: &Task,
    base: Base,
    contestant: &Contestant,
) -> Result<(Throwaway, Prepared)> {
    let throwaway = ThrowawaySettings::new(task.environment.network.policy()?).freezing_agents();
    let machine = match base {
        Base::Checkpoint(sandbox, _) if !sandbox.capabilities().saves_system_files => {
            let message = format!(
                "{} is a {}, in which no network policy can be enforced and no verifier hidden",
                sandbox.name(),
                sandbox.kind()
            );
            return Err(
                Error::new(ErrorKind::Task, message).with_hint("give a machine, or leave --sandbox out")
            );
        }
        Base::Checkpoint(sandbox, number) => Throwaway::fork(sandbox, "eval", number, throwaway)?,
        Base::New(options) => Throwaway::create(engine, "eval", options, throwaway)?,
    };
    engine.reporter.step("setting the task up", 0, None)?;
    contestant.keys.add_secrets(&machine)?;
    set_up(&machine, task, &contestant.keys)?;
    let needs_memory = !machine.view(Moment::Now)?.into_processes().is_empty();

    let mut argv = contestant.argv.clone();
    argv.iter_mut()
        .filter(|word| *word == PLACEHOLDER)
        .for_each(|word| *word = task.instruction.clone().into());
    if let (Some(script), Some(program)) = (&contestant.script, argv.first_mut()) {
        *program =
            copy_in(&machine, script, &TreePath::machine_root().join(&AGENT[1..]), true)?.to_string().into();
        // The agent may run as any user.
        shell(
            &machine,
            (&format!("chmod -R a+rx {AGENT}"), Path::new("/")),
            as_user(Some("0"), Vec::new()),
            (&[], Duration::MAX),
        )?;
    }
    install(&machine, &argv)?;
    install_starter(&machine).doing("prepare the machine")?;

    let usual = || Ok(MachineSpec::of(&machine)?.image.defaults.account.clone());
    let verifier = task
        .verifier
        .user
        .as_ref()
        .map_or_else(usual, |user| Account::find(&machine.files(Moment::Now)?, user))?;
    let mut tests = tar::Builder::new(Vec::new());
    let packed = task
        .directory
        .join("tests")
        .canonicalize()
        .and_then(|source| pack_host(&mut tests, &source, Path::new("."), &*engine.reporter));
    let tests = packed.and_then(|()| tests.into_inner()).doing("read the task's tests")?;
    Ok((machine, Prepared { task: task.clone(), argv, tests, verifier, needs_memory }))
}

fn install_starter(machine: &Sandbox) -> std::io::Result<()> {
    let guest = guest_program()?;
    let pack = |pipe: &mut _| {
        let mut header = header(tar::EntryType::Regular, 0o755, guest.len() as u64);
        tar::Builder::new(pipe).append_data(&mut header, &STARTER[1..], guest)
    };
    through_pipe(pack, |archive| programs::unpack(machine, archive, &TreePath::machine_root()))
}

fn set_up(machine: &Sandbox, task: &Task, keys: &Keys) -> Result<()> {
    let workdir = belay_base::quoting::quote(belay_base::path::path_bytes(task.directory_inside()));
    let mut lines = vec![format!(
        "mkdir -p -- {workdir} /logs/agent /logs/artifacts && chmod 777 /logs/agent /logs/artifacts"
    )];
    lines.extend(match task.files {
        Files::Run => Some(format!("cd {ENVIRONMENT} && chmod +x setup.sh && ./setup.sh")),
        Files::Copied => Some(format!("cp -RP {ENVIRONMENT}/. {workdir}")),
        Files::Built | Files::Unused => None,
    });
    if lines.len() > 1 {
        copy_in(machine, &task.directory.join("environment"), &machine.path(Path::new(ENVIRONMENT))?, false)?;
        lines.push(format!("rm -rf {ENVIRONMENT}"));
    }
    let model = as_user(Some("0"), keys.variables(machine, task, &task.environment)?);
    let (code, printed) =
        shell(machine, (&lines.join(" && "), Path::new(".")), model, (&[], task.environment.time_limit()))?;
    if code == Some(0) {
        return Ok(());
    }
    let said = if printed.timed_out {
        "it ran out of time".to_owned()
    } else {
        printed.ending().lines().last().unwrap_or("it printed nothing").to_owned()
    };
    let what =
        if task.files == Files::Run { "the task's environment/setup.sh" } else { "setting the task up" };
    Err(Error::new(ErrorKind::Task, format!("{what} failed: {said}")))
}
