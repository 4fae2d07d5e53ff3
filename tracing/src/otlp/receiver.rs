//! Receives spans over HTTP and gRPC, which may share a port. Senders are not trusted.

use std::convert::Infallible;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{ALLOW, CONTENT_ENCODING, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use hyper::service::service_fn;
use hyper::{HeaderMap, Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceResponse,
};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use prost::Message;
use serde_json::json;
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::encoding::{MAX_BYTES, Unusable, gunzip};
use super::{Encoding, GRPC, GRPC_TRACES, grpc_frame};
use crate::Span;

const MAX_CONNECTIONS: usize = 256;
/// How many request bodies may be in memory at once. Only one body is decoded at a time.
const MAX_BODIES: usize = 4;
/// The buffer size for a connection, in addition to the memory for request bodies.
const BUFFER: u32 = 128 << 10;
/// How long to wait for a connection's first bytes, for room to hold a body, and for the body itself. HTTP/1 headers
/// get six times as long.
const PATIENCE: Duration = Duration::from_secs(10);
/// How much of a refused body is read and dropped. A sender that is cut off while it writes never sees the status.
const MAX_DRAINED: usize = 1 << 30;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

type Sink = dyn Fn(Vec<Span>) -> Result<(), String> + Send + Sync;
type Reply = Response<BoxBody<Bytes, Infallible>>;

pub struct Receiver {
    shared: Arc<Shared>,
    connections: Arc<Semaphore>,
    runtime: tokio::runtime::Handle,
    /// Dropping this sender stops the runtime.
    _alive: tokio::sync::oneshot::Sender<()>,
}

struct Shared {
    sink: Box<Sink>,
    bodies: Semaphore,
}

#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    Http(Encoding),
    Grpc,
}

struct Refusal {
    status: StatusCode,
    message: String,
}

impl Receiver {
    /// Starts a receiver on its own thread. If `sink` fails, the sender is told to try again.
    pub fn start(
        sink: impl Fn(Vec<Span>) -> Result<(), String> + Send + Sync + 'static,
    ) -> std::io::Result<Self> {
        let runtime: Runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let ((alive, ended), handle) = (tokio::sync::oneshot::channel(), runtime.handle().clone());
        std::thread::Builder::new().spawn(move || runtime.block_on(ended))?;
        Ok(Self {
            shared: Arc::new(Shared { sink: Box::new(sink), bodies: Semaphore::new(MAX_BODIES) }),
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            runtime: handle,
            _alive: alive,
        })
    }

    /// Serves `connection` in the background. Past the connection limit it is closed, which makes the sender try again.
    pub fn serve(&self, connection: TcpStream) {
        let Ok(place) = Arc::clone(&self.connections).try_acquire_owned() else { return };
        let shared = Arc::clone(&self.shared);
        self.runtime.spawn(async move {
            let _place = place;
            connection.set_nonblocking(true).ok()?;
            let connection = tokio::net::TcpStream::from_std(connection).ok()?;
            timeout(PATIENCE, connection.readable()).await.ok()?.ok()?;
            let mut server = auto::Builder::new(TokioExecutor::new());
            server
                .http1()
                .timer(TokioTimer::new())
                .header_read_timeout(6 * PATIENCE)
                .max_buf_size(BUFFER as usize);
            server
                .http2()
                .timer(TokioTimer::new())
                .max_concurrent_streams(8)
                .initial_stream_window_size(BUFFER / 2);
            server.http2().initial_connection_window_size(4 * BUFFER + 1);
            let service = service_fn(move |request| Arc::clone(&shared).answer(request));
            server.serve_connection(TokioIo::new(connection), service).await.ok()
        });
    }
}

impl Shared {
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Reply, Infallible> {
        let (head, mut body) = request.into_parts();
        let dialect = Dialect::of(&head.headers);
        let outcome = self.take(&head, dialect, &mut body).await;
        // Drain a refused body, unless the sender used `Expect` and is still waiting for permission to send the body.
        if outcome.is_err() && dialect != Some(Dialect::Grpc) && !head.headers.contains_key("expect") {
            let mut rest = Limited::new(body, MAX_DRAINED);
            let _ = timeout(PATIENCE / 5, async { while let Some(Ok(_)) = rest.frame().await {} }).await;
        }
        Ok(dialect.unwrap_or(Dialect::Http(Encoding::Protobuf)).reply(outcome))
    }

    /// Checks and decodes a request, and passes its spans to the sink. Returns how many spans were rejected.
    async fn take(
        &self,
        head: &hyper::http::request::Parts,
        dialect: Option<Dialect>,
        body: &mut Incoming,
    ) -> Result<usize, Refusal> {
        let (path, is_grpc) = (head.uri.path(), dialect == Some(Dialect::Grpc));
        let is_traces = path == if is_grpc { GRPC_TRACES } else { "/v1/traces" };
        // The same endpoint variable sends an SDK's logs and metrics here too. Accept and drop them, because the SDK
        // would complain about each refusal.
        let is_dropped = ["/v1/logs", "/v1/metrics", ".LogsService/Export", ".MetricsService/Export"]
            .iter()
            .any(|own| path.ends_with(own));
        let compression = head.headers.get(if is_grpc { "grpc-encoding" } else { CONTENT_ENCODING.as_str() });
        let is_gzip = compression.is_some_and(|name| name.as_bytes().eq_ignore_ascii_case(b"gzip"));
        let unsupported = |message| Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message);
        let dialect = match dialect {
            _ if !is_traces && !is_dropped => {
                Err(Refusal::new(StatusCode::NOT_FOUND, "spans go to /v1/traces"))
            }
            _ if head.method != Method::POST => {
                Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "spans are sent with POST"))
            }
            _ if !is_gzip && compression.is_some_and(|name| name != "identity") => {
                Err(unsupported("the only compression is gzip"))
            }
            _ if body.size_hint().lower() > MAX_BYTES as u64 => Err(Unusable::TooLarge.into()),
            dialect => dialect
                .ok_or_else(|| unsupported("the content type is application/x-protobuf or application/json")),
        }?;
        let busy = |why: &str| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, why);
        let _turn =
            timeout(PATIENCE, self.bodies.acquire()).await.map_err(|_| busy("the receiver is busy"))?;
        let bytes = timeout(PATIENCE, read(body)).await.map_err(|_| busy("the body took too long"))??;
        if is_dropped {
            return Ok(0);
        }
        let (encoding, message, is_gzip) = match (dialect, bytes.split_first_chunk()) {
            (Dialect::Http(encoding), _) => (encoding, &*bytes, is_gzip && !bytes.is_empty()),
            (_, Some((&[flag @ 0..=1, a, b, c, d], rest)))
                if u32::from_be_bytes([a, b, c, d]) as usize == rest.len() =>
            {
                (Encoding::Protobuf, rest, flag == 1)
            }
            _ => return Err(Unusable::Malformed("it is not one gRPC message".to_owned()).into()),
        };
        let batch = if is_gzip { encoding.decode(&gunzip(message)?) } else { encoding.decode(message) }?;
        (self.sink)(batch.spans).map(|()| batch.rejected).map_err(|why| busy(&why))
    }
}

async fn read(body: &mut Incoming) -> Result<Vec<u8>, Unusable> {
    // Copy each frame as it arrives, because holding a frame would keep its whole buffer allocated.
    let (mut body, mut bytes) = (Limited::new(body, MAX_BYTES), Vec::new());
    while let Some(frame) = body.frame().await {
        match frame {
            Ok(frame) => bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| data)),
            Err(error) if error.is::<LengthLimitError>() => return Err(Unusable::TooLarge),
            Err(error) => return Err(Unusable::Malformed(error.to_string())),
        }
    }
    Ok(bytes)
}

impl Refusal {
    fn new(status: StatusCode, message: &str) -> Self {
        Self { status, message: message.to_owned() }
    }

    fn grpc_code(&self) -> u8 {
        match self.status {
            StatusCode::BAD_REQUEST => 3,
            StatusCode::PAYLOAD_TOO_LARGE => 8,
            StatusCode::SERVICE_UNAVAILABLE => 14,
            _ => 12,
        }
    }
}

impl From<Unusable> for Refusal {
    fn from(unusable: Unusable) -> Self {
        let status = if unusable == Unusable::TooLarge {
            StatusCode::PAYLOAD_TOO_LARGE
        } else {
            StatusCode::BAD_REQUEST
        };
        Self::new(status, &unusable.to_string())
    }
}

/// `google.rpc.Status`.
#[derive(Message)]
struct RpcStatus {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(string, tag = "2")]
    message: String,
}

impl Dialect {
    fn of(headers: &HeaderMap) -> Option<Self> {
        match &*headers.get(CONTENT_TYPE)?.to_str().ok()?.split(';').next()?.trim().to_ascii_lowercase() {
            "application/x-protobuf" | "application/protobuf" => Some(Self::Http(Encoding::Protobuf)),
            "application/json" => Some(Self::Http(Encoding::Json)),
            GRPC | "application/grpc+proto" => Some(Self::Grpc),
            _ => None,
        }
    }

    fn reply(self, outcome: Result<usize, Refusal>) -> Reply {
        const INVALID: &str = "a span needs a trace id of 16 bytes and a span id of 8";
        let body = match (&outcome, self == Self::Http(Encoding::Json)) {
            (Ok(0), true) => "{}".into(),
            (Ok(rejected), true) => {
                json!({"partialSuccess": {"rejectedSpans": rejected.to_string(), "errorMessage": INVALID}})
                    .to_string()
                    .into()
            }
            (&Ok(rejected), false) => {
                let partial = ExportTracePartialSuccess {
                    rejected_spans: rejected as i64,
                    error_message: INVALID.to_owned(),
                };
                ExportTraceServiceResponse { partial_success: (rejected > 0).then_some(partial) }
                    .encode_to_vec()
            }
            (Err(refusal), true) => {
                json!({"code": refusal.grpc_code(), "message": refusal.message}).to_string().into()
            }
            (Err(refusal), false) => {
                RpcStatus { code: refusal.grpc_code().into(), message: refusal.message.clone() }
                    .encode_to_vec()
            }
        };
        let Self::Http(encoding) = self else { return grpc_reply(outcome.map(|_| body)) };
        let mut reply = Response::new(Full::from(body).boxed());
        *reply.status_mut() = outcome.map_or_else(|refusal| refusal.status, |_| StatusCode::OK);
        let advice = match reply.status() {
            StatusCode::SERVICE_UNAVAILABLE => Some((RETRY_AFTER, "1")),
            StatusCode::METHOD_NOT_ALLOWED => Some((ALLOW, "POST")),
            _ => None,
        };
        let headers = advice.into_iter().chain([(CONTENT_TYPE, encoding.media_type())]);
        reply.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        reply
    }
}

fn grpc_reply(outcome: Result<Vec<u8>, Refusal>) -> Reply {
    let mut status = HeaderMap::new();
    status.insert("grpc-status", u16::from(outcome.as_ref().map_or_else(Refusal::grpc_code, |_| 0)).into());
    let mut reply = match outcome {
        Ok(message) => {
            let body = Full::from(grpc_frame(&message, false));
            Response::new(body.with_trailers(std::future::ready(Some(Ok(status)))).boxed())
        }
        Err(refusal) => {
            if let Ok(message) = utf8_percent_encode(&refusal.message, ESCAPED).to_string().parse() {
                status.insert("grpc-message", message);
            }
            let mut reply = Reply::default();
            *reply.headers_mut() = status;
            reply
        }
    };
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(GRPC));
    reply.headers_mut().insert("grpc-accept-encoding", HeaderValue::from_static("gzip"));
    reply
}
