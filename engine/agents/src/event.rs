//! Parses the events that agents send to hooks. Agents change often, so any field may be missing or of another type.

use std::path::{Path, PathBuf};

use belay_base::quoting::quote;
use belay_base::risk::{Effect, Place, Risk, Targets};
use belay_base::words::shortened;
use serde_json::Value;

use crate::json::{text, without_lone_surrogates};
use crate::known::Agent;
use crate::outcome::Outcome;

/// The event that Claude Code sends before it runs a command from a skill's text. No event follows the command.
pub(crate) const BEFORE_SKILL: &str = "PreSkillShellCommand";
/// The prefix of the key of a call that [`BEFORE_SKILL`] announced, whose end is never reported.
pub(crate) const SILENT_CALL: &str = "skill:";
const BEFORE_TOOL: [&str; 5] =
    [BEFORE_SKILL, "PreToolUse", "preToolUse", "BeforeTool", "beforeShellExecution"];
const MAX_KEY: usize = 200;
const MAX_PATH: usize = 4096;

/// One call of a hook, in a form that is the same for every agent.
#[derive(Clone, Debug)]
pub struct HookEvent {
    pub agent: Agent,
    /// The agent's own name for this kind of event.
    pub(crate) name: String,
    pub session: String,
    pub subagent: Option<String>,
    pub transcript: Option<String>,
    /// The agent's working directory, followed by any other directories that it works in.
    pub directories: Vec<PathBuf>,
    pub kind: Kind,
}

#[derive(Clone, Debug)]
pub enum Kind {
    Start,
    Prompt(String),
    Before(Tool),
    After(Tool, Outcome),
    /// The agent has sent a message. It may send several before it stops.
    Message(String),
    Stop(Option<String>),
    /// The user has interrupted the agent.
    Interrupt,
    End,
    /// The event is cut short, or is not JSON.
    Unreadable {
        is_before: bool,
    },
    Other,
}

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// The key that matches the event before the call with the event after it.
    pub key: String,
    pub action: Action,
}

#[derive(Clone, Debug)]
pub enum Action {
    Shell {
        line: String,
        directory: PathBuf,
    },
    Edit {
        verb: &'static str,
        paths: Vec<String>,
        deletes: bool,
    },
    /// A tool that belay does not know, which may change anything.
    Unknown {
        deletes: bool,
    },
    /// A tool that changes nothing, or one of belay's own tools.
    Harmless,
}

impl HookEvent {
    /// Parses an event. `directory` is the hook's working directory, which is used if the event names no directory.
    pub fn parse(agent: Agent, input: &[u8], directory: &Path) -> Self {
        let input = String::from_utf8_lossy(input);
        let parsed = serde_json::from_str(&without_lone_surrogates(input.trim_start_matches('\u{feff}')));
        let Some(event) = parsed.ok().filter(Value::is_object) else {
            let is_before = BEFORE_TOOL.iter().any(|name| input.contains(&format!("\"{name}\"")));
            return Self {
                agent,
                name: String::new(),
                session: String::new(),
                subagent: None,
                transcript: None,
                directories: vec![directory.to_owned()],
                kind: Kind::Unreadable { is_before },
            };
        };
        let roots = event["workspace_roots"].as_array().into_iter().flatten();
        let named = std::iter::once(&event["cwd"]).chain(roots).filter_map(Value::as_str).map(PathBuf::from);
        let mut directories: Vec<PathBuf> = named.filter(|path| path.is_absolute()).collect();
        directories.extend(directories.is_empty().then(|| directory.to_owned()));
        Self {
            agent: sender(&event, agent),
            name: text(&event, &["hook_event_name"]).unwrap_or_default().to_owned(),
            session: shortened(
                text(&event, &["parent_agent_id", "conversation_id", "session_id"]).unwrap_or_default(),
                MAX_KEY,
            ),
            subagent: text(&event, &["agent_id"]).map(|id| shortened(id, MAX_KEY)),
            transcript: text(&event, &["transcript_path"])
                .filter(|path| path.starts_with('/'))
                .map(|path| shortened(path, MAX_PATH)),
            directories,
            kind: Kind::of(&event),
        }
    }

    pub(crate) fn is_before_skill(&self) -> bool {
        matches!(&self.kind, Kind::Before(tool) if tool.key.starts_with(SILENT_CALL))
    }

    pub(crate) fn is_before_tool(&self) -> bool {
        matches!(self.kind, Kind::Before(_) | Kind::Unreadable { is_before: true })
    }
}

/// The agent that sent `event` to the hook of `hooked`. Cursor and Copilot CLI run Claude Code's hooks too.
fn sender(event: &Value, hooked: Agent) -> Agent {
    // Claude Code always names its transcript, and gives no time.
    let is_copilots = event["timestamp"].is_string()
        && text(event, &["transcript_path"]).is_none_or(|path| path.ends_with("/events.jsonl"));
    match hooked {
        _ if event["cursor_version"].is_string() => Agent::Cursor,
        Agent::Claude if is_copilots => Agent::Copilot,
        _ => hooked,
    }
}

/// Whether a prompt is not the user's: the agent goes on by itself, as when a background task has ended. Qwen Code sends
/// an empty one after each call.
fn is_automatic(event: &Value) -> bool {
    matches!(event["source"].as_str(), Some("system" | "poll_event"))
        || event["prompt"].as_str().is_some_and(|prompt| prompt.starts_with("<system_notification>"))
        || (event["prompt"] == "" && event["timestamp"].is_string())
}

impl Kind {
    fn of(event: &Value) -> Self {
        let owned = |names| text(event, names).map(str::to_owned);
        match text(event, &["hook_event_name"]).unwrap_or_default() {
            // With `review_only`, Codex asks the hook for an opinion and runs nothing.
            _ if event["review_only"] == true => Self::Other,
            // Copilot CLI reports a subagent's task as a prompt, and its end as that of a turn.
            "UserPromptSubmit" | "Stop" if event["parent_agent_id"].is_string() => Self::Other,
            // The shell call that contains this patch is already recorded as a step.
            "PreToolUse"
                if event["parent_tool_use_id"].is_string() && event["tool_name"] == "apply_patch" =>
            {
                Self::Other
            }
            "UserPromptSubmit" if is_automatic(event) => Self::Other,
            name if BEFORE_TOOL.contains(&name) => Self::Before(Tool::of(event)),
            "PostToolUse"
            | "PostToolUseFailure"
            | "postToolUse"
            | "postToolUseFailure"
            | "AfterTool"
            | "afterShellExecution" => Self::After(Tool::of(event), Outcome::of(event)),
            "SessionStart" if event["source"] == "compact" => Self::Other,
            "SessionStart" | "sessionStart" => Self::Start,
            "UserPromptSubmit" | "beforeSubmitPrompt" | "BeforeAgent" => {
                Self::Prompt(owned(&["prompt"]).unwrap_or_default())
            }
            "afterAgentResponse" => owned(&["text"]).map_or(Self::Other, Self::Message),
            "Interrupt" => Self::Interrupt,
            "stop" if event["status"] == "aborted" => Self::Interrupt,
            "Stop" | "StopFailure" | "stop" | "AfterAgent" => {
                Self::Stop(owned(&["last_assistant_message", "prompt_response"]))
            }
            "SessionEnd" | "sessionEnd" => Self::End,
            _ => Self::Other,
        }
    }
}

impl Tool {
    fn of(event: &Value) -> Self {
        // Cursor's shell events have no tool name, and their input fields are at the top level.
        let (name, input) =
            text(event, &["tool_name"]).map_or(("Shell", event), |name| (name, &event["tool_input"]));
        let words = input["command"].as_array().map(|words| {
            words
                .iter()
                .filter_map(Value::as_str)
                .map(|word| quote(word.as_bytes()))
                .collect::<Vec<_>>()
                .join(" ")
        });
        let command = words.or_else(|| Some(text(input, &["command", "cmd"])?.to_owned()));
        let paths = text(input, &["file_path", "filePath", "notebook_path", "path", "target_file"])
            .map(str::to_owned);
        let edit =
            |verb| Action::Edit { verb, paths: paths.iter().cloned().collect(), deletes: verb == "Delete" };
        let patch = input
            .as_str()
            .or_else(|| text(input, &["patchText", "input"]))
            .filter(|own| own.starts_with("*** Begin Patch"));
        let command = command.or_else(|| patch.map(str::to_owned));
        let is_harmless =
            |agent: &Agent| agent.facts().harmless_tools.split_whitespace().any(|own| own == name);
        let action = match (name, &command) {
            (
                "Bash" | "bash" | "Monitor" | "monitor" | "PowerShell" | "Shell" | "run_shell_command",
                Some(line),
            ) => Action::Shell {
                line: line.trim().to_owned(),
                directory: text(input, &["working_directory", "dir_path", "workdir", "directory"])
                    .unwrap_or_default()
                    .into(),
            },
            ("Edit", _) if let Some(patch) = patch => Action::of_patch(patch),
            ("apply_patch", Some(patch)) => Action::of_patch(patch),
            ("Write" | "write" | "write_file", _) => edit("Write"),
            ("Edit" | "MultiEdit" | "NotebookEdit" | "edit" | "notebook_edit" | "replace", _) => edit("Edit"),
            ("Delete", _) => edit("Delete"),
            _ if Agent::ALL.iter().any(is_harmless) || is_belays(name) => Action::Harmless,
            _ => Action::Unknown { deletes: name == "ExitWorktree" && input["action"] == "remove" },
        };
        // If the call has no id, its key is a hash of the fields that are the same before and after the call.
        let ids: &[&str] =
            if name == "apply_patch" { &["parent_tool_use_id", "tool_use_id"] } else { &["tool_use_id"] };
        let key = text(event, ids).map_or_else(
            || blake3::hash(format!("{name} {command:?} {paths:?}").as_bytes()).to_hex().to_string(),
            |id| shortened(id, MAX_KEY),
        );
        let key = if event["hook_event_name"] == BEFORE_SKILL { format!("{SILENT_CALL}{key}") } else { key };
        Self { name: shortened(name, MAX_KEY), key, action }
    }

    pub fn is_rewind(&self) -> bool {
        is_belays(&self.name) && ["sandbox_rewind", "sandbox_undo"].iter().any(|own| self.name.ends_with(own))
    }

    /// Returns the line that the timeline shows for this call, with the call's likely risk and targets.
    pub fn judge(&self, place: Place) -> (String, (Risk, Targets)) {
        match &self.action {
            Action::Shell { line, directory } => {
                (line.clone(), Risk::of(line, Place { directory: &place.directory.join(directory), ..place }))
            }
            Action::Edit { verb, paths, deletes } => {
                let short = |path: &String| {
                    let path = Path::new(path);
                    format!(
                        " {}",
                        quote(
                            path.strip_prefix(place.directory).unwrap_or(path).as_os_str().as_encoded_bytes()
                        )
                    )
                };
                (
                    format!("{verb}{}", paths.iter().map(short).collect::<String>()),
                    Risk::of_editing(paths, *deletes, place),
                )
            }
            Action::Unknown { .. } | Action::Harmless => {
                let deletes = matches!(self.action, Action::Unknown { deletes: true });
                let risk = if deletes {
                    Risk { effect: Effect::Destructive, ..Risk::UNKNOWN }
                } else {
                    Risk::UNKNOWN
                };
                let directories = vec![place.directory.to_owned()];
                (self.name.clone(), (risk, Targets { directories, ..Targets::default() }))
            }
        }
    }
}

impl Action {
    fn of_patch(patch: &str) -> Self {
        let files = patch.lines().filter_map(|line| line.strip_prefix("*** ")?.split_once(": "));
        let (kinds, paths): (Vec<&str>, _) = files.map(|(kind, path)| (kind, path.trim().to_owned())).unzip();
        let are_all = |wanted| !kinds.is_empty() && kinds.iter().all(|kind| *kind == wanted);
        let verb = if are_all("Add File") {
            "Write"
        } else if are_all("Delete File") {
            "Delete"
        } else {
            "Edit"
        };
        Self::Edit { verb, paths, deletes: kinds.contains(&"Delete File") }
    }
}

fn is_belays(tool: &str) -> bool {
    ["mcp__belay__", "mcp_belay_", "MCP:", "belay-", "belay_"]
        .iter()
        .any(|server| tool.strip_prefix(server).is_some_and(|own| own.starts_with("sandbox_")))
}
