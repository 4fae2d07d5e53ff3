//! Finds the credentials in a program's login or settings file, and makes a stand-in for the file that has none.

use std::path::Path;

use belay_base::masking::{mask, mask_named};
use belay_base::text::Text;
use serde_json::Value as Json;

use super::MIN_VALUE;

/// What a stand-in has in place of a credential that is no secret of the sandbox's.
pub const WITHHELD: &str = "withheld-by-belay";
const MAX_FILE: u64 = 64 << 20;
/// How the names of credentials end, in lower case and without separators.
const ENDINGS: [&str; 5] = ["token", "apikey", "secret", "password", "authorization"];
/// Among variables and headers, a name that has one of these is a credential's too.
const PARTS: [&str; 3] = ["key", "token", "auth"];
/// Names that are a credential's only beside the field `type`, as in opencode's logins.
const SHORT_NAMES: [&str; 3] = ["key", "access", "refresh"];
/// Tables and lists that hold only credentials, or parts of them.
const COLLECTIONS: [&str; 4] = ["copilottokens", "authtokens", "approved", "rejected"];
/// The settings of tool servers, whose keys are no part of an agent's sign-in, and Claude Code's notes on projects.
const SKIPPED: [&str; 3] = ["mcpservers", "mcp", "projects"];

/// A file in JSON, TOML or the format of `.env`.
#[derive(Clone)]
pub struct Document {
    pub text: String,
    pub tree: Json,
    format: Format,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Json,
    Toml,
    Variables,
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
                let text = self.text.trim_start_matches("Bearer ");
                text.strip_prefix("{env:").or_else(|| text.strip_prefix('$'))?.trim_matches(['{', '}'])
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

    fn looks_like_credential(&self, is_marked: bool, is_variable: bool) -> bool {
        let (name, text) = (plain(self.name), self.text);
        // `$NAME`, `{env:NAME}` and `{file:PATH}` say where a credential is.
        let is_reference = self.named_variable().is_some()
            || text.contains("{env:")
            || text.contains("{file:")
            || text.starts_with("${");
        let is_named = is_marked
            || ENDINGS.iter().any(|ending| name.ends_with(ending))
            || (is_variable
                && (mask_named(self.name, text) != text || PARTS.iter().any(|part| name.ends_with(part))))
            || (name.ends_with("helper") && mask(text) != text);
        is_named && !is_reference && text.len() >= MIN_VALUE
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
        let (format, tree): (_, Json) = if path.ends_with(".env") {
            (Format::Variables, text.lines().filter_map(assignment).collect())
        } else if path.extension().is_some_and(|own| own == "toml") {
            (Format::Toml, toml::from_str(&text).ok()?)
        } else {
            (Format::Json, jsonc_parser::parse_to_serde_value(&text, &Default::default()).ok()?)
        };
        (tree.is_object() || tree.is_null()).then_some(Self { text, tree, format })
    }

    /// All strings, apart from caches and the settings of tool servers.
    pub fn entries(&self) -> Vec<Entry<'_>> {
        let mut all = Vec::new();
        self.collect(&self.tree, "", "", false, &mut all);
        all
    }

    fn collect<'a>(
        &self,
        tree: &'a Json,
        pointer: &str,
        name: &'a str,
        is_marked: bool,
        all: &mut Vec<Entry<'a>>,
    ) {
        let is_collection = COLLECTIONS.contains(&&*plain(name));
        match tree {
            Json::String(text) => {
                let table = plain(pointer.rsplit('/').nth(1).unwrap_or_default());
                let is_variable =
                    self.format == Format::Variables || table == "env" || table.ends_with("headers");
                let entry = Entry { pointer: pointer.to_owned(), name, text, is_credential: false };
                all.push(Entry {
                    is_credential: entry.looks_like_credential(is_marked, is_variable),
                    ..entry
                });
            }
            Json::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.collect(item, &format!("{pointer}/{index}"), name, is_collection, all);
                }
            }
            Json::Object(fields) => {
                let is_skipped = |name: &str| {
                    pointer.is_empty() && (SKIPPED.contains(&&*plain(name)) || name.starts_with("cached"))
                };
                for (name, field) in fields.iter().filter(|(name, _)| !is_skipped(name)) {
                    let is_marked =
                        is_collection || (SHORT_NAMES.contains(&&**name) && fields.contains_key("type"));
                    let pointer = format!("{pointer}/{}", name.replace('~', "~0").replace('/', "~1"));
                    self.collect(field, &pointer, name, is_marked, all);
                }
            }
            _ => {}
        }
    }

    /// The text with each credential replaced by what `placeholder` gives for it, and with addresses that work in a
    /// sandbox. The layout stays, and so do the comments, without any key in them.
    pub fn stand_in(&self, placeholder: impl Fn(&Entry) -> Option<String>) -> String {
        let entries = self.entries();
        let replacement = |entry: &Entry| match entry.is_credential {
            true => Some(placeholder(entry).unwrap_or_else(|| WITHHELD.to_owned())),
            false => entry.is_server().then(|| url_inside(entry.text)).filter(|url| url != entry.text),
        };
        let pairs = Vec::from_iter(entries.iter().filter_map(|entry| Some((entry, replacement(entry)?))));
        if self.format == Format::Variables {
            return self.text.split_inclusive('\n').map(|line| self.variable_line(line, &pairs)).collect();
        }
        let mut tree = self.tree.clone();
        let mut text = String::from_iter(self.text.split_inclusive('\n').map(|line| {
            if line.trim_start().starts_with(['#', '/']) { mask(line) } else { line.to_owned() }
        }));
        for (entry, new) in &pairs {
            tree.pointer_mut(&entry.pointer).into_iter().for_each(|old| *old = new.as_str().into());
            let is_own = |&(at, _): &(usize, &str)| {
                text[..at]
                    .trim_end_matches(|c: char| c.is_whitespace() || "\"':=[".contains(c))
                    .ends_with(entry.name)
            };
            if let Some((at, old)) =
                text.match_indices(entry.text).find(is_own).map(|(at, old)| (at, old.len()))
            {
                text.replace_range(at..at + old, new);
            }
        }
        // The search misses a value that is spelled with escapes, and may take the wrong one of two that are equal.
        let name = if self.format == Format::Toml { "file.toml" } else { "file.json" };
        match self.format {
            _ if Self::parse(Path::new(name), text.as_bytes()).is_some_and(|own| own.tree == tree) => text,
            Format::Toml => toml::to_string(&tree).unwrap_or_default(),
            _ => format!("{tree:#}"),
        }
    }

    fn variable_line(&self, line: &str, pairs: &[(&Entry, String)]) -> String {
        // Of two assignments to one name, the last counts.
        let Some((name, value)) = assignment(line).filter(|(name, value)| self.tree[name] == *value) else {
            return mask(line);
        };
        let (start, rest) = line.split_at(line.find(name).unwrap_or_default() + name.len());
        let new = pairs.iter().find(|(entry, _)| entry.name == name).map_or(value, |(_, new)| new);
        format!("{start}{}", rest.replacen(value, new, 1))
    }
}

/// One line of a `.env`, as the agents' own library reads it: nothing is expanded, and any other line is passed over.
fn assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.trim().trim_start_matches("export ").split_once(['=', ':'])?;
    let (name, value) = (name.trim(), value.trim());
    let quote = value.chars().next().filter(|first| "\"'`".contains(*first));
    let quoted = quote.and_then(|quote| Some(value[1..].split_once(quote)?.0));
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
    is_name.then(|| (name, quoted.unwrap_or_else(|| value.split('#').next().unwrap_or_default().trim())))
}

#[cfg(test)]
mod tests {
    use super::*;

    const REAL: &str = "sk-the$real-value-0123456789";

    fn stand_in(name: &str, text: &str, placeholder: Option<&str>) -> String {
        Document::parse(Path::new(name), text.as_bytes())
            .unwrap()
            .stand_in(|_| placeholder.map(str::to_owned))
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
                r#"{"env": {"AWS_SECRET_ACCESS_KEY": "@@", "AZURE_OPENAI_KEY": "@@"}, "apiKey": "{env:MY_KEY}"}"#,
            ),
            (
                "a.json",
                r#"{"provider": {"cached-proxy": {"headers": {"Helicone-Auth": "@@"}}}, "apiKeyHelper": "print-my-key"}"#,
            ),
            (
                "a.json",
                r#"{"customApiKeyResponses": {"approved": ["@@"]}, "mcpServers": {"own": {"env": {"TOKEN": "its-own-token"}}}}"#,
            ),
            ("a.toml", "[own]\r\nenv_key = 'MY_OWN_API_KEY'\r\nexperimental_bearer_token = '@@' # mine\r\n"),
            (
                ".env",
                "# mine\nexport GEMINI_API_KEY=\"@@\"\r\nNOTE=two words\njust text\nDIR=$HOME/x\nOPENAI_API_KEY = @@ # new\n",
            ),
        ] {
            for start in ["", "\u{feff}"] {
                let content = format!("{start}{}", text.replace("@@", REAL));
                assert_eq!(stand_in(name, &content, Some("@@")), text);
                assert_eq!(stand_in(name, &content, None), text.replace("@@", WITHHELD));
            }
        }
        assert!(Document::parse(Path::new("a.json"), b"0f0f:0f0f:0f0f").is_none());
    }

    #[test]
    fn only_the_credential_itself_is_replaced_and_no_copy_of_one_stays() {
        let text = r#"{"env": {"PGPASSWORD": "postgres16", "PGHOST": "postgres16"}, "deny": ["Bash(docker rm postgres16)"]}"#;
        assert_eq!(stand_in("a.json", text, None), text.replacen("postgres16", WITHHELD, 1));
        for (name, text) in [
            ("a.json", r#"{"refresh_token": "1\/\/real-value", "baseURL": "http://localhost:81/v1"}"#),
            (
                "a.json",
                r#"{"env": {"DATABASE_URL": "postgres://me:real-value@db/x", "OWN_HEADERS": "x-api-key: real-value"}}"#,
            ),
            ("a.toml", "# api_key = 'real-value-1'\napi_key = 'real-value-2'"),
            (".env", "#API_KEY=real-value-1\nAPI_KEY=real-value-2\nAPI_KEY=real-value-3"),
        ] {
            let shown = stand_in(name, text, None);
            assert!(!shown.contains("real") && !shown.contains("localhost"), "{shown}");
        }
    }
}
