//! Codex.

use super::facts::{Facts, Hooks, InMachine, Layout, Server, SignIn, TELLING_EVENTS};

pub(super) const FACTS: Facts = Facts {
    name: "codex",
    title: "Codex",
    programs: &["codex"],
    package: Some("@openai/codex"),
    directory: ".codex",
    moved_by: Some(("CODEX_HOME", "")),
    in_project: ".codex",
    state: &["/tmp/codex*"],
    hooks: Hooks {
        file: "hooks.json",
        system_file: "etc/codex/hooks.json",
        container_file: None,
        layout: Layout::Groups,
        events: &[
            "PreToolUse",
            "PostToolUse",
            "SessionStart",
            "UserPromptSubmit",
            "Stop",
            "SessionEnd",
            "Interrupt",
        ],
        telling_events: TELLING_EVENTS,
        off_switch: Some(("/features/hooks", false)),
        approval: Some("Codex skips new hooks until you approve them: type /hooks in it once"),
        silence: "it calls them from the first prompt on, once you have approved them with /hooks",
    },
    harmless_tools: "update_plan view_image web_search tool_search request_user_input spawn_agent wait_agent send_input \
        resume_agent close_agent list_mcp_resources list_mcp_resource_templates read_mcp_resource",
    server: Server::Override,
    sign_in: SignIn {
        logins: &["auth.json"],
        other_logins: &[],
        preferences: &["config.toml", ".env"],
        variables: &["OPENAI_API_KEY", "CODEX_API_KEY", "OPENAI_BASE_URL"],
        hosts: &["api.openai.com", "auth.openai.com", "chatgpt.com"],
        provider: "openai",
    },
    in_machine: InMachine { directory: "codex", variable: Some("CODEX_HOME") },
};
