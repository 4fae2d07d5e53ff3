//! Sends one export request to a collector, on a new connection.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::write::GzEncoder;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::{http1, http2};
use hyper::{HeaderMap, Request, Response, StatusCode, Uri};
use hyper_util::rt::{TokioExecutor, TokioIo};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use prost::Message;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use super::{Collector, Encoding, GRPC, Protocol, grpc_frame};

const MAX_REPLY: usize = 1 << 20;

type AnyError = Box<dyn std::error::Error + Send + Sync>;

pub(super) struct Failure {
    pub(super) why: String,
    /// The shortest time to wait before a retry. `None` if a retry would not help.
    pub(super) retry: Option<Duration>,
}

struct Reply {
    status: StatusCode,
    /// The response's headers and trailers.
    headers: HeaderMap,
    body: Bytes,
}

/// Sends `message` to the collector. Returns how many spans the collector rejected.
pub(super) fn post(
    collector: &Collector,
    encoding: Encoding,
    message: &[u8],
    deadline: Instant,
) -> Result<u64, Failure> {
    let lost = |why: String| Failure { why, retry: Some(Duration::ZERO) };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| lost(error.to_string()))?;
    let reply = runtime.block_on(async {
        tokio::time::timeout_at(deadline.into(), exchange(collector, encoding, message)).await
    });
    // Do not wait for a DNS lookup that is still running.
    runtime.shutdown_background();
    let reply = reply
        .map_err(|_| lost("it did not answer in time".to_owned()))?
        .map_err(|error| lost(error.to_string()))?;
    let header = |name: &str| reply.headers.get(name)?.to_str().ok();
    let body = match (reply.status.as_u16(), header("grpc-status")) {
        (200..300, _) if collector.protocol != Protocol::Grpc => &reply.body[..],
        (200, Some("0")) => reply.body.get(5..).unwrap_or_default(),
        (200, code) => {
            let message = percent_encoding::percent_decode_str(header("grpc-message").unwrap_or_default())
                .decode_utf8_lossy();
            let retry = matches!(code, Some("1" | "4" | "10" | "11" | "14" | "15")).then_some(Duration::ZERO);
            return Err(Failure {
                why: format!("it answered with gRPC status {} {message}", code.unwrap_or("none")),
                retry,
            });
        }
        (status, _) => {
            let seconds: u32 = header("retry-after").and_then(|text| text.parse().ok()).unwrap_or(0);
            let retry = matches!(status, 429 | 502..=504).then(|| Duration::from_secs(seconds.into()));
            return Err(Failure { why: format!("it answered {}", reply.status), retry });
        }
    };
    let rejected = match encoding {
        Encoding::Protobuf => ExportTraceServiceResponse::decode(body)
            .ok()
            .and_then(|reply| reply.partial_success?.rejected_spans.try_into().ok()),
        Encoding::Json => serde_json::from_slice::<serde_json::Value>(body).ok().and_then(|reply| {
            reply["partialSuccess"]["rejectedSpans"].to_string().trim_matches('"').parse().ok()
        }),
    };
    Ok(rejected.unwrap_or(0_u32).into())
}

async fn exchange(collector: &Collector, encoding: Encoding, message: &[u8]) -> Result<Reply, AnyError> {
    let (url, is_grpc) = (collector.url.parse::<Uri>()?, collector.protocol == Protocol::Grpc);
    let request = request(collector, &url, encoding, message)?;
    let (host, is_tls) =
        (url.host().unwrap_or_default().trim_matches(['[', ']']), url.scheme_str() == Some("https"));
    let socket = TcpStream::connect((host, url.port_u16().unwrap_or(if is_tls { 443 } else { 80 }))).await?;
    socket.set_nodelay(true)?;
    let response = if is_tls {
        let connector = tokio_rustls::TlsConnector::from(Arc::new(tls(collector)?));
        send(connector.connect(ServerName::try_from(host.to_owned())?, socket).await?, request, is_grpc).await
    } else {
        send(socket, request, is_grpc).await
    };
    let (mut head, body) = response?.into_parts();
    // Over plain HTTP, ignore an unreadable body. The status already says whether the spans were accepted, and a retry
    // would send them twice.
    let body = Limited::new(body, MAX_REPLY)
        .collect()
        .await
        .or_else(|error| if is_grpc { Err(error) } else { Ok(Default::default()) })?;
    head.headers.extend(body.trailers().cloned().unwrap_or_default());
    Ok(Reply { status: head.status, headers: head.headers, body: body.to_bytes() })
}

fn request(
    collector: &Collector,
    url: &Uri,
    encoding: Encoding,
    message: &[u8],
) -> Result<Request<Full<Bytes>>, AnyError> {
    let body = if collector.is_gzipped {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(message).and_then(|()| encoder.finish())?
    } else {
        message.to_vec()
    };
    let (request, compression, body) = if collector.protocol == Protocol::Grpc {
        let request = Request::post(url).header("content-type", GRPC).header("te", "trailers");
        (request, "grpc-encoding", grpc_frame(&body, collector.is_gzipped))
    } else {
        let request = Request::post(url.path_and_query().map_or("/", |path| path.as_str()));
        let request = request.header("host", url.authority().map_or("", |authority| authority.as_str()));
        (request.header("content-type", encoding.media_type()), "content-encoding", body)
    };
    let own = [("user-agent", concat!("belay/", env!("CARGO_PKG_VERSION")))].into_iter();
    let headers = own.chain(collector.is_gzipped.then_some((compression, "gzip")));
    let headers = headers.chain(collector.headers.iter().map(|(name, value)| (&**name, &**value)));
    Ok(headers.fold(request, |request, (name, value)| request.header(name, value)).body(body.into())?)
}

#[expect(deprecated, reason = "the other provider is a C library that takes minutes to build")]
fn tls(collector: &Collector) -> Result<rustls::ClientConfig, AnyError> {
    let mut roots = rustls::RootCertStore::from_iter(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let [file, directory] = collector.system_certificates.each_ref().map(Option::as_deref);
    roots.add_parsable_certificates(rustls_native_certs::load_certs_from_paths(file, directory).certs);
    if let Some(path) = &collector.certificate {
        for certificate in
            CertificateDer::pem_file_iter(path).map_err(|error| format!("{}: {error}", path.display()))?
        {
            roots.add(certificate?)?;
        }
    }
    let builder =
        rustls::ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let mut config =
        builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols.extend((collector.protocol == Protocol::Grpc).then(|| b"h2".to_vec()));
    Ok(config)
}

async fn send(
    socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Full<Bytes>>,
    is_grpc: bool,
) -> hyper::Result<Response<Incoming>> {
    if is_grpc {
        let (mut sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(socket)).await?;
        tokio::spawn(connection);
        sender.send_request(request).await
    } else {
        let (mut sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
        tokio::spawn(connection);
        sender.send_request(request).await
    }
}
