//! A server that an agent speaks to, as a sandbox reaches it.

use std::fmt;

use belay_net::secrets::stored::url_inside;
use belay_net::target::{HTTP_PORT, HTTPS_PORT};
use ureq::http::Uri;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Server {
    /// A name, `*.domain` or an address.
    pub(super) host: String,
    port: u16,
    is_encrypted: bool,
}

impl Server {
    pub(super) fn secure(host: &str) -> Self {
        Self { host: host.to_owned(), port: HTTPS_PORT, is_encrypted: true }
    }

    pub(super) fn at(url: &str) -> Option<Self> {
        let url: Uri = url_inside(url.trim()).parse().ok()?;
        let is_encrypted = url.scheme_str() != Some("http");
        let port = url.port_u16().unwrap_or(if is_encrypted { HTTPS_PORT } else { HTTP_PORT });
        Some(Self { host: url.host()?.to_owned(), port, is_encrypted })
    }

    /// Whether the gateway puts a secret into requests to it. It sends none over a network in clear.
    pub(super) fn can_have_secrets(&self) -> bool {
        self.is_encrypted || self.host == "host.internal"
    }
}

impl fmt::Display for Server {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}
