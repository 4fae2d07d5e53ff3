//! The hosts and ports that a network rule applies to, and the destination that a guest wants to reach.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use belay_base::error::{Error, Result};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// The name by which a machine reaches the host's loopback, since `localhost` in a machine is the machine itself.
pub(crate) const HOST_ALIAS: &str = "host.internal";
pub const HTTP_PORT: u16 = 80;
pub const HTTPS_PORT: u16 = 443;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Target {
    pub hosts: Hosts,
    /// `None` for every port.
    pub port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hosts {
    Public,
    /// `*.domain`: subdomains at any depth, but not the domain itself.
    Below(String),
    Name(String),
    Range(IpNet),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Host {
    /// A DNS name in lower case, without a trailing dot.
    Name(String),
    Address(IpAddr),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

impl Host {
    pub fn parse(text: &str) -> Option<Self> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        if let Ok(address) = bare.parse::<IpAddr>() {
            return Some(Self::Address(address.to_canonical()));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // Reject names such as `127.1` and `0x7f000001`, which resolvers treat as addresses.
        let last = name.rsplit('.').next()?;
        let is_number = last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit());
        match name.len() <= 253 && name.split('.').all(is_label) && !is_number {
            true if name == HOST_ALIAS => Some(Self::Address(Ipv4Addr::LOCALHOST.into())),
            true => Some(Self::Name(name)),
            false => None,
        }
    }
}

impl Hosts {
    pub fn has(&self, host: &Host) -> bool {
        match (self, host) {
            (Self::Public, _) => true,
            (Self::Below(domain), Host::Name(name)) => {
                name.strip_suffix(domain).is_some_and(|rest| rest.ends_with('.'))
            }
            (Self::Name(own), Host::Name(name)) => own == name,
            (Self::Range(range), Host::Address(address)) => range.contains(address),
            _ => false,
        }
    }

    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Below(_), Self::Below(name) | Self::Name(name)) if self.has(&Host::Name(name.clone())) => {
                true
            }
            (Self::Range(outer), Self::Range(inner)) => outer.contains(inner),
            _ => self == other,
        }
    }
}

impl Target {
    /// Ranks the targets that match the same host. A target that matches fewer other destinations ranks higher.
    pub(crate) fn narrowness(&self) -> (usize, bool) {
        let hosts = match &self.hosts {
            Hosts::Public => 0,
            Hosts::Below(domain) => domain.len(),
            Hosts::Range(range) => 1 + usize::from(range.prefix_len()),
            Hosts::Name(_) => usize::MAX,
        };
        (hosts, self.port.is_some())
    }
}

/// Splits `host:port`. A bare IPv6 address has no port.
pub(crate) fn split_port(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.contains(':') || host.ends_with(']') => (host, Some(port)),
        _ => (text, None),
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (hosts, port) = split_port(text);
        let hosts = match (hosts.strip_prefix("*.").map(Host::parse), Host::parse(hosts)) {
            _ if hosts.eq_ignore_ascii_case("public") => Some(Hosts::Public),
            (Some(Some(Host::Name(domain))), _) => Some(Hosts::Below(domain)),
            (_, Some(Host::Name(name))) => Some(Hosts::Name(name)),
            (_, Some(Host::Address(address))) => Some(Hosts::Range(address.into())),
            _ => hosts.trim_matches(['[', ']']).parse().ok().map(|range: IpNet| Hosts::Range(range.trunc())),
        };
        match (hosts, port.map(str::parse).transpose()) {
            (Some(hosts), Ok(port @ (None | Some(1..)))) => Ok(Self { hosts, port }),
            _ => Err(Error::usage(format!("{text:?} is not a host")).with_hint(
                "give a name, *.domain, an address, a range or `public`, with :PORT or without; or a preset such as @apt",
            )),
        }
    }
}

impl TryFrom<String> for Target {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Target> for String {
    fn from(target: Target) -> Self {
        target.to_string()
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts = match &self.hosts {
            Hosts::Public => "public".to_owned(),
            Hosts::Below(domain) => format!("*.{domain}"),
            // Add a dot, so that the name is not parsed back as the keyword `public`.
            Hosts::Name(name) if name == "public" => format!("{name}."),
            Hosts::Name(name) => name.clone(),
            Hosts::Range(range) if range.prefix_len() == range.max_prefix_len() => range.addr().to_string(),
            Hosts::Range(range) => range.to_string(),
        };
        match self.port {
            Some(port) if hosts.contains(':') => write!(formatter, "[{hosts}]:{port}"),
            Some(port) => write!(formatter, "{hosts}:{port}"),
            None => formatter.write_str(&hosts),
        }
    }
}

impl Destination {
    /// The narrowest target that matches this destination.
    pub fn target(&self) -> Target {
        let hosts = match &self.host {
            Host::Name(name) => Hosts::Name(name.clone()),
            Host::Address(address) => Hosts::Range((*address).into()),
        };
        Target { hosts, port: Some(self.port) }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(formatter),
            Self::Address(address) => address.fmt(formatter),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.target().fmt(formatter)
    }
}
