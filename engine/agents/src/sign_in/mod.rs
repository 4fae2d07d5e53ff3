//! Signs an agent in inside a machine or a container, with placeholders for its keys and tokens.
//!
//! The [`survey`] finds the credentials on the host. Each becomes a secret of the sandbox, and the agent gets its
//! variables and files with the placeholders in them.

mod server;
mod survey;

use std::ffi::OsString;
use std::path::Path;

use belay_backends::info::info;
use belay_backends::network_rules::allow;
use belay_backends::secrets::{self, Credential};
use belay_base::error::{Error, ErrorKind, Result};
use belay_history::sandbox::Sandbox;
use belay_net::secrets::stored::{Document, url_inside};
use belay_net::secrets::{Secret, Secrets, Value, exposed_file};

use self::survey::{Found, Source, Survey};
use crate::known::{Agent, Profile};

/// Codex ignores this variable, so belay passes its value to Codex as a setting.
pub(crate) const CODEX_URL: &str = "OPENAI_BASE_URL";

/// Which of an agent's real credentials the user lets into the sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum RealCredentials {
    #[default]
    None,
    /// Those that have an [`Obstacle`].
    WhereNeeded,
    All,
}

/// Why a variable or a file cannot have placeholders.
pub struct Obstacle {
    source: Source,
    pub why: String,
}

/// An agent's sign-in as a sandbox gets it.
pub(crate) struct SignIn {
    survey: Survey,
    real: Vec<Source>,
    before: Secrets,
    now: Secrets,
}

/// The obstacles that the user has yet to agree to, for the agent that `argv` starts in `sandbox`, or in a new sandbox.
pub fn obstacles(sandbox: Option<&Sandbox>, argv: &[OsString], profile: &Profile) -> Vec<Obstacle> {
    let Some((agent, place)) = Agent::find_in(argv) else { return Vec::new() };
    let survey = Survey::new(agent, &profile.with_assignments(&argv[..place]));
    let mut all = survey.obstacles(&survey.credentials());
    let access = sandbox.and_then(|sandbox| sandbox.access().ok());
    all.retain(|own| !access.is_some_and(|access| access.secrets.exposed.contains(&own.source.label(agent))));
    all
}

impl Source {
    /// How [`Secrets::exposed`] lists it.
    fn label(&self, agent: Agent) -> String {
        match self {
            Self::Variable(name) => name.clone(),
            Self::File(path) => exposed_file(agent.name(), path),
        }
    }
}

impl Survey {
    fn obstacles(&self, found: &[Found]) -> Vec<Obstacle> {
        let unread =
            self.logins.iter().filter(|(_, document)| document.is_none()).map(|(path, _)| Obstacle {
                source: Source::File(path.clone()),
                why: format!("{} is encrypted, or in a format that belay does not know", path.display()),
            });
        let blocked = |own: &Found| {
            let why = match own.servers.iter().find(|server| !server.can_have_secrets()) {
                _ if self.agent == Agent::Cursor => {
                    format!("{} trades {} for tokens that belay cannot swap", self.agent, own.name)
                }
                Some(server) => format!("{} is for {server}, which is plain HTTP", own.name),
                None => Value::new(&own.name, &own.text).err()?.to_string(),
            };
            Some(Obstacle { source: own.source.clone(), why })
        };
        unread.chain(found.iter().filter(|own| !own.is_for_tool).filter_map(blocked)).collect()
    }

    fn sources(&self, found: &[Found]) -> Vec<Source> {
        let files = self.logins.iter().map(|(path, _)| Source::File(path.clone()));
        files.chain(found.iter().map(|own| own.source.clone())).collect()
    }
}

impl SignIn {
    /// Allows the agent's servers, and makes its credentials the sandbox's secrets.
    pub(crate) fn set_up(
        sandbox: &Sandbox,
        agent: Agent,
        profile: &Profile,
        allowed: RealCredentials,
    ) -> Result<Self> {
        let (survey, before) = (Survey::new(agent, profile), sandbox.current()?.access()?.secrets.clone());
        let mut found = survey.credentials();
        // The user's own `--secret` of that name takes the variable's place.
        found.retain(|own| before.variables().all(|secret| secret.variable != own.name));
        let obstacles = survey.obstacles(&found);
        let is_new = |own: &&Obstacle| !before.exposed.contains(&own.source.label(agent));
        let real = match (allowed, obstacles.iter().find(is_new)) {
            (RealCredentials::None, Some(Obstacle { why, .. })) => {
                return Err(Error::new(
                    ErrorKind::NotConfirmed,
                    format!("{agent} cannot sign in with a placeholder: {why}"),
                )
                .with_hint("--real-credentials lets the real ones into the sandbox"));
            }
            (RealCredentials::All, _) => survey.sources(&found),
            _ => obstacles.into_iter().map(|own| own.source).collect(),
        };
        allow_servers(sandbox, &survey, &found)?;
        for path in &survey.damaged {
            sandbox
                .engine
                .reporter
                .notice(&format!("{} is damaged, so it is withheld from {agent}", path.display()));
        }

        let mut credentials: Vec<Credential> = Vec::new();
        for Found { name, text, field, servers, is_for_tool, is_renewed, .. } in
            found.into_iter().filter(|own| !real.contains(&own.source))
        {
            let hosts = Vec::from_iter(servers.iter().filter_map(|server| server.to_string().parse().ok()));
            match Value::new(&name, &text) {
                // A variable that belay has filled from another needs no secret of its own.
Ok(value) if field.is_none() && credentials.iter().any(|own| own.is_twin(&value, &hosts)) => {}
                Ok(value) if !hosts.is_empty() => credentials.push(Credential { name, hosts, value, field, is_renewed }),
                _ if is_for_tool || before.variables().any(|own| name.ends_with(&own.variable)) => {}
                _ => sandbox.engine.reporter.notice(&format!(
                    "{name} is withheld from {agent}, since belay cannot tell which host it is for; see --secret"
                )),
            }
        }
        secrets::note_exposed(sandbox, real.iter().map(|source| source.label(agent)))?;
        let now = secrets::set_sign_in(sandbox, agent.name(), credentials)?;
        Ok(Self { survey, real, before, now })
    }

    /// The user's variables for the agent, with placeholders, and with its servers' addresses as a sandbox reaches them.
    pub(crate) fn variables(&self) -> Vec<(OsString, OsString)> {
        let agent = self.survey.agent;
        let withheld = self.survey.credentials();
        let pass = |name: &str| {
            let value = self.survey.profile.variable(name)?;
            let is_secret = withheld.iter().any(|own| own.name == name && !self.real.contains(&own.source));
            let value = match value.to_str() {
                Some(text) if is_secret => self.placeholder_for(name, text)?.into(),
                Some(url) if name.ends_with("_URL") => url_inside(url).into(),
                _ => value.to_owned(),
            };
            Some((name.into(), value))
        };
        let mut all = Vec::from_iter(self.survey.variables().into_iter().filter_map(pass));
        // Gemini CLI runs no hooks in a folder that it does not trust, and nobody may have marked this one as trusted.
        all.extend((agent == Agent::Gemini).then(|| ("GEMINI_CLI_TRUST_WORKSPACE".into(), "true".into())));
        all
    }

    fn placeholder_for(&self, name: &str, text: &str) -> Option<&str> {
        let own = || self.now.all.iter().filter(|own| own.is_usable_by(self.survey.agent.name()));
        let twin = || own().find(|own| self.survey.profile.text(&own.variable) == Some(text));
        own().find(|own| own.variable == name).or_else(twin).map(|own| &*own.placeholder)
    }

    /// What the sandbox gets for one of the agent's files on the host. `None` if the file is missing or must stay out.
    pub(crate) fn content_of(&self, path: &Path) -> Option<Vec<u8>> {
        match self.real.contains(&Source::File(path.to_owned())) {
            true => std::fs::read(path).ok(),
            false => Some(self.now.stand_in(path, &Document::read(path)?).into_bytes()),
        }
    }

    /// Whether the placeholders for the file are other than before, so that an earlier copy of the file no longer works.
    pub(crate) fn has_changed(&self, path: &Path) -> bool {
        let as_used = |own: &Secret| (own.placeholder.clone(), own.hosts.clone());
        !self.before.in_file(path).map(as_used).eq(self.now.in_file(path).map(as_used))
    }

    /// Whether the sandbox has had the file before, in a form that has changed since.
    pub(crate) fn outdates(&self, path: &Path) -> bool {
        self.has_changed(path)
            && (self.before.in_file(path).next().is_some()
                || self.before.shows_real(self.survey.agent.name(), path))
    }

    /// Gemini CLI's encrypted login in the form of `oauth_creds.json`. The user has let it in, as it is an obstacle.
    pub(crate) fn decrypted_login(&self) -> Option<&[u8]> {
        self.survey.decrypted.as_deref()
    }
}

/// Existing rules are kept, so a host that the user has denied stays denied.
fn allow_servers(sandbox: &Sandbox, survey: &Survey, found: &[Found]) -> Result<()> {
    let rules = info(sandbox)?.network;
    let of_keys = found.iter().filter(|own| !own.is_for_tool).flat_map(|own| own.servers.clone());
    let mut known = Vec::from_iter(rules.iter().map(|rule| rule.target()));
    for server in survey.servers().into_iter().chain(of_keys) {
        let target = server.to_string();
        if !known.contains(&target) && !known.contains(&server.host) {
            allow(sandbox, &target)?;
            known.push(target);
        }
    }
    Ok(())
}

/// What an agent needs of the user's in order to sign in on another host.
#[derive(Default)]
pub struct Portable {
    pub variables: Vec<(String, String)>,
    /// Its settings files, each by its path in a home directory.
    pub files: Vec<(std::path::PathBuf, Vec<u8>)>,
    /// Whether it has a login, which stays here: a renewal on another host would end it on this one.
    pub leaves_login: bool,
}

impl Portable {
    pub fn of(argv: &[OsString], profile: &Profile) -> Self {
        let Some(agent) = Agent::find_in(argv).map(|(agent, _)| agent) else { return Self::default() };
        let survey = Survey::new(agent, profile);
        let variable = |name: &str| Some((name.to_owned(), survey.profile.text(name)?.to_owned()));
        let file = |path: &Path| {
            Some((Path::new(agent.facts().directory).join(path.file_name()?), std::fs::read(path).ok()?))
        };
        Self {
            variables: survey.variables().into_iter().filter_map(variable).collect(),
            files: survey.preferences.iter().filter_map(|(path, _)| file(path)).collect(),
            leaves_login: !survey.logins.is_empty(),
        }
    }
}
