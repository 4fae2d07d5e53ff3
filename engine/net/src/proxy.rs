//! Connects through the host's HTTP proxy, if the host has one.

use std::io;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use ureq::http::Uri;

use crate::target::{Destination, Host, Hosts, Target};

const PATIENCE: Duration = Duration::from_secs(10);
const MAX_ANSWER: usize = 16 << 10;

/// The host's proxy settings, in the form of the variables `http_proxy`, `https_proxy` and `no_proxy`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Proxies {
    pub http: Option<String>,
    pub https: Option<String>,
    pub bypass: String,
}

pub struct Proxy {
    pub url: String,
    host: String,
    port: u16,
    /// The complete header lines to add to each request to the proxy.
    pub headers: String,
}

impl Proxies {
    /// The proxy for reaching `host`: `http` if `is_plain`, and otherwise `https`. `None` to connect
    /// directly.
    pub fn route(&self, host: &str, port: u16, is_plain: bool) -> io::Result<Option<Proxy>> {
        let is_direct = |host: Host| match &host {
            Host::Address(address) if address.is_loopback() => true,
            Host::Name(name) if name == "localhost" => true,
            _ => self.bypass.split([',', ' ']).any(|entry| bypasses(entry, &host, port)),
        };
        let url = if is_plain { &self.http } else { &self.https };
        url.as_deref().filter(|_| !Host::parse(host).is_some_and(is_direct)).map(Proxy::parse).transpose()
    }
}

/// Whether an entry of `no_proxy` matches `host` and `port`. A name also matches all its subdomains.
fn bypasses(entry: &str, host: &Host, port: u16) -> bool {
    let has = |target: Target| {
        let below =
            if let Hosts::Name(name) = &target.hosts { Hosts::Below(name.clone()).has(host) } else { false };
        target.hosts != Hosts::Public
            && (below || target.hosts.has(host))
            && target.port.is_none_or(|own| own == port)
    };
    entry == "*" || entry.trim_start_matches(['*', '.']).parse().is_ok_and(has)
}

impl Proxy {
    /// Parses a proxy's address. Errors do not quote the address, because it may hold a password.
    fn parse(text: &str) -> io::Result<Self> {
        let url = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
        let uri = url.parse::<Uri>().ok().filter(|uri| uri.scheme_str() == Some("http"));
        let authority = uri.as_ref().and_then(Uri::authority);
        let authority = authority
            .ok_or_else(|| io::Error::other("the host's proxy setting is not an http:// address"))?;
        let headers = authority.as_str().rsplit_once('@').map(|(credentials, _)| {
            let pair =
                if credentials.contains(':') { credentials.to_owned() } else { format!("{credentials}:") };
            let plain: Vec<u8> = percent_encoding::percent_decode_str(&pair).collect();
            format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(plain))
        });
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        Ok(Self { host, port: authority.port_u16().unwrap_or(80), headers: headers.unwrap_or_default(), url })
    }

    pub fn connect(&self) -> io::Result<TcpStream> {
        let addresses = (&*self.host, self.port).to_socket_addrs();
        addresses.and_then(connect).map_err(|error| {
            io::Error::other(format!("the proxy {}: {}", self.host, belay_base::error::reason(&error)))
        })
    }

    pub fn tunnel(&self, to: &Destination) -> io::Result<TcpStream> {
        let mut socket = self.connect()?;
        socket
            .write_all(format!("CONNECT {to} HTTP/1.1\r\nHost: {to}\r\n{}\r\n", self.headers).as_bytes())?;
        socket.set_read_timeout(Some(3 * PATIENCE))?;
        // Read one byte at a time, because the bytes after the response's head belong to the server.
        let (mut head, mut byte) = (Vec::new(), [0]);
        while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_ANSWER {
            socket.read_exact(&mut byte)?;
            head.extend(byte);
        }
        socket.set_read_timeout(None)?;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut answer = httparse::Response::new(&mut headers);
        match answer.parse(&head).ok().and(answer.code) {
            Some(200..300) => Ok(socket),
            Some(code) => Err(io::Error::other(format!("the proxy {} answered {code}", self.host))),
            None => Err(io::Error::other(format!("the proxy {} does not speak HTTP", self.host))),
        }
    }
}

/// Connects to the first of `addresses` that answers.
pub fn connect(addresses: impl IntoIterator<Item = SocketAddr>) -> io::Result<TcpStream> {
    let mut failure = io::Error::other("it has no address");
    for address in addresses {
        match TcpStream::connect_timeout(&address, PATIENCE) {
            Ok(socket) => return Ok(socket),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_curl_reads_it() {
        let bypass = ".a.test, b.test:8443,*.c.test 10.0.0.0/8".to_owned();
        let proxies = Proxies { http: None, https: Some("me:p%40ss@proxy.test:3128".to_owned()), bypass };
        let route = |host, port| proxies.route(host, port, false).unwrap();
        for (host, port) in [
            ("a.test", 1),
            ("x.a.test", 1),
            ("b.test", 8443),
            ("x.c.test", 1),
            ("10.1.1.1", 1),
            ("127.0.0.1", 1),
        ] {
            assert!(route(host, port).is_none(), "{host}");
        }
        assert!(route("ba.test", 443).is_some() && proxies.route("ba.test", 80, true).unwrap().is_none());
        let proxy = route("b.test", 443).unwrap();
        assert_eq!((&*proxy.host, proxy.port), ("proxy.test", 3128));
        assert_eq!(
            proxy.headers,
            format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode("me:p@ss"))
        );
    }
}
