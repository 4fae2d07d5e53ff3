//! Reads Codex's transcripts. A message or a command may appear twice: as an item of the model, and as an event.

use std::collections::HashMap;

use belay_base::quoting::quote;
use serde_json::Value;

use super::{Draft, kept, patch, prompt_of, string, text_of};
use crate::episode::{Act, Edit};

#[derive(Default)]
pub(super) struct Reader {
    has_begun: bool,
    /// The ordinal of the first record to read. Before it, a subagent's file repeats the parent's history.
    first_ordinal: u64,
    /// Maps the session id of a command that was left running to the id of the call that started the command.
    sessions: HashMap<String, Value>,
    /// Maps the id of a call that only waits for a running command to the id of the call that started the command.
    waits: HashMap<String, Value>,
}

impl Reader {
    /// Adds `record` to the draft. Returns false if it is not a Codex record.
    pub(super) fn take(&mut self, record: &Value, draft: &mut Draft) -> bool {
        let payload = &record["payload"];
        match string(&record["type"]) {
            _ if !payload.is_object() => return false,
            "session_meta" if !std::mem::replace(&mut self.has_begun, true) => {
                string(&payload["cwd"]).clone_into(&mut draft.directory);
                self.first_ordinal = payload["subagent_history_start_ordinal"].as_u64().unwrap_or(0);
            }
            _ if record["ordinal"].as_u64().is_some_and(|own| own < self.first_ordinal) => {}
            "response_item" => self.item(payload, draft),
            "event_msg" => event(payload, draft),
            _ => return false,
        }
        true
    }

    fn item(&mut self, item: &Value, draft: &mut Draft) {
        let (call, text) = (string(&item["call_id"]).to_owned(), text_of(&item["content"]));
        match (string(&item["type"]), string(&item["role"])) {
            (_, "user") => prompt_of(&item["content"]).into_iter().for_each(|prompt| draft.begin(&prompt)),
            (_, "assistant") if item["phase"] != "commentary" => draft.say(&text),
            ("local_shell_call", _) => {
                draft.act(Act { call, line: line_of(&item["action"]["command"]), ..Act::default() })
            }
            ("function_call" | "custom_tool_call", _) => {
                let arguments: Value = serde_json::from_str(string(&item["arguments"])).unwrap_or_default();
                let (line, edits) = match string(&item["name"]) {
                    "exec_command" => (line_of(&arguments["cmd"]), None),
                    "shell" | "shell_command" => (line_of(&arguments["command"]), None),
                    "apply_patch" => {
                        named(patch::of_codex(item["input"].as_str().unwrap_or(string(&arguments["input"]))))
                    }
                    "write_stdin" => {
                        return self.waits.extend(
                            self.sessions
                                .get(&arguments["session_id"].to_string())
                                .map(|first| (call, first.clone())),
                        );
                    }
                    // The commands in an `exec` script appear as separate events.
                    "exec" => return,
                    other => (other.to_owned(), Some(Vec::new())),
                };
                let edits =
                    edits.or_else(|| line.contains("*** Begin Patch").then(|| patch::of_codex(&line)));
                draft.act(Act { call, line, edits, ..Act::default() });
            }
            ("function_call_output" | "custom_tool_call_output", _) => {
                let first = self.waits.remove(&call).unwrap_or(call.into());
                let (exit_code, output, session) = result(&text_of(&item["output"]));
                self.sessions.extend(session.map(|session| (session, first.clone())));
                if let Some(act) = draft.called(&first) {
                    act.output = Some(kept(&(act.output.take().unwrap_or_default() + &output)));
                    act.exit_code = exit_code.or(act.exit_code);
                    if exit_code.is_some_and(|code| code != 0)
                        || output.starts_with("apply_patch verification failed")
                    {
                        act.edits.iter_mut().for_each(Vec::clear);
                    }
                }
            }
            _ => {}
        }
    }
}

fn event(event: &Value, draft: &mut Draft) {
    let item = &event["item"];
    let code = |owner: &Value| owner["exit_code"].as_i64().and_then(|code| code.try_into().ok());
    let call = string(&item["id"]).to_owned();
    match (string(&event["type"]), string(&item["type"])) {
        ("user_message", _) => draft.begin(string(&event["message"])),
        ("agent_message", _) if event["phase"] != "commentary" => draft.say(string(&event["message"])),
        ("thread_rolled_back", _) => draft.abandon(event["num_turns"].as_u64().unwrap_or(0) as usize),
        ("task_complete", _) => draft.say(string(&event["last_agent_message"])),
        ("exec_command_end", _) => {
            draft.called(&event["call_id"]).into_iter().for_each(|act| act.exit_code = code(event))
        }
        ("item_completed", "UserMessage") => draft.begin(&text_of(&item["content"])),
        ("item_completed", "AgentMessage") if item["phase"] != "commentary" => {
            draft.say(&text_of(&item["content"]))
        }
        ("item_completed", "CommandExecution") => match draft.called(&item["id"]) {
            Some(act) => act.exit_code = code(item),
            None => {
                let output = (item["status"] != "declined").then(|| kept(string(&item["aggregated_output"])));
                draft.act(Act {
                    call,
                    line: line_of(&item["command"]),
                    exit_code: code(item),
                    output,
                    ..Act::default()
                });
            }
        },
        ("item_completed", "FileChange")
            if draft.called(&item["id"]).is_none()
                && !matches!(string(&item["status"]), "failed" | "declined") =>
        {
            let edit = |(path, change): (&String, &Value)| match (
                string(&change["type"]),
                string(&change["content"]),
            ) {
                ("add", content) => Edit::between(path, "", content, Some(1)),
                ("delete", content) => Edit { is_deleted: true, ..Edit::between(path, content, "", Some(1)) },
                _ => patch::of_hunks(path, string(&change["unified_diff"])),
            };
            let (line, edits) = named(item["changes"].as_object().into_iter().flatten().map(edit).collect());
            draft.act(Act { call, line, edits, exit_code: Some(0), ..Act::default() });
        }
        _ => {}
    }
}

fn named(edits: Vec<Edit>) -> (String, Option<Vec<Edit>>) {
    (
        edits.iter().fold("Edit".to_owned(), |line, edit| format!("{line} {}", quote(edit.path.as_bytes()))),
        Some(edits),
    )
}

/// Converts a command to a shell line. The command is a string or a list of words.
fn line_of(command: &Value) -> String {
    match command.as_array().map(|words| words.iter().map(string).collect::<Vec<_>>()).as_deref() {
        Some([_, "-c" | "-lc", line]) => line.trim().to_owned(),
        Some(words) => words.iter().map(|word| quote(word.as_bytes())).collect::<Vec<_>>().join(" "),
        None => string(command).trim().to_owned(),
    }
}

/// Parses a call's result into the exit code, the output and, if the command is still running, its session id.
fn result(text: &str) -> (Option<i32>, String, Option<String>) {
    if let Ok(wrapped) = serde_json::from_str::<Value>(text)
        && let Some(code) = wrapped["metadata"]["exit_code"].as_i64()
    {
        return (code.try_into().ok(), string(&wrapped["output"]).to_owned(), None);
    }
    let (header, output) = text.split_once("\nOutput:").unwrap_or(("", text));
    let field = |prefix: &str| header.lines().find_map(|line| line.strip_prefix(prefix)).map(str::trim);
    let code = field("Process exited with code ").or(field("Exit code: ")).and_then(|code| code.parse().ok());
    (code, output.to_owned(), field("Process running with session ID ").map(str::to_owned))
}
