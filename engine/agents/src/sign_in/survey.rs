//! Finds an agent's credentials on the host, and works out which servers each one is for.
//!
//! Only the user's own variables and files say where a key may go. A project's settings do not, since the sandbox can
//! change them.

use std::path::PathBuf;

use belay_base::path::path_bytes;
use belay_net::secrets::Value;
use belay_net::secrets::login::{Field, is_field_for};
use belay_net::secrets::stored::{Document, Entry, plain};

use super::server::Server;
use crate::gemini;
use crate::known::providers::Provider;
use crate::known::{Agent, Profile};

/// A variable or a file that holds credentials.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Source {
    Variable(String),
    File(PathBuf),
}

pub(super) struct Found {
    pub(super) source: Source,
    /// The variable's name, or the file's and the field's.
    pub(super) name: String,
    pub(super) text: String,
    pub(super) field: Option<Field>,
    /// Empty if belay cannot tell what the credential is for.
    pub(super) servers: Vec<Server>,
    /// Whether it is for a tool server, which the sandbox need not reach.
    pub(super) is_for_tool: bool,
}

pub(super) struct Survey {
    pub(super) agent: Agent,
    /// The user's profile, with variables for what the agent would find elsewhere on the host.
    pub(super) profile: Profile,
    pub(super) preferences: Vec<(PathBuf, Document)>,
    /// A login that is not in a format that belay reads has no document.
    pub(super) logins: Vec<(PathBuf, Option<Document>)>,
    /// Gemini CLI's login, if it is stored encrypted.
    pub(super) decrypted: Option<Vec<u8>>,
}

impl Survey {
    pub(super) fn new(agent: Agent, profile: &Profile) -> Self {
        let preferences = agent.preference_files(profile).into_iter();
        let preferences =
            Vec::from_iter(preferences.filter_map(|path| Document::read(&path).map(|own| (path, own))));
        let logins = agent.login_files(profile).into_iter().filter(|path| path.is_file());
        let mut logins = Vec::from_iter(logins.map(|path| (path.clone(), Document::read(&path))));
        let (mut completed, mut decrypted) = (profile.clone(), None);
        let mut fill = |name: &str, value: Option<&str>| {
            completed.variables.extend(
                value.filter(|_| profile.variable(name).is_none()).map(|own| (name.into(), own.into())),
            );
        };
        if agent == Agent::Codex {
            fill("CODEX_API_KEY", profile.text("OPENAI_API_KEY").filter(|_| logins.is_empty()));
            fill(
                super::CODEX_URL,
                preferences.iter().find_map(|(_, own)| own.tree["openai_base_url"].as_str()),
            );
        }
        if let Some(index) = logins.iter().position(|(path, _)| path.ends_with(gemini::CREDENTIALS))
            && let Some(opened) =
                std::fs::read(&logins[index].0).ok().and_then(|own| gemini::Credentials::open(&own))
        {
            fill("GEMINI_API_KEY", opened.api_key.as_deref());
            decrypted = opened.login;
            logins.retain(|(path, _)| decrypted.is_some() || !path.ends_with(gemini::CREDENTIALS));
        }
        Self { agent, profile: completed, preferences, logins, decrypted }
    }

    fn settings(&self) -> impl Iterator<Item = (&Document, Entry<'_>)> {
        self.preferences.iter().flat_map(|(_, own)| own.entries().into_iter().map(move |entry| (own, entry)))
    }

    /// The variables to pass on that are set: the agent's usual ones, and those from which its settings take a key.
    pub(super) fn variables(&self) -> Vec<&str> {
        let mut names = self.agent.facts().sign_in.variables.to_vec();
        for name in self.settings().filter_map(|(_, entry)| entry.named_variable()) {
            names.extend((!names.contains(&name)).then_some(name));
        }
        names.retain(|name| self.profile.variable(name).is_some());
        names
    }

    pub(super) fn credentials(&self) -> Vec<Found> {
        let in_variable = |name: &str| {
            let is_key =
                Provider::of_key(name).is_some() || !self.agent.facts().sign_in.variables.contains(&name);
            // Local servers are given words such as `ollama` for a key.
            let text = self.profile.text(name).filter(|text| is_key && Value::is_long_enough(text))?;
            let (source, servers) = (Source::Variable(name.to_owned()), self.servers_of_variable(name));
            Some(Found {
                source,
                name: name.to_owned(),
                text: text.to_owned(),
                field: None,
                servers,
                is_for_tool: false,
            })
        };
        let mut all = Vec::from_iter(self.variables().into_iter().filter_map(in_variable));
        let logins = self.logins.iter().filter_map(|(path, own)| Some((path, own.as_ref()?, true)));
        for (path, document, is_login) in
            logins.chain(self.preferences.iter().map(|(path, own)| (path, own, false)))
        {
            for entry in
                document.entries().into_iter().filter(|own| own.is_credential && !own.is_part_of_key())
            {
                let (mut servers, provider) = self.servers_of_entry(document, &entry, is_login);
                let token_url = provider.and_then(|own| own.token_url).filter(|_| is_login);
                // The other tokens are for that host too, since its answer has them.
                servers.extend(token_url.and_then(Server::at));
                let token_url =
                    token_url.filter(|_| is_field_for(entry.name, "refresh_token")).map(str::to_owned);
                let file = path.file_name().unwrap_or_default().display();
                all.push(Found {
                    source: Source::File(path.clone()),
                    name: format!("{file}:{}", entry.pointer[1..].replace('/', ".").replace("~1", "/")),
                    text: entry.text.to_owned(),
                    is_for_tool: entry.pointer.starts_with("/mcp"),
                    field: Some(Field { file: path_bytes(path).into(), pointer: entry.pointer, token_url }),
                    servers,
                });
            }
        }
        all
    }

    /// The agent's own hosts, and the servers that its variables and settings name.
    pub(super) fn servers(&self) -> Vec<Server> {
        let named = self
            .settings()
            .filter(|(_, entry)| entry.is_server())
            .filter_map(|(_, entry)| Server::at(entry.text));
        self.own_servers().into_iter().chain(named).collect()
    }

    fn own_servers(&self) -> Vec<Server> {
        let sign_in = &self.agent.facts().sign_in;
        let urls = sign_in
            .variables
            .iter()
            .filter(|name| name.ends_with("_URL"))
            .flat_map(|name| self.urls_in(name));
        sign_in.hosts.iter().map(|host| Server::secure(host)).chain(urls).collect()
    }

    /// The servers that `variable` names, in the environment or in the variables that the settings set.
    fn urls_in(&self, variable: &str) -> Vec<Server> {
        let set = self.settings().filter(|(_, entry)| entry.name == variable).map(|(_, entry)| entry.text);
        self.profile.text(variable).into_iter().chain(set).filter_map(Server::at).collect()
    }

    fn servers_of_provider(&self, provider: &Provider) -> Vec<Server> {
        let named = provider.url_variable.map(|name| self.urls_in(name)).filter(|own| !own.is_empty());
        named.unwrap_or_else(|| provider.hosts.split_whitespace().map(Server::secure).collect())
    }

    fn servers_of_variable(&self, name: &str) -> Vec<Server> {
        let users = self.settings().filter(|(_, entry)| entry.named_variable() == Some(name));
        let mut servers =
            Vec::from_iter(users.flat_map(|(document, entry)| self.servers_near(document, &entry)));
        servers.extend(Provider::of_key(name).into_iter().flat_map(|own| self.servers_of_provider(own)));
        servers
    }

    /// The servers for a credential in a file, and the provider that renews it.
    fn servers_of_entry(
        &self,
        document: &Document,
        entry: &Entry,
        is_login: bool,
    ) -> (Vec<Server>, Option<&'static Provider>) {
        let is_variable = entry.name.bytes().all(|byte| !byte.is_ascii_lowercase());
        if is_variable && entry.pointer.trim_start_matches("/env").matches('/').count() == 1 {
            // A key that an agent's commands use, such as one for GitHub, is no part of its sign-in.
            let is_own = self.agent.facts().sign_in.variables.contains(&entry.name)
                || self.settings().any(|(_, own)| own.named_variable() == Some(entry.name));
            return (if is_own { self.servers_of_variable(entry.name) } else { Vec::new() }, None);
        }
        let near = self.servers_near(document, entry);
        match provider_name(entry) {
            Some(name) => (near, Provider::named(name)),
            None if is_login && near.is_empty() => {
                (self.own_servers(), Provider::named(self.agent.facts().sign_in.provider))
            }
            None => (near, None),
        }
    }

    /// The server that is named beside `entry`, or else those of the provider that the entry is listed under.
    fn servers_near(&self, document: &Document, entry: &Entry) -> Vec<Server> {
        let table = |pointer: &str| pointer.rsplit_once('/').unwrap_or_default().0.to_owned();
        let own = table(&entry.pointer);
        let own = if plain(&own).ends_with("headers") { table(&own) } else { own };
        let name = provider_name(entry);
        let beside = document.entries().into_iter().filter(|other| table(&other.pointer) == own);
        let listed = self
            .settings()
            .map(|(_, other)| other)
            .filter(|other| name.is_some() && provider_name(other) == name);
        let urls = Vec::from_iter(
            beside.chain(listed).filter(Entry::is_server).filter_map(|other| Server::at(other.text)),
        );
        match name.and_then(Provider::named) {
            Some(provider) if urls.is_empty() => self.servers_of_provider(provider),
            _ => urls,
        }
    }
}

/// opencode lists its settings and its logins by provider.
fn provider_name<'a>(entry: &'a Entry) -> Option<&'a str> {
    match Vec::from_iter(entry.pointer.split('/'))[1..] {
        ["provider", name, _, ..] | [name, "key" | "access" | "refresh"] => Some(name),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each credential that is found, with its servers. `@` in a file or a value stands for a key.
    fn check(agent: Agent, variables: &str, files: &[(&str, &str)], expected: &[&str]) {
        let (home, with_key) =
            (tempfile::tempdir().unwrap(), |text: &str| text.replace('@', "a-key-0123456789"));
        for (path, text) in files {
            std::fs::create_dir_all(home.path().join(path).parent().unwrap()).unwrap();
            std::fs::write(home.path().join(path), with_key(text)).unwrap();
        }
        let variables = variables.split_whitespace().filter_map(|own| own.split_once('='));
        let variables = variables.map(|(name, value)| (name.into(), with_key(value).into())).collect();
        let found = Survey::new(agent, &Profile { home: home.path().to_owned(), variables }).credentials();
        let describe = |own: &Found| {
            own.servers.iter().fold(own.name.clone(), |line, server| format!("{line} {server}"))
        };
        assert_eq!(Vec::from_iter(found.iter().map(describe)), expected);
    }

    #[test]
    fn a_key_is_for_the_server_that_the_user_has_named_for_it() {
        check(
            Agent::Claude,
            "ANTHROPIC_API_KEY=@ OPENAI_API_KEY=@ ANTHROPIC_MODEL=@",
            &[],
            &["ANTHROPIC_API_KEY api.anthropic.com:443"],
        );
        check(Agent::Claude, "ANTHROPIC_AUTH_TOKEN=ollama", &[], &[]);
        check(
            Agent::Claude,
            "",
            &[(
                ".claude/settings.json",
                r#"{"env": {"ANTHROPIC_BASE_URL": "http://localhost:81/", "ANTHROPIC_AUTH_TOKEN": "@", "GH_TOKEN": "@"}}"#,
            )],
            &["settings.json:env.ANTHROPIC_AUTH_TOKEN host.internal:81", "settings.json:env.GH_TOKEN"],
        );
        check(
            Agent::Codex,
            "A_KEY=@ B_KEY=@",
            &[(
                ".codex/config.toml",
                "[model_providers]\na = {base_url = 'https://a.test/v1', env_key = 'A_KEY'}\n\
                b = {base_url = 'https://b.test:8443', http_headers.Authorization = 'Bearer @'}",
            )],
            &["A_KEY a.test:443", "config.toml:model_providers.b.http_headers.Authorization b.test:8443"],
        );
        check(
            Agent::Qwen,
            "",
            &[
                (
                    ".qwen/settings.json",
                    r#"{"modelProviders": {"openai": [{"envKey": "OWN_API_KEY", "baseUrl": "https://a.test"}]}}"#,
                ),
                (".qwen/.env", "OWN_API_KEY=@"),
            ],
            &[".env:OWN_API_KEY a.test:443"],
        );
    }

    #[test]
    fn no_provider_gets_the_key_of_another() {
        let logins = r#"{"groq": {"type": "api", "key": "@"}, "new": {"type": "api", "key": "@"}, "own": {"type": "api", "key": "@"},
            "openai": {"type": "oauth", "refresh": "@"}}"#;
        let settings = r#"{"provider": {"own": {"options": {"baseURL": "https://a.test"}}, "xai": {"options": {"apiKey": "{env:X}"}}}}"#;
        check(
            Agent::Opencode,
            "X=@ GITHUB_TOKEN=@",
            &[(".local/share/opencode/auth.json", logins), (".config/opencode/opencode.jsonc", settings)],
            &[
                "X api.x.ai:443",
                "auth.json:groq.key api.groq.com:443",
                "auth.json:new.key",
                "auth.json:openai.refresh api.openai.com:443 chatgpt.com:443 auth.openai.com:443",
                "auth.json:own.key a.test:443",
            ],
        );
    }
}
