//! Reads which hosts a connection's requests are for, from the TLS ClientHello and from every HTTP request.
//!
//! One address often serves many names, so reaching an allowed name must not give access to the others. Bytes are
//! forwarded as they arrive, except those that would complete a forbidden request. Other protocols are not inspected.

use bstr::ByteSlice;
use rustls::server::Acceptor;

use crate::policy::Refusal;
use crate::target::{Host, split_port};

const MAX_HEAD: usize = 128 << 10;
const MAX_HEADERS: usize = 256;
const HTTP2: &[u8] = b"PRI * HTTP/2.0";

/// The host that a request says it is for.
pub enum Claim {
    Host(Host),
    /// The host cannot be read: the request is malformed, or is HTTP/2 without TLS, whose headers are compressed.
    Hidden,
}

/// What a proxy for plain HTTP needs added to each request: the host in the request line, and the proxy's credentials.
pub struct Forwarding {
    pub authority: String,
    pub headers: String,
}

pub struct Inspector<F> {
    check: F,
    forwarding: Option<Forwarding>,
    state: State,
    /// The part of a request's head, or of a line, that has arrived so far.
    pending: Vec<u8>,
    /// Whether a protocol other than HTTP may come next.
    may_switch: bool,
}

enum State {
    Head,
    Hello(Box<Acceptor>),
    Body { left: u64, is_chunk: bool },
    ChunkSize,
    Trailers,
    Unread,
}

impl<F: FnMut(Claim) -> Result<(), Refusal>> Inspector<F> {
    pub fn new(forwarding: Option<Forwarding>, check: F) -> Self {
        Self { check, may_switch: forwarding.is_none(), forwarding, state: State::Head, pending: Vec::new() }
    }

    /// Inspects the next bytes from the guest, and returns the bytes to forward.
    pub fn pass(&mut self, data: Vec<u8>) -> Result<Vec<u8>, Refusal> {
        let (mut rest, mut rewritten) = (&data[..], Vec::new());
        while !rest.is_empty() {
            let is_head = matches!(self.state, State::Head);
            let length = match self.step(rest, &mut rewritten) {
                Err(Refusal::Unreadable) if self.forwarding.is_none() => {
                    (self.check)(Claim::Hidden)?;
                    (self.state, self.pending) = (State::Unread, Vec::new());
                    rest.len()
                }
                outcome => outcome?,
            };
            let (taken, later) = rest.split_at(length);
            if self.forwarding.is_some() && !is_head {
                rewritten.extend(taken);
            }
            rest = later;
        }
        Ok(if self.forwarding.is_some() { rewritten } else { data })
    }

    /// Processes the start of `data`, and returns the number of bytes consumed.
    fn step(&mut self, mut data: &[u8], rewritten: &mut Vec<u8>) -> Result<usize, Refusal> {
        match &mut self.state {
            State::Unread => Ok(data.len()),
            State::Hello(acceptor) => {
                let taken = acceptor
                    .read_tls(&mut data)
                    .ok()
                    .filter(|&taken| taken > 0)
                    .ok_or(Refusal::Unreadable)?;
                if let Some(hello) = acceptor.accept().map_err(|_| Refusal::Unreadable)? {
                    hello.client_hello().server_name().map_or(Ok(()), |name| self.claim(name.as_bytes()))?;
                    self.state = State::Unread;
                }
                Ok(taken)
            }
            State::Body { left, is_chunk } => {
                let taken = (*left).min(data.len() as u64);
                *left -= taken;
                if *left == 0 {
                    self.state = if *is_chunk { State::ChunkSize } else { State::Head };
                }
                Ok(taken as usize)
            }
            State::Head if self.pending.is_empty() && data[0].is_ascii_whitespace() => Ok(1),
            State::Head if self.pending.is_empty() && self.may_switch && !data[0].is_ascii_graphic() => {
                self.state = if is_tls_record(data) { State::Hello(Box::default()) } else { State::Unread };
                Ok(0)
            }
            State::Head | State::ChunkSize | State::Trailers => {
                let line = data.lines_with_terminator().next().unwrap_or(data);
                let is_first = !self.pending.contains(&b'\n');
                self.pending.extend(line);
                if line.ends_with(b"\n") {
                    self.end_line(is_first, rewritten)?;
                } else if self.pending.len() > MAX_HEAD
                    && is_first
                    && self.may_switch
                    && !begins_like_http(&self.pending)
                {
                    (self.state, self.pending) = (State::Unread, Vec::new());
                }
                if self.pending.len() > MAX_HEAD { Err(Refusal::Unreadable) } else { Ok(line.len()) }
            }
        }
    }

    fn end_line(&mut self, is_first: bool, rewritten: &mut Vec<u8>) -> Result<(), Refusal> {
        let text = std::mem::take(&mut self.pending);
        match self.state {
            State::ChunkSize => {
                self.state = match httparse::parse_chunk_size(&text) {
                    Ok(httparse::Status::Complete((_, 0))) => State::Trailers,
                    Ok(httparse::Status::Complete((_, size))) => {
                        State::Body { left: size.saturating_add(2), is_chunk: true }
                    }
                    _ => return Err(Refusal::Unreadable),
                }
            }
            State::Trailers if text.trim_ascii().is_empty() => self.state = State::Head,
            State::Trailers => {}
            _ if is_first && text.starts_with(HTTP2) => return Err(Refusal::Unreadable),
            _ if is_first && self.may_switch && !ends_like_http(&text) => self.state = State::Unread,
            _ if text.ends_with(b"\n\r\n") || text.ends_with(b"\n\n") => self.end_head(&text, rewritten)?,
            _ => self.pending = text,
        }
        Ok(())
    }

    /// Checks a complete request head. Refuses a request whose end a server might find at a different place than belay
    /// does, since a second request could be smuggled there.
    fn end_head(&mut self, head: &[u8], rewritten: &mut Vec<u8>) -> Result<(), Refusal> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        request.parse(head).ok().filter(httparse::Status::is_complete).ok_or(Refusal::Unreadable)?;
        let (method, target) = (request.method.unwrap_or_default(), request.path.unwrap_or_default());
        let values = |name: &str| -> Vec<&[u8]> {
            let named = request.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
            named.map(|header| header.value.trim_ascii()).collect()
        };
        let is_tunnel = method.eq_ignore_ascii_case("CONNECT");
        let mut path = target;
        if is_tunnel || !target.starts_with(['/', '*']) {
            let rest = target.split_once("://").map_or(target, |(_, rest)| rest);
            let authority;
            (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
            self.claim(authority.as_bytes())?;
        }
        values("host").into_iter().filter(|host| !host.is_empty()).try_for_each(|host| self.claim(host))?;

        let number = |text: &[u8]| {
            text.iter().all(u8::is_ascii_digit).then(|| text.to_str().ok()?.parse().ok()).flatten()
        };
        self.state = match (&values("transfer-encoding")[..], &values("content-length")[..]) {
            ([], []) => State::Head,
            ([], [length]) => match number(length).ok_or(Refusal::Unreadable)? {
                0 => State::Head,
                left => State::Body { left, is_chunk: false },
            },
            ([coding], []) if coding.eq_ignore_ascii_case(b"chunked") && request.version == Some(1) => {
                State::ChunkSize
            }
            _ => return Err(Refusal::Unreadable),
        };
        match &self.forwarding {
            None => self.may_switch = is_tunnel || !values("upgrade").is_empty(),
            // After CONNECT or a WebSocket upgrade, the guest would be talking directly to the proxy.
            Some(_)
                if is_tunnel || values("upgrade").iter().any(|to| to.eq_ignore_ascii_case(b"websocket")) =>
            {
                return Err(Refusal::Unreadable);
            }
            Some(Forwarding { authority, headers }) => {
                let (path, version) = (path.strip_prefix('/').unwrap_or(path), request.version.unwrap_or(1));
                rewritten.extend(
                    format!("{method} http://{authority}/{path} HTTP/1.{version}\r\n{headers}").as_bytes(),
                );
                rewritten.extend(head.split_once_str("\n").map_or(&[][..], |(_, headers)| headers));
            }
        }
        Ok(())
    }

    fn claim(&mut self, authority: &[u8]) -> Result<(), Refusal> {
        let host = authority.to_str().ok().and_then(|text| Host::parse(split_port(text).0));
        (self.check)(Claim::Host(host.ok_or(Refusal::Unreadable)?))
    }
}

/// Whether `start` begins a TLS record of any type, since some servers skip other records before a ClientHello.
fn is_tls_record(start: &[u8]) -> bool {
    matches!(start, [0x14..=0x17] | [0x14..=0x17, 3, ..])
}

fn begins_like_http(line: &[u8]) -> bool {
    line.split_once_str(" ").is_some_and(|(method, _)| method.iter().all(u8::is_ascii_alphabetic))
}

/// Whether `line` has an HTTP version after its first word. This is more lenient than any server, so that every request
/// that a server would accept is either inspected or refused.
fn ends_like_http(line: &[u8]) -> bool {
    line.fields().skip(1).any(|word| word.get(..5).is_some_and(|start| start.eq_ignore_ascii_case(b"HTTP/")))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    /// Returns the bytes that get through when only `a.test` is allowed, and the refusal if there is one. Asserts that
    /// the refusal is the same however `data` is split into chunks.
    fn sent(forwarding: impl Fn() -> Option<Forwarding>, data: &[u8]) -> (Vec<u8>, Option<Refusal>) {
        let outcomes = [1, 7, data.len()].map(|size| {
            let mut inspector = Inspector::new(forwarding(), |claim| match claim {
                Claim::Host(Host::Name(name)) if name == "a.test" => Ok(()),
                Claim::Host(host) => Err(Refusal::OtherHost(host)),
                Claim::Hidden => Err(Refusal::Unreadable),
            });
            let mut passed = Vec::new();
            let refusal = data
                .chunks(size)
                .try_for_each(|part| inspector.pass(part.to_vec()).map(|more| passed.extend(more)));
            (passed, refusal.err())
        });
        assert!(outcomes.iter().all(|(_, refusal)| *refusal == outcomes[0].1), "{}", data.as_bstr());
        outcomes[0].clone()
    }

    fn other() -> Option<Refusal> {
        Some(Refusal::OtherHost(Host::Name("b.test".to_owned())))
    }

    const GOOD: &str = "GET / HTTP/1.1\r\nHost: A.test:80\r\n\r\n";
    const BAD: &str = "GET / HTTP/1.1\r\nhOsT: b.test\r\n\r\n";

    #[test]
    fn every_request_on_a_connection_is_checked_and_bodies_are_not() {
        let plain = format!("POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: {}\r\n\r\n{BAD}", BAD.len());
        let chunked = format!(
            "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n{:x};x\r\n{BAD}\r\n0\r\nA: b\r\n\r\n",
            BAD.len()
        );
        let declined = "GET / HTTP/1.1\r\nHost: a.test\r\nUpgrade: websocket\r\n\r\n";
        for first in ["", "\r\n", GOOD, &plain, &chunked, declined] {
            let good = format!("{first}{GOOD}").into_bytes();
            assert_eq!(sent(|| None, &good), (good.clone(), None));
            let bad = format!("{first}{BAD}");
            let (passed, refusal) = sent(|| None, bad.as_bytes());
            assert!(refusal == other() && passed.len() < bad.len(), "{bad}");
        }
    }

    #[test]
    fn another_host_cannot_be_named_in_a_roundabout_way() {
        for request in [
            "GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n",
            "GET http://a.test@b.test/ HTTP/1.1\r\n\r\n",
            "GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n\r\n",
            "GET / HTTP/1.1\nHost: b.test\n\n",
            "GET  /\thttp/1.1\r\nHost: b.test\r\n\r\n",
            "GET / HTTP/1.1\r\nHost : b.test\r\n\r\n",
            "GET / HTTP/1.1\r\nHost: a.test\r\n .b.test\r\n\r\n",
            "CONNECT b.test:443 HTTP/1.1\r\n\r\n",
            "POST / HTTP/1.1\r\nContent-Length: 90\r\nTransfer-Encoding: chunked\r\n\r\n",
            "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        ] {
            assert!(sent(|| None, request.as_bytes()).1.is_some(), "{request:?}");
        }
    }

    #[test]
    fn the_name_in_a_tls_hello_is_checked() {
        let hello = |name: &'static str| {
            let config = rustls::ClientConfig::builder_with_provider(crate::cryptography())
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_root_certificates(rustls::RootCertStore::empty())
                .with_no_client_auth();
            let mut bytes = Vec::new();
            rustls::ClientConnection::new(Arc::new(config), name.try_into().unwrap())
                .unwrap()
                .write_tls(&mut bytes)
                .unwrap();
            bytes
        };
        let good = [hello("a.test"), BAD.into()].concat();
        assert_eq!(sent(|| None, &good), (good.clone(), None));
        assert_eq!(sent(|| None, &hello("b.test")).1, other());
        assert!(sent(|| None, &[&b"\x15\x03\x03\0\x02\x01\x5a"[..], &hello("b.test")].concat()).1.is_some());
    }

    #[test]
    fn other_protocols_pass_without_delay() {
        let upgraded = b"GET / HTTP/1.1\r\nUpgrade: websocket\r\n\r\n\x81\x02hi\nGET / HTTP/1.1\n:\n\n";
        for data in
            [&b"SSH-2.0-x\r\n\x16\0"[..], b"hello", b"GET key\r\n", b"\0\0\0\x08\x04\xd2\x16\x2f", upgraded]
        {
            assert_eq!(sent(|| None, data), (data.to_vec(), None));
        }
    }

    #[test]
    fn what_only_resembles_a_request_passes_to_an_allowed_address() {
        for data in [&b"\x16\x01\0\0 a message of 278 bytes"[..], b"seen \"GET / HTTP/1.1\" 200\n\nmore"] {
            assert_eq!(Inspector::new(None, |_| Ok(())).pass(data.to_vec()), Ok(data.to_vec()));
        }
    }

    #[test]
    fn a_proxy_gets_whole_requests_for_the_allowed_host_and_nothing_else() {
        let proxy = || Some(Forwarding { authority: "a.test".to_owned(), headers: "Key: x\r\n".to_owned() });
        let (passed, _) =
            sent(proxy, b"PUT /a?b HTTP/1.1\r\nContent-Length: 2\r\n\r\nhiGET / HTTP/1.0\r\n\r\n");
        assert_eq!(
            passed.as_bstr(),
            "PUT http://a.test/a?b HTTP/1.1\r\nKey: x\r\nContent-Length: 2\r\n\r\nhiGET http://a.test/ HTTP/1.0\r\nKey: x\r\n\r\n"
        );
        for request in ["CONNECT a.test:22 HTTP/1.1\r\n\r\n", "GET http://b.test/\r\n\r\n", BAD] {
            assert!(
                matches!(sent(proxy, request.as_bytes()), (passed, Some(_)) if passed.is_empty()),
                "{request:?}"
            );
        }
    }
}
