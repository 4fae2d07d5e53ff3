//! Qwen Code. It has the events and replies of Claude Code, and most of the tools of Gemini CLI.

use super::facts::{BORROWED_EVENTS, Facts, Hooks, InMachine, Layout, Server, SignIn};

pub(super) const FACTS: Facts = Facts {
    name: "qwen",
    title: "Qwen Code",
    programs: &["qwen"],
    package: Some("@qwen-code/qwen-code"),
    directory: ".qwen",
    moved_by: Some(("QWEN_HOME", "")),
    in_project: ".qwen",
    state: &["/tmp/qwen*"],
    hooks: Hooks {
        file: "settings.json",
        system_file: "etc/qwen-code/settings.json",
        container_file: None,
        layout: Layout::NamedGroups,
        events: BORROWED_EVENTS,
        telling_events: &["UserPromptSubmit", "PostToolUse"],
        off_switch: Some(("/disableAllHooks", true)),
        approval: None,
        silence: "it skips hooks in a folder that you do not trust",
    },
    harmless_tools: "agent send_message todo_write ask_user_question get_goal update_goal lsp",
    server: Server::Flag("--mcp-config"),
    sign_in: SignIn {
        logins: &["oauth_creds.json"],
        other_logins: &[],
        preferences: &["settings.json", ".env"],
        variables: &[
            "OPENAI_API_KEY",
            "OPENAI_BASE_URL",
            "OPENAI_MODEL",
            "QWEN_MODEL",
            "DASHSCOPE_API_KEY",
            "BAILIAN_CODING_PLAN_API_KEY",
        ],
        hosts: &["chat.qwen.ai", "portal.qwen.ai"],
        provider: "alibaba",
    },
    in_machine: InMachine { directory: "qwen", variable: Some("QWEN_HOME") },
};
