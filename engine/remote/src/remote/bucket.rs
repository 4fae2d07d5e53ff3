//! The files of a remote, in S3 or in a directory. Any number of threads may use a bucket at once.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use belay_base::error::{Context, Error, ErrorKind, Result, reason};
use belay_base::fault;
use belay_base::progress::Reporter;
use futures_util::TryStreamExt;
use futures_util::future::{Either, select};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::{HttpClient, HttpConnector};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, ObjectStore, ObjectStoreExt, PutMode, RetryConfig};
use reqwest::Url;

/// How long a request is tried again after errors that may pass, such as a 503.
const RETRY_FOR: Duration = Duration::from_secs(60);
const RETRIES: usize = 8;
const SILENCE: Duration = Duration::from_secs(120);
/// No file that belay writes is larger, so a larger one is not read into memory.
const MAX_FILE: u64 = 2 * belay_store::MAX_OBJECT as u64;

/// The variables of the environment whose names begin with `AWS_`.
pub type Variables = BTreeMap<String, String>;

pub(super) struct Bucket {
    url: String,
    store: Box<dyn ObjectStore>,
    /// Where the files are, if the remote is a directory.
    pub directory: Option<std::path::PathBuf>,
    runtime: tokio::runtime::Runtime,
    reporter: Arc<dyn Reporter>,
    pub sent: AtomicU64,
    pub fetched: AtomicU64,
    pub requests: AtomicU64,
}

#[derive(Debug)]
struct Connector(reqwest::Client);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

/// The address of the S3 server, unless it is Amazon's.
pub(super) fn endpoint(variables: &Variables) -> Option<&String> {
    ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"].iter().find_map(|name| variables.get(*name))
}

pub(super) fn is_loopback(endpoint: &str) -> bool {
    let host =
        Url::parse(endpoint).ok().and_then(|url| Some(url.host_str()?.trim_matches(['[', ']']).to_owned()));
    host.is_some_and(|host| {
        host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|own| own.is_loopback())
    })
}

fn s3(bucket: &str, variables: &Variables) -> Result<impl ObjectStore + use<>> {
    let unusable = |why: String, hint: &str| Error::new(ErrorKind::Config, why).with_hint(hint);
    let is_set = |name: &str| {
        variables.get(name).is_some_and(|value| value.eq_ignore_ascii_case("true") || value == "1")
    };
    let (endpoint, mut builder) = (endpoint(variables), AmazonS3Builder::new());
    for (name, value) in variables {
        builder = name
            .to_lowercase()
            .parse::<AmazonS3ConfigKey>()
            .map_or(builder.clone(), |key| builder.with_config(key, value));
    }
    if let Some(endpoint) = endpoint {
        match Url::parse(endpoint).as_ref().map(Url::scheme) {
            Ok("https") => {}
            Ok("http") if is_loopback(endpoint) || is_set("AWS_ALLOW_HTTP") => {}
            Ok("http") => {
                return Err(unusable(
                    format!("{endpoint} is plain HTTP, and not on the loopback"),
                    "use https, or set AWS_ALLOW_HTTP=true",
                ));
            }
            _ => {
                return Err(unusable(
                    format!("the S3 endpoint {endpoint:?} is not a URL"),
                    "write AWS_ENDPOINT_URL as https://HOST[:PORT]",
                ));
            }
        }
        builder = builder.with_endpoint(endpoint.trim_end_matches('/'));
    }
    // Without any of these, the client asks the metadata service of an EC2 instance.
    let sources = [
        "AWS_ACCESS_KEY_ID",
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "AWS_CONTAINER_CREDENTIALS_",
        "AWS_SKIP_SIGNATURE",
    ];
    let has_credentials = variables.keys().any(|name| sources.iter().any(|source| name.starts_with(source)));
    let is_on_ec2 =
        std::fs::read("/sys/class/dmi/id/sys_vendor").is_ok_and(|vendor| vendor.starts_with(b"Amazon EC2"));
    if !has_credentials && (!is_on_ec2 || endpoint.is_some() || is_set("AWS_EC2_METADATA_DISABLED")) {
        let hint = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; `aws configure export-credentials --format env` prints a profile's";
        return Err(unusable("there are no credentials for S3".to_owned(), hint));
    }

    // This fails only if a provider has been installed already.
    let _ = Arc::unwrap_or_clone(belay_net::cryptography()).install_default();
    let mut client = reqwest::Client::builder()
        .user_agent(concat!("belay/", env!("CARGO_PKG_VERSION")))
        .http1_only()
        .connect_timeout(Duration::from_secs(10))
        .read_timeout(SILENCE);
    if endpoint.is_some_and(|endpoint| is_loopback(endpoint)) {
        client = client.no_proxy();
    }
    if let Some(path) = variables.get("AWS_CA_BUNDLE") {
        let bundle = std::fs::read(path)
            .and_then(|pem| reqwest::Certificate::from_pem_bundle(&pem).map_err(std::io::Error::other));
        client = client.tls_certs_merge(bundle.doing(format_args!("read {path}"))?);
    }
    let client = client.build().map_err(std::io::Error::other).doing("make a client for S3")?;
    let retry = RetryConfig { max_retries: RETRIES, retry_timeout: RETRY_FOR, ..RetryConfig::default() };
    let builder = builder.with_bucket_name(bucket).with_retry(retry).with_http_connector(Connector(client));
    builder.build().map_err(|error| unusable(error.to_string(), "check the AWS_* variables"))
}

fn wrong_address(text: &str) -> Error {
    Error::usage(format!("{text:?} is not the address of a remote"))
        .with_hint("write s3://BUCKET/PREFIX or file:///PATH")
}

/// The one spelling of a remote's address. An absolute path stands for a directory.
pub(super) fn normalize(text: &str) -> Result<String> {
    if text.starts_with("./") || text.starts_with("../") {
        return normalize(&belay_base::path::resolved(text.as_ref()).to_string_lossy());
    }
    let url = Url::parse(text).ok().or_else(|| Url::from_file_path(text.trim()).ok());
    // `file:remote` would be taken for `/remote`.
    let is_plain = |own: &Url| {
        own.username().is_empty()
            && own.query().or(own.fragment()).is_none()
            && text.split_once(':').is_none_or(|(_, rest)| rest.starts_with('/') || text.starts_with('/'))
    };
    url.filter(is_plain).map(String::from).ok_or_else(|| wrong_address(text))
}

impl Bucket {
    /// `url` is `s3://BUCKET/PREFIX` or `file:///PATH`.
    pub(super) fn open(url: &str, variables: &Variables, reporter: Arc<dyn Reporter>) -> Result<Self> {
        let wrong = || wrong_address(url);
        let parsed = Url::parse(url).map_err(|_| wrong())?;
        let directory = parsed.to_file_path().ok().filter(|_| url.starts_with("file:///"));
        // People write `$HOME/history` with a HOME that ends in a slash.
        let parts = Vec::from_iter(parsed.path().split('/').filter(|part| !part.is_empty()));
        let prefix = Path::from_url_path(parts.join("/")).map_err(|_| wrong())?;
        let store: Box<dyn ObjectStore> = match (parsed.scheme(), parsed.host_str()) {
            _ if directory.is_some() => {
                let mut above = directory
                    .iter()
                    .flat_map(|path| path.ancestors())
                    .filter_map(|path| std::fs::File::open(path).ok());
                // object_store knows only the sync that a Mac's network shares refuse. Closing a file there sends it to the server.
                let syncs =
                    cfg!(target_os = "linux") || above.next().is_none_or(|own| own.sync_all().is_ok());
                Box::new(PrefixStore::new(LocalFileSystem::new().with_fsync(syncs), prefix))
            }
            ("s3", Some(bucket)) => Box::new(PrefixStore::new(s3(bucket, variables)?, prefix)),
            _ => return Err(wrong()),
        };
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().build().doing("start a transfer")?;
        let [sent, fetched, requests] = Default::default();
        Ok(Self { url: url.to_owned(), store, directory, runtime, reporter, sent, fetched, requests })
    }

    /// Whether the remote is a directory that has files. A filesystem's own `lost+found` does not count.
    pub(super) fn is_directory_in_use(&self) -> bool {
        let mut entries = self.directory.iter().flat_map(|top| top.read_dir()).flatten().flatten();
        entries.any(|own| {
            own.file_name() != "lost+found"
                && own.file_name() != "sandboxes"
                && !own.file_name().as_encoded_bytes().starts_with(b"belay-remote")
        })
    }

    /// Runs one request, which a test can fail at the fault point `point`.
    fn request<T>(&self, point: &str, work: impl Future<Output = object_store::Result<T>>) -> Result<T> {
        let cancelled = async {
            while !self.reporter.is_cancelled() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        self.requests.fetch_add(1, Ordering::Relaxed);
        fault::point(point).map_err(|error| self.failure(&reason(&error), "try again"))?;
        match self.runtime.block_on(select(std::pin::pin!(cancelled), std::pin::pin!(work))) {
            Either::Left(_) => Err(Error::cancelled()),
            Either::Right((outcome, _)) => outcome.map_err(|error| self.explain(error)),
        }
    }

    fn failure(&self, why: &str, hint: &str) -> Error {
        Error::new(ErrorKind::Remote, format!("{} failed: {why}", self.url)).with_hint(hint)
    }

    fn explain(&self, error: object_store::Error) -> Error {
        let whole = error.to_string();
        let element = |name: &str| {
            Some(whole.split_once(&format!("<{name}>"))?.1.split_once('<')?.0.trim_end_matches('.'))
        };
        let hint = match element("Code") {
            Some("NoSuchBucket") => "create the bucket first",
            Some("AccessDenied" | "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "ExpiredToken") => {
                "check the AWS_* variables, and that they may list, read, write and delete there"
            }
            Some("PermanentRedirect" | "AuthorizationHeaderMalformed") => {
                "set AWS_REGION to the bucket's region"
            }
            _ => "run the command again when the remote works; it goes on where it stopped",
        };
        let why = match element("Message").zip(element("Code")) {
            Some((message, code)) => format!("{message} ({code})"),
            None => reason(&std::io::Error::other(error)),
        };
        self.failure(why.trim_end_matches([':', ' ']), hint)
    }

    /// `None` if there is no such file.
    pub(super) fn get(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let fetch = async {
            match self.store.get(&path.into()).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                Ok(found) if found.meta.size > MAX_FILE => Ok(Some(Vec::new())),
                found => Ok(Some(Vec::from(found?.bytes().await?))),
            }
        };
        let bytes = self.request("remote.get", fetch)?;
        self.fetched.fetch_add(bytes.as_ref().map_or(0, |bytes| bytes.len() as u64), Ordering::Relaxed);
        Ok(bytes)
    }

    /// A reader sees the old file or the new one, and never a part.
    pub(super) fn put(&self, path: &str, bytes: Vec<u8>) -> Result<()> {
        let length = bytes.len() as u64;
        self.request("remote.put", self.store.put(&path.into(), bytes.into()))?;
        self.sent.fetch_add(length, Ordering::Relaxed);
        Ok(())
    }

    /// Writes a file unless there is one. Returns whether the file has these bytes now.
    pub(super) fn create(&self, path: &str, bytes: Vec<u8>) -> Result<bool> {
        let create = async {
            match self.store.put_opts(&path.into(), bytes.clone().into(), PutMode::Create.into()).await {
                Err(object_store::Error::AlreadyExists { .. } | object_store::Error::Precondition { .. }) => {
                    Ok(false)
                }
                outcome => outcome.map(|_| true),
            }
        };
        self.sent.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        // If an answer was lost, the request that was sent again has met its own file.
        Ok(self.request("remote.create", create)? || self.get(path)?.is_some_and(|found| found == bytes))
    }

    pub(super) fn delete(&self, path: &str) -> Result<()> {
        self.request("remote.delete", async {
            match self.store.delete(&path.into()).await {
                Err(object_store::Error::NotFound { .. }) => Ok(()),
                outcome => outcome,
            }
        })
    }

    /// The files below `directory`, each by its path from there, with its size.
    pub(super) fn list(&self, directory: &str) -> Result<BTreeMap<String, u64>> {
        let all: Vec<_> = self
            .request("remote.list", async { self.store.list(Some(&directory.into())).try_collect().await })?;
        let below =
            |path: &Path| Some(path.as_ref().strip_prefix(directory)?.trim_start_matches('/').to_owned());
        Ok(all.iter().filter_map(|file| Some((below(&file.location)?, file.size))).collect())
    }

    /// Deletes the temporary files that killed writers have left in `directory`. No listing shows them, and S3 has none.
    pub(super) fn delete_partial_files(&self, directory: &str) {
        let entries =
            self.directory.iter().flat_map(|top| std::fs::read_dir(top.join(directory))).flatten().flatten();
        // The next push tries again.
        entries
            .filter(|entry| entry.file_name().as_encoded_bytes().contains(&b'#'))
            .for_each(|entry| _ = std::fs::remove_file(entry.path()));
    }
}
