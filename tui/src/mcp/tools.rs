//! The MCP tools' names, descriptions and parameters, and the checking of a call's arguments.

use belay_base::error::{Error, ErrorKind, Result};
use rmcp::model::{JsonObject, ToolAnnotations};
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Job {
    Checkpoint,
    CheckpointList,
    Rewind,
    Undo,
    StepList,
    CommentList,
    Diff,
    Exec,
    ReadFile,
    Fork,
    List,
}

pub(super) struct Tool {
    pub(super) job: Job,
    pub(super) name: &'static str,
    description: &'static str,
    /// The name, JSON type and description of each parameter other than `sandbox`.
    parameters: &'static [(&'static str, &'static str, &'static str)],
    required: &'static [&'static str],
}

pub(super) static TOOLS: [Tool; 11] = [
    Tool {
        job: Job::Checkpoint,
        name: "sandbox_checkpoint",
        description: "Save the sandbox as it is: a folder's files, a container's project and home, or a machine's disk, memory, processes and mounts. \
            If the result has `rewound: true`, you have been brought back to this moment: read its `message` first.",
        parameters: &[("label", "string", "A name to find it by")],
        required: &[],
    },
    Tool {
        job: Job::CheckpointList,
        name: "sandbox_checkpoint_list",
        description: "List the newest checkpoints, oldest first.",
        parameters: &[("limit", "integer", "How many; 50 by default")],
        required: &[],
    },
    Tool {
        job: Job::Rewind,
        name: "sandbox_rewind",
        description: "Return to a checkpoint. The current state is saved first, as `saved`. If you run inside a \
            machine, your own memory goes back too, and the note is all that you will know of why.",
        parameters: &[
            (
                "to",
                "string",
                "A checkpoint's id, number or label, `@~2`, or a time; by default the last manual checkpoint",
            ),
            ("note", "string", "What was tried, and why it is taken back"),
            ("dry_run", "boolean", "Only say what would change"),
        ],
        required: &[],
    },
    Tool {
        job: Job::Undo,
        name: "sandbox_undo",
        description: "Take back one step, and keep all other work. If later work is in the way, nothing is changed and \
            the error names the paths. If the result has `complete: false`, read `kept` for what was not put back.",
        parameters: &[
            (
                "step",
                "integer",
                "A number from sandbox_step_list; by default the last step that changed something",
            ),
            ("only", "array", "Take back only these paths. PATH:LINE means the change at that line"),
            ("keep", "array", "Leave these paths as they are"),
            ("overwrite", "boolean", "Where later work is in the way, take that back too"),
            (
                "files_only",
                "boolean",
                "In a machine, change only the mounts, and leave the machine running as it is",
            ),
            ("note", "string", "Why it is taken back"),
            ("dry_run", "boolean", "Only say what would change"),
        ],
        required: &[],
    },
    Tool {
        job: Job::StepList,
        name: "sandbox_step_list",
        description: "List the newest steps, oldest first: the commands and tool calls that ran, with their numbers.",
        parameters: &[("limit", "integer", "How many; 50 by default")],
        required: &[],
    },
    Tool {
        job: Job::CommentList,
        name: "sandbox_comment_list",
        description: "List the newest comments that the user has written on lines of code, each with its path, its current line \
            and the code. `outdated` means that the code has changed since.",
        parameters: &[("limit", "integer", "How many; 50 by default")],
        required: &[],
    },
    Tool {
        job: Job::Diff,
        name: "sandbox_diff",
        description: "List the files, packages and processes that differ between two states.",
        parameters: &[
            ("from", "string", "A checkpoint; by default the last manual one"),
            ("to", "string", "A checkpoint, or `now`, which is the default"),
            ("patch", "boolean", "Add the changed lines, as a unified diff"),
        ],
        required: &[],
    },
    Tool {
        job: Job::Exec,
        name: "sandbox_exec",
        description: "Run a shell command in the sandbox, with a checkpoint before and after it.",
        parameters: &[
            ("command", "string", "A line for `sh -c`"),
            ("workdir", "string", "Where to run it"),
            ("timeout_seconds", "integer", "Kill it after this long; 540 by default"),
        ],
        required: &["command"],
    },
    Tool {
        job: Job::ReadFile,
        name: "sandbox_read_file",
        description: "Read a file as it is now, or as it was at a checkpoint, even if it has been deleted since.",
        parameters: &[
            ("path", "string", "Relative in a folder, and otherwise absolute"),
            ("at", "string", "A checkpoint, or `now`, which is the default"),
            ("offset", "integer", "The byte to begin at, such as an earlier result's `next_offset`"),
        ],
        required: &["path"],
    },
    Tool {
        job: Job::Fork,
        name: "sandbox_fork",
        description: "Make a new sandbox from a checkpoint, to try something without touching this one.",
        parameters: &[
            ("name", "string", "The new sandbox's name"),
            ("from", "string", "A checkpoint, or `now`, which is the default"),
        ],
        required: &["name"],
    },
    Tool {
        job: Job::List,
        name: "sandbox_list",
        description: "List the sandboxes that you can reach.",
        parameters: &[],
        required: &[],
    },
];

impl Tool {
    pub(super) fn is_read_only(&self) -> bool {
        matches!(
            self.job,
            Job::CheckpointList | Job::StepList | Job::CommentList | Job::Diff | Job::ReadFile | Job::List
        )
    }

    pub(super) fn makes_sandbox(&self) -> bool {
        self.job == Job::Fork
    }

    fn all_parameters(&self) -> impl Iterator<Item = &(&'static str, &'static str, &'static str)> {
        (self.job != Job::List)
            .then_some(&("sandbox", "string", "The sandbox's name"))
            .into_iter()
            .chain(self.parameters)
    }

    pub(super) fn describe(&self, needs_sandbox: bool) -> rmcp::model::Tool {
        let property = |(name, kind, description): &(&str, &str, _)| {
            let mut schema = json!({"type": kind, "description": description});
            if *kind == "array" {
                schema["items"] = json!({"type": "string"});
            }
            (name.to_string(), schema)
        };
        let required: Vec<&&str> = (needs_sandbox && self.job != Job::List)
            .then_some(&"sandbox")
            .into_iter()
            .chain(self.required)
            .collect();
        let schema = [
            ("type", json!("object")),
            ("properties", Value::Object(self.all_parameters().map(property).collect())),
            ("required", json!(required)),
            ("additionalProperties", json!(false)),
        ];
        let annotations = ToolAnnotations::new()
            .read_only(self.is_read_only())
            .destructive(matches!(self.job, Job::Rewind | Job::Undo | Job::Exec))
            .open_world(self.job == Job::Exec);
        let schema: JsonObject = schema.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        rmcp::model::Tool::new(self.name, self.description, schema).with_annotations(annotations)
    }

    /// Validates a call's arguments. Unknown names are errors, so a misspelled `dry_run` cannot cause a real rewind.
    pub(super) fn check(&self, mut given: JsonObject) -> Result<Arguments> {
        given.retain(|_, value| !value.is_null());
        let names = || self.all_parameters().map(|(name, ..)| *name).collect::<Vec<_>>().join(", ");
        let wrong = |message: String| {
            Error::new(ErrorKind::Usage, message).with_hint(format!("{} takes {}", self.name, names()))
        };
        for (name, value) in &mut given {
            let (_, kind, _) = self
                .all_parameters()
                .find(|(own, ..)| own == name)
                .ok_or_else(|| wrong(format!("there is no argument {name:?}")))?;
            match (*kind, &*value) {
                ("string", Value::String(_)) | ("boolean", Value::Bool(_)) => {}
                // Accept a number for a string, since a checkpoint can be named by its number.
                ("string", Value::Number(number)) => *value = number.to_string().into(),
                ("array", Value::Array(items)) if items.iter().all(Value::is_string) => {}
                ("integer", value) if value.is_u64() => {}
                _ => return Err(wrong(format!("{name} must be of type {kind}"))),
            }
        }
        match self.required.iter().find(|name| !given.contains_key(**name)) {
            Some(name) => Err(wrong(format!("{name} is missing"))),
            None => Ok(Arguments(given)),
        }
    }
}

/// A call's arguments, already validated against its tool's parameters.
pub(super) struct Arguments(JsonObject);

impl Arguments {
    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.as_str()
    }

    pub(super) fn texts(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.get(name).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
    }

    pub(super) fn number(&self, name: &str) -> Option<u64> {
        self.0.get(name)?.as_u64()
    }

    pub(super) fn flag(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|value| value == true)
    }
}
