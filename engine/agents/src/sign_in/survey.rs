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
    /// Whether it is a token of an OAuth login.
    pub(super) is_renewed: bool,
}

pub(super) struct Survey {
    pub(super) agent: Agent,
    /// The user's profile, with variables for what the agent would find elsewhere on the host.
    pub(super) profile: Profile,
    pub(super) preferences: Vec<(PathBuf, Document)>,
    /// A login that is not in a format that belay reads has no document.
    pub(super) logins: Vec<(PathBuf, Option<Document>)>,
    /// The files that cannot be read as their format.
    pub(super) damaged: Vec<PathBuf>,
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
        let is_json = |path: &PathBuf| std::fs::read(path).is_ok_and(|own| own.contains(&b'{'));
        let damaged = logins
            .extract_if(.., |(path, document)| document.is_none() && is_json(path))
            .map(|(path, _)| path);
        let is_unread = |path: &PathBuf| path.exists() && preferences.iter().all(|(own, _)| own != path);
        let damaged = damaged.chain(agent.preference_files(profile).into_iter().filter(is_unread)).collect();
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
        if agent == Agent::Qwen {
            fill(
                "OPENAI_BASE_URL",
                preferences.iter().find_map(|(_, own)| own.tree["security"]["auth"]["baseUrl"].as_str()),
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
        Self { agent, profile: completed, preferences, logins, damaged, decrypted }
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
                is_renewed: false,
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
                let is_refresh = |own: &Entry| is_field_for(own.name, "refresh_token");
                let is_renewed = is_login
                    && document
                        .entries()
                        .iter()
                        .any(|own| is_refresh(own) && table_of(own) == table_of(&entry));
                if is_renewed && token_url.is_some() && is_refresh(&entry) {
                    servers.clear();
                }
                // The other tokens are for that host too, since its answer has them.
                servers.extend(token_url.and_then(Server::at));
                let token_url = token_url.filter(|_| is_refresh(&entry)).map(str::to_owned);
                let file = path.file_name().unwrap_or_default().display();
                all.push(Found {
                    source: Source::File(path.clone()),
                    name: format!("{file}:{}", entry.pointer[1..].replace('/', ".").replace("~1", "/")),
                    text: entry.text.to_owned(),
                    is_for_tool: entry.pointer.starts_with("/mcp"),
                    is_renewed,
                    field: Some(Field { file: path_bytes(path).into(), pointer: entry.pointer, token_url }),
                    servers,
                });
            }
        }
        // A server that has a key of its own needs no token of a login.
        let keyed =
            Vec::from_iter(all.iter().filter(|own| !own.is_renewed).flat_map(|own| own.servers.clone()));
        let named = self.named_servers();
        all.iter_mut()
            .filter(|own| own.is_renewed)
            .for_each(|own| own.servers.retain(|server| !(named.contains(server) && keyed.contains(server))));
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
        self.agent
            .facts()
            .sign_in
            .hosts
            .iter()
            .map(|host| Server::secure(host))
            .chain(self.named_servers())
            .collect()
    }

    /// The servers that the user has named in place of the agent's own.
    fn named_servers(&self) -> Vec<Server> {
        let variables = self.agent.facts().sign_in.variables.iter().filter(|name| name.ends_with("_URL"));
        variables.flat_map(|name| self.urls_in(name)).chain(self.sharing_openai()).collect()
    }

    /// Codex's providers that take the sign-in for OpenAI.
    fn sharing_openai(&self) -> impl Iterator<Item = Server> {
        let tables = self.preferences.iter().filter_map(|(_, own)| own.tree["model_providers"].as_object());
        let sharing =
            tables.flat_map(|table| table.values()).filter(|own| own["requires_openai_auth"] == true);
        sharing.filter_map(|own| Server::at(own["base_url"].as_str()?))
    }

    /// The servers that `variable` names, in the environment or in the variables that the settings set.
    fn urls_in(&self, variable: &str) -> Vec<Server> {
        let set = self.settings().filter(|(_, entry)| entry.name == variable).map(|(_, entry)| entry.text);
        self.profile.text(variable).into_iter().chain(set).filter_map(Server::at).collect()
    }

    fn servers_of_provider(&self, provider: &Provider) -> Vec<Server> {
        let listed = self
            .settings()
            .filter(|(_, entry)| entry.is_server() && provider_name(entry) == Some(provider.name));
        let mut named = Vec::from_iter(listed.filter_map(|(_, entry)| Server::at(entry.text)));
        named.extend(provider.url_variable.into_iter().flat_map(|name| self.urls_in(name)));
        if named.is_empty() {
            named.extend(provider.hosts.split_whitespace().map(Server::secure));
        }
        named.extend(self.sharing_openai().filter(|_| provider.name == "openai"));
        named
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
        // Copilot CLI lists its tokens by `https://HOST:USER`.
        if let Some((host, _)) = entry
            .name
            .strip_prefix("https://")
            .and_then(|own| own.split_once(':'))
            .filter(|(host, _)| *host != "github.com")
        {
            return (vec![Server::secure(host), Server::secure(&format!("*.{host}"))], None);
        }
        let near = self.servers_near(document, entry);
        match provider_name(entry) {
            Some(name) => (near, Provider::named(name)),
            // Qwen Code's login is never for the server of its variables.
            None if is_login && self.agent == Agent::Qwen => {
                let hosts = self.agent.facts().sign_in.hosts.iter().map(|host| Server::secure(host));
                (hosts.collect(), Provider::named(self.agent.facts().sign_in.provider))
            }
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

fn table_of<'a>(entry: &'a Entry) -> &'a str {
    entry.pointer.rsplit_once('/').unwrap_or_default().0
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
    fn a_key_follows_its_provider_to_another_server_and_a_login_does_not() {
        let settings = r#"{"provider": {"anthropic": {"options": {"baseURL": "https://a.test"}}}}"#;
        check(
            Agent::Opencode,
            "ANTHROPIC_API_KEY=@",
            &[(".config/opencode/opencode.json", settings)],
            &["ANTHROPIC_API_KEY a.test:443"],
        );
        let settings = r#"{"security": {"auth": {"baseUrl": "https://a.test"}}}"#;
        check(
            Agent::Qwen,
            "OPENAI_API_KEY=@",
            &[(".qwen/settings.json", settings)],
            &["OPENAI_API_KEY a.test:443"],
        );
        let settings = "model_providers.own = {base_url = 'https://a.test', requires_openai_auth = true}";
        let files = [(".codex/config.toml", settings), (".codex/auth.json", r#"{"OPENAI_API_KEY": "@"}"#)];
        check(
            Agent::Codex,
            "",
            &files,
            &["auth.json:OPENAI_API_KEY api.openai.com:443 chatgpt.com:443 a.test:443"],
        );
        let login = r#"{"copilotTokens": {"https://own.ghe.com:me": "@"}}"#;
        check(
            Agent::Copilot,
            "",
            &[(".copilot/config.json", login)],
            &["config.json:copilotTokens.https://own.ghe.com:me own.ghe.com:443 *.own.ghe.com:443"],
        );
        check(
            Agent::Claude,
            "ANTHROPIC_BASE_URL=https://a.test ANTHROPIC_AUTH_TOKEN=@",
            &[(".claude/.credentials.json", r#"{"own": {"accessToken": "@", "refreshToken": "@"}}"#)],
            &[
                "ANTHROPIC_AUTH_TOKEN a.test:443",
                ".credentials.json:own.accessToken api.anthropic.com:443 claude.ai:443 claude.com:443 platform.claude.com:443 platform.claude.com:443",
                ".credentials.json:own.refreshToken platform.claude.com:443",
            ],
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
                "auth.json:openai.refresh auth.openai.com:443",
                "auth.json:own.key a.test:443",
            ],
        );
    }
}
