//! Finds the credentials in a program's login or settings file, and makes a stand-in for the file that has none.

use std::path::Path;

use belay_base::text::Text;
use serde_json::Value as Json;

use super::MIN_VALUE;

/// What a stand-in has in place of a credential that is no secret of the sandbox's.
pub const WITHHELD: &str = "withheld-by-belay";
const MAX_FILE: u64 = 64 << 20;
/// How the names of credentials end, in lower case and without separators.
const ENDINGS: [&str; 5] = ["token", "apikey", "secret", "password", "authorization"];
/// Names that are a credential's only beside the field `type`, as in opencode's logins.
const SHORT_NAMES: [&str; 3] = ["key", "access", "refresh"];
/// Tables and lists that hold only credentials, or parts of them.
const COLLECTIONS: [&str; 4] = ["copilottokens", "authtokens", "approved", "rejected"];
/// The settings of tool servers, whose keys are no part of an agent's sign-in.
const TOOL_SERVERS: [&str; 2] = ["mcpservers", "mcp"];
/// A shorter value without a digit is a word, such as `disabled`.
const MAX_WORD: usize = 19;

/// A file in JSON, TOML or the format of `.env`.
#[derive(Clone)]
pub struct Document {
    pub text: String,
    pub tree: Json,
}

/// A string in a [`Document`].
#[derive(Clone, Debug, PartialEq)]
pub struct Entry<'a> {
    /// A JSON pointer.
    pub pointer: String,
    /// The name of its field, or of the list that it is in.
    pub name: &'a str,
    pub text: &'a str,
    pub is_credential: bool,
}

/// A name in lower case and without separators, so that `apiKey` and `API_KEY` are the same.
pub fn plain(name: &str) -> String {
    name.to_ascii_lowercase().replace(['_', '-'], "")
}

/// Translates a URL of the host's loopback address to the one by which a sandbox reaches it.
pub fn url_inside(url: &str) -> String {
    let parsed = url.parse::<hyper::Uri>().ok().filter(|own| own.scheme().is_some());
    match parsed.as_ref().and_then(hyper::Uri::host) {
        Some(host @ ("localhost" | "127.0.0.1")) => url.replacen(host, "host.internal", 1),
        _ => url.to_owned(),
    }
}

impl<'a> Entry<'a> {
    /// The variable from which this setting takes a key.
    pub fn named_variable(&self) -> Option<&'a str> {
        let name = match plain(self.name) {
            own if own == "envkey" || self.pointer.contains("/env_http_headers/") => self.text,
            own if ENDINGS.iter().any(|ending| own.ends_with(ending)) => {
                let (_, rest) = self.text.split_once("{env:").or_else(|| self.text.split_once('$'))?;
                rest.trim_matches(['{', '}'])
            }
            _ => return None,
        };
        Some(name)
            .filter(|name| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))
    }

    /// Claude Code remembers by its last characters whether the user wants a key to be used.
    pub fn is_part_of_key(&self) -> bool {
        self.pointer.starts_with("/customApiKeyResponses/")
    }

    /// Whether this is the address of the server that a credential is for.
    pub fn is_server(&self) -> bool {
        ["baseurl", "serverurl"].iter().any(|ending| plain(self.name).ends_with(ending))
            && self.text.contains("://")
    }
}

impl Document {
    /// Returns `None` if `path` is not a file of the format that its name says.
    pub fn read(path: &Path) -> Option<Self> {
        path.metadata().ok().filter(|found| found.is_file() && found.len() <= MAX_FILE)?;
        Self::parse(path, &std::fs::read(path).ok()?)
    }

    pub fn parse(path: &Path, content: &[u8]) -> Option<Self> {
        let text = Text::of(content).string;
        let tree = if path.ends_with(".env") {
            dotenvy::from_read_iter(text.as_bytes()).collect::<Result<Json, _>>().ok()?
        } else if path.extension().is_some_and(|own| own == "toml") {
            toml::from_str(&text).ok()?
        } else {
            jsonc_parser::parse_to_serde_value(&text, &Default::default()).ok()?
        };
        (tree.is_object() || tree.is_null()).then_some(Self { text, tree })
    }

    /// All strings, apart from caches and the settings of tool servers.
    pub fn entries(&self) -> Vec<Entry<'_>> {
        let mut all = Vec::new();
        collect(&self.tree, "", "", false, &mut all);
        all
    }

    /// The text with each credential replaced by what `placeholder` gives for it, and with addresses that work in a
    /// sandbox. Layout and comments stay.
    pub fn stand_in(&self, placeholder: impl Fn(&Entry) -> Option<String>) -> String {
        let entries = self.entries();
        let replacement = |entry: &Entry| match entry.is_credential {
            true => {
                // The same value may stand in several fields, and has one placeholder.
                let mut twins = entries.iter().filter(|own| own.is_credential && own.text == entry.text);
                Some(twins.find_map(&placeholder).unwrap_or_else(|| WITHHELD.to_owned()))
            }
            false => entry.is_server().then(|| url_inside(entry.text)),
        };
        let mut pairs = Vec::from_iter(entries.iter().filter_map(|entry| Some((entry, replacement(entry)?))));
        // One value may hold another.
        pairs.sort_by_key(|(entry, _)| std::cmp::Reverse(entry.text.len()));
        if pairs.iter().all(|(entry, _)| self.text.contains(entry.text)) {
            return pairs.iter().fold(self.text.clone(), |text, (entry, new)| text.replace(entry.text, new));
        }
        self.written_anew(&pairs)
    }

    /// For a file that spells a value with escapes, where a search of the text would miss it.
    fn written_anew(&self, pairs: &[(&Entry, String)]) -> String {
        let mut tree = self.tree.clone();
        for (entry, new) in pairs {
            tree.pointer_mut(&entry.pointer).into_iter().for_each(|old| *old = new.as_str().into());
        }
        match self.text.trim_start().starts_with(['{', '/']) {
            true => format!("{tree:#}"),
            // A flat table in TOML is a valid `.env` too.
            false => toml::to_string(&tree).unwrap_or_default(),
        }
    }
}

fn collect<'a>(tree: &'a Json, pointer: &str, name: &'a str, is_marked: bool, all: &mut Vec<Entry<'a>>) {
    let is_collection = COLLECTIONS.contains(&&*plain(name));
    match tree {
        Json::String(text) => {
            let is_named = is_marked || ENDINGS.iter().any(|ending| plain(name).ends_with(ending));
            // `$NAME`, `{env:NAME}` and `{file:PATH}` say where a credential is.
            let is_reference = text.starts_with(['$', '{']) || text.contains(" {") || text.contains(" $");
            let is_word = text.len() <= MAX_WORD && !text.contains(|c: char| c.is_ascii_digit());
            let is_value = text.len() >= MIN_VALUE && !is_reference && !is_word;
            all.push(Entry { pointer: pointer.to_owned(), name, text, is_credential: is_named && is_value });
        }
        Json::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                collect(item, &format!("{pointer}/{index}"), name, is_collection, all);
            }
        }
        Json::Object(fields) => {
            let is_looked_at =
                |name: &str| !TOOL_SERVERS.contains(&&*plain(name)) && !name.starts_with("cached");
            for (name, field) in fields.iter().filter(|(name, _)| is_looked_at(name)) {
                let is_marked =
                    is_collection || (SHORT_NAMES.contains(&&**name) && fields.contains_key("type"));
                let pointer = format!("{pointer}/{}", name.replace('~', "~0").replace('/', "~1"));
                collect(field, &pointer, name, is_marked, all);
            }
        }
        _ => {}
    }
}

#[test]
fn a_stand_in_has_no_credential_and_keeps_all_else() {
    for (name, text) in [
        (
            "a.json",
            r#"{"claudeAiOauth": {"accessToken": "@@", "expiresAt": 1, "scopes": ["user:inference"]}}"#,
        ),
        (
            "a.json",
            r#"{"tokens": {"id_token": "@@", "account_id": "an-account-id"}, "OPENAI_API_KEY": null}"#,
        ),
        ("a.json", "// managed\n{\"copilotTokens\": {\"https://github.com:me\": \"@@\"},}"),
        ("a.json", r#"{"groq": {"type": "api", "key": "@@"}, "binding": {"key": "ctrl+shift+x"}}"#),
        (
            "a.json",
            r#"{"env": {"ANTHROPIC_AUTH_TOKEN": "@@"}, "apiKeyHelper": "print-my-key", "apiKey": "{env:MY_KEY}"}"#,
        ),
        (
            "a.json",
            r#"{"primaryApiKey": "@@", "mcpServers": {"own": {"env": {"TOKEN": "the-servers-own"}}}}"#,
        ),
        ("a.toml", "[own]\r\nenv_key = 'MY_OWN_API_KEY'\r\nexperimental_bearer_token = '@@' # mine\r\n"),
        (".env", "# mine\nexport GEMINI_API_KEY=\"@@\"\nGEMINI_MODEL=gemini-2.5-flash\n"),
    ] {
        for start in ["", "\u{feff}"] {
            let content = format!("{start}{}", text.replace("@@", "the-real-value-1"));
            let document = Document::parse(Path::new(name), content.as_bytes()).unwrap();
            assert_eq!(document.stand_in(|_| Some("@@".to_owned())), text);
            assert_eq!(document.stand_in(|_| None), text.replace("@@", WITHHELD));
        }
    }
    let escaped = br#"{"refresh_token": "1\/\/the-real-value-1", "baseURL": "http://localhost:81/v1"}"#;
    let stand_in = Document::parse(Path::new("a.json"), escaped).unwrap().stand_in(|_| None);
    assert!(!stand_in.contains("real") && stand_in.contains("http://host.internal:81/v1"), "{stand_in}");
    assert!(Document::parse(Path::new("a.json"), b"0f0f:0f0f:0f0f").is_none());
}
