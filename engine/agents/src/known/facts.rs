//! All that belay must know about an agent. Each agent's module fills this in.

pub struct Facts {
    pub name: &'static str,
    pub title: &'static str,
    pub programs: &'static [&'static str],
    /// The agent's npm package.
    pub package: Option<&'static str>,
    /// The agent's directory, relative to the home.
    pub directory: &'static str,
    /// The variable that moves the directory, and the directory's path relative to the variable's value.
    pub moved_by: Option<(&'static str, &'static str)>,
    /// The directory with a project's own settings, relative to the project.
    pub in_project: &'static str,
    /// Where else the agent keeps its own state, as patterns: relative to the home, or absolute.
    pub state: &'static [&'static str],
    pub hooks: Hooks,
    /// The tools that only read, talk or wait, or that start subagents, whose own calls reach the hooks. A call of any
    /// other tool is a step.
    pub harmless_tools: &'static str,
    pub server: Server,
    pub sign_in: SignIn,
    pub in_machine: InMachine,
}

/// In a machine the agent's directory is in memory.
pub struct InMachine {
    /// Its path below [`AGENTS`](belay_wire::inside::AGENTS).
    pub directory: &'static str,
    /// The variable that is set to the path's first part.
    pub variable: Option<&'static str>,
}

pub struct Hooks {
    /// The file that lists the hooks, in the agent's directory.
    pub file: &'static str,
    /// The system-wide file. Hooks in this file need no approval from the user.
    pub system_file: &'static str,
    /// For an agent that ignores the system-wide file unless root owns it, which nothing in a container can: the file in
    /// the agent's directory that takes its place there.
    pub container_file: Option<&'static str>,
    pub layout: Layout,
    /// The events that belay hooks, starting with the event before a tool call.
    pub events: &'static [&'static str],
    /// The events whose reply can hold text for the model, without denying a call.
    pub telling_events: &'static [&'static str],
    /// The setting that turns all hooks off, as a JSON pointer into the preferences, and its value.
    pub off_switch: Option<(&'static str, bool)>,
    /// What the user must do before the agent calls new hooks.
    pub approval: Option<&'static str>,
    /// The likely reason if the agent calls no hooks.
    pub silence: &'static str,
}

/// How a file lists the hooks of one event.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// Groups of hooks, with a timeout in seconds.
    Groups,
    /// Groups of named hooks, with a timeout in milliseconds.
    NamedGroups,
    /// A flat list in a file with a version. These are the names of the fields for the command and for the seconds.
    Flat { command: &'static str, timeout: &'static str },
    /// The file is this JavaScript, which calls the command that takes the place of `BELAY_HOOK_COMMAND`.
    Plugin(&'static str),
}

/// How the agent learns of belay's MCP server.
#[derive(Clone, Copy, PartialEq)]
pub enum Server {
    /// This flag takes the servers as JSON.
    Flag(&'static str),
    /// `-c` takes a setting as TOML.
    Override,
    /// This file in the agent's directory lists the servers.
    File(&'static str),
    /// belay's plugin reads the command from this variable.
    Variable(&'static str),
}

pub struct SignIn {
    /// The credential files in the agent's directory.
    pub logins: &'static [&'static str],
    /// The credential files elsewhere, relative to the home.
    pub other_logins: &'static [&'static str],
    /// The settings in the agent's directory, with the main file first. They may have keys too.
    pub preferences: &'static [&'static str],
    /// The variables that hold credentials and related settings.
    pub variables: &'static [&'static str],
    /// The hosts that the agent needs, which are also those that may get its login's tokens.
    pub hosts: &'static [&'static str],
    /// The name of the [provider](super::providers) that renews its login.
    pub provider: &'static str,
}

/// The events of Claude Code whose reply can hold text for the model. Other agents have taken over these names.
pub(super) const TELLING_EVENTS: &[&str] = &["UserPromptSubmit", "PreToolUse", "PostToolUse"];

/// The events that Copilot CLI and Qwen Code have taken over from Claude Code.
pub(super) const BORROWED_EVENTS: &[&str] = &[
    "PreToolUse",
    "PostToolUse",
    "PostToolUseFailure",
    "SessionStart",
    "UserPromptSubmit",
    "Stop",
    "SessionEnd",
];
