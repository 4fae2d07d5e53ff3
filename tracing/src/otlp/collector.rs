//! Sends spans to the collector that the `OTEL_EXPORTER_OTLP_*` environment variables describe.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use hyper::Uri;
use hyper::header::{HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::transport::{self, Failure};
use super::{Encoding, GRPC_TRACES};
use crate::Span;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const BATCH: usize = 512;
/// The size above which a request is split. By default, gRPC servers accept at most 4 MiB.
const MAX_REQUEST: usize = 3 << 20;
const RETRIES: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    HttpProtobuf,
    HttpJson,
    Grpc,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Collector {
    pub(super) url: String,
    pub(super) protocol: Protocol,
    pub(super) headers: Vec<(String, String)>,
    pub(super) is_gzipped: bool,
    pub(super) certificate: Option<PathBuf>,
    /// The values of `SSL_CERT_FILE` and `SSL_CERT_DIR`, kept because the sending process may have another environment.
    pub(super) system_certificates: [Option<PathBuf>; 2],
    timeout: Duration,
}

impl Collector {
    /// Reads the collector's settings through `variable`. `None` if no endpoint is set. `endpoint` and `protocol`
    /// override their environment variables.
    pub fn configured(
        variable: impl Fn(&str) -> Option<String>,
        endpoint: Option<&str>,
        protocol: Option<Protocol>,
    ) -> Result<Option<Self>, String> {
        let specific = |name: &str| variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"));
        let setting = |name: &str| specific(name).or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")));
        let wrong = |name: &str, expected: &str| format!("OTEL_EXPORTER_OTLP_{name} must be {expected}");
        let Some(given) = endpoint.map(str::to_owned).or_else(|| setting("ENDPOINT")) else {
            return Ok(None);
        };
        let protocol = match (protocol, setting("PROTOCOL").as_deref().map(str::trim)) {
            (Some(chosen), _) => chosen,
            (_, None | Some("http/protobuf")) => Protocol::HttpProtobuf,
            (_, Some("http/json")) => Protocol::HttpJson,
            (_, Some("grpc")) => Protocol::Grpc,
            _ => return Err(wrong("PROTOCOL", "grpc, http/protobuf or http/json")),
        };
        let is_insecure = protocol != Protocol::Grpc
            || setting("INSECURE").is_some_and(|flag| flag.eq_ignore_ascii_case("true"));
        let scheme = if given.contains("://") {
            ""
        } else if is_insecure {
            "http://"
        } else {
            "https://"
        };
        let given = format!("{scheme}{}", given.trim());
        let base = given.trim_end_matches('/');
        let is_whole =
            if endpoint.is_some() { base.ends_with("/v1/traces") } else { specific("ENDPOINT").is_some() };
        let url = match protocol {
            Protocol::Grpc => format!("{base}{GRPC_TRACES}"),
            _ if is_whole => given,
            _ => format!("{base}/v1/traces"),
        };
        let is_usable = |url: Uri| {
            matches!(url.scheme_str(), Some("http" | "https"))
                && url.authority().is_some_and(|own| !own.as_str().contains('@'))
        };
        if !url.parse().is_ok_and(is_usable) {
            return Err(
                "the collector's endpoint must be an http or https URL, without a password".to_owned()
            );
        }
        let header = |pair: &str| {
            let (name, value) = pair.split_once('=')?;
            let (name, value) = (name.trim(), percent_decode_str(value.trim()).decode_utf8().ok()?);
            (name.parse::<HeaderName>().is_ok() && value.parse::<HeaderValue>().is_ok())
                .then(|| (name.to_owned(), value.into()))
        };
        let headers = setting("HEADERS").unwrap_or_default();
        let headers =
            headers.split(',').filter(|pair| !pair.trim().is_empty()).map(header).collect::<Option<_>>();
        let timeout = setting("TIMEOUT").map(|text| text.trim().parse::<u32>()).transpose();
        Ok(Some(Self {
            url,
            protocol,
            headers: headers.ok_or_else(|| wrong("HEADERS", "NAME=VALUE pairs with commas between them"))?,
            is_gzipped: setting("COMPRESSION").is_some_and(|name| name.trim() == "gzip"),
            certificate: setting("CERTIFICATE").and_then(|path| std::path::absolute(path).ok()),
            system_certificates: ["SSL_CERT_FILE", "SSL_CERT_DIR"]
                .map(|name| std::path::absolute(variable(name)?).ok()),
            timeout: match timeout.map_err(|_| wrong("TIMEOUT", "a number of milliseconds"))? {
                None | Some(0) => DEFAULT_TIMEOUT,
                Some(milliseconds) => Duration::from_millis(milliseconds.into()),
            },
        }))
    }

    /// The collector's URL without its query string, which may hold a secret key.
    pub fn address(&self) -> &str {
        self.url.split('?').next().unwrap_or_default().trim_end_matches(GRPC_TRACES)
    }

    /// Sends `spans` and blocks until done. Returns how many spans the collector rejected.
    pub fn send(&self, spans: &[Span]) -> Result<u64, String> {
        spans.chunks(BATCH).map(|batch| self.send_batch(batch)).sum()
    }

    fn send_batch(&self, spans: &[Span]) -> Result<u64, String> {
        let encoding = if self.protocol == Protocol::HttpJson { Encoding::Json } else { Encoding::Protobuf };
        let request = encoding.encode(spans);
        if request.len() > MAX_REQUEST && spans.len() > 1 {
            return spans.chunks(spans.len().div_ceil(2)).map(|half| self.send_batch(half)).sum();
        }
        let (deadline, mut attempt) = (Instant::now() + self.timeout, 0);
        loop {
            let Failure { why, retry } = match transport::post(self, encoding, &request, deadline) {
                Ok(rejected) => return Ok(rejected),
                Err(failure) => failure,
            };
            let pause = retry.map(|asked| asked.max(Duration::from_millis(250) * (1 << attempt)));
            match pause.filter(|&pause| attempt < RETRIES && Instant::now() + pause < deadline) {
                Some(pause) => std::thread::sleep(pause),
                None => return Err(format!("cannot send spans to {}: {why}", self.address())),
            }
            attempt += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn configured(settings: &str, endpoint: Option<&str>) -> Result<Option<Collector>, String> {
        let variable = |name: &str| {
            let name = name.strip_prefix("OTEL_EXPORTER_OTLP_")?;
            settings.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        Collector::configured(variable, endpoint, None)
    }

    #[test]
    fn only_the_general_endpoint_gets_a_path() {
        for (settings, endpoint, url) in [
            ("ENDPOINT=http://a:4318/", None, "http://a:4318/v1/traces"),
            ("ENDPOINT=http://a/otlp", None, "http://a/otlp/v1/traces"),
            ("ENDPOINT=http://a TRACES_ENDPOINT=https://b/spans", None, "https://b/spans"),
            ("TRACES_ENDPOINT=https://b/spans", Some("c:4318"), "http://c:4318/v1/traces"),
            ("", Some("http://c/v1/traces"), "http://c/v1/traces"),
            ("ENDPOINT=a:4317 PROTOCOL=grpc", None, "https://a:4317"),
            ("ENDPOINT=a:4317 PROTOCOL=grpc INSECURE=true", None, "http://a:4317"),
        ] {
            assert_eq!(configured(settings, endpoint).unwrap().unwrap().address(), url);
        }
        assert!(configured("PROTOCOL=grpc", None).unwrap().is_none());
    }

    #[test]
    fn a_wrong_setting_is_named_and_not_quoted() {
        for name in ["PROTOCOL", "HEADERS", "TIMEOUT"] {
            let error = configured(&format!("ENDPOINT=http://a {name}=hunter2"), None).unwrap_err();
            assert!(error.contains(name) && !error.contains("hunter2"), "{error}");
        }
    }
}
