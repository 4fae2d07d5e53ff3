//! The services that agents sign in to. A key is sent only to the hosts of its own service.

pub(crate) struct Provider {
    /// The name by which opencode's files know it.
    pub name: &'static str,
    /// The variables that hold its keys.
    pub keys: &'static str,
    /// The variable that names another server in place of the usual hosts.
    pub url_variable: Option<&'static str>,
    pub hosts: &'static str,
    /// Where its OAuth logins are renewed.
    pub token_url: Option<&'static str>,
}

const fn with_keys(name: &'static str, keys: &'static str, hosts: &'static str) -> Provider {
    Provider { name, keys, url_variable: None, hosts, token_url: None }
}

pub(crate) const PROVIDERS: [Provider; 14] = [
    Provider {
        url_variable: Some("ANTHROPIC_BASE_URL"),
        token_url: Some("https://platform.claude.com/v1/oauth/token"),
        ..with_keys(
            "anthropic",
            "ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN CLAUDE_CODE_OAUTH_TOKEN",
            "api.anthropic.com",
        )
    },
    Provider {
        url_variable: Some("OPENAI_BASE_URL"),
        token_url: Some("https://auth.openai.com/oauth/token"),
        ..with_keys("openai", "OPENAI_API_KEY CODEX_API_KEY", "api.openai.com chatgpt.com")
    },
    Provider {
        url_variable: Some("GOOGLE_GEMINI_BASE_URL"),
        token_url: Some("https://oauth2.googleapis.com/token"),
        ..with_keys(
            "google",
            "GEMINI_API_KEY GOOGLE_API_KEY GOOGLE_GENERATIVE_AI_API_KEY",
            "generativelanguage.googleapis.com aiplatform.googleapis.com",
        )
    },
    Provider {
        token_url: Some("https://chat.qwen.ai/api/v1/oauth2/token"),
        ..with_keys(
            "alibaba",
            "DASHSCOPE_API_KEY BAILIAN_CODING_PLAN_API_KEY",
            "dashscope.aliyuncs.com dashscope-intl.aliyuncs.com *.dashscope.aliyuncs.com",
        )
    },
    Provider {
        url_variable: Some("COPILOT_PROVIDER_BASE_URL"),
        ..with_keys("", "COPILOT_PROVIDER_API_KEY COPILOT_PROVIDER_BEARER_TOKEN", "")
    },
    with_keys(
        "github-copilot",
        "COPILOT_GITHUB_TOKEN GH_TOKEN GITHUB_TOKEN",
        "api.github.com *.githubcopilot.com",
    ),
    with_keys("cursor", "CURSOR_API_KEY", "*.cursor.sh *.cursorapi.com"),
    with_keys("opencode", "OPENCODE_API_KEY", "opencode.ai"),
    with_keys("opencode-go", "", "opencode.ai"),
    with_keys("openrouter", "OPENROUTER_API_KEY", "openrouter.ai"),
    with_keys("deepseek", "DEEPSEEK_API_KEY", "api.deepseek.com"),
    with_keys("groq", "GROQ_API_KEY", "api.groq.com"),
    with_keys("mistral", "MISTRAL_API_KEY", "api.mistral.ai"),
    with_keys("xai", "XAI_API_KEY", "api.x.ai"),
];

impl Provider {
    pub(crate) fn named(name: &str) -> Option<&'static Self> {
        PROVIDERS.iter().find(|own| own.name == name)
    }

    pub(crate) fn of_key(variable: &str) -> Option<&'static Self> {
        PROVIDERS.iter().find(|own| own.keys.split_whitespace().any(|key| key == variable))
    }
}
