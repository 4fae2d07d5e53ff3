//! The agents that belay knows. Each has a module with its [`Facts`].

mod claude;
mod codex;
mod copilot;
mod cursor;
pub mod facts;
mod gemini;
mod opencode;
pub(crate) mod providers;
mod qwen;

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use belay_history::sandbox::AgentFiles;
use serde::Serialize;

use self::facts::Facts;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Agent {
    Claude,
    Codex,
    Copilot,
    Cursor,
    Gemini,
    Opencode,
    Qwen,
}

/// The user's home directory and environment variables, which agents depend on.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub home: PathBuf,
    pub variables: HashMap<OsString, OsString>,
}

/// Programs that start another program, which is named among their arguments.
const WRAPPERS: [&str; 4] = ["env", "npx", "bunx", "pnpx"];

impl Profile {
    /// Returns a copy of the profile with the `NAME=VALUE` assignments among `words` applied, as `env` would.
    pub(crate) fn with_assignments(&self, words: &[OsString]) -> Self {
        let mut profile = self.clone();
        profile.variables.extend(
            words
                .iter()
                .filter_map(|word| word.to_str()?.split_once('='))
                .map(|(name, value)| (name.into(), value.into())),
        );
        profile
    }

    /// The value of a variable. An empty variable counts as unset.
    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.variables.get(OsStr::new(name)).map(OsString::as_os_str).filter(|value| !value.is_empty())
    }

    pub(crate) fn text(&self, name: &str) -> Option<&str> {
        self.variable(name)?.to_str()
    }
}

impl Agent {
    pub const ALL: &[Self] =
        &[Self::Claude, Self::Codex, Self::Copilot, Self::Cursor, Self::Gemini, Self::Opencode, Self::Qwen];

    pub fn facts(self) -> &'static Facts {
        match self {
            Self::Claude => &claude::FACTS,
            Self::Codex => &codex::FACTS,
            Self::Copilot => &copilot::FACTS,
            Self::Cursor => &cursor::FACTS,
            Self::Gemini => &gemini::FACTS,
            Self::Opencode => &opencode::FACTS,
            Self::Qwen => &qwen::FACTS,
        }
    }

    /// The agent's name as an actor and on the command line.
    pub fn name(self) -> &'static str {
        self.facts().name
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|agent| agent.name() == name)
    }

    /// What the user must do before the agent calls the hooks that belay has installed.
    pub fn approval(self) -> Option<&'static str> {
        self.facts().hooks.approval
    }

    /// The agent that `argv` starts, if any.
    pub fn of_command(argv: &[OsString]) -> Option<Self> {
        Self::find_in(argv).map(|(agent, _)| agent)
    }

    /// The agent that `argv` starts, with the index of the word that names the agent.
    pub(crate) fn find_in(argv: &[OsString]) -> Option<(Self, usize)> {
        let is_one_of = |word: &OsStr, names: &[&str]| {
            Path::new(word).file_name().and_then(OsStr::to_str).is_some_and(|name| names.contains(&name))
        };
        let names = |word: &OsStr, facts: &Facts| {
            let version = facts.package.and_then(|package| word.to_str()?.strip_prefix(package));
            is_one_of(word, facts.programs)
                || version.is_some_and(|rest| rest.is_empty() || rest.starts_with('@'))
        };
        let reach = if is_one_of(argv.first()?, &WRAPPERS) { argv.len() } else { 1 };
        (0..reach).filter(|&place| !argv[place].as_encoded_bytes().contains(&b'=')).find_map(|place| {
            Some((*Self::ALL.iter().find(|agent| names(&argv[place], agent.facts()))?, place))
        })
    }

    /// Whether the user has the agent's settings directory, or has its program on `PATH`.
    pub fn is_present(self, profile: &Profile) -> bool {
        let mut places = std::env::split_paths(profile.variable("PATH").unwrap_or_default());
        self.user_directory(profile).is_dir()
            || places.any(|place| {
                place.is_absolute() && self.facts().programs.iter().any(|name| place.join(name).is_file())
            })
    }

    /// The directory with the agent's settings for all projects.
    pub fn user_directory(self, profile: &Profile) -> PathBuf {
        let moved = self
            .facts()
            .moved_by
            .and_then(|(variable, below)| Some(Path::new(profile.variable(variable)?).join(below)));
        moved.unwrap_or_else(|| profile.home.join(self.facts().directory))
    }

    pub fn project_directory(self, project: &Path) -> PathBuf {
        project.join(self.facts().in_project)
    }

    /// The path of `file`, a file in the agent's directory, below a machine's [`AGENTS`](belay_wire::inside::AGENTS).
    pub(crate) fn path_in_machine(self, file: &str) -> String {
        format!("{}/{file}", self.facts().in_machine.directory)
    }

    /// Where the agent keeps its files on the host.
    pub(crate) fn files(self, profile: &Profile) -> AgentFiles {
        let (facts, directory) = (self.facts(), belay_base::path::resolved(&self.user_directory(profile)));
        let literal = |path: &Path| {
            String::from_iter(
                path.to_string_lossy()
                    .chars()
                    .flat_map(|c| "[]*?{}\\".contains(c).then_some('\\').into_iter().chain([c])),
            )
        };
        let state = facts
            .state
            .iter()
            .map(|pattern| Path::new(&literal(&profile.home)).join(pattern).display().to_string());
        let stored = |paths: Vec<PathBuf>| {
            paths.iter().map(|path| belay_base::path::path_bytes(path).into()).collect()
        };
        AgentFiles {
            agent: self.name().to_owned(),
            state: state.chain([literal(&directory)]).collect(),
            logins: stored(self.login_files(profile)),
            preferences: stored(self.preference_files(profile)),
        }
    }

    /// The files on the host that hold the agent's credentials.
    pub(crate) fn login_files(self, profile: &Profile) -> Vec<PathBuf> {
        let (sign_in, directory) =
            (&self.facts().sign_in, belay_base::path::resolved(&self.user_directory(profile)));
        let elsewhere =
            |path: &&str| match (path.strip_prefix(".local/share/"), profile.variable("XDG_DATA_HOME")) {
                (Some(below), Some(data)) => Path::new(data).join(below),
                _ => profile.home.join(path),
            };
        let elsewhere = sign_in.other_logins.iter().map(elsewhere);
        // The file itself may be a link, which is hidden as well as its target.
        let settled = |path: PathBuf| {
            belay_base::path::resolved(&path.with_file_name("")).join(path.file_name().unwrap_or_default())
        };
        sign_in.logins.iter().map(|name| directory.join(name)).chain(elsewhere.map(settled)).collect()
    }

    pub(crate) fn preference_files(self, profile: &Profile) -> Vec<PathBuf> {
        let directory = belay_base::path::resolved(&self.user_directory(profile));
        self.facts().sign_in.preferences.iter().map(|name| directory.join(name)).collect()
    }

    pub(crate) fn login_paths(self) -> impl Iterator<Item = String> {
        self.facts().sign_in.logins.iter().map(move |file| self.path_in_machine(file))
    }
}

impl std::fmt::Display for Agent {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(self.facts().title)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_is_known_by_its_program_or_its_package() {
        for (line, expected) in [
            ("claude -p codex", Some((Agent::Claude, 0))),
            ("/opt/bin/codex exec", Some((Agent::Codex, 0))),
            ("npx -y @google/gemini-cli@0.72.0 -p x", Some((Agent::Gemini, 2))),
            ("env A=/b/claude cursor-agent", Some((Agent::Cursor, 2))),
            ("npx @openai/codex-other", None),
            ("python3 claude", None),
        ] {
            let argv: Vec<OsString> = line.split(' ').map(Into::into).collect();
            assert_eq!(Agent::find_in(&argv), expected, "{line}");
        }
    }
}
