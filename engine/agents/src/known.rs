//! The agents that belay knows, and what differs between them.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use belay_history::sandbox::AgentFiles;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Agent {
    Claude,
    Codex,
    Cursor,
    Gemini,
}

/// The user's home directory and environment variables, which agents depend on.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub home: PathBuf,
    pub variables: HashMap<OsString, OsString>,
}

pub struct Facts {
    pub name: &'static str,
    title: &'static str,
    programs: &'static [&'static str],
    /// The agent's npm package.
    pub package: Option<&'static str>,
    /// The variable that moves the agent's directory, and the directory's path relative to the variable's value.
    pub moved_by: (&'static str, &'static str),
    /// The file that lists the hooks, in the agent's directory.
    pub hooks_file: &'static str,
    /// The system-wide hooks file. Hooks in this file need no approval from the user.
    pub system_hooks: &'static str,
    /// The credential files in the agent's directory. `preferences` is in that directory too.
    pub logins: &'static [&'static str],
    pub preferences: Option<&'static str>,
    /// Where else the agent keeps its own state, as patterns: relative to the home, or absolute.
    state: &'static [&'static str],
    /// The variables that hold credentials and related settings. One that ends in `_URL` also names a host to allow.
    pub variables: &'static [&'static str],
    pub hosts: &'static [&'static str],
}

const CLAUDE: Facts = Facts {
    name: "claude",
    title: "Claude Code",
    programs: &["claude"],
    package: Some("@anthropic-ai/claude-code"),
    moved_by: ("CLAUDE_CONFIG_DIR", ""),
    hooks_file: "settings.json",
    system_hooks: "etc/claude-code/managed-settings.json",
    logins: &[".credentials.json"],
    state: &[
        ".claude.json*",
        ".cache/claude*",
        ".local/state/claude",
        "/tmp/claude*",
        "/tmp/srt-*",
        "/tmp/cc-socks*",
    ],
    preferences: Some("settings.json"),
    variables: &[
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_AUTH_TOKEN",
        "CLAUDE_CODE_OAUTH_TOKEN",
        "ANTHROPIC_BASE_URL",
        "ANTHROPIC_MODEL",
    ],
    hosts: &["api.anthropic.com", "claude.ai", "claude.com", "platform.claude.com"],
};

const CODEX: Facts = Facts {
    name: "codex",
    title: "Codex",
    programs: &["codex"],
    package: Some("@openai/codex"),
    moved_by: ("CODEX_HOME", ""),
    hooks_file: "hooks.json",
    system_hooks: "etc/codex/hooks.json",
    logins: &["auth.json"],
    state: &["/tmp/codex*"],
    preferences: Some("config.toml"),
    variables: &["CODEX_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL"],
    hosts: &["api.openai.com", "auth.openai.com", "chatgpt.com"],
};

const CURSOR: Facts = Facts {
    name: "cursor",
    title: "Cursor",
    programs: &["cursor-agent", "cursor"],
    package: None,
    moved_by: ("", ""),
    hooks_file: "hooks.json",
    system_hooks: "etc/cursor/hooks.json",
    logins: &[],
    state: &[".config/cursor"],
    preferences: None,
    variables: &["CURSOR_API_KEY"],
    hosts: &["*.cursor.sh", "*.cursorapi.com"],
};

const GEMINI: Facts = Facts {
    name: "gemini",
    title: "Gemini CLI",
    programs: &["gemini"],
    package: Some("@google/gemini-cli"),
    moved_by: ("GEMINI_CLI_HOME", ".gemini"),
    hooks_file: "settings.json",
    system_hooks: "etc/gemini-cli/settings.json",
    logins: &["oauth_creds.json", "gemini-credentials.json", "google_accounts.json"],
    state: &["/tmp/gemini*"],
    preferences: Some("settings.json"),
    variables: &[
        "GEMINI_API_KEY",
        "GOOGLE_API_KEY",
        "GOOGLE_CLOUD_PROJECT",
        "GOOGLE_GEMINI_BASE_URL",
        "GEMINI_MODEL",
    ],
    hosts: &[
        "generativelanguage.googleapis.com",
        "cloudcode-pa.googleapis.com",
        "oauth2.googleapis.com",
        "www.googleapis.com",
        "accounts.google.com",
    ],
};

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
}

impl Agent {
    pub const ALL: &[Self] = &[Self::Claude, Self::Codex, Self::Cursor, Self::Gemini];

    pub fn facts(self) -> &'static Facts {
        match self {
            Self::Claude => &CLAUDE,
            Self::Codex => &CODEX,
            Self::Cursor => &CURSOR,
            Self::Gemini => &GEMINI,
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
        (self == Self::Codex)
            .then_some("Codex skips new hooks until you approve them: type /hooks in it once")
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
        let (variable, below) = self.facts().moved_by;
        profile
            .variable(variable)
            .map_or_else(|| self.project_directory(&profile.home), |moved| Path::new(moved).join(below))
    }

    pub fn project_directory(self, project: &Path) -> PathBuf {
        project.join(format!(".{}", self.name()))
    }

    /// The path of `file`, a file in the agent's directory, below a machine's [`AGENTS`](belay_wire::inside::AGENTS).
    pub(crate) fn path_in_machine(self, file: &str) -> String {
        let parts = [self.name(), self.facts().moved_by.1, file];
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/")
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
        // Claude Code keeps an API key, and the tokens of its MCP servers, in a file beside its directory.
        let others = match self {
            Self::Claude => Some(profile.home.join(".claude.json")),
            Self::Cursor => Some(profile.home.join(".config/cursor/auth.json")),
            _ => None,
        };
        let logins = facts.logins.iter().map(|name| directory.join(name)).chain(others);
        AgentFiles {
            agent: self.name().to_owned(),
            state: state.chain([literal(&directory)]).collect(),
            logins: logins.map(|path| belay_base::path::path_bytes(&path).into()).collect(),
        }
    }

    pub(crate) fn login_paths(self) -> impl Iterator<Item = String> {
        self.facts().logins.iter().map(move |file| self.path_in_machine(file))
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
