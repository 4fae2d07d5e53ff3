//! Reads a task's directory, which has the layout of a Harbor task. Each setting is honoured, or refuses the task by name.

mod network;
mod settings;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use belay_backends::machine::options::MachineOptions;
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::text::{Text, with_line_feeds};
use regex_lite::Regex;
use serde::{Deserialize, Serialize};

pub use self::network::Network;
use self::settings::{Answers, Number, SECTION_KEYS, Section, Settings, mebibytes, slip, user_in};
pub use self::settings::{Collect, Healthcheck};

/// The shortest answer that is accepted, in bytes. Shorter text occurs on every machine by chance.
const MIN_ANSWER: usize = 8;
const PHASES: [&str; 3] = ["environment", "agent", "verifier"];
const LAYOUT: &str = "a task is a directory with task.toml, instruction.md and tests/test.sh";
const DEFAULT_SECONDS: f64 = 600.0;
const COMPOSE_FILES: [&str; 4] = ["docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml"];
/// How many levels of directories are searched for tasks.
const MAX_DEPTH: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
pub struct Task {
    pub name: String,
    #[serde(skip)]
    pub directory: PathBuf,
    pub instruction: String,
    pub answers: Vec<String>,
    pub docker_image: Option<String>,
    pub packages: Vec<String>,
    /// What becomes of the directory `environment`.
    pub files: Files,
    pub workdir: Option<PathBuf>,
    pub cpus: Option<f64>,
    pub memory_mb: Option<u64>,
    pub storage_mb: Option<u64>,
    pub healthcheck: Option<Healthcheck>,
    pub collect: Vec<Collect>,
    pub environment: Phase,
    pub agent: Phase,
    pub verifier: Phase,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Files {
    Unused,
    /// Its Dockerfile is built.
    Built,
    /// It is copied into the working directory.
    Copied,
    /// Its `setup.sh` runs.
    Run,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Phase {
    pub network: Network,
    pub timeout_sec: Option<f64>,
    /// By default the image's user.
    pub user: Option<String>,
    /// A value may be `${VAR}` or `${VAR:-DEFAULT}`, which stands for one of the user's variables.
    pub env: BTreeMap<String, String>,
}

impl Phase {
    pub(crate) fn time_limit(&self) -> Duration {
        self.timeout_sec.map_or(Duration::MAX, seconds)
    }
}

pub(crate) fn seconds(count: f64) -> Duration {
    Duration::try_from_secs_f64(count.max(0.0)).unwrap_or(Duration::MAX)
}

/// If `value` stands for one of the user's variables: its name, and its default.
pub fn variable_in(value: &str) -> Option<(&str, Option<&str>)> {
    let inner = value.strip_prefix("${")?.strip_suffix('}')?;
    let (name, default) =
        inner.split_once(":-").map_or((inner, None), |(name, default)| (name, Some(default)));
    (!name.is_empty() && !name.contains([':', '}'])).then_some((name, default))
}

/// `directory` itself if it is a task, and otherwise the tasks below it, in order.
pub fn find_tasks(directory: &Path) -> Result<Vec<PathBuf>> {
    fn below(directory: &Path, depth: usize, found: &mut Vec<PathBuf>) {
        // One without its settings is then refused by name.
        if directory.join("task.toml").exists() || directory.join("instruction.md").exists() {
            return found.push(directory.to_owned());
        }
        let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
        let mut paths = Vec::from_iter(
            entries
                .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
                .map(|entry| entry.path()),
        );
        paths.sort();
        paths.iter().filter(|_| depth < MAX_DEPTH).for_each(|path| below(path, depth + 1, found));
    }
    directory.metadata().doing(format_args!("read {}", directory.display()))?;
    let directory = directory
        .parent()
        .filter(|_| directory.ends_with("task.toml"))
        .map_or(directory, |above| if above.as_os_str().is_empty() { Path::new(".") } else { above });
    let mut found = Vec::new();
    below(directory, 0, &mut found);
    if found.is_empty() {
        return Err(Error::new(
            ErrorKind::Task,
            format!("there is no task.toml in or below {}", directory.display()),
        )
        .with_hint(LAYOUT));
    }
    Ok(found)
}

/// Drops the comment lines at the start that mark a benchmark's text, and the blank lines after them.
fn without_canary(text: &str) -> String {
    let canary = Regex::new(r"(?i)^(<!--.*canary.*-->|#.*canary.*)$").expect("the pattern is valid");
    let lines = text
        .split('\n')
        .skip_while(|line| canary.is_match(line.trim()))
        .skip_while(|line| line.trim().is_empty());
    Vec::from_iter(lines).join("\n")
}

/// The first setting that belay cannot honour, and why.
fn unsupported(settings: &Settings, directory: &Path) -> Option<String> {
    let Settings { environment, verifier, steps, .. } = settings;
    let compose = COMPOSE_FILES.into_iter().find(|name| directory.join("environment").join(name).exists());
    let is_separate = verifier.environment.is_some()
        || verifier.environment_mode.as_ref().is_some_and(|mode| mode != "shared");
    let all = [
        (!steps.is_empty(), "[[steps]]", "belay runs one instruction and one verifier"),
        (
            environment.os.as_ref().is_some_and(|os| !os.eq_ignore_ascii_case("linux")),
            "environment.os",
            "machines run Linux",
        ),
        (
            environment.gpus.is_some_and(|Number(count)| count > 0.0),
            "environment.gpus",
            "machines have no GPU",
        ),
        (environment.tpu.is_some(), "environment.tpu", "machines have no TPU"),
        (
            !environment.mcp_servers.is_empty(),
            "environment.mcp_servers",
            "belay gives the agent no servers but its own",
        ),
        (environment.skills_dir.is_some(), "environment.skills_dir", "belay installs no skills"),
        (
            compose.is_some(),
            &format!("environment/{}", compose.unwrap_or_default()),
            "a task gets one machine, without other services",
        ),
        (
            verifier.collect.iter().any(|own| own.service.as_ref().is_some_and(|name| name != "main")),
            "verifier.collect.service",
            "a task gets one machine, without other services",
        ),
        (
            is_separate,
            if verifier.environment.is_some() { "verifier.environment" } else { "verifier.environment_mode" },
            "it asks for a separate environment, and belay runs all phases in one machine",
        ),
    ];
    all.into_iter()
        .find(|(is_set, ..)| *is_set)
        .map(|(_, name, why)| format!("{name} cannot be honoured: {why}"))
}

/// Refuses a script that an editor has saved in a way that keeps Linux from reading its `#!` line.
pub fn check_first_line(script: &Path) -> Result<()> {
    let bytes = std::fs::read(script)
        .doing(format_args!("read {}", script.display()))
        .map_err(|error| error.with_hint(LAYOUT))?;
    let (what, cure) = match bytes.split(|byte| *byte == b'\n').next().unwrap_or_default() {
        [0xef, 0xbb, 0xbf, ..] | [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            ("a byte order mark", "save it as UTF-8 without one")
        }
        line @ [.., b'\r'] if !line.contains(&0) => ("Windows line ends", "save it with line feeds alone"),
        _ => return Ok(()),
    };
    Err(Error::new(ErrorKind::Task, format!("{} has {what}, with which no shell runs it", script.display()))
        .with_hint(cure))
}

impl Task {
    pub fn load(directory: &Path) -> Result<Self> {
        let read = |name: &str| {
            let bytes = std::fs::read(directory.join(name))
                .doing(format_args!("read {}", directory.join(name).display()));
            bytes.map(|bytes| Text::of(&bytes).string).map_err(|error| error.with_hint(LAYOUT))
        };
        let wrong = |why: String| {
            Error::new(ErrorKind::Task, format!("{}: {why}", directory.join("task.toml").display()))
        };
        let refuse = |why: String| {
            wrong(why).with_hint("it was not run, since the result would not mean what the task says")
        };
        let text = with_line_feeds(&read("task.toml")?);
        let settings: Settings = toml::from_str(&text).map_err(|error| {
            let line = error.span().map_or(1, |span| text[..span.start].matches('\n').count() + 1);
            wrong(format!("line {line}: {}", error.message()))
        })?;
        unsupported(&settings, directory).map_or(Ok(()), |why| Err(refuse(why)))?;
        let mut others: toml::Table = toml::from_str(&text).unwrap_or_default();
        others.retain(|key, _| !PHASES.contains(&key));
        if let Some(key) = network::misplaced_key(&others) {
            return Err(wrong(format!("{key} cannot be enforced where it stands"))
                .with_hint("it belongs in [environment], [agent] or [verifier]"));
        }

        let slip_in_section = [&settings.environment, &settings.agent, &settings.verifier]
            .into_iter()
            .find_map(|own| slip(&own.others, &SECTION_KEYS));
        if let Some((written, meant)) = slip_in_section.or_else(|| slip(&others, &PHASES)) {
            return Err(wrong(format!("{written} is no setting")).with_hint(format!("write {meant}")));
        }
        let Settings {
            version, schema_version, answer, task, metadata, environment, agent, verifier, ..
        } = settings;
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
        let network = |name: &str, section| {
            Network::of(section).map_err(|why| refuse(format!("[{name}] cannot be enforced: {why}")))
        };
        let baseline = network("environment", &environment)?.unwrap_or_default();
        let phase = |name: &str, section: &Section, default: Option<f64>| {
            Ok::<_, Error>(Phase {
                network: Network::of(section)
                    .map_err(|why| refuse(format!("[{name}] cannot be enforced: {why}")))?
                    .unwrap_or_else(|| baseline.clone()),
                timeout_sec: section
                    .build_timeout_sec
                    .or(section.timeout_sec)
                    .map(|Number(count)| count)
                    .or(default),
                user: user_in(&section.user),
                env: section.env.clone(),
            })
        };
        let has = |name: &str| directory.join("environment").join(name).exists();
        if let Some(name) = ["Containerfile", "dockerfile"]
            .into_iter()
            .find(|name| has(name) && !has("Dockerfile") && environment.docker_image.is_none())
        {
            return Err(
                wrong(format!("environment/{name} would not be built")).with_hint("name it Dockerfile")
            );
        }
        let has_files =
            directory.join("environment").read_dir().is_ok_and(|mut entries| entries.next().is_some());
        let files = match &environment.docker_image {
            None if has("Dockerfile") => Files::Built,
            Some(_) if has("Dockerfile") => Files::Unused,
            // To Harbor, whose tasks state its version, setup.sh is a file like any other.
            image if has("setup.sh") && (image.is_none() || version.or(schema_version).is_none()) => {
                Files::Run
            }
            Some(_) if has_files => Files::Copied,
            _ => Files::Unused,
        };
        for script in
            ["tests/test.sh"].into_iter().chain((files == Files::Run).then_some("environment/setup.sh"))
        {
            check_first_line(&directory.join(script))?;
        }
        let absolute = directory.canonicalize().doing("find the task")?;
        Ok(Self {
            name: absolute.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            directory: absolute,
            instruction: without_canary(&with_line_feeds(&read("instruction.md")?)),
            answers,
            files,
            cpus: environment.cpus.map(|Number(count)| count),
            memory_mb: mebibytes("memory", environment.memory_mb, &environment.memory).map_err(wrong)?,
            storage_mb: mebibytes("storage", environment.storage_mb, &environment.storage).map_err(wrong)?,
            agent: phase("agent", &agent, None)?,
            verifier: phase("verifier", &verifier, Some(DEFAULT_SECONDS))?,
            environment: phase("environment", &environment, Some(DEFAULT_SECONDS))?,
            collect: verifier.collect,
            docker_image: environment.docker_image,
            packages: environment.packages,
            workdir: environment.workdir,
            healthcheck: environment.healthcheck,
        })
    }

    /// The machine to create, unless a Dockerfile gives its image. It has at least what the task asks for.
    pub fn machine(&self) -> MachineOptions {
        let (usual, bytes) = (MachineOptions::default(), |mebibytes: u64| mebibytes.saturating_mul(1 << 20));
        MachineOptions {
            image: self.docker_image.clone(),
            packages: self.packages.clone(),
            cpus: self.cpus.map(|count| (count.ceil() as u32).max(1)),
            memory_bytes: self.memory_mb.map_or(usual.memory_bytes, |size| bytes(size.max(256))),
            disk_bytes: self.storage_mb.map_or(0, bytes).max(usual.disk_bytes),
            ..usual
        }
    }

    /// The user's variables that the task asks for, each with whether it has a default.
    pub fn wanted_variables(&self) -> impl Iterator<Item = (&str, bool)> {
        let values =
            [&self.environment, &self.agent, &self.verifier].into_iter().flat_map(|phase| phase.env.values());
        values.filter_map(|value| variable_in(value)).map(|(name, default)| (name, default.is_some()))
    }
}
