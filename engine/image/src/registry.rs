//! Reads one repository of an OCI registry, with the credentials that Docker has stored for it.

use std::io::Read;
use std::sync::Arc;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_history::host::Host;
use docker_credential::{CredentialRetrievalError, DockerCredential};
use oci_spec::distribution::Reference;
use parking_lot::Mutex;
use ureq::Body;
use ureq::http::{Response, StatusCode, Uri};

use crate::http;
use crate::http::Download;
use crate::layers::Digest;

const MANIFESTS: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
const MAX_TOKEN: u64 = 1 << 20;

#[derive(Clone)]
pub struct Registry {
    host: Host,
    reference: Reference,
    /// The start of every URL, up to and including the repository's name.
    base: String,
    authorization: Arc<Mutex<Option<String>>>,
}

#[derive(serde::Deserialize)]
struct Token {
    token: Option<String>,
    access_token: Option<String>,
}

impl Registry {
    pub fn new(host: &Host, reference: Reference) -> Self {
        let base = format!("https://{}/v2/{}", reference.resolve_registry(), reference.repository());
        Self { host: host.clone(), reference, base, authorization: Arc::default() }
    }

    /// Opens the manifest that the reference names. Also returns its expected digest, if the reference has one.
    pub fn top(&mut self) -> Result<(Box<dyn Read>, Option<Digest>)> {
        let digest = self
            .reference
            .digest()
            .map(|text| Digest::try_from(text.to_owned()).map_err(Error::usage))
            .transpose()?;
        let path =
            format!("manifests/{}", self.reference.digest().or(self.reference.tag()).unwrap_or("latest"));
        let is_local = self.base.parse::<Uri>().is_ok_and(|uri| is_loopback(&uri));
        // As with Docker, a registry on this host need not have TLS.
        if is_local && self.send_once(&format!("{}/{path}", self.base), None, 0).is_err() {
            self.base = self.base.replacen("https", "http", 1);
        }
        Ok((self.get(&path)?, digest))
    }

    pub fn open(&self, digest: &Digest, is_manifest: bool) -> Result<Box<dyn Read>> {
        self.get(&format!("{}/{}", if is_manifest { "manifests" } else { "blobs" }, digest.as_str()))
    }

    fn get(&self, path: &str) -> Result<Box<dyn Read>> {
        let (registry, url) = (self.clone(), format!("{}/{path}", self.base));
        Ok(Box::new(Download::start(move |offset| Ok(registry.request(&url, offset)?)).doing("download")?))
    }

    fn request(&self, url: &str, offset: u64) -> Result<Response<Body>> {
        let mut authorization = self.authorization.lock();
        let send = |authorization: Option<&str>| {
            http::with_retries(|| self.send_once(url, authorization, offset))
                .map_err(|error| self.unreachable(&error))
        };
        let mut response = send(authorization.as_deref())?;
        // This can also happen after the first request, since a token expires.
        if response.status() == StatusCode::UNAUTHORIZED {
            let challenge = response.headers().get("www-authenticate").and_then(|value| value.to_str().ok());
            *authorization = self.authorize(challenge.unwrap_or_default())?;
            response = send(authorization.as_deref())?;
        }
        self.accept(response)
    }

    fn accept(&self, response: Response<Body>) -> Result<Response<Body>> {
        let registry = self.reference.registry();
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                Err(failure(format!("{registry} does not let you read it"))
                    .with_hint(format!("check its name, and log in with `docker login {registry}`")))
            }
            StatusCode::NOT_FOUND => {
                Err(Error::new(ErrorKind::UnknownImage, format!("{registry} does not have it"))
                    .with_hint("check its name and tag; a file's path begins with ./ or /"))
            }
            status => Err(failure(format!("{registry} answered {status}")).with_hint("try again later")),
        }
    }

    fn send_once(
        &self,
        url: &str,
        authorization: Option<&str>,
        offset: u64,
    ) -> Result<Response<Body>, ureq::Error> {
        let mut request = http::agent(&self.host, url)?.get(url).header("accept", MANIFESTS);
        for (name, value) in
            [("authorization", authorization), ("range", http::range_from(offset).as_deref())]
        {
            request = value.into_iter().fold(request, |request, value| request.header(name, value));
        }
        request.call()
    }

    /// Returns the `Authorization` header that answers `challenge`, the value of a `WWW-Authenticate` header.
    fn authorize(&self, challenge: &str) -> Result<Option<String>> {
        let credential = self.credential()?;
        let basic = match &credential {
            Some(DockerCredential::UsernamePassword(user, password)) => {
                Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
            }
            _ => None,
        };
        if !challenge.get(..6).is_some_and(|scheme| scheme.eq_ignore_ascii_case("bearer")) {
            return Ok(basic);
        }
        let parameter = |name: &str| {
            challenge.split_once(&format!("{name}=\"")).and_then(|(_, rest)| rest.split('"').next())
        };
        let realm = parameter("realm").unwrap_or_default();
        if !realm.parse::<Uri>().is_ok_and(|uri| uri.scheme_str() == Some("https") || is_loopback(&uri)) {
            return Err(failure(format!("{} asks for credentials without TLS", self.reference.registry())));
        }
        let scope = format!("repository:{}:pull", self.reference.repository());
        let wanted = [("service", parameter("service").unwrap_or_default()), ("scope", &scope)];
        let agent = http::agent(&self.host, realm).map_err(|error| self.unreachable(&error))?;
        let response = http::with_retries(|| match (&credential, &basic) {
            (Some(DockerCredential::IdentityToken(token)), _) => {
                let grant =
                    [("grant_type", "refresh_token"), ("client_id", "belay"), ("refresh_token", token)];
                agent.post(realm).send_form(wanted.into_iter().chain(grant))
            }
            (_, Some(basic)) => agent.get(realm).query_pairs(wanted).header("authorization", basic).call(),
            _ => agent.get(realm).query_pairs(wanted).call(),
        });
        let body =
            self.accept(response.map_err(|error| self.unreachable(&error))?)?.into_body().into_reader();
        let granted: Token =
            serde_json::from_reader(body.take(MAX_TOKEN)).doing("read the registry's token")?;
        Ok(granted.token.or(granted.access_token).map(|token| format!("Bearer {token}")))
    }

    fn credential(&self) -> Result<Option<DockerCredential>> {
        let Some((path, Ok(text))) = self.host.docker_config.as_ref().map(|path| (path, std::fs::read(path)))
        else {
            return Ok(None);
        };
        let text = belay_base::text::Text::of(&text).string;
        let text = text.as_bytes();
        // Docker stores the credentials of its default registry under a URL, and those of others under their names.
        let (name, resolved) = (self.reference.registry(), self.reference.resolve_registry());
        let key = if name == resolved { name.to_owned() } else { format!("https://{resolved}/v1/") };
        match docker_credential::get_credential_from_reader(text, &key) {
            Ok(credential) => Ok(Some(credential)),
            Err(CredentialRetrievalError::ConfigReadError) if !text.trim_ascii().is_empty() => {
                Err(Error::new(ErrorKind::Config, format!("{} is not valid JSON", path.display()))
                    .with_hint("repair it, or point DOCKER_CONFIG at another directory"))
            }
            // A credential helper also fails if it has no credentials, and the image may be public.
            Err(_) => Ok(None),
        }
    }

    fn unreachable(&self, error: &ureq::Error) -> Error {
        failure(format!("cannot reach {}: {error}", self.reference.registry()))
            .with_hint("check the network and https_proxy, or give a `docker save` archive; a file's path begins with ./ or /")
    }
}

fn is_loopback(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|address| address.is_loopback())
}

fn failure(message: String) -> Error {
    Error::new(ErrorKind::Image, message)
}
