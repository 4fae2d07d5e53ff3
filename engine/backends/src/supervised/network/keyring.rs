//! A running sandbox's secrets, as its supervisor holds them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};

use belay_base::error::Result;
use belay_base::masking::mask;
use belay_base::path::host_path;
use belay_directory::found::Stamp;
use belay_history::sandbox::Sandbox;
use belay_net::secrets::authority::Authority;
use belay_net::secrets::placeholder::random_part;
use belay_net::secrets::stored::Document;
use belay_net::secrets::swap::Swap;
use belay_net::secrets::{Secret, Secrets, Value, relay, ssh};
use belay_net::target::Destination;
use belay_wire::Task;
use bstr::BString;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::gateway::Gateway;
use crate::supervised::channel::Generation;

/// Where a sandbox has the certificates to trust. It is in memory, and so in no diff.
pub(crate) const BUNDLE: &str = "/run/belay-trust/bundle.pem";
/// The variables by which OpenSSL, Go, curl, Python, git, Node and others take the certificates to trust.
const TRUST_VARIABLES: &str = "SSL_CERT_FILE CURL_CA_BUNDLE REQUESTS_CA_BUNDLE PIP_CERT GIT_SSL_CAINFO NODE_EXTRA_CA_CERTS \
    CARGO_HTTP_CAINFO AWS_CA_BUNDLE DENO_CERT CODEX_CA_CERTIFICATE";
/// How many uses may wait to be logged. Then requests wait too.
const MAX_UNLOGGED: usize = 256;
const MAX_REQUEST_LINE: usize = 200;

/// What a command hands to the supervisor.
#[derive(Default, Serialize, Deserialize)]
pub struct Supply {
    /// Each after its placeholder.
    pub values: Vec<(String, Value)>,
    /// The files and directories of certificates that the user's environment names.
    pub certificates: Vec<PathBuf>,
    /// The socket of the user's SSH agent, which changes with each login.
    pub ssh_agent: Option<PathBuf>,
    /// Whether the command is about to start a program, and so will write the [`BUNDLE`] if that is needed.
    pub is_for_program: bool,
}

/// What the sandbox still lacks after a [`Supply`].
#[derive(Serialize, Deserialize)]
pub struct Lacking {
    pub placeholders: Vec<String>,
    pub bundle: Option<String>,
}

#[derive(Default)]
pub struct Keyring(Mutex<Held>);

#[derive(Default)]
struct Held {
    secrets: Secrets,
    /// By placeholder.
    values: HashMap<String, Value>,
    certificates: Vec<PathBuf>,
    /// The files that have values, each as it was last read.
    files: HashMap<BString, (Stamp, Document)>,
    ssh_agent: Option<PathBuf>,
    authority: Option<Arc<Authority>>,
    /// The run of the guest that has this authority's bundle. A rewind may take it away.
    bundled: Option<Generation>,
    uses: Option<SyncSender<Use>>,
}

struct Use {
    variable: String,
    /// A host, or the fingerprint of an SSH key.
    to: String,
    request: String,
}

impl Keyring {
    pub(super) fn new(sandbox: &Sandbox) -> Self {
        let secrets = sandbox.access().map(|access| access.secrets.clone()).unwrap_or_default();
        Self(Mutex::new(Held { secrets, ..Held::default() }))
    }

    /// Also follows the changes to the sandbox's secrets.
    pub(crate) fn take(&self, sandbox: &Sandbox, supply: Supply, generation: Generation) -> Result<Lacking> {
        let (secrets, mut held) = (sandbox.current()?.access()?.secrets.clone(), self.0.lock());
        let new =
            Vec::from_iter(supply.certificates.into_iter().filter(|path| !held.certificates.contains(path)));
        let hosts = |secrets: &Secrets| Vec::from_iter(secrets.all.iter().map(|own| own.hosts.clone()));
        if hosts(&secrets) != hosts(&held.secrets) || !new.is_empty() {
            (held.authority, held.bundled) = (None, None);
        }
        held.certificates.extend(new);
        held.values.extend(supply.values);
        held.values.retain(|placeholder, value| {
            secrets.all.iter().any(|own| own.placeholder == *placeholder && own.may_have(value))
        });
        let lacking = secrets.all.iter().filter(|own| held.value(own).is_none());
        let placeholders = lacking.map(|own| own.placeholder.clone()).collect();
        held.secrets = secrets;
        held.ssh_agent = supply.ssh_agent.or(held.ssh_agent.take());
        let is_due =
            supply.is_for_program && !held.secrets.all.is_empty() && held.bundled != Some(generation);
        let bundle = is_due.then(|| held.authority()).transpose()?.map(|authority| authority.bundle());
        held.bundled = if is_due { Some(generation) } else { held.bundled };
        Ok(Lacking { placeholders, bundle })
    }

    pub(crate) fn value_of(&self, placeholder: &str) -> Option<Value> {
        self.0.lock().values.get(placeholder).cloned()
    }

    /// Gives a program the placeholders, whatever else its variables were to be, and the certificates to trust.
    pub(crate) fn equip(&self, task: &mut Task) {
        let (held, Task::Run(program) | Task::Keep { program, .. }) = (self.0.lock(), task) else { return };
        let trust = TRUST_VARIABLES
            .split_whitespace()
            .filter(|_| !held.secrets.all.is_empty())
            .map(|name| (name, BUNDLE));
        let ssh_agent = held.secrets.ssh_agent.then_some((ssh::VARIABLE, belay_wire::SSH_AGENT_SOCKET));
        for (name, text) in held
            .secrets
            .variables()
            .map(|own| (&*own.variable, &*own.placeholder))
            .chain(trust)
            .chain(ssh_agent)
        {
            program.env.retain(|(own, _)| own.as_slice() != name.as_bytes());
            program.env.push((name.as_bytes().to_vec().into(), text.as_bytes().to_vec().into()));
        }
    }

    /// The socket of the user's SSH agent, or why the sandbox cannot have it.
    pub(super) fn ssh_agent(&self, sandbox: &Sandbox) -> Result<PathBuf, String> {
        let is_throwaway =
            sandbox.current().and_then(|own| Ok(own.access()?.throwaway.is_some())).unwrap_or(true);
        let held = self.0.lock();
        match &held.ssh_agent {
            _ if is_throwaway || !held.secrets.ssh_agent => {
                Err("a program asked for your SSH agent; --ssh-agent allows that".to_owned())
            }
            path => path
                .clone()
                .ok_or_else(|| "a program asked for your SSH agent, and SSH_AUTH_SOCK is not set".to_owned()),
        }
    }

    pub(super) fn has_secret_for(&self, destination: &Destination) -> bool {
        self.0.lock().secrets.all.iter().any(|own| own.is_for(destination))
    }

    /// Logs on another thread, so that no request waits for the disk.
    fn log(&self, sandbox: &Sandbox, used: Use) {
        let start = || {
            let ((sender, uses), sandbox) = (sync_channel::<Use>(MAX_UNLOGGED), sandbox.clone());
            std::thread::spawn(move || {
                while let Ok(first) = uses.recv() {
                    let all = Vec::from_iter([first].into_iter().chain(uses.try_iter().take(MAX_UNLOGGED)));
                    let logged = sandbox.write(|rows| {
                        all.iter().try_for_each(|own| rows.log_secret(&own.variable, &own.to, &own.request))
                    });
                    logged.unwrap_or_else(|error| eprintln!("{error}"));
                }
            });
            sender
        };
        let sender = self.0.lock().uses.get_or_insert_with(start).clone();
        // The thread never ends while a sender exists.
        let _ = sender.send(used);
    }
}

impl Held {
    /// A login's token is the one that the file has now, since the host or another sandbox may have renewed it.
    fn value(&mut self, secret: &Secret) -> Option<Value> {
        let Some(field) = secret.field.as_ref().filter(|_| !self.values.contains_key(&secret.placeholder))
        else {
            return self.values.get(&secret.placeholder).cloned();
        };
        let path = host_path(&field.file);
        let stamp = Stamp::of(&rustix::fs::stat(path).ok()?);
        if self.files.get(&field.file).is_none_or(|(known, _)| *known != stamp) {
            // A file that is being written counts as unchanged.
            let document = Document::read(path).filter(|own| own.tree.is_object());
            self.files.extend(document.map(|own| (field.file.clone(), (stamp, own))));
        }
        field.value_in(&self.files.get(&field.file)?.1).filter(|value| secret.may_have(value))
    }

    fn authority(&mut self) -> Result<Arc<Authority>> {
        let authority = self
            .authority
            .take()
            .map_or_else(|| Authority::new(&self.secrets, &self.certificates).map(Arc::new), Ok)?;
        Ok(Arc::clone(self.authority.insert(authority)))
    }
}

impl Gateway {
    /// Makes a span and a log entry of one use of a secret. `to` is the `server` in words, or an SSH key's fingerprint.
    pub(super) fn record_use(&self, variable: &str, to: &str, server: Option<&Destination>, request: &str) {
        let request = belay_base::words::shortened(&mask(request), MAX_REQUEST_LINE).to_string();
        self.adopt(&tracing::info_span!(
                "secret",
                otel.name = format!("{variable} to {to}"),
                otel.kind = "client",
                belay.sandbox = %self.sandbox.name,
                belay.secret = variable,
                belay.request = request,
                server.address = server.map(|own| own.host.to_string()),
                server.port = server.map(|own| i64::from(own.port)),
        ));
        self.keyring.log(&self.sandbox, Use { variable: variable.to_owned(), to: to.to_owned(), request });
    }
}

/// The keyring as one connection sees it.
pub(super) struct ForHost(pub(super) Arc<Gateway>, pub(super) Destination);

impl relay::Keyring for ForHost {
    fn authority(&self) -> Result<Arc<Authority>> {
        self.0.keyring.0.lock().authority()
    }

    fn swaps(&self) -> Vec<Swap> {
        let mut held = self.0.keyring.0.lock();
        let own = Vec::from_iter(held.secrets.all.iter().filter(|own| own.is_for(&self.1)).cloned());
        let swap = |own: Secret| Swap {
            value: held.value(&own),
            variable: own.variable,
            placeholder: own.placeholder,
            field: own.field,
        };
        own.into_iter().map(swap).collect()
    }

    fn used(&self, variable: &str, request: &str) {
        self.0.record_use(variable, &self.1.to_string(), Some(&self.1), request);
    }

    fn refused(&self, why: &str) {
        self.0.channel.announce(why);
    }

    fn advice(&self, placeholder: &str) -> String {
        let held = self.0.keyring.0.lock();
        match held.secrets.all.iter().find(|own| random_part(&own.placeholder) == random_part(placeholder)) {
            Some(Secret { agent: None, variable, .. }) => {
                format!("on the host, run `belay secret add {} {variable}@{}`", self.0.sandbox.name, self.1)
            }
            _ => "sign in on the host, and start the agent with `belay agent run` again".to_owned(),
        }
    }
}
