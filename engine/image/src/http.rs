//! HTTP requests for images and kernels, through the host's proxy. A request is retried if the server is busy or drops
//! the connection.

use std::io;
use std::io::Read;
use std::time::Duration;

use belay_history::host::Host;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode, Uri};
use ureq::{Agent, Body};

use crate::certificates;

const PATIENCE: Duration = Duration::from_secs(30);
const RETRIES: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(250);

pub fn agent(host: &Host, url: &str) -> Result<Agent, ureq::Error> {
    let uri: Uri = url.parse().map_err(|_| ureq::Error::BadUri(url.to_owned()))?;
    let is_plain = uri.scheme_str() == Some("http");
    let port = uri.port_u16().unwrap_or(if is_plain { 80 } else { 443 });
    let route = host.proxies.route(uri.host().unwrap_or_default(), port, is_plain)?;
    let config = Agent::config_builder()
        .http_status_as_error(false)
        .proxy(route.map(|proxy| ureq::Proxy::new(&proxy.url)).transpose()?)
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .tls_config(certificates::tls_config(host))
        .user_agent(concat!("belay/", env!("CARGO_PKG_VERSION")))
        .timeout_connect(Some(PATIENCE))
        .timeout_per_read(Some(PATIENCE));
    Ok(config.build().new_agent())
}

/// Calls `send`, and retries with growing delays for as long as the failure may be temporary.
pub(crate) fn with_retries(
    mut send: impl FnMut() -> Result<Response<Body>, ureq::Error>,
) -> Result<Response<Body>, ureq::Error> {
    for attempt in 0..RETRIES {
        let asked: Option<u64> = match send() {
            Ok(busy) if busy.status() == StatusCode::TOO_MANY_REQUESTS || busy.status().is_server_error() => {
                busy.headers().get("retry-after").and_then(|value| value.to_str().ok()?.parse().ok())
            }
            Err(ureq::Error::Io(error)) if is_dropped(&error) => None,
            outcome => return outcome,
        };
        std::thread::sleep(asked.map_or(FIRST_WAIT * (1 << attempt), Duration::from_secs).min(PATIENCE));
    }
    send()
}

fn is_dropped(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
}

/// A response body that resumes where it stopped if the connection breaks.
pub struct Download<F> {
    /// Sends the request again, for the bytes from the given offset onwards.
    request: F,
    body: Box<dyn Read>,
    offset: u64,
}

impl<F: FnMut(u64) -> io::Result<Response<Body>>> Download<F> {
    pub fn start(mut request: F) -> io::Result<Self> {
        Ok(Self { body: Box::new(request(0)?.into_body().into_reader()), request, offset: 0 })
    }

    fn resume(&mut self) -> io::Result<()> {
        let response = (self.request)(self.offset)?;
        // A server may ignore the range and send the whole body again.
        let repeated = if response.status() == StatusCode::PARTIAL_CONTENT { 0 } else { self.offset };
        let mut body = response.into_body().into_reader();
        io::copy(&mut body.by_ref().take(repeated), &mut io::sink())?;
        self.body = Box::new(body);
        Ok(())
    }
}

impl<F: FnMut(u64) -> io::Result<Response<Body>>> Read for Download<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut outcome = self.body.read(buffer);
        for attempt in 0..RETRIES {
            if outcome.is_ok() {
                break;
            }
            std::thread::sleep(FIRST_WAIT * (1 << attempt));
            outcome = self.resume().and_then(|()| self.body.read(buffer));
        }
        outcome.inspect(|length| self.offset += *length as u64)
    }
}

/// The value of a `Range` header that starts at `offset`, or `None` if the whole body is wanted.
pub(crate) fn range_from(offset: u64) -> Option<String> {
    (offset > 0).then(|| format!("bytes={offset}-"))
}
