//! The settings that a front end gives the engine. The engine itself reads no environment variable and no home directory.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use belay_net::proxy::Proxies;
use belay_store::Limits;
use belay_tracing::TraceContext;
use serde::{Deserialize, Serialize};

/// What runs a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DriverKind {
    /// belay's own monitor.
    Kvm,
    /// QEMU, on KVM where that works.
    Qemu,
}

impl DriverKind {
    pub fn name(self) -> &'static str {
        if self == Self::Kvm { "kvm" } else { "qemu" }
    }
}

/// What the engine needs to know about the process that it runs in.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Host {
    #[serde(with = "os_path")]
    pub store: PathBuf,
    /// A program that calls `run_helper` when given [`HELPER_COMMAND`](crate::helper::HELPER_COMMAND).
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
    /// Whether a program inside a sandbox is acting. It must not change the host's other files.
    #[serde(skip)]
    pub is_inside: bool,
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
            is_inside: false,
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
