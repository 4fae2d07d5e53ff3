//! What a log entry holds.

use std::collections::BTreeMap;

use belay_base::ids::CheckpointNumber;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum LogKind {
    Checkpoint,
    Label,
    /// A command is about to run.
    Start,
    /// A command has ended.
    Command,
    Rewind,
    Undo,
    Redo,
    /// A machine's connection to a host was allowed or refused, for the first time since the last checkpoint.
    Network,
    Rule,
    /// An agent's run begins.
    Prompt,
    /// An agent's run has ended.
    Message,
    /// An agent's command was denied.
    Denied,
    Restore,
    /// Checkpoints were removed.
    Prune,
    /// Paths were erased from every checkpoint.
    Forget,
    Retention,
    /// The earlier entries were imported from an archive.
    Import,
    /// A run was accepted or rejected.
    Decision,
    /// Checkpoints were rewritten to leave out data that was lost to damage.
    Repair,
    /// A secret was sent to one of its hosts.
    Secret,
}

/// One entry of the log. Its fields are in alphabetical order, so that its JSON is canonical. The entry's hash is
/// computed from that JSON without `hash`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogEntry {
    pub actor: String,
    /// The checkpoint that was created or returned to, or that a command started from.
    pub checkpoint: Option<String>,
    pub command: Option<String>,
    /// The values are only strings, integers and booleans.
    pub details: BTreeMap<String, Value>,
    pub exit_code: Option<i32>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub hash: String,
    pub kind: LogKind,
    pub prev_hash: String,
    pub sandbox: String,
    pub seq: u64,
    pub time: Timestamp,
    pub trace_id: Option<String>,
}

/// The content of a log entry, before it is appended and gets its number and hash.
pub struct Event<'a> {
    pub kind: LogKind,
    pub actor: &'a str,
    pub checkpoint: Option<CheckpointNumber>,
    pub command: Option<&'a str>,
    pub exit_code: Option<i32>,
    pub trace_id: Option<String>,
    /// A JSON object. Its null fields are left out of the entry.
    pub details: Value,
}

impl<'a> Event<'a> {
    pub fn new(kind: LogKind, actor: &'a str, details: Value) -> Self {
        Self { kind, actor, checkpoint: None, command: None, exit_code: None, trace_id: None, details }
    }
}

impl LogEntry {
    pub fn detail(&self, name: &str) -> Option<&str> {
        self.details.get(name)?.as_str()
    }
}
