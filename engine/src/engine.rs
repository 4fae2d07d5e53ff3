//! The [`Engine`], which is an open store, and the [`Host`] settings that it works with.
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::progress::{Reporter, Silent};
use belay_store::{Limits, Store};
use belay_tracing::{Span, SpanStore, TraceContext, TraceSummary};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::machine::{DriverKind, Proxies};

/// What the engine needs to know about the process that it runs in.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Host {
    #[serde(with = "os_path")]
    pub store: PathBuf,
    /// A program that calls [`run_helper`](crate::run_helper) when given [`HELPER_COMMAND`](crate::HELPER_COMMAND).
    #[serde(with = "os_path")]
    pub program: PathBuf,
    /// Where to look for QEMU and the image tools, in the form of `PATH`.
    pub search_path: OsString,
    pub limits: Limits,
    /// The driver for a new machine that names none. By default `kvm` where KVM works, and otherwise `qemu`.
    pub driver: Option<DriverKind>,
    /// Whether to confine QEMU. Turn this off if QEMU needs other files or sockets, as when a script starts it in a
    /// container.
    pub confines_qemu: bool,
    /// Who is acting: `human`, or an agent's name.
    pub actor: String,
    /// The parent span for the spans of this process.
    pub trace_parent: Option<TraceContext>,
    /// Whether the user allows `sudo` if building an image needs root.
    pub may_sudo: bool,
    /// The paths of belay's own settings, which are hidden in every mount.
    #[serde(skip)]
    pub settings: Vec<PathBuf>,
    /// The network proxies. A machine uses the proxies of the command that started it until it stops.
    pub proxies: Proxies,
    /// PEM files, and directories of them, with the certificate authorities that this host trusts. New machines trust
    /// the same authorities.
    #[serde(skip)]
    pub certificates: Vec<PathBuf>,
    /// Docker's `config.json`, for its registry credentials.
    #[serde(skip)]
    pub docker_config: Option<PathBuf>,
    /// The home directory, which `~` stands for in a step's command line.
    #[serde(skip)]
    pub home: Option<PathBuf>,
}

impl Host {
    pub fn new(store: PathBuf, program: PathBuf) -> Self {
        Self {
            store,
            program,
            search_path: OsString::new(),
            limits: Limits::default(),
            driver: None,
            confines_qemu: true,
            actor: "human".to_owned(),
            trace_parent: None,
            may_sudo: false,
            settings: Vec::new(),
            proxies: Proxies::default(),
            certificates: Vec::new(),
            docker_config: None,
            home: None,
        }
    }

    /// Where a [`belay_tracing::Recorder`] must write for the engine to find the spans.
    pub fn span_database(&self) -> PathBuf {
        self.store.join(belay_store::SPAN_DATABASE)
    }
}

/// Serializes a path as an `OsString`, because serde refuses a `PathBuf` that is not UTF-8.
mod os_path {
    use super::{Deserialize, OsString, Path, PathBuf, Serialize};

    pub(super) fn serialize<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(serializer)
    }

    pub(super) fn deserialize<'de, D: serde::Deserializer<'de>>(
        deserializer: D,
    ) -> Result<PathBuf, D::Error> {
        OsString::deserialize(deserializer).map(PathBuf::from)
    }
}

/// An open store. Clones share it, and may be used from any thread.
#[derive(Clone)]
pub struct Engine {
    pub(crate) store: Arc<Store>,
    pub(crate) host: Arc<Host>,
    pub(crate) reporter: Arc<dyn Reporter>,
    spans: Arc<Mutex<Option<SpanStore>>>,
}

impl Engine {
    /// Opens the store, and creates it if it does not exist.
    pub fn open(host: Host) -> Result<Self> {
        let mut store = Store::open(&host.store, host.limits)?;
        store.impose_limits();
        Ok(Self::with_store(host, store))
    }

    /// Opens the store for a helper process. The store keeps its limits, since the helper's may be out of date.
    pub(crate) fn join(host: Host) -> Result<Self> {
        Store::open(&host.store, host.limits).map(|store| Self::with_store(host, store))
    }

    fn with_store(mut host: Host, store: Store) -> Self {
        host.store = store.directory().to_owned();
        Self {
            store: Arc::new(store),
            host: Arc::new(host),
            reporter: Arc::new(Silent),
            spans: Arc::default(),
        }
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

    /// Fails if a checkpoint could not be written.
    pub fn check_writable(&self) -> Result<()> {
        self.store.scratch_file()?;
        self.store.write(|db| Ok(db.execute("DELETE FROM packs WHERE 0", []).map(drop)?))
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

    pub(crate) fn with_spans<T>(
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
    pub(crate) fn continuing(&self, span: tracing::Span) -> tracing::Span {
        if let Some(parent) = self.host.trace_parent.as_ref().filter(|_| tracing::Span::current().is_none()) {
            parent.adopt(&span);
        }
        span
    }
}

/// Runs `work` inside `span`, and marks the span as failed if `work` fails.
pub(crate) fn traced<T>(span: tracing::Span, work: impl FnOnce() -> Result<T>) -> Result<T> {
    span.in_scope(work).inspect_err(|error| belay_tracing::mark_failed(&span, error))
}
