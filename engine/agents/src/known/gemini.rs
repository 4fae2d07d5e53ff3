//! Gemini CLI.

use super::facts::{Facts, Hooks, InMachine, Layout, Server, SignIn};

pub(super) const FACTS: Facts = Facts {
    name: "gemini",
    title: "Gemini CLI",
    programs: &["gemini"],
    package: Some("@google/gemini-cli"),
    directory: ".gemini",
    moved_by: Some(("GEMINI_CLI_HOME", ".gemini")),
    in_project: ".gemini",
    state: &["/tmp/gemini*"],
    hooks: Hooks {
        file: "settings.json",
        system_file: "etc/gemini-cli/settings.json",
        container_file: Some("extensions/belay/hooks/hooks.json"),
        layout: Layout::NamedGroups,
        events: &["BeforeTool", "AfterTool", "SessionStart", "BeforeAgent", "AfterAgent", "SessionEnd"],
        telling_events: &["BeforeAgent", "AfterTool"],
        off_switch: Some(("/hooksConfig/enabled", false)),
        approval: None,
        silence: "it skips hooks until you trust the folder",
    },
    harmless_tools: "read_file read_many_files list_directory glob grep_search web_fetch google_web_search get_internal_docs \
        write_todos update_topic ask_user enter_plan_mode exit_plan_mode activate_skill invoke_agent complete_task",
    server: Server::File("settings.json"),
    sign_in: SignIn {
        logins: &["oauth_creds.json", "gemini-credentials.json", "google_accounts.json"],
        other_logins: &[],
        preferences: &["settings.json", ".env"],
        variables: &[
            "GEMINI_API_KEY",
            "GOOGLE_API_KEY",
            "GOOGLE_CLOUD_PROJECT",
            "GOOGLE_GEMINI_BASE_URL",
            "GEMINI_MODEL",
        ],
        hosts: &[
            "generativelanguage.googleapis.com",
            "cloudcode-pa.googleapis.com",
            "oauth2.googleapis.com",
            "www.googleapis.com",
            "accounts.google.com",
        ],
        provider: "google",
    },
    in_machine: InMachine { directory: "gemini/.gemini", variable: Some("GEMINI_CLI_HOME") },
};
