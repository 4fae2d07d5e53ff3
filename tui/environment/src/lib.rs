//! Reads belay's settings from the process's environment. The engine reads none of this itself.
//!
//! [`host`] gathers what the engine needs, and [`profile`] what an agent needs. [`shell`] passes the environment on to the
//! programs in a sandbox's terminals.

pub mod shell;

use std::ffi::OsString;
use std::path::PathBuf;

use belay_agents::known::Profile;
use belay_agents::launch::SANDBOX_VARIABLE;
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_history::host::{DriverKind, Host};
use belay_store::Limits;
use belay_themes::Depth;
use belay_tracing::{Collector, Protocol, TraceContext};
use etcetera::BaseStrategy;
use etcetera::base_strategy::Xdg;

const CERTIFICATE_VARIABLES: [&str; 5] =
    ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT"];
/// The directories where administrators add certificate authorities, on Debian, Fedora, SUSE and Arch.
const ADDED_CERTIFICATES: [&str; 4] = [
    "/usr/local/share/ca-certificates",
    "/etc/pki/ca-trust/source/anchors",
    "/etc/pki/trust/anchors",
    "/etc/ca-certificates/trust-source/anchors",
];

/// Reads an environment variable. An empty variable counts as unset.
fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

fn text(name: &str) -> Option<String> {
    variable(name)?.into_string().ok()
}

/// The settings file, and whether the user named it, in which case it must exist.
pub fn config_file() -> Option<(PathBuf, bool)> {
    let named = variable("BELAY_CONFIG").map(|path| (path.into(), true));
    named.or_else(|| Some((Xdg::new().ok()?.config_dir().join("belay/config.toml"), false)))
}

pub fn store() -> Result<PathBuf> {
    let store =
        variable("BELAY_HOME").map(PathBuf::from).or_else(|| Some(Xdg::new().ok()?.data_dir().join("belay")));
    let store = store.ok_or_else(|| {
        Error::new(ErrorKind::Store, "there is no home directory for the store").with_hint("set BELAY_HOME")
    })?;
    std::path::absolute(store).doing("find the store")
}

pub fn host(limits: Limits) -> Result<Host> {
    let mut host = Host::new(store()?, belay_base::sys::processes::own_program());
    host.search_path = variable("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
    host.limits = limits;
    host.driver = match text("BELAY_DRIVER").map(|name| name.to_lowercase()).as_deref() {
        None | Some("auto") => None,
        Some("kvm") => Some(DriverKind::Kvm),
        Some("qemu") => Some(DriverKind::Qemu),
        Some(other) => {
            return Err(Error::new(ErrorKind::Config, format!("BELAY_DRIVER is {other:?}"))
                .with_hint("set it to auto, kvm or qemu"));
        }
    };
    host.confines_qemu = text("BELAY_CONFINE_QEMU").as_deref() != Some("0");
    host.trace_parent =
        text("TRACEPARENT").and_then(|parent| TraceContext::parse(&parent, text("TRACESTATE").as_deref()));
    // Hide belay's whole config directory from mounts, since it holds themes too. If the user named the file, hide only
    // that file, because its directory may hold unrelated files.
    let settings =
        config_file().map(|(path, is_named)| if is_named { path } else { path.with_file_name("") });
    host.settings = settings.and_then(|path| std::path::absolute(path).ok()).into_iter().collect();
    let either = |name: &str| text(name).or_else(|| text(&name.to_uppercase()));
    host.proxies.http = either("http_proxy").or_else(|| either("all_proxy"));
    host.proxies.https = either("https_proxy").or_else(|| either("all_proxy"));
    host.proxies.bypass = either("no_proxy").unwrap_or_default();
    let named = CERTIFICATE_VARIABLES.into_iter().filter_map(variable);
    host.certificates = named.chain(ADDED_CERTIFICATES.map(OsString::from)).map(PathBuf::from).collect();
    let docker = variable("DOCKER_CONFIG")
        .map(PathBuf::from)
        .or_else(|| Some(etcetera::home_dir().ok()?.join(".docker")));
    host.docker_config = docker.map(|directory| directory.join("config.json"));
    host.home = etcetera::home_dir().ok();
    Ok(host)
}

/// Whether this process runs in one of belay's containers, and has not been given a store of its own there.
pub fn is_in_container() -> bool {
    variable("BELAY_HOME").is_none() && std::path::Path::new(belay_wire::container::MARKER).exists()
}

/// Returns the collector that OpenTelemetry's variables configure. `endpoint` overrides their address.
pub fn collector(endpoint: Option<&str>, protocol: Option<Protocol>) -> Result<Option<Collector>> {
    let is_off = text("OTEL_SDK_DISABLED").is_some_and(|flag| flag.eq_ignore_ascii_case("true"))
        || text("OTEL_TRACES_EXPORTER").is_some_and(|names| !names.contains("otlp"));
    if is_off && endpoint.is_none() {
        return Ok(None);
    }
    Collector::configured(text, endpoint, protocol).map_err(|problem| Error::new(ErrorKind::Config, problem))
}

pub fn current_directory() -> Result<PathBuf> {
    std::env::current_dir().doing("find the current directory")
}

pub fn wants_no_colour() -> bool {
    variable("NO_COLOR").is_some() || terminal_type() == "dumb"
}

pub fn terminal_type() -> String {
    text("TERM").unwrap_or_default()
}

pub fn colour_depth() -> Depth {
    let terminal = terminal_type();
    let is_exact = ["direct", "kitty", "alacritty", "ghostty", "foot", "wezterm"]
        .iter()
        .any(|name| terminal.contains(name));
    match text("COLORTERM").as_deref() {
        Some("truecolor" | "24bit") => Depth::TrueColour,
        _ if is_exact => Depth::TrueColour,
        _ if terminal.contains("256") => Depth::Ansi256,
        _ => Depth::Ansi16,
    }
}

/// Returns the width in `COLUMNS`, for output that does not go to a terminal.
pub fn columns() -> Option<usize> {
    text("COLUMNS")?.parse().ok().filter(|columns| (20..=10_000).contains(columns))
}

pub fn profile() -> Result<Profile> {
    let home = etcetera::home_dir()
        .map_err(|_| Error::new(ErrorKind::Config, "there is no home directory").with_hint("set HOME"))?;
    Ok(Profile { home, variables: std::env::vars_os().collect() })
}

/// Returns the name of the sandbox that launched the agent under which this process runs.
pub fn launching_sandbox() -> Option<String> {
    text(SANDBOX_VARIABLE)
}

/// The shell line that starts the user's editor.
pub fn editor() -> String {
    variable("VISUAL")
        .or_else(|| variable("EDITOR"))
        .map_or_else(|| "vi".to_owned(), |line| line.to_string_lossy().into_owned())
}

pub fn login_shell() -> OsString {
    variable("SHELL").unwrap_or_else(|| "sh".into())
}

/// The variables that say how to reach S3.
pub fn aws_variables() -> std::collections::BTreeMap<String, String> {
    let names = std::env::vars_os()
        .filter_map(|(name, _)| name.into_string().ok())
        .filter(|name| name.starts_with("AWS_"));
    names.filter_map(|name| Some((name.clone(), text(&name)?.trim().to_owned()))).collect()
}

pub fn remote_key() -> Option<String> {
    text("BELAY_REMOTE_KEY")
}
