//! Reads a task's directory, which has the layout of a Harbor task. Keys that belay does not use are ignored.

use std::path::{Path, PathBuf};
use std::time::Duration;

use belay_backends::machine::options::MachineOptions;
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_net::policy::Policy;
use serde::Deserialize;

/// The shortest answer that is accepted, in bytes. Shorter text occurs on every machine by chance.
const MIN_ANSWER: usize = 8;
const PHASES: [&str; 3] = ["environment", "agent", "verifier"];
const NETWORK_KEYS: [&str; 3] = ["network_mode", "allowed_hosts", "allow_internet"];
const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(600);

pub struct Task {
    pub directory: PathBuf,
    pub instruction: String,
    pub answers: Vec<String>,
    pub options: MachineOptions,
    pub workdir: Option<PathBuf>,
    pub setup: Phase,
    pub agent: Phase,
    pub verifier: Phase,
}

#[derive(Clone)]
pub struct Phase {
    pub policy: Policy,
    pub time_limit: Duration,
    pub user: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Declared {
    answer: Option<Answers>,
    task: Section,
    metadata: Section,
    environment: Section,
    agent: Section,
    verifier: Section,
}

#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "an answer is a string, or a list of strings")]
enum Answers {
    One(String),
    Many(Vec<String>),
}

#[derive(Default, Deserialize)]
struct Section {
    answer: Option<Answers>,
    network_mode: Option<String>,
    allowed_hosts: Option<Vec<String>>,
    allow_internet: Option<bool>,
    #[serde(alias = "build_timeout_sec")]
    timeout_sec: Option<f64>,
    /// A user name or a numeric user id.
    user: Option<toml::Value>,
    docker_image: Option<String>,
    packages: Option<Vec<String>>,
    cpus: Option<u32>,
    memory_mb: Option<u32>,
    workdir: Option<PathBuf>,
    environment: Option<toml::Table>,
    #[serde(flatten)]
    others: toml::Table,
}

impl Task {
    /// Loads the task in `directory`. Refuses a task whose network policy belay could not enforce.
    pub fn load(directory: &Path) -> Result<Self> {
        let read = |name: &str| {
            let text = std::fs::read_to_string(directory.join(name))
                .doing(format_args!("read {}", directory.join(name).display()));
            let text = text
                .map_err(|error| error.with_hint("a task has task.toml, instruction.md and tests/test.sh"))?;
            Ok::<_, Error>(text.trim_start_matches('\u{feff}').to_owned())
        };
        let wrong = |why: String| {
            Error::new(ErrorKind::Task, format!("{}: {why}", directory.join("task.toml").display()))
        };
        let text = read("task.toml")?;
        let declared: Declared = toml::from_str(&text).map_err(|error| {
            let line = error.span().map_or(1, |span| text[..span.start].matches('\n').count() + 1);
            wrong(format!("line {line}: {}", error.message()))
        })?;
        let mut others: toml::Table = toml::from_str(&text).unwrap_or_default();
        others.retain(|key, _| !PHASES.contains(&key));
        if let Some(key) = network_key(&others) {
            return Err(wrong(format!("{key} cannot be enforced where it stands"))
                .with_hint("it belongs in [environment], [agent] or [verifier]"));
        }
        let (instruction, _) = (read("instruction.md")?, read("tests/test.sh")?);
        let Declared { answer, task, metadata, environment, agent, verifier } = declared;
        let answers = [answer, task.answer, metadata.answer, verifier.answer.clone()]
            .into_iter()
            .flatten()
            .flat_map(|answers| match answers {
                Answers::One(one) => vec![one],
                Answers::Many(many) => many,
            });
        let answers: Vec<String> = answers.map(|answer| answer.trim().to_owned()).collect();
        if answers.iter().any(|answer| answer.len() < MIN_ANSWER) {
            return Err(wrong(format!(
                "an answer of fewer than {MIN_ANSWER} bytes is on every machine by chance"
            ))
            .with_hint("declare a longer part of it, or none"));
        }
        let phase = |name: &str, section: &Section, baseline: Option<&Phase>| {
            section.phase(baseline).map_err(|why| {
                wrong(format!("[{name}] cannot be enforced: {why}"))
                    .with_hint("nothing was run, since the result would not mean what the task says")
            })
        };
        let setup = phase("environment", &environment, None)?;
        let defaults = MachineOptions::default();
        Ok(Self {
            agent: phase("agent", &agent, Some(&setup))?,
            verifier: phase("verifier", &verifier, Some(&setup))?,
            setup,
            directory: directory.canonicalize().doing("find the task")?,
            instruction,
            answers,
            workdir: environment.workdir,
            options: MachineOptions {
                image: environment.docker_image,
                packages: environment.packages.unwrap_or_default(),
                cpus: environment.cpus,
                memory_bytes: environment
                    .memory_mb
                    .map_or(defaults.memory_bytes, |megabytes| u64::from(megabytes) << 20),
                ..defaults
            },
        })
    }

    /// The options for creating the task's machine, when the caller supplies no machine.
    pub fn machine(&self) -> Result<&MachineOptions> {
        if self.options.image.is_none() && self.directory.join("environment/Dockerfile").exists() {
            return Err(Error::new(
                ErrorKind::Task,
                "the task's machine is a Dockerfile, which belay does not build",
            )
            .with_hint("build it and name it in docker_image, or give a machine with --sandbox"));
        }
        Ok(&self.options)
    }
}

/// The dotted path of the first network key in `table`, at any depth.
fn network_key(table: &toml::Table) -> Option<String> {
    table.iter().find_map(|(key, value)| {
        let tables = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let inner = tables.iter().filter_map(toml::Value::as_table).find_map(network_key);
        NETWORK_KEYS
            .contains(&key.as_str())
            .then(|| key.clone())
            .or(inner.map(|inner| format!("{key}.{inner}")))
    })
}

impl Section {
    fn phase(&self, baseline: Option<&Phase>) -> Result<Phase, String> {
        let is_about_network = |key: &&String| {
            ["network", "allow", "host", "internet"].iter().any(|word| key.to_lowercase().contains(word))
        };
        if let Some(key) =
            self.others.keys().find(is_about_network).cloned().or_else(|| network_key(&self.others))
        {
            return Err(format!("belay does not know the key {key}"));
        }
        if self.environment.is_some() {
            return Err(
                "it asks for a separate environment, and belay runs all phases in one machine".to_owned()
            );
        }
        let older = self.allow_internet.map(|is_allowed| if is_allowed { "public" } else { "no-network" });
        let public = ["public".to_owned()];
        let targets =
            match (self.network_mode.as_deref().or(older), self.allowed_hosts.as_deref().unwrap_or_default())
            {
                (Some(mode), _)
                    if older.is_some_and(|older| (older == "public") == (mode == "no-network"))
                        && mode != "allowlist" =>
                {
                    return Err("allow_internet and network_mode disagree".to_owned());
                }
                (Some("allowlist"), hosts) => Some(hosts),
                (Some("no-network"), []) => Some(&[][..]),
                (Some("public"), []) => Some(&public[..]),
                (None, []) if self.allowed_hosts.is_none() => baseline.is_none().then_some(&public[..]),
                (None | Some("public" | "no-network"), _) => {
                    return Err("allowed_hosts needs network_mode = \"allowlist\"".to_owned());
                }
                (Some(other), _) => {
                    return Err(format!(
                        "network_mode is {other:?}, and not public, no-network or allowlist"
                    ));
                }
            };
        let own = targets.map(Policy::allowing).transpose().map_err(|error| error.to_string())?;
        let limit = self.timeout_sec.map(|seconds| {
            Duration::try_from_secs_f64(seconds).map_err(|_| format!("{seconds} is no number of seconds"))
        });
        Ok(Phase {
            policy: own.or(baseline.map(|phase| phase.policy.clone())).unwrap_or_default(),
            time_limit: limit.transpose()?.unwrap_or(DEFAULT_TIME_LIMIT),
            user: self
                .user
                .as_ref()
                .map(|user| user.as_str().map_or_else(|| user.to_string(), str::to_owned)),
        })
    }
}
