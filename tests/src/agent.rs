//! A scripted agent, for the host or a machine.

use serde_json::json;

use crate::World;

/// The scripted agent's source code, in Python.
pub const AGENT: &str = include_str!("agent.py");

/// Builds the agent's input for one run. A step that begins with `!` runs without the hooks, as an outside edit.
pub fn script(prompt: &str, steps: &[impl AsRef<str>], last_message: &str) -> String {
    let step =
        |line: &str| line.strip_prefix('!').map_or(json!(["run", line]), |line| json!(["outside", line]));
    let steps = steps.iter().map(|line| step(line.as_ref()));
    [json!(["prompt", prompt])]
        .into_iter()
        .chain(steps)
        .chain([json!(["say", last_message])])
        .map(|line| format!("{line}\n"))
        .collect()
}

impl World {
    /// Has the scripted agent do one run in the project. The arguments are as for [`script`].
    pub fn work(&self, prompt: &str, steps: &[impl AsRef<str>], last_message: &str) {
        self.write("agent.py", AGENT);
        self.write("script.jsonl", script(prompt, steps, last_message));
        self.sh("python3 ../agent.py < ../script.jsonl");
    }
}
