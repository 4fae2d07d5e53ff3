//! Carries one connection to a host that has secrets, as an HTTP server to the program and a client to the host.

use std::convert::Infallible;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use belay_base::error::Result;
use bstr::ByteSlice;
use http_body_util::{BodyExt, Either, Full, Limited};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::header::{
    ACCEPT_ENCODING, CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HOST, HeaderValue,
    TRANSFER_ENCODING, UPGRADE,
};
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio_rustls::{LazyConfigAcceptor, TlsConnector};

use super::authority::Authority;
use super::login::Renewal;
use super::placeholder::random_part;
use super::swap::{Scrubber, Swap, put_in};
use crate::target::{Destination, Host, split_port};

const TLS_HANDSHAKE: u8 = 0x16;
/// The limit on the head of a request or a response.
const MAX_HEAD: usize = 256 << 10;
/// The limit on the body of a request to renew a login, and on that of its answer.
const MAX_RENEWAL: usize = 256 << 10;
/// How long a renewal may keep other sandboxes waiting.
const RENEWAL_TIME: Duration = Duration::from_secs(60);

/// What a connection needs from its sandbox.
pub trait Keyring: Send + Sync + 'static {
    fn authority(&self) -> Result<Arc<Authority>>;
    /// The secrets for this connection's host. This is asked for each request, since they may change.
    fn swaps(&self) -> Vec<Swap>;
    /// `request` is the method and the path, without the query.
    fn used(&self, variable: &str, request: &str);
    /// Tells the user why a request was not passed on.
    fn refused(&self, why: &str);
    /// What the user can do to make the value for `placeholder` known again.
    fn advice(&self, placeholder: &str) -> String;
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for S {}

struct Relay<K> {
    keyring: K,
    destination: Destination,
}

/// The requests of one connection.
struct Exchange<'a, K> {
    relay: &'a Relay<K>,
    is_encrypted: bool,
    /// Or why the server cannot be used.
    server: Result<Arc<Mutex<Sender>>, String>,
    /// A renewal goes on to its end even if the program leaves, since the host's old refresh token is used up.
    renewing: Mutex<Option<JoinHandle<()>>>,
    wants_upgrade: AtomicBool,
    /// Both sides, once they have agreed on another protocol.
    upgraded: Mutex<Option<[OnUpgrade; 2]>>,
}

type Answer = Response<Either<Scrubbed, Full<Bytes>>>;
type Sender = SendRequest<Either<Incoming, Full<Bytes>>>;
/// The status and the reason with which belay answers in place of the server.
type Refusal = (StatusCode, String);

/// Returns when the connection has ended.
pub fn relay(
    program: std::os::unix::net::UnixStream,
    server: std::net::TcpStream,
    destination: Destination,
    keyring: impl Keyring,
) -> io::Result<()> {
    program.set_nonblocking(true).and(server.set_nonblocking(true)).and(server.set_nodelay(true))?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (program, server) =
            (tokio::net::UnixStream::from_std(program)?, tokio::net::TcpStream::from_std(server)?);
        Relay { keyring, destination }.serve(program, server).await
    })
}

impl<K: Keyring> Relay<K> {
    async fn serve(&self, program: impl Stream, server: impl Stream) -> io::Result<()> {
        let mut program = BufReader::new(program);
        if program.fill_buf().await?.first() != Some(&TLS_HANDSHAKE) {
            return self.exchange(program, Ok(server), false).await;
        }
        let hello = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), program).await?;
        let name = hello
            .client_hello()
            .server_name()
            .map_or_else(|| self.destination.host.to_string(), str::to_owned);
        let name = name.trim_matches(['[', ']']).to_owned();
        if !self.is_own(&name) {
            self.keyring.refused(&format!("a connection to {} asked for {name}", self.destination));
            return Ok(());
        }
        let authority = self.keyring.authority()?;
        let connecting = TlsConnector::from(Arc::clone(&authority.client))
            .connect(name.clone().try_into().map_err(io::Error::other)?, server);
        let (server, program) = tokio::join!(connecting, hello.into_stream(authority.server(&name)?));
        let program = program.inspect_err(|error| {
            self.keyring.refused(&format!("a program did not accept belay's TLS for {name}, which has a secret ({error}); it must use HTTP/1.1, and trust $SSL_CERT_FILE"));
        })?;
        self.exchange(
            program,
            server.map_err(|error| format!("{name} is not trusted with a secret: {error}")),
            true,
        )
        .await
    }

    fn is_own(&self, name: &str) -> bool {
        Host::parse(name).as_ref() == Some(&self.destination.host)
    }

    async fn exchange(
        &self,
        program: impl Stream,
        server: Result<impl Stream, String>,
        is_encrypted: bool,
    ) -> io::Result<()> {
        let (server, client) = match server {
            Ok(server) => {
                let mut client = hyper::client::conn::http1::Builder::new();
                let handshake =
                    client.preserve_header_case(true).max_buf_size(MAX_HEAD).handshake(TokioIo::new(server));
                let (sender, client) = handshake.await.map_err(io::Error::other)?;
                (Ok(Arc::new(Mutex::new(sender))), Some(tokio::spawn(client.with_upgrades())))
            }
            Err(why) => (Err(why), None),
        };
        let exchange = Exchange {
            relay: self,
            is_encrypted,
            server,
            wants_upgrade: false.into(),
            renewing: Mutex::default(),
            upgraded: Mutex::default(),
        };
        let service = hyper::service::service_fn(|request| async {
            Ok::<_, Infallible>(exchange.answer(request).await)
        });
        let mut serving = hyper::server::conn::http1::Builder::new();
        serving.preserve_header_case(true).auto_date_header(false).max_buf_size(MAX_HEAD);
        let mut serving = pin!(serving.serve_connection(TokioIo::new(program), service).with_upgrades());
        let served = tokio::select! {
            served = &mut serving => served,
            // When the server closes its connection, the program must see its own closed too.
            Some(_) = async { Some(client?.await) } => {
                if !exchange.wants_upgrade.load(Ordering::Relaxed) {
                    serving.as_mut().graceful_shutdown();
                }
                serving.await
            }
        };
        if let Some(renewal) = exchange.renewing.lock().await.take() {
            renewal.await?;
        }
        served.map_err(io::Error::other)?;

        let Some([program, server]) = exchange.upgraded.lock().await.take() else { return Ok(()) };
        let (program, server) = tokio::try_join!(program, server).map_err(io::Error::other)?;
        tokio::io::copy_bidirectional(&mut TokioIo::new(program), &mut TokioIo::new(server)).await.map(drop)
    }
}

impl<K: Keyring> Exchange<'_, K> {
    async fn answer(&self, request: Request<Incoming>) -> Answer {
        self.pass_on(request).await.unwrap_or_else(|(status, why)| {
            self.relay.keyring.refused(&why);
            let mut answer = Response::new(Either::Right(Full::from(format!("belay: {why}\n"))));
            *answer.status_mut() = status;
            answer.headers_mut().extend(
                [(CONTENT_TYPE, "text/plain"), (CONNECTION, "close")]
                    .map(|(name, text)| (name, HeaderValue::from_static(text))),
            );
            answer
        })
    }

    async fn pass_on(&self, mut request: Request<Incoming>) -> Result<Answer, Refusal> {
        let Relay { keyring, destination } = self.relay;
        let upgrade = request.headers().contains_key(UPGRADE).then(|| hyper::upgrade::on(&mut request));
        self.wants_upgrade.store(upgrade.is_some(), Ordering::Relaxed);
        let ((mut head, body), mut swaps) = (request.into_parts(), keyring.swaps());
        swaps.iter_mut().for_each(|swap| swap.follow_claims(&head));
        let used = Vec::from_iter(swaps.iter().filter(|swap| swap.is_in(&head)));
        self.check(&head, &used)?;
        let mut server =
            Arc::clone(self.server.as_ref().map_err(|why| (StatusCode::BAD_GATEWAY, why.clone()))?)
                .lock_owned()
                .await;

        let (line, has_body) = (format!("{} {}", head.method, head.uri.path()), head.method != Method::HEAD);
        let scrubber = put_in(&mut head, &swaps);
        // A value could not be found in a compressed response.
        head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        used.iter().for_each(|swap| keyring.used(&swap.variable, &line));
        let lost = |error| (StatusCode::BAD_GATEWAY, format!("{destination} did not answer: {error}"));
        server.ready().await.map_err(lost)?;
        let url = format!("https://{}{}", destination.host, head.uri.path());
        let renewable = Vec::from_iter(
            swaps.iter().filter(|own| own.field.iter().any(|field| field.token_url.as_ref() == Some(&url))),
        );
        let mut body = Either::Left(body);
        if !renewable.is_empty() {
            let whole = Limited::new(body, MAX_RENEWAL).collect().await;
            let whole = whole
                .map_err(|error| {
                    (StatusCode::BAD_REQUEST, format!("a request to {url} was not read: {error}"))
                })?
                .to_bytes();
            for swap in renewable.into_iter().filter(|own| whole.contains_str(random_part(&own.placeholder)))
            {
                self.check(&head, &[swap])?;
                let begun = Renewal::begin(swap, &swaps, &whole)
                    .map_err(|error| not_renewed(&swap.variable, error))?;
                let Some((renewal, body)) = begun else { continue };
                keyring.used(&swap.variable, &line);
                head.headers.remove(TRANSFER_ENCODING);
                head.headers.insert(CONTENT_LENGTH, body.len().into());
                let request = Request::from_parts(head, Either::Right(body.into()));
                let (sender, answer) = tokio::sync::oneshot::channel();
                let renewing = async move { drop(sender.send(renew(&mut server, request, renewal).await)) };
                *self.renewing.lock().await = Some(tokio::spawn(renewing));
                let answer = answer.await.map_err(io::Error::other).flatten();
                return answer.map_err(|error| not_renewed(&swap.variable, error));
            }
            body = Either::Right(whole.into());
        }
        let mut response = server.send_request(Request::from_parts(head, body)).await.map_err(lost)?;

        match upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
            Some(upgrade) => *self.upgraded.lock().await = Some([upgrade, hyper::upgrade::on(&mut response)]),
            None => self.wants_upgrade.store(false, Ordering::Relaxed),
        }
        let is_compressed = response.headers().get(CONTENT_ENCODING).is_some_and(|own| own != "identity");
        if is_compressed && !used.is_empty() && response.status().as_u16() >= 400 {
            // It is an error's text that quotes a key.
            return Err((
                response.status(),
                format!(
                    "{destination} answered with an error that is compressed, and may have a secret in it"
                ),
            ));
        }
        scrubber.scrub_headers(response.headers_mut());
        response.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
        if has_body && !scrubber.keeps_length() {
            response.headers_mut().remove(CONTENT_LENGTH);
        }
        Ok(response.map(|body| Either::Left(Scrubbed { body, scrubber, last: None })))
    }

    fn check(&self, head: &Parts, used: &[&Swap]) -> Result<(), Refusal> {
        let Relay { keyring, destination } = self.relay;
        let Some(first) = used.first() else { return Ok(()) };
        let named =
            head.headers.get_all(HOST).iter().map(|host| split_port(host.to_str().unwrap_or_default()).0);
        let named = Vec::from_iter(named.chain(head.uri.host()));
        let is_local = matches!(destination.host, Host::Address(address) if address.is_loopback());
        let why = match used.iter().find(|swap| swap.value.is_none()) {
            _ if named.is_empty() || !named.iter().all(|name| self.relay.is_own(name)) => {
                format!("{} is not sent, since a request to {destination} names another host", first.variable)
            }
            _ if !self.is_encrypted && !is_local => {
                format!("{} is not sent to {destination} over plain HTTP; use https", first.variable)
            }
            Some(unknown) => format!(
                "the value of {} is no longer known; {}",
                unknown.variable,
                keyring.advice(&unknown.placeholder)
            ),
            None => return Ok(()),
        };
        Err((StatusCode::FORBIDDEN, why))
    }
}

fn not_renewed(variable: &str, error: io::Error) -> Refusal {
    (StatusCode::BAD_GATEWAY, format!("the login with {variable} was not renewed: {error}"))
}

async fn renew(
    server: &mut Sender,
    request: Request<Either<Incoming, Full<Bytes>>>,
    renewal: Renewal,
) -> io::Result<Answer> {
    let exchange = async {
        let (head, body) = server.send_request(request).await.map_err(io::Error::other)?.into_parts();
        Ok::<_, io::Error>((
            head.status,
            Limited::new(body, MAX_RENEWAL).collect().await.map_err(io::Error::other)?.to_bytes(),
        ))
    };
    let (status, body) = tokio::time::timeout(RENEWAL_TIME, exchange).await??;
    let body = if status.is_success() { renewal.finish(&body)? } else { renewal.refusal(&body) };
    let answer = Response::builder().status(status).header(CONTENT_TYPE, "application/json");
    answer.body(Either::Right(body.into())).map_err(io::Error::other)
}

/// A response's body without the values in it.
struct Scrubbed {
    body: Incoming,
    scrubber: Scrubber,
    /// Set once the data has ended, with the trailers that are still to be passed on.
    last: Option<Option<Frame<Bytes>>>,
}

impl Body for Scrubbed {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if let Some(trailers) = &mut self.last {
            return Poll::Ready(trailers.take().map(Ok));
        }
        let data =
            match ready!(Pin::new(&mut self.body).poll_frame(context)).transpose()?.map(Frame::into_data) {
                Some(Ok(data)) => self.scrubber.pass(&data),
                end => {
                    let mut trailers = end.and_then(|frame| frame.err()?.into_trailers().ok());
                    trailers.iter_mut().for_each(|trailers| self.scrubber.scrub_headers(trailers));
                    self.last = Some(trailers.map(Frame::trailers));
                    self.scrubber.finish()
                }
            };
        Poll::Ready(Some(Ok(Frame::data(data.into()))))
    }
}
