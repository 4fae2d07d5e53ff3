//! GitHub Copilot CLI. Under capitalised event names it sends Claude Code's fields and tool names, without a call's id.
//! It also runs the hooks in a project's settings for Claude Code.

use super::facts::{BORROWED_EVENTS, Facts, Hooks, InMachine, Layout, Server, SignIn, TELLING_EVENTS};

pub(super) const FACTS: Facts = Facts {
    name: "copilot",
    title: "Copilot CLI",
    programs: &["copilot"],
    package: Some("@github/copilot"),
    directory: ".copilot",
    moved_by: Some(("COPILOT_HOME", "")),
    in_project: ".github",
    state: &[".cache/copilot", "/tmp/copilot*"],
    hooks: Hooks {
        file: "hooks/belay.json",
        system_file: "etc/github-copilot/policy.d/belay.json",
        container_file: Some("hooks/belay.json"),
        layout: Layout::Flat { command: "bash", timeout: "timeoutSec" },
        events: BORROWED_EVENTS,
        telling_events: TELLING_EVENTS,
        off_switch: Some(("/disableAllHooks", true)),
        approval: None,
        silence: "it skips a project's hooks until you trust the folder",
    },
    harmless_tools: "read_bash list_bash read_agent write_agent list_agents skill sql session_store_sql report_intent \
        fetch_copilot_cli_documentation",
    server: Server::Flag("--additional-mcp-config"),
    sign_in: SignIn {
        logins: &["config.json"],
        other_logins: &[],
        preferences: &["settings.json"],
        variables: &[
            "COPILOT_GITHUB_TOKEN",
            "GH_TOKEN",
            "GITHUB_TOKEN",
            "COPILOT_MODEL",
            "COPILOT_OFFLINE",
            "COPILOT_PROVIDER_API_KEY",
            "COPILOT_PROVIDER_BEARER_TOKEN",
            "COPILOT_PROVIDER_BASE_URL",
            "COPILOT_PROVIDER_TYPE",
            "COPILOT_PROVIDER_WIRE_API",
        ],
        hosts: &["api.github.com", "*.githubcopilot.com"],
        provider: "github-copilot",
    },
    in_machine: InMachine { directory: "copilot", variable: Some("COPILOT_HOME") },
};
