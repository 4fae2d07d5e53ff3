//! A running sandbox's secrets, as its supervisor holds them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};

use belay_base::error::Result;
use belay_base::masking::mask;
use belay_history::sandbox::Sandbox;
use belay_net::secrets::authority::Authority;
use belay_net::secrets::swap::Swap;
use belay_net::secrets::{Secrets, Value, relay};
use belay_net::target::Destination;
use belay_wire::Task;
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
    authority: Option<Arc<Authority>>,
    /// The run of the guest that has this authority's bundle. A rewind may take it away.
    bundled: Option<Generation>,
    uses: Option<SyncSender<Use>>,
}

struct Use {
    variable: String,
    destination: Destination,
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
        if secrets != held.secrets || !new.is_empty() {
            (held.authority, held.bundled) = (None, None);
        }
        held.certificates.extend(new);
        held.values.extend(supply.values);
        held.values.retain(|placeholder, _| secrets.all.iter().any(|own| own.placeholder == *placeholder));
        let placeholders = secrets
            .all
            .iter()
            .map(|own| own.placeholder.clone())
            .filter(|own| !held.values.contains_key(own))
            .collect();
        held.secrets = secrets;
        let is_due = supply.is_for_program && held.bundled != Some(generation);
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
        for (name, text) in
            held.secrets.all.iter().map(|own| (&*own.variable, &*own.placeholder)).chain(trust)
        {
            program.env.retain(|(own, _)| own.as_slice() != name.as_bytes());
            program.env.push((name.as_bytes().to_vec().into(), text.as_bytes().to_vec().into()));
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
                        all.iter().try_for_each(|own| {
                            rows.log_secret(&own.variable, &own.destination, &own.request)
                        })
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
    fn authority(&mut self) -> Result<Arc<Authority>> {
        let authority = self
            .authority
            .take()
            .map_or_else(|| Authority::new(&self.secrets, &self.certificates).map(Arc::new), Ok)?;
        Ok(Arc::clone(self.authority.insert(authority)))
    }
}

/// The keyring as one connection sees it.
pub(super) struct ForHost(pub(super) Arc<Gateway>, pub(super) Destination);

impl relay::Keyring for ForHost {
    fn authority(&self) -> Result<Arc<Authority>> {
        self.0.keyring.0.lock().authority()
    }

    fn swaps(&self) -> Vec<Swap> {
        let held = self.0.keyring.0.lock();
        let own = held.secrets.all.iter().filter(|own| own.is_for(&self.1));
        own.map(|own| Swap {
            variable: own.variable.clone(),
            placeholder: own.placeholder.clone(),
            value: held.values.get(&own.placeholder).cloned(),
        })
        .collect()
    }

    fn used(&self, variable: &str, request: &str) {
        let (Self(gateway, destination), request) =
            (self, belay_base::words::shortened(&mask(request), MAX_REQUEST_LINE).to_string());
        gateway.adopt(&tracing::info_span!(
            "secret",
            otel.name = format!("{variable} to {destination}"),
            otel.kind = "client",
            belay.sandbox = %gateway.sandbox.name,
            belay.secret = variable,
            belay.request = request,
            server.address = %destination.host,
            server.port = i64::from(destination.port),
        ));
        gateway.keyring.log(
            &gateway.sandbox,
            Use { variable: variable.to_owned(), destination: destination.clone(), request },
        );
    }

    fn refused(&self, why: &str) {
        self.0.channel.announce(why);
    }

    fn advice(&self, variable: &str) -> String {
        format!("on the host, run `belay secret add {} {variable}@{}`", self.0.sandbox.name, self.1)
    }
}
