//! A port of a sandbox that is reachable on the host.

use std::net::{Ipv4Addr, TcpListener};
use std::str::FromStr;

use belay_base::error::{Context, Error, Result};
use serde::{Deserialize, Serialize};

/// A machine's port that is reachable through a port on the host's loopback address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publish {
    pub host_port: u16,
    pub port: u16,
}

impl FromStr for Publish {
    type Err = Error;

    /// Parses `HOSTPORT:PORT`, or a single port that is used for both.
    fn from_str(text: &str) -> Result<Self> {
        let (host_port, port) = text.split_once(':').unwrap_or((text, text));
        match [host_port, port].map(str::parse) {
            [Ok(host_port @ 1..), Ok(port @ 1..)] => Ok(Self { host_port, port }),
            _ => Err(Error::usage(format!("{text:?} is not a port to publish"))
                .with_hint("write HOSTPORT:PORT, as in 8080:80")),
        }
    }
}

impl Publish {
    pub fn listen(self) -> Result<TcpListener> {
        TcpListener::bind((Ipv4Addr::LOCALHOST, self.host_port))
            .doing(format_args!("publish port {} on 127.0.0.1:{}", self.port, self.host_port))
    }
}
