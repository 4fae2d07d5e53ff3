//! Sends Claude Code's hook events one at a time, so that a test can interleave several agents.

use std::cell::{Cell, RefCell};
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::{Background, Outcome, World};

/// A script that calls the hook for each directory and event that it reads. belay treats a hook's parent process as the
/// agent. That parent must not be the test program, whose other children belong to other tests.
const AGENT: &str = r#"while read -r directory && read -r event; do
    cd "$directory" && "$BELAY" hook claude <<<"$event" || echo FAILED; cd /; printf '\0'
done"#;

pub struct Conversation<'a> {
    world: &'a World,
    agent: RefCell<Background>,
    session: String,
    directory: RefCell<PathBuf>,
    calls: Cell<u32>,
    /// The hooks' replies since [`heard`](Self::heard) was last called.
    replies: RefCell<String>,
}

/// A tool call that the hooks have allowed, and whose `PostToolUse` event has not been sent yet.
pub struct Call<'a> {
    conversation: &'a Conversation<'a>,
    fields: Value,
}

impl World {
    /// Starts a conversation in the project, and sends its first prompt.
    pub fn conversation(&self, session: &str) -> Conversation<'_> {
        self.conversation_in(session, "project")
    }

    /// Like [`conversation`](Self::conversation), in `directory`, which is relative to the scratch home.
    pub fn conversation_in(&self, session: &str, directory: &str) -> Conversation<'_> {
        let mut agent = self.command("bash");
        agent.args(["--norc", "-c", "eval \"$AGENT\""]).env("AGENT", AGENT).current_dir("/");
        let conversation = Conversation {
            world: self,
            agent: Background(agent.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()).into(),
            session: session.to_owned(),
            directory: self.path(directory).into(),
            calls: Cell::new(0),
            replies: RefCell::default(),
        };
        conversation.prompt("work");
        conversation
    }
}

impl Conversation<'_> {
    /// Changes the agent's working directory. `directory` is relative to the scratch home.
    pub fn move_to(&self, directory: &str) {
        self.directory.replace(self.world.path(directory));
    }

    /// Sends one event, and returns the reply.
    pub fn event(&self, name: &str, mut fields: Value) -> String {
        let directory = self.directory.borrow();
        (fields["session_id"], fields["cwd"], fields["hook_event_name"]) =
            (json!(self.session), json!(*directory), json!(name));
        let (agent, mut reply) = (&mut self.agent.borrow_mut().0, Vec::new());
        writeln!(agent.stdin.as_mut().unwrap(), "{}\n{fields}", directory.display()).unwrap();
        BufReader::new(agent.stdout.as_mut().unwrap()).read_until(0, &mut reply).unwrap();
        let reply = String::from_utf8(reply).unwrap().replace('\0', "");
        assert!(!reply.ends_with("FAILED\n"), "the hook failed on {fields}");
        self.replies.borrow_mut().push_str(&reply);
        reply
    }

    pub fn prompt(&self, text: &str) {
        self.event("UserPromptSubmit", json!({"prompt": text}));
    }

    pub fn stop(&self) {
        self.event("Stop", json!({"last_assistant_message": "Done."}));
    }

    /// Begins a tool call. After an undo, the hook denies the first attempt to report the undo, so this tries again as
    /// a real agent would.
    pub fn begin_tool(&self, tool: &str, input: &Value) -> Call<'_> {
        for _ in 0..2 {
            self.calls.set(self.calls.get() + 1);
            let id = format!("{}-{}", self.session, self.calls.get());
            let fields = json!({"tool_name": tool, "tool_use_id": id, "tool_input": input});
            if !self.event("PreToolUse", fields.clone()).contains(r#""deny""#) {
                return Call { conversation: self, fields };
            }
        }
        panic!("{input} was denied twice: {}", self.heard());
    }

    pub fn begin(&self, line: &str) -> Call<'_> {
        self.begin_tool("Bash", &json!({"command": line}))
    }

    pub fn begin_write(&self, name: &str, text: &str) -> Call<'_> {
        self.begin_tool("Write", &json!({"file_path": self.directory.borrow().join(name), "content": text}))
    }

    /// Runs a shell command as one whole step. The command must succeed.
    #[track_caller]
    pub fn run(&self, line: &str) {
        self.begin(line).perform().end();
    }

    /// Writes a file with the `Write` tool, as one whole step.
    pub fn write(&self, name: &str, text: &str) {
        self.begin_write(name, text).perform().end();
    }

    /// Returns all of the hooks' replies since the last call.
    pub fn heard(&self) -> String {
        self.replies.take()
    }

    /// Sends a new prompt and runs `ls`. Returns what the hooks tell the agent during those events.
    pub fn news(&self) -> String {
        self.heard();
        self.prompt("go on");
        self.run("ls");
        self.heard()
    }
}

impl Call<'_> {
    /// Runs the call's command, which must succeed, or writes the call's file.
    #[must_use]
    #[track_caller]
    pub fn perform(self) -> Self {
        let (world, input) = (self.conversation.world, &self.fields["tool_input"]);
        if let Some(line) = input["command"].as_str() {
            let mut shell = world.command("bash");
            shell.args(["--norc", "-ec", line]).current_dir(&*self.conversation.directory.borrow());
            Outcome::of(&mut shell).succeeded(line);
        } else {
            world.write(input["file_path"].as_str().unwrap(), input["content"].as_str().unwrap());
        }
        self
    }

    pub fn end(self) {
        self.end_with(json!({"stdout": "", "stderr": "", "interrupted": false}));
    }

    pub fn end_with(mut self, response: Value) {
        self.fields["tool_response"] = response;
        self.conversation.event("PostToolUse", self.fields);
    }
}
