//! opencode. It has no hooks, so belay gives it a plugin, which sends the events of Claude Code.

use super::facts::{Facts, Hooks, InMachine, Layout, Server, SignIn};

pub(super) const FACTS: Facts = Facts {
    name: "opencode",
    title: "opencode",
    programs: &["opencode", "opencode.exe"],
    package: Some("opencode-ai"),
    directory: ".config/opencode",
    moved_by: Some(("XDG_CONFIG_HOME", "opencode")),
    in_project: ".opencode",
    state: &[".cache/opencode", ".local/share/opencode", ".local/state/opencode", "/tmp/opencode*"],
    hooks: Hooks {
        file: "plugins/belay.js",
        system_file: "etc/opencode/belay.js",
        container_file: None,
        layout: Layout::Plugin(include_str!("opencode.js")),
        events: &["PreToolUse"],
        telling_events: &["UserPromptSubmit", "PostToolUse"],
        off_switch: None,
        approval: None,
        silence: "it loads no plugins under --pure",
    },
    harmless_tools: "read grep list task todowrite todoread webfetch websearch codesearch question plan_enter plan_exit",
    server: Server::Variable("BELAY_MCP_SERVER"),
    sign_in: SignIn {
        logins: &[],
        other_logins: &[".local/share/opencode/auth.json"],
        preferences: &["opencode.json", "opencode.jsonc", "config.json"],
        variables: &[
            "OPENCODE_API_KEY",
            "ANTHROPIC_API_KEY",
            "OPENAI_API_KEY",
            "GEMINI_API_KEY",
            "GOOGLE_GENERATIVE_AI_API_KEY",
            "OPENROUTER_API_KEY",
            "DEEPSEEK_API_KEY",
            "GROQ_API_KEY",
            "MISTRAL_API_KEY",
            "XAI_API_KEY",
        ],
        hosts: &["opencode.ai", "models.opencode.ai"],
        provider: "opencode",
    },
    in_machine: InMachine { directory: "opencode", variable: Some("OPENCODE_CONFIG_DIR") },
};
