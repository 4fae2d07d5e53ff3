//! A `task.toml` as Harbor declares it. Harbor ignores the keys that it does not know, and so does belay, unless
//! one is a slip for a key that they know.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Settings {
    pub version: Option<toml::Value>,
    pub schema_version: Option<toml::Value>,
    pub answer: Option<Answers>,
    pub task: About,
    pub metadata: About,
    pub environment: Section,
    pub agent: Section,
    pub verifier: Section,
    pub steps: Vec<toml::Value>,
}

#[derive(Default, Deserialize)]
pub(super) struct About {
    pub answer: Option<Answers>,
}

#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "an answer is a string, or a list of strings")]
pub(super) enum Answers {
    One(String),
    Many(Vec<String>),
}

/// A number, which may be written in quotes.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(super) struct Number(pub f64);

impl TryFrom<toml::Value> for Number {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let number = value
            .as_float()
            .or(value.as_integer().map(|own| own as f64))
            .or_else(|| value.as_str()?.trim().parse().ok());
        number
            .filter(|own| own.is_finite() && *own >= 0.0)
            .map(Self)
            .ok_or_else(|| format!("{value} is not a number of 0 or more"))
    }
}

/// `[environment]`, `[agent]` or `[verifier]`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Section {
    pub answer: Option<Answers>,
    pub network_mode: Option<String>,
    pub allowed_hosts: Option<Vec<String>>,
    pub allow_internet: Option<bool>,
    pub timeout_sec: Option<Number>,
    pub build_timeout_sec: Option<Number>,
    /// A name or an id.
    pub user: Option<toml::Value>,
    pub env: BTreeMap<String, String>,

    pub docker_image: Option<String>,
    pub packages: Vec<String>,
    pub workdir: Option<PathBuf>,
    pub os: Option<String>,
    pub cpus: Option<Number>,
    pub memory_mb: Option<Number>,
    pub memory: Option<toml::Value>,
    pub storage_mb: Option<Number>,
    pub storage: Option<toml::Value>,
    pub gpus: Option<Number>,
    pub tpu: Option<toml::Value>,
    pub mcp_servers: Vec<toml::Value>,
    pub skills_dir: Option<String>,
    pub healthcheck: Option<Healthcheck>,

    pub environment_mode: Option<String>,
    pub environment: Option<toml::Table>,
    pub collect: Vec<Collect>,
    #[serde(flatten)]
    pub others: toml::Table,
}

/// A command that must succeed before the agent starts. The times are in seconds.
#[derive(Clone, Serialize, Deserialize)]
pub struct Healthcheck {
    pub command: String,
    #[serde(default = "seconds::<5>")]
    pub interval_sec: f64,
    #[serde(default = "seconds::<30>")]
    pub timeout_sec: f64,
    #[serde(default)]
    pub start_period_sec: f64,
    #[serde(default = "seconds::<5>")]
    pub start_interval_sec: f64,
    #[serde(default = "three")]
    pub retries: u32,
}

/// A command that runs between the agent and the verifier.
#[derive(Clone, Serialize, Deserialize)]
pub struct Collect {
    pub command: String,
    #[serde(default = "seconds::<60>")]
    pub timeout_sec: f64,
    pub(super) service: Option<String>,
    pub(super) user: Option<toml::Value>,
}

fn seconds<const N: u8>() -> f64 {
    N.into()
}

fn three() -> u32 {
    3
}

pub(super) fn user_in(value: &Option<toml::Value>) -> Option<String> {
    value.as_ref().map(|user| user.as_str().map_or_else(|| user.to_string(), str::to_owned))
}

impl Collect {
    pub fn user(&self) -> Option<String> {
        user_in(&self.user)
    }
}

/// A size in MiB, from the key `NAME_mb` or from the older `NAME`, which is text such as `8G`.
pub(super) fn mebibytes(
    name: &str,
    newer: Option<Number>,
    older: &Option<toml::Value>,
) -> Result<Option<u64>, String> {
    let parse = |value: &toml::Value| {
        let text = value.as_str()?.trim().to_uppercase();
        let (digits, unit) = [('G', 1024.0), ('M', 1.0), ('K', 1.0 / 1024.0)]
            .into_iter()
            .find_map(|(end, unit)| Some((text.strip_suffix(end)?, unit)))?;
        Some((digits.trim().parse::<f64>().ok()? * unit) as u64)
    };
    let older = older
        .as_ref()
        .map(|value| {
            parse(value).ok_or_else(|| format!("{name} = {value} is not a size such as \"2G\" or \"512M\""))
        })
        .transpose()?;
    match (newer.map(|Number(size)| size as u64), older) {
        (Some(newer), Some(older)) if newer != older => Err(format!("{name} and {name}_mb disagree")),
        (newer, older) => Ok(newer.or(older)),
    }
}

/// A key without its case and its separators.
pub(super) fn plain(key: &str) -> String {
    key.chars().filter(char::is_ascii_alphanumeric).collect::<String>().to_lowercase()
}

/// The first key of `table` that differs from one in `known` only by case, separators or a last `s`, and that known key.
pub(super) fn slip<'a>(table: &'a toml::Table, known: &[&'a str]) -> Option<(&'a str, &'a str)> {
    let stem = |key: &str| plain(key).trim_end_matches('s').to_owned();
    let meant =
        |key: &'a String| Some((&**key, *known.iter().find(|own| *own != key && stem(own) == stem(key))?));
    table.keys().find_map(meant)
}

/// The keys of a [`Section`] that change how a trial runs.
pub(super) const SECTION_KEYS: [&str; 14] = [
    "timeout_sec",
    "build_timeout_sec",
    "user",
    "env",
    "docker_image",
    "packages",
    "workdir",
    "cpus",
    "memory",
    "memory_mb",
    "storage",
    "storage_mb",
    "gpus",
    "healthcheck",
];
