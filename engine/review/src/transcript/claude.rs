//! Reads Claude Code's transcripts.

use serde_json::Value;

use super::{Draft, kept, prompt_of, string, text_of};
use crate::episode::{Act, Edit};

const BOOKKEEPING: [&str; 5] =
    ["summary", "system", "file-history-snapshot", "queue-operation", "attachment"];

#[derive(Default)]
pub(super) struct Reader {
    /// Whether the first message is marked `isSidechain`. In a subagent's own file, every message is.
    is_side_chain: Option<bool>,
    /// The id of the latest reply. One reply can span several lines.
    reply: Value,
    /// For each prompt that has not been replaced: the id of the record before it, and the number of its episode.
    prompts: Vec<(Value, usize)>,
    /// Whether the records name their predecessors, in `parentUuid`.
    has_links: bool,
    /// The inputs of the edit calls that have no result yet, by call id.
    inputs: std::collections::HashMap<String, Value>,
}

impl Reader {
    /// Adds `record` to the draft. Returns false if it is not a Claude Code record.
    pub(super) fn take(&mut self, record: &Value, draft: &mut Draft) -> bool {
        let (kind, content) = (string(&record["type"]), &record["message"]["content"]);
        if !matches!(kind, "user" | "assistant") || content.is_null() {
            return BOOKKEEPING.contains(&kind);
        }
        record["cwd"]
            .as_str()
            .filter(|_| draft.directory.is_empty())
            .into_iter()
            .for_each(|cwd| cwd.clone_into(&mut draft.directory));
        let is_side_chain = record["isSidechain"] == true;
        let speaks = *self.is_side_chain.get_or_insert(is_side_chain) == is_side_chain
            && ["isMeta", "isCompactSummary", "isApiErrorMessage"].iter().all(|flag| record[flag] != true);
        let (blocks, text) = (content.as_array().map_or(&[][..], Vec::as_slice), text_of(content));
        let of_type = |wanted: &'static str| blocks.iter().filter(move |block| block["type"] == wanted);
        if kind == "user" {
            of_type("tool_result").for_each(|result| self.answer(result, &record["toolUseResult"], draft));
            if let Some(prompt) =
                prompt_of(content).filter(|_| speaks && of_type("tool_result").next().is_none())
            {
                self.begin(record, &prompt, draft);
            }
            return true;
        }
        self.has_links |= record["parentUuid"].is_string();
        if speaks {
            let id = &record["message"]["id"];
            let earlier = if !id.is_null() && *id == self.reply {
                draft.episode().last_message.clone()
            } else {
                String::new()
            };
            draft.say(&format!("{earlier}\n{text}"));
            self.reply = id.clone();
        }
        of_type("tool_use").for_each(|call| self.call(call, draft));
        true
    }

    /// Starts an episode. If an earlier prompt follows the same record, the new prompt replaces that prompt and
    /// everything after it.
    fn begin(&mut self, record: &Value, prompt: &str, draft: &mut Draft) {
        let parent = record.get("parentUuid").filter(|parent| parent.is_string() || self.has_links);
        if let Some(index) = self.prompts.iter().position(|(own, _)| Some(own) == parent) {
            draft.abandon(draft.count + 1 - self.prompts[index].1);
            self.prompts.truncate(index);
        }
        draft.begin(prompt);
        self.prompts.extend(record.get("parentUuid").map(|parent| (parent.clone(), draft.count)));
    }

    fn call(&mut self, call: &Value, draft: &mut Draft) {
        let (id, name, input) = (string(&call["id"]).to_owned(), string(&call["name"]), &call["input"]);
        let (line, edits) = match name {
            "Bash" => (string(&input["command"]).trim().to_owned(), None),
            "Edit" | "MultiEdit" | "Write" | "NotebookEdit" => {
                self.inputs.insert(id.clone(), input.clone());
                (format!("{name} {}", belay_base::quoting::quote(path(input).as_bytes())), Some(Vec::new()))
            }
            _ => (name.to_owned(), Some(Vec::new())),
        };
        draft.act(Act { call: id, line, edits, ..Act::default() });
    }

    fn answer(&mut self, result: &Value, details: &Value, draft: &mut Draft) {
        let (text, input) = (text_of(&result["content"]), self.inputs.remove(string(&result["tool_use_id"])));
        let Some(act) = draft.called(&result["tool_use_id"]) else { return };
        let code =
            text.strip_prefix("Exit code ").and_then(|rest| rest.split_whitespace().next()?.parse().ok());
        // An error without an exit code means that the call was refused.
        if result["is_error"] == true && code.is_none() {
            return;
        }
        let is_unfinished = details["interrupted"] == true || details["backgroundTaskId"].is_string();
        act.exit_code = code.filter(|_| result["is_error"] == true).or((!is_unfinished).then_some(0));
        if let Some(input) = input {
            act.edits = Some(edits(&input, details["originalFile"].as_str()));
        } else if !is_unfinished {
            act.output = Some(kept(&text));
        }
    }
}

fn path(input: &Value) -> &str {
    input["file_path"].as_str().unwrap_or(string(&input["notebook_path"]))
}

fn edits(input: &Value, original: Option<&str>) -> Vec<Edit> {
    if let Some(content) = input["content"].as_str() {
        return vec![Edit::between(path(input), original.unwrap_or_default(), content, Some(1))];
    }
    let edit = |part: &Value| {
        let old = string(&part["old_string"]);
        let first = original.and_then(|file| Some(file[..file.find(old)?].matches('\n').count() as u32 + 1));
        Edit::between(path(input), old, string(&part["new_string"]), first)
    };
    input["edits"].as_array().map_or_else(|| vec![edit(input)], |parts| parts.iter().map(edit).collect())
}
