//! The [`Engine`], which is an open store and finds the sandboxes in it.

use std::path::Path;
use std::sync::Arc;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::SandboxId;
use belay_base::names::SandboxName;
use belay_base::progress::{Reporter, Silent};
use belay_catalog::sandboxes;
use belay_catalog::sandboxes::SandboxRow;
use belay_directory::plan::HasHooks;
use belay_store::{Live, Store};
use belay_tracing::{Span, SpanStore, TraceSummary};
use bstr::BString;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::host::Host;
use crate::sandbox::{Backend, Sandbox};

/// What the layers above this crate hand down to it.
#[derive(Clone, Copy)]
pub struct Wiring {
    /// Makes the backend for a sandbox from the spec that the catalog keeps.
    pub load_backend: fn(&str) -> Result<Arc<dyn Backend>>,
    /// Marks the data of the store's images as in use.
    pub mark_images: fn(&Store, &mut Live) -> Result<()>,
    pub agents: AgentRules,
}

/// The files of coding agents that a rewind must not take back.
#[derive(Clone, Copy)]
pub struct AgentRules {
    /// Whether a file with this path and content is a settings file that lists belay's hooks.
    pub has_hooks: HasHooks,
    /// The paths of the login files in a machine.
    pub login_paths: fn() -> Vec<String>,
    /// Where each agent keeps its files, for the user with this home directory.
    pub files_in_home: fn(&Path) -> Vec<AgentFiles>,
}

/// The host paths at which one agent keeps its own files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AgentFiles {
    pub agent: String,
    /// Its settings and transcripts, as patterns in the syntax of `.gitignore` that start at `/`.
    pub state: Vec<String>,
    /// The files with its credentials. A container sees them only once this agent has been launched in it.
    pub logins: Vec<BString>,
    /// Its settings files, which may have keys too.
    #[serde(default)]
    pub preferences: Vec<BString>,
}

impl AgentRules {
    /// Rules that protect no file.
    pub const NONE: Self =
        Self { has_hooks: |_, _, _| Ok(false), login_paths: Vec::new, files_in_home: |_| Vec::new() };
}

/// An open store. Clones share it, and may be used from any thread.
#[derive(Clone)]
pub struct Engine {
    pub store: Arc<Store>,
    pub host: Arc<Host>,
    pub reporter: Arc<dyn Reporter>,
    pub wiring: Wiring,
    spans: Arc<Mutex<Option<SpanStore>>>,
}

impl Engine {
    /// Opens the store, and creates it if it does not exist. The host's limits become the store's limits.
    pub fn open(host: Host, wiring: Wiring) -> Result<Self> {
        let mut store = Store::open(&host.store, host.limits, &belay_catalog::SCHEMA)?;
        store.impose_limits();
        Ok(Self::with_store(host, store, wiring))
    }

    /// Opens the store for a helper process. The store keeps its limits, since the helper's may be out of date.
    pub fn join(host: Host, wiring: Wiring) -> Result<Self> {
        Store::open(&host.store, host.limits, &belay_catalog::SCHEMA)
            .map(|store| Self::with_store(host, store, wiring))
    }

    fn with_store(mut host: Host, store: Store, wiring: Wiring) -> Self {
        host.store = store.directory().to_owned();
        Self {
            store: Arc::new(store),
            host: Arc::new(host),
            reporter: Arc::new(Silent),
            wiring,
            spans: Arc::default(),
        }
    }

    /// All sandboxes, sorted by name.
    pub fn sandboxes(&self) -> Result<Vec<Sandbox>> {
        self.store.read(sandboxes::all)?.into_iter().map(|row| self.load(row)).collect()
    }

    pub fn sandbox(&self, name: &str) -> Result<Sandbox> {
        if let Some(row) = self.store.read(|db| sandboxes::named(db, name))? {
            return self.load(row);
        }
        let names: Vec<String> = self.sandboxes()?.iter().map(|sandbox| sandbox.name.to_string()).collect();
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        let hint = match similar::get_close_matches(name, &names, 1, 0.6).first() {
            Some(close) => format!("did you mean {close}? `belay sandbox ls` lists them all"),
            None if names.is_empty() => {
                "create one with `belay sandbox create NAME`, or try `belay demo`".to_owned()
            }
            None => "`belay sandbox ls` lists those there are".to_owned(),
        };
        Err(Error::new(ErrorKind::UnknownSandbox, format!("there is no sandbox named {name:?}"))
            .with_hint(hint))
    }

    /// An unused name for a sandbox of `directory`: the directory's name, then `ending`, then a number if needed.
    pub fn name_for(&self, directory: &Path, ending: &str) -> Result<SandboxName> {
        let (taken, own) = (self.sandboxes()?, format!("{}{ending}", SandboxName::suggest(directory)));
        let mut names = std::iter::once(own.clone()).chain((2..).map(|number| format!("{own}-{number}")));
        names
            .find(|name| taken.iter().all(|sandbox| sandbox.name.as_str() != name))
            .unwrap_or_default()
            .parse()
    }

    pub fn sandbox_by_id(&self, id: SandboxId) -> Result<Sandbox> {
        self.load(self.store.read(|db| sandboxes::with_id(db, id))?)
    }

    fn load(&self, SandboxRow { id, name, spec, mirror }: SandboxRow) -> Result<Sandbox> {
        Ok(Sandbox {
            engine: self.clone(),
            id,
            name: name.parse()?,
            backend: (self.wiring.load_backend)(&spec)?,
            mirror: mirror.map(Arc::new),
        })
    }

    #[must_use]
    pub fn with_reporter(&self, reporter: Arc<dyn Reporter>) -> Self {
        Self { reporter, ..self.clone() }
    }

    /// Returns an engine for the same store, with `change` applied to its [`Host`]. The store's path cannot be changed.
    #[must_use]
    pub fn with_host(&self, change: impl FnOnce(&mut Host)) -> Self {
        let mut host = Host::clone(&self.host);
        change(&mut host);
        Self { host: Arc::new(Host { store: self.host.store.clone(), ..host }), ..self.clone() }
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    /// Whether the reporter has asked for the work to stop.
    pub fn is_cancelled(&self) -> bool {
        self.reporter.is_cancelled()
    }

    pub fn store_bytes(&self) -> Result<u64> {
        self.store.bytes()
    }

    pub fn free_bytes(&self) -> Result<u64> {
        self.store.free_bytes()
    }

    /// A number that changes whenever any process changes a sandbox or its timeline.
    pub fn timeline_version(&self) -> Result<u64> {
        self.store.version()
    }

    /// A number that changes whenever any process records a span.
    pub fn span_version(&self) -> Result<i64> {
        self.with_spans(|spans| spans.version())
    }

    /// The spans of the trace whose id is, or begins with, `id`.
    pub fn trace(&self, id: &str) -> Result<Vec<Span>> {
        let unknown = |message: String| {
            Error::new(ErrorKind::UnknownTrace, message).with_hint("`belay trace ls NAME` lists them")
        };
        match &self.with_spans(|spans| spans.complete(&id.to_ascii_lowercase()))?[..] {
            [whole] => self.with_spans(|spans| spans.trace(whole)),
            [] => Err(unknown(format!("there is no trace {id:?}"))),
            _ => Err(unknown(format!("more than one trace begins with {id:?}"))),
        }
    }

    pub(crate) fn traces_of(&self, sandbox: &str) -> Result<Vec<TraceSummary>> {
        self.with_spans(|spans| spans.traces(sandbox))
    }

    pub fn with_spans<T>(
        &self,
        query: impl FnOnce(&mut SpanStore) -> Result<T, belay_tracing::Error>,
    ) -> Result<T> {
        let mut slot = self.spans.lock();
        let spans = match &mut *slot {
            Some(spans) => spans,
            None => slot.insert(SpanStore::open(&self.host.span_database())?),
        };
        Ok(query(spans)?)
    }

    /// Makes `span` a child of the caller's trace context, unless one of belay's own spans is already active.
    pub fn continuing(&self, span: tracing::Span) -> tracing::Span {
        if let Some(parent) = self.host.trace_parent.as_ref().filter(|_| tracing::Span::current().is_none()) {
            parent.adopt(&span);
        }
        span
    }
}
