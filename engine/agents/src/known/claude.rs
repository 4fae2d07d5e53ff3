//! Claude Code.

use super::facts::{Facts, Hooks, InMachine, Layout, Server, SignIn, TELLING_EVENTS};

pub(super) const FACTS: Facts = Facts {
    name: "claude",
    title: "Claude Code",
    programs: &["claude"],
    package: Some("@anthropic-ai/claude-code"),
    directory: ".claude",
    moved_by: Some(("CLAUDE_CONFIG_DIR", "")),
    in_project: ".claude",
    state: &[
        ".claude.json*",
        ".cache/claude*",
        ".local/state/claude",
        "/tmp/claude*",
        "/tmp/srt-*",
        "/tmp/cc-socks*",
    ],
    hooks: Hooks {
        file: "settings.json",
        system_file: "etc/claude-code/managed-settings.json",
        container_file: None,
        layout: Layout::Groups,
        events: &[
            "PreToolUse",
            "PostToolUse",
            "PostToolUseFailure",
            "SessionStart",
            "UserPromptSubmit",
            "Stop",
            "SessionEnd",
            "Interrupt",
            "StopFailure",
            "PreSkillShellCommand",
        ],
        telling_events: TELLING_EVENTS,
        off_switch: Some(("/disableAllHooks", true)),
        approval: None,
        silence: "it skips hooks under --bare, and until you trust the folder",
    },
    harmless_tools: "Read Grep Glob LS LSP WebFetch WebSearch ToolSearch ListMcpResourcesTool ReadMcpResourceTool \
        TodoWrite TaskCreate TaskGet TaskUpdate TaskList TaskOutput BashOutput CronList ScheduleWakeup AskUserQuestion \
        EnterPlanMode ExitPlanMode SendMessage PushNotification ReadNotifications StructuredOutput Agent Task Workflow Skill",
    server: Server::Flag("--mcp-config"),
    sign_in: SignIn {
        logins: &[".credentials.json"],
        other_logins: &[".claude.json"],
        preferences: &["settings.json", "settings.local.json"],
        variables: &[
            "ANTHROPIC_API_KEY",
            "ANTHROPIC_AUTH_TOKEN",
            "CLAUDE_CODE_OAUTH_TOKEN",
            "ANTHROPIC_BASE_URL",
            "ANTHROPIC_MODEL",
        ],
        hosts: &["api.anthropic.com", "claude.ai", "claude.com", "platform.claude.com"],
        provider: "anthropic",
    },
    in_machine: InMachine { directory: "claude", variable: Some("CLAUDE_CONFIG_DIR") },
};
