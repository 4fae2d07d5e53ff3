//! Cursor. It also runs the hooks of Claude Code, and has the same names for its tools.

use super::facts::{Facts, Hooks, InMachine, Layout, Server, SignIn};

pub(super) const FACTS: Facts = Facts {
    name: "cursor",
    title: "Cursor",
    programs: &["cursor-agent", "cursor"],
    package: None,
    directory: ".cursor",
    moved_by: None,
    in_project: ".cursor",
    state: &[".config/cursor"],
    hooks: Hooks {
        file: "hooks.json",
        system_file: "etc/cursor/hooks.json",
        container_file: None,
        layout: Layout::Flat { command: "command", timeout: "timeout" },
        events: &[
            "preToolUse",
            "postToolUse",
            "postToolUseFailure",
            "beforeSubmitPrompt",
            "afterAgentResponse",
            "stop",
            "sessionEnd",
        ],
        telling_events: &["postToolUse"],
        off_switch: None,
        approval: None,
        silence: "it skips hooks until you trust the workspace",
    },
    harmless_tools: "",
    server: Server::File("mcp.json"),
    sign_in: SignIn {
        logins: &[],
        other_logins: &[".config/cursor/auth.json"],
        preferences: &[],
        variables: &["CURSOR_API_KEY"],
        hosts: &["*.cursor.sh", "*.cursorapi.com"],
        provider: "cursor",
    },
    in_machine: InMachine { directory: "cursor", variable: None },
};
